"""The search finds the outcomes that plain enumeration finds, and those that the model allows.

``TIRX_SYNC_EXHAUSTIVE=1`` tries thirty times the programs.
"""

import os
import random

import numpy as np
import pytest

from oracle.generate import generate_small
from oracle.outcomes import Outcome, executions, has_load_buffering
from oracle.simulate import Launcher
from support.snippet import only, source, wait
from tirx_sync import sim
from tirx_sync.sim.search import verification

SCALE = 30 if os.environ.get("TIRX_SYNC_EXHAUSTIVE") else 1
REMARKS = "the result depends on the schedule", "findings of lost-signal were ignored"


def search(scenario, **options):
    """The verdict, and what ``scenario`` returned in each execution.

    The verdict is ``"overtaken"`` if the only gap is that an atomic may take effect out of turn.
    """
    found = set()
    options |= {"progress": False, "ignore": ["lost-signal"]}  # It is no part of the model.
    report = sim.verify(lambda machine: found.add(scenario(machine)), **options)
    if report.verdict == "inconclusive":
        gaps = [note for note in report.notes if not note.startswith(REMARKS)]
        if gaps and all("may take effect before" in note for note in gaps):
            return "overtaken", found
    return report.verdict, found


def reference(program):
    """Whether any execution races, and the outcomes of those with no load buffering."""
    races, allowed = False, set()
    for execution, final in executions(program):
        if has_load_buffering(execution):
            continue
        races |= bool(execution.races())
        registers = {trace.thread: trace.registers for trace in execution.graph.traces}
        memories = [{}]
        for offset, values in final.items():
            memories = [memory | {offset: value} for memory in memories for value in values]
        allowed |= {Outcome.of(registers, memory) for memory in memories}
    return races, allowed


def updates_what_another_writes(program):
    """The model may then put the two in another order than that in which they ran."""
    return any(
        a.op not in ("ld", "poll")
        and "." in b.op
        and a.address
        and a.address == b.address
        and (a.threads != b.threads or len(a.threads) > 1)
        for a in program.code
        for b in program.code
    )


def strengthened(program):
    """Most random programs race. With every access at system scope, none does."""
    code = [
        each._replace(sem=each.sem or "relaxed", scope="sys") if each.address else each
        for each in program.code
    ]
    return type(program)(program.launches, tuple(code))


def test_the_outcomes_are_those_of_the_reference_model():
    verdicts = set()
    for seed in range(60 * SCALE):
        program = generate_small(seed)
        program = strengthened(program) if seed % 3 else program
        races, allowed = reference(program)
        launcher = Launcher(program)

        def scenario(machine, launcher=launcher):
            launcher(machine)
            machine.synchronize()
            return launcher.outcome()

        verdict, found = search(scenario, gpus=launcher.gpus, arch="sm_90a")
        verdicts.add(verdict)
        if verdict == "overtaken":
            assert updates_what_another_writes(program), f"{seed}\n{program}"
        else:
            assert verdict == ("faulty" if races else "proved"), f"{seed}\n{program}"
        assert races or found <= allowed, f"{seed}\n{program}"
        assert verdict != "proved" or found == allowed, f"{seed}\n{program}"
    assert verdicts == {"proved", "faulty", "overtaken"}


KEEP = "mad.lo.u32 %result, %result, 7, %r0;"


def until(poll, comparison):
    return f"{{ again: {poll} setp.{comparison} @!%p0 bra again; }}"


