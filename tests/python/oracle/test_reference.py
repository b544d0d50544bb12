"""The reference gives the verdicts that the ISA states, and its two halves agree."""

import itertools
import random

import pytest

from oracle.generate import CHAINS
from oracle.litmus import parse
from oracle.outcomes import executions, outcomes
from oracle.program import Address, Instruction, Launch, Program, Thread
from oracle.replay import replay, with_forced_fence_order
from oracle.simulate import simulate
from oracle.small import generate_small


def allows(first, second, condition):
    """Whether two threads of two CTAs can end in ``condition``. ``z`` is an alias of ``x``."""
    cells = itertools.zip_longest(first.split(";"), second.split(";"), fillvalue="")
    table = ";".join(["P0@cta 0,gpu 0 | P1@cta 1,gpu 0", *map("|".join, cells)])
    test = parse(f"{{ x = 0; y = 0; z @ generic aliases x; }} {table}; exists {condition}")
    found = outcomes(test.program)
    assert found
    return test.holds(found)


# The examples of 8.10 and 8.11, each beside a variant with the other verdict.
STALE = "P1:a == 1 /\\ P1:b == 0"


def test_atomics_are_atomic_only_within_each_other_s_scopes():
    add = "atom.relaxed.{}.add a, x, 1".format
    assert not allows(add("sys"), add("sys"), "x == 1")
    assert allows(add("cta"), add("gpu"), "x == 1")


def test_no_value_comes_out_of_thin_air():
    copy = "ld.weak a, y; st.weak x, a"
    assert not allows("ld.weak a, x; beq a, 0, L; st.weak y, 1; L:", copy, "x == 1")
    assert allows("ld.weak a, x; st.weak y, 1", copy, "P0:a == 1")


def test_only_weak_reads_can_go_back_in_coherence_order():
    assert not allows("st.relaxed.sys x, 1", "ld.relaxed.sys a, x; ld.relaxed.sys b, x", STALE)
    assert allows("st.weak x, 1", "ld.weak a, x; ld.weak b, x", STALE)


def test_fences_pass_a_message_within_their_scopes():
    send = "st.weak x, 1; fence.acq_rel.{}; st.relaxed.sys y, 1".format
    receive = "ld.relaxed.sys a, y; fence.acq_rel.sys; ld.weak b, x"
    assert not allows(send("sys"), receive, STALE)
    assert allows(send("cta"), receive, STALE)


def test_an_alias_needs_a_proxy_fence():
    assert not allows("st.weak x, 1; fence.proxy.alias; ld.weak a, z", "", "P0:a == 0")
    assert allows("st.weak x, 1; ld.weak a, z", "", "P0:a == 0")


@pytest.mark.parametrize(("sem", "allowed"), [("sc", False), ("acq_rel", True)])
def test_only_fence_sc_forbids_store_buffering(sem, allowed):
    threads = (f"st.weak {a}, 1; fence.{sem}.sys; ld.weak a, {b}" for a, b in ("xy", "yx"))
    assert allows(*threads, "P0:a == 0 /\\ P1:a == 0") == allowed


def test_a_reduction_forms_no_acquire_pattern():
    send, stale = "st.weak x, 1; st.release.gpu y, 1", "y == 2 /\\ P1:b == 0"
    receive = "{} y, 1; fence.acquire.gpu; ld.weak b, x".format
    assert not allows(send, receive("atom.relaxed.sys.add a,"), stale)
    assert allows(send, receive("red.relaxed.sys.add"), stale)


def racing_lines(*code):
    program = Program((Launch(warps=2),), code)
    run = simulate(program, 0)
    races = replay(program, run.launcher.log, run.found).races()
    return {(race.first.line, race.second.line, race.lacks_proxy_fence) for race in races}


A, B = ((Thread(0, 0, 0, 0, warp, 0),) for warp in range(2))
GLOBAL, SHARED, MBARRIER = Address(0), Address(0, 0), Address(896, 0)


