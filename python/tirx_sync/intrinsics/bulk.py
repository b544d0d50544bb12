"""Bulk copies of contiguous bytes, and the groups in which bulk stores complete.

One thread starts a copy. Its addresses and its size are multiples of 16 bytes.
"""

from __future__ import annotations

from typing import Literal

from ..arch import BYTE_COUNTS, SM90, SM100
from ..compiler.expansion import BrokenRule, Code, Expr, dotted, ptx, require
from ..compiler.operands import address, choice, constant, flag, guard, integer, show
from ..compiler.registry import intrinsic
from . import cache
from .cp_async import pending_groups
from .mbarrier import barrier_address
from .ordering import reads_shared_data

COMPLETE_TX = "mbarrier::complete_tx::bytes"


def _size(name: str, size: Expr, *, counted: bool) -> Expr:
    """``counted`` says that an mbarrier has to count these bytes."""
    return integer(name, size, "uint32", range(0, BYTE_COUNTS.stop if counted else 2**32, 16))


def _optional(switch: str, on: bool, dtype: str, allowed: range, **operands: Expr) -> list[Expr]:
    """The operands that an instruction has only with the option ``switch``."""
    if flag(switch, on):
        return [integer(name, value, dtype, allowed) for name, value in operands.items()]
    for name, value in operands.items():
        if constant(value) != 0:
            raise BrokenRule(f"{name} needs {switch}=True, got {show(value)} without it")
    return []


@intrinsic("cp_async_bulk_g2s_cta", needs=SM90)
def g2s_cta(
    dst_ptr: Expr,
    src_ptr: Expr,
    num_bytes: Expr,
    mbarrier_ptr: Expr,
    *,
    cache_hint: cache.Hint = "",
    cache_policy: Expr = None,
    ignore_oob: bool = False,
    ignore_bytes_left: Expr = 0,
    ignore_bytes_right: Expr = 0,
    pred: Expr = None,
) -> Code:
    """Copy from global memory to this CTA's shared memory, and count the bytes on an mbarrier.

    With ``ignore_oob``, up to 15 bytes at each end are not read, and arrive undefined.

    Examples
    --------
    >>> T.ptx.mbarrier.arrive.expect_tx(full.ptr_to([0]), 4096)
    >>> T.ptx.cp_async_bulk_g2s_cta(tile.data, A.ptr_to([row, 0]), 4096, full.ptr_to([0]))
    """
    hint = cache.policy(cache_hint, cache_policy)
    ends = {"ignore_bytes_left": ignore_bytes_left, "ignore_bytes_right": ignore_bytes_right}
    ignored = _optional("ignore_oob", ignore_oob, "uint32", range(16), **ends)
    modifiers = COMPLETE_TX, hint.modifier, bool(ignored) and "ignore_oob"
    return ptx(
        dotted("cp.async.bulk.shared::cta.global", *modifiers),
        address("dst_ptr", dst_ptr, "shared").expr,
        address("src_ptr", src_ptr, "global").expr,
        _size("num_bytes", num_bytes, counted=True),
        *ignored,
        barrier_address(mbarrier_ptr, "mbarrier_ptr").expr,
        *hint.operands,
        pred=guard(pred),
    )


@intrinsic("cp_async_bulk_g2s_cluster", needs=SM90)
def g2s_cluster(
    dst_ptr: Expr,
    src_ptr: Expr,
    num_bytes: Expr,
    mbarrier_ptr: Expr,
    *,
    cache_hint: cache.Hint = "",
    cache_policy: Expr = None,
    multicast: bool = False,
    cta_mask: Expr = 0,
    pred: Expr = None,
) -> Code:
    """Copy from global memory to the shared memory of a CTA of the cluster.

    With ``multicast``, each CTA of ``cta_mask`` gets the bytes, and counts them on its mbarrier.

    Examples
    --------
    >>> T.ptx.cp_async_bulk_g2s_cluster(tile.data, A.data, 4096, bar, multicast=True, cta_mask=3)
    """
    hint = cache.policy(cache_hint, cache_policy)
    mask = _optional("multicast", multicast, "uint16", range(1, 2**16), cta_mask=cta_mask)
    modifiers = COMPLETE_TX, bool(mask) and "multicast::cluster", hint.modifier
    return ptx(
        dotted("cp.async.bulk.shared::cluster.global", *modifiers),
        address("dst_ptr", dst_ptr, "shared").expr,
        address("src_ptr", src_ptr, "global").expr,
        _size("num_bytes", num_bytes, counted=True),
        barrier_address(mbarrier_ptr, "mbarrier_ptr").expr,
        *mask,
        *hint.operands,
        pred=guard(pred),
    )


