"""Allocating, copying and setting memory."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import runtime as cudart

from ..... import rules
from .....diagnostics import SyncError
from ...device import Access
from ..errors import CudaError, NotEmulated, require
from ..session import Session
from ..signatures import function
from . import devices, loading, streams

_PITCH = 512
_INFERRED = (
    4  # cudaMemcpyDefault. In the other kinds, bit 0 is "to the device" and bit 1 "from it".
)


def _name(cuda: Session) -> str:
    """What findings call the buffer that is being allocated."""
    if where := cuda.locate():
        return f"{cuda.thread.function}({os.path.basename(where.file)}:{where.line})"
    return f"{cuda.thread.function} {len(cuda.allocations) + 1}"


@function("cudaMalloc(out pointer, size)", "cuMemAlloc(out CUdeviceptr, size)")
def allocate(cuda: Session, size: int) -> int:
    if size == 0:
        return 0
    free, _ = get_memory_info(cuda)
    require(
        size <= free, f"{size} bytes exceed the {free} that --max-memory leaves", "MemoryAllocation"
    )
    try:
        address = cuda.runtime.system.allocate(_name(cuda), cuda.runtime.device.index, size)
    except SyncError as error:
        raise CudaError("MemoryAllocation", error.findings[0].message) from None
    cuda.allocations[address] = size
    return address


@function("cudaMallocPitch(out pointer, out size_t, width, height)")
def allocate_pitched(cuda: Session, width: int, height: int) -> tuple[int, int]:
    pitch = -(-width // _PITCH) * _PITCH
    return allocate(cuda, pitch * height), pitch


@function(
    "cudaMallocAsync(out pointer, size, stream)", "cuMemAllocAsync(out CUdeviceptr, size, stream)"
)
def allocate_in_order(cuda: Session, size: int, stream: int) -> int:
    if streams.get(cuda, stream).capture:
        raise NotEmulated("an allocation in a graph")
    return allocate(cuda, size)


@function(
    "cudaMallocManaged(out pointer, size, int flags)",
    "cuMemAllocManaged(out CUdeviceptr, size, int flags)",
)
def allocate_managed(cuda: Session, size: int) -> int:
    return _allocate_shared(cuda, size, managed=True)


@function(
    "cudaMallocHost(out pointer, size)",
    "cudaHostAlloc(out pointer, size, int flags)",
    "cuMemAllocHost(out pointer, size)",
    "cuMemHostAlloc(out pointer, size, int flags)",
)
def allocate_pinned(cuda: Session, size: int) -> int:
    return _allocate_shared(cuda, size, managed=False)


def _allocate_shared(cuda: Session, size: int, *, managed: bool) -> int:
    limit = cuda.runtime.model.memory
    require(size <= limit, f"{size} bytes exceed --max-memory, {limit}", "MemoryAllocation")
    return size and cuda.host_memory.allocate(_name(cuda), size, managed=managed)


@function(
    "cudaHostRegister(address, size, int flags)", "cuMemHostRegister(address, size, int flags)"
)
def register(cuda: Session, address: int, size: int) -> None:
    require(address and size, "there is no memory to register")
    overlaps = any(
        other.address < address + size and address < other.address + other.nbytes
        for other in cuda.host_memory.buffers.values()
    )
    require(not overlaps, "the memory is pinned already", "HostMemoryAlreadyRegistered")
    cuda.host_memory.register(_name(cuda), address, size)


@function(
    "cudaHostGetDevicePointer(out pointer, address, int flags)",
    "cuMemHostGetDevicePointer(out CUdeviceptr, address, int flags)",
)
def get_device_pointer(cuda: Session, address: int) -> int:
    require(cuda.host_memory.find(address), f"{address:#x} is not in pinned memory")
    return address


@function("cudaFree(address)", "cuMemFree(address)")
def free(cuda: Session, address: int) -> None:
    if (buffer := cuda.host_memory.buffers.get(address)) and buffer.managed:
        free_pinned(cuda, address)
    elif address:
        _forget(cuda, address)
        try:
            cuda.runtime.synchronize()
        finally:
            cuda.runtime.system.free(address, now=True)


@function("cudaFreeAsync(address, stream)", "cuMemFreeAsync(address, stream)")
def free_in_order(cuda: Session, address: int, stream: int) -> None:
    """It counts as a write, with which another stream's use of the memory races."""
    if (queue := streams.get(cuda, stream)).capture:
        raise NotEmulated("freeing memory in a graph")
    if address:
        access = cuda.runtime.memory.access(address, _forget(cuda, address), write=True)
        queue.submit(cuda.origin(), [access])
        queue.flush()
        if cuda.runtime.advance():
            cuda.runtime.system.free(address)
        else:
            queue.when_awaited(lambda: cuda.runtime.system.free(address))


