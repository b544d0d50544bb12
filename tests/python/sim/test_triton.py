"""Kernels from another compiler give NumPy's answer."""

import ml_dtypes
import numpy as np
import pytest
import triton
from packaging.version import Version
from triton.tools.tensor_descriptor import TensorDescriptor

from support import triton_matmuls as matmuls
from tirx_sync.sim.triton_driver import simulate

pytestmark = pytest.mark.filterwarnings("error::tirx_sync.SyncWarning")

RECENT = pytest.mark.skipif(Version(triton.__version__) < Version("3.9"), reason="needs Triton 3.9")
RNG = np.random.default_rng


def small_integers(seed, shape, dtype):
    """Values whose products and sums are exact in every type, so that any error shows."""
    return RNG(seed).integers(-4, 5, shape).astype(np.float32).astype(dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64).T


def run(launch, *args, uses, arch="sm_100a", **constants):
    """An argument is an array or, for a descriptor, an array and its block."""
    with simulate(arch) as gpu:
        triton.set_allocator(lambda size, _align, _stream: gpu.place(np.zeros(size, np.uint8)))
        placed = [
            TensorDescriptor.from_tensor(gpu.place(arg[0]), list(arg[1]))
            if isinstance(arg, tuple)
            else gpu.place(arg)
            for arg in args
        ]
        ptx = launch(*placed, **constants).asm["ptx"]
    assert [instruction for instruction in uses if instruction not in ptx] == []


def check_matmul_through_pointers(dtype, tile, majors, warps, uses, arch):
    m, n, k = 2 * tile[0], 2 * tile[1], 5 * tile[2]
    a, b = small_integers(0, (m, k), dtype), small_integers(1, (n, k), dtype)
    c = np.zeros((m, n), np.int32 if dtype == "int8" else np.float32)
    stored = [x if major == "K" else x.T.copy() for x, major in zip((a, b), majors, strict=True)]
    sizes = dict(zip(["M", "N", "K", "BM", "BN", "BK"], (m, n, k, *tile), strict=True))
    layout = {"M_MAJOR": majors[0] == "M", "N_MAJOR": majors[1] == "N", "num_warps": warps}
    run(matmuls.with_pointers[2, 2], *stored, c, **sizes, **layout, uses=uses, arch=arch)
    np.testing.assert_array_equal(c, product(a, b))


@pytest.mark.parametrize(
    ("dtype", "tile", "majors", "warps", "instruction"),
    [
        ("float16", (128, 128, 64), "KN", 4, "kind::f16"),
        ("float16", (64, 32, 32), "MK", 4, "kind::f16"),
        ("bfloat16", (128, 256, 16), "KK", 8, "kind::f16"),
        ("bfloat16", (64, 16, 64), "MN", 4, "kind::f16"),
        ("float32", (128, 64, 32), "KK", 4, "kind::tf32"),
        ("float32", (64, 64, 16), "MN", 4, "kind::tf32"),
        ("float8_e4m3fn", (128, 64, 128), "KK", 4, "kind::f8f6f4"),
        ("float8_e5m2", (64, 128, 64), "MN", 8, "kind::f8f6f4"),
        ("int8", (128, 32, 64), "KN", 4, "mma"),
        ("float16", (32, 32, 32), "KN", 2, "mma.sync"),
    ],
)
def test_matmul_through_pointers(dtype, tile, majors, warps, instruction):
    check_matmul_through_pointers(dtype, tile, majors, warps, [instruction], "sm_100a")


@pytest.mark.parametrize(
    ("dtype", "tile", "options", "instruction"),
    [
        ("float16", (128, 128, 64), {}, "cp.async.bulk.tensor"),
        pytest.param("bfloat16", (128, 64, 32), {"SPECIALIZE": True}, "setmaxnreg", marks=RECENT),
        ("float8_e4m3fn", (64, 64, 32), {}, "kind::f8f6f4"),
        pytest.param("float16", (256, 128, 64), {"num_ctas": 2}, "barrier.cluster", marks=RECENT),
    ],
)
def test_matmul_through_tma_with_ragged_edges(dtype, tile, options, instruction):
    bm, bn, bk = tile
    m, n, k = 2 * bm - 5, 2 * bn - 8, 5 * bk - 16
    a, b = (RNG(rows).standard_normal((rows, k)).astype(dtype) for rows in (m, n))
    c = np.zeros((m, n), np.float32)
    tensors = (a, (bm, bk)), (b, (bn, bk)), (c, (bm, bn))
    options = {"SPECIALIZE": False, "K": k} | options
    run(matmuls.with_descriptors[2, 2], *tensors, **options, uses=["tcgen05.mma", instruction])
    np.testing.assert_allclose(c, product(a, b), rtol=1e-5, atol=1e-4)


