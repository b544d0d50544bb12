"""Refuse a result that is too large for its GPU, before the CPU fills it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch

from . import state, storage
from .traits import Call

_WIDEST_ITEM = 16
_PRODUCTS = {"mm": "self", "bmm": "self", "addmm": "mat1", "baddbmm": "batch1"}


@contextlib.contextmanager
def guard(call: Call, gpu: int | None) -> Iterator[None]:
    """Around an op whose results go to ``gpu``. Meta kernels are slow, so it estimates first."""
    if gpu is not None and not call.traits.written:
        if _estimate_items(call) * _WIDEST_ITEM > state.runtime.model.memory:
            with contextlib.suppress(NotImplementedError):  # It has no meta kernel.
                results = state.tensors_in([call.on_twins("meta")[0]])
                storage.require_room(gpu, sum(t.untyped_storage().nbytes() for t in results))
    try:
        yield
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):
            raise
        raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. {error}") from None


def _estimate_items(call: Call) -> float:
    tensors = call.operands
    if isinstance(call["size"], list | tuple):
        return math.prod(call["size"])
    if not tensors:  # arange, eye and their like.
        return math.prod(abs(value) or 1 for value in call.args if isinstance(value, int | float))
    if call.name in _PRODUCTS:
        return math.prod((*call[_PRODUCTS[call.name]].shape[:-1], *tensors[-1].shape[-1:]))
    if call.name == "repeat":
        return tensors[0].numel() * math.prod(call["repeats"])
    if len(tensors) == 1 or torch.Tag.pointwise not in call.op.tags:
        return sum(tensor.numel() for tensor in tensors)
    rank = max(tensor.ndim for tensor in tensors)
    return math.prod(max(t.shape[-i] for t in tensors if t.ndim >= i) for i in range(1, rank + 1))
