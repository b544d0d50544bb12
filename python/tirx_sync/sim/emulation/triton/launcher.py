"""Launch one compiled Triton kernel: its arguments as bytes, and its grid."""

from __future__ import annotations

import functools
import json
import numbers
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import triton
from triton.runtime import _allocation, driver
from triton.runtime.cache import get_cache_manager

from ... import tensor_map
from ...core import program
from ...core.arrays import HostArray, Region
from ...core.system import LaunchShape

_FLOATS = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "f32": np.float32,
    "fp64": np.float64,
}
_SWIZZLE_BYTES = (0, 32, 64, 128)
_TRITON = os.path.dirname(triton.__file__) + os.sep
_FILE = re.compile(r'\.file\s+(\d+)\s+"(.*)"')
_LOCATION = re.compile(r"(?P<own>\.loc\s+(?P<file>\d+) \d+ \d+).*")
_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)


class Launcher:
    """What Triton's driver interface calls ``launcher_cls``."""

    def __init__(self, source: Any, metadata: Any) -> None:
        if mode := getattr(metadata, "instrumentation_mode", ""):
            raise NotImplementedError(f"Triton's instrumentation mode {mode!r} is not emulated")
        self._metadata = metadata
        self._signature = source.signature
        self._source = source

    def __call__(
        self,
        x: int,
        y: int,
        z: int,
        stream: int,
        _function: object,
        _packed_metadata: object,
        description: object,
        before: Any,
        after: Any,
        *args: Any,
    ) -> None:
        if len(args) != len(self._signature):
            raise TypeError(f"the kernel takes {len(self._signature)} arguments, got {len(args)}")
        if before is not None:
            before(description)
        if x * y * z > 0:
            with driver.active.device.logging_refusals():
                self._launch([x * self._metadata.num_ctas, y, z], stream, args)
        if after is not None:
            after(description)

    def _launch(self, grid: list[int], stream: int, args: tuple[Any, ...]) -> None:
        metadata = self._metadata
        gluon = self._source.language.name == "GLUON"
        code = _load(metadata.hash, self._source.name, _file_of(self._source), gluon)
        layouts = iter(getattr(metadata, "tensordesc_meta", None) or ())
        values = [
            leaf
            for (name, kind), value in zip(self._signature.items(), args, strict=True)
            for leaf in _flatten(str(name), kind, value, layouts)
        ]
        scratch = None
        if size := metadata.global_scratch_size * grid[0] * grid[1] * grid[2]:
            scratch = _allocation._allocator.get()(size, metadata.global_scratch_align, stream)
        values += [("the scratch buffer", "*i8", scratch), ("the profiler's buffer", "*i8", None)]
        parameters = code.parameters(metadata.name)
        packed = [
            _pack(*value, parameter) for value, parameter in zip(values, parameters, strict=True)
        ]
        shape = LaunchShape(
            grid=grid,
            block=32 * metadata.num_warps,
            cluster=metadata.num_ctas if metadata.num_ctas > 1 else None,
            smem=metadata.shared,
            cooperative=bool(metadata.launch_cooperative_grid),
            dependent=bool(metadata.launch_pdl),
        )
        arrays = [
            _region(name, value)
            for name, kind, value in values
            if kind.startswith("*") and hasattr(value, "stride")
        ]
        driver.active.device.stream(stream).launch(code, metadata.name, shape, packed, arrays)


@functools.lru_cache(maxsize=256)
def _load(key: str, name: str, source_file: str | None, gluon: bool) -> program.Program:
    """Triton hands its driver only the cubin, and keeps the PTX beside it in its cache."""
    for file, path in (get_cache_manager(key).get_group(f"{name[:150]}.json") or {}).items():
        if file.endswith(".ptx"):
            ptx = _with_users_lines(Path(path).read_text())
            ptx = _moved_to(source_file, ptx) if source_file else ptx
            return program.Program(ptx, "gluon" if gluon else "triton")
    raise RuntimeError(f"Triton kept no PTX of {name}; unset TRITON_STORE_BINARY_ONLY")


def _file_of(source: Any) -> str | None:
    function = getattr(source, "fn", None)  # A kernel may also be compiled from a file of IR.
    return function and os.path.abspath(function.fn.__code__.co_filename)


