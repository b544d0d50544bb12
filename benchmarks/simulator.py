"""The simulator against NVRTC on one MMA, and against itself on ten times the CTAs.

Each figure is the best CPU time of several runs, with and without race detection. It needs no GPU.
"""

import functools
import itertools
import os
import runpy
import time
import timeit
from pathlib import Path

import numpy as np
from tvm.script import tirx as T

import tirx_sync
from tirx_sync import sim
from tirx_sync.toolchain import nvidia

ARCH = "sm_100a"


def elementwise_problem(ctas):
    @T.prim_func
    def double(A: T.Buffer((ctas, 256), "float32"), B: T.Buffer((ctas, 256), "float32")):
        T.device_entry()
        bx = T.cta_id([ctas])
        tx = T.thread_id([256])
        B[bx, tx] = A[bx, tx] * 2

    a = np.random.default_rng(0).standard_normal((ctas, 256), "float32")
    return double, [a, np.zeros_like(a)], 2 * a


def grid_barrier_problem(ctas):
    @T.prim_func
    def rotate(state: T.Buffer((1,), "uint32"), values: T.Buffer((21, ctas), "int32")):
        T.device_entry()
        bx = T.cta_id([ctas])
        tx = T.thread_id([128])
        grid = tirx_sync.GridBarrier(state)
        for step in range(20):
            if tx == 0:
                values[step + 1, bx] = values[step, (bx + 1) % ctas]
            grid.sync()

    expected = ((np.arange(21)[:, None] + np.arange(ctas)) % ctas).astype("int32")
    return rotate, [np.zeros(1, "uint32"), expected * (np.arange(21) == 0)[:, None]], expected


def best_seconds(work, repeat):
    work()
    return min(timeit.repeat(work, timer=time.process_time, repeat=repeat, number=1))


def against_nvrtc():
    kernel = runpy.run_path(str(Path(__file__).parents[1] / "examples/mma.py"))["mma"]
    a, b = np.random.default_rng(0).standard_normal((2, 128, 64)).astype("float16")
    arrays, expected = [a, b, np.zeros((128, 128), "float32")], a.astype("float32") @ b.T
    code = tirx_sync.emit(kernel, ARCH)
    os.environ["TIRX_SYNC_CACHE_MB"] = "0"
    # This is NVRTC at its fastest, short of the cache: no C++ library to parse, and no ptxas.
    compiling = best_seconds(lambda: nvidia.compile_ptx(code.cuda, ARCH), 5)
    print(f"128 x 128 x 64 MMA: NVRTC takes {1e3 * compiling:.1f} ms to make its PTX")
    copies = (f"{code.ptx}// {index}" for index in itertools.count())  # Each is parsed anew.
    for detect in False, True:
        launch = functools.partial(sim.run_ptx, grid=1, block=128, detect=detect)
        seconds = best_seconds(lambda: launch(next(copies), *arrays), 5)  # noqa: B023
        np.testing.assert_allclose(arrays[-1], expected, atol=1e-3)
        print(f"  detect={detect}: {1e3 * seconds:.1f} ms, {seconds / compiling:.2f} of that")


def scaling(problem, ctas):
    problems = [problem(ctas), problem(10 * ctas)]

    def four_seeds(kernel, arrays, detect):
        for seed in range(4):
            sim.run(kernel, *arrays, arch=ARCH, seed=seed, detect=detect)

    print(f"{problem.__name__.removesuffix('_problem')}: {ctas} and {10 * ctas} CTAs")
    for detect in False, True:
        times = []
        for kernel, arrays, expected in problems:
            times.append(best_seconds(functools.partial(four_seeds, kernel, arrays, detect), 3) / 4)
            np.testing.assert_allclose(arrays[-1], expected, atol=1e-3)
        small, large = times
        print(
            f"  detect={detect}: {1e3 * small:.1f} and {1e3 * large:.1f} ms, {large / small:.1f}x"
        )


if __name__ == "__main__":
    against_nvrtc()
    scaling(elementwise_problem, 1000)
    scaling(grid_barrier_problem, 13)
