"""CUDA tensors that one rank sends to another through ``multiprocessing``, as by CUDA's IPC."""

from __future__ import annotations

import itertools
import os
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from ...device import Event
from ...ranks import Job
from .. import state, storage

_BETWEEN_PROCESSES = "sharing a CUDA tensor between processes that are not ranks"
_reduce_on_cpu = reductions.reduce_tensor
_numbers = itertools.count()
_storages: weakref.WeakValueDictionary[object, torch.UntypedStorage] = weakref.WeakValueDictionary()
_in_transit: dict[object, torch.UntypedStorage] = {}
_events: dict[object, Event] = {}


def reduce_tensor(tensor: Tensor) -> tuple[Any, ...]:
    if (allocation := storage.allocation_of(tensor)) is None:
        return _reduce_on_cpu(tensor)
    if Job.running is None:
        raise state.refusal(_BETWEEN_PROCESSES)
    key, memory = (os.getpid(), next(_numbers)), tensor.untyped_storage()
    _storages[key] = _in_transit[key] = memory
    # A queue pickles in its own thread, which may have been started by another rank.
    made_on = allocation.block and allocation.block.stream
    _events[key] = (made_on.device.current if made_on else state.stream(allocation.gpu)).record()
    weakref.finalize(memory, _events.pop, key)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return _rebuild, (key, tensor.dtype, layout, tensor.requires_grad)


def _rebuild(key: object, dtype: torch.dtype, layout: Any, requires_grad: bool) -> Tensor:
    """As in torch, the receiver's stream waits for the sender's."""
    if (memory := _storages.get(key)) is None:
        raise state.refusal(f"{_BETWEEN_PROCESSES}, or after its sender has freed it,")
    _in_transit.pop(key, None)
    state.stream(_events[key].stream.device.index).wait(_events[key])
    with state.underneath():
        return torch.empty(0, dtype=dtype).set_(memory, *layout).requires_grad_(requires_grad)


def install() -> None:
    reductions.reduce_tensor = reduce_tensor
    for kind in Tensor, torch.nn.Parameter:
        ForkingPickler.register(kind, reduce_tensor)