def memory_statement(rng):
    word, value = f"[%memory+{rng.choice([0, 0, 4])}]", rng.randint(1, 2)
    load = f"ld.{rng.choice(['relaxed', 'acquire'])}.gpu.u32 %r0, {word};"
    test = f"{rng.choice(['eq', 'ge', 'ge', 'ne', 'le'])}.u32 %p0, %r0, {value};"
    either = "ld.relaxed.gpu.u32 %r0, [%memory]; ld.relaxed.gpu.u32 %r1, [%memory+4];"
    logic = rng.choice(["or", "and"])
    both = f"ne.u32 %p0, %r0, 0; setp.ne.u32 %p1, %r1, 0; {logic}.pred %p0, %p0, %p1;"
    release = rng.choice(["relaxed", "release"])
    return rng.choice(
        [
            *[f"st.{release}.gpu.u32 {word}, {value};"] * 3,
            *[f"red.{release}.gpu.add.u32 {word}, 1;"] * 4,
            *[load + KEEP] * 2,
            load,
            f"atom.add.u32 %r0, {word}, 1; {KEEP}",
            f"atom.exch.b32 %r0, {word}, {value};",
            f"atom.cas.b32 %r0, {word}, {value - 1}, {value}; {KEEP}",
            *[until(load, test)] * 2,
            until(load, test) + KEEP,
            f"{{ {load} setp.{test} @%p0 bra done; {until(load, test)} done: }}",
            until(either, both) + rng.choice(["", KEEP]),
            until("atom.acquire.gpu.cas.b32 %r0, [%memory+8], 0, 1;", "eq.u32 %p0, %r0, 0;")
            + "ld.u32 %r0, [%memory+12]; st.u32 [%memory+12], %thread;"
            + f"{KEEP} st.release.gpu.u32 [%memory+8], 0;",
            rng.choice(["fence.sc.gpu;", "fence.acq_rel.gpu;"]),
            rng.choice(["st.u32 [%memory+16], %block;", f"ld.u32 %r0, [%memory+16]; {KEEP}"]),
        ]
    )


def counter_statement(rng):
    """Atomics that commute, tickets that are only tested, and what can tell their order."""
    word, value = f"[%memory+{rng.choice([0, 0, 0, 4])}]", rng.choice([1, 1, 1, 2, 3])
    sem = rng.choice(["relaxed", "relaxed", "release", "acq_rel"])
    ticket = f"atom.{sem}.gpu.{rng.choice(['add'] * 4 + ['inc'])}.u32 %r0, {word}, {value};"
    test = f"{rng.choice(['eq', 'eq', 'lt', 'ge'])} %r0, {rng.randint(0, 3)}"
    mine = "mad.wide.u32 %d0, %block, 4, %memory; st.relaxed.gpu.u32 [%d0+16], 1;"
    other = f"ld{rng.choice(['.relaxed.gpu'] * 4 + [''])}.u32 %r0,"
    other += f"[%memory+{rng.choice([16, 20, 24])}];"
    load = f"ld.{rng.choice(['relaxed', 'acquire'])}.gpu.u32 %r1, {word};"
    won = "mad.lo.u32 %result, %result, 7, 1;"
    return rng.choice(
        [
            *[ticket + only(test, won)] * 5,
            *[mine + ticket + only(test, other + KEEP)] * 3,
            ticket + "shr.u32 %r0, %r0, 1;" + KEEP,
            ticket + until(load + "xor.b32 %r1, %r1, %r0;", "ge.u32 %p0, %r1, 2;"),
            *[ticket] * 2,
            *[f"red.{rng.choice(['add.u32'] * 3 + ['max.u32', 'or.b32'])} {word}, {value};"] * 3,
            until(load, f"{rng.choice(['ge', 'ge', 'eq'])}.u32 %p0, %r1, {rng.randint(1, 3)};"),
            load + "mov.u32 %r0, %r1;" + KEEP,
            "fence.sc.gpu;",
        ]
    )


