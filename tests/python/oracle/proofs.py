"""Holds ``sim.verify`` against plain enumeration, ``sim.explore`` and the reference."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple
from unittest import mock

import numpy as np

from tirx_sync import sim
from tirx_sync.sim.search import verification

from . import snippets
from .compare import Mismatch
from .generate import generate
from .outcomes import executions, has_load_buffering, outcomes_of
from .program import Program
from .register_pools import WARPS, generate_trade
from .residency import can_hang
from .simulate import Launcher
from .small import generate_launches, generate_multimem, generate_small

KINDS = {
    "false proof": "verify proves a program that has a fault",
    "false fault": "verify finds a fault in a program that has none",
    "missed outcome": "verify proves a program, and has not seen one of its outcomes",
    "false outcome": "verify sees an outcome that the program does not have",
    "undecided": "verify is inconclusive on a small program, for no reason that the manual gives",
}
_REMARKS = "the result depends on the schedule", "findings of lost-signal were ignored"
_OPTIONS = {"progress": False, "ignore": ["lost-signal"]}  # That rule is no part of the model.
_LOADS_AS_ONE = "converged lanes that load one address do so together"
_SAMPLES = 4


class Case(NamedTuple):
    """``scenario`` returns an outcome. ``reference`` can enumerate a ``small`` program."""

    text: object
    scenario: Callable[[sim.Machine], Hashable]
    options: dict
    small: Program | None = None
    searched: int = 300  # The most executions for verify, and for plain enumeration.
    enumerated: int = 40
    may_be_undecided: bool = False  # For a reason that the manual gives, such as an idiom.
    can_hang: Callable[[], bool] | None = None  # A judge in place of enumeration.
    twin: Case | None = None  # The same program, spelled so that one reduction does not apply.


class Result(NamedTuple):
    """The verdict is "overtaken" if the only gap is that an atomic may take effect out of turn."""

    verdict: str
    outcomes: set
    report: object = ""


def of_program(program: Program, *, small: bool = True) -> Case:
    launcher = Launcher(program, logs_attempts=False)

    def scenario(machine: sim.Machine) -> Hashable:
        launcher(machine)
        machine.synchronize()
        if small:
            return launcher.outcome()
        return b"".join(array.tobytes() for array in launcher.memories + launcher.logs)

    options = launcher.options | {"max_steps": 30_000}
    return Case(program, scenario, options, *((program,) if small else (None, 30, 6, True)))


def _of_snippet(make: Callable, seed: int) -> Case:
    ptx, (grid, block), options = make(seed)

    def scenario(machine: sim.Machine) -> Hashable:
        gpus = options.get("gpus", 1)
        results = [np.zeros(grid * block, "uint32") for _ in range(gpus)]
        memories = [np.zeros(8, "uint32") for _ in range(gpus)]
        every = machine.multicast(memories).address if gpus > 1 else 0
        for gpu, memory in enumerate(memories):
            memory[2], memory.view("uint64")[2] = gpu, every
            machine.launch_ptx(ptx, results[gpu], memory, grid=grid, block=block, gpu=gpu)
        machine.synchronize()
        return tuple(array.tobytes() for array in (*results, *memories))

    return Case(ptx, scenario, options, enumerated=100)


def _relays(seed: int) -> Case:
    launches = snippets.random_relays(seed)

    def scenario(machine: sim.Machine) -> Hashable:
        results, memory = np.zeros((len(launches), 1), "uint32"), np.zeros(2, "uint32")
        streams = [machine.stream() for _ in range(3)]
        for result, (ptx, stream, waits) in zip(results, launches, strict=True):
            machine.launch_ptx(ptx, result, memory, grid=1, block=1, stream=streams[stream])
            if waits:
                streams[stream].synchronize()
        machine.synchronize()
        return results.tobytes(), memory.tobytes()

    text = "\n".join(f"// stream {s}, waited for: {w}\n{ptx}" for ptx, s, w in launches)
    return Case(text, scenario, {}, enumerated=100)


def _trade(seed: int) -> Case:
    trade = generate_trade(seed)
    case = _of_snippet(lambda _: (trade.ptx, (1, 32 * sum(WARPS)), {"arch": "sm_90a"}), seed)
    return case._replace(searched=30, may_be_undecided=True, can_hang=trade.can_hang)


def _broadcasts(seed: int) -> Case:
    """A guarded instruction, even one with no effect, makes the search try every attempt."""
    ptx, *launch = snippets.random_broadcasts(seed)
    case, twin = (
        _of_snippet(lambda _, text=text: (text, *launch), seed)
        for text in (ptx, ptx.replace("again:", "again: @%first mov.u32 %r7, 0;"))
    )
    return case._replace(enumerated=20, twin=twin)


def _litmus(seed: int) -> Case:
    """Most such programs race. With every access at system scope, none does."""
    program = generate_small(seed)
    strong = (e._replace(sem=e.sem or "relaxed", scope="sys") for e in program.code)
    return of_program(dataclasses.replace(program, code=tuple(strong)) if seed % 3 else program)


FAMILIES: dict[str, Callable[[int], Case]] = {
    "litmus": _litmus,
    "launches": lambda seed: of_program(generate_launches(seed)) if seed % 5 else _relays(seed),
    "multimem": lambda seed: of_program(generate_multimem(seed)),
    "chains": lambda seed: of_program(generate(seed), small=False),
    "loops": functools.partial(_of_snippet, snippets.random_kernel),
    "counters": functools.partial(_of_snippet, snippets.random_counters),
    "votes": functools.partial(_of_snippet, snippets.random_meetings),
    "broadcasts": _broadcasts,
    "multimem loops": functools.partial(_of_snippet, snippets.random_multimem),
    "updates": functools.partial(_of_snippet, snippets.random_updates),
    "elections": lambda seed: _of_snippet(snippets.random_elections, seed)._replace(
        may_be_undecided=True
    ),
    "registers": _trade,
}


def search(case: Case, *, reduces: bool, loads_as_one: bool = False) -> Result:
    """The search alone, with no random schedules beside it."""
    found, as_one = set(), reduces or loads_as_one
    with mock.patch.multiple(verification, _SAMPLES=0, _REDUCES=reduces, _WARPS_LOAD_AS_ONE=as_one):
        report = sim.verify(
            lambda machine: found.add(case.scenario(machine)),
            max_seconds=math.inf,
            schedules=case.searched if as_one else case.enumerated,
            **case.options | _OPTIONS,
        )
    notes = [note for note in report.notes if not getattr(note, "survives_proof", False)]
    gaps = [note for note in notes if not note.startswith(_REMARKS)]
    if report.verdict == "inconclusive" and all("may take effect before" in gap for gap in gaps):
        return Result("overtaken", found, report)
    return Result(report.verdict, found, report)


def enumerate_for(case: Case, ours: Result) -> Result:
    """Plain enumeration, in which each lane loads by itself. Any fault that it finds counts.

    A proof that assumes that a warp's lanes load together claims only the outcomes in which they
    do. So if there are others, a longer enumeration under that assumption judges the outcomes.
    """
    plain = search(case, reduces=False)
    assumed = any(_LOADS_AS_ONE in note for note in ours.report.notes)
    if assumed and plain.verdict != "faulty" and plain.outcomes - ours.outcomes:
        return search(case, reduces=False, loads_as_one=True)
    return plain


def sample(case: Case, seed: int) -> Result:
    found = set()
    report = sim.explore(
        lambda machine: found.add(case.scenario(machine)),
        schedules=_SAMPLES,
        seed=seed,
        **case.options | _OPTIONS,
    )
    faulty = any(finding.severity == "error" for finding in report.findings)
    return Result("faulty" if faulty else "inconclusive", found, report)


def reference(program: Program) -> Result:
    """By the executions with no load buffering. Too little room may rule some of them out."""
    if any(each.op == "poll" for each in program.code) and can_hang(program):
        return Result("faulty", set(), "it can hang")
    allowed = set()
    for execution, final in executions(program, repeats=0):
        if not has_load_buffering(execution):
            if execution.races():
                return Result("unknown" if program.resident else "faulty", set(), "it can race")
            allowed.update(outcomes_of(program, execution, final))
    return Result("at most" if program.resident else "proved", allowed)


def compare_search(case: Case, seed: int) -> tuple[str, Mismatch | None]:
    """The verdict of ``verify``, and the first way in which another judge contradicts it."""
    ours = search(case, reduces=True)
    judges: dict[str, Callable[[], Result]] = {}
    if hangs := case.can_hang:
        judges["reference"] = lambda: Result("faulty" if hangs() else "at most", ours.outcomes)
    elif ours.verdict != "faulty" or not case.small:  # The reference confirms a fault faster.
        judges["enumeration"] = lambda: enumerate_for(case, ours)
    if twin := case.twin:
        judges["twin"] = lambda: search(twin, reduces=True)
    if ours.verdict != "faulty":
        judges["explore"] = lambda: sample(case, seed)
    if case.small:
        judges["reference"] = lambda: reference(case.small)
    if ours.verdict == "inconclusive" and (
        case.may_be_undecided
        or ours.report.executions == case.searched
        or (twin and judges["twin"]().verdict == "inconclusive")
    ):
        return ours.verdict, None
    if ours.verdict == "inconclusive" or (ours.verdict == "overtaken" and _is_plain(case.small)):
        return ours.verdict, Mismatch("undecided", "verify", str(ours.report))
    for name, judge in judges.items():
        if found := _contradiction(ours, judge()):
            return ours.verdict, Mismatch(found[0], name, found[1])
    return ours.verdict, None


def _is_plain(program: Program | None) -> bool:
    """Whether no atomic updates a word that another thread writes."""
    writes = (
        [e for e in program.code if e.address and e.op not in ("ld", "poll")] if program else []
    )
    return bool(program) and not any(
        "." in a.op and a.address.word == b.address.word and a.threads != b.threads
        for a, b in itertools.permutations(writes, 2)
    )


def _contradiction(ours: Result, theirs: Result) -> tuple[str, str] | None:
    if ours.verdict == "faulty":
        sound = theirs.verdict in ("proved", "at most")
        return ("false fault", str(ours.report)) if sound else None
    if ours.verdict == "proved" and theirs.verdict == "faulty":
        return "false proof", str(theirs.report)
    if theirs.verdict in ("proved", "at most") and (extra := ours.outcomes - theirs.outcomes):
        return "false outcome", _describe(extra.pop(), theirs.outcomes)
    if ours.verdict == "proved" and theirs.verdict != "at most":
        if missed := theirs.outcomes - ours.outcomes:
            return "missed outcome", _describe(missed.pop(), ours.outcomes)
    return None


def _describe(outcome: Hashable, others: set) -> str:
    """An image of memory is shown by the bytes in which it differs from the nearest other."""
    if not isinstance(outcome, bytes) or not others:
        return repr(outcome)
    differences = (
        [
            f"byte {at} is {ours:#x}, not {theirs:#x}"
            for at, (ours, theirs) in enumerate(zip(outcome, other, strict=True))
            if ours != theirs
        ]
        for other in others
    )
    return "\n".join(min(differences, key=len))
