"""The kernel of ``splitk_gemv``: y = W x in bfloat16, with K split across CTAs.

Each CTA multiplies a tile of rows by one share of K. The CTAs of a tile draw ``FanIn`` tickets as
they start, and the holder of the last one adds up everyone's partial sums.
"""

import functools
from typing import Any

import tvm
from tvm.script import tirx as T

from ...arch import SM90, Arch
from ...protocols import FanIn

WARPS = 8
MAX_SPLITS = 32  # One for each lane of the warp that adds them up.
CTAS = 512  # About one wave. It ignores the GPU, so that every GPU adds in the same order.
STATE_WORDS = CTAS * (2 + WARPS)


def split_count(n: int, k: int, aligned: bool = True) -> int:
    tiles, steps = -(-n // WARPS), k // 1024
    # The hand-over takes about a microsecond. Two more steps take less, and so do eight where the
    # tiles alone keep the memory busy.
    if aligned and steps <= max(2, tiles // 32):
        return 1
    return max(1, min(CTAS // tiles, steps, MAX_SPLITS))


def plan(n: int, k: int, aligned: bool, arch: Arch) -> tuple[tvm.tirx.PrimFunc, int]:
    """The kernel for a shape, and its ``splits``. ``aligned`` is for x and every row of W."""
    if aligned:  # Short rows share a warp, so that no lane idles.
        width, (lanes, unroll) = 8, (8, 2) if k <= 128 else (16, 2) if k <= 512 else (32, 4)
    else:  # Narrow loads need more in flight, where a row is long enough to fill the steps.
        width, lanes, unroll = 1, 32, 4 if k < 2048 else 16
    ragged = k % (width * lanes * unroll) != 0
    return gemv_kernel(width, SM90.on(arch), lanes, unroll, ragged), split_count(n, k, aligned)


def _load(hint: str, words: Any, u: Any, pointer: Any) -> Any:
    """Fill ``words[u]`` with eight elements or, if it is one word, with one."""
    count = int(words.shape[1])
    opcode = f"ld.global{hint}.{'v4.b32' if count == 4 else 'u16'}"
    return T.ptx[opcode](*(words[u, i] for i in range(count)), pointer)


def _dot(a: Any, b: Any, u: Any, width: int, total: Any) -> Any:
    def element(words: Any, i: int) -> Any:
        word = words[u, i // 2]
        return T.reinterpret("float32", word & T.uint32(0xFFFF0000) if i % 2 else word << 16)

    return sum((element(a, i) * element(b, i) for i in range(width)), total)


@functools.cache
def gemv_kernel(
    width: int, overlap: bool, lanes: int = 32, unroll: int = 4, ragged: bool = True
) -> tvm.tirx.PrimFunc:
    """The kernel for loads of ``width`` elements: 8, or 1 where rows are not 16-byte aligned.

    A row has ``lanes`` threads, each with ``unroll`` loads of W in flight. Only rows of a whole
    warp can be split. Unless ``ragged``, K must be whole steps of that many loads, which saves the
    registers of the last, partial one.

    With ``overlap``, which needs sm_90, it starts while the stream's previous kernel drains. Until
    that one has ended it only prefetches into L2.
    """
    rows = WARPS * 32 // lanes
    stride = lanes * width  # Columns in one load of a row's threads.
    step = unroll * stride

    @T.prim_func
    def splitk_gemv(
        w: T.handle,
        x: T.handle,
        y: T.handle,
        state: T.Buffer((STATE_WORDS,), "int32"),  # type: ignore[valid-type]
        splits: T.int32,
    ) -> None:
        if overlap:
            T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        n, k = T.int64(), T.int64()
        W = T.match_buffer(w, (n, k), "bfloat16", align=2 * width)
        X = T.match_buffer(x, (k,), "bfloat16", align=2 * width)
        Y = T.match_buffer(y, (n,), "bfloat16", align=2)
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 4})
        cta = T.cta_id([T.cast(T.ceildiv(n, rows), "int32") * splits])
        tid = T.thread_id([WARPS * 32])
        fan = FanIn(state, splits, tiles=CTAS)
        partials = T.decl_buffer((CTAS, WARPS), "float32", state.data, elem_offset=2 * CTAS)
        ws = T.alloc_local((unroll, (width + 1) // 2), "uint32")
        xs = T.alloc_local((unroll, (width + 1) // 2), "uint32")
        lane: T.let = tid % lanes
        tile: T.let = cta // splits if lanes == 32 else cta
        wanted_row: T.let = T.cast(tile, "int64") * rows + tid // lanes
        row: T.let = T.min(wanted_row, n - 1)
        col: T.int64 = T.cast(cta % splits if lanes == 32 else 0, "int64") * step
        total: T.float32 = 0.0

        if overlap:
            if col + lane * (step // lanes) < k:
                T.ptx["prefetch.global.L2"](W.ptr_to([row, col + lane * (step // lanes)]))
            T.ptx["griddepcontrol.launch_dependents"]()
            T.ptx["griddepcontrol.wait"]()
        if lanes == 32:
            fan.draw(tile)

        while col + step <= k:
            for u in T.unroll(unroll):
                _load(".L1::no_allocate", ws, u, W.ptr_to([row, col + lane * width + u * stride]))
            for u in T.unroll(unroll):
                _load("", xs, u, X.ptr_to([col + lane * width + u * stride]))
                total = _dot(ws, xs, u, width, total)
            col += T.cast(splits, "int64") * step
        col += lane * width
        # The partial step falls to one CTA. Its loads past the end repeat its first.
        if col < k if ragged else False:
            left: T.let = T.cast(k - col, "int32")
            for u in T.unroll(unroll):
                at: T.let = col + T.Select(u * stride < left, u * stride, 0)
                _load(".L1::no_allocate", ws, u, W.ptr_to([row, at]))
            for u in T.unroll(unroll):
                x_at: T.let = col + T.Select(u * stride < left, u * stride, 0)
                _load("", xs, u, X.ptr_to([x_at]))
                total = T.Select(u * stride < left, _dot(ws, xs, u, width, total), total)
        total = T.cuda.warp_sum(total, lanes)

        writes: T.bool = lane == 0 and wanted_row < n
        if lanes == 32:
            if splits > 1:
                if lane == 0:
                    partials[cta, tid // 32] = total
                fan.wait()
                if fan.last:
                    share: T.let = tile * splits + lane
                    total = T.if_then_else(lane < splits, partials[share, tid // 32], 0.0)
                    total = T.cuda.warp_sum(total)
                else:
                    writes = False
                fan.signal()
        if writes:
            Y[row] = T.cast(total, "bfloat16")

    return splitk_gemv
