"""Launches, the attributes of kernels, and occupancy."""

from __future__ import annotations

import ctypes
import dataclasses
import math
import struct
from collections.abc import Sequence

from cuda.bindings import driver
from cuda.bindings import runtime as cudart

from ..... import rules
from .....diagnostics import Location, SyncError
from ....core.program import Program, occupancy
from ....core.system import LaunchShape
from ..errors import CudaError, NotEmulated, require
from ..modules import Kernel
from ..session import Session
from ..signatures import function
from . import streams
from .loading import find_kernel

Dim3 = Sequence[int]

_PORTABLE_CLUSTER, _LARGEST_CLUSTER = 8, 16
# cudaLaunchConfig_t and CUlaunchConfig; an attribute of either.
_CONFIG = struct.Struct("<3I3II4xQQI")
_ATTRIBUTE = struct.Struct("<I4x3I52x")
_LAUNCH_HINTS = (
    *("IGNORE", "ACCESS_POLICY_WINDOW", "SYNCHRONIZATION_POLICY", "PRIORITY", "MEM_SYNC_DOMAIN"),
    *("MEM_SYNC_DOMAIN_MAP", "CLUSTER_SCHEDULING_POLICY_PREFERENCE"),
    *("PREFERRED_SHARED_MEMORY_CARVEOUT", "NVLINK_UTIL_CENTRIC_SCHEDULING"),
)
# The fields of cudaFuncAttributes, by their numbers in CUfunction_attribute and cudaFuncAttribute.
_FIELDS = (
    *("maxThreadsPerBlock", "sharedSizeBytes", "constSizeBytes", "localSizeBytes", "numRegs"),
    *("ptxVersion", "binaryVersion", "cacheModeCA", "maxDynamicSharedSizeBytes"),
    *("preferredShmemCarveout", "clusterDimMustBeSet"),
    *("requiredClusterWidth", "requiredClusterHeight", "requiredClusterDepth"),
    *("nonPortableClusterSizeAllowed", "clusterSchedulingPolicyPreference"),
)


def _dynamic_shared_limit(cuda: Session, kernel: Kernel) -> int:
    if kernel.dynamic_shared is not None:
        return kernel.dynamic_shared
    return max(cuda.runtime.model.static_shared - kernel.needs.static_shared, 0)


def _site(cuda: Session) -> Location | None:
    """``<<< >>>`` launches from a function that nvcc generates, whose line is the kernel's."""
    return cuda.thread.launch_site if cuda.thread.function.startswith("__") else cuda.locate()


def _check(cuda: Session, kernel: Kernel, shape: LaunchShape) -> None:
    """What depends on the attributes that the program has set. The core checks the rest."""

    def refuse(status: str, rule: str, fix: str = "") -> None:
        message = f"{kernel.module.program.short_name(kernel.name)}: {rule}"
        raise CudaError(
            status, message, rules.finding("invalid-launch", message, _site(cuda), fix=fix)
        )

    for what, extent in (("grid", shape.grid), ("block", shape.block), ("cluster", shape.cluster)):
        if isinstance(extent, Sequence) and not all(0 < size < 2**31 for size in extent):
            refuse("InvalidConfiguration", f"the {what} is {tuple(extent)}")
    if shape.smem > (limit := _dynamic_shared_limit(cuda, kernel)):
        refuse(
            "InvalidValue",
            f"it may have {limit} bytes of dynamic shared memory, got {shape.smem}",
            "Raise cudaFuncAttributeMaxDynamicSharedMemorySize before the launch.",
        )
    blocks = _blocks(shape.cluster or kernel.needs.cluster)
    if blocks > _PORTABLE_CLUSTER and not kernel.large_clusters:
        refuse(
            "InvalidClusterSize",
            f"a cluster may have {_PORTABLE_CLUSTER} blocks, got {blocks}",
            "Set cudaFuncAttributeNonPortableClusterSizeAllowed before the launch.",
        )


