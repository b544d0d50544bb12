"""A one-shot all-reduce of 128 floats in CuTe DSL, over torch's symmetric memory."""

import cutlass
import cutlass.cute as cute
import torch
from cutlass.cute.runtime import from_dlpack


@cute.kernel
def one_shot(
    parts: list[cute.Tensor],
    pads: list[cute.Tensor],
    own_pad: cute.Tensor,
    out: cute.Tensor,
    barrier: cutlass.Constexpr,
):
    thread, _, _ = cute.arch.thread_idx()
    if cutlass.const_expr(barrier):
        if thread == 0:
            for pad in pads:
                cute.arch.atomic_add(pad.iterator, cutlass.Int32(1), sem="release", scope="sys")
            while cute.arch.load(own_pad.iterator, cutlass.Int32, sem="acquire", scope="sys") < len(
                pads
            ):
                pass
        cute.arch.sync_threads()
    total = cutlass.Float32(0)
    for part in parts:
        total += part[thread]
    out[thread] = total


@cute.jit
def launch(
    parts: list[cute.Tensor],
    pads: list[cute.Tensor],
    own_pad: cute.Tensor,
    out: cute.Tensor,
    barrier: cutlass.Constexpr,
):
    one_shot(parts, pads, own_pad, out, barrier).launch(grid=(1, 1, 1), block=(128, 1, 1))


def all_reduce(handle, out, barrier):
    ranks = range(handle.world_size)
    parts = [from_dlpack(handle.get_buffer(rank, out.shape, out.dtype)) for rank in ranks]
    pads = [from_dlpack(handle.get_signal_pad(rank, [1], torch.int32)) for rank in ranks]
    launch(parts, pads, pads[handle.rank], from_dlpack(out), barrier)
