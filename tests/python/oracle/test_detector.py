"""The race detector agrees with the reference on random programs."""

import os

import pytest

from oracle.compare import compare
from oracle.generate import generate
from oracle.program import FLAGS, MBARRIERS, Address, Instruction, Launch, Program, Thread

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
