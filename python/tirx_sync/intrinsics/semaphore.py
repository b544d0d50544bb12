"""``T.ptx.semaphore``: turns and counts on a word of global memory.

The word is a 32-bit or 64-bit integer. Every thread of ``group`` makes the call, and one of them
touches the word. A group is ``"thread"``, ``"warp"``, ``"cta"``, or consecutive warps on a named
barrier, as ``(id, threads)``.
"""

from __future__ import annotations

from typing import Literal

from tvm import tirx

from ..arch import SM70
from ..compiler import stock
from ..compiler.expansion import BrokenRule, Code, Expr, ptx, scratch, spin, when
from ..compiler.operands import (
    address,
    bits_of,
    choice,
    dtype_of,
    element_dtype,
    integer,
    listed,
    registers,
    same_dtype,
)
from ..compiler.registry import intrinsic
from .group import Group, GroupLike
from .ordering import Scope, check_scope, reads_shared_data

_WORDS = ("int32", "uint32", "int64", "uint64")


class _Word:
    """A semaphore's checked address. An untyped pointer takes the dtype ``otherwise``."""

    def __init__(self, ptr: Expr, scope: str, otherwise: str | None) -> None:
        reads_shared_data()
        pointer = address("ptr", ptr, "global")
        self.dtype = element_dtype(pointer) or otherwise or "uint32"
        if self.dtype not in _WORDS:
            raise BrokenRule(f"the semaphore must be {listed(_WORDS)}, got {self.dtype!r}")
        self.ptr = pointer.expr
        self.scope = check_scope(scope)
        self.bits = bits_of(self.dtype)
        self.unsigned = f"uint{self.bits}"

    def value(self, name: str, value: Expr) -> Expr:
        operand = integer(name, value, self.unsigned)
        if bits_of(dtype_of(value) or "int32") > self.bits and not isinstance(value, tirx.IntImm):
            raise BrokenRule(f"{name} must fit the {self.dtype} semaphore, got {dtype_of(value)}")
        return operand


@intrinsic("semaphore.acquire", needs=SM70)
def acquire(dst: Expr, ptr: Expr, *, scope: Scope = "gpu", group: GroupLike = "cta") -> Code:
    """Load the semaphore once, with acquire ordering, into ``dst`` of every thread of ``group``.

    Examples
    --------
    >>> turn = T.local_scalar("int32")
    >>> T.ptx.semaphore.acquire(turn, sem.ptr_to([0]))
    """
    result, team = registers("dst", dst), Group.parse(group)
    word = _Word(ptr, scope, result.dtype)
    same_dtype("dst", result, word.dtype)
    if result.count != 1:
        raise BrokenRule(f"dst must hold one value, got {result}")
    load = ptx(f"ld.acquire.{scope}.global.b{word.bits}", *result.words(result.dtype), word.ptr)
    return [when(team.leader(), load), team.broadcast(result)]


@intrinsic("semaphore.wait", needs=SM70)
def wait(
    ptr: Expr,
    value: Expr,
    *,
    cmp: Literal["eq", "ge"] = "eq",
    scope: Scope = "gpu",
    group: GroupLike = "cta",
) -> Code:
    """Block ``group`` until the semaphore equals ``value``, or with ``cmp="ge"`` has reached it.

    ``"ge"`` compares modulo the word's range, so it holds across a wrap. One thread polls with
    relaxed loads and closes with one acquire load.

    Examples
    --------
    >>> T.ptx.semaphore.wait(sem.ptr_to([0]), cta)
    """
    word, team = _Word(ptr, scope, dtype_of(value)), Group.parse(group)
    wanted, seen = word.value("value", value), scratch(word.unsigned)[0]
    if choice("cmp", cmp, ("eq", "ge")) == "eq":
        done = tirx.EQ(seen, wanted)
    else:  # TVM would simplify a cast on the belief that the difference is never negative.
        done = tirx.reinterpret(f"int{word.bits}", seen - wanted) >= 0
    poll = stock.wait_until(seen, word.ptr, done, scope, "global", f"b{word.bits}")
    # A whole warp would poll about 20 ns faster, but only the leader need hold the operands.
    return [when(team.leader(), poll), team.sync()]


@intrinsic("semaphore.release", needs=SM70)
def release(ptr: Expr, value: Expr, *, scope: Scope = "gpu", group: GroupLike = "cta") -> Code:
    """Synchronize ``group``, then set the semaphore to ``value``, publishing the group's writes.

    Examples
    --------
    >>> T.ptx.semaphore.release(sem.ptr_to([0]), cta + 1)
    """
    word, team = _Word(ptr, scope, dtype_of(value)), Group.parse(group)
    store = ptx(f"st.release.{scope}.global.b{word.bits}", word.ptr, word.value("value", value))
    return [team.sync(), when(team.leader(), store)]


@intrinsic("semaphore.signal", needs=SM70)
def signal(ptr: Expr, count: Expr = 1, *, scope: Scope = "gpu", group: GroupLike = "cta") -> Code:
    """Synchronize ``group``, then add ``count`` once, publishing the group's writes.

    Examples
    --------
    >>> T.ptx.semaphore.signal(arrived.ptr_to([0]))
    """
    word, team = _Word(ptr, scope, dtype_of(count)), Group.parse(group)
    add = ptx(f"red.release.{scope}.global.add.u{word.bits}", word.ptr, word.value("count", count))
    return [team.sync(), when(team.leader(), add)]


@intrinsic("semaphore.wait_and_reset", needs=SM70)
def wait_and_reset(
    ptr: Expr,
    expected: Expr,
    reset: Expr = 0,
    *,
    sem: Literal["acquire", "relaxed"] = "acquire",
    scope: Scope = "gpu",
    group: GroupLike = "cta",
) -> Code:
    """Block ``group`` until it swaps ``expected`` in the semaphore for ``reset``.

    With ``sem="relaxed"`` the wait orders nothing, so it must not guard data.

    Examples
    --------
    >>> T.ptx.semaphore.wait_and_reset(arrived.ptr_to([0]), n_producers)
    """
    word, team = _Word(ptr, scope, dtype_of(expected)), Group.parse(group)
    choice("sem", sem, ("acquire", "relaxed"))
    wanted, seen = word.value("expected", expected), scratch(word.unsigned)[0]
    opcode = f"atom.{sem}.{scope}.global.cas.b{word.bits}"
    swap = ptx(opcode, seen, word.ptr, wanted, word.value("reset", reset))
    return [when(team.leader(), spin(swap, tirx.NE(seen, wanted))), team.sync()]
