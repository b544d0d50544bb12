"""What later work keeps of a tensor: a graph's node, or an op behind a kernel that is waiting."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import pinned
from .storage import allocation_of


class Frozen:
    """A tensor's memory as it is laid out now. Like a GPU's queue, it keeps no CUDA tensor alive.

    Of a CPU tensor that is not pinned, it keeps the values.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        allocation = allocation_of(tensor)
        if allocation is None and not pinned.is_pinned(tensor):
            tensor = tensor.clone()
        storage = tensor.untyped_storage()
        self._block = allocation.block if allocation and storage.nbytes() else None
        self._storage: Callable[[], Any] = weakref.ref(storage) if self._block else lambda: storage
        self._dtype, self._conj, self._neg = tensor.dtype, tensor.is_conj(), tensor.is_neg()
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def thaw(self) -> torch.Tensor:
        """Call it within ``state.underneath()``."""
        revived = self._block and self._block.owner
        storage = self._storage() if revived is None else revived
        tensor = torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)
        torch._C._set_conj(tensor, self._conj)
        torch._C._set_neg(tensor, self._neg)
        return tensor
