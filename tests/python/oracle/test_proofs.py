"""``sim.verify`` agrees with plain enumeration, with ``sim.explore`` and with the reference."""

import os
from collections import Counter

import pytest

from oracle import proofs
from oracle.program import (
    GRID_WAIT,
    MULTICAST,
    TRIGGER,
    Address,
    Instruction,
    Launch,
    Program,
    Thread,
)
from oracle.proofs import FAMILIES, compare_search, of_program, search

SCALE = 30 if os.environ.get("TIRX_SYNC_EXHAUSTIVE") else 1
PROGRAMS = {"litmus": 60, "launches": 100, "multimem": 40, "chains": 250, "loops": 100}
PROGRAMS |= {"counters": 25, "votes": 25, "multimem loops": 40}
PROGRAMS |= {"updates": 60, "elections": 60, "registers": 40, "broadcasts": 80}


@pytest.mark.parametrize("family", FAMILIES)
def test_no_other_judge_contradicts_the_verdict_or_the_outcomes(family):
    verdicts = Counter()
    for seed in range(PROGRAMS[family] * SCALE):
        verdict, mismatch = compare_search(FAMILIES[family](seed), seed)
        assert not mismatch, f"`python -m oracle {seed} 1 --verify '{family}'` prints it"
        verdicts[verdict] += 1
    assert verdicts["proved"] > verdicts.total() // 10
    assert family == "multimem" or verdicts["faulty"] > verdicts.total() // 20


def test_the_search_takes_generated_broadcasts_for_waits_and_their_twins_for_loops():
    shorter = 0
    for case in map(FAMILIES["broadcasts"], range(40)):
        ours, twin = (search(each, reduces=True) for each in (case, case.twin))
        shorter += ours.verdict == "proved" and ours.report.executions < twin.report.executions
    assert shorter >= 5


def test_updates_of_different_scopes_do_not_commute():
    """Five reductions signal one poll, which races only if one of CTA scope comes last."""
    assert compare_search(FAMILIES["chains"](6059), 6059) == ("faulty", None)


def test_a_proof_that_takes_a_warps_load_as_one_is_held_to_every_outcome_of_that_kind(monkeypatch):
    """A warp loads a word while two reductions change it. Lane by lane, it has more outcomes."""
    case = FAMILIES["chains"](68655)
    ours = search(case, reduces=True)
    assert search(case, reduces=False).outcomes - ours.outcomes
    assert compare_search(case, 68655) == ("proved", None)

    for lost in search(case, reduces=False, loads_as_one=True).outcomes:
        fewer = ours._replace(outcomes=ours.outcomes - {lost})
        monkeypatch.setattr(
            proofs,
            "search",
            lambda case, fewer=fewer, **how: fewer if how["reduces"] else search(case, **how),
        )
        kind, judge, detail = compare_search(case, 68655)[1]
        assert (kind, judge) == ("missed outcome", "enumeration")
        assert 0 < len(detail.splitlines()) <= 64


def test_a_narrow_poll_races_until_it_acquires_from_a_multimem_release_that_saw_the_write():
    assert compare_search(FAMILIES["chains"](22599), 22599) == ("faulty", None)


def thread(launch, warp=0, gpu=0, cta=0):
    return (Thread(gpu, launch, 0, cta, warp, 0),)


def registers(program, reader, *names):
    result = search(of_program(program), reduces=True)
    assert result.verdict == "proved", result.report
    return {tuple(each.register(*reader, name) for name in names) for each in result.outcomes}


def test_a_dependent_launch_that_does_not_wait_may_miss_a_store_before_the_trigger():
    code = (
        Instruction("st", thread(0), Address(0), "relaxed", "gpu", 1),
        Instruction(TRIGGER, thread(0)),
        Instruction("ld", thread(1), Address(0), "relaxed", "gpu", register="r"),
    )
    program = Program((Launch(), Launch(dependent=True)), code)
    assert registers(program, thread(1), "r") == {(0,), (1,)}


def test_a_dependent_launch_follows_a_launch_of_its_chain_that_the_host_has_waited_for():
    code = (
        Instruction("st", thread(0), Address(0), value=1),
        Instruction(TRIGGER, thread(1)),
        Instruction("ld", thread(1), Address(4), "relaxed", "gpu"),
        Instruction("ld", thread(2), Address(0), register="r"),
    )
    last = Launch(dependent=True, after=(0,), host_waits=True)
    program = Program((Launch(), Launch(dependent=True), last), code)
    assert registers(program, thread(2), "r") == {(1,)}


def test_a_multimem_release_on_one_replica_does_not_show_it_on_another():
    every, reader = Address(0, alias=MULTICAST), thread(1, gpu=1)
    code = (
        Instruction("st", thread(0), every, "release", "sys", 1),
        Instruction("ld", reader, every.on(1), "acquire", "sys", register="own"),
        Instruction("ld", reader, every.on(0), "relaxed", "sys", register="other"),
    )
    assert (1, 0) in registers(Program((Launch(0), Launch(1)), code), reader, "own", "other")


@pytest.mark.parametrize("waiting", [[0], [1], [0, 1]])
def test_a_third_launch_is_proved_to_follow_the_first_only_if_every_trigger_waits(waiting):
    code = (
        Instruction("st", thread(0), Address(0), value=1),
        Instruction(GRID_WAIT, sum((thread(1, warp) for warp in waiting), ())),
        Instruction("ld", thread(1, 1), Address(4), "relaxed", "gpu"),
        Instruction(TRIGGER, thread(1, 0) + thread(1, 1)),
        Instruction("ld", thread(2), Address(0)),
    )
    program = Program((Launch(), Launch(warps=2, dependent=True), Launch(dependent=True)), code)
    proved = search(of_program(program), reduces=True).verdict == "proved"
    assert proved == (waiting == [0, 1])


@pytest.mark.parametrize("sender", [0, 1])
@pytest.mark.parametrize(("place", "verdict"), [(0, "proved"), (1, "faulty")])
def test_a_cluster_barrier_keeps_a_cta_alive_only_for_stores_before_the_arrival(
    sender, place, verdict
):
    """The other lanes of the sender's warp have exited, which the barrier also waits for."""
    both = thread(0) + thread(0, cta=1)
    code = [
        Instruction("barrier.cluster.arrive", both, sem="release"),
        Instruction("barrier.cluster.wait", both),
    ]
    code.insert(place, Instruction("st", thread(0, cta=sender), Address(0, 1 - sender), value=1))
    program = Program((Launch(ctas=2, cluster=2),), tuple(code), layout="branches")
    assert search(of_program(program), reduces=True).verdict == verdict
