"""Warp collectives under divergence. The H100 recording covers their values."""

import numpy as np
import pytest

from differential import harness
from differential.harness import snippets
from support import snippet
from tirx_sync import SyncError, sim

LANE = np.arange(harness.THREADS) % 32


def run(code):
    return harness.run(sim.run_ptx, snippets(code, "b32 pred ="))[0]


def test_lanes_meet_through_different_instructions_of_one_form():
    result, _ = run("""
        .reg .b32 %x;
        setp.lt.u32 %e, %lane, 16;
        @%e bra low;
        add.u32 %x, %lane, 100;
        shfl.sync.bfly.b32 %d, %x, 16, 31, -1;
        bra done;
        low: shfl.sync.bfly.b32 %d, %lane, 16, 31, -1;
        done:
    """)
    np.testing.assert_array_equal(result, np.where(LANE < 16, LANE + 116, LANE - 16))


def test_lanes_at_different_forms_never_meet():
    with pytest.raises(SyncError, match=r"deadlock"):
        run("""
            setp.lt.u32 %e, %lane, 16;
            @%e bra low;
            redux.sync.add.u32 %d, %lane, -1;
            bra done;
            low: redux.sync.max.u32 %d, %lane, -1;
            done:
        """)


def test_lanes_that_exited_are_not_waited_for_and_do_not_count():
    result, _ = run("setp.ge.u32 %e, %lane, 5; @%e exit; redux.sync.add.u32 %d, %lane, -1;")
    np.testing.assert_array_equal(result, np.where(LANE < 5, 10, 0))


def test_a_shuffle_from_a_lane_outside_the_mask_gives_poison():
    result, _ = run("setp.lt.u32 %e, %lane, 8; @%e shfl.sync.down.b32 %d, %lane, 4, 31, 0xFF;")
    np.testing.assert_array_equal(result[:8], [4, 5, 6, 7, *[0xFFFFFFFF] * 4])


def test_one_member_is_elected_and_all_members_know_which():
    leader, elected = run("setp.ge.u32 %e, %lane, 24; @%e elect.sync %d|%e, 0xFF000000;")
    assert set(leader[24:32]) == set(np.flatnonzero(elected[:32]))
    assert elected[:32].sum() == 1


def test_the_seed_picks_the_leader_once_for_the_same_members():
    twice = "elect.sync %r1|%p1, -1; elect.sync %r2|%p2, -1; mad.lo.u32 %result, %r1, 32, %r2;"
    leaders = set()
    for seed in snippet.SEEDS:
        (both,) = np.unique(snippet.run(twice, grid=2, block=64, seed=seed))
        assert both // 32 == both % 32
        leaders.add(both)
    assert len(leaders) > 4


def test_a_thread_must_be_in_its_own_member_mask():
    with pytest.raises(
        SyncError, match=r"(?s)thread \((16|48|80|112), 0, 0\).*0xffff.*member-mask"
    ):
        run("vote.sync.ballot.b32 %d, %e, 0xFFFF;")