def test_a_vector_is_morally_strong_only_with_accesses_to_its_elements():
    vector = Instruction("st", A, GLOBAL, "relaxed", "cta", 1, vector=2)
    assert not racing_lines(vector, Instruction("ld", B, Address(4), "relaxed", "cta"))
    assert racing_lines(vector, Instruction("ld", B, GLOBAL, "relaxed", "cta", size=8))


def test_a_thread_that_exits_does_not_synchronize_with_the_barrier_that_it_releases():
    store, load = Instruction("st", A, GLOBAL, value=1), Instruction("ld", B, GLOBAL)
    assert not racing_lines(store, Instruction("barrier.sync", A + B), load)
    assert racing_lines(store, Instruction("barrier.sync", B), load) == {(0, 2, False)}


def test_a_copy_s_completion_releases_the_copy_and_not_its_thread_s_past():
    assert racing_lines(
        Instruction("st", A, Address(64), value=1),
        Instruction("cp.async.bulk", A, SHARED, source=GLOBAL, size=16, mbarrier=MBARRIER),
        Instruction("mbarrier.arrive", A, sem="relaxed", scope="cta", mbarrier=MBARRIER),
        Instruction("mbarrier.wait", B, sem="acquire", scope="cta", mbarrier=MBARRIER),
        Instruction("ld", B, SHARED),
        Instruction("ld", B, Address(64)),
    ) == {(0, 5, False)}


@pytest.mark.parametrize(
    ("space", "races"), [("", False), ("shared::cta", False), ("global", True)]
)
def test_a_bulk_copy_needs_a_proxy_fence_for_its_state_space(space, races):
    assert racing_lines(
        Instruction("st", A, SHARED, value=1),
        Instruction("fence.proxy", A, scope=space, proxy="async"),
        Instruction("cp.async.bulk", A, GLOBAL, source=SHARED, size=16),
    ) == ({(0, 2, True)} if races else set())


def test_a_chain_that_is_not_weakened_has_no_race():
    for seed in range(400):
        program = CHAINS[seed % len(CHAINS)](random.Random(seed)).program
        run = simulate(program, seed)
        assert run.finished, f"{program}\n{run.findings[0]}"
        assert {finding.rule for finding in run.findings} <= {"poison-read"}, str(program)
        assert not replay(program, run.launcher.log, run.found).races(), str(program)


def test_the_simulator_gives_only_outcomes_that_the_model_allows():
    for seed in range(100):
        program = generate_small(seed)
        allowed = outcomes(program)
        for schedule in range(3):
            assert simulate(program, schedule).launcher.outcome() in allowed, str(program)


def test_a_log_gives_the_races_of_the_executions_that_could_have_written_it():
    """Replay derives part of Fence-SC order, and enumeration tries every such order.

    A race that replay adds must be one that the program has in another execution.
    """

    def lines(execution):
        return {frozenset((race.first.line, race.second.line)) for race in execution.races()}

    forced = 0
    for seed in range(1500):
        program = generate_small(seed, logs=True)
        if seed > 100 and sum(each.sem == "sc" for each in program.code) < 2:
            continue
        if any(each.op == "red.add" for each in program.code):
            continue  # Its place among the writes is not logged.
        possible = {}
        for execution, _ in executions(program):
            traces = execution.graph.traces
            strong = tuple(e.loaded for trace in traces for e in trace.events if e.scope >= 0)
            logs = {trace.thread: trace.log for trace in traces}
            possible.setdefault(strong, (logs, set()))[1].update(lines(execution))
        in_any = set().union(*(races for _, races in possible.values()))
        for logs, expected in possible.values():
            execution = with_forced_fence_order(replay(program, logs.__getitem__, {}))
            assert expected <= lines(execution) <= in_any, f"{seed}\n{program}\n{logs}"
            forced += bool(execution.fence_sc)
    assert forced
