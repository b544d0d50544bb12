"""The driver's encoders of tensor maps."""

from __future__ import annotations

import ctypes
import dataclasses
from typing import Any

from .....diagnostics import SyncError
from .... import tensor_map
from ..errors import CudaError, require
from ..session import Session
from ..signatures import function

_TENSOR = "out CUtensorMap to, int dtype, int rank, address, u64[] shape, u64[] strides"
_PIXELS = "i32[] lower, i32[] upper, int channels, int pixels"
_MODES = "u32[] steps, int interleave, int swizzle, int promotion, int fill"


def _read(kind: Any, address: int, count: int) -> list[int]:
    return list((kind * count).from_address(address)) if address and count > 0 else []


@function(
    f"cuTensorMapEncodeTiled({_TENSOR}, u32[] box, {_MODES})",
    f"cuTensorMapEncodeIm2col({_TENSOR}, {_PIXELS}, {_MODES})",
)
def encode(
    cuda: Session,
    to: int,
    dtype: int,
    rank: int,
    address: int,
    shape: int,
    strides: int,
    steps: int,
    interleave: int,
    swizzle: int,
    promotion: int,
    fill: int,
    box: int | None = None,
    lower: int = 0,
    upper: int = 0,
    channels: int = 0,
    pixels: int = 0,
) -> None:
    require(to and 1 <= rank <= 5, f"a tensor map has 1 to 5 dimensions, not {rank}")
    require(strides, "the strides must not be null, even for one dimension")
    corners = _read(ctypes.c_int32, lower, rank - 2), _read(ctypes.c_int32, upper, rank - 2)
    try:
        encoded = tensor_map.encode_for_driver(
            dtype,
            address,
            _read(ctypes.c_uint64, shape, rank),
            _read(ctypes.c_uint64, strides, rank - 1),
            [channels, pixels] if box is None else _read(ctypes.c_uint32, box, rank),
            _read(ctypes.c_uint32, steps, rank),
            (interleave, swizzle, promotion, fill),
            corners if box is None else None,
        )
    except SyncError as error:
        finding = dataclasses.replace(error.findings[0], location=cuda.locate())
        raise CudaError("InvalidValue", finding.message, finding) from None
    ctypes.memmove(to, encoded, len(encoded))


@function("cuTensorMapReplaceAddress(to, address)")
def replace_address(cuda: Session, to: int, address: int) -> None:
    require(to and address % 16 == 0, f"the address {address:#x} is not a multiple of 16")
    ctypes.c_uint64.from_address(to).value = address
