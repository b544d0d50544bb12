"""Allocating and freeing memory."""

from __future__ import annotations

import os

from cuda.bindings import runtime as cudart

from ..... import rules
from .....diagnostics import SyncError
from ..errors import CudaError, NotEmulated, require
from ..session import Session
from ..signatures import function
from . import streams

_PITCH = 512


def _name(cuda: Session) -> str:
    """What findings call the buffer that is being allocated."""
    if where := cuda.locate():
        return f"{cuda.thread.function}({os.path.basename(where.file)}:{where.line})"
    return f"{cuda.thread.function} {len(cuda.allocations) + 1}"


@function("cudaMalloc(out pointer, size)", "cuMemAlloc(out CUdeviceptr, size)")
def allocate(cuda: Session, size: int, gpu: int | None = None) -> int:
    if size == 0:
        return 0
    free, _ = get_memory_info(cuda)
    require(
        size <= free, f"{size} bytes exceed the {free} that --max-memory leaves", "MemoryAllocation"
    )
    gpu = cuda.runtime.device.index if gpu is None else gpu
    try:
        address = cuda.runtime.system.allocate(_name(cuda), gpu, size)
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
def allocate_in_order(cuda: Session, size: int, stream: int, gpu: int | None = None) -> int:
    """It counts as a read, with which another stream's first write races."""
    if (queue := streams.get(cuda, stream)).capture:
        raise NotEmulated("an allocation in a graph")
    if address := allocate(cuda, size, queue.device.index if gpu is None else gpu):
        queue.submit(cuda.origin(), [cuda.runtime.memory.access(address, size, write=False)])
    return address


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
    if not size:
        return 0
    cuda.cpu.watch(address := cuda.host_memory.allocate(_name(cuda), size, managed=managed), size)
    return address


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
    cuda.cpu.watch(address, size)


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
        raise fault(cuda, f"frees {address:#x}, which is not the start of a live allocation")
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
        cuda.cpu.watch(address, 0)
        cuda.host_memory.release(address)


@function("cudaDeviceReset()")
def reset(cuda: Session) -> None:
    """It frees the current GPU's memory. Streams and events stay valid."""
    cuda.runtime.synchronize()
    for address in list(cuda.allocations):
        if cuda.runtime.system.gpu_of(address) == cuda.runtime.device.index:
            free(cuda, address)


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


def fault(cuda: Session, what: str) -> CudaError:
    message = f"{cuda.thread.function} {what}"
    return CudaError(
        "InvalidValue", message, rules.finding("out-of-bounds", message, cuda.locate())
    )
