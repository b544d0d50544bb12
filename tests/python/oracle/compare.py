"""Holds the detector's findings for one run against the reference's races for that run."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .events import Event
from .idioms import Idioms
from .model import Execution, Race, overlap
from .program import Program
from .replay import replay, with_forced_fence_order
from .simulate import Run, simulate
from .tensor_memory import ExecutionOrder, tensor_races

RACE_RULES = {"data-race", "narrow-scope", "mixed-size", "proxy-fence", "alias-fence"}
RACE_RULES |= {"tcgen05-wait", "tcgen05-fence", "tmem-free-under-access"}
# Faults of a protocol that the memory model does not speak of, and that these programs may have.
OTHER_RULES = {"exited-cta", "lost-signal", "overtaken-wait", "poison-read"}
FINDINGS_PER_RULE = 8
_ACCESSES = ("ld", "st", "poll", "atom.add", "atom.exch", "atom.cas", "red.add")

KINDS = {
    "missed": "a race, and nothing said, or only warnings and notes where no idiom applies",
    "false": "an error, and no race",
    "missed pair": "other races are reported, but neither line of this one",
    "false pair": "there are races, but not between the lines that this finding names",
    "false warning": "a warning or a note of a race, and no race",
    "fault": "the run stopped or is inconsistent, or a sound program broke some other rule",
}


class Mismatch(NamedTuple):
    """``kind`` is one of ``KINDS``. Mismatches with one ``signature`` are likely one fault."""

    kind: str
    signature: str
    detail: str


class Claim(NamedTuple):
    """A finding or a note. ``lines`` index the program's code: its own, then those it cites."""

    rule: str
    severity: str
    lines: tuple[int, ...]
    message: str

    def __str__(self) -> str:
        return f"line {self.lines[0] + 1}: {self.severity}: {self.message} [{self.rule}]"


def _claims(run: Run) -> Iterator[Claim]:
    said = []
    for finding in run.findings:
        where = finding.location
        line = where.line if where and where.file.endswith("program") else 0
        message = finding.message.rpartition(". As a result, ")[2]  # A cause is no claim of a race.
        said.append((finding.rule, finding.severity, line, message))
    for note in run.notes:
        if found := re.fullmatch(r"program:(\d+): (.*) \[([\w-]+)\]", note, re.DOTALL):
            said.append((found[3], "note", found[1], found[2]))
    for rule, severity, line, message in said:
        lines = (line, *re.findall(r"program:(\d+)", message))
        if rule not in OTHER_RULES or not run.finished:
            yield Claim(rule, severity, tuple(int(line) - 1 for line in lines), message)


@dataclass
class Verdict:
    races: list[Race] = field(default_factory=list)
    findings: list[Claim] = field(default_factory=list)
    mismatch: Mismatch | None = None
    judged: bool = True


def compare(program: Program, seed: int) -> Verdict:
    """Run ``program`` on the schedule ``seed``, and judge the execution that ran."""
    run = simulate(program, seed)
    findings = list(_claims(run))
    if not run.finished:
        # A write that races with the program's own mbarrier.init can destroy the mbarrier.
        if findings[0].rule == "mbarrier-overwritten":
            if program.code[findings[0].lines[0]].op == "mbarrier.init":
                return Verdict([], findings, judged=False)
        if findings[0].rule == "deadlock" and can_miss_its_value(program, findings[0].lines):
            return Verdict([], findings, judged=False)
        # An access to tensor memory that races with its dealloc can stop the run too.
        if findings[0].rule in ("tmem-use-after-free", "tmem-free-under-access"):
            return Verdict([], findings, judged=False)
        return Verdict([], findings, Mismatch("fault", findings[0].rule, str(findings[0])))
    # The reference would judge the order of launches that did not run.
    if any(getattr(note, "kind", "") == "note/early-trigger" for note in run.notes):
        return Verdict([], findings, judged=False)
    return _judge(program, replay(program, run.launcher.log, run.found), findings)


def _without_waiting(program: Program) -> Execution:
    """The execution with the writes in the order of the code, and each poll passing at once.

    No other load finds anything.
    """
    logs, found, memory = defaultdict(list), defaultdict(list), Counter()
    for _, each in program.unrolled:
        for thread in each.threads if each.op in _ACCESSES else ():
            value, word = each.value << thread.lane * each.by_lane, each.address.word
            if each.op == "poll":
                passes = memory[word] & each.other >= value
                logs[thread].append(memory[word] if passes else value)
            elif each.op == "red.add":
                found[thread] += [memory[word]] * (program.gpus if each.address.alias else 1)
            elif each.op != "st":
                logs[thread] += [0 if each.op == "ld" else memory[word]] * each.vector
            if each.op not in ("ld", "poll", "atom.cas"):
                memory[word] = value + memory[word] * each.op.endswith(".add")
    return replay(program, logs.__getitem__, found)


