"""Triton's 1024^3 fp16 matmul in the simulator, against NumPy's float32 matmul.

The target is at most 100 times NumPy's time, in under 1 GB. Both sides report their best CPU time.
Set OPENBLAS_NUM_THREADS=1, so that idle threads of NumPy's BLAS do not count toward its time.
"""

import functools
import resource
import sys
import time
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tirx_sync import SyncWarning

SIZE = 1024


def best_seconds(work: Callable[[], object], repeat: int) -> float:
    return min(timeit.repeat(work, timer=time.process_time, repeat=repeat, number=1))


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python"))
    from support import triton_matmuls as matmuls
    from support.triton_launch import Descriptor, Launch

    warnings.simplefilter("ignore", SyncWarning)  # Triton leaves out fences that the ISA asks for.
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((SIZE, SIZE)).astype(np.float16) for _ in "ab")
    wide_a, wide_b = a.astype(np.float32), b.astype(np.float32)
    expected, c = wide_a @ wide_b.T, np.zeros_like(a)
    numpy_seconds = best_seconds(lambda: wide_a @ wide_b.T, 10)
    print(f"NumPy float32: {1e3 * numpy_seconds:.1f} ms")

    for bm, bn, bk in (128, 128, 64), (128, 256, 64), (64, 64, 32):
        grid = SIZE // bm, SIZE // bn
        sizes = {"M": SIZE, "N": SIZE, "K": SIZE, "BM": bm, "BN": bn, "BK": bk}
        tensors = Descriptor(a, (bm, bk)), Descriptor(b, (bn, bk)), Descriptor(c, (bm, bn))
        launches = {
            "cp.async": Launch(
                matmuls.with_pointers, grid, a, b.T.copy(), c, **sizes, M_MAJOR=False, N_MAJOR=True
            ),
            "TMA": Launch(matmuls.with_descriptors, grid, *tensors, K=SIZE, SPECIALIZE=False),
        }
        for name, launch in launches.items():
            for detect in True, False:
                c[:] = 0
                seconds = best_seconds(functools.partial(launch.run, detect=detect), 3)
                np.testing.assert_allclose(c, expected, rtol=1e-3, atol=1e-2)
                case = f"{bm} x {bn} x {bk} tiles, {name}, detect={detect}"
                print(f"{case}: {1e3 * seconds:.0f} ms, {seconds / numpy_seconds:.1f} x NumPy")

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"Peak memory of the process, with Triton's compiler: {peak:.0f} MiB")


if __name__ == "__main__":
    main()
