"""DLPack, by which TVM and others take CUDA tensors: torch's own capsules, with a new label."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType
from tvm_ffi import _optional_torch_c_dlpack

from . import state, transfer
from .storage import Allocation, allocation_of, gpu_of

# Where the DLTensor starts, in each kind of capsule.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_NO_STREAM = -1

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_to_dlpack, _from_dlpack = torch._C._to_dlpack, torch._C._from_dlpack


class _Label(ctypes.Structure):
    """The first fields of a ``DLTensor``."""

    _fields_ = (("data", ctypes.c_uint64), ("kind", ctypes.c_int32), ("index", ctypes.c_int32))


def _label(capsule: object) -> _Label | None:
    if type(capsule).__name__ != "PyCapsule" or (name := _capsule_name(capsule)) not in _OFFSETS:
        return None
    return _Label.from_address(_capsule_pointer(capsule, name) + _OFFSETS[name])


def _relabel(capsule: object, tensor: torch.Tensor) -> object:
    if (allocation := allocation_of(tensor)) is not None:
        label: Any = _label(capsule)
        with state.underneath():
            host = torch._C.StorageBase.data_ptr(tensor.untyped_storage())
        label.data = label.data and label.data - host + allocation.address()
        label.kind, label.index = DLDeviceType.kDLCUDA, allocation.gpu
    return capsule


def device_of(tensor: torch.Tensor) -> tuple[int, int | None]:
    return DLDeviceType.kDLCUDA, gpu_of(tensor)


def export(
    tensor: torch.Tensor, *, stream: int | None = _NO_STREAM, dl_device: Any = None, **options: Any
) -> object:
    """``Tensor.__dlpack__``. ``stream`` is the consumer's, which then waits for the current one."""
    gpu: Any = gpu_of(tensor)
    if dl_device is not None and dl_device[0] == DLDeviceType.kDLCPU:
        if options.pop("copy", None) is False:
            raise ValueError(f"cannot move a tensor from cuda:{gpu} to the CPU without copying")
        tensor = transfer.move(tensor, None)
    elif options.pop("copy", None):
        tensor = tensor.clone()
    if stream != _NO_STREAM and (consumer := state.runtime.stream(stream, gpu)) != state.stream(
        gpu
    ):
        consumer.wait(state.stream(gpu).record())
    return _relabel(tensor.__dlpack__(**options), tensor)


def _export_capsule(tensor: torch.Tensor, **options: Any) -> object:
    with torch._C.DisableTorchFunction():
        return _relabel(_to_dlpack(tensor, **options), tensor)


def _import_capsule(capsule: object) -> torch.Tensor:
    label = _label(capsule)
    if label is None or label.kind != DLDeviceType.kDLCUDA:
        return _from_dlpack(capsule)
    address, gpu = label.data, label.index
    label.data = address and state.runtime.system.host_address(address, 0, write=False)
    label.kind, label.index, host = DLDeviceType.kDLCPU, 0, label.data
    with state.underneath():
        tensor = _from_dlpack(capsule)
        storage = tensor.untyped_storage()
    Allocation(storage, gpu, address=address + torch._C.StorageBase.data_ptr(storage) - host)
    return tensor


def install() -> None:
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = _export_capsule
    torch._C._from_dlpack = _import_capsule
    # This table of C functions would export every tensor as it is underneath. TVM would compile
    # another in its place.
    _optional_torch_c_dlpack.load_torch_c_dlpack_extension = lambda: None
    if "__dlpack_c_exchange_api__" in vars(torch.Tensor):
        del torch.Tensor.__dlpack_c_exchange_api__