def can_miss_its_value(program: Program, lines: Sequence[int]) -> bool:
    """Whether a store can replace what a poll at one of ``lines`` waits for, before it has looked.

    A hang leaves no whole execution, so this judges the one in which each poll passes at once.
    The store need not run later: one outside causality order may come last in coherence order.
    """
    execution = _without_waiting(program)
    polls = [event for event in execution.events if event.reads and not event.asynchronous]
    polls = [event for event in polls if program.code[event.line].op == "poll"]
    writes = [event for event in execution.events if event.writes]
    unexplained = {
        poll.location for poll in polls if poll.scope >= 0 and poll not in execution.reads_from
    }
    if any(write.location in unexplained for write in writes):
        return False  # The execution would lack that poll's edges.
    order = ExecutionOrder(execution.graph, execution.reads_from)

    def passes(read: Event, value: int) -> bool:
        poll = program.unrolled[read.position][1]
        return value & poll.other >= poll.value

    return any(
        not passes(read, store.stored) and not order.base(read, store)
        for read in polls
        if read.line in lines
        for awaited, store in itertools.permutations(
            (write for write in writes if write.location[:2] == read.location[:2]), 2
        )
        if awaited.stored == read.loaded
        and store.kind == "st"
        and not execution.causes(store, awaited)
    )


def _judge(program: Program, execution: Execution, findings: list[Claim]) -> Verdict:
    races = unforced = execution.races()
    if races and (forced := with_forced_fence_order(execution)) is not execution:
        execution, races = forced, forced.races()
    if program.layout == "warps":
        races, unforced = (found + tensor_races(execution) for found in (races, unforced))
    if any(execution.base(event, event) for event in execution.events):
        return Verdict(races, findings, Mismatch("fault", "cycle", "causality order has a cycle"))
    # A race may bring other faults with it, such as an mbarrier's phases in no order.
    others = [f for f in findings if f.severity == "error" and f.rule not in RACE_RULES]
    if others and not races:
        return Verdict(races, findings, Mismatch("fault", others[0].rule, str(others[0])))
    findings = [finding for finding in findings if finding not in others]
    # The detector does not follow the Fence-SC order that only a racing read forces. Where the
    # program races anyway, it may therefore name a pair that this order alone excuses.
    mismatch = _find_false(unforced if races else races, findings) or _find_missed(
        Idioms(program, execution), races, findings
    )
    return Verdict(races, findings, mismatch)


def _find_false(races: list[Race], findings: list[Claim]) -> Mismatch | None:
    pairs = {(race.first.line, race.second.line) for race in races}
    pairs |= {(second, first) for first, second in pairs}
    for finding in sorted(findings, key=lambda finding: finding.severity != "error"):
        line, *cited = finding.lines
        if not any(a == line and (b in cited or not cited) for a, b in pairs):
            kind = "false" if finding.severity == "error" else "false warning"
            return Mismatch("false pair" if races else kind, finding.rule, str(finding))
    return None


def _find_missed(idioms: Idioms, races: list[Race], findings: list[Claim]) -> Mismatch | None:
    errors = [finding for finding in findings if finding.severity == "error"]
    counts = Counter((finding.rule, finding.severity) for finding in findings)
    full = any(count >= FINDINGS_PER_RULE for count in counts.values())
    without_error = [] if full and errors else _unreported(races, errors)
    without_finding = set() if full or not without_error else set(_unreported(races, findings))
    missed = []
    for race in without_error:
        idiom = idioms.covering(race)
        if not idiom or race in without_finding:
            kind = "missed pair" if (findings if idiom else errors) else "missed"
            missed.append(Mismatch(kind, idiom or _shape(race), _describe(race, idiom)))
    return min(missed, default=None)


def _unreported(races: list[Race], findings: list[Claim]) -> list[Race]:
    """A line has one finding, and a write that is reported may hide what it raced with."""
    lines = {line for finding in findings for line in finding.lines}
    hidden_by = defaultdict(dict)
    for first, second, *_ in races:
        for access, write in (first, second), (second, first):
            if write.writes and write.line in lines:
                hidden_by[access][write.location] = write
    return [
        race
        for race in races
        if not any(
            access.line in lines or any(overlap(w, other) for w in hidden_by[access].values())
            for access, other in (race[:2], race[1::-1])
        )
    ]


def _name(event: Event) -> str:
    strength = "strong" if event.scope >= 0 else "weak"
    return f"{'copy' if event.asynchronous else strength} {'write' if event.writes else 'read'}"


def _shape(race: Race) -> str:
    return f"{_name(race.first)}, {_name(race.second)}" + ", proxy" * race.lacks_proxy_fence


def _describe(race: Race, idiom: str | None) -> str:
    first, second = (f"line {e.line + 1} ({_name(e)} by {e.thread})" for e in race[:2])
    why = " for want of a proxy fence" * race.lacks_proxy_fence
    return f"{first} races with {second}{why}" + (f"; a warning would do: {idiom}" if idiom else "")
