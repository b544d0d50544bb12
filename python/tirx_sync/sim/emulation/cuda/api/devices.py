"""Devices, contexts, versions and errors."""

from __future__ import annotations

import ctypes
from typing import Any

from cuda.bindings import driver
from cuda.bindings import runtime as cudart

from ..errors import NotEmulated, require
from ..session import Session
from ..signatures import function

VERSION = 13000
_FIRST_CONTEXT = 0x100  # A device has one context, whose handle is this plus its index.
_DEFAULT_LIMITS = {0: 1 << 10, 1: 1 << 20, 2: 8 << 20}  # The stack, printf's buffer and the heap.
# The prefixes of the features that are not emulated, each of which reads as absent.
_ABSENT = (
    *("MAXIMUM_", "CAN_USE_STREAM", "CAN_USE_64", "CAN_FLUSH", "CAN_TEX2D", "HANDLE_TYPE_"),
    *("GPU_DIRECT_", "PAGEABLE_", "VIRTUAL_", "HOST_", "DMA_BUF", "IPC_", "MEMPOOL_", "NUMA_"),
    *("SPARSE_", "DEFERRED_", "TIMELINE_", "GENERIC_COMP", "MULTI_GPU", "MEM_DECOMPRESS", "PCI_"),
    *("KERNEL_EXEC", "INTEGRATED", "COMPUTE_MODE", "ECC_", "TCC_", "MPS_", "DIRECT_MANAGED"),
    *("READ_ONLY_HOST", "MAX_OVERSIZED", "COOPERATIVE_MULTI", "UNIFIED_FUNCTION"),
)


