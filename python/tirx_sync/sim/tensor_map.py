"""Tensor maps for simulated TMA: what the driver's encoders make on a real GPU."""

from __future__ import annotations

import ctypes
import functools
import math
import operator
import struct
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from .. import rules
from ..diagnostics import SyncError
from .core import arrays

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
_INTERLEAVES = [0, 16, 32]  # The bytes of a slice, in the order of CUtensorMapInterleave.
# The span and the atom in bytes, in the order of the driver's CUtensorMapSwizzle.
_SWIZZLES = [(0, 16), (32, 16), (64, 16), (128, 16), (128, 32), None, (128, 64)]
_ATOMICITY = {16: 0, 32: 1, 64: 3}
# The hardware's layout: the address, the modes, the strides' low words and their high nibbles, the
# sizes, the steps, the box, the pixels, the box's bytes and the swizzle's period. The simulator
# reads it in src/runtime/tensor_map.cc.
_LAYOUT = struct.Struct("<QI4II5IHxBIII4xI52x")
_TF32, _PACKED = 11, 13  # The first of these types' numbers.
_MAX_RANK = 5
_MAX_BOX_BYTES = 228 << 10
_TVM_TYPES = (
    *("int8", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "bfloat16"),
    *("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"),
)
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
        The elements that one copy covers in each dimension. With ``im2col``, it is
        ``(pixels, channels)``.
    swizzle
        The swizzle's span in bytes: 0, 32, 64 or 128.
    swizzle_atom
        The bytes that stay together: 16, or with a span of 128 also 32 or 64.
    fill
        What a load gives outside the tensor.
    steps
        Take every n-th element of the box in each dimension. The innermost must be 1,
        unless the tensor is interleaved.
    dtype
        Overrides the array's type. It may also be ``"tfloat32"``, which rounds on loading, or one
        of the packed types ``"b4x16"``, ``"b4x16_p64"`` and ``"b6x16_p32"``.
    shape, strides
        Override the array's own. Strides are in bytes, for all dimensions but the innermost.
    im2col
        Makes a map for the im2col modes, of an NWC, NHWC or NDHWC tensor. It is the bounding box's
        ``(lower, upper)`` corners, each with one number for each of D, H and W: the filter's base
        goes from ``lower`` to ``size - 1 + upper``.
    interleave
        16 or 32, for an array of shape ``(N, slices, ..., W, channels)`` whose last dimension is a
        slice of that many bytes. ``box``, ``steps``, ``shape``, ``strides`` and the kernel's
        coordinates leave that dimension out. A copy moves one slice of each pixel, whatever ``box``
        says of slices or channels.

    Examples
    --------
    >>> a = np.zeros((256, 512), np.float16)
    >>> sim.run_ptx(ptx, sim.TensorMap(a, box=(128, 64), swizzle=128), grid=1, block=128)

    For a 3 by 3 convolution with a padding of 1:

    >>> images = np.zeros((8, 56, 56, 64), np.float16)
    >>> sim.TensorMap(images, box=(128, 64), im2col=((-1, -1), (-1, -1)))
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
    im2col: tuple[Sequence[int], Sequence[int]] | None = None
    interleave: int = 0

    def __post_init__(self) -> None:
        for name in ("box", "steps", "shape", "strides"):
            if name == "box" or getattr(self, name) is not None:
                object.__setattr__(self, name, _integers(name, getattr(self, name)))
        if self.im2col is not None:
            is_pair = hasattr(self.im2col, "__len__") and len(self.im2col) == 2
            _require(is_pair, f"im2col must be (lower, upper), not {self.im2col!r}")
            corners = tuple(_integers("an im2col corner", corner) for corner in self.im2col)
            object.__setattr__(self, "im2col", corners)

    def encode(self, address: int) -> bytes:
        """The 128 bytes, for a map kept in memory. ``address`` is from :meth:`Machine.address`."""
        return self._encode(address, l2_promotion=0)

    def _encode(self, address: int, l2_promotion: int) -> bytes:
        dtype = _element_name(self.dtype or self.array.dtype)
        _require(
            self.interleave in _INTERLEAVES,
            f"interleave must be 0, 16 or 32, not {self.interleave}",
        )
        shape, strides = self._geometry(_ELEMENTS[dtype][1])
        rank, least = len(shape), 3 if self.interleave or self.im2col is not None else 1
        _require(
            least <= rank <= _MAX_RANK, f"it needs {least} to {_MAX_RANK} dimensions, not {rank}"
        )
        steps = [1] * rank if self.steps is None else self.steps
        align = 32 if dtype in _PADDED or self.interleave == 32 else 16
        _require_each("size", shape, rank, 1, 2**32)
        _require_each("step", steps, rank, 1, 8)
        _require(
            bool(self.interleave) or steps[-1] == 1,
            f"the innermost step must be 1, not {steps[-1]}",
        )
        _require_each("stride", strides, rank - 1, 0, 2**40 - 1, multiple=align)
        _require(address % align == 0, f"the tensor's address must be a multiple of {align} bytes")
        if self.im2col is None:
            _require_each("box size", self.box, rank, 1, 256)
            extents = list(zip(self.box, steps, strict=True))
            elements = math.prod(-(-size // step) for size, step in extents)
            whole_steps = math.prod(size // step for size, step in extents)
            outer, pixels = _pack([size - 1 for size in self.box[:-1]], 8), 1
        else:
            outer, pixels = self._corners(*self.im2col, shape), self.box[0]
            elements = whole_steps = math.prod(self.box)
        self._check_packing(dtype, shape[-1])
        bits = 8 if dtype in _PADDED else _ELEMENTS[dtype][1]
        self._check_box(bits, elements)
        _require(self.fill in ("zero", "nan"), f"fill must be 'zero' or 'nan', not {self.fill!r}")
        _require(self.fill == "zero" or "float" in dtype, f"{dtype} has no NaN to fill with")
        modes = (
            (self.im2col is not None)
            | rank - 1 << 4
            | _type_bits(_ELEMENTS[dtype][0])
            | _INTERLEAVES.index(self.interleave) << 11
            | _SWIZZLES.index((self.swizzle, 16)) << 13
            | (self.fill == "nan") << 15
            | l2_promotion << 17
            | _ATOMICITY[self.swizzle_atom] << 19
        )
        return _LAYOUT.pack(
            address,
            modes,
            *_innermost_first([int(stride) // 16 % 2**32 for stride in strides], _MAX_RANK - 1),
            _pack([int(stride) >> 36 for stride in strides], 4),
            *_innermost_first([size - 1 for size in shape], _MAX_RANK),
            _pack([step - 1 for step in steps], 3),
            self.box[-1] - 1,
            outer,
            pixels - 1,
            whole_steps * bits // 8,
            8 * self.swizzle or 16,
        )

    def _geometry(self, bits: int) -> tuple[Sequence[int], Sequence[int]]:
        if self.shape is not None:
            dense = _dense_strides(self.shape, 8 * self.interleave or bits)
            return self.shape, self.strides or dense
        view = arrays.view(self.array, "a tensor map's array")
        _require(view.strides[-1:] == (1,), "the array's last dimension must be contiguous")
        shape = [*view.shape[:-1], view.shape[-1] * view.item_bits // bits]
        strides = [step * view.item_bits // 8 for step in view.strides[:-1]]
        if self.interleave:
            _require(
                shape.pop() * bits == 8 * self.interleave and strides[-1:] == [self.interleave],
                f"the array's last two dimensions must be adjacent slices of {self.interleave} "
                f"bytes, and its shape is {tuple(view.shape)}",
            )
            strides.pop()
        return shape, self.strides or strides

    def _corners(self, lower: Sequence[int], upper: Sequence[int], shape: Sequence[int]) -> int:
        _require(len(self.box) == 2, f"an im2col box is (pixels, channels), not {tuple(self.box)}")
        _require_each("pixel count", self.box[:1], 1, 1, 1024)
        _require_each("channel count", self.box[1:], 1, 1, 256)
        sizes = shape[2:] if self.interleave else shape[1:-1]
        width = 16 // len(sizes)
        limit = 2 ** (width - 1)
        _require_each("lower corner offset", lower, len(sizes), -limit, limit - 1)
        _require_each("upper corner offset", upper, len(sizes), -limit, limit - 1)
        for size, low, high in zip(sizes, lower, upper, strict=True):
            _require(
                low < size + high,
                f"the corners {low} and {high} leave nothing of a dimension of size {size}",
            )
        return _pack(lower, width) | _pack(upper, width) << 16

    def _check_packing(self, dtype: str, size: int) -> None:
        _require(
            dtype != "b4x16" or size % 2 == 0, f"{dtype} needs an even innermost size, not {size}"
        )
        if dtype not in _PADDED:
            return
        _require(
            self.box[-1] == 128 and size % 128 == 0,
            f"{dtype} needs an innermost box size of 128 and a size that is a multiple of it",
        )
        _require(
            dtype != "b4x16_p64" or self.swizzle_atom != 64,
            f"{dtype} cannot have swizzle atoms of 64 bytes",
        )
        _require(not self.interleave, f"an interleaved tensor of {dtype} is not supported")

    def _check_box(self, bits: int, elements: int) -> None:
        _require(
            (self.swizzle, self.swizzle_atom) in _SWIZZLES,
            f"there is no swizzle of {self.swizzle} bytes with atoms of {self.swizzle_atom}",
        )
        _require(
            self.interleave != 32 or self.swizzle == 32,
            f"slices of 32 bytes need a swizzle of 32, not {self.swizzle}",
        )
        # The driver asks this of interleaved maps too, though cuda.h does not.
        width = self.box[-1] * bits / 8
        _require(width % 16 == 0, f"a row of the box is {width:g} bytes, not a multiple of 16")
        _require(
            bool(self.interleave) or width <= (self.swizzle or width),
            f"a row of the box is {width:g} bytes, more than the swizzle's {self.swizzle}",
        )
        _require(
            elements * bits // 8 <= _MAX_BOX_BYTES,
            f"the box is {elements * bits // 8} bytes, more than an SM's {_MAX_BOX_BYTES}",
        )


def encode_for_driver(
    dtype: object,
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    steps: Sequence[int],
    modes: Sequence[int],
    corners: tuple[Sequence[int], Sequence[int]] | None = None,
) -> bytes:
    """``cuTensorMapEncodeTiled``, or with ``corners`` ``cuTensorMapEncodeIm2col``.

    Dimensions are innermost first. ``dtype`` is the driver's number for a type, or a name.
    ``modes`` has its numbers for the interleave, the swizzle, the L2 promotion and the fill.
    """
    interleave, swizzle_mode, l2_promotion, fill = modes
    for what, number, count in (
        ("interleave", interleave, len(_INTERLEAVES)),
        ("swizzle", swizzle_mode, len(_SWIZZLES)),
        ("L2 promotion", l2_promotion, 4),
        ("fill", fill, 2),
    ):
        _require(0 <= number < count, f"there is no {what} mode {number}")
    swizzle = _SWIZZLES[swizzle_mode]
    if swizzle is None:
        raise invalid(f"swizzle mode {swizzle_mode} is not modelled")
    return TensorMap(
        None,
        box[::-1],
        swizzle=swizzle[0],
        swizzle_atom=swizzle[1],
        fill="nan" if fill else "zero",
        steps=steps[::-1],
        dtype=_driver_type(dtype) if isinstance(dtype, int) else str(dtype),
        shape=shape[::-1],
        strides=strides[::-1],
        im2col=corners and (corners[0][::-1], corners[1][::-1]),
        interleave=_INTERLEAVES[interleave],
    )._encode(address, l2_promotion)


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
        modes = [next(rest) for _ in range(4)]
        # TVM asks this of interleaved maps too.
        _require(steps[0] == 1, f"the innermost step must be 1, not {steps[0]}")
        forced = int(next(rest, -1))
        _require(str(dtype) in _TVM_TYPES, f"TVM encodes {', '.join(_TVM_TYPES)}, not {dtype}")
        if forced != -1:
            dtype = _forced_type(str(dtype), _driver_type(forced))
        encoded = encode_for_driver(dtype, tensor.value, shape, strides, box, steps, modes)
    except SyncError as error:
        raise tvm_error()(*error.findings) from None
    ctypes.memmove(out, encoded, len(encoded))


def _forced_type(stored: str, forced: str) -> str:
    """TVM lets a map round float32 to tfloat32, or unpack bytes, and nothing else."""
    if forced == "tfloat32":
        _require(stored == "float32", f"only float32 can be forced to tfloat32, not {stored}")
    else:
        _require(
            _ELEMENTS[forced][1] < 8,
            f"a forced type must be tfloat32 or a packed one, not {forced}",
        )
        _require(
            stored in ("int8", "uint8", "float4_e2m1fn"),
            f"only int8, uint8 and float4_e2m1fn can be forced to {forced}, not {stored}",
        )
    return forced


def _driver_type(number: int) -> str:
    _require(0 <= number < len(_ELEMENTS), f"there is no data type {number}")
    return list(_ELEMENTS)[number]


@functools.cache
def tvm_error() -> type[SyncError]:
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


def _integers(what: str, values: Any) -> tuple[int, ...]:
    """As Python's own integers, whose products do not overflow as NumPy's do."""
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise invalid(f"{what} must be a sequence of integers, not {values!r}") from None


def _innermost_first(values: Sequence[int], count: int) -> list[int]:
    return [*reversed(values), *[0] * (count - len(values))]


def _pack(values: Sequence[int], width: int) -> int:
    """The low ``width`` bits of each value, with the innermost dimension's lowest."""
    return sum(value % 2**width << i * width for i, value in enumerate(reversed(values)))


def _type_bits(number: int) -> int:
    """The hardware counts a tf32 type as its f32 type, and has a bit that rounds."""
    if number < _TF32:
        return number << 7
    return number - 2 << 7 if number >= _PACKED else number - 4 << 7 | 1 << 16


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
        raise invalid(rule)


def invalid(rule: str) -> SyncError:
    return SyncError(rules.finding("tensor-map", f"invalid tensor map: {rule}"))
