"""A parsed PTX module, and the bytes that its kernels' parameters take."""

from __future__ import annotations

import functools
import numbers
import struct
import weakref
from dataclasses import dataclass

import numpy as np

from ._native import core, unwrap

_FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}


@dataclass(frozen=True)
class Parameter:
    """``type`` is a PTX type such as ``"u32"``, or empty for a struct."""

    type: str
    size: int

    def __str__(self) -> str:
        return f".{self.type}" if self.type else f"struct of {self.size} bytes"

    def pack(self, value: object, name: str) -> bytes:
        """The bytes of a number, or of a struct that is given as bytes."""
        takes_float = self.type in ("f16", "f32", "f64")
        untyped = not self.type or self.type.startswith("b")
        try:
            if isinstance(value, numbers.Integral | np.bool_) and self.type and not takes_float:
                # Compilers declare signed parameters as unsigned, so either range is allowed.
                return int(value).to_bytes(self.size, "little", signed=bool(value < 0))
            if (takes_float and isinstance(value, numbers.Real)) or (
                self.type in ("b32", "b64") and isinstance(value, float)
            ):
                return struct.pack(_FLOAT_FORMATS[self.size], value)
        except OverflowError:
            raise ValueError(f"{name} is a {self}, which cannot hold {value}") from None
        if untyped and isinstance(value, np.generic):
            value = value.tobytes()
        if not isinstance(value, bytes | bytearray):
            raise TypeError(f"{name} is a {self}, which cannot hold {value!r}")
        if len(value) != self.size:
            raise ValueError(f"{name} must have {self.size} bytes, got {len(value)}")
        return bytes(value)


class Program:
    def __init__(self, ptx: str | bytes) -> None:
        text = ptx.encode(errors="backslashreplace") if isinstance(ptx, str) else ptx
        self.handle = unwrap(core().parse_program(text))
        weakref.finalize(self, core().free_program, self.handle)
        self.kernels = [str(name) for name in core().kernel_names(self.handle)]

    def choose(self, kernel: str | None) -> str:
        """The name of the kernel to launch."""
        if kernel is None and len(self.kernels) == 1:
            return self.kernels[0]
        if kernel not in self.kernels:
            raise ValueError(f"kernel must be one of the PTX's {self.kernels}, got {kernel!r}")
        return kernel

    def parameters(self, kernel: str) -> list[Parameter]:
        """Decodes the kernel, and so raises for whatever in it is not modelled."""
        described = unwrap(core().kernel_parameters(self.handle, kernel))
        return [Parameter(str(kind), size) for kind, size in described]


@functools.lru_cache(maxsize=16)
def load(ptx: str | bytes) -> Program:
    return Program(ptx)