def _blocks(extent: int | Dim3) -> int:
    return extent if isinstance(extent, int) else math.prod(extent)


def _arguments(program: Program, name: str, pointers: int, extra: int) -> list[bytes]:
    parameters = program.parameters(name)
    if extra:
        raise NotEmulated("a launch with its arguments in `extra`")
    require(pointers or not parameters, f"the kernel takes {len(parameters)} arguments, got none")
    addresses = (ctypes.c_uint64 * len(parameters)).from_address(pointers)
    return [ctypes.string_at(at, each.size) for at, each in zip(addresses, parameters, strict=True)]


def _launch(
    cuda: Session, handle: int, shape: LaunchShape, stream: int, pointers: int, extra: int = 0
) -> None:
    kernel, queue = find_kernel(cuda, handle), streams.get(cuda, stream)
    program = kernel.module.program_for(kernel.name)
    if shape.cluster is None and all(kernel.cluster):
        shape = dataclasses.replace(shape, cluster=tuple(kernel.cluster))
    arguments = _arguments(program, kernel.name, pointers, extra)
    _check(cuda, kernel, shape)
    require(
        queue.device is cuda.runtime.device,
        f"the stream is on GPU {queue.device.index}, which is not the current one",
        "InvalidResourceHandle",
    )
    try:
        queue.launch(program, kernel.name, shape, arguments)
    except SyncError as error:
        if (finding := error.findings[0]).rule != "invalid-launch":
            raise
        too_large = shape.cooperative and "cooperative" in finding.message
        status = "CooperativeLaunchTooLarge" if too_large else "InvalidConfiguration"
        message = finding.message.replace(kernel.name, program.short_name(kernel.name))
        located = dataclasses.replace(finding, message=message, location=_site(cuda))
        raise CudaError(status, message, located) from None
    if kernel.module.may_signal_cpu(kernel.name):
        cuda.cpu.expect_flags(queue)


@function(
    "cudaLaunchKernel(kernel, dim3 grid, dim3 block, pointers, smem, stream)",
    "__cudaLaunchKernel(kernel, dim3 grid, dim3 block, pointers, smem, stream)",
    "cuLaunchKernel(kernel, int[3] grid, int[3] block, int smem, stream, args pointers, extra)",
)
def launch(
    cuda: Session,
    kernel: int,
    grid: Dim3,
    block: Dim3,
    pointers: int,
    smem: int,
    stream: int,
    extra: int = 0,
) -> None:
    _launch(cuda, kernel, LaunchShape(grid, block, smem=smem), stream, pointers, extra)


@function(
    "cudaLaunchCooperativeKernel(kernel, dim3 grid, dim3 block, pointers, smem, stream)",
    "cuLaunchCooperativeKernel(kernel, int[3] grid, int[3] block, int smem, stream, args pointers)",
)
def launch_cooperative(
    cuda: Session, kernel: int, grid: Dim3, block: Dim3, pointers: int, smem: int, stream: int
) -> None:
    _launch(cuda, kernel, LaunchShape(grid, block, smem=smem, cooperative=True), stream, pointers)


def _read_config(cuda: Session, config: int) -> tuple[LaunchShape, int]:
    require(config, "the configuration is a null pointer")
    *extents, smem, stream, at, count = _CONFIG.unpack(ctypes.string_at(config, _CONFIG.size))
    shape = LaunchShape(extents[:3], extents[3:], smem=smem)
    for number, *value in _ATTRIBUTE.iter_unpack(ctypes.string_at(at, count * _ATTRIBUTE.size)):
        names = (each.name for each in driver.CUlaunchAttributeID if each.value == number)
        name = next(names, f"launch attribute {number}")
        match name.removeprefix("CU_LAUNCH_ATTRIBUTE_"):
            case "COOPERATIVE":
                shape = dataclasses.replace(shape, cooperative=bool(value[0]))
            case "PROGRAMMATIC_STREAM_SERIALIZATION":
                shape = dataclasses.replace(shape, dependent=bool(value[0]))
            case "CLUSTER_DIMENSION":
                shape = dataclasses.replace(shape, cluster=value if any(value) else None)
            case "PREFERRED_CLUSTER_DIMENSION":
                cuda.note("a launch that prefers larger clusters runs with its fallback's")
            case other if other not in _LAUNCH_HINTS:
                raise NotEmulated(name)
    return shape, stream


