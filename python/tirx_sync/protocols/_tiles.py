"""Slices of buffers, and their copies by TMA."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm.script.tirx import tile as Tx

from ..compiler import operands, swizzles
from ..compiler.expansion import BrokenRule, Expr


@dataclass(frozen=True)
class Tile:
    """A box of constant size in a buffer."""

    buffer: Any
    starts: tuple[Expr, ...]
    extents: tuple[int, ...]

    @staticmethod
    def of(name: str, value: Any, space: str) -> Tile:
        if tvm.tirx.is_buffer_var(value):
            buffer, axes = value, [(0, length) for length in value.shape]
        elif isinstance(value, tvm.ir.TensorRegion):
            buffer, axes = value.source, [(axis.min, axis.extent) for axis in value.region]
        else:
            buffer = None
        if buffer is None or not buffer.scope().startswith(space):
            raise BrokenRule(
                f"{name} must be a slice in {space} memory, got {operands.show(value)}"
            )
        simplify = tvm.sym.Analyzer().simplify
        extents = [operands.constant(simplify(tvm.tirx.convert(n))) or 0 for _, n in axes]
        if min(extents) < 1:
            raise BrokenRule(f"{name} must be of constant size, got {operands.show(value)}")
        return Tile(buffer, tuple(start for start, _ in axes), tuple(extents))

    @property
    def dtype(self) -> str:
        return str(self.buffer.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents, without those of one element."""
        return tuple(extent for extent in self.extents if extent > 1)

    @property
    def nbytes(self) -> int:
        return math.prod(self.extents) * operands.bits_of(self.dtype) // 8

    @property
    def ptr(self) -> Expr:
        return self.buffer.ptr_to(list(self.starts))

    def region(self) -> Any:
        axes = zip(self.starts, self.extents, strict=True)
        return self.buffer[tuple(slice(start, start + extent) for start, extent in axes)]

    def part(self, axis: int, index: Expr, count: int) -> Tile:
        """One of ``count`` equal parts, along that axis of ``shape``."""
        axis = [i for i, extent in enumerate(self.extents) if extent > 1][axis]
        starts, extents = list(self.starts), list(self.extents)
        extents[axis] //= count
        starts[axis] = starts[axis] + index * extents[axis]
        return replace(self, starts=tuple(starts), extents=tuple(extents))

    def is_contiguous(self) -> bool:
        first = next((i for i, extent in enumerate(self.extents) if extent > 1), len(self.extents))
        lengths = tuple(map(operands.constant, self.buffer.shape[first + 1 :]))
        layout = self.buffer.layout
        plain = not self.buffer.strides and (layout is None or layout.is_trivial())
        return plain and self.extents[first + 1 :] == lengths


def matching(dst: Any, dst_space: str, src: Any, src_space: str) -> tuple[Tile, Tile]:
    """The two ends of a copy."""
    ends = Tile.of("dst", dst, dst_space), Tile.of("src", src, src_space)
    if len({(end.shape, end.dtype) for end in ends}) > 1:
        found = " and ".join(f"{end.shape} of {end.dtype}" for end in ends)
        raise BrokenRule(f"dst and src must be of one shape and dtype, got {found}")
    return ends


def tma(dst: Tile, src: Tile, **options: Any) -> None:
    """Start the copy: a box for each span of the shared tile's swizzle."""
    shared = src if dst.buffer.scope() == "global" else dst
    span = 8 * swizzles.span_bytes(shared.buffer) // operands.bits_of(shared.dtype)
    boxes = shared.extents[-1] // span if span and shared.extents[-1] % span == 0 else 1
    for box in range(boxes):
        ends = (end.part(-1, box, boxes) if boxes > 1 else end for end in (dst, src))
        Tx.copy_async(*(end.region() for end in ends), **{"dispatch": "tma_explicit", **options})
