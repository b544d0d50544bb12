"""y = W x in bfloat16, with K split across CTAs and combined in a fixed order.

Each CTA multiplies ``ROWS`` rows by one share of K. The CTAs of a row tile draw tickets as they
start, and the holder of the last one adds up everyone's partial sums. It waits only for CTAs that
are already running, so no order of starting and no limit on residency can hang it. Both the ticket
and the semaphore return to zero by themselves.
"""

import functools
import math
from typing import TYPE_CHECKING, Any

import tvm
from tvm.script import tirx as T

from ..arch import SM90, Arch
from . import _torch

if TYPE_CHECKING:
    import torch

ROWS = 8  # Per CTA, one for each warp.
UNROLL = 8
MIN_BLOCKS = 4
PREFETCH = 1
HINT = ".L1::no_allocate"
EARLY = True
MAX_SPLITS = 32
CTAS = 512  # About one wave. It ignores the GPU, so that every GPU adds in the same order.
STATE_WORDS = 1024 * (2 + 16)


def split_count(n: int, k: int) -> int:
    tiles, steps = -(-n // ROWS), k // (32 * 8 * UNROLL)
    return max(1, min(CTAS // tiles, steps, MAX_SPLITS))


def gemv_kernel(width: int, overlap: bool) -> tvm.tirx.PrimFunc:
    """The kernel for loads of ``width`` elements: 8, or 1 where rows are not 16-byte aligned.

    With ``overlap`` it starts while the stream's previous kernel drains, which needs sm_90.
    """
    words = max(1, width // 2)
    stride = 32 * width  # Columns in one load of a warp.
    step = UNROLL * stride
    launch_params = ["tirx.use_programtic_dependent_launch"] * overlap

    def load(hint: str, registers: Any, u: Any, pointer: Any) -> Any:
        opcode = f"ld.global{hint}.{'v4.b32' if width == 8 else 'u16'}"
        return T.ptx[opcode](*(registers[u, i] for i in range(words)), pointer)

    def dot(a: Any, b: Any, u: Any, total: Any) -> Any:
        for i in range(width):
            halves = (
                r[u, i // 2] & T.uint32(0xFFFF0000) if i % 2 else r[u, i // 2] << 16 for r in (a, b)
            )
            total = total + math.prod(T.reinterpret("float32", half) for half in halves)
        return total

    @T.prim_func
    def splitk_gemv(
        w: T.handle,
        x: T.handle,
        y: T.handle,
        state: T.Buffer((STATE_WORDS,), "int32"),
        splits: T.int32,
    ) -> None:
        T.func_attr({"tirx.kernel_launch_params": launch_params})
        n, k = T.int64(), T.int64()
        W = T.match_buffer(w, (n, k), "bfloat16", align=2 * width)
        X = T.match_buffer(x, (k,), "bfloat16", align=2 * width)
        Y = T.match_buffer(y, (n,), "bfloat16", align=2)
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": MIN_BLOCKS})
        cta = T.cta_id([T.cast(T.ceildiv(n, ROWS), "int32") * splits])
        warp = T.warp_id([ROWS])
        lane = T.lane_id([32])
        counters = T.decl_buffer((1024, 2), "uint32", state.data)
        partials = T.decl_buffer((1024, ROWS), "float32", state.data, elem_offset=2 * 1024)
        last = T.shared_scalar("bool")
        ws = T.alloc_local((UNROLL, words), "uint32")
        xs = T.alloc_local((UNROLL, words), "uint32")
        tile: T.let = cta // splits
        row: T.let = T.min(T.cast(tile, "int64") * ROWS + warp, n - 1)
        col: T.int64 = T.cast(cta % splits, "int64") * step
        total: T.float32 = 0.0
        ticket: T.uint32 = 0

        if overlap:
            for u in T.unroll(PREFETCH):
                ahead: T.let = col + T.cast(u * splits, "int64") * step
                if ahead + step <= k:
                    T.ptx["prefetch.global.L2"](W.ptr_to([row, ahead + lane * (step // 32)]))
            if EARLY:
                T.ptx["griddepcontrol.launch_dependents"]()
            T.ptx["griddepcontrol.wait"]()
            if not EARLY:
                T.ptx["griddepcontrol.launch_dependents"]()
        if warp == 0 and lane == 0 and splits > 1:
            T.ptx.atom(ticket, counters.ptr_to([tile, 0]), splits - 1, op="inc")
        while col + step <= k:
            for u in T.unroll(UNROLL):
                load(HINT, ws, u, W.ptr_to([row, col + lane * width + u * stride]))
            for u in T.unroll(UNROLL):
                load("", xs, u, X.ptr_to([col + lane * width + u * stride]))
                total = dot(ws, xs, u, total)
            col += T.cast(splits, "int64") * step
        col += lane * width
        while col < k:  # The last, partial step falls to one CTA.
            load(HINT, ws, 0, W.ptr_to([row, col]))
            load("", xs, 0, X.ptr_to([col]))
            total = dot(ws, xs, 0, total)
            col += stride
        total = T.cuda.warp_sum(total)

        writes: T.bool = lane == 0 and T.cast(tile, "int64") * ROWS + warp < n
        if splits > 1:
            if lane == 0:
                partials[cta, warp] = total
                if warp == 0:
                    last = T.cast(ticket, "int32") == splits - 1
            T.cuda.cta_sync()
            if last:
                T.ptx.semaphore.wait_and_reset(counters.ptr_to([tile, 1]), splits - 1)
                total = T.if_then_else(lane < splits, partials[tile * splits + lane, warp], 0.0)
                total = T.cuda.warp_sum(total)
            else:
                T.ptx.semaphore.signal(counters.ptr_to([tile, 1]))
                writes = False
        if writes:
            Y[row] = T.cast(total, "bfloat16")

    return splitk_gemv


@functools.cache
def _compiled(width: int, arch: str) -> Any:
    return _torch.build(gemv_kernel(width, SM90.on(Arch.parse(arch))), arch)


def splitk_gemv(
    W: "torch.Tensor", x: "torch.Tensor", out: "torch.Tensor | None" = None
) -> "torch.Tensor":
    """``W @ x`` in bfloat16, accumulated in float32, with the same bits on every run.

    It runs on the current stream and can be captured in a CUDA graph. It records no gradient.

    Parameters
    ----------
    W, x
        CUDA tensors of shapes ``(N, K)`` and ``(K,)``. One that is not contiguous is copied.
    out
        Where to put the result: contiguous, of shape ``(N,)``, and apart from the inputs.

    Examples
    --------
    >>> y = tirx_sync.kernels.splitk_gemv(W, x)
    """
    _torch.check_tensor("W", W, ("bfloat16",), 2)
    _torch.check_tensor("x", x, ("bfloat16",), 1)
    n, k = W.shape
    if len(x) != k:
        raise ValueError(f"x must have one element for each of W's {k} columns, got {len(x)}")
    if out is not None:
        _torch.check_output(out, ("bfloat16",), (n,), W, x)
    device = _torch.common_gpu(W=W, x=x, out=out)
    y = W.new_empty(n) if out is None else out
    if n == 0 or k == 0:
        return y.zero_()
    W, x = W.detach().contiguous(), x.detach().contiguous()
    aligned = (2 * k | W.data_ptr() | x.data_ptr()) % 16 == 0
    state = _torch.launch_state("splitk_gemv", STATE_WORDS, device)
    _compiled(8 if aligned else 1, _torch.arch_of(device))(W, x, y, state, split_count(n, k))
    return y