def meeting_statement(rng):
    """For blocks of two threads: loops that vote or meet at a barrier."""
    word, value = f"[%memory+{rng.choice([0, 0, 4])}]", rng.randint(1, 2)
    test = f"{rng.choice(['ge', 'ge', 'eq'])}.u32 %p0, %r0, {value};"
    poll = f"mov.u32 %r0, 0; @%first ld.relaxed.gpu.u32 %r0, {word};"
    each = (
        "and.b32 %r1, %thread, 1; mad.wide.u32 %d0, %r1, 4, %memory; ld.relaxed.gpu.u32 %r0, [%d0];"
    )
    share = (
        "bar.sync 0; @%first st.shared.u32 [words], %r0; bar.sync 0; ld.shared.u32 %r0, [words];"
    )
    return rng.choice(
        [
            *[f"@%first st.relaxed.gpu.u32 {word}, {value};"] * 3,
            *[f"@%first red.add.u32 {word}, 1;"] * 3,
            until(poll + share, test) + KEEP,
            until(poll, test + "bar.red.or.pred %p0, 0, %p0;") + KEEP,
            until(each, test + f"vote.sync.{rng.choice(['any', 'all'])}.pred %p0, %p0, -1;") + KEEP,
            f"@%first atom.add.u32 %r0, {word}, 1;"
            + share
            + only("eq %r0, 1", "mov.u32 %result, 1;"),
            "elect.sync _|%p1, -1; @%p1 atom.exch.b32 %r0, [%memory+8], %lane;",
        ]
    )


def barrier_statement(rng):
    bar, parity = f"bars+{rng.choice([0, 0, 8])}", rng.choice([0, 0, 0, 1])
    test = f"mbarrier.test_wait.parity.shared.b64 %p0, [{bar}], {parity}; selp.u32 %r0, 1, 2, %p0;"
    return rng.choice(
        [
            *[f"mbarrier.arrive.shared.b64 _, [{bar}];"] * 6,
            *[wait(bar, parity)] * 2,
            *[test + KEEP] * 2,
            "".join(f"mbarrier.{op}_tx.shared.b64 [{bar}], 4;" for op in ("expect", "complete")),
            f"bar.{rng.choice(['arrive', 'sync'])} 1, 64;",
            f"atom.add.u32 %r0, [%memory], 1; {KEEP}",
            f"ld.relaxed.gpu.u32 %r0, [%memory]; {KEEP}",
        ]
    )


def random_kernel(seed):
    """Two or three threads: of as many CTAs, warps or lanes, or of warps that share barriers."""
    rng = random.Random(seed)
    count, kind = rng.choice([2, 2, 3]), rng.choice(["block", "warp", "lane", "bars", "bars"])
    statement = barrier_statement if kind == "bars" else memory_statement
    body = "" if kind in ("block", "lane") else "setp.ne.u32 %p0, %lane, 0; @%p0 exit;"
    if kind == "bars":
        counts = rng.randint(1, 2), rng.randint(1, 3)
        body += "".join(
            f"@%first mbarrier.init.shared.b64 [bars+{8 * i}], {n};" for i, n in enumerate(counts)
        )
        body += "bar.sync 0;"
    for who in range(count):
        lines = "\n".join(statement(rng) for _ in range(rng.randint(1, 5 - count)))
        body += only(f"eq %{'warp' if kind == 'bars' else kind}, {who}", lines)
    shape = {"block": (count, 1), "lane": (1, count)}.get(kind, (1, 32 * count))
    options = {"resident_ctas": rng.choice([1, 2])} if kind == "block" and seed % 3 == 0 else {}
    return source(body), shape, options


def random_counters(seed):
    """Three or four blocks, most of which run the same lines."""
    rng = random.Random(seed)
    count = rng.choice([3, 3, 4])
    common = counter_statement(rng)
    lines = [rng.choice([common, common, counter_statement(rng)]) for _ in range(count)]
    lines[rng.randrange(count)] += counter_statement(rng) * (count == 3)
    body = "".join(only(f"eq %block, {who}", text) for who, text in enumerate(lines))
    return source(body), (count, 1), {"resident_ctas": 2} if seed % 8 == 0 and count == 3 else {}


def random_meetings(seed):
    rng = random.Random(seed)
    lines = [
        "".join(meeting_statement(rng) for _ in range(count)) for count in (2, rng.randint(1, 2))
    ]
    body = "".join(only(f"eq %block, {who}", text) for who, text in enumerate(lines))
    return source(body), (2, 2), {}


