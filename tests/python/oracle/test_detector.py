"""The race detector agrees with the reference on random programs."""

import os

import pytest

from oracle.compare import compare
from oracle.generate import generate
from oracle.simulate import simulate

BATCHES = 8
PROGRAMS = 100_000 if os.environ.get("TIRX_SYNC_EXHAUSTIVE") else 4000


@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_race_has_a_finding_and_no_sound_program_has_one(batch):
    seeds = range(batch, PROGRAMS, BATCHES)
    racy = 0
    for seed in seeds:
        verdict = compare(generate(seed), seed)
        assert not verdict.mismatch, f"`python -m oracle {seed} 1` shrinks it"
        racy += bool(verdict.races)
    assert 0.35 < racy / len(seeds) < 0.65


def test_a_warp_that_spins_does_not_hold_back_a_copy_on_another_gpu():
    seed = 32935  # Its schedule is by priorities, and its poll is a weak load that never parks.
    assert simulate(generate(seed), seed).finished


@pytest.mark.parametrize("seed", [6081, 32645])
def test_a_copy_over_a_release_leaves_only_the_copy_to_be_ordered(seed):
    assert compare(generate(seed), seed).mismatch is None
