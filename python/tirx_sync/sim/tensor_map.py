"""Tensor maps for simulated TMA: what ``cuTensorMapEncodeTiled`` makes on a real GPU."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from .. import rules
from ..diagnostics import SyncError
from . import arrays

# In the order of the driver's CUtensorMapDataType: each type's number in ``tensormap.replace``, and
# its bits.
_ELEMENTS = {
    "uint8": (0, 8),
    "uint16": (1, 16),
    "uint32": (2, 32),
    "int32": (3, 32),
    "uint64": (4, 64),
    "int64": (5, 64),
    "float16": (6, 16),
    "float32": (7, 32),
    "float64": (9, 64),
    "bfloat16": (10, 16),
    "float32_ftz": (8, 32),
    "tfloat32": (11, 32),
    "tfloat32_ftz": (12, 32),
    "b4x16": (13, 4),
    "b4x16_p64": (14, 4),
    "b6x16_p32": (15, 6),
}
ELEMENT_NAMES = {number: name for name, (number, _) in _ELEMENTS.items()}
_PADDED = ("b4x16_p64", "b6x16_p32")
# The span and the atom in bytes, in the order of the driver's CUtensorMapSwizzle.
_SWIZZLES = [(0, 16), (32, 16), (64, 16), (128, 16), (128, 32), None, (128, 64)]
_ATOMICITY = {16: 0, 32: 1, 64: 3}
# The fields of ``struct TensorMap`` in src/tensor/tensor_map.h.
_LAYOUT = struct.Struct("<Q5I20s5B5B6B64x")
_MAX_RANK = 5
TVM_ENCODER = "runtime.cuTensorMapEncodeTiled"


@dataclass(frozen=True, eq=False)
class TensorMap:
    """An argument of :func:`run` or :func:`run_ptx`, for a parameter that is a tensor map.

    Dimensions are in NumPy's order, innermost last. The kernel's coordinates are in the reverse.

    Attributes
    ----------
    array
        The tensor: a NumPy array or a CPU torch tensor. Stores change it in place.
    box
        The elements that one copy covers in each dimension.
    swizzle
        The swizzle's span in bytes: 0, 32, 64 or 128.
    swizzle_atom
        The bytes that stay together: 16, or with a span of 128 also 32 or 64.
    fill
        What a load gives outside the tensor.
    steps
        Take every n-th element of the box in each dimension. The innermost is always 1.
    dtype
        Overrides the array's type. It may also be ``"tfloat32"``, which rounds on loading, or one
        of the packed types ``"b4x16"``, ``"b4x16_p64"`` and ``"b6x16_p32"``.
    shape, strides
        Override the array's own. Strides are in bytes, for all dimensions but the innermost.

    Examples
    --------
    >>> a = np.zeros((256, 512), np.float16)
    >>> sim.run_ptx(ptx, sim.TensorMap(a, box=(128, 64), swizzle=128), grid=1, block=128)
    """

    array: Any
    box: Sequence[int]
    _: KW_ONLY
    swizzle: int = 0
    swizzle_atom: int = 16
    fill: Literal["zero", "nan"] = "zero"
    steps: Sequence[int] | None = None
    dtype: str | None = None
    shape: Sequence[int] | None = None
    strides: Sequence[int] | None = None

    def encode(self, address: int) -> bytes:
        """The 128 bytes, for a map kept in memory. ``address`` is from :meth:`Machine.address`."""
        dtype = _element_name(self.dtype or self.array.dtype)
        bits = _ELEMENTS[dtype][1]
        shape, strides = self._geometry(bits)
        rank = len(shape)
        _require(1 <= rank <= _MAX_RANK, f"it needs 1 to {_MAX_RANK} dimensions, not {rank}")
        steps = [1] * rank if self.steps is None else self.steps
        padded = dtype in _PADDED
        align = 32 if padded else 16
        _require_each("size", shape, rank, 1, 2**32)
        _require_each("box size", self.box, rank, 1, 256)
        _require_each("step", steps, rank, 1, 8)
        _require_each("stride", strides, rank - 1, 0, 2**40 - 1, multiple=align)
        _require(address % align == 0, f"the tensor's address must be a multiple of {align} bytes")
        _require(
            not padded or (self.box[-1] == 128 and shape[-1] % 128 == 0),
            f"{dtype} needs an innermost box size of 128 and a size that is a multiple of it",
        )
        self._check_rows(self.box[-1] * (8 if padded else bits) / 8)
        _require(self.fill in ("zero", "nan"), f"fill must be 'zero' or 'nan', not {self.fill!r}")
        _require(self.fill == "zero" or "float" in dtype, f"{dtype} has no NaN to fill with")

        def less_one(sizes: Sequence[int]) -> list[int]:
            return [size - 1 for size in reversed(sizes)] + [0] * (_MAX_RANK - rank)

        return _LAYOUT.pack(
            address,
            *less_one(shape),
            b"".join(int(stride).to_bytes(5, "little") for stride in reversed(strides)),
            *less_one(self.box),
            *less_one(steps),
            rank - 1,
            _ELEMENTS[dtype][0],
            0,
            _SWIZZLES.index((self.swizzle, 16)),
            _ATOMICITY[self.swizzle_atom],
            self.fill == "nan",
        )

    def _geometry(self, bits: int) -> tuple[Sequence[int], Sequence[int]]:
        if self.shape is not None:
            return self.shape, self.strides or _dense_strides(self.shape, bits)
        view = arrays.view(self.array, "a tensor map's array")
        _require(view.strides[-1:] == (1,), "the array's last dimension must be contiguous")
        shape = [*view.shape[:-1], view.shape[-1] * view.item_bits // bits]
        return shape, self.strides or [step * view.item_bits // 8 for step in view.strides[:-1]]

    def _check_rows(self, width: float) -> None:
        _require(
            (self.swizzle, self.swizzle_atom) in _SWIZZLES,
            f"there is no swizzle of {self.swizzle} bytes with atoms of {self.swizzle_atom}",
        )
        _require(width % 16 == 0, f"a row of the box is {width:g} bytes, not a multiple of 16")
        _require(
            width <= (self.swizzle or width),
            f"a row of the box is {width:g} bytes, more than the swizzle's {self.swizzle}",
        )


def encode_tiled(
    dtype: object,
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    steps: Sequence[int],
    interleave: int,
    swizzle_mode: int,
    fill: int,
) -> bytes:
    """``cuTensorMapEncodeTiled``: its numbers for the modes, and dimensions innermost first.

    ``dtype`` is the driver's number for a type, or a name.
    """
    _require(interleave == 0, "interleaved layouts are not modelled")
    swizzle = _SWIZZLES[swizzle_mode] if 0 <= swizzle_mode < len(_SWIZZLES) else None
    if swizzle is None:
        raise _error(f"swizzle mode {swizzle_mode} is not modelled")
    if isinstance(dtype, int):
        _require(0 <= dtype < len(_ELEMENTS), f"there is no data type {dtype}")
        dtype = list(_ELEMENTS)[dtype]
    return TensorMap(
        None,
        box[::-1],
        swizzle=swizzle[0],
        swizzle_atom=swizzle[1],
        fill="nan" if fill else "zero",
        steps=steps[::-1],
        dtype=str(dtype),
        shape=shape[::-1],
        strides=strides[::-1],
    ).encode(address)


def encode_for_tvm(out: Any, dtype: object, rank: int, tensor: Any, *numbers: int) -> None:
    """TVM's ``runtime.cuTensorMapEncodeTiled``. ``out`` and ``tensor`` are ``c_void_p``."""
    try:
        _require(bool(out and tensor), "neither the map nor the tensor may be a null pointer")
        _require(1 <= rank <= _MAX_RANK, f"it needs 1 to {_MAX_RANK} dimensions, not {rank}")
        _require(
            len(numbers) - 4 * rank in (3, 4),
            f"{rank} dimensions take {4 * rank + 3} numbers after the address, not {len(numbers)}",
        )
        rest = iter(numbers)
        shape, strides, box, steps = (
            [next(rest) for _ in range(count)] for count in (rank, rank - 1, rank, rank)
        )
        interleave, swizzle, _l2_promotion, fill, *forced = rest
        _require(steps[0] == 1, f"the innermost step must be 1, not {steps[0]}")
        if forced and forced[0] != -1:
            dtype = int(forced[0])
        encoded = encode_tiled(
            dtype, tensor.value, shape, strides, box, steps, interleave, swizzle, fill
        )
    except SyncError as error:
        raise _tvm_error()(*error.findings) from None
    ctypes.memmove(out, encoded, len(encoded))


