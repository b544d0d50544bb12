"""``T.ptx.red``, ``T.ptx.atom`` and ``T.ptx.ld_bypass``: strong accesses to one GPU's memory."""

from __future__ import annotations

import math
from typing import Literal

from ..arch import SM70, SM90
from ..compiler.expansion import STOCK_PTX, BrokenRule, Code, Expr, dotted, ptx, require
from ..compiler.operands import (
    Address,
    Data,
    address,
    choice,
    element_dtype,
    guard,
    listed,
    registers,
    same_dtype,
    values,
)
from ..compiler.registry import intrinsic
from .forms import HALVES, INTEGER_OPS, Form, form, lengths, merged, vector_of
from .ordering import Scope, check_scope, reads_shared_data

Op = Literal["add", "min", "max", "and", "or", "xor", "inc", "dec"]

_OPS = merged(
    INTEGER_OPS,
    {"add": {"float32": (1, 2, 4), "float64": (1,), **lengths(HALVES, 1, 2, 4, 8)}},
    dict.fromkeys(("min", "max"), lengths(HALVES, 2, 4, 8)),
    dict.fromkeys(("inc", "dec"), lengths(("uint32",), 1)),
)
_SWAP_BITS = {"cas": (16, 32, 64, 128), "exch": (32, 64, 128)}


def _arithmetic(op: str, data: Data, pointer: Address) -> Form:
    chosen = form(_OPS, op, data)
    if op != "add" and data.dtype in HALVES and not chosen.vector:  # Only vectors have min and max.
        chosen = Form("v2", chosen.type.removesuffix("x2"), "uint16")
    if data.dtype == "bfloat16":
        require(SM90, "bfloat16")
    if chosen.vector:
        require(SM90, f"a vector of {data}")
        if pointer.space == "shared":
            raise BrokenRule(f"a vector of {data} must go to global memory, got shared memory")
    return chosen


def _swap(op: str, data: Data) -> Form:
    if data.bits not in _SWAP_BITS[op]:
        raise BrokenRule(f"op={op!r} takes {listed(_SWAP_BITS[op])} bits, got {data}")
    if data.bits == 128:
        require(SM90, "a 128-bit swap")
    whole = data.count == 1 and data.bits in (32, 64)
    return Form("", f"b{data.bits}", data.dtype if whole else f"uint{data.bits}")


def _opcode(name: str, sem: str, scope: str, pointer: Address, op: str, chosen: Form) -> str:
    # Another CTA's shared memory is within reach of a scope that includes that CTA.
    clustered = pointer.space == "shared" and scope == "cluster"
    space = "shared::cluster" if clustered else pointer.space
    noftz = "f16" in chosen.type and "noftz"
    return dotted(name, sem, check_scope(scope), space, op, noftz, chosen.vector, chosen.type)


@intrinsic("red", needs=SM70)
def red(
    ptr: Expr,
    value: Expr,
    *,
    op: Op = "add",
    sem: Literal["relaxed", "release"] = "relaxed",
    scope: Scope = "gpu",
    pred: Expr = None,
) -> Code:
    """Combine ``value`` into memory atomically, and return nothing.

    ``value`` is a scalar or, for a vector form, a local buffer, a slice or a tuple. A vector is
    atomic in each element.

    Examples
    --------
    >>> T.ptx.red(total.ptr_to([0]), x)
    >>> T.ptx.red(flag.ptr_to([0]), 1, sem="release", scope="sys", pred=lane == 0)
    """
    choice("op", op, _OPS)
    choice("sem", sem, ("relaxed", "release"))
    pointer = address("ptr", ptr, "global", "shared")
    data = values("value", value, element_dtype(pointer))
    same_dtype("value", data, element_dtype(pointer))
    chosen = _arithmetic(op, data, pointer)
    opcode = _opcode("red", sem, scope, pointer, op, chosen)
    return ptx(opcode, pointer.expr, *chosen.operands(data), pred=guard(pred))


@intrinsic("atom", needs=SM70)
def atom(
    dst: Expr,
    ptr: Expr,
    value: Expr,
    *,
    op: Op | Literal["cas", "exch"] = "add",
    sem: Literal["relaxed", "acquire", "release", "acq_rel"] = "relaxed",
    scope: Scope = "gpu",
    compare: Expr = None,
) -> Code:
    """Combine ``value`` into memory atomically, and leave the old value in ``dst``.

    ``op="cas"`` stores ``value`` only where the old value equals ``compare``.

    Examples
    --------
    >>> ticket = T.local_scalar("uint32")
    >>> T.ptx.atom(ticket, counter.ptr_to([0]), 1)
    >>> T.ptx.atom(ticket, lock.ptr_to([0]), 1, op="cas", compare=0, sem="acquire")
    """
    choice("op", op, (*_OPS, *_SWAP_BITS))
    if choice("sem", sem, ("relaxed", "acquire", "release", "acq_rel")).startswith("acq"):
        reads_shared_data()
    if (op == "cas") != (compare is not None):
        has = "no compare" if compare is None else "compare"
        raise BrokenRule(f"compare goes with op='cas' and no other, got op={op!r} and {has}")
    pointer, old = address("ptr", ptr, "global", "shared"), registers("dst", dst)
    dtype = element_dtype(pointer) or old.dtype
    same_dtype("dst", old, dtype)
    inputs = {"compare": compare, "value": value} if op == "cas" else {"value": value}
    sent = {name: values(name, given, dtype) for name, given in inputs.items()}
    for name, data in sent.items():
        same_dtype(name, data, dtype)
        if data.count != old.count:
            raise BrokenRule(f"{name} must be as long as dst, which is {old}, got {data}")
    data = sent["value"]
    chosen = _swap(op, data) if op in _SWAP_BITS else _arithmetic(op, data, pointer)
    operands = [word for data in sent.values() for word in chosen.operands(data)]
    opcode = _opcode("atom", sem, scope, pointer, op, chosen)
    return ptx(opcode, *chosen.operands(old), pointer.expr, *operands)


@intrinsic("ld_bypass")
def ld_bypass(dst: Expr, ptr: Expr) -> Code:
    """Fill the local buffer ``dst`` with volatile loads, which no cache of this SM serves.

    The loads are the widest, up to 16 bytes, that divide the size of ``dst``. ``ptr`` must be
    aligned to that width.

    Examples
    --------
    >>> part = T.alloc_local((8,), "float16")
    >>> T.ptx.ld_bypass(part, peer.ptr_to([tid * 8]))
    """
    result, pointer = registers("dst", dst), address("ptr", ptr, "global", "shared")
    if result.bits % 8:
        raise BrokenRule(f"dst must be a whole number of bytes, got {result}")
    load_bits = math.gcd(result.bits, 128)
    # A 64-bit element stays whole, so that it is read in one access.
    word_bits = min(load_bits, max(32, result.bits // result.count))
    words, per_load = result.words(f"uint{word_bits}"), load_bits // word_bits
    opcode = dotted("ld.volatile", pointer.space, vector_of(per_load), f"b{word_bits}")
    return [
        ptx(opcode, *words[i : i + per_load], STOCK_PTX.addr(pointer.expr, i * word_bits // 8))
        for i in range(0, len(words), per_load)
    ]
