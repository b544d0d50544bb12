"""Triton kernels that make their own tensor maps, which its warp specialization needs on sm_90."""

import triton
import triton.language as tl


@triton.jit
def _blocks(base, rows, columns, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    return tl.make_tensor_descriptor(
        base, [rows, columns], [columns, 1], [BLOCK_ROWS, BLOCK_COLUMNS]
    )


@triton.jit
def matmul(a, b, c, M, N, K, SPECIALIZE: tl.constexpr, IMPRECISE: tl.constexpr = None):
    """``A @ B.T`` in tiles of 128 x 64 x 64."""
    a, b, c = _blocks(a, M, K, 128, 64), _blocks(b, N, K, 64, 64), _blocks(c, M, N, 128, 64)
    row, column = tl.program_id(0) * 128, tl.program_id(1) * 64
    total = tl.zeros((128, 64), tl.float32)
    for k in tl.range(0, K, 64, warp_specialize=SPECIALIZE):
        x, y = a.load([row, k]), b.load([column, k])
        total = tl.dot(x, y.T, total, max_num_imprecise_acc=IMPRECISE)
    c.store([row, column], total)


@triton.jit
def attention(q, k, v, out, LENGTH, WIDTH: tl.constexpr, SPECIALIZE: tl.constexpr):
    """One head, with a running softmax over blocks of 64 keys."""
    q, out = _blocks(q, LENGTH, WIDTH, 128, WIDTH), _blocks(out, LENGTH, WIDTH, 128, WIDTH)
    k, v = _blocks(k, LENGTH, WIDTH, 64, WIDTH), _blocks(v, LENGTH, WIDTH, 64, WIDTH)
    row = tl.program_id(0) * 128
    queries = q.load([row, 0])
    peak = tl.full((128,), -float("inf"), tl.float32)
    weight = tl.zeros((128,), tl.float32)
    total = tl.zeros((128, WIDTH), tl.float32)
    for first in tl.range(0, LENGTH, 64, warp_specialize=SPECIALIZE):
        scores = tl.dot(queries, k.load([first, 0]).T) * WIDTH**-0.5
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = tl.dot(shares.to(v.dtype), v.load([first, 0]), total * decay[:, None])
        peak, weight = higher, weight * decay + tl.sum(shares, 1)
    out.store([row, 0], (total / weight[:, None]).to(out.dtype))