def _forget(cuda: Session, address: int) -> int:
    if address not in cuda.allocations:
        raise _fault(cuda, f"frees {address:#x}, which is not the start of a live allocation")
    return cuda.allocations.pop(address)


@function(
    "cudaFreeHost(address)",
    "cudaHostUnregister(address)",
    "cuMemFreeHost(address)",
    "cuMemHostUnregister(address)",
)
def free_pinned(cuda: Session, address: int) -> None:
    if address:
        require(
            address in cuda.host_memory.buffers, f"{address:#x} is not the start of pinned memory"
        )
        cuda.runtime.synchronize()
        cuda.host_memory.release(address)


@function("cudaMemGetInfo(out size_t, out size_t)", "cuMemGetInfo(out size_t, out size_t)")
def get_memory_info(cuda: Session) -> tuple[int, int]:
    total = cuda.runtime.model.memory
    return total - sum(cuda.allocations.values()), total


@function("cudaPointerGetAttributes(out cudaPointerAttributes attributes, address)")
def get_pointer_attributes(cuda: Session, attributes: int, address: int) -> None:
    found, shared = cuda.runtime.system.find_buffer(address), cuda.host_memory.find(address)
    kind = (
        "Unregistered"
        if not found
        else "Device"
        if not shared
        else "Managed"
        if shared.managed
        else "Host"
    )
    result = cudart.cudaPointerAttributes(_ptr=attributes)
    result.type = getattr(cudart.cudaMemoryType, f"cudaMemoryType{kind}")
    result.device = found[2] if found else -2
    result.devicePointer = address if found else 0
    result.hostPointer = 0 if kind == "Device" else address


def _fault(cuda: Session, what: str) -> CudaError:
    message = f"{cuda.thread.function} {what}"
    return CudaError(
        "InvalidValue", message, rules.finding("out-of-bounds", message, cuda.locate())
    )


@dataclass(frozen=True)
class _Rows:
    """One side of a copy. ``kind`` is ``"device"``, ``"pinned"`` or ``"pageable"``."""

    address: int
    width: int
    height: int
    pitch: int
    kind: str

    @staticmethod
    def at(cuda: Session, address: int, width: int, height: int, pitch: int) -> _Rows:
        require(
            pitch >= width,
            f"a pitch of {pitch} is less than the width, {width}",
            "InvalidPitchValue",
        )
        if not address:
            raise _fault(cuda, "is given a null pointer")
        if not (found := cuda.runtime.system.find_buffer(address)):
            return _Rows(address, width, height, pitch, "pageable")
        shared = cuda.host_memory.find(address)
        rows = _Rows(
            address, width, height, pitch, "pinned" if shared and not shared.managed else "device"
        )
        start, size, _ = found
        if address + rows.extent > start + size:
            raise _fault(
                cuda,
                f"reaches {rows.extent} bytes from offset {address - start} of a buffer of {size}",
            )
        try:
            rows.array(cuda)
        except SyncError:
            raise _fault(cuda, f"uses {address:#x}, which has been freed") from None
        return rows

    @property
    def extent(self) -> int:
        return (self.height - 1) * self.pitch + self.width

    def array(self, cuda: Session) -> np.ndarray:
        host = self.address
        if self.kind != "pageable":
            host = cuda.runtime.system.host_address(host, self.extent, write=False)
        memory: Any = (ctypes.c_char * self.extent).from_address(host)
        return np.ndarray((self.height, self.width), np.uint8, memory, strides=(self.pitch, 1))

    def accesses(self, cuda: Session, *, write: bool) -> list[Access]:
        if self.kind == "pageable":
            return []
        rows = {"shape": (self.height,), "strides": (self.pitch,)} if self.height > 1 else {}
        return [cuda.runtime.memory.access(self.address, self.width, write=write, **rows)]


