"""A parsed PTX module, and the bytes that its kernels' parameters take."""

from __future__ import annotations

import functools
import numbers
import weakref
from dataclasses import dataclass

import numpy as np

from ._native import core, unwrap


@dataclass(frozen=True)
class Parameter:
    """``type`` is a PTX type such as ``"u32"``, or empty for a struct."""

    type: str
    size: int

    def __str__(self) -> str:
        return f".{self.type}" if self.type else f"struct of {self.size} bytes"

    def pack(self, value: object, name: str) -> bytes:
        """The bytes of a number, or of a struct that is given as bytes."""
        if isinstance(value, numbers.Integral | np.bool_) and not self.type.startswith("f"):
            if self.type or self.size <= 8:
                return self._pack_integer(int(value), name)
        elif isinstance(value, numbers.Real) and self.type in ("f16", "f32", "f64"):
            return np.dtype(f"f{self.size}").type(value).tobytes()
        elif type(value) is float and self.type in ("b32", "b64"):
            return np.dtype(f"f{self.size}").type(value).tobytes()
        elif isinstance(value, np.generic) and not self.type.startswith(("u", "s")):
            value = value.tobytes()
        if not isinstance(value, bytes | bytearray):
            raise TypeError(f"{name} is a {self}, which cannot hold {value!r}")
        if len(value) != self.size:
            raise ValueError(f"{name} must have {self.size} bytes, got {len(value)}")
        return bytes(value)

    def _pack_integer(self, value: int, name: str) -> bytes:
        # Compilers declare signed parameters as unsigned, so either range is allowed.
        if not -(1 << 8 * self.size - 1) <= value < 1 << 8 * self.size:
            raise ValueError(f"{name} is a {self}, which cannot hold {value}")
        return value.to_bytes(self.size, "little", signed=value < 0)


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
