"""Pinned and managed memory, which the CPU and the GPUs reach at one address."""

from __future__ import annotations

import ctypes
import mmap
from dataclasses import dataclass

from ..device import Runtime


@dataclass(frozen=True)
class HostBuffer:
    """Registered memory is the program's own, and has no ``mapping``."""

    address: int
    nbytes: int
    managed: bool
    mapping: mmap.mmap | None = None


class HostMemory:
    def __init__(self, runtime: Runtime) -> None:
        self.buffers: dict[int, HostBuffer] = {}
        self._runtime = runtime

    def allocate(self, name: str, nbytes: int, *, managed: bool) -> int:
        # With a spare page, a short overrun reaches no other buffer.
        mapping = mmap.mmap(-1, nbytes + mmap.PAGESIZE, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self._add(name, HostBuffer(address, nbytes, managed, mapping))
        return address

    def register(self, name: str, address: int, nbytes: int) -> None:
        self._add(name, HostBuffer(address, nbytes, managed=False))

    def release(self, address: int) -> None:
        self._runtime.system.free(address, now=True)
        del self.buffers[address]

    def find(self, address: int) -> HostBuffer | None:
        found = self.buffers and self._runtime.system.find_buffer(address)
        return self.buffers.get(found[0]) if found else None

    def _add(self, name: str, buffer: HostBuffer) -> None:
        gpu, address = self._runtime.device.index, buffer.address
        self._runtime.system.attach_unified(name, gpu, address, address, buffer.nbytes)
        self.buffers[address] = buffer