@function(
    "cudaMemcpy2DAsync(to, to_pitch, source, source_pitch, width, height, int kind, stream)",
)
def copy_rows_async(
    cuda: Session,
    to: int,
    to_pitch: int,
    source: int,
    source_pitch: int,
    width: int,
    height: int,
    kind: int,
    stream: int,
    wait: bool = False,
) -> None:
    """It follows the section "API synchronization behavior" of CUDA's manual."""
    queue = streams.get(cuda, stream)
    require(0 <= kind <= _INFERRED, f"there is no direction {kind}", "InvalidMemcpyDirection")
    if not (width and height):
        return
    target = _Rows.at(cuda, to, width, height, to_pitch)
    origin = _Rows.at(cuda, source, width, height, source_pitch)
    for rows, on_device in ((target, kind & 1), (origin, kind & 2)):
        if on_device and rows.kind == "pageable":
            raise _fault(cuda, f"takes {rows.address:#x} for device memory, but it is in no buffer")
    # The driver stages pageable memory before it returns, unless a graph is to read that.
    staged = origin.array(cuda).copy() if origin.kind == "pageable" and not queue.capture else None

    def move() -> None:
        target.array(cuda)[...] = origin.array(cuda) if staged is None else staged

    accesses = origin.accesses(cuda, write=False) + target.accesses(cuda, write=True)
    queue.submit(cuda.origin(), accesses, move)
    between_devices = target.kind == origin.kind == "device"
    if (wait and not between_devices) or (target.kind == "pageable" and not queue.capture):
        queue.synchronize()
    else:
        cuda.host_memory.watch(queue, [(rows.address, rows.extent) for rows in (target, origin)])


@function("cudaMemcpy2D(to, to_pitch, source, source_pitch, width, height, int kind)")
def copy_rows(
    cuda: Session,
    to: int,
    to_pitch: int,
    source: int,
    source_pitch: int,
    width: int,
    height: int,
    kind: int,
    stream: int = 0,
) -> None:
    copy_rows_async(cuda, to, to_pitch, source, source_pitch, width, height, kind, stream, True)


@function(
    "cudaMemcpyAsync(to, source, size, int kind, stream)",
    "cudaMemcpyPeerAsync(to, int to_device, source, int source_device, size, stream)",
    *(f"cuMemcpy{way}Async(to, source, size, stream)" for way in ("", "HtoD", "DtoH", "DtoD")),
)
def copy_async(
    cuda: Session, to: int, source: int, size: int, stream: int, kind: int = _INFERRED
) -> None:
    copy_rows_async(cuda, to, size, source, size, size, 1, kind, stream)


@function(
    "cudaMemcpy(to, source, size, int kind)",
    *(f"cuMemcpy{way}(to, source, size)" for way in ("", "HtoD", "DtoH", "DtoD")),
)
def copy(
    cuda: Session, to: int, source: int, size: int, kind: int = _INFERRED, stream: int = 0
) -> None:
    copy_rows(cuda, to, size, source, size, size, 1, kind, stream)


