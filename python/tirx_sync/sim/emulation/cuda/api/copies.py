"""Copying and setting memory."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from .....diagnostics import SyncError
from ...device import Access
from ..errors import require
from ..session import Session
from ..signatures import function
from . import devices, loading, streams
from .memory import fault

# cudaMemcpyDefault. In the other kinds, bit 0 is "to the device" and bit 1 "from it".
_INFERRED = 4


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
            raise fault(cuda, "is given a null pointer")
        if not (found := cuda.runtime.system.find_buffer(address)):
            return _Rows(address, width, height, pitch, "pageable")
        shared = cuda.host_memory.find(address)
        rows = _Rows(
            address, width, height, pitch, "pinned" if shared and not shared.managed else "device"
        )
        start, size, _ = found
        if address + rows.extent > start + size:
            raise fault(
                cuda,
                f"reaches {rows.extent} bytes from offset {address - start} of a buffer of {size}",
            )
        try:
            rows.array(cuda)
        except SyncError:
            raise fault(cuda, f"uses {address:#x}, which has been freed") from None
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
            raise fault(cuda, f"takes {rows.address:#x} for device memory, but it is in no buffer")
    # The driver stages pageable memory before it returns, unless a graph is to read that.
    staged = origin.array(cuda).copy() if origin.kind == "pageable" and not queue.capture else None

    def move() -> None:
        target.array(cuda)[...] = origin.array(cuda) if staged is None else staged

    accesses = origin.accesses(cuda, write=False) + target.accesses(cuda, write=True)
    queue.submit(cuda.origin(), accesses, move)
    between_devices = target.kind == origin.kind == "device"
    if (wait and not between_devices) or (target.kind == "pageable" and not queue.capture):
        queue.synchronize()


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
        raise fault(cuda, f"reaches {size} bytes from offset {offset} of a variable of {nbytes}")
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
        raise fault(cuda, f"takes {address:#x} for device memory, but it is in no buffer")

    def fill() -> None:
        rows.array(cuda).view(f"u{len(item)}")[...] = int.from_bytes(item, "little")

    queue.submit(cuda.origin(), rows.accesses(cuda, write=True), fill)
    # The forms without "Async" too return at once, except on pinned or managed memory.
    if "Async" not in cuda.thread.function and cuda.host_memory.find(address):
        queue.synchronize()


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
