"""The mark that makes a storage CUDA memory, and its block on a simulated GPU."""

from __future__ import annotations

import ctypes
import functools
import linecache
import os
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ....diagnostics import Location
from ..device import Access, Block, Origin, user_location
from ..device.allocator import rounded
from . import state

_MARK = "_tirx_sync_allocation"
_ASSIGNMENT = re.compile(r"\s*([\w.]+)\s*=[^=]")
host_pointer = torch._C.StorageBase.data_ptr


class Allocation:
    """Says that a storage is on a GPU. With ``address``, it is a view of another's device memory.

    Attributes
    ----------
    tentative
        torch made it for itself from no operand, with the CPU for a device because that is all it
        knows. It goes wherever the first tensor that it meets is.
    from_list
        torch made it from Python's numbers, as for ``x[[0, 1]]`` or ``x[mask] = 1``.
    """

    def __init__(
        self, storage: torch.UntypedStorage, gpu: int, *, address: int | None = None
    ) -> None:
        self.gpu = gpu
        self.tentative = self.from_list = False
        self._storage = weakref.ref(storage)
        self._block: Block | None = None
        self._view: Access | None = None
        if address is None:
            self._allocate(storage)
        else:
            self._view = state.runtime.memory.access(address, 0, write=False)
        setattr(storage, _MARK, self)

    @property
    def block(self) -> Block | None:
        """None for a view."""
        self.notice_move()
        return self._block

    def notice_move(self) -> None:
        """A storage that has been resized gets a new block, as on a GPU."""
        block, storage = self._block, self._storage()
        if block is None or storage is None or block.freed_at:
            return
        if (block.host, block.nbytes) != (host_pointer(storage), storage.nbytes()):
            self.free(None)
            self._allocate(storage)

    def access(self, offset: int, item: int, *pattern: Any) -> Access:
        """Takes the fields of an ``Access`` that follow its buffer."""
        if self._view is not None:
            return Access(self._view.buffer, self._view.offset + offset, item, *pattern)
        return Access(self.block, offset, item, *pattern)  # type: ignore[arg-type]

    def address(self) -> int:
        start = self.access(0, 0)
        return start.buffer.address() + start.offset

    def settle(self, gpu: int) -> None:
        """End the doubt about where a tentative storage is."""
        if self.tentative and gpu != self.gpu:
            self.gpu = gpu
            self.free(None)
            self._allocate(self._storage())
        self.tentative = False

    def free(self, owner: object) -> None:
        """``owner`` keeps the bytes for the work that is queued, unless they are gone."""
        if (block := self._block) and block.stream and not block.freed_at:
            block.stream.device.allocated -= rounded(block.nbytes)
            state.runtime.memory.drop(block, owner)

    def resize(self, nbytes: int) -> None:
        """Move to a new block, with a copy in the current stream."""
        storage, old, stream = self._storage(), self.block, state.stream(self.gpu)
        if old is None or not storage.resizable():  # type: ignore[union-attr]
            raise RuntimeError("Trying to resize storage that is not resizable")
        require_room(self.gpu, nbytes)
        origin, kept = Origin("resize_", user_location()), min(nbytes, old.nbytes)
        staged = ctypes.create_string_buffer(kept)

        def copy(block: Block, write: bool) -> None:
            def move() -> None:
                to, source = (block.host, staged) if write else (staged, block.host)
                ctypes.memmove(to, source, kept)

            if kept:
                stream.submit(origin, [Access(block, 0, kept, write=write)], move)

        copy(old, write=False)
        self.free(self._set_aside(storage))
        torch._C.StorageBase.resize_(storage, nbytes)
        (new := self._allocate(storage)).poison()
        copy(new, write=True)

    def _set_aside(self, storage: Any) -> torch.UntypedStorage | None:
        """Run the queued work, which may use the bytes. If it is stuck, return their new owner."""
        runtime = state.runtime
        if not (self._block and self._block.device_address) or runtime.advance():
            return None
        if not hasattr(storage, "_swap_data_ptr_"):  # An older torch cannot give up the bytes.
            runtime.run(state.stream(self.gpu).queued_work(), order=False)
            return None
        storage._swap_data_ptr_(owner := torch.UntypedStorage(0, device=state.CPU))
        return owner

    def _allocate(self, storage: Any) -> Block:
        stream, nbytes = state.stream(self.gpu), storage.nbytes()
        require_room(self.gpu, nbytes)
        self._block = state.runtime.memory.allocate(
            stream, host_pointer(storage), nbytes, name_here(), cached=state.call.cached
        )
        device = stream.device
        device.allocated += rounded(nbytes)
        device.peak = max(device.peak, device.allocated)
        return self._block


