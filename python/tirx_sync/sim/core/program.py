"""A parsed PTX module, and the bytes that its kernels' parameters take."""

from __future__ import annotations

import functools
import json
import numbers
import os
import re
import struct
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...arch import Arch
from ..findings.languages import Language, language_of
from .native import core, unwrap

Source = str | bytes | os.PathLike[str]

_FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}
# The fields of a Chip that the core's GpuModel has.
_GPU_MODEL = (
    *("sm_count", "threads_per_sm", "blocks_per_sm", "registers_per_sm"),
    *("shared_per_sm", "shared_per_block", "reserved_shared"),
)


@dataclass(frozen=True)
class Parameter:
    """``type`` is a PTX type such as ``"u32"``, or empty for a struct."""

    type: str
    size: int
    name: str = ""

    def __str__(self) -> str:
        return f".{self.type}" if self.type else f"struct of {self.size} bytes"

    def pack_pointer(self, address: int, name: str) -> bytes:
        """The bytes of a pointer, which may be the one member of a struct."""
        if self.size != 8 or self.type == "f64":
            raise TypeError(f"{name} is a {self}, which cannot hold a pointer")
        return address.to_bytes(8, "little")

    def pack(self, value: object, name: str) -> bytes:
        """The bytes of a number, or of a struct that is given as bytes."""
        takes_float = self.type in ("f16", "f32", "f64")
        untyped = not self.type or self.type.startswith("b")
        takes_integer = not takes_float if self.type else self.size == 8 and type(value) is int
        try:
            if isinstance(value, numbers.Integral | np.bool_) and takes_integer:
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


class KernelNeeds(NamedTuple):
    """Bytes of memory, then the limits and the cluster that its directives give, or zeros."""

    static_shared: int = 0
    local: int = 0
    threads: int = 0
    registers: int = 0
    cluster: tuple[int, ...] = (0, 0, 0)


class Program:
    """Fixes are worded in ``language``, which the text itself tells if it is not given."""

    def __init__(self, ptx: str | bytes, language: Language | None = None) -> None:
        text = ptx.encode(errors="backslashreplace") if isinstance(ptx, str) else ptx
        self.language = language or language_of(text)
        self.handle = unwrap(core().parse_program(text))
        weakref.finalize(self, core().free_program, self.handle)
        self.run_on(Arch(core().target_sm(self.handle)))
        self._declarations = {str(a): str(b) for a, b in core().kernel_names(self.handle)}
        self._parameters: dict[str, list[Parameter]] = {}
        self.kernels = list(self._declarations)
        self.notes: dict[str, str] = {}  # What a run of each kernel cannot check.

    def run_on(self, arch: Arch) -> None:
        """Launch within the limits of this GPU, and not of the PTX's own target."""
        core().set_gpu_model(self.handle, {key: getattr(arch.chip, key) for key in _GPU_MODEL})

    def short_name(self, kernel: str) -> str:
        short = _without("<>", _without("()", self._declarations[kernel]))
        return re.split(r"[\s:]", short.strip())[-1]

    def needs(self, kernel: str) -> KernelNeeds:
        *sizes, cluster = unwrap(core().kernel_needs(self.handle, kernel))
        return KernelNeeds(*sizes)._replace(cluster=tuple(cluster))

    def choose(self, kernel: str | None) -> str:
        """The symbol of the kernel to launch, given that or enough of its name in C++."""
        if kernel is None and len(self.kernels) == 1:
            return self.kernels[0]
        if kernel in self._declarations:
            return kernel
        named = {
            symbol: declaration
            for symbol, declaration in self._declarations.items()
            if isinstance(kernel, str) and _normalize(kernel) in _spellings(declaration)
        }
        if len(named) == 1:
            return next(iter(named))
        if named:
            raise ValueError(f"kernel={kernel!r} could be any of {list(named.values())}")
        known = list(self._declarations.values())
        raise ValueError(f"kernel must be one of the PTX's {known}, got {kernel!r}")

    def parameters(self, kernel: str) -> list[Parameter]:
        """Decodes the kernel, and so raises for whatever in it is not modelled."""
        if kernel not in self._parameters:
            short = self.short_name(kernel)
            self._parameters[kernel] = [
                Parameter(str(kind), size, str(name).replace(kernel, short, 1))
                for name, kind, size in unwrap(core().kernel_parameters(self.handle, kernel))
            ]
        return self._parameters[kernel]


def occupancy(arch: Arch, threads: int, registers: int, shared: int) -> int:
    """How many blocks an SM holds. ``shared`` includes the bytes that the driver reserves."""
    empty = load(f".version 8.0 .target {arch} .address_size 64")
    return core().occupancy(empty.handle, threads, registers, shared)


def _without(brackets: str, text: str) -> str:
    opening, closing = map(re.escape, brackets)
    while (shorter := re.sub(f"{opening}[^{opening}{closing}]*{closing}", "", text)) != text:
        text = shorter
    return text


def _normalize(name: str) -> str:
    name = re.sub(r"^\s*(void\s+|::)|\(anonymous namespace\)::", "", name)
    return re.sub(r"\s", "", re.sub(r"\b(\d+)[uUlL]+\b", r"\1", name))


def _spellings(declaration: str) -> set[str]:
    """A function's name, with and without its namespaces, template arguments and parameters."""
    full = _normalize(declaration)
    name = _without("()", full)
    forms = (full, name, _without("<>", name))
    return {
        form.split("::", skipped)[-1]
        for form in forms
        for skipped in range(_without("<>", name).count("::") + 1)
    }


def text_of(ptx: Source) -> str:
    """The text of a module, given that or its file."""
    if isinstance(ptx, os.PathLike):
        ptx = Path(ptx).read_bytes()
    if isinstance(ptx, bytes):
        return ptx.decode(json.detect_encoding(ptx), errors="backslashreplace")
    if not isinstance(ptx, str):
        raise TypeError(f"ptx must be text or a Path, got {type(ptx).__name__}")
    if ptx.endswith(".ptx") and "\n" not in ptx:
        raise ValueError(f"a string is taken for the PTX itself; for a file, pass Path({ptx!r})")
    return ptx.removeprefix("\ufeff")


def target_of(ptx: str) -> Arch | None:
    """What the module's ``.target`` names."""
    found = re.search(r"^\s*(?:\.version\s+\S+\s+)?\.target\s+(sm_\d{2,3}[af]?)\b", ptx, re.M)
    return Arch.parse(found[1], any_chip=True) if found else None


@functools.lru_cache(maxsize=16)
def load(ptx: str | bytes) -> Program:
    return Program(ptx)