def test_matmul_with_tensor_maps_built_on_the_device():
    a, b = small_integers(0, (200, 136), "float16"), small_integers(1, (120, 136), "float16")
    c = np.zeros((200, 120), np.float16)
    launch = matmuls.with_descriptors_of_its_own[2, 2]
    run(launch, a, b, c, M=200, N=120, K=136, uses=["tensormap.replace"])
    np.testing.assert_array_equal(c, product(a, b))


@pytest.mark.parametrize("m", [64, 128])
def test_a_product_feeds_the_next_from_tensor_memory(m):
    a, b, v = (small_integers(i, (rows, 64), "float16") for i, rows in enumerate((m, 64, 64)))
    c = np.zeros((m, 64), np.float32)
    run(matmuls.chained[1, 1], a, b, v, c, M=m, N=64, uses=["tcgen05.st"])
    np.testing.assert_array_equal(c, product(product(a, b), v.T))


def scaled_operand(seed, rows, tile_rows, k, element, block):
    """Descriptors of the elements and of their scales, and the values that they stand for."""
    rng = RNG(seed)
    if element == "e2m1":
        codes = rng.integers(0, 16, (rows, k), np.uint8)
        values, data = codes.view(ml_dtypes.float4_e2m1fn), codes[:, ::2] | codes[:, 1::2] << 4
    else:
        values = data = rng.standard_normal((rows, k)).astype(ml_dtypes.float8_e4m3fn)
    if block == 16:
        factors = scales = rng.uniform(0.25, 4, (rows, k // 16)).astype(ml_dtypes.float8_e4m3fn)
    else:
        scales = rng.integers(124, 130, (rows, k // 32), np.uint8)
        factors = scales.view(ml_dtypes.float8_e8m0fnu)
    blocks = scales.reshape(rows // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4)
    packed = blocks.reshape(1, rows // 128, -1, 2, 256)
    return (
        (data, (tile_rows, data.shape[1] // 2)),
        (packed, (1, tile_rows // 128, packed.shape[2] // 2, 2, 256)),
        values.astype(np.float64) * np.repeat(factors.astype(np.float64), block, axis=1),
    )


@pytest.mark.parametrize(
    ("a_type", "b_type", "block", "bn", "instruction"),
    [
        ("e4m3", "e4m3", 32, 128, "kind::mxf8f6f4"),
        ("e4m3", "e2m1", 32, 256, "kind::mxf8f6f4"),
        ("e2m1", "e2m1", 32, 128, "kind::mxf4"),
        ("e2m1", "e2m1", 16, 256, "kind::mxf4nvf4"),
    ],
)
def test_block_scaled_matmul(a_type, b_type, block, bn, instruction):
    k = 512 if a_type == "e2m1" else 256
    a, a_scales, a_values = scaled_operand(0, 256, 128, k, a_type, block)
    b, b_scales, b_values = scaled_operand(1, bn, bn, k, b_type, block)
    c = np.zeros((256, bn), np.float32)
    tensors = a, b, a_scales, b_scales, (c, (128, bn))
    launch = matmuls.block_scaled[2, 1]
    run(launch, *tensors, STEPS=2, A=a_type, B=b_type, uses=[instruction, "tcgen05.cp"])
    np.testing.assert_allclose(c, product(a_values, b_values), rtol=1e-5, atol=1e-2)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_descriptors_work_with_tma_and_without(arch):
    a, b = small_integers(0, (40, 48), "float16"), small_integers(1, (24, 48), "float16")
    c = np.zeros((40, 24), np.float32)
    tensors = (a, (32, 32)), (b, (16, 32)), (c, (32, 16))
    uses = [f".target {arch}", "mma.sync"]
    run(matmuls.with_descriptors[2, 2], *tensors, K=48, SPECIALIZE=False, arch=arch, uses=uses)
    np.testing.assert_array_equal(c, product(a, b))
