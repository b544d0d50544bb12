"""The wall time of ``sim.explore`` in one process and in two. It needs two idle cores."""

import functools
import timeit

import numpy as np
from race_detection import SOURCE

from tirx_sync import sim
from tirx_sync.toolchain import nvidia


def main() -> None:
    ptx = nvidia.compile_ptx(SOURCE, "sm_100a")

    def scenario(machine: sim.Machine) -> None:
        a, b = np.zeros(4096, np.int32), np.zeros(4096, np.int32)
        machine.launch_ptx(ptx, a, b, 20, grid=8, block=256, kernel="grid_barrier")

    explore = functools.partial(sim.explore, scenario, progress=False)
    assert explore(jobs=1) == explore(jobs=2)
    one, two = (
        min(timeit.repeat(functools.partial(explore, jobs=jobs), repeat=3, number=1))
        for jobs in (1, 2)
    )
    print(f"100 schedules: {one:.2f} s with jobs=1, {two:.2f} s with jobs=2, {one / two:.2f} x")


if __name__ == "__main__":
    main()
