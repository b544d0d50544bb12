"""Loads that name their ordering and their PTX type.

Each gives its value as ``return_type``. With ``dst`` it gives none, and fills local memory: at one
pointer, or for a ``vec`` at one pointer for each element.
"""

from __future__ import annotations

from typing import Literal

from ..arch import SM70
from ..compiler.expansion import BrokenRule, Code, Expr, dotted, ptx, scratch
from ..compiler.operands import choice, flag, registers
from ..compiler.registry import intrinsic
from . import cache
from .forms import INTEGERS, PTX_TYPES
from .ordering import Scope, check_scope, reads_shared_data
from .typed_access import (
    DTYPES,
    Space,
    Vector,
    dtype_for,
    elements,
    evictions,
    lanes,
    located,
    returned,
)

_RETURN_TYPES = (*dict.fromkeys(DTYPES.values()), "float16", "bfloat16")


def _load(
    stem: str,
    addr: Expr,
    return_type: str,
    ptx_type: str,
    dst: Expr,
    *,
    space: str = "global",
    vec: str = "",
    caching: str = "",
    hint: cache.Policy = cache.NO_POLICY,
    prefetch_size: str = "",
) -> Code:
    dtype, inputs = dtype_for(ptx_type), [located("addr", addr, space), *hint.operands]
    count, wanted = lanes(vec, dtype), choice("return_type", return_type, _RETURN_TYPES)
    modifiers = caching, hint.modifier, cache.prefetch(prefetch_size)
    opcode = dotted(stem, space, *modifiers, vec, ptx_type)
    if dst is not None:
        return ptx(opcode, *elements("dst", dst, dtype, count), *inputs)
    if count > 1:
        raise BrokenRule(f"vec={vec!r} needs dst")
    ptx(opcode, scratch(dtype)[0], *inputs)  # TVM's table says which modifiers go together.
    return returned(opcode, "$, [$]" + ", $" * len(hint.operands), inputs, wanted)


def _ordered(sem: Literal["acquire", "relaxed"], doc: str) -> None:
    def load(
        addr: Expr,
        return_type: str,
        ptx_type: str,
        *,
        scope: Scope = "gpu",
        space: Space = "global",
        vec: Vector = "",
        dst: Expr = None,
        cache_hint: cache.Hint = "",
        cache_policy: Expr = None,
        l1_evict: str = "",
        l2_evict: str = "",
        prefetch_size: str = "",
    ) -> Code:
        if sem == "acquire":
            reads_shared_data()
        return _load(
            *(f"ld.{sem}.{check_scope(scope)}", addr, return_type, ptx_type, dst),
            space=space,
            vec=vec,
            caching=evictions(l1_evict, l2_evict),
            hint=cache.policy(cache_hint, cache_policy),
            prefetch_size=prefetch_size,
        )

    load.__name__, load.__doc__ = f"ld_{sem}", doc
    intrinsic(f"ld_{sem}", needs=SM70)(load)


_ordered(
    "acquire",
    """Load, and acquire what the writer released within ``scope``.

    Examples
    --------
    >>> while T.ptx.ld_acquire(flag.ptr_to([0]), "uint32", "u32") == 0:
    ...     pass
    """,
)
_ordered(
    "relaxed",
    """Load what threads within ``scope`` may be writing. It orders nothing else.

    Examples
    --------
    >>> seen: T.uint32 = T.ptx.ld_relaxed(flag.ptr_to([0]), "uint32", "u32", scope="sys")
    """,
)


@intrinsic("ld_volatile")
def ld_volatile(
    addr: Expr,
    return_type: str,
    ptx_type: str,
    *,
    space: Space = "global",
    vec: Vector = "",
    dst: Expr = None,
    prefetch_size: str = "",
) -> Code:
    """Load as ``ld_relaxed`` does at system scope.

    Examples
    --------
    >>> T.ptx.ld_volatile(peer.ptr_to([tid * 4]), "float32", "f32", vec="v4", dst=part.data)
    """
    operands = addr, return_type, ptx_type, dst
    return _load("ld.volatile", *operands, space=space, vec=vec, prefetch_size=prefetch_size)


@intrinsic("ld_mmio", needs=SM70)
def ld_mmio(
    addr: Expr,
    return_type: str,
    ptx_type: str,
    *,
    sem: Literal["acquire", "relaxed"] = "acquire",
    dst: Expr = None,
) -> Code:
    """Load from a device's register, exactly once and past every cache.

    Examples
    --------
    >>> status: T.uint32 = T.ptx.ld_mmio(register, "uint32", "u32", sem="relaxed")
    """
    if choice("sem", sem, ("acquire", "relaxed")) == "acquire":
        reads_shared_data()
    return _load(f"ld.mmio.{sem}.sys", addr, return_type, ptx_type, dst)


@intrinsic("ld_global_acquire", needs=SM70)
def ld_global_acquire(res: Expr, addr: Expr) -> Code:
    """Load an integer of 32 or 64 bits into the local ``res``, and acquire within the GPU.

    This is TVM 0.26's spelling. Prefer ``ld_acquire``.

    Examples
    --------
    >>> T.ptx.ld_global_acquire(state[0], lock.ptr_to([0]))
    """
    if (result := registers("res", res)).count != 1 or result.dtype not in INTEGERS:
        raise BrokenRule(f"res must be one integer of 32 or 64 bits, got {result}")
    reads_shared_data()
    return _load("ld.acquire.gpu", addr, result.dtype, PTX_TYPES[result.dtype], res)


@intrinsic("ld")
def ld(
    addr: Expr,
    return_type: str,
    ptx_type: str,
    *,
    dst: Expr = None,
    weak: bool = False,
    space: Space = "global",
    cop: Literal["", "ca", "cg", "cs", "lu", "cv"] = "",
    vec: Vector = "",
    cache_hint: cache.Hint = "",
    cache_policy: Expr = None,
    l1_evict: str = "",
    l2_evict: str = "",
    prefetch_size: str = "",
) -> Code:
    """Load what no other thread is writing, with control over the caches.

    Examples
    --------
    >>> x: T.float32 = T.ptx.ld(A.ptr_to([tid]), "float32", "f32", cop="cs")
    """
    choice("cop", cop, ("", "ca", "cg", "cs", "lu", "cv"))
    return _load(
        *(dotted("ld", flag("weak", weak) and "weak"), addr, return_type, ptx_type, dst),
        space=space,
        vec=vec,
        caching=dotted(cop, evictions(l1_evict, l2_evict)),
        hint=cache.policy(cache_hint, cache_policy),
        prefetch_size=prefetch_size,
    )


@intrinsic("ld_global_nc")
def ld_global_nc(
    addr: Expr,
    return_type: str,
    ptx_type: str,
    *,
    dst: Expr = None,
    cop: Literal["", "ca", "cg", "cs"] = "",
    vec: Vector = "",
    cache_hint: cache.Hint = "",
    cache_policy: Expr = None,
    l1_evict: str = "",
    l2_evict: str = "",
    prefetch_size: str = "",
) -> Code:
    """Load what nothing writes while the kernel runs, through the non-coherent cache.

    Examples
    --------
    >>> T.ptx.ld_global_nc(W.ptr_to([tid * 4]), "float32", "f32", vec="v4", dst=part.data)
    """
    choice("cop", cop, ("", "ca", "cg", "cs"))
    return _load(
        *("ld", addr, return_type, ptx_type, dst),
        vec=vec,
        caching=dotted(cop, "nc", evictions(l1_evict, l2_evict)),
        hint=cache.policy(cache_hint, cache_policy),
        prefetch_size=prefetch_size,
    )