@function(
    "cudaLaunchKernelExC(config, kernel, pointers)",
    "cuLaunchKernelEx(config, kernel, args pointers, extra)",
)
def launch_configured(
    cuda: Session, config: int, kernel: int, pointers: int, extra: int = 0, stream: int = 0
) -> None:
    shape, given = _read_config(cuda, config)
    _launch(cuda, kernel, shape, given or stream, pointers, extra)


@function("__cudaPushCallConfiguration(dim3 grid, dim3 block, smem, queue)")
def push_configuration(cuda: Session, grid: Dim3, block: Dim3, smem: int, queue: int) -> None:
    cuda.thread.launch_site = cuda.locate()
    cuda.thread.configurations.append((grid, block, smem, queue))


@function("__cudaPopCallConfiguration(out dim3, out dim3, out size_t, out pointer)")
def pop_configuration(cuda: Session) -> tuple[object, ...]:
    require(
        cuda.thread.configurations, "a kernel is called without <<< >>>", "MissingConfiguration"
    )
    return cuda.thread.configurations.pop()


@function(
    "cudaFuncSetAttribute(kernel, int attribute, int value)",
    "cudaKernelSetAttributeForDevice(kernel, int attribute, int value, int device)",
    "cuFuncSetAttribute(kernel, int attribute, int value)",
    "cuKernelSetAttribute(int attribute, int value, kernel, int device)",
)
def set_attribute(cuda: Session, kernel: int, attribute: int, value: int) -> None:
    found = find_kernel(cuda, kernel)
    match _FIELDS[attribute] if 0 <= attribute < len(_FIELDS) else None:
        case "maxDynamicSharedSizeBytes":
            most = cuda.runtime.model.shared_per_block - found.needs.static_shared
            require(
                0 <= value <= most, f"there are {most} bytes of dynamic shared memory, not {value}"
            )
            found.dynamic_shared = value
        case "nonPortableClusterSizeAllowed":
            found.large_clusters = bool(value)
        case "requiredClusterWidth" | "requiredClusterHeight" | "requiredClusterDepth":
            found.cluster[attribute - _FIELDS.index("requiredClusterWidth")] = value
        case "preferredShmemCarveout" | "clusterSchedulingPolicyPreference":
            found.hints[attribute] = value
        case _:
            raise CudaError("InvalidValue", f"attribute {attribute} cannot be set")


@function(
    "cudaFuncSetCacheConfig(kernel, int config)",
    "cudaFuncSetSharedMemConfig(kernel, int config)",
    "cuFuncSetCacheConfig(kernel, int config)",
)
def accept_hint(cuda: Session, kernel: int) -> None:
    find_kernel(cuda, kernel)


