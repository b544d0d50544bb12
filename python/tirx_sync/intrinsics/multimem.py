"""``T.ptx.multimem``: accesses through a multicast address, which reach every GPU's copy."""

from __future__ import annotations

from typing import Literal

from ..arch import MULTIMEM_FP8, SM90
from ..compiler.expansion import BrokenRule, Code, Expr, asm, dotted, ptx, require
from ..compiler.operands import (
    Address,
    address,
    choice,
    element_dtype,
    guard,
    is_integer,
    registers,
    same_dtype,
    values,
)
from ..compiler.registry import intrinsic
from .forms import FP8, HALVES, INTEGER_OPS, PTX_TYPES, Form, form, lengths, merged, vector_of
from .ordering import Scope, check_scope, reads_shared_data

Op = Literal["add", "min", "max", "and", "or", "xor"]

_RED_OPS = merged(
    INTEGER_OPS, {"add": {"float32": (1, 2, 4), "float64": (1,), **lengths(HALVES, 2, 4, 8)}}
)
_LOAD_OPS = merged(
    _RED_OPS,
    {op: lengths(HALVES, 2, 4, 8) | lengths(FP8, 4, 8, 16) for op in ("add", "min", "max")},
)


def _multicast(mc_ptr: Expr) -> Address:
    reads_shared_data()
    return address("mc_ptr", mc_ptr, "global")


def _ordering(sem: str, scope: str | None, allowed: tuple[str, ...]) -> str:
    if choice("sem", sem, allowed) != "weak":
        return dotted(sem, check_scope("sys" if scope is None else scope))
    if scope is not None:
        raise BrokenRule(f"sem='weak' takes no scope, got scope={scope!r}")
    return sem


def _accumulator(acc: str | None, op: str, dtype: str) -> str:
    """The ``.acc`` qualifier. Narrow floats add in the next wider type unless told otherwise."""
    own = PTX_TYPES[dtype]
    wider = "f32" if dtype in HALVES else "f16" if dtype in FP8 else own
    allowed = dict.fromkeys((wider, own) if op == "add" else (own,))
    given = next(iter(allowed)) if acc is None else PTX_TYPES.get(acc, acc)
    return "" if choice(f"acc for op={op!r} on {dtype}", given, allowed) == own else f"acc::{given}"


@intrinsic("multimem.ld_reduce", needs=SM90)
def ld_reduce(
    dst: Expr,
    mc_ptr: Expr,
    *,
    op: Op = "add",
    sem: Literal["weak", "relaxed", "acquire"] = "relaxed",
    scope: Scope | None = None,
    acc: str | None = None,
) -> Code:
    """Load every GPU's copy, and leave their reduction in the local buffer ``dst``.

    The dtype and length of ``dst`` pick the form. Halves add in ``"f32"`` and fp8 in ``"f16"``,
    unless ``acc`` names the element's own type. ``scope`` defaults to ``"sys"``.

    Examples
    --------
    >>> total = T.alloc_local((8,), "bfloat16")
    >>> T.ptx.multimem.ld_reduce(total, mc.ptr_to([tid * 8]))
    """
    result, pointer = registers("dst", dst), _multicast(mc_ptr)
    same_dtype("dst", result, element_dtype(pointer))
    chosen = form(_LOAD_OPS, choice("op", op, _LOAD_OPS), result)
    modifiers = dotted(
        _ordering(sem, scope, ("weak", "relaxed", "acquire")),
        "global",
        op,
        _accumulator(acc, op, result.dtype),
        chosen.vector,
        chosen.type,
    )
    words = chosen.operands(result)
    if result.dtype not in FP8:
        return ptx(f"multimem_ld_reduce.{modifiers}", *words, pointer.expr)
    require(MULTIMEM_FP8, result.dtype)
    vector = "{" + ", ".join("$" * len(words)) + "}" if chosen.vector else "$"
    return asm(f"multimem.ld_reduce.{modifiers}", f"{vector}, [$]", pointer.expr, outputs=words)


@intrinsic("multimem.st", needs=SM90)
def st(
    mc_ptr: Expr,
    src: Expr,
    *,
    sem: Literal["weak", "relaxed", "release"] = "relaxed",
    scope: Scope | None = None,
    pred: Expr = None,
) -> Code:
    """Store ``src``, 4, 8 or 16 bytes of any dtype, in every GPU's copy.

    ``scope`` defaults to ``"sys"``.

    Examples
    --------
    >>> T.ptx.multimem.st(mc.ptr_to([tid * 8]), total)
    """
    pointer = _multicast(mc_ptr)
    data = values("src", src, element_dtype(pointer))
    if data.bits not in (32, 64, 128):
        raise BrokenRule(f"src must be 4, 8 or 16 bytes, got {data}")
    if data.count == 1 and data.bits < 128:
        name = f"b{data.bits}" if is_integer(data.dtype) else PTX_TYPES[data.dtype]
        chosen = Form("", name, data.dtype)
    else:  # A store only moves bits, and f32 is the vector type that every target has.
        chosen = Form(vector_of(data.bits // 32), "f32", "float32")
    ordering = _ordering(sem, scope, ("weak", "relaxed", "release"))
    opcode = dotted("multimem_st", ordering, "global", chosen.vector, chosen.type)
    return ptx(opcode, pointer.expr, *chosen.operands(data), pred=guard(pred))


@intrinsic("multimem.red", needs=SM90)
def red(
    mc_ptr: Expr,
    value: Expr,
    *,
    op: Op = "add",
    sem: Literal["relaxed", "release"] = "relaxed",
    scope: Scope = "sys",
    pred: Expr = None,
) -> Code:
    """Combine ``value``, a scalar or a local buffer, into every GPU's copy atomically.

    Examples
    --------
    >>> T.ptx.multimem.red(mc_flag.ptr_to([0]), 1, sem="release", pred=tid == 0)
    """
    pointer = _multicast(mc_ptr)
    data = values("value", value, element_dtype(pointer))
    same_dtype("value", data, element_dtype(pointer))
    chosen = form(_RED_OPS, choice("op", op, _RED_OPS), data)
    ordering = _ordering(sem, scope, ("relaxed", "release"))
    opcode = dotted("multimem_red", ordering, "global", op, chosen.vector, chosen.type)
    return ptx(opcode, pointer.expr, *chosen.operands(data), pred=guard(pred))
