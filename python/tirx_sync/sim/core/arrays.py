"""The caller's arrays, as ranges of host memory that kernels change in place."""

from __future__ import annotations

import ctypes
import errno
import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

_DLPACK_CPU = 1


@dataclass(frozen=True)
class HostArray:
    """A NumPy array or a DLPack tensor on the CPU. ``strides`` count elements."""

    owner: Any
    address: int
    dtype: str
    item_bits: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    read_only: bool = False

    @property
    def nbytes(self) -> int:
        """The distance from its first byte to the end of its last element."""
        if 0 in self.shape:
            return 0
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return ((last + 1) * self.item_bits + 7) // 8

    @property
    def contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, _compact_strides(self.shape), strict=True)
        return 0 in self.shape or all(n == 1 or stride == compact for n, stride, compact in pairs)


class Region(NamedTuple):
    """An array as findings name it: ``Region`` in src/machine/places.h."""

    name: bytes
    start: int
    nbytes: int
    item_bits: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(array: HostArray, name: str, address: int) -> Region:
        strides = tuple(max(stride, 0) for stride in array.strides)
        text = name.encode(errors="backslashreplace")
        return Region(text, address, array.nbytes, array.item_bits, array.shape, strides)


@dataclass(frozen=True)
class _Exported:
    """A DLPack tensor, with the storage of the torch tensor that it came from."""

    tensor: tvm_ffi.Tensor
    storage: Any


def is_array(value: object) -> bool:
    return isinstance(value, HostArray) or hasattr(value, "__dlpack__")


def view(array: Any, name: str) -> HostArray:
    """Describe ``array``, which errors call ``name``."""
    if isinstance(array, HostArray):
        return array
    if isinstance(array, np.ndarray):
        host = _view_numpy(array, name)
    elif is_array(array):
        host = _view_dlpack(array, name)
    else:
        raise TypeError(f"{name} must be a NumPy array or a CPU tensor, got {type(array).__name__}")
    if any(stride < 0 and n > 1 for n, stride in zip(host.shape, host.strides, strict=True)):
        raise ValueError(f"{name} must not have a negative stride, got {host.strides}")
    return host


def snapshot(array: HostArray) -> bytes:
    """The bytes from the first element of ``array`` to its last."""
    return ctypes.string_at(array.address, array.nbytes)


def storage_of(array: HostArray) -> Any:
    """The NumPy array or the torch storage that ``array`` is a view of, or ``None``."""
    if isinstance(array.owner, _Exported):
        return array.owner.storage
    storage, owner = None, array.owner
    while owner is not None:
        if isinstance(owner, np.ndarray):
            storage = owner
        elif hasattr(owner, "untyped_storage"):
            return owner.untyped_storage()
        owner = getattr(owner, "base", None)
    return storage


def extent_of(storage: Any) -> tuple[int, int] | None:
    """Where the bytes of a storage start and end just now."""
    if storage is None:
        return None
    if isinstance(storage, np.ndarray):
        start = storage.__array_interface__["data"][0]
        return start, start + (storage.nbytes if storage.flags.forc else 0)
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def owns_memory(storage: Any) -> bool:
    if isinstance(storage, np.ndarray):
        return storage.flags.owndata
    return storage is not None and storage.resizable()


def is_write_protected(array: HostArray, storage: Any) -> bool:
    """Whether a write to ``array`` would crash, as with a tensor over a file mapped for reading."""
    if owns_memory(storage):
        return False
    # Asked to copy the first byte onto itself, the operating system answers with an error.
    byte = (ctypes.c_char * 1).from_address(array.address)
    out, into = os.pipe()
    try:
        os.write(into, byte)
        os.readv(out, [byte])
    except OSError as error:
        if error.errno != errno.EFAULT:
            raise
        return True
    finally:
        os.close(out)
        os.close(into)
    return False


def _compact_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _view_numpy(array: np.ndarray, name: str) -> HostArray:
    size = array.itemsize
    if array.dtype.hasobject or not array.dtype.isnative or size == 0:
        raise TypeError(f"{name} must hold numbers in native byte order, got {array.dtype!r}")
    if any(stride % size for stride in array.strides):
        raise ValueError(f"the strides of {name} must be whole elements, got {array.strides} bytes")
    strides = tuple(stride // size for stride in array.strides)
    if array.size == 0:  # NumPy gives it strides of zero.
        strides = _compact_strides(array.shape)
    address, read_only = array.__array_interface__["data"]
    return HostArray(array, address, array.dtype.name, 8 * size, array.shape, strides, read_only)


def _view_dlpack(array: Any, name: str) -> HostArray:
    try:
        if array.__dlpack_device__()[0] != _DLPACK_CPU:
            raise ValueError(f"it is on {getattr(array, 'device', 'a device')}")
        tensor = tvm_ffi.from_dlpack(array.detach() if hasattr(array, "detach") else array)
    except (BufferError, RuntimeError, ValueError) as error:
        raise ValueError(f"{name} must be a dense tensor on the CPU: {error}") from None
    dtype, shape = tensor.dtype, tuple(tensor.shape)
    strides = tuple(tensor.strides or _compact_strides(shape))
    storage = array.untyped_storage() if hasattr(array, "untyped_storage") else None
    bits = dtype.bits * dtype.lanes
    return HostArray(
        _Exported(tensor, storage), tensor.data_ptr(), str(dtype), bits, shape, strides
    )
