"""``torch.cuda.comm``, on which ``nn.DataParallel`` rests, as copies between GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.cuda.nccl
from torch import Tensor

from . import state


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(gpu, non_blocking=True) for gpu in devices]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], _buffer_size: int
) -> list[list[Tensor]]:
    return [[tensor.to(gpu, non_blocking=True) for tensor in tensors] for gpu in devices]


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    parts = []
    for chunk, gpu, stream in zip(chunks, devices, streams or [None] * len(devices), strict=False):
        with torch.cuda.stream(stream):
            parts.append(chunk.to(gpu, non_blocking=True))
    return parts


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    """The destination -1 is the CPU."""
    device = state.device(None if destination == -1 else state.require_gpu(destination))
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def install() -> None:
    for function in _broadcast, _broadcast_coalesced, _scatter, _gather:
        setattr(torch._C, function.__name__, function)
    torch.cuda.nccl.is_available = lambda _tensors: False  # So sums are copies and additions too.
