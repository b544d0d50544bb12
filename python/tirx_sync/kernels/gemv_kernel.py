"""The kernel of ``splitk_gemv``: y = W x in bfloat16, with K split across CTAs.

Each CTA multiplies ``ROWS`` rows by one share of K. The CTAs of a row tile draw tickets as they
start, and the holder of the last one adds up everyone's partial sums. It waits only for CTAs that
are already running, so no order of starting and no limit on residency can hang it. Both the ticket
and the semaphore return to zero by themselves.
"""

import functools
from typing import Any

import tvm
from tvm.script import tirx as T

from ..arch import SM90, Arch

ROWS = 8  # Per CTA: one for each warp.
UNROLL = 4  # Loads of W that a thread has in flight.
MAX_SPLITS = 32  # One for each lane of the warp that adds them up.
CTAS = 512  # About one wave. It ignores the GPU, so that every GPU adds in the same order.
STATE_WORDS = CTAS * (2 + ROWS)


def split_count(n: int, k: int) -> int:
    tiles, steps = -(-n // ROWS), k // (32 * 8 * UNROLL)
    return max(1, min(CTAS // tiles, steps, MAX_SPLITS))


def plan(n: int, k: int, aligned: bool, arch: Arch) -> tuple[tvm.tirx.PrimFunc, int]:
    """The kernel for a shape, and its ``splits``. ``aligned`` is for x and every row of W."""
    return gemv_kernel(8 if aligned else 1, SM90.on(arch)), split_count(n, k)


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
def gemv_kernel(width: int, overlap: bool) -> tvm.tirx.PrimFunc:
    """The kernel for loads of ``width`` elements: 8, or 1 where rows are not 16-byte aligned.

    With ``overlap``, which needs sm_90, it starts while the stream's previous kernel drains. Until
    that one has ended it only prefetches into L2.
    """
    stride = 32 * width  # Columns in one load of a warp.
    step = UNROLL * stride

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
        cta = T.cta_id([T.cast(T.ceildiv(n, ROWS), "int32") * splits])
        warp = T.warp_id([ROWS])
        lane = T.lane_id([32])
        tickets = T.decl_buffer((CTAS,), "uint32", state.data)
        finished = T.decl_buffer((CTAS,), "uint32", state.data, elem_offset=CTAS)
        partials = T.decl_buffer((CTAS, ROWS), "float32", state.data, elem_offset=2 * CTAS)
        last = T.shared_scalar("bool")
        ws = T.alloc_local((UNROLL, (width + 1) // 2), "uint32")
        xs = T.alloc_local((UNROLL, (width + 1) // 2), "uint32")
        tile: T.let = cta // splits
        wanted_row: T.let = T.cast(tile, "int64") * ROWS + warp
        row: T.let = T.min(wanted_row, n - 1)
        col: T.int64 = T.cast(cta % splits, "int64") * step
        total: T.float32 = 0.0
        ticket: T.uint32 = 0

        if overlap:
            if col + step <= k:
                T.ptx["prefetch.global.L2"](W.ptr_to([row, col + lane * (step // 32)]))
            T.ptx["griddepcontrol.launch_dependents"]()
            T.ptx["griddepcontrol.wait"]()
        if warp == 0 and lane == 0 and splits > 1:
            T.ptx.atom(ticket, tickets.ptr_to([tile]), splits - 1, op="inc")

        while col + step <= k:
            for u in T.unroll(UNROLL):
                _load(".L1::no_allocate", ws, u, W.ptr_to([row, col + lane * width + u * stride]))
            for u in T.unroll(UNROLL):
                _load("", xs, u, X.ptr_to([col + lane * width + u * stride]))
                total = _dot(ws, xs, u, width, total)
            col += T.cast(splits, "int64") * step
        col += lane * width
        while col < k:  # The last, partial step falls to one CTA.
            _load(".L1::no_allocate", ws, 0, W.ptr_to([row, col]))
            _load("", xs, 0, X.ptr_to([col]))
            total = _dot(ws, xs, 0, width, total)
            col += stride
        total = T.cuda.warp_sum(total)

        writes: T.bool = lane == 0 and wanted_row < n
        if splits > 1:
            if lane == 0:
                partials[cta, warp] = total
                if warp == 0:
                    last = T.cast(ticket, "int32") == splits - 1
            T.cuda.cta_sync()
            if last:
                T.ptx.semaphore.wait_and_reset(finished.ptr_to([tile]), splits - 1)
                total = T.if_then_else(lane < splits, partials[tile * splits + lane, warp], 0.0)
                total = T.cuda.warp_sum(total)
            else:
                T.ptx.semaphore.signal(finished.ptr_to([tile]))
                writes = False
        if writes:
            Y[row] = T.cast(total, "bfloat16")

    return splitk_gemv