@functools.cache
def _tvm_error() -> type[SyncError]:
    """A ``SyncError`` that is also what TVM raises for a tensor map that it refuses."""
    from tvm.error import InternalError

    return type("SyncError", (SyncError, InternalError), {"__module__": SyncError.__module__})


def _element_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    if name in ("int8", "bool") or name.startswith("float8"):
        return "uint8"
    name = {"int16": "uint16", "float4_e2m1fn": "b4x16_p64"}.get(name, name)
    _require(name in _ELEMENTS, f"its type must be one of {', '.join(_ELEMENTS)}, not {name}")
    return name


def _dense_strides(shape: Sequence[int], bits: int) -> list[int]:
    strides: list[int] = []
    for size in reversed(shape[1:]):
        strides.insert(0, size * strides[0] if strides else size * bits // 8)
    return strides


def _require_each(
    what: str, values: Sequence[int], count: int, low: int, high: int, multiple: int = 1
) -> None:
    _require(len(values) == count, f"it needs {count} {what}s, not {len(values)}")
    for value in values:
        _require(low <= value <= high, f"a {what} must be from {low} to {high}, not {value}")
        _require(value % multiple == 0, f"a {what} must be a multiple of {multiple}, not {value}")


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise _error(rule)


def _error(rule: str) -> SyncError:
    return SyncError(rules.finding("tensor-map", f"invalid tensor map: {rule}"))
