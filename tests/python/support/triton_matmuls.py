"""Matmuls in Triton. They take A as (M, K) and B as (N, K), or transposed where they say so."""

import triton
import triton.language as tl


@triton.jit
def _tile(base, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr):
    if TRANSPOSED:
        return base + rows[:, None] + columns[None, :] * ROWS
    else:
        return base + rows[:, None] * COLUMNS + columns[None, :]


@triton.jit
def with_pointers(
    a,
    b,
    c,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    M_MAJOR: tl.constexpr,
    N_MAJOR: tl.constexpr,
):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), c.dtype.element_ty if c.dtype.element_ty.is_int() else tl.float32)
    for k in range(0, K, BK):
        depth = k + tl.arange(0, BK)
        x = tl.load(_tile(a, rows, depth, M, K, M_MAJOR))
        y = tl.load(_tile(b, depth, columns, K, N, not N_MAJOR))
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    tl.store(_tile(c, rows, columns, M, N, False), total)


@triton.jit
def with_descriptors(a, b, c, K: tl.constexpr, SPECIALIZE: tl.constexpr):
    BM: tl.constexpr = c.block_shape[0]
    BN: tl.constexpr = c.block_shape[1]
    row, column = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros((BM, BN), tl.float32)
    for k in tl.range(0, K, a.block_shape[1], warp_specialize=SPECIALIZE):
        total = tl.dot(a.load([row, k]), b.load([column, k]).T, total)
    c.store([row, column], total.to(c.dtype))


@triton.jit
def with_descriptors_of_its_own(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    with_descriptors(
        tl.make_tensor_descriptor(a, [M, K], [K, 1], [128, 64]),
        tl.make_tensor_descriptor(b, [N, K], [K, 1], [64, 64]),
        tl.make_tensor_descriptor(c, [M, N], [N, 1], [128, 64]),
        K,
        False,
    )


@triton.jit
def chained(a, b, v, c, M: tl.constexpr, N: tl.constexpr):
    """``(A @ B.T) @ V``, as in attention: the second A stays in tensor memory."""
    m, n = tl.arange(0, M), tl.arange(0, N)
    first = tl.dot(tl.load(_tile(a, m, n, M, N, False)), tl.load(_tile(b, n, n, N, N, True)))
    second = tl.dot(first.to(v.dtype.element_ty), tl.load(_tile(v, n, n, N, N, False)))
    tl.store(_tile(c, m, n, M, N, False), second)


@triton.jit
def _scales(packed, tile, step, ROWS: tl.constexpr, COUNT: tl.constexpr):
    block = packed.load([0, tile * (ROWS // 128), step * (COUNT // 4), 0, 0])
    block = block.reshape(ROWS // 128, COUNT // 4, 32, 4, 4)
    return block.trans(0, 3, 2, 1, 4).reshape(ROWS, COUNT)


@triton.jit
def block_scaled(
    a, b, a_scales, b_scales, c, STEPS: tl.constexpr, A: tl.constexpr, B: tl.constexpr
):
    """The scales come in the blocks of 128 rows by 4 that tcgen05.cp takes."""
    m, n = tl.program_id(0), tl.program_id(1)
    BM: tl.constexpr = c.block_shape[0]
    BN: tl.constexpr = c.block_shape[1]
    COUNT: tl.constexpr = 4 * a_scales.block_shape[2]
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(STEPS):
        x = a.load([m * BM, step * a.block_shape[1]])
        y = b.load([n * BN, step * b.block_shape[1]])
        x_scales = _scales(a_scales, m, step, BM, COUNT)
        y_scales = _scales(b_scales, n, step, BN, COUNT)
        total = tl.dot_scaled(x, x_scales, A, y.T, y_scales, B, total)
    c.store([m * BM, n * BN], total)