def _moved_to(file: str, ptx: str) -> str:
    """Triton's cache ignores paths, so the PTX may name those of an earlier copy of the kernel."""
    files, first = dict(_FILE.findall(ptx)), _LOCATION.search(ptx)
    if first is None or (earlier := files.get(first["file"], file)) == file:
        return ptx
    for path in files.values():
        beside = os.path.relpath(path, os.path.dirname(earlier))
        now = file if path == earlier else os.path.join(os.path.dirname(file), beside)
        if not path.startswith(_TRITON) and os.path.exists(now):
            ptx = ptx.replace(f'"{path}"', json.dumps(os.path.normpath(now), ensure_ascii=False))
    return ptx


def _with_users_lines(ptx: str) -> str:
    """Give each instruction the innermost line of Python that is not Triton's own."""
    library = {number for number, file in _FILE.findall(ptx) if file.startswith(_TRITON)}
    # LLVM counts the lines of inline assembly as if they were lines of the source.
    ptx = _ASSEMBLY.sub(lambda block: _LOCATION.sub("", block[0]), ptx)
    return _LOCATION.sub(lambda line: line[0] if line["file"] in library else line["own"], ptx)


def _flatten(
    name: str, kind: Any, value: Any, layouts: Iterator[dict[str, Any]]
) -> Iterator[tuple[str, str, Any]]:
    """The name, Triton's type and the value of each PTX parameter that an argument becomes."""
    if isinstance(kind, tuple):
        for index, part in enumerate(zip(kind, value, strict=True)):
            yield from _flatten(f"{name}[{index}]", *part, layouts)
    elif kind.startswith("tensordesc"):
        if (layout := next(layouts, None)) is not None:
            yield name, "nvTmaDesc", _encode(name, value, layout)
        else:  # Without TMA, a descriptor is its fields.
            flags = [value.padding == "nan"]
            flags += [value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else []
            yield name, "*i8", value.base
            yield from ((name, "i64", number) for number in (*value.shape, *value.strides))
            yield from ((name, "i1", flag) for flag in flags)
        yield from ((name, "i32", size) for size in value.shape)
        yield from ((name, "i64", stride) for stride in value.strides)
    elif kind != "constexpr":
        yield name, kind, value


def _encode(name: str, descriptor: Any, layout: dict[str, Any]) -> bytes:
    corners = steps = None
    if layout.get("is_im2col"):
        corners = descriptor.pixel_box_lower_corner, descriptor.pixel_box_upper_corner
        steps = descriptor.element_strides
    shape = list(descriptor.shape)
    if layout["fp4_padded"]:
        shape[-1] *= 2
    rounds = getattr(descriptor, "round_f32_to_tf32", False)
    return tensor_map.TensorMap(
        None,
        layout["block_size"],
        swizzle=_SWIZZLE_BYTES[layout["swizzle"]],
        fill=descriptor.padding,
        steps=steps,
        im2col=corners,
        dtype="tfloat32" if rounds else tensor_map.ELEMENT_NAMES[layout["elem_type"]],
        shape=shape,
        strides=[stride * layout["elem_size"] for stride in descriptor.strides[:-1]],
    ).encode(_address(name, descriptor.base))


def _address(name: str, value: Any) -> int:
    if value is None or isinstance(value, numbers.Integral):
        return int(value or 0)
    address = value.data_ptr()
    if address and str(getattr(value, "device", "cuda")).partition(":")[0] != "cuda":
        if hasattr(value, "is_pinned") and value.is_pinned():
            raise NotImplementedError(f"{name} is pinned, which is not emulated for kernels")
        raise ValueError(f"Pointer argument cannot be accessed from Triton (cpu tensor?): {name}")
    return address


def _region(name: str, tensor: Any) -> Region:
    """So that findings say ``out[3, 16]``."""
    bits, shape, strides = 8 * tensor.dtype.itemsize, (*tensor.shape,), (*tensor.stride(),)
    return Region.of(HostArray(None, 0, "", bits, shape, strides), name, tensor.data_ptr())


def _pack(name: str, kind: str, value: Any, parameter: program.Parameter) -> bytes:
    if kind.startswith("*"):
        value = _address(name, value)
    elif kind in _FLOATS:
        with np.errstate(over="ignore"):
            value = _FLOATS[kind](value).tobytes()
    elif kind == "nvTmaDesc" and not isinstance(value, bytes):
        raise NotImplementedError(f"{name} is a raw tensor map, which is not emulated")
    return parameter.pack(value, name)
