"""The kinds of ``tcgen05.mma``: which dtypes each multiplies, and in which shapes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..compiler.expansion import BrokenRule
from ..compiler.operands import choice, integer

DTYPE_ALIASES = {"tensor_float32": "tf32", "float8_e4m3": "float8_e4m3fn"}

# Each dtype maps to its code in the instruction descriptor.
_ACCUMULATORS = {"float16": 0, "float32": 1, "int32": 2}
_NARROW = {
    "float8_e4m3fn": 0,
    "float8_e5m2": 1,
    "float6_e2m3fn": 3,
    "float6_e3m2fn": 4,
    "float4_e2m1fn": 5,
}
_SCALES = {"float8_e4m3fn": 0, "float8_e8m0fnu": 1}


@dataclass(frozen=True)
class Kind:
    name: str
    inputs: Mapping[str, int]
    outputs: tuple[str, ...]
    k: int  # Of a dense MMA. A sparse one has twice as much.
    scale: str | None = None
    block: int = 0  # How many elements share a scale.


_KINDS = (
    Kind("f16", {"float16": 0}, ("float32", "float16"), 16),
    Kind("f16", {"bfloat16": 1}, ("float32",), 16),
    Kind("tf32", {"tf32": 2}, ("float32",), 8),
    Kind("f8f6f4", _NARROW, ("float32", "float16"), 32),
    Kind("i8", {"uint8": 0, "int8": 1}, ("int32",), 32),
    Kind("mxf4", {"float4_e2m1fn": 1}, ("float32",), 64, "float8_e8m0fnu", 32),
    Kind("mxf4nvf4", {"float4_e2m1fn": 1}, ("float32",), 64, "float8_e4m3fn", 16),
    Kind("mxf8f6f4", _NARROW, ("float32",), 32, "float8_e8m0fnu", 32),
)


@dataclass(frozen=True)
class Types:
    """An MMA's checked dtypes."""

    kind: Kind
    d: str
    a: str
    b: str

    @staticmethod
    def parse(d: str, a: str, b: str, scales: tuple[str, str] | None = None) -> Types:
        d, a, b = (DTYPE_ALIASES.get(name, name) for name in (d, a, b))
        scale = None
        if scales is not None:
            sfa, sfb = (DTYPE_ALIASES.get(name, name) for name in scales)
            scale = choice("sfa_dtype", sfa, _SCALES)
            choice("sfb_dtype, like sfa_dtype,", sfb, (scale,))
        kinds = [kind for kind in _KINDS if kind.scale == scale]
        choice("a_dtype", a, dict.fromkeys(name for kind in kinds for name in kind.inputs))
        kinds = [kind for kind in kinds if a in kind.inputs]
        choice(f"b_dtype beside {a}", b, dict.fromkeys(n for kind in kinds for n in kind.inputs))
        kind = next(kind for kind in kinds if b in kind.inputs)
        return Types(kind, choice(f"d_dtype for {a} inputs", d, kind.outputs), a, b)

    @property
    def descriptor_bits(self) -> int:
        inputs = self.kind.inputs[self.a] << 7 | self.kind.inputs[self.b] << 10
        scale = self.kind.scale
        return inputs | (_SCALES[scale] << 23 if scale else _ACCUMULATORS[self.d] << 4)


def _shapes(
    kind: Kind, pair: bool, sparse: bool, stationary: bool
) -> tuple[Collection[int], Collection[int]]:
    """The values of M and of N."""
    if stationary:
        return (32, 64, 128), (64, 128) if sparse else (64, 128, 256)
    if pair:
        step = 32 if kind.name == "i8" else 16
        return (256,) if kind.scale and sparse else (128, 256), range(step, 257, step)
    widths = (8, 16, 24, *range(32, 257, 16)) if kind.name == "i8" else range(8, 257, 8)
    return (128,) if kind.scale else (64, 128), widths


def check_shape(
    kind: Kind, m: int, n: int, k: int, *, cta_group: int, sparse: bool, stationary: bool = False
) -> None:
    if stationary and cta_group != 1:
        raise BrokenRule(f"a weight-stationary MMA runs on one CTA, got a group of {cta_group}")
    heights, widths = _shapes(kind, cta_group == 2, sparse, stationary)
    traits = "sparse " * sparse + "weight-stationary " * stationary
    mma = f"a {traits}kind::{kind.name} MMA with cta_group {cta_group}"
    choice(f"M of {mma}", m, heights, "mma-shape")
    choice(f"K of {mma}", k, (kind.k * (2 if sparse else 1),), "mma-shape")
    integer(f"N of {mma}", n, "int32", widths, "mma-shape")
    choice("N", n, widths, "mma-shape")  # It must also be a constant.


def check_transposed_b(dtype: str, n: int, cta_group: int) -> None:
    """Each CTA holds whole 16-byte rows of an MN-major B."""
    if dtype.startswith(("float8", "int8", "uint8")):
        step, mma = 16 * cta_group, f"an MMA with cta_group {cta_group} and a transposed 8-bit B"
        integer(f"N of {mma}", n, "int32", range(step, 257, step), "mma-shape")
