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
        mov.u32 %cta, %ctaid.x; mad.lo.s32 %turn, %cta, {step}, {first};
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
