"""The mark that makes a storage CUDA memory, and its address on the simulated GPU."""

from __future__ import annotations

import ctypes
import linecache
import os
import re
import sys
import weakref
from typing import Any

import torch

from ..device import Access, user_location
from . import state

_MARK = "_tirx_sync_allocation"
_PINNED = "_tirx_sync_pinned"
_POISON = 0xFF
_ASSIGNMENT = re.compile(r"\s*([\w.]+)\s*=[^=]")
_host_pointer = torch._C.StorageBase.data_ptr


class Allocation:
    """Says that a storage is on the GPU.

    Attributes
    ----------
    tentative
        torch made it for itself from no operand, with the CPU for a device because that is all it
        knows. It goes wherever the first tensor that it meets is.
    poisoned
        It came from ``torch.empty``, and only its unwritten bytes look like poison.
    """

    live_bytes = 0
    peak_bytes = 0

    def __init__(self, storage: torch.UntypedStorage, *, address: int | None = None) -> None:
        self.tentative = False
        self.poisoned = False
        self._storage = weakref.ref(storage)
        self._made_at = user_location()
        self._address = address
        self._lent: tuple[int, int] | None = None  # Where it was when it got its address.
        self._nbytes = storage.nbytes() if address is None else 0
        Allocation.live_bytes += self._nbytes
        Allocation.peak_bytes = max(Allocation.peak_bytes, Allocation.live_bytes)
        setattr(storage, _MARK, self)
        if (graph := state.device.current.capture) is not None:
            graph.pool.append(storage)

    def __del__(self) -> None:
        type(self).live_bytes -= self._nbytes

    def address(self) -> int:
        storage: Any = self._storage()
        if storage is None or not storage.nbytes():
            return 0
        with state.device.lock:
            if self._address is None or self._lent not in (None, _extent(storage)):
                if state.device.memory.wants_sweep:
                    state.device.reclaim()
                loan = _Loan(storage)
                self._address = state.device.memory.lend(loan, self._name(), poisoned=self.poisoned)
                self._lent = _extent(storage)
            return self._address

    def poison(self) -> None:
        storage: Any = self._storage()
        ctypes.memset(_host_pointer(storage), _POISON, storage.nbytes())
        self.poisoned = True

    def written(self, part: torch.Tensor) -> None:
        """An op wrote to ``part``, so bytes that look like poison may now be data."""
        if self.poisoned and part.nbytes < self._nbytes and not _holds_poison(part):
            return
        self.poisoned = False
        if self._address is not None and (address := self.address()):
            state.device.system.host_address(address, 0, write=True)

    def _name(self) -> str:
        if self._made_at is None:
            return "a tensor"
        file, line = self._made_at.file, self._made_at.line
        assigned = _ASSIGNMENT.match(linecache.getline(file, line))
        name = assigned[1] if assigned else "the tensor"
        return f"{name} (line {line} of {os.path.basename(file)})"


def _holds_poison(tensor: torch.Tensor) -> bool:
    with state.underneath():
        at = access_of(tensor, write=False)
        data = torch.empty(0, dtype=torch.uint8)
        data.set_(tensor.untyped_storage(), at.offset, (*at.shape, at.item), (*at.strides, 1))
        return bool(data.max() == _POISON)


class _Loan:
    """Holds a storage for the launches that are queued, after the program has let go of it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage
        self.host, self.nbytes = _extent(storage)

    def unused(self) -> bool:
        return self._references() == _UNUSED

    def moved(self) -> bool:
        return _extent(self._storage) != (self.host, self.nbytes)

    def _references(self) -> tuple[int, int]:
        return torch._C._storage_Use_Count(self._storage._cdata), sys.getrefcount(self._storage)


def _extent(storage: torch.UntypedStorage) -> tuple[int, int]:
    return _host_pointer(storage), storage.nbytes()


def _references_of_unused() -> tuple[int, int]:
    loan = _Loan(torch.UntypedStorage(1))
    return loan._references()


_UNUSED = _references_of_unused()


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def allocation_of(tensor: torch.Tensor) -> Allocation | None:
    """None for a tensor that is not on the GPU."""
    return getattr(storage_of(tensor), _MARK, None)


def access_of(tensor: torch.Tensor, *, write: bool) -> Access:
    item = tensor.element_size()
    strides = tuple(stride * item for stride in tensor.stride())
    return Access(tensor.storage_offset() * item, item, (*tensor.shape,), strides, write)


def disown(tensor: torch.Tensor) -> None:
    """Leave a tentative tensor on the CPU."""
    vars(storage_of(tensor)).pop(_MARK, None)


def pin(tensor: torch.Tensor) -> torch.Tensor:
    setattr(storage_of(tensor), _PINNED, True)
    return tensor


def is_pinned(tensor: torch.Tensor) -> bool:
    return hasattr(storage_of(tensor), _PINNED)


def install() -> None:
    """Storages do not go through torch's modes, so their class gets the answers."""
    base = torch._C.StorageBase

    def seen_on_gpu(storage: torch.UntypedStorage) -> bool:
        return hasattr(storage, _MARK) and not state.call.inside_torch

    def device(storage: torch.UntypedStorage) -> torch.device:
        return state.CUDA if seen_on_gpu(storage) else base.device.__get__(storage)

    def data_ptr(storage: torch.UntypedStorage) -> int:
        return getattr(storage, _MARK).address() if seen_on_gpu(storage) else _host_pointer(storage)

    def resize_(storage: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
        if hasattr(storage, _MARK):
            state.device.current.advance()
        return base.resize_(storage, nbytes)

    def write_file(storage: torch.UntypedStorage, *args: Any) -> None:  # As pickle does.
        if hasattr(storage, _MARK):
            state.device.current.synchronize()
        base._write_file(storage, *args)

    def restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
        if not location.startswith("cuda") or not state.names_gpu(location):
            return None
        Allocation(storage)
        return storage

    torch.UntypedStorage.device = property(device)
    torch.UntypedStorage.data_ptr = data_ptr
    torch.UntypedStorage.resize_ = resize_
    torch.UntypedStorage._write_file = write_file
    torch.serialization.register_package(1, lambda _storage: None, restore)
