"""A polling loop sleeps through the values that cannot end it, and wakes for the one that can."""

import numpy as np
import pytest

from tirx_sync import sim

CTAS = 200
LOAD = "ld.acquire.gpu.b32 %seen, [%flag];"
# An attempt, which sets %again if it fails; the flag's first value; and what each turn adds to it.
WAITS = {
    "equal": (f"{LOAD} setp.ne.u32 %again, %seen, %turn;", 0, 1),
    "signed, through zero": (f"{LOAD} setp.lt.s32 %again, %seen, %turn;", -CTAS // 2, 1),
    "unsigned, downward": (f"{LOAD} setp.lt.u32 %again, %turn, %seen;", 2**31 + CTAS // 2, -1),
    "difference, through overflow": (
        f"{LOAD} sub.s32 %seen, %seen, %turn; setp.lt.s32 %again, %seen, 0;",
        2**31 - CTAS // 2,
        1,
    ),
    "counting its attempts": (
        f"{LOAD} add.u32 %count, %count, 1; setp.ne.u32 %again, %seen, %turn;",
        0,
        1,
    ),
    "atomic that adds nothing": (
        "atom.acquire.gpu.add.u32 %seen, [%flag], 0; setp.ne.u32 %again, %seen, %turn;",
        0,
        1,
    ),
    "compare and swap": (
        "atom.acquire.gpu.cas.b32 %seen, [%flag], %turn, -1; setp.ne.u32 %again, %seen, %turn;",
        0,
        1,
    ),
}


def take_turns(attempt, first, step, seed):
    """The CTAs append their numbers to a list, in order. Returns the instructions run by each."""
    ptx = f""".version 8.0\n.target sm_90\n.address_size 64
    .visible .entry k(.param .u64 flag, .param .u64 list) {{
        .reg .b64 %flag, %list; .reg .b32 %cta, %turn, %seen, %count; .reg .pred %again;
        ld.param.u64 %flag, [flag]; ld.param.u64 %list, [list];
        mov.u32 %count, 0; mov.u32 %cta, %ctaid.x; mad.lo.s32 %turn, %cta, {step}, {first};
        WAIT: {attempt} @%again bra WAIT;
        ld.global.u32 %count, [%list]; add.u32 %count, %count, 1; st.global.u32 [%list], %count;
        mad.wide.u32 %list, %count, 4, %list; st.global.u32 [%list], %cta;
        add.s32 %turn, %turn, {step}; st.release.gpu.b32 [%flag], %turn; ret; }}"""
    flag, order = np.array([first % 2**32], np.uint32), np.zeros(CTAS + 1, np.uint32)
    report = sim.run_ptx(ptx, flag, order, grid=CTAS, block=1, seed=seed)
    assert order.tolist() == [CTAS, *range(CTAS)]
    return report.steps / CTAS


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("wait", WAITS)
def test_a_cta_does_not_poll_during_the_turns_of_others(wait, seed):
    # One attempt for each earlier turn would take 300 instructions.
    assert take_turns(*WAITS[wait], seed) < 40


@pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")
@pytest.mark.parametrize("seed", range(6))
def test_a_loop_that_uses_what_it_polls_runs_for_values_that_do_not_end_it(seed):
    """A consumer reads the newest item until the last. Only the last is released."""
    ptx = """.version 8.0\n.target sm_90\n.address_size 64
    .visible .entry k(.param .u64 newest, .param .u64 items) {
        .reg .b64 %newest, %items, %at; .reg .b32 %i, %item, %sum; .reg .pred %p;
        ld.param.u64 %newest, [newest]; ld.param.u64 %items, [items];
        mov.u32 %sum, 0; mov.u32 %i, %ctaid.x; setp.eq.u32 %p, %i, 0; @%p bra PRODUCE;
      CONSUME:
        ld.acquire.gpu.u32 %i, [%newest]; mad.wide.u32 %at, %i, 4, %items;
        ld.global.u32 %item, [%at]; add.u32 %sum, %sum, %item;
        setp.ne.u32 %p, %i, 20; @%p bra CONSUME;
        st.global.u32 [%items], %sum; ret;
      PRODUCE:
        nanosleep.u32 1000; nanosleep.u32 1000; nanosleep.u32 1000; add.u32 %i, %i, 1;
        mad.wide.u32 %at, %i, 4, %items; st.global.u32 [%at], %i;
        setp.lt.u32 %p, %i, 20; @%p st.relaxed.gpu.u32 [%newest], %i; @%p bra PRODUCE;
        st.release.gpu.u32 [%newest], %i; ret; }"""
    newest, items = np.zeros(1, np.uint32), np.zeros(21, np.uint32)
    report = sim.run_ptx(ptx, newest, items, grid=2, block=1, seed=seed, strict=False)
    assert [finding.rule for finding in report.findings] == ["data-race"]