@function("cudaMemcpyPeer(to, int to_device, source, int source_device, size)")
def copy_to_peer(
    cuda: Session, to: int, to_device: int, source: int, source_device: int, size: int
) -> None:
    """It is in order with the default streams of both GPUs, and of the current one."""
    own = cuda.runtime.stream(0)
    others = [
        cuda.runtime.devices[devices.check(cuda, i)].default_stream
        for i in (to_device, source_device)
    ]
    for other in others:
        own.wait(other.record())
    copy(cuda, to, source, size)
    for other in others:
        other.wait(own.record())


def _in_symbol(cuda: Session, symbol: int, offset: int, size: int) -> int:
    address, nbytes = loading.find_symbol(cuda, symbol)
    if offset + size > nbytes:
        raise _fault(cuda, f"reaches {size} bytes from offset {offset} of a variable of {nbytes}")
    return address + offset


@function("cudaMemcpyToSymbol(symbol, source, size, offset, int kind)")
def copy_to_symbol(
    cuda: Session, symbol: int, source: int, size: int, offset: int, kind: int, stream: int = 0
) -> None:
    copy(cuda, _in_symbol(cuda, symbol, offset, size), source, size, kind, stream)


@function("cudaMemcpyToSymbolAsync(symbol, source, size, offset, int kind, stream)")
def copy_to_symbol_async(
    cuda: Session, symbol: int, source: int, size: int, offset: int, kind: int, stream: int
) -> None:
    copy_async(cuda, _in_symbol(cuda, symbol, offset, size), source, size, stream, kind)


@function("cudaMemcpyFromSymbol(to, symbol, size, offset, int kind)")
def copy_from_symbol(
    cuda: Session, to: int, symbol: int, size: int, offset: int, kind: int, stream: int = 0
) -> None:
    copy(cuda, to, _in_symbol(cuda, symbol, offset, size), size, kind, stream)


@function("cudaMemcpyFromSymbolAsync(to, symbol, size, offset, int kind, stream)")
def copy_from_symbol_async(
    cuda: Session, to: int, symbol: int, size: int, offset: int, kind: int, stream: int
) -> None:
    copy_async(cuda, to, _in_symbol(cuda, symbol, offset, size), size, stream, kind)


def _fill(
    cuda: Session, address: int, pitch: int, item: bytes, count: int, height: int, stream: int
) -> None:
    queue = streams.get(cuda, stream)
    if not (count and height):
        return
    rows = _Rows.at(cuda, address, count * len(item), height, pitch)
    if rows.kind == "pageable":
        raise _fault(cuda, f"takes {address:#x} for device memory, but it is in no buffer")

    def fill() -> None:
        rows.array(cuda).view(f"u{len(item)}")[...] = int.from_bytes(item, "little")

    queue.submit(cuda.origin(), rows.accesses(cuda, write=True), fill)
    # The forms without "Async" too return at once, except on pinned or managed memory.
    if "Async" not in cuda.thread.function and cuda.host_memory.find(address):
        queue.synchronize()
    else:
        cuda.host_memory.watch(queue, [(address, rows.extent)])


@function(
    "cudaMemset2D(address, pitch, int value, width, height)",
    "cudaMemset2DAsync(address, pitch, int value, width, height, stream)",
)
def set_rows(
    cuda: Session, address: int, pitch: int, value: int, width: int, height: int, stream: int = 0
) -> None:
    _fill(cuda, address, pitch, bytes([value & 0xFF]), width, height, stream)


def _declare_set(size: int, *others: str) -> None:
    @function(
        *(
            f"{name}{suffix}(address, int value, count{stream})"
            for name in (f"cuMemsetD{8 * size}", *others)
            for suffix, stream in (("", ""), ("Async", ", stream"))
        )
    )
    def set_items(cuda: Session, address: int, value: int, count: int, stream: int = 0) -> None:
        item = (value % 256**size).to_bytes(size, "little")
        _fill(cuda, address, count * size, item, count, 1, stream)


_declare_set(1, "cudaMemset")
_declare_set(2)
_declare_set(4)
