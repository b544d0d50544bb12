"""What a program gives the driver to load: PTX, a cubin, or a fat binary that holds several."""

from __future__ import annotations

import ctypes
import struct
from dataclasses import dataclass
from typing import Any

from ....arch import Arch
from . import elf

_FATBIN = struct.Struct("<IHHQ")  # The magic number, a version, and the sizes of header and body.
# The kind, the sizes of header and body, the target's number, and flags.
_ENTRY = struct.Struct("<H2xIQ12xI8xQ16x")
_FATBIN_MAGIC, _WRAPPER_MAGIC, _ELF_MAGIC = 0xBA55ED50, 0x466243B1, 0x464C457F
_PTX, _CUBIN = 1, 2
_IS_64_BIT_LINUX, _COMPRESSED = 0x11, 0xF000
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}
_PARAMETERS = ".nv.constant0."  # A cubin has one such section for each kernel.


@dataclass(frozen=True)
class Code:
    """PTX, or else a cubin and its kernels. A bare image has no ``target``."""

    is_ptx: bool
    target: Arch | None
    text: bytes = b""
    kernels: tuple[str, ...] = ()
    compressed: bool = False


def read(address: int) -> list[Code]:
    """The contents of the image at an address. As for the driver, it gives its own size."""
    magic = int.from_bytes(ctypes.string_at(address, 4), "little")
    if magic == _WRAPPER_MAGIC:  # What nvcc puts in a program.
        return read(ctypes.c_uint64.from_address(address + 8).value)
    if magic == _ELF_MAGIC:
        return [Code(False, None, kernels=_kernels(address))]
    if magic != _FATBIN_MAGIC:
        return [Code(True, None, ctypes.string_at(address))]
    _, _, header, size = _FATBIN.unpack_from(_view(address))
    at, end, found = address + header, address + header + size, []
    while at < end:
        kind, header, size, sm, flags = _ENTRY.unpack_from(_view(at))
        body, at = at + header, at + header + size
        target = Arch(sm, "".join(suffix for bit, suffix in _SUFFIXES.items() if flags & bit))
        if flags & _COMPRESSED and kind in (_PTX, _CUBIN):
            found.append(Code(kind == _PTX, target, compressed=True))
        elif kind == _PTX:
            found.append(Code(True, target, ctypes.string_at(body, size).rstrip(b"\0")))
        elif kind == _CUBIN:
            found.append(Code(False, target, kernels=_kernels(body)))
    return found


def with_ptx(fatbin: bytes, ptx: bytes, target: Arch) -> bytes:
    """A fat binary with one more entry."""
    magic, version, header, size = _FATBIN.unpack_from(fatbin)
    body = ptx + bytes(8 - len(ptx) % 8)
    flags = _IS_64_BIT_LINUX + sum(bit for bit, each in _SUFFIXES.items() if each == target.suffix)
    entry = _ENTRY.pack(_PTX, _ENTRY.size, len(body), target.sm, flags) + body
    head = _FATBIN.pack(magic, version, header, size + len(entry))
    return head + fatbin[len(head) : header + size] + entry


def _view(address: int) -> Any:
    """The memory from an address on."""
    return memoryview((ctypes.c_char * 2**40).from_address(address)).cast("B")


def _kernels(cubin: int) -> tuple[str, ...]:
    names = elf.sections(_view(cubin))
    return tuple(name.removeprefix(_PARAMETERS) for name in names if name.startswith(_PARAMETERS))
