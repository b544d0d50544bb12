"""The simulator's CPU time for single instructions, in nanoseconds a warp. It needs no GPU.

Each figure is the best of three runs of a loop that repeats the instruction.
"""

import time
import timeit
from functools import partial

import numpy as np

from tirx_sync import sim

COPIES, ROUNDS = 100, 2000
INSTRUCTIONS = [
    "add.s32 %v, %v, %t",
    "fma.rn.f32 %v, %v, %half, %half",
    "ex2.approx.ftz.f32 %w, %half",
    "shfl.sync.bfly.b32 %v, %v, 1, 31, -1",
    "ld.shared.b32 %v, [%word]",
    "st.shared.b32 [%word], %v",
    "ld.global.b32 %v, [%at]",
    "st.global.b32 [%at], %v",
    "atom.global.acq_rel.gpu.add.u32 %w, [%counter], 1",
]


def kernel(instruction: str) -> str:
    # An add uses each `%v`, since the detector skips a load whose value reaches nothing.
    return f""".version 8.0\n.target sm_90\n.address_size 64
    .visible .entry k(.param .u64 data, .param .u64 counters, .param .u32 rounds) {{
        .shared .align 4 .b32 tile[32]; .reg .pred %p; .reg .b64 %at, %counter;
        .reg .b32 %t, %v, %w, %half, %word, %n, %sum;
        mov.u32 %t, %tid.x; mov.b32 %half, 0f3F000000; mov.b32 %v, %half; mov.u32 %sum, 0;
        ld.param.u64 %at, [data]; mad.wide.u32 %at, %t, 4, %at; ld.param.u32 %n, [rounds];
        ld.param.u64 %counter, [counters]; mad.wide.u32 %counter, %t, 4, %counter;
        mov.u32 %word, tile; mad.lo.u32 %word, %t, 4, %word; st.shared.b32 [%word], %v;
    AGAIN:
        {f"{instruction}; add.s32 %sum, %sum, %v;" * COPIES}
        sub.u32 %n, %n, 1; setp.ne.u32 %p, %n, 0; @%p bra AGAIN;
        st.global.b32 [%at], %sum; ret; }}"""


def nanoseconds(instruction: str, detect: bool) -> float:
    rounds = ROUNDS // 10 if instruction.startswith("atom") else ROUNDS
    arrays = np.zeros(32, "uint32"), np.zeros(32, "uint32")
    run = partial(
        sim.run_ptx, kernel(instruction), *arrays, rounds, grid=1, block=32, detect=detect
    )
    seconds = min(timeit.repeat(run, timer=time.process_time, repeat=3, number=1))
    return 1e9 * seconds / (COPIES * rounds)


def main() -> None:
    add = nanoseconds(INSTRUCTIONS[0], detect=False) / 2  # Each copy is followed by one.
    print(f"{'':34}{'without':>8}{'with detection':>16}")
    for instruction in INSTRUCTIONS:
        off, on = (nanoseconds(instruction, detect) - add for detect in (False, True))
        print(f"{instruction.split()[0]:34}{off:8.1f}{on:16.1f}", flush=True)


if __name__ == "__main__":
    main()