def _attributes(cuda: Session, device: int) -> dict[str, tuple[str | None, int]]:
    """By the driver's name: the field of ``cudaDeviceProp``, if there is one, and the value."""
    arch, model = cuda.runtime.arch, cuda.runtime.model
    return {
        "COMPUTE_CAPABILITY_MAJOR": ("major", arch.sm // 10),
        "COMPUTE_CAPABILITY_MINOR": ("minor", arch.sm % 10),
        "MULTIPROCESSOR_COUNT": ("multiProcessorCount", model.sm_count),
        "WARP_SIZE": ("warpSize", 32),
        "MAX_THREADS_PER_BLOCK": ("maxThreadsPerBlock", model.threads_per_block),
        "MAX_THREADS_PER_MULTIPROCESSOR": ("maxThreadsPerMultiProcessor", model.threads_per_sm),
        "MAX_BLOCKS_PER_MULTIPROCESSOR": ("maxBlocksPerMultiProcessor", model.blocks_per_sm),
        "MAX_BLOCK_DIM_X": (None, 1024),
        "MAX_BLOCK_DIM_Y": (None, 1024),
        "MAX_BLOCK_DIM_Z": (None, 64),
        "MAX_GRID_DIM_X": (None, 2**31 - 1),
        "MAX_GRID_DIM_Y": (None, 65535),
        "MAX_GRID_DIM_Z": (None, 65535),
        "MAX_REGISTERS_PER_BLOCK": ("regsPerBlock", model.registers),
        "MAX_REGISTERS_PER_MULTIPROCESSOR": ("regsPerMultiprocessor", model.registers),
        "MAX_SHARED_MEMORY_PER_BLOCK": ("sharedMemPerBlock", model.static_shared),
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": ("sharedMemPerBlockOptin", model.shared_per_block),
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": ("sharedMemPerMultiprocessor", model.shared_per_sm),
        "RESERVED_SHARED_MEMORY_PER_BLOCK": ("reservedSharedMemPerBlock", model.reserved_shared),
        "TOTAL_CONSTANT_MEMORY": ("totalConstMem", 64 << 10),
        "MAX_PITCH": ("memPitch", 2**31 - 1),
        "TEXTURE_ALIGNMENT": ("textureAlignment", 512),
        "L2_CACHE_SIZE": ("l2CacheSize", model.l2_cache),
        "MAX_PERSISTING_L2_CACHE_SIZE": ("persistingL2CacheMaxSize", model.l2_cache // 2),
        "MAX_ACCESS_POLICY_WINDOW_SIZE": ("accessPolicyMaxWindowSize", 128 << 20),
        "CLOCK_RATE": (None, model.clock_khz),
        "MEMORY_CLOCK_RATE": (None, model.clock_khz),
        "GLOBAL_MEMORY_BUS_WIDTH": ("memoryBusWidth", model.bus_bits),
        "PCI_BUS_ID": ("pciBusID", device),
        "GPU_OVERLAP": (None, 1),
        "ASYNC_ENGINE_COUNT": ("asyncEngineCount", 2),
        "CONCURRENT_KERNELS": ("concurrentKernels", 1),
        "STREAM_PRIORITIES_SUPPORTED": ("streamPrioritiesSupported", 1),
        "COMPUTE_PREEMPTION_SUPPORTED": ("computePreemptionSupported", 1),
        "GLOBAL_L1_CACHE_SUPPORTED": ("globalL1CacheSupported", 1),
        "LOCAL_L1_CACHE_SUPPORTED": ("localL1CacheSupported", 1),
        "UNIFIED_ADDRESSING": ("unifiedAddressing", 1),
        "CAN_MAP_HOST_MEMORY": ("canMapHostMemory", 1),
        "HOST_REGISTER_SUPPORTED": ("hostRegisterSupported", 1),
        "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM": ("canUseHostPointerForRegisteredMem", 1),
        "MANAGED_MEMORY": ("managedMemory", 1),
        "CONCURRENT_MANAGED_ACCESS": ("concurrentManagedAccess", 1),
        "MEMORY_POOLS_SUPPORTED": ("memoryPoolsSupported", 1),
        "COOPERATIVE_LAUNCH": ("cooperativeLaunch", 1),
        "CLUSTER_LAUNCH": ("clusterLaunch", int(arch.sm >= 90)),
        "TENSOR_MAP_ACCESS_SUPPORTED": (None, int(arch.sm >= 90)),
        "MULTICAST_SUPPORTED": (None, int(cuda.runtime.multicast)),
    }


def check(cuda: Session, device: int) -> int:
    count = len(cuda.runtime.devices)
    require(0 <= device < count, f"there is no GPU {device}: --gpus is {count}", "InvalidDevice")
    return device


@function(
    "cudaDeviceGetAttribute(out int, int attribute, int device)",
    "cuDeviceGetAttribute(out int, int attribute, int device)",
)
def get_attribute(cuda: Session, attribute: int, device: int) -> int:
    names = {each.value: each.name for each in driver.CUdevice_attribute}
    require(attribute in names, f"there is no attribute {attribute}")
    name = names[attribute].removeprefix("CU_DEVICE_ATTRIBUTE_")
    if found := _attributes(cuda, check(cuda, device)).get(name):
        return found[1]
    if not name.startswith(_ABSENT):
        raise NotEmulated(names[attribute])
    return 0


@function("cudaGetDeviceProperties(out cudaDeviceProp address, int device)")
def get_properties(cuda: Session, address: int, device: int) -> None:
    attributes = _attributes(cuda, check(cuda, device))
    ctypes.memset(address, 0, 1008)  # sizeof(cudaDeviceProp) in CUDA 13.
    properties = cudart.cudaDeviceProp(_ptr=address)
    for field, value in attributes.values():
        if field:
            setattr(properties, field, value)
    properties.name = cuda.runtime.name.encode().ljust(256, b"\0")
    properties.totalGlobalMem = cuda.runtime.model.memory
    properties.maxThreadsDim = [attributes[f"MAX_BLOCK_DIM_{axis}"][1] for axis in "XYZ"]
    properties.maxGridSize = [attributes[f"MAX_GRID_DIM_{axis}"][1] for axis in "XYZ"]
    get_uuid(cuda, properties.uuid.getPtr(), device)


@function("cuDeviceGetUuid(out CUuuid address, int device)")
def get_uuid(cuda: Session, address: int, device: int) -> None:
    ctypes.memmove(address, check(cuda, device).to_bytes(16, "big"), 16)


@function("cuDeviceGetName(address, int length, int device)")
def get_name(cuda: Session, address: int, length: int, device: int) -> None:
    check(cuda, device)
    require(length > 0, f"the name has room for {length} bytes")
    name = cuda.runtime.name.encode()[: length - 1] + b"\0"
    ctypes.memmove(address, name, len(name))


@function("cuDeviceTotalMem(out size_t, int device)")
def total_memory(cuda: Session, device: int) -> int:
    check(cuda, device)
    return cuda.runtime.model.memory


@function("cudaGetDeviceCount(out int)", "cuDeviceGetCount(out int)")
def count_devices(cuda: Session) -> int:
    return len(cuda.runtime.devices)


@function("cudaGetDevice(out int)", "cuCtxGetDevice(out CUdevice)")
def get_device(cuda: Session) -> int:
    return cuda.runtime.device.index


@function("cudaSetDevice(int device)")
def set_device(cuda: Session, device: int) -> None:
    cuda.runtime.select(check(cuda, device))


@function(
    "cuDeviceGet(out CUdevice, int device)",
    "cudaInitDevice(int device, int device_flags, int flags)",
)
def device_by_ordinal(cuda: Session, device: int) -> int:
    return check(cuda, device)


@function("cudaDeviceSynchronize()", "cuCtxSynchronize()")
def synchronize(cuda: Session) -> None:
    cuda.runtime.synchronize()


@function(
    "cudaDeviceCanAccessPeer(out int, int device, int peer)",
    "cuDeviceCanAccessPeer(out int, int device, int peer)",
)
def can_access_peer(cuda: Session, device: int, peer: int) -> int:
    return int(check(cuda, device) != check(cuda, peer))


@function("cudaDeviceEnablePeerAccess(int peer, int flags)")
def enable_peer_access(cuda: Session, peer: int) -> None:
    pair = get_device(cuda), check(cuda, peer)
    require(pair[0] != peer, "a GPU is not its own peer", "InvalidDevice")
    require(pair not in cuda.peers, "the access is enabled", "PeerAccessAlreadyEnabled")
    cuda.peers.add(pair)


@function("cudaDeviceDisablePeerAccess(int peer)")
def disable_peer_access(cuda: Session, peer: int) -> None:
    pair = get_device(cuda), check(cuda, peer)
    require(pair in cuda.peers, "the access is not enabled", "PeerAccessNotEnabled")
    cuda.peers.remove(pair)


@function("cudaDeviceSetLimit(int limit, value)", "cuCtxSetLimit(int limit, value)")
def set_limit(cuda: Session, limit: int, value: int) -> None:
    cuda.limits[limit] = value


@function("cudaDeviceGetLimit(out size_t, int limit)", "cuCtxGetLimit(out size_t, int limit)")
def get_limit(cuda: Session, limit: int) -> int:
    return cuda.limits.get(limit, _DEFAULT_LIMITS.get(limit, 0))


@function("cudaSetDeviceFlags(int flags)")
def set_flags(cuda: Session, flags: int) -> None:
    cuda.device_flags = flags


@function("cudaGetDeviceFlags(out int)")
def get_flags(cuda: Session) -> int:
    return cuda.device_flags | cudart.cudaDeviceMapHost


@function(
    "cuInit(int flags)",
    "cudaDeviceSetCacheConfig(int config)",
    "cudaDeviceSetSharedMemConfig(int config)",
    "cudaCtxResetPersistingL2Cache()",
    "cudaProfilerStart()",
    "cudaProfilerStop()",
    "cuProfilerStart()",
    "cuProfilerStop()",
    "cuDevicePrimaryCtxRelease(int device)",
    "cuCtxDestroy(context)",
)
def accept(cuda: Session) -> None:
    """These set up, tune or release what the simulator does not have."""


def context_of(device: int) -> int:
    return _FIRST_CONTEXT + device


@function("cuDevicePrimaryCtxRetain(out CUcontext, int device)")
def retain_context(cuda: Session, device: int) -> int:
    return context_of(check(cuda, device))


@function("cuCtxCreate(out CUcontext, parameters, int flags, int device)")
def create_context(cuda: Session, device: int) -> int:
    push_context(cuda, context := retain_context(cuda, device))
    return context


@function("cuCtxGetCurrent(out CUcontext)")
def get_context(cuda: Session) -> int:
    return context_of(get_device(cuda))


@function("cuCtxSetCurrent(context)")
def set_context(cuda: Session, context: int) -> None:
    if context:
        set_device(cuda, context - _FIRST_CONTEXT)


@function("cuCtxPushCurrent(context)")
def push_context(cuda: Session, context: int) -> None:
    cuda.thread.contexts.append(get_context(cuda))
    set_context(cuda, context)


@function("cuCtxPopCurrent(out CUcontext)")
def pop_context(cuda: Session) -> int:
    popped = get_context(cuda)
    set_context(cuda, cuda.thread.contexts.pop() if cuda.thread.contexts else 0)
    return popped


@function(
    "cudaDriverGetVersion(out int)", "cudaRuntimeGetVersion(out int)", "cuDriverGetVersion(out int)"
)
def get_version(cuda: Session) -> int:
    return VERSION


@function("cudaPeekAtLastError() -> status")
def peek_at_last_error(cuda: Session) -> int:
    return cuda.thread.last_error


@function("cudaGetLastError() -> status")
def get_last_error(cuda: Session) -> int:
    error, cuda.thread.last_error = cuda.thread.last_error, cudart.cudaError_t.cudaSuccess
    return error


def _name(errors: Any, error: int) -> bytes:
    return next((e.name for e in errors if e.value == error), "unrecognized error code").encode()


@function("cudaGetErrorName(int error) -> str")
def runtime_error_name(cuda: Session, error: int) -> bytes:
    return _name(cudart.cudaError_t, error)


@function("cudaGetErrorString(int error) -> str")
def runtime_error_string(cuda: Session, error: int) -> bytes:
    return runtime_error_name(cuda, error) if error else b"no error"


@function("cuGetErrorName(int error, out str)", "cuGetErrorString(int error, out str)")
def driver_error_name(cuda: Session, error: int) -> bytes:
    return _name(driver.CUresult, error)
