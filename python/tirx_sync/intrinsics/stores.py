"""Stores and scalar atomics that name their ordering and their PTX type.

A store takes one value for each element of its ``vec``, or ``src``, a pointer to them all in local
memory.
"""

from __future__ import annotations

from typing import Literal

from ..arch import SM70
from ..compiler.expansion import BrokenRule, Code, Expr, dotted, ptx, scratch
from ..compiler.operands import choice, flag
from ..compiler.registry import intrinsic
from . import cache
from .ordering import Scope, check_scope, reads_shared_data
from .red import Op
from .typed_access import (
    DTYPES,
    Space,
    Vector,
    dtype_for,
    elements,
    evictions,
    lanes,
    located,
    operand,
    returned,
)

_ATOMIC_TYPES = {
    "add": ("u32", "s32", "u64", "f32", "f64"),
    **dict.fromkeys(("min", "max"), ("u32", "s32", "u64", "s64")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(("and", "or", "xor", "exch"), ("b32", "b64")),
}


def _store(
    stem: str,
    address: Expr,
    values: tuple[Expr, ...],
    src: Expr,
    ptx_type: str,
    *,
    space: str = "global",
    vec: str = "",
    caching: str = "",
    hint: cache.Policy = cache.NO_POLICY,
) -> Code:
    dtype = "uint128" if src is not None and ptx_type == "b128" else dtype_for(ptx_type)
    count = lanes(vec, dtype)
    if len(values) != (count if src is None else 0):
        given = f"{len(values)} values" + " and src" * (src is not None)
        raise BrokenRule(f"vec={vec!r} takes either {count} values or src, got {given}")
    # TVM narrows an int64 that fits 32 bits, and would then give the store too small a register.
    carrier = "u64" if ptx_type == "s64" and count < 4 else ptx_type
    data = [operand("a value", value, carrier) for value in values]
    return ptx(
        dotted(stem, space, caching, hint.modifier, vec, ptx_type),
        located("address", address, space),
        *(data or elements("src", src, dtype, count)),
        *hint.operands,
    )


def _ordered(sem: Literal["release", "relaxed"], doc: str) -> None:
    def store(
        address: Expr,
        *values: Expr,
        src: Expr = None,
        scope: Scope = "gpu",
        space: Space = "global",
        vec: Vector = "",
        ptx_type: str,
        cache_hint: cache.Hint = "",
        cache_policy: Expr = None,
        l1_evict: str = "",
        l2_evict: str = "",
    ) -> Code:
        return _store(
            *(f"st.{sem}.{check_scope(scope)}", address, values, src, ptx_type),
            space=space,
            vec=vec,
            caching=evictions(l1_evict, l2_evict),
            hint=cache.policy(cache_hint, cache_policy),
        )

    store.__name__, store.__doc__ = f"st_{sem}", doc
    intrinsic(f"st_{sem}", needs=SM70)(store)


_ordered(
    "release",
    """Store, and release this thread's earlier accesses within ``scope``.

    Examples
    --------
    >>> T.ptx.st_release(flag.ptr_to([0]), 1, ptx_type="u32")
    """,
)
_ordered(
    "relaxed",
    """Store what threads within ``scope`` may be reading. It orders nothing else.

    Examples
    --------
    >>> T.ptx.st_relaxed(flag.ptr_to([0]), 0, ptx_type="u32", scope="sys")
    """,
)


@intrinsic("st_volatile")
def st_volatile(
    address: Expr,
    *values: Expr,
    src: Expr = None,
    space: Space = "global",
    vec: Vector = "",
    ptx_type: str,
) -> Code:
    """Store as ``st_relaxed`` does at system scope.

    Examples
    --------
    >>> T.ptx.st_volatile(peer.ptr_to([tid * 4]), src=part.data, vec="v4", ptx_type="f32")
    """
    return _store("st.volatile", address, values, src, ptx_type, space=space, vec=vec)


@intrinsic("st_mmio", needs=SM70)
def st_mmio(
    address: Expr, value: Expr, *, sem: Literal["release", "relaxed"] = "release", ptx_type: str
) -> Code:
    """Store to a device's register, exactly once.

    Examples
    --------
    >>> T.ptx.st_mmio(doorbell, 1, sem="relaxed", ptx_type="u32")
    """
    stem = f"st.mmio.{choice('sem', sem, ('release', 'relaxed'))}.sys"
    return _store(stem, address, (value,), None, ptx_type)


@intrinsic("st")
def st(
    address: Expr,
    *values: Expr,
    src: Expr = None,
    weak: bool = False,
    space: Space = "shared",
    cop: Literal["", "wb", "cg", "cs", "wt"] = "",
    vec: Vector = "",
    ptx_type: str,
    cache_hint: cache.Hint = "",
    cache_policy: Expr = None,
    l1_evict: str = "",
    l2_evict: str = "",
) -> Code:
    """Store what no other thread is using, with control over the caches.

    Examples
    --------
    >>> T.ptx.st(C.ptr_to([tid]), x, ptx_type="f32", space="global", cop="cs")
    """
    choice("cop", cop, ("", "wb", "cg", "cs", "wt"))
    return _store(
        *(dotted("st", flag("weak", weak) and "weak"), address, values, src, ptx_type),
        space=space,
        vec=vec,
        caching=dotted(cop, evictions(l1_evict, l2_evict)),
        hint=cache.policy(cache_hint, cache_policy),
    )


def _atomic(
    stem: str,
    scope: str,
    space: str,
    op: str,
    ptx_type: str,
    address: Expr,
    value: Expr,
    hint: cache.Policy,
) -> tuple[str, list[Expr]]:
    """The opcode and the inputs."""
    choice(f"ptx_type for op={op!r}", ptx_type, _ATOMIC_TYPES[op])
    inputs = [located("address", address, space), operand("value", value, ptx_type), *hint.operands]
    where = "" if isinstance(scope, str) and not scope else check_scope(scope)
    return dotted(stem, where, space, op, hint.modifier, ptx_type), inputs


@intrinsic("red_scalar", needs=SM70)
def red_scalar(
    address: Expr,
    value: Expr,
    *,
    sem: Literal["", "relaxed", "release"] = "",
    scope: Scope | Literal[""] = "",
    space: Space = "global",
    op: Op,
    ptx_type: str,
    cache_hint: cache.Hint = "",
    cache_policy: Expr = None,
) -> Code:
    """``T.ptx.red`` with its PTX type spelled out. It defaults to relaxed, within the GPU.

    This is TVM 0.26's spelling. Prefer ``red``.

    Examples
    --------
    >>> T.ptx.red_scalar(count.ptr_to([0]), 1, sem="release", op="add", ptx_type="u32")
    """
    stem = dotted("red", choice("sem", sem, ("", "relaxed", "release")))
    choice("op", op, [name for name in _ATOMIC_TYPES if name != "exch"])
    hint = cache.policy(cache_hint, cache_policy)
    opcode, inputs = _atomic(stem, scope, space, op, ptx_type, address, value, hint)
    return ptx(opcode, *inputs)


@intrinsic("atom_scalar", needs=SM70, once=True)
def atom_scalar(
    address: Expr,
    value: Expr,
    *,
    sem: Literal["", "relaxed", "acquire", "release", "acq_rel"] = "",
    scope: Scope | Literal[""] = "",
    space: Space = "global",
    op: Op | Literal["exch"],
    ptx_type: str,
    cache_hint: cache.Hint = "",
    cache_policy: Expr = None,
) -> Code:
    """As ``red_scalar``, and give the old value.

    This is TVM 0.26's spelling. Prefer ``atom``.

    Examples
    --------
    >>> ticket: T.uint32 = T.ptx.atom_scalar(counter.ptr_to([0]), 1, op="add", ptx_type="u32")
    """
    if choice("sem", sem, ("", "relaxed", "acquire", "release", "acq_rel")).startswith("acq"):
        reads_shared_data()
    choice("op", op, _ATOMIC_TYPES)
    hint = cache.policy(cache_hint, cache_policy)
    opcode, inputs = _atomic(dotted("atom", sem), scope, space, op, ptx_type, address, value, hint)
    dtype = DTYPES[ptx_type]
    ptx(opcode, scratch(dtype)[0], *inputs)  # TVM's table says which modifiers go together.
    return returned(opcode, "$, [$], $" + ", $" * len(hint.operands), inputs, dtype)
