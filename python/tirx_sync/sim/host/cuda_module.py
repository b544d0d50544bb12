"""What takes the place of TVM's CUDA module in a :class:`Machine`.

A process has one CUDA runtime of TVM's, and a machine leaves that to the real GPU.
"""

from __future__ import annotations

import contextvars
import ctypes
import functools
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm_ffi

from ... import rules
from ...diagnostics import report
from ...toolchain import nvidia
from ..core import program
from ..core.arrays import Region
from ..core.native import callback, shim
from ..core.system import LaunchShape
from ..streams import Stream
from . import source_notes

_COOPERATIVE = "tirx.use_cooperative_launch"
_DEPENDENT = "tirx.use_programtic_dependent_launch"
_DYNAMIC_SHARED = "tirx.use_dyn_shared_memory"
# These tags take no argument.
_FLAGS = (_COOPERATIVE, _DEPENDENT, "tirx.use_required_block_dimension")
_TENSOR_MAP_TAG = 1
_HANDLE = 3
_WIDTHS = {0: (32, 64), 1: (32,), 2: (32, 64)}  # That TVM passes, by DLPack's type code.


Launch = Callable[[program.Program, str, LaunchShape, Sequence[bytes]], None]

current_call: contextvars.ContextVar[tuple[Stream, Sequence[Region]]]
current_call = contextvars.ContextVar("tirx_sync.sim.call")
"""The stream of the :class:`Machine` call whose host code is running, and its names for arrays."""


@dataclass(frozen=True)
class _Signature:
    """A kernel as the host calls it: its arguments, then a value for each launch tag."""

    types: list[int]  # Each is a DLDataType.
    tags: list[str]
    extra_tags: list[int]

    def pack(self, index: int, value: Any, size: int) -> bytes:
        if isinstance(value, ctypes.c_void_p):
            value = value.value
        if self.extra_tags[index : index + 1] == [_TENSOR_MAP_TAG]:
            return ctypes.string_at(value, size)
        code, bits = self.types[index] & 0xFF, self.types[index] >> 8 & 0xFF
        if code != _HANDLE and bits not in _WIDTHS.get(code, ()):
            message = f"on a GPU, TVM cannot pass this kernel's {bits}-bit argument {index}"
            report([rules.finding("argument-type", message)], strict=False)
        if isinstance(value, float):
            return np.dtype(f"f{size}").type(value).tobytes()
        return (int(value or 0) % (1 << 8 * size)).to_bytes(size, "little")

    def shape(self, values: tuple[Any, ...]) -> LaunchShape:
        given = dict(zip((tag for tag in self.tags if tag not in _FLAGS), values, strict=True))

        def extents(prefix: str) -> list[int]:  # TVM launches an extent of zero as one.
            return [given.get(f"{prefix}.{axis}") or 1 for axis in "xyz"]

        clustered = any(tag.startswith("clusterCtaIdx") for tag in given)
        return LaunchShape(
            grid=extents("blockIdx"),
            block=extents("threadIdx"),
            cluster=extents("clusterCtaIdx") if clustered else None,
            smem=given.get(_DYNAMIC_SHARED, 0),
            cooperative=_COOPERATIVE in self.tags,
            dependent=_DEPENDENT in self.tags,
        )


def _deserialize(serialized: bytes) -> tuple[str, dict[str, _Signature], str]:
    """The format, signatures and code of a saved CUDA module."""
    stream = io.BytesIO(serialized)

    def number(size: int = 8) -> int:
        return int.from_bytes(stream.read(size), "little")

    def text() -> str:
        return stream.read(number()).decode(errors="replace")

    def each(read: Callable[[], Any]) -> list[Any]:
        return [read() for _ in range(number())]

    def entry() -> tuple[str, _Signature]:
        name, _ = text(), text()
        return name, _Signature(each(lambda: number(4)), each(text), each(lambda: number(4)))

    return text(), dict(each(entry)), text()


@functools.lru_cache(maxsize=16)
def _compile(cuda: str, arch: str) -> dict[str, program.Program]:
    """The program of each kernel, by its name."""
    return source_notes.load(nvidia.compile_ptx(cuda, arch, line_info=True), cuda)


def _launch(
    code: program.Program,
    name: str,
    signature: _Signature,
    launch: Launch,
    *args: Any,
) -> None:
    parameters = code.parameters(name)
    packed = [signature.pack(i, args[i], parameter.size) for i, parameter in enumerate(parameters)]
    launch(code, name, signature.shape(args[len(packed) :]), packed)


def simulate(
    serialized: bytes,
    arch: str,
    launch: Launch,
    runtime: Mapping[str, Callable[..., Any]],
) -> tvm_ffi.Module:
    """A module like the saved one, whose kernels are compiled for ``arch`` and go to ``launch``.

    Host code takes a function from ``runtime`` before it looks among TVM's own.
    """
    _, signatures, source = _deserialize(serialized)
    programs = _compile(source, arch)

    def find(name: str) -> Callable[..., Any] | None:
        if name in signatures:
            code, signature = programs[name], signatures[name]
            return callback(functools.partial(_launch, code, str(name), signature, launch))
        return callback(runtime[name]) if name in runtime else None

    return shim().make_module(serialized, source, find)
