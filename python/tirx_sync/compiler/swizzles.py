"""What a buffer's layout says to TMA and to an MMA's descriptor."""

from __future__ import annotations

from typing import Any

import tvm
from tvm.backend.cuda.tile_primitive.tma_utils import mma_shared_layout
from tvm.tirx.layout import ComposeLayout

from .expansion import BrokenRule
from .operands import bits_of, constant, show

_UNIT = 16  # The bytes that a swizzle moves together, and the unit of a descriptor's offsets.
_ROWS = 8  # In one period of a swizzle, and in one core matrix.
_LEAST_K = 32  # The bytes of a row that one MMA reads.
_FIX = "allocate the tile with pool.alloc_tcgen05_mma_AB, or give ldo, sdo and swizzle"


def mode(buffer: Any) -> int:
    """0 for no swizzle, or 1, 2 or 3 for one of 32, 64 or 128 bytes."""
    layout = buffer.layout
    if not isinstance(layout, ComposeLayout) or not layout.swizzle_len:
        return 0
    unit = (bits_of(str(buffer.dtype)) << int(layout.per_element)) // 8
    if (unit, layout.atom_len) != (_UNIT, 3) or layout.swizzle_len > 3 or not layout.swizzle_inner:
        raise BrokenRule(f"{show(buffer)} has a swizzle that the hardware lacks", fix=_FIX)
    return int(layout.swizzle_len)


def span_bytes(buffer: Any) -> int:
    """The bytes of a row that the swizzle permutes, or 0."""
    return mode(buffer) and _UNIT << mode(buffer)


def layout(dtype: str, span: int, shape: tuple[int, ...]) -> Any:
    """The layout of a buffer whose swizzle permutes ``span`` bytes of a row: 32, 64 or 128."""
    return mma_shared_layout(dtype, (span // _UNIT).bit_length() - 1, shape)


def descriptor_fields(element: tvm.ir.TensorLoad, transposed: bool) -> tuple[int, int, int]:
    """``ldo``, ``sdo`` and ``swizzle`` of the tile that starts at ``element``."""
    buffer, swizzle = element.source, mode(element.source)
    shape, bits = [constant(length) or 0 for length in buffer.shape], bits_of(str(buffer.dtype))
    if len(shape) < 2 or not all(shape) or buffer.layout is None:
        raise BrokenRule(f"{show(buffer)} must have rows and a layout", fix=_FIX)
    layout = getattr(buffer.layout, "tile_layout", buffer.layout)

    def offset(row: int, column: int) -> int:
        if row >= shape[-2] or column >= shape[-1]:
            return _UNIT  # An MMA never goes there.
        place = layout.apply(*[0] * (len(shape) - 2), row, column, shape=shape)["m"]
        return int(tvm.sym.Analyzer().simplify(place)) * bits // 8

    if (pitch := offset(1, 0)) != (span := _UNIT << swizzle):
        kind = f"a swizzle of {span} bytes" if swizzle else "no swizzle"
        raise BrokenRule(
            f"with {kind}, an MMA needs rows {span} bytes apart, and {show(buffer)} has {pitch}",
            fix=_FIX,
        )
    if (row := constant(element.indices[-2]) or 0) % _ROWS:
        raise BrokenRule(f"an MMA's tile must start at a multiple of {_ROWS} rows, got {row}")
    start = (constant(element.indices[-1]) or 0) * bits // 8
    if start % _UNIT or (swizzle and not transposed and start % span + _LEAST_K > span):
        raise BrokenRule(
            f"an MMA's tile must start at a multiple of {_UNIT} bytes, and its {_LEAST_K} bytes of "
            f"K must lie in one swizzle span, got byte {start} of a row"
        )
    across, down = offset(0, 8 * span // bits) // _UNIT, offset(_ROWS, 0) // _UNIT
    return (down, across, swizzle) if transposed and not swizzle else (across, down, swizzle)
