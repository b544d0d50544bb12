"""What the loads, stores and atomics that name their PTX type have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from tvm import tirx

from ..arch import SM70, SM90, SM100
from ..compiler.expansion import BrokenRule, Expr, asm, dotted, require
from ..compiler.operands import (
    address,
    bits_of,
    choice,
    dtype_of,
    integer,
    is_integer,
    registers_at,
    show,
)

Space = Literal["global", "shared", "shared::cta", "shared::cluster"]
Vector = Literal["", "v2", "v4", "v8"]

DTYPES = {
    **{
        f"{letter}{bits}": f"{stem}{bits}"
        for bits in (8, 16, 32, 64)
        for letter, stem in (("b", "uint"), ("u", "uint"), ("s", "int"))
    },
    "f32": "float32",
    "f64": "float64",
}
"""The dtype of each PTX type."""

_L1 = ("", "L1::no_allocate", *(f"L1::evict_{x}" for x in ("normal", "unchanged", "first", "last")))
_L2 = ("", *(f"L2::evict_{x}" for x in ("normal", "first", "last")))


def dtype_for(ptx_type: str) -> str:
    return DTYPES[choice("ptx_type", ptx_type, DTYPES)]


def located(name: str, pointer: Expr, space: str) -> Expr:
    """The address operand of an access to ``space``."""
    choice("space", space, ("global", "shared", "shared::cta", "shared::cluster"))
    if space == "global":
        return address(name, pointer, "global").expr
    if space == "shared::cluster":
        require(SM90, "space='shared::cluster'")
    return address(name, pointer, "shared").shared


def evictions(l1_evict: str, l2_evict: str) -> str:
    if chosen := dotted(choice("l1_evict", l1_evict, _L1), choice("l2_evict", l2_evict, _L2)):
        require(SM70, "an eviction priority")
    return chosen


def lanes(vec: str, dtype: str) -> int:
    count = int(choice("vec", vec, ("", "v2", "v4", "v8"))[1:] or 1)
    if count * bits_of(dtype) > 128:
        require(SM100, "an access of 32 bytes")
    return count


def operand(name: str, value: Expr, ptx_type: str) -> Expr:
    """``value`` for an instruction of ``ptx_type``. Integers convert, and bits may be a float's."""
    given, dtype = dtype_of(value), dtype_for(ptx_type)
    if is_integer(dtype) and (given is None or is_integer(given)):
        return integer(name, value, dtype)
    if given is None and isinstance(value, int | float):
        return tirx.const(float(value), dtype)
    if given != dtype and not (given and _is_bits_of(ptx_type, given)):
        raise BrokenRule(f"{name} must be {dtype}, like ptx_type, got {show(value)}")
    return value


def _is_bits_of(ptx_type: str, dtype: str) -> bool:
    return ptx_type == f"b{bits_of(dtype)}" and dtype.startswith(("float", "bfloat"))


def elements(name: str, where: Any, dtype: str, count: int) -> list[Expr]:
    """``count`` local elements of ``dtype``: in a row from one pointer, or one at each pointer."""
    if not isinstance(where, tuple):
        return registers_at(name, where, count * bits_of(dtype)).words(dtype)
    if len(where) != count:
        raise BrokenRule(f"{name} must be one pointer or {count}, got {len(where)}")
    return [word for each in where for word in elements(name, each, dtype, 1)]


def returned(opcode: str, template: str, inputs: Sequence[Expr], wanted: str) -> Expr:
    """The result of ``opcode``, which ends in its PTX type, as an expression of ``wanted``."""
    ptx_type = opcode.rpartition(".")[2]
    dtype = DTYPES[ptx_type]
    widens = is_integer(wanted) and is_integer(dtype) and bits_of(wanted) >= bits_of(dtype)
    if not (widens or wanted == dtype or _is_bits_of(ptx_type, wanted)):
        raise BrokenRule(f"return_type must hold the {dtype} that is loaded, got {wanted!r}")
    # No cast here changes a sign, because TVM takes whatever was unsigned to stay so.
    if bits_of(wanted) == bits_of(dtype) >= 32:
        return asm(opcode, template, *inputs, returns=wanted)
    word = asm(opcode, template, *inputs, returns="uint32" if dtype[0] == "u" else "int32")
    if bits_of(wanted) > bits_of(dtype) or wanted == dtype:
        return word.astype(wanted)
    return tirx.reinterpret(wanted, word.astype(dtype))
