"""Triton's Hopper kernels, which use wgmma, give NumPy's and torch's answers."""

import numpy as np
import pytest

from support import triton_matmuls as matmuls

from .test_triton import RNG, product, run, small_integers


@pytest.mark.parametrize(
    ("dtype", "tile", "majors", "warps", "instruction"),
    [
        ("float16", (128, 128, 64), "KN", 8, "m64n128k16.f32.f16.f16"),
        ("bfloat16", (64, 32, 16), "MK", 4, "m64n32k16.f32.bf16.bf16"),
        ("float32", (64, 64, 16), "KK", 4, "k8.f32.tf32.tf32"),
        ("float8_e4m3fn", (128, 16, 64), "KK", 4, "k32.f32.e4m3.e4m3"),
        ("int8", (64, 32, 128), "KK", 4, "s32.s8.s8"),
    ],
)
def test_matmul_through_pointers(dtype, tile, majors, warps, instruction):
    m, n, k = 2 * tile[0], 2 * tile[1], 5 * tile[2]
    a, b = small_integers(0, (m, k), dtype), small_integers(1, (n, k), dtype)
    c = np.zeros((m, n), np.int32 if dtype == "int8" else np.float32)
    stored = [x if major == "K" else x.T.copy() for x, major in zip((a, b), majors, strict=True)]
    sizes = dict(zip(["M", "N", "K", "BM", "BN", "BK"], (m, n, k, *tile), strict=True))
    layout = {"M_MAJOR": majors[0] == "M", "N_MAJOR": majors[1] == "N", "num_warps": warps}
    uses = ["wgmma.mma_async", instruction]
    run(matmuls.with_pointers[2, 2], *stored, c, **sizes, **layout, uses=uses, arch="sm_90a")
    np.testing.assert_array_equal(c, product(a, b))


def test_matmul_through_tma_with_ragged_edges():
    bm, bn, bk = 128, 64, 64
    m, n, k = 2 * bm - 5, 2 * bn - 8, 5 * bk - 16
    a, b = (RNG(rows).standard_normal((rows, k)).astype("float16") for rows in (m, n))
    c = np.zeros((m, n), np.float32)
    tensors = (a, (bm, bk)), (b, (bn, bk)), (c, (bm, bn))
    uses = ["wgmma.mma_async", "cp.async.bulk.tensor"]
    launch = matmuls.with_descriptors[2, 2]
    run(launch, *tensors, K=k, SPECIALIZE=False, uses=uses, arch="sm_90a")
    np.testing.assert_allclose(c, product(a, b), rtol=1e-5, atol=1e-4)


def test_a_product_feeds_the_next_from_registers():
    a, b, v = (small_integers(i, (64, 64), "float16") for i in range(3))
    c = np.zeros((64, 64), np.float32)
    run(matmuls.chained[1, 1], a, b, v, c, M=64, N=64, uses=["wgmma"], arch="sm_90a")
    np.testing.assert_array_equal(c, product(product(a, b), v.T))
