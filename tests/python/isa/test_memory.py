"""Loads, stores and atomics where the H100 recording cannot go: contention and faults."""

import numpy as np
import pytest

from differential import harness
from differential.harness import snippets
from tirx_sync import SyncError, sim


def run(code):
    return harness.run(sim.run_ptx, snippets(code, "b32 b32 ="))[0]


def test_contending_atomics_each_see_a_different_value():
    tickets, _ = run(".reg .b64 %x; ld.param.u64 %x, [scratch]; atom.add.u32 %d, [%x], 1;")
    np.testing.assert_array_equal(np.sort(tickets), np.arange(harness.THREADS))


def test_a_lock_made_of_cas_lets_every_lane_through():
    counts, _ = run("""
        .reg .pred %taken;
        setp.eq.u32 %taken, %lane, 0;
        @%taken st.shared.b64 [%shared], 0;
        shfl.sync.idx.b32 %e, %shared, 0, 31, -1;
        bar.warp.sync -1;
        again: atom.acquire.cta.shared.cas.b32 %d, [%e], 0, 1;
        setp.ne.u32 %taken, %d, 0;
        @%taken bra again;
        ld.shared.u32 %d, [%e+4];
        add.u32 %d, %d, 1;
        st.shared.u32 [%e+4], %d;
        st.release.cta.shared.b32 [%e], 0;
    """)
    assert (np.sort(counts.reshape(-1, 32)) == np.arange(1, 33)).all()


def test_a_discarded_line_holds_poison():
    inside, outside = run("""
        .reg .pred %first;
        setp.eq.u32 %first, %lane, 0;
        @%first discard.global.L2 [%global], 128;
        @%first ld.b32 %d, [%global+124];
        @%first ld.b32 %e, [%global+128];
    """)
    assert (inside[0], outside[0]) == (0xFFFFFFFF, 0)


@pytest.mark.parametrize(
    ("code", "rule"),
    [
        ("ld.global.v2.b32 {%d, %e}, [%global+4];", "misaligned-access"),
        ("st.shared.v2.b32 [%shared+4], {%d, %e};", "misaligned-access"),
        ("atom.global.add.u32 %d, [%global+2], 1;", "misaligned-access"),
        ("ld.global.b32 %d, [%global+32];", "out-of-bounds"),
        ("ld.shared.b32 %d, [%shared+4096];", "out-of-bounds"),
        ("st.shared.b32 [%shared+-4], %d;", "out-of-bounds"),
        ("cvta.local.u64 %local, %local; red.add.u32 [%local], 1;", "address-space"),
        ("cvta.shared.u64 %local, tile; red.add.v2.f32 [%local], {%d, %e};", "address-space"),
    ],
)
def test_a_bad_access_by_any_lane_is_a_fault(code, rule):
    with pytest.raises(SyncError) as fault:
        run(code)
    assert fault.value.findings[-1].rule == rule
