"""Triton's 1024^3 fp16 matmul in the simulator, against NumPy's float32 matmul.

Both sides report their best CPU time.
Set OPENBLAS_NUM_THREADS=1, so that idle threads of NumPy's BLAS do not count toward its time.
"""

import functools
import itertools
import resource
import time
import timeit
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tirx_sync import SyncWarning
from tirx_sync.sim.triton_driver import simulate

SIZE = 1024
ARCHS = "sm_90a", "sm_100a"  # wgmma and tcgen05.mma.
TILES = (128, 128, 64), (128, 256, 64), (64, 64, 32)
Tile = tuple[int, int, int]


@triton.jit
def _from_pointers(a, b, c, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    i = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    j = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, N, BK):
        k = start + tl.arange(0, BK)
        total = tl.dot(tl.load(a + i * N + k[None, :]), tl.load(b + k[:, None] + j * N), total)
    tl.store(c + i * N + j, total)


@triton.jit
def _from_descriptors(a, b, c, N: tl.constexpr):
    i, j = tl.program_id(0) * c.block_shape[0], tl.program_id(1) * c.block_shape[1]
    total = tl.zeros(c.block_shape, tl.float32)
    for k in range(0, N, a.block_shape[1]):
        total = tl.dot(a.load([i, k]), b.load([j, k]).T, total)
    c.store([i, j], total.to(tl.float16))


def through_cp_async(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, tile: Tile, **options: Any
) -> None:
    with simulate(**options) as gpu:
        _from_pointers[SIZE // tile[0], SIZE // tile[1]](*map(gpu.place, (a, b, c)), SIZE, *tile)


def through_tma(a: np.ndarray, b: np.ndarray, c: np.ndarray, tile: Tile, **options: Any) -> None:
    m, n, k = tile
    with simulate(**options) as gpu:
        blocks = zip(map(gpu.place, (a, b, c)), ([m, k], [n, k], [m, n]), strict=True)
        descriptors = [TensorDescriptor.from_tensor(*block) for block in blocks]
        _from_descriptors[SIZE // m, SIZE // n](*descriptors, SIZE)


MATMULS = {"cp.async": through_cp_async, "TMA": through_tma}  # Each computes C = A @ B.T.


def best_seconds(work: Callable[[], object], repeat: int) -> float:
    return min(timeit.repeat(work, timer=time.process_time, repeat=repeat, number=1))


def main() -> None:
    warnings.simplefilter("ignore", SyncWarning)  # Triton leaves out fences that the ISA asks for.
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((SIZE, SIZE)).astype(np.float16) for _ in "ab")
    wide_a, wide_b = a.astype(np.float32), b.astype(np.float32)
    expected, c = wide_a @ wide_b.T, np.zeros_like(a)
    numpy_seconds = best_seconds(lambda: wide_a @ wide_b.T, 10)
    print(f"NumPy float32: {1e3 * numpy_seconds:.1f} ms")

    for arch, tile, name, detect in itertools.product(ARCHS, TILES, MATMULS, [True, False]):
        c[:] = 0
        work = functools.partial(MATMULS[name], a, b, c, tile, arch=arch, detect=detect)
        seconds = best_seconds(work, 3)
        np.testing.assert_allclose(c, expected, rtol=1e-3, atol=1e-2)
        case = f"{arch}, {' x '.join(map(str, tile))} tiles, {name}, detect={detect}"
        print(f"{case}: {1e3 * seconds:.0f} ms, {seconds / numpy_seconds:.1f} x NumPy")

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"Peak memory of the process, with Triton's compiler: {peak:.0f} MiB")


if __name__ == "__main__":
    main()