def require_room(gpu: int, nbytes: int) -> None:
    total, used = state.runtime.model.memory, state.runtime.devices[gpu].allocated
    if used + nbytes > total:
        raise torch.cuda.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {nbytes / 2**30:.2f} GiB. GPU {gpu} has a "
            f"total capacity of {total / 2**30:.2f} GiB of which {(total - used) / 2**30:.2f} GiB "
            "is free. `tirx-sync run --max-memory` sets the capacity."
        )


def name_here() -> Callable[[], str]:
    """What findings will call a tensor that the program's current line makes."""
    return functools.partial(_name, user_location())


def _name(made_at: Location | None) -> str:
    if made_at is None:
        return "a tensor"
    assigned = _ASSIGNMENT.match(linecache.getline(made_at.file, made_at.line))
    name = assigned[1] if assigned else "the tensor"
    return f"{name} (line {made_at.line} of {os.path.basename(made_at.file)})"


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def allocation_of(tensor: torch.Tensor) -> Allocation | None:
    """None for a tensor that is not on a GPU."""
    return getattr(storage_of(tensor), _MARK, None)


def gpu_of(tensor: torch.Tensor) -> int | None:
    allocation = allocation_of(tensor)
    return None if allocation is None else allocation.gpu


def pattern_of(tensor: torch.Tensor) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
    """Its offset, item, shape and strides, as an ``Access`` has them."""
    item = tensor.element_size()
    strides = tuple(stride * item for stride in tensor.stride())
    return tensor.storage_offset() * item, item, (*tensor.shape,), strides


def access_of(tensor: torch.Tensor, *, write: bool) -> Access:
    """An access to all of a CUDA tensor."""
    allocation: Any = allocation_of(tensor)
    return allocation.access(*pattern_of(tensor), write)


def wrap(address: int, nbytes: int, gpu: int) -> torch.Tensor:
    """A CUDA tensor of bytes over device memory that the caller keeps alive, on any GPU."""
    host = state.runtime.system.host_address(address, nbytes, write=False)
    with state.underneath():
        tensor = torch.frombuffer((ctypes.c_char * nbytes).from_address(host), dtype=torch.uint8)
        Allocation(tensor.untyped_storage(), gpu, address=address)
    return tensor


def disown(tensor: torch.Tensor) -> None:
    """Leave a tentative tensor on the CPU."""
    if (allocation := vars(storage_of(tensor)).pop(_MARK, None)) is not None:
        allocation.free(None)


def install() -> None:
    """Storages do not go through torch's modes, so their class gets the answers."""
    base, is_finalizing = torch._C.StorageBase, sys.is_finalizing
    clone_on_cpu = torch.UntypedStorage.clone

    def seen_on_gpu(storage: torch.UntypedStorage) -> bool:
        return hasattr(storage, _MARK) and not state.call.inside_torch

    def device(storage: torch.UntypedStorage) -> torch.device:
        if seen_on_gpu(storage):
            return state.device(getattr(storage, _MARK).gpu)
        return base.device.__get__(storage)

    def data_ptr(storage: torch.UntypedStorage) -> int:
        return getattr(storage, _MARK).address() if seen_on_gpu(storage) else host_pointer(storage)

    def resize_(storage: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
        if (allocation := getattr(storage, _MARK, None)) is None:
            return base.resize_(storage, nbytes)
        with state.runtime.lock:
            allocation.resize(nbytes)
        return storage

    def clone(storage: torch.UntypedStorage) -> torch.UntypedStorage:  # As deepcopy does.
        if not hasattr(storage, _MARK):
            return clone_on_cpu(storage)
        with state.underneath():
            data = torch.empty(0, dtype=torch.uint8).set_(storage)
        with torch._C.DisableTorchFunction(), state.calling(state.Place.LIKELY_CPU):
            return data.clone().untyped_storage()

    def write_file(storage: torch.UntypedStorage, *args: Any) -> None:  # As pickle does.
        if (allocation := getattr(storage, _MARK, None)) is not None:
            stream, read = state.stream(allocation.gpu), allocation.access(0, storage.nbytes())
            stream.submit(Origin("pickling", user_location()), [read])
            stream.synchronize()
        base._write_file(storage, *args)

    def finalize(storage: torch.UntypedStorage) -> None:
        """The last reference is gone. The block revives the storage while queued work needs it."""
        if not is_finalizing() and (allocation := getattr(storage, _MARK, None)) is not None:
            allocation.free(storage)

    def restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
        if not location.startswith("cuda"):
            return None
        Allocation(storage, state.require_gpu(location))
        return storage

    torch.UntypedStorage.device = property(device)
    torch.UntypedStorage.data_ptr = data_ptr
    torch.UntypedStorage.resize_ = resize_
    torch.UntypedStorage.clone = clone
    torch.UntypedStorage._write_file = write_file
    torch.UntypedStorage.__del__ = finalize
    torch.serialization.register_package(1, lambda _storage: None, restore)