@function(
    "cuFuncGetAttribute(out int, int attribute, kernel)",
    "cuKernelGetAttribute(out int, int attribute, kernel, int device)",
)
def get_attribute(cuda: Session, attribute: int, kernel: int) -> int:
    """Registers are allocated after PTX, so ``numRegs`` is the kernel's own limit, or zero."""
    require(0 <= attribute < len(_FIELDS), f"there is no attribute {attribute}")
    found, sm = find_kernel(cuda, kernel), cuda.runtime.arch.sm
    needs = found.needs
    cluster = needs.cluster if all(needs.cluster) else found.cluster
    return {
        "maxThreadsPerBlock": needs.threads or cuda.runtime.model.threads_per_block,
        "sharedSizeBytes": needs.static_shared,
        "localSizeBytes": needs.local,
        "numRegs": needs.registers,
        "ptxVersion": sm,
        "binaryVersion": sm,
        "maxDynamicSharedSizeBytes": _dynamic_shared_limit(cuda, found),
        "requiredClusterWidth": cluster[0],
        "requiredClusterHeight": cluster[1],
        "requiredClusterDepth": cluster[2],
        "nonPortableClusterSizeAllowed": int(found.large_clusters),
    }.get(_FIELDS[attribute], found.hints.get(attribute, 0))


@function(
    "cudaFuncGetName(out str, kernel)",
    "cuFuncGetName(out str, kernel)",
    "cuKernelGetName(out str, kernel)",
)
def get_name(cuda: Session, kernel: int) -> bytes:
    return find_kernel(cuda, kernel).name.encode()


@function("cudaFuncGetAttributes(out cudaFuncAttributes address, kernel)")
def get_attributes(cuda: Session, address: int, kernel: int) -> None:
    attributes = cudart.cudaFuncAttributes(_ptr=address)
    for attribute, field in enumerate(_FIELDS):
        setattr(attributes, field, get_attribute(cuda, attribute, kernel))


@function(
    *(
        f"{prefix}OccupancyMaxActiveBlocksPerMultiprocessor{rest})"
        for prefix in ("cuda", "cu")
        for rest in (
            "(out int, kernel, int threads, smem",
            "WithFlags(out int, kernel, int threads, smem, int flags",
        )
    )
)
def blocks_per_sm(cuda: Session, kernel: int, threads: int, smem: int) -> int:
    found, model = find_kernel(cuda, kernel), cuda.runtime.model
    require(threads > 0, f"a block has {threads} threads")
    if threads > get_attribute(cuda, 0, kernel) or smem > _dynamic_shared_limit(cuda, found):
        return 0
    shared = found.needs.static_shared + smem + model.reserved_shared
    return occupancy(cuda.runtime.arch, threads, found.needs.registers, shared)


@function(
    "cudaOccupancyAvailableDynamicSMemPerBlock(out size_t, kernel, int blocks, int threads)",
    "cuOccupancyAvailableDynamicSMemPerBlock(out size_t, kernel, int blocks, int threads)",
)
def available_shared(cuda: Session, kernel: int, blocks: int, threads: int) -> int:
    found, model = find_kernel(cuda, kernel), cuda.runtime.model
    require(0 < blocks <= blocks_per_sm(cuda, kernel, threads, 0), f"{blocks} blocks do not fit")
    share = model.shared_per_sm // blocks - model.reserved_shared - found.needs.static_shared
    return min(share, _dynamic_shared_limit(cuda, found))


@function(
    "cudaOccupancyMaxActiveClusters(out int, kernel, config)",
    "cuOccupancyMaxActiveClusters(out int, kernel, config)",
)
def active_clusters(cuda: Session, kernel: int, config: int) -> int:
    shape, _ = _read_config(cuda, config)
    size = _blocks(shape.cluster or find_kernel(cuda, kernel).needs.cluster)
    require(
        0 < size <= largest_cluster(cuda, kernel),
        f"a cluster has {size} blocks",
        "InvalidClusterSize",
    )
    per_sm = blocks_per_sm(cuda, kernel, _blocks(shape.block), shape.smem)
    return per_sm * cuda.runtime.model.sm_count // size


@function(
    "cudaOccupancyMaxPotentialClusterSize(out int, kernel, config)",
    "cuOccupancyMaxPotentialClusterSize(out int, kernel, config)",
)
def largest_cluster(cuda: Session, kernel: int) -> int:
    return _LARGEST_CLUSTER if find_kernel(cuda, kernel).large_clusters else _PORTABLE_CLUSTER
