"""Among thousands of warps, the one that a grid's barrier leaves out is found, and no other."""

import numpy as np
import pytest

from tirx_sync import sim

CTAS, THREADS, ROUNDS = 150, 128, 3
ARRIVE_AND_POLL = {
    "release and acquire": (
        "red.release.gpu.add.u32 [%counter], 1;",
        "ld.acquire.gpu.u32 %seen, [%counter];",
        "",
    ),
    "fences and atomics": (
        "fence.sc.gpu; atom.relaxed.gpu.add.u32 %seen, [%counter], 1;",
        "atom.relaxed.gpu.add.u32 %seen, [%counter], 0;",
        "fence.sc.gpu;",
    ),
}


def rotate(barrier, late_thread, seed):
    """Each round, a CTA adds one to the next CTA's row. One thread does so late in round 1.

    With a late thread each round has its own counter. Otherwise a poll could see an arrival of the
    next round, and so order the late access.
    """
    arrive, poll, fence = ARRIVE_AND_POLL[barrier]
    own_counters = late_thread >= 0
    add = "ld.global.u32 %value, [%at]; add.u32 %value, %value, 1; st.global.u32 [%at], %value;"
    ptx = f""".version 8.0\n.target sm_90\n.address_size 64
    .visible .entry k(.param .u64 counter, .param .u64 rows) {{
        .reg .b64 %counter, %rows, %at; .reg .b32 %t, %id, %round, %seen, %value, %goal;
        .reg .pred %late, %p;
        ld.param.u64 %counter, [counter]; ld.param.u64 %rows, [rows];
        mov.u32 %t, %tid.x; mov.u32 %id, %ctaid.x; mad.lo.u32 %id, %id, {THREADS}, %t;
        mov.u32 %round, 0;
      ROUND:
        mad.lo.u32 %value, %round, {THREADS}, %id; rem.u32 %value, %value, {CTAS * THREADS};
        mad.wide.u32 %at, %value, 4, %rows;
        setp.eq.s32 %late, %id, {late_thread}; setp.eq.and.u32 %late, %round, 1, %late;
        @%late bra ARRIVE;
        {add}
      ARRIVE:
        add.u32 %round, %round, 1; mul.lo.u32 %goal, {1 if own_counters else "%round"}, {CTAS};
        bar.sync 0; setp.ne.u32 %p, %t, 0; @%p bra LEAVE;
        {arrive}
      POLL:
        {poll} setp.lt.u32 %p, %seen, %goal; @%p bra POLL; {fence}
      LEAVE:
        bar.sync 0; @!%late bra NEXT;
        {add}
      NEXT:
        add.u64 %counter, %counter, {4 * own_counters};
        setp.lt.u32 %p, %round, {ROUNDS}; @%p bra ROUND; ret; }}"""
    rows = np.zeros(CTAS * THREADS, np.uint32)
    report = sim.run_ptx(
        ptx, np.zeros(ROUNDS, np.uint32), rows, grid=CTAS, block=THREADS, seed=seed, strict=False
    )
    return rows, report.findings


@pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("barrier", ARRIVE_AND_POLL)
def test_a_grid_barrier_orders_what_precedes_it_and_nothing_else(barrier, seed):
    rows, findings = rotate(barrier, -1, seed)
    assert (rows == ROUNDS).all() and not findings
    for late_thread in (0, 77 * THREADS + 33, CTAS * THREADS - 1):
        findings = rotate(barrier, late_thread, seed)[1]
        assert {finding.rule for finding in findings} == {"data-race"}
