"""The search finds the outcomes that plain enumeration finds, and those that the model allows.

``TIRX_SYNC_EXHAUSTIVE=1`` tries thirty times the programs.
"""

import os
import random

import numpy as np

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

    The verdict is ``"overtaken"`` if the only doubt is that an atomic may precede a store.
    """
    found = set()
    options |= {"progress": False, "ignore": ["lost-signal"]}  # It is no part of the model.
    report = sim.verify(lambda machine: found.add(scenario(machine)), **options)
    if report.verdict == "inconclusive":
        doubts = [note for note in report.notes if not note.startswith(REMARKS)]
        if doubts and all("may precede a store that ran before it" in note for note in doubts):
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


def updates_what_another_stores(program):
    """The model may then put the atomic before a store that was executed earlier."""
    return any(
        a.op == "st" and "." in b.op and a.address == b.address and a.threads != b.threads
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
            assert updates_what_another_stores(program), f"{seed}\n{program}"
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


def compare_with_enumeration(seed, monkeypatch):
    ptx, (grid, block), options = random_kernel(seed)

    def scenario(machine):
        results, memory = np.zeros(grid * block, "uint32"), np.zeros(8, "uint32")
        machine.launch_ptx(ptx, results, memory, grid=grid, block=block)
        machine.synchronize()
        return results.tobytes(), memory.tobytes()

    monkeypatch.setattr(verification, "_SAMPLES", 0)
    monkeypatch.setattr(verification, "_REDUCES", True)
    verdict, found = search(scenario, **options)
    monkeypatch.setattr(verification, "_REDUCES", False)
    expected, enumerated = search(scenario, schedules=400 * min(SCALE, 5), **options)
    assert verdict != "inconclusive", f"{seed}\n{ptx}"
    assert expected in (verdict, "inconclusive"), f"{seed}\n{ptx}"
    if verdict != "faulty":
        assert enumerated == found if expected == verdict else enumerated <= found, f"{seed}\n{ptx}"
    return expected


def test_the_outcomes_and_the_verdict_are_those_of_plain_enumeration(monkeypatch):
    verdicts = [compare_with_enumeration(seed, monkeypatch) for seed in range(100 * SCALE)]
    assert min(map(verdicts.count, ("proved", "faulty"))) > len(verdicts) // 5