def multimem_statement(rng):
    """%d1 is the multicast address of %memory."""
    offset, value = rng.choice([0, 0, 4]), rng.randint(1, 2)
    own, every = f"[%memory+{offset}]", f"[%d1+{offset}]"
    release, acquire = rng.choice(["relaxed", "release"]), rng.choice(["relaxed", "acquire"])
    load = f"ld.{acquire}.sys.u32 %r0, {own};"
    total = f"multimem.ld_reduce.{acquire}.sys.global.add.u32 %r0, {every};"
    return rng.choice(
        [
            *[f"multimem.st.{release}.sys.global.u32 {every}, {value};"] * 3,
            *[f"multimem.red.{release}.sys.global.add.u32 {every}, {value};"] * 2,
            *[total + KEEP] * 3,
            *[load + KEEP] * 2,
            f"st.{release}.sys.u32 {own}, {value};",
            until(rng.choice([load, total]), f"ge.u32 %p0, %r0, {value};"),
        ]
    )


def random_multimem(seed):
    """One thread on each of two or three GPUs. The word at 8 has its rank."""
    rng = random.Random(seed)
    count = rng.choice([2, 2, 3])
    body = "ld.u64 %d1, [%memory+16]; ld.u32 %block, [%memory+8];"
    for who in range(count):
        lines = "".join(multimem_statement(rng) for _ in range(rng.randint(1, 5 - count)))
        body += only(f"eq %block, {who}", lines)
    return source(body), (1, 1), {"gpus": count}


def compare_with_enumeration(make, seed, monkeypatch):
    ptx, (grid, block), options = make(seed)

    def scenario(machine):
        gpus = options.get("gpus", 1)
        results = [np.zeros(grid * block, "uint32") for _ in range(gpus)]
        memories = [np.zeros(8, "uint32") for _ in range(gpus)]
        every = machine.multicast(memories).address if gpus > 1 else 0
        for gpu, memory in enumerate(memories):
            memory[2], memory.view("uint64")[2] = gpu, every
            machine.launch_ptx(ptx, results[gpu], memory, grid=grid, block=block, gpu=gpu)
        machine.synchronize()
        return tuple(array.tobytes() for array in (*results, *memories))

    monkeypatch.setattr(verification, "_SAMPLES", 0)
    monkeypatch.setattr(verification, "_REDUCES", True)
    verdict, found = search(scenario, **options)
    monkeypatch.setattr(verification, "_REDUCES", False)
    expected, enumerated = search(scenario, schedules=400 * min(SCALE, 5), **options)
    assert verdict != "inconclusive", f"{seed}\n{ptx}"
    # Only the reductions can tell that the order of two atomics that commute is never seen.
    agreed = expected == verdict or (expected, verdict) == ("overtaken", "proved")
    assert agreed or expected == "inconclusive", f"{seed}\n{ptx}"
    if verdict != "faulty":
        assert enumerated == found if agreed else enumerated <= found, f"{seed}\n{ptx}"
        monkeypatch.undo()
        sampled = set()
        report = sim.explore(
            lambda machine: sampled.add(scenario(machine)),
            schedules=6,
            progress=False,
            ignore=["lost-signal"],
            **options,
        )
        assert all(finding.severity != "error" for finding in report.findings), f"{seed}\n{ptx}"
        assert verdict == "overtaken" or sampled <= found, f"{seed}\n{ptx}"
    return expected


@pytest.mark.parametrize(
    ("make", "count"),
    [(random_kernel, 100), (random_counters, 25), (random_meetings, 25), (random_multimem, 40)],
)
def test_the_outcomes_and_the_verdict_are_those_of_plain_enumeration(make, count, monkeypatch):
    verdicts = [compare_with_enumeration(make, seed, monkeypatch) for seed in range(count * SCALE)]
    assert min(map(verdicts.count, ("proved", "faulty"))) > len(verdicts) // 20
