"""Triton's Hopper kernels, which use wgmma, give NumPy's and torch's answers."""

import numpy as np
import pytest
import torch

from support import triton_hopper as hopper
from support import triton_matmuls as matmuls
from tirx_sync import SyncWarning

from .test_triton import RECENT, RNG, check_matmul_through_pointers, product, run, small_integers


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
    uses = ["wgmma.mma_async", instruction]
    check_matmul_through_pointers(dtype, tile, majors, warps, uses, "sm_90a")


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


@RECENT
def test_a_specialized_matmul_gives_torchs_answer():
    m, n, k = 250, 120, 328
    a, b = (RNG(rows).standard_normal((rows, k)).astype("float16") for rows in (m, n))
    c = np.zeros((m, n), np.float32)
    uses = ["wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg"]
    run(hopper.matmul[2, 2], a, b, c, M=m, N=n, K=k, SPECIALIZE=True, uses=uses, arch="sm_90a")
    expected = torch.from_numpy(a).float() @ torch.from_numpy(b).float().T
    np.testing.assert_allclose(c, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("specialize", [False, pytest.param(True, marks=RECENT)])
def test_attention_gives_torchs_answer(specialize):
    q, k, v = (RNG(seed).standard_normal((256, 64)).astype("float16") for seed in range(3))
    out = np.zeros_like(q)
    uses = ["wgmma.mma_async", "cp.async.bulk.tensor", *["setmaxnreg"] * specialize]
    options = {"LENGTH": 256, "WIDTH": 64, "SPECIALIZE": specialize}
    run(hopper.attention[2, 1], q, k, v, out, **options, uses=uses, arch="sm_90a")
    wide = (torch.from_numpy(x).float()[None] for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*wide)[0]
    np.testing.assert_allclose(out, expected, atol=1e-3)


def test_fp8_sums_that_ptxas_waits_for_are_right_and_get_a_warning():
    a, b = (small_integers(rows, (rows, 256), "float8_e4m3fn") for rows in (128, 64))
    c = np.zeros((128, 64), np.float32)
    options = {"M": 128, "N": 64, "K": 256, "SPECIALIZE": False, "IMPRECISE": 32}
    with pytest.warns(SyncWarning, match="max_num_imprecise_acc"):
        run(hopper.matmul[1, 1], a, b, c, **options, uses=["wgmma"], arch="sm_90a")
    np.testing.assert_array_equal(c, product(a, b))
