"""Memory pools. None keeps what is freed, so they only say on which GPU memory lies."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

from cuda.bindings import runtime as cudart

from ..errors import NotEmulated, require
from ..session import Session
from ..signatures import function
from . import devices, memory

_THRESHOLD = (
    4  # cudaMemPoolAttrReleaseThreshold. The three before it are flags, and the rest counts.
)


@dataclass
class _Pool:
    gpu: int
    attributes: dict[int, int]

    @staticmethod
    def on(gpu: int) -> _Pool:
        return _Pool(gpu, {1: 1, 2: 1, 3: 1, _THRESHOLD: 0})

    def value_at(self, attribute: int, address: int) -> ctypes.c_uint64 | ctypes.c_int32:
        if attribute not in self.attributes:
            raise NotEmulated("a count of a pool's bytes")
        if attribute == _THRESHOLD:
            return ctypes.c_uint64.from_address(address)
        return ctypes.c_int32.from_address(address)


@function(
    "cudaDeviceGetDefaultMemPool(out cudaMemPool_t, int device)",
    "cudaDeviceGetMemPool(out cudaMemPool_t, int device)",
)
def get_default(cuda: Session, device: int) -> int:
    if devices.check(cuda, device) not in cuda.default_pools:
        cuda.default_pools[device] = cuda.add(_Pool.on(device))
    return cuda.default_pools[device]


@function("cudaMemPoolCreate(out cudaMemPool_t, properties)")
def create(cuda: Session, properties: int) -> int:
    require(properties, "the properties are a null pointer")
    location = cudart.cudaMemPoolProps(_ptr=properties).location
    if location.type != cudart.cudaMemLocationType.cudaMemLocationTypeDevice:
        raise NotEmulated("a pool of host memory")
    return cuda.add(_Pool.on(devices.check(cuda, location.id)))


@function("cudaMemPoolDestroy(pool)")
def destroy(cuda: Session, pool: int) -> None:
    require(pool not in cuda.default_pools.values(), "a default pool cannot be destroyed")
    cuda.remove(pool, _Pool)


@function("cudaMemPoolSetAttribute(pool, int attribute, value)")
def set_attribute(cuda: Session, pool: int, attribute: int, value: int) -> None:
    found = cuda.get(pool, _Pool)
    found.attributes[attribute] = found.value_at(attribute, value).value


@function("cudaMemPoolGetAttribute(pool, int attribute, value)")
def get_attribute(cuda: Session, pool: int, attribute: int, value: int) -> None:
    found = cuda.get(pool, _Pool)
    held = found.value_at(attribute, value)
    held.value = found.attributes[attribute]


@function("cudaMemPoolTrimTo(pool, size)", "cudaMemPoolSetAccess(pool, descriptors, count)")
def accept(cuda: Session, pool: int) -> None:
    cuda.get(pool, _Pool)


@function("cudaMallocFromPoolAsync(out pointer, size, pool, stream)")
def allocate(cuda: Session, size: int, pool: int, stream: int) -> int:
    return memory.allocate_in_order(cuda, size, stream, cuda.get(pool, _Pool).gpu)
