"""The kernels of triton_interpreter.py. Prints the CPU seconds of each one's second launch."""

import json
import os
import sys
import time

import torch
import triton
import triton.language as tl

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
CASES = {}


def case(make):
    """`make` returns a launch, the tensor that it writes, and what that should hold."""
    CASES[make.__name__] = make
    return make


def placed(*tensors):
    return [tensor.to(DEVICE, copy=True) for tensor in tensors]


@triton.jit
def _axpy(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(out + at, 2 * tl.load(x + at, inside) + tl.load(y + at, inside), inside)


@case
def axpy():
    x, y = torch.randn(2, 1 << 21)
    args = placed(x, y, x)
    return lambda: _axpy[2048,](*args, x.numel(), 1024), args[-1], 2 * x + y


@triton.jit
def _swiglu(gate, up, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + at).to(tl.float32)
    tl.store(out + at, g * tl.sigmoid(g) * tl.load(up + at))


@case
def swiglu():
    gate, up = torch.randn(2, 1 << 22).half()
    args = placed(gate, up, up)
    return lambda: _swiglu[1024,](*args, 4096), args[-1], gate * gate.sigmoid() * up


@triton.jit
def _log_softmax(x, out, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + column
    row = tl.load(x + at, column < width, float("-inf"))
    row -= tl.max(row)
    tl.store(out + at, row - tl.log(tl.sum(tl.exp(row))), column < width)


@case
def log_softmax():
    x = torch.randn(1024, 1531)
    args = placed(x, x)
    return lambda: _log_softmax[1024,](*args, 1531, 2048), args[-1], x.log_softmax(1)


@triton.jit
def _layer_norm(x, weight, out, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + column
    row = tl.load(x + at)
    row -= tl.sum(row) / WIDTH
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + 1e-5) * tl.load(weight + column))


@case
def layer_norm():
    x, weight = torch.randn(512, 4096), torch.randn(4096)
    args = placed(x, weight, x)
    return lambda: _layer_norm[512,](*args, 4096), args[-1], torch.layer_norm(x, [4096], weight)


@triton.jit
def _cumsum(x, out, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + at, tl.cumsum(tl.load(x + at), 0))


@case
def cumsum():
    x = torch.randn(1024, 1024)
    args = placed(x, x)
    return lambda: _cumsum[1024,](*args, 1024), args[-1], x.cumsum(1)


@triton.jit
def _gather(table, index, out, count, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(index + at // width, at < count, 0)
    tl.store(out + at, tl.load(table + row * width + at % width), at < count)


@case
def gather():
    table, index = torch.randn(5000, 50), torch.randint(5000, (20000,))
    args = placed(table, index, torch.zeros(20000, 50))
    return lambda: _gather[977,](*args, 10**6, 50, 1024), args[-1], table[index]


@triton.jit
def _column_sums(x, out, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    tl.atomic_add(out + column, tl.sum(tl.load(x + row[:, None] * WIDTH + column), 0))


@case
def column_sums():
    x = torch.randn(16384, 128)
    args = placed(x, torch.zeros(128))
    return lambda: _column_sums[512,](*args, 128, 32), args[-1], 2 * x.sum(0)


@triton.jit
def _transpose(x, out, SIDE: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    tile = tl.load(x + row[:, None] * SIDE + column)
    tl.store(out + column[:, None] * SIDE + row, tile.T)


@case
def transpose():
    x = torch.randn(2048, 2048)
    args = placed(x, x)
    return lambda: _transpose[32, 32](*args, 2048, 64), args[-1], x.T


@triton.jit
def _matmul(a, b, c, SIDE: tl.constexpr, M: tl.constexpr, K: tl.constexpr, INPUTS: tl.constexpr):
    row = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    column = tl.program_id(1) * M + tl.arange(0, M)[None, :]
    total = tl.zeros((M, M), tl.float32)
    for start in range(0, SIDE, K):
        k = start + tl.arange(0, K)
        left, right = tl.load(a + row * SIDE + k), tl.load(b + k[:, None] * SIDE + column)
        total = tl.dot(left, right, total, input_precision=INPUTS)
    tl.store(c + row * SIDE + column, total)


def _matmul_case(dtype, side, tile, k, precision):
    a, b = (torch.randn(2, side, side) / 4).to(dtype)
    args, grid = placed(a, b, torch.zeros(side, side)), (side // tile, side // tile)
    return lambda: _matmul[grid](*args, side, tile, k, precision), args[-1], a.float() @ b.float()


@case
def matmul_f16():
    return _matmul_case(torch.half, 1024, 128, 64, "tf32")


@case
def matmul_small():  # Tiles this small use mma.sync.
    return _matmul_case(torch.half, 256, 32, 32, "tf32")


@case
def matmul_f32():  # Without the tensor core.
    return _matmul_case(torch.float, 512, 64, 32, "ieee")


@triton.jit
def _attention(q, k, v, out, LENGTH: tl.constexpr, DEPTH: tl.constexpr, TILE: tl.constexpr):
    tile = tl.arange(0, TILE)[:, None] * DEPTH + tl.arange(0, DEPTH)
    tile += tl.program_id(1) * LENGTH * DEPTH
    queries = tl.load(q + tile + tl.program_id(0) * TILE * DEPTH)
    peak = tl.full((TILE, 1), float("-inf"), tl.float32)
    weight, mixed = tl.zeros((TILE, 1), tl.float32), tl.zeros((TILE, DEPTH), tl.float32)
    for start in range(0, LENGTH * DEPTH, TILE * DEPTH):
        logits = tl.dot(queries, tl.load(k + tile + start).T) * DEPTH**-0.5
        higher = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        odds, decay = tl.exp(logits - higher), tl.exp(peak - higher)
        weight = weight * decay + tl.sum(odds, 1, keep_dims=True)
        mixed = tl.dot(odds.to(tl.float16), tl.load(v + tile + start), mixed * decay)
        peak = higher
    tl.store(out + tile + tl.program_id(0) * TILE * DEPTH, mixed / weight)


@case
def attention():
    q, k, v = torch.randn(3, 8, 512, 64).half()
    args = placed(q, k, v, v.float())
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
    return lambda: _attention[8, 8](*args, 512, 64, 64), args[-1], expected


@triton.jit
def _matmul_8_bit(a, b, c, SIDE: tl.constexpr, M: tl.constexpr, K: tl.constexpr):
    row = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    column = tl.program_id(1) * M + tl.arange(0, M)[None, :]
    total = tl.zeros((M, M), c.dtype.element_ty)
    for start in range(0, SIDE, K):
        k = start + tl.arange(0, K)
        left, right = tl.load(a + row * SIDE + k), tl.load(b + column * SIDE + k[:, None])
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + row * SIDE + column, total)


def _matmul_8_bit_case(dtype, out_dtype):
    a, b = torch.randint(-2, 3, (2, 512, 512)).float()
    args = placed(a.to(dtype), b.to(dtype), torch.zeros(512, 512, dtype=out_dtype))
    return lambda: _matmul_8_bit[8, 8](*args, 512, 64, 64), args[-1], (a @ b.T).to(out_dtype)


@case
def matmul_int8():
    return _matmul_8_bit_case(torch.int8, torch.int32)


@case
def matmul_fp8():
    return _matmul_8_bit_case(torch.float8_e4m3fn, torch.float)


@case
def matmul_tf32():
    return _matmul_case(torch.float, 512, 64, 32, "tf32")


@triton.jit
def _gemv(matrix, x, out, WIDTH: tl.constexpr, ROWS: tl.constexpr, K: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, K), tl.float32)
    for start in range(0, WIDTH, K):
        k = start + tl.arange(0, K)
        total += tl.load(matrix + row[:, None] * WIDTH + k).to(tl.float32) * tl.load(x + k)
    tl.store(out + row, tl.sum(total, 1))


@case
def gemv():
    matrix, x = torch.randn(2048, 2048).half(), torch.randn(2048)
    args = placed(matrix, x, x)
    return lambda: _gemv[128,](*args, 2048, 16, 256), args[-1], matrix.float() @ x


@triton.jit
def _norm_backward(x, dy, weight, locks, dweight, dx, WIDTH: tl.constexpr, GROUPS: tl.constexpr):
    column, group = tl.arange(0, WIDTH), tl.program_id(0) % GROUPS
    at = tl.program_id(0) * WIDTH + column
    row, upstream = tl.load(x + at), tl.load(dy + at)
    row -= tl.sum(row) / WIDTH
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + 1e-5)
    row *= scale
    weighted = upstream * tl.load(weight + column)
    tl.store(
        dx + at, (weighted - (row * tl.sum(row * weighted) + tl.sum(weighted)) / WIDTH) * scale
    )
    while tl.atomic_cas(locks + group, 0, 1) == 1:
        pass
    partial = dweight + group * WIDTH + column
    tl.store(partial, tl.load(partial) + upstream * row)
    tl.debug_barrier()
    tl.atomic_xchg(locks + group, 0)


@case
def norm_backward():  # A layer norm's, with a lock for each partial sum of the weight's gradient.
    (x, dy), weight = torch.randn(2, 512, 1024), torch.randn(1024)
    args = placed(x, dy, weight, torch.zeros(32, dtype=torch.int32), torch.zeros(32, 1024), x)
    (dx,) = torch.autograd.grad(torch.layer_norm(x.requires_grad_(), [1024], weight), x, dy)
    return lambda: _norm_backward[512,](*args, 1024, 32), args[-1], dx


@triton.jit
def _scatter_add(rows, index, table, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    row = tl.load(rows + tl.program_id(0) * WIDTH + column)
    tl.atomic_add(table + tl.load(index + tl.program_id(0)) * WIDTH + column, row)


@case
def scatter_add():  # An embedding's gradient.
    rows, index, table = torch.randn(512, 256), torch.randint(200, (512,)), torch.zeros(200, 256)
    args = placed(rows, index, table)
    return lambda: _scatter_add[512,](*args, 256), args[-1], table.index_add(0, index, 2 * rows)


@triton.jit
def _histogram(x, counts, BLOCK: tl.constexpr):
    bins = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(counts + bins, 1, sem="relaxed")


@case
def histogram():
    x = torch.randint(1000, (1 << 17,), dtype=torch.int32)
    args = placed(x, torch.zeros(1000, dtype=torch.int32))
    return lambda: _histogram[512,](*args, 256), args[-1], 2 * x.bincount().int()


@triton.jit
def _bucket(keys, counts, slots, ROOM: tl.constexpr, BLOCK: tl.constexpr):
    key = tl.load(keys + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.store(slots + key * ROOM + tl.atomic_add(counts + key, 1) % ROOM, key)


@case
def bucket():  # Tokens take their places at their experts.
    keys, counts = torch.randperm(1 << 15).int() % 64, torch.zeros(64, dtype=torch.int32)
    args = placed(keys, counts, torch.zeros(64, 1024, dtype=torch.int32))
    expected = torch.arange(64, dtype=torch.int32)[:, None].expand(64, 1024)
    return lambda: _bucket[256,](*args, 1024, 128), args[-1], expected


@triton.jit
def _top_k(x, out, WIDTH: tl.constexpr, K: tl.constexpr):
    column = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * WIDTH + column)
    for rank in range(K):
        peak = tl.max(row)
        tl.store(out + tl.program_id(0) * K + rank, peak)
        row = tl.where(row == peak, float("-inf"), row)


@case
def top_k():
    x = torch.randperm(1 << 18).float().view(256, 1024)
    args = placed(x, torch.zeros(256, 8))
    return lambda: _top_k[256,](*args, 1024, 8), args[-1], x.topk(8).values


@triton.jit
def _gelu(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at).to(tl.float32)
    tl.store(out + at, value * (1 + tl.erf(value * 0.5**0.5)) / 2)


@case
def gelu():
    x = torch.randn(1 << 20).bfloat16()
    args = placed(x, x.float())
    return lambda: _gelu[512,](*args, 2048), args[-1], torch.nn.functional.gelu(x.float())


@case
def tiny_launches():
    x, y = torch.randn(2, 128)
    args = placed(x, y, x)
    return lambda: [_axpy[1,](*args, 128, 128) for _ in range(500)], args[-1], 2 * x + y


def main():
    torch.manual_seed(0)
    seconds = {}
    for name in sys.argv[1:] or CASES:
        launch, out, expected = CASES[name]()
        for _ in range(2):
            start = time.process_time()
            launch()
            out.view(-1)[0].item()  # Waits for the launch.
            seconds[name] = time.process_time() - start
        torch.testing.assert_close(out.cpu(), expected, atol=1e-2, rtol=1e-2)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
