"""The race detector agrees with the reference on random programs."""

import os

import pytest

from oracle.compare import can_miss_its_value, compare
from oracle.generate import generate
from oracle.program import (
    FLAGS,
    MBARRIERS,
    MULTICAST,
    Address,
    Instruction,
    Launch,
    Program,
    Thread,
)

BATCHES = 8
PROGRAMS = 100_000 if os.environ.get("TIRX_SYNC_EXHAUSTIVE") else 3200


@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_race_has_a_finding_and_no_sound_program_has_one(batch):
    seeds = range(batch, PROGRAMS, BATCHES)
    racy = 0
    for seed in seeds:
        verdict = compare(generate(seed), seed)
        assert not verdict.mismatch, f"`python -m oracle {seed} 1` shrinks it"
        racy += bool(verdict.races)
    assert 0.35 < racy / len(seeds) < 0.65


def test_the_default_schedule_too():
    """It alone has no stale reads, and puts off atomics."""
    for seed in range(PROGRAMS // 4):
        mismatch = compare(generate(seed), 0).mismatch
        assert not mismatch, f"`python -m oracle {seed} 1 --schedule 0` shrinks it"


A, B, C = ((Thread(0, 0, cta, cta, warp, 0),) for cta, warp in [(0, 0), (1, 0), (1, 1)])


def judge(launch, *code):
    verdict = compare(Program((launch,), code), 0)
    assert verdict.judged and not verdict.mismatch, verdict
    return {finding.severity for finding in verdict.findings}


@pytest.mark.parametrize(("fencing", "severity"), [(B, "note"), (A, "error")])
def test_an_arrival_relays_only_a_fence_sc_within_the_scope_of_its_wait(fencing, severity):
    flag, on = Address(FLAGS), {"mbarrier": Address(MBARRIERS, 1), "scope": "cta"}
    relay = (Thread(0, 0, 1, 1, 2, 0),)
    assert judge(
        Launch(ctas=2, warps=3),
        Instruction("st", fencing, Address(0), value=1),
        Instruction("fence", fencing, sem="sc", scope="gpu"),
        Instruction("st", fencing, flag, "relaxed", "gpu", 1),
        Instruction("poll", relay, flag, "acquire", "gpu", 1, 1),
        Instruction("mbarrier.arrive", relay, sem="relaxed", **on),
        Instruction("mbarrier.wait", C, sem="acquire", **on),
        Instruction("ld", C, Address(0)),
    ) == {severity}


def test_a_zero_that_a_copy_wrote_forces_no_order_of_fences():
    fence = Instruction("fence", B + C, sem="sc", scope="gpu")
    assert not judge(
        Launch(ctas=2, warps=2),
        Instruction("cp.async", B, Address(0, 1), source=Address(0)),
        Instruction("cp.async.commit_group", B),
        Instruction("cp.async.wait_group", B),
        *[Instruction("barrier.sync", B + C), fence] * 2,
        Instruction("ld", B + C, Address(0, 1), "relaxed", "gpu"),
    )


@pytest.mark.parametrize(("written", "severities"), [(2, set()), (1, {"error"})])
def test_each_element_of_a_vector_acquires_for_itself(written, severities):
    flag = Address(FLAGS)
    assert severities == judge(
        Launch(ctas=2, warps=2),
        Instruction("st", A, Address(0), value=1, size=8),
        Instruction("st", A, Address(0), "release", "gpu", 2, vector=written),
        Instruction("st", A, flag, "relaxed", "gpu", 1),
        Instruction("poll", B, flag, "relaxed", "gpu", 1, 1),
        Instruction("ld", B, Address(0), "acquire", "gpu", vector=2),
    )


@pytest.mark.parametrize(("fenced", "severities"), [(True, set()), (False, {"error"})])
def test_a_store_that_a_copy_has_overwritten_needs_no_second_proxy_fence(fenced, severities):
    tile, on = Address(0, 1), {"mbarrier": Address(MBARRIERS, 1), "scope": "cta"}
    assert severities == judge(
        Launch(ctas=2, warps=2),
        Instruction("st", B, tile, value=1),
        Instruction("barrier.sync", B + C),
        *[Instruction("fence.proxy", C, proxy="async")] * fenced,
        Instruction("cp.async.bulk", C, tile, source=Address(0), size=16, **on),
        Instruction("mbarrier.arrive", C, sem="relaxed", **on),
        Instruction("mbarrier.wait", B, sem="acquire", **on),
        Instruction("cp.async.bulk", B, Address(32), source=tile, size=16),
        Instruction("cp.async.bulk.commit_group", B),
        Instruction("cp.async.bulk.wait_group", B),
    )


@pytest.mark.parametrize("answers", [False, True])
def test_a_hang_is_no_mismatch_only_if_a_store_can_overtake_a_poll(answers):
    flag, answer, looped = Address(FLAGS), Address(FLAGS + 8), {"rounds": 2}
    reply = [
        Instruction("red.add", B, answer, "relaxed", "gpu", 1, **looped),
        Instruction("poll", A, answer, "relaxed", "gpu", 1, 1, **looped),
    ]
    code = (
        Instruction("st", A, flag, "relaxed", "gpu", 1, **looped),
        Instruction("poll", B, flag, "relaxed", "gpu", 1, 1, **looped),
        *reply * answers,
    )
    assert can_miss_its_value(Program((Launch(ctas=2),), code), [1]) != answers


@pytest.mark.parametrize(("sem", "can_hang"), [("", True), ("relaxed", False)])
def test_a_weak_poll_does_not_order_the_store_after_it(sem, can_hang):
    flag = Address(FLAGS)
    code = (
        Instruction("st", A, flag, "relaxed", "gpu", 2),
        Instruction("poll", B, flag, sem, sem and "gpu", 2, 2),
        Instruction("st", B, flag, "relaxed", "gpu", 4),
        Instruction("poll", C, flag, "relaxed", "gpu", 4, 4),
    )
    assert can_miss_its_value(Program((Launch(ctas=2, warps=2),), code), [3]) == can_hang


@pytest.mark.parametrize(("sem", "severities"), [("release", set()), ("relaxed", {"error"})])
def test_an_acquire_follows_what_a_multimem_release_has_observed(sem, severities):
    flag, done = Address(FLAGS, alias=MULTICAST), Address(FLAGS + 8)
    first, second, reader = (Thread(g, g, 0, 0, w, 0) for g, w in [(0, 0), (0, 1), (1, 0)])
    code = (
        Instruction("red.add", (first,), flag, "relaxed", "cta", 1),
        Instruction("st", (first,), done, "relaxed", "sys", 1),
        Instruction("poll", (second,), done, "relaxed", "sys", 1, 1),
        Instruction("red.add", (second,), flag, sem, "sys", 2),
        Instruction("st", (second,), done, "relaxed", "sys", 2),
        Instruction("poll", (reader,), done, "relaxed", "sys", 2, 2),
        Instruction("ld", (reader,), flag.on(1), "acquire", "sys"),
    )
    verdict = compare(Program((Launch(warps=2), Launch(gpu=1)), code), 0)
    assert not verdict.mismatch and {f.severity for f in verdict.findings} == severities


@pytest.mark.parametrize(("sem", "can_hang"), [("relaxed", True), ("release", False)])
def test_a_relaxed_signal_does_not_order_two_stores_to_a_flag(sem, can_hang):
    flag, signal = Address(FLAGS), Address(FLAGS + 8)
    code = (
        Instruction("st", A, flag, "relaxed", "gpu", 1),
        Instruction("st", A, signal, sem, "gpu", 1),
        Instruction("poll", B, signal, "acquire", "gpu", 1, 1),
        Instruction("st", B, flag, "relaxed", "gpu", 2),
        Instruction("poll", C, flag, "relaxed", "gpu", 2, 2),
    )
    assert can_miss_its_value(Program((Launch(ctas=2, warps=2),), code), [4]) == can_hang


def test_fences_are_not_ordered_by_which_of_two_writes_came_first():
    flag = Address(FLAGS)
    code = (
        Instruction("st", A, Address(0), value=1),
        Instruction("fence", A, sem="sc", scope="gpu"),
        Instruction("red.add", A, flag, "relaxed", "gpu", 1),
        Instruction("st", B, flag, "relaxed", "gpu", 2),
        Instruction("fence", B, sem="sc", scope="gpu"),
        Instruction("st", B, Address(0), value=2),
    )
    for seed in range(8):
        verdict = compare(Program((Launch(ctas=2),), code), seed)
        assert verdict.races and not verdict.mismatch, verdict


def test_a_thread_may_be_rounds_ahead_with_its_reductions():
    flag, looped = Address(FLAGS), {"rounds": 3}
    program = Program(
        (Launch(ctas=2),),
        (
            Instruction("red.add", A, flag, "relaxed", "gpu", 1, **looped),
            Instruction("red.add", B, flag, "relaxed", "gpu", 2, **looped),
            Instruction("poll", B, flag, "acquire", "cta", 3, 3, **looped),
        ),
    )
    verdicts = [compare(program, seed) for seed in range(8)]
    assert not any(verdict.mismatch for verdict in verdicts)
    assert not all(verdict.findings for verdict in verdicts)


def test_two_copies_of_one_value_hide_no_race_with_an_atomic_between_them():
    copy = {"address": Address(0, 1), "source": Address(0), "size": 8}
    program = Program(
        (Launch(ctas=2, warps=2),),
        (
            Instruction("cp.async", B, **copy),
            Instruction("atom.exch", C, Address(0, 1), "relaxed", "cta", 1, size=8),
            Instruction("cp.async", C, **copy),
        ),
    )
    for seed in range(40):
        verdict = compare(program, seed)
        assert verdict.races and not verdict.mismatch, verdict


def test_stores_that_repeat_a_copys_value_need_not_follow_what_the_copy_overwrote():
    tile, on = Address(0, 1), {"mbarrier": Address(MBARRIERS, 1), "scope": "cta"}
    both = (*C, C[0]._replace(lane=1))
    assert judge(
        Launch(ctas=2, warps=2),
        Instruction("st", B, tile, value=1),
        Instruction("fence.proxy", B, proxy="async"),
        Instruction("cp.async.bulk", B, tile, source=Address(0), size=16, **on),
        Instruction("mbarrier.arrive", B, sem="relaxed", **on),
        Instruction("mbarrier.wait", both, sem="acquire", **on),
        Instruction("st", both, tile, value=0),
    ) == {"note"}