@intrinsic("cp_async_bulk_s2s_cluster", needs=SM90)
def s2s_cluster(
    dst_ptr: Expr, src_ptr: Expr, num_bytes: Expr, mbarrier: Expr, *, pred: Expr = None
) -> Code:
    """Copy from this CTA's shared memory to another's, and count the bytes on an mbarrier there.

    Examples
    --------
    >>> there = T.ptx.map_shared_rank(inbox.data, 1)
    >>> T.ptx.cp_async_bulk_s2s_cluster(there, tile.data, 4096, T.ptx.map_shared_rank(bar, 1))
    """
    return ptx(
        f"cp.async.bulk.shared::cluster.shared::cta.{COMPLETE_TX}",
        address("dst_ptr", dst_ptr, "shared").expr,
        address("src_ptr", src_ptr, "shared").expr,
        _size("the size", num_bytes, counted=True),
        barrier_address(mbarrier, "the mbarrier").expr,
        pred=guard(pred),
    )


@intrinsic("cp_async.bulk.s2c", needs=SM90)
def s2c(dst_ptr: Expr, src_ptr: Expr, size: Expr, mbar: Expr, *, pred: Expr = None) -> Code:
    """TVM 0.26's name for ``cp_async_bulk_s2s_cluster``. Prefer that one.

    Examples
    --------
    >>> T.ptx.cp_async.bulk.s2c(there, tile.data, 4096, T.ptx.map_shared_rank(bar, 1))
    """
    return s2s_cluster.rule(dst_ptr, src_ptr, size, mbar, pred=pred)


@intrinsic("cp_async_bulk_s2g", needs=SM90)
def s2g(
    dst_ptr: Expr,
    src_ptr: Expr,
    num_bytes: Expr,
    *,
    cache_hint: cache.Hint = "",
    cache_policy: Expr = None,
    cp_mask: bool = False,
    byte_mask: Expr = 0,
    pred: Expr = None,
) -> Code:
    """Copy from shared to global memory, as part of this thread's next bulk group.

    With ``cp_mask``, bit ``i`` of ``byte_mask`` says whether byte ``i`` of every 16 is written.

    Examples
    --------
    >>> T.ptx.cp_async_bulk_s2g(C.ptr_to([row, 0]), tile.data, 4096)
    >>> T.ptx.cp_async.bulk.commit_group()
    """
    hint = cache.policy(cache_hint, cache_policy)
    if mask := _optional("cp_mask", cp_mask, "uint16", range(2**16), byte_mask=byte_mask):
        require(SM100, "cp_mask")
    modifiers = hint.modifier, bool(mask) and "cp_mask"
    return ptx(
        dotted("cp.async.bulk.global.shared::cta.bulk_group", *modifiers),
        address("dst_ptr", dst_ptr, "global").expr,
        address("src_ptr", src_ptr, "shared").expr,
        _size("num_bytes", num_bytes, counted=False),
        *hint.operands,
        *mask,
        pred=guard(pred),
    )


@intrinsic("cp_async.bulk.commit_group", needs=SM90)
def commit_group() -> Code:
    """Make one group of this thread's bulk stores that are in none yet.

    Examples
    --------
    >>> T.ptx.cp_async.bulk.commit_group()
    """
    return ptx("cp.async.bulk.commit_group")


@intrinsic("cp_async.bulk.wait_group", needs=SM90)
def wait_group(n: Expr = 0, read: bool = True) -> Code:
    """Wait until all but the last ``n`` of this thread's bulk groups have read their sources.

    With ``read=False``, wait until they have written their destinations too.

    Examples
    --------
    >>> T.ptx.cp_async.bulk.wait_group(0)
    """
    if not flag("read", read):
        reads_shared_data()
    return ptx(dotted("cp.async.bulk.wait_group", bool(read) and "read"), pending_groups("n", n))


@intrinsic("st_bulk", needs=SM100)
def st_bulk(
    ptr: Expr,
    num_bytes: Expr,
    *,
    weak: bool = False,
    space: Literal["", "shared::cta"] = "shared::cta",
) -> Code:
    """Fill ``num_bytes`` of this CTA's shared memory, a multiple of 8, with zeros.

    Examples
    --------
    >>> T.ptx.st_bulk(tile.data, 4096)
    """
    choice("space", space, ("", "shared::cta"))  # A generic address must lead there too.
    size = integer("num_bytes", num_bytes, "uint64", range(0, 2**24 + 1, 8))
    opcode = dotted("st_bulk", flag("weak", weak) and "weak", "shared::cta")
    return ptx(opcode, address("ptr", ptr, "shared").expr, size)
