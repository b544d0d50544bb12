"""The kernel of ``splitk_gemv``: y = W x, with K split across a row's threads and across CTAs.

Each CTA multiplies a tile of rows by one share of K. The CTAs of a tile draw ``FanIn`` tickets as
they start, and the holder of the last one adds up everyone's partial sums.
"""

import functools
from typing import Any

import tvm
from tvm.script import tirx as T

from ...arch import SM90, Arch
from ...protocols import FanIn
from .tiling import CTAS, MAX_SPLIT_ROWS, Tiling, choose

STATE_WORDS = CTAS * (2 + MAX_SPLIT_ROWS)
WAVE_THREADS = 1 << 16  # Later CTAs start after the previous kernel, so a prefetch only costs.
STREAMING = ".L1::no_allocate"


def plan(
    n: int, k: int, aligned: bool, arch: Arch, dtype: str = "bfloat16"
) -> tuple[tvm.tirx.PrimFunc, int]:
    """The kernel for a shape, and its ``splits``. ``aligned`` is for x and every row of W."""
    tiling, splits = choose(n, k, aligned)
    return gemv_kernel(tiling, SM90.on(arch), dtype), splits


def _load(hint: str, words: Any, at: Any, pointer: Any) -> Any:
    """Fill ``words[at]`` with eight elements or, if it is one word, with one."""
    count = int(words.shape[1])
    opcode = f"ld.global{hint}.{'v4.b32' if count == 4 else 'u16'}"
    return T.ptx[opcode](*(words[at, i] for i in range(count)), pointer)


def _element(word: Any, high: int, dtype: str) -> Any:
    if dtype == "bfloat16":
        return T.reinterpret("float32", word & T.uint32(0xFFFF0000) if high else word << 16)
    return T.cast(T.reinterpret(dtype, T.cast(word >> 16 if high else word, "uint16")), "float32")


def _dot(a: Any, i: Any, b: Any, j: Any, width: int, dtype: str, total: Any) -> Any:
    """``total``, plus the products of the elements in ``a[i]`` and ``b[j]``."""
    for word, high in (divmod(column, 2) for column in range(width)):
        total += _element(a[i, word], high, dtype) * _element(b[j, word], high, dtype)
    return total


@functools.cache
def gemv_kernel(tiling: Tiling, overlap: bool, dtype: str = "bfloat16") -> tvm.tirx.PrimFunc:
    """The kernel of one tiling. N and K are run-time values, and only a split needs a workspace.

    With ``overlap``, which needs sm_90, it starts while the stream's previous kernel drains. Until
    that one has ended it only prefetches into L2.
    """
    width, lanes, rows, unroll, threads, split, ragged = tiling
    step, stride, groups = tiling.step, lanes * width, threads // lanes
    warps = lanes // 32  # Of one row.

    @T.prim_func
    def splitk_gemv(
        w: T.handle,
        x: T.handle,
        y: T.handle,
        workspace: T.handle,
        splits: T.int32,
    ) -> None:
        if overlap:
            T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        n, k = T.int64(), T.int64()
        W = T.match_buffer(w, (n, k), dtype, align=2 * width)
        X = T.match_buffer(x, (k,), dtype, align=2 * width)
        Y = T.match_buffer(y, (n,), dtype, align=2)
        if split:
            state = T.match_buffer(workspace, (STATE_WORDS,), "int32")
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1024 // threads})
        cta = T.cta_id([T.cast(T.ceildiv(n, tiling.tile_rows), "int32") * splits])
        tid = T.thread_id([threads])
        ws = T.alloc_local((rows * unroll, (width + 1) // 2), "uint32")
        xs = T.alloc_local((unroll, (width + 1) // 2), "uint32")
        totals = T.alloc_local((rows,), "float32")
        lane: T.let = tid % lanes
        tile: T.let = cta // splits if split else cta
        first: T.let = T.cast(tile, "int64") * tiling.tile_rows + tid // lanes
        # A row past the end repeats the last, and is not stored.
        row = T.meta_var(lambda r: T.min(first + r * groups, n - 1))
        col: T.int64 = T.cast(cta % splits if split else 0, "int64") * step
        for r in T.unroll(rows):
            totals[r] = 0.0

        if overlap:
            if col + lane * (step // lanes) < k and cta < WAVE_THREADS // threads:
                for r in T.unroll(rows):
                    T.ptx["prefetch.global.L2"](W.ptr_to([row(r), col + lane * (step // lanes)]))
            T.ptx["griddepcontrol.launch_dependents"]()
            T.ptx["griddepcontrol.wait"]()
        if split:
            fan = FanIn(state, splits, tiles=CTAS)
            fan.draw(tile)

        col += lane * width
        while col < k:
            left: T.let = T.cast(T.min(k - col, step), "int32") if ragged else step
            for u in T.unroll(unroll):
                for r in T.unroll(rows):
                    if u * stride < left:
                        _load(STREAMING, ws, u * rows + r, W.ptr_to([row(r), col + u * stride]))
            for u in T.unroll(unroll):
                if u * stride < left:
                    _load("", xs, u, X.ptr_to([col + u * stride]))
            for u in T.unroll(unroll):
                if u * stride < left:
                    for r in T.unroll(rows):
                        totals[r] = _dot(ws, u * rows + r, xs, u, width, dtype, totals[r])
            col += T.cast(splits if split else 1, "int64") * step
        for r in T.unroll(rows):
            totals[r] = T.cuda.warp_sum(totals[r], min(lanes, 32))
        if warps > 1:
            by_warp = T.alloc_shared((rows, threads // 32), "float32")
            if tid % 32 == 0:
                for r in T.unroll(rows):
                    by_warp[r, tid // 32] = totals[r]
            T.cuda.cta_sync()
            if lane == 0:
                for r in T.unroll(rows):
                    for other in T.unroll(1, warps):
                        totals[r] += by_warp[r, tid // 32 + other]

        writes: T.bool = lane == 0
        if split:
            shape = T.meta_var((CTAS, rows, groups))
            partials = T.decl_buffer(shape, "float32", state.data, elem_offset=2 * CTAS)
            if lane == 0:
                for r in T.unroll(rows):
                    partials[cta, r, tid // lanes] = totals[r]
            fan.wait()
            if fan.last and lane < 32:
                for r in T.unroll(rows):
                    share = T.meta_var(partials[tile * splits + lane, r, tid // lanes])
                    totals[r] = T.cuda.warp_sum(T.if_then_else(lane < splits, share, 0.0))
            else:
                writes = False
            fan.signal()
        for r in T.unroll(rows):
            if writes and first + r * groups < n:
                Y[first + r * groups] = T.cast(totals[r], dtype)

    return splitk_gemv
