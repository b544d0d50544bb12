"""``T.ptx.cp_async.bulk.tensor``: copies of a box of a tensor, which a tensor map describes.

``dim`` is the tensor's rank, and ``coords`` give the box's first element, innermost first.
``tensormap_addr`` is ``T.address_of`` a tensor map, or a pointer to one in global memory.
"""

from __future__ import annotations

from typing import Literal

from ..arch import SM90, SM100, TCGEN05
from ..compiler.expansion import BrokenRule, Code, Expr, dotted, ptx, require
from ..compiler.operands import address, choice, constant, flag, guard, integer
from ..compiler.registry import intrinsic
from . import cache
from .bulk import COMPLETE_TX
from .mbarrier import barrier_address

LoadMode = Literal["tile", "tile_gather4"]
Reduction = Literal["add", "min", "max", "inc", "dec", "and", "or", "xor"]

_REDUCTIONS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")


def _tensor_map(value: Expr) -> Expr:
    return address("tensormap_addr", value, "global").expr


def _box(dim: int, tensor_map: Expr, coords: tuple[Expr, ...], mode: str = "tile") -> list[Expr]:
    """The tensor map and the coordinates."""
    gathers = choice("load_mode", mode, ("tile", "tile_gather4")) != "tile"
    rank = choice("dim of a gather", dim, (2,)) if gathers else choice("dim", dim, range(1, 6))
    if len(coords) != (count := 5 if gathers else rank):
        box = "a gather of four rows" if gathers else f"dim={rank}"
        raise BrokenRule(f"{box} takes {count} coordinates, got {len(coords)}")
    signed = range(-(2**31), 2**31)
    return [_tensor_map(tensor_map), *(integer("coords", at, "int32", signed) for at in coords)]


def _load_opcode(dim: int, space: str, mode: str, multicast: bool, cta_group: int) -> str:
    if gathers := mode != "tile":
        require(TCGEN05 if space == "shared::cluster" else SM100, f"load_mode={mode!r}")
    if pair := choice("cta_group", cta_group, (1, 2)) == 2:
        require(TCGEN05, "cta_group=2")
    return dotted(
        f"cp.async.bulk.tensor.{constant(dim)}d.{space}.global",
        gathers and "tile::gather4",
        COMPLETE_TX,
        multicast and "multicast::cluster",
        pair and "cta_group::2",
    )


def _mbarrier(mbar: Expr, is_shared_address: bool) -> Expr:
    if flag("mbar_is_shared_addr", is_shared_address):
        return integer("mbar with mbar_is_shared_addr", mbar)
    return barrier_address(mbar, "mbar").expr


@intrinsic("cp_async.bulk.tensor.g2s_cta", needs=SM90)
def g2s_cta(
    dim: int,
    dst_ptr: Expr,
    mbar: Expr,
    tensormap_addr: Expr,
    cta_group: Literal[1, 2],
    cache_hint: cache.Hint,
    *coords: Expr,
    cache_policy: Expr = None,
    load_mode: LoadMode = "tile",
    mbar_is_shared_addr: bool = False,
    pred: Expr = None,
) -> Code:
    """Copy a box to this CTA's shared memory, and count its bytes on ``mbar``.

    ``load_mode="tile_gather4"`` takes a column and four rows as ``coords``.

    Examples
    --------
    >>> T.ptx.cp_async.bulk.tensor.g2s_cta(2, tile.data, bar, T.address_of(A_map), 1, "", k, row)
    """
    box, hint = _box(dim, tensormap_addr, coords, load_mode), cache.policy(cache_hint, cache_policy)
    return ptx(
        dotted(_load_opcode(dim, "shared::cta", load_mode, False, cta_group), hint.modifier),
        address("dst_ptr", dst_ptr, "shared").expr,
        *box,
        _mbarrier(mbar, mbar_is_shared_addr),
        *hint.operands,
        pred=guard(pred),
    )


@intrinsic("cp_async.bulk.tensor.g2s_cluster", needs=SM90)
def g2s_cluster(
    dim: int,
    dst_ptr: Expr,
    mbar: Expr,
    tensormap_addr: Expr,
    cta_mask: Expr,
    cta_group: Literal[1, 2],
    cache_hint: cache.Hint,
    *coords: Expr,
    cache_policy: Expr = None,
    load_mode: LoadMode = "tile",
    mbar_is_shared_addr: bool = False,
    multicast: bool | None = None,
    pred: Expr = None,
) -> Code:
    """Copy a box to shared memory in the cluster, and count its bytes on ``mbar``.

    A multicast reaches each CTA of ``cta_mask``. Unless ``multicast`` says otherwise, a constant
    mask of at most one bit means none: the box goes to ``dst_ptr`` alone.

    Examples
    --------
    >>> T.ptx.cp_async.bulk.tensor.g2s_cluster(2, tile.data, bar, tensor_map, 0b11, 1, "", k, row)
    """
    box, hint = _box(dim, tensormap_addr, coords, load_mode), cache.policy(cache_hint, cache_policy)
    mask, known = integer("cta_mask", cta_mask, "uint16", range(2**16)), constant(cta_mask)
    several = known is None or known.bit_count() > 1
    multicasts = several if multicast is None else flag("multicast", multicast)
    if known is not None and (known == 0 if multicasts else several):
        raise BrokenRule(f"cta_mask={known:#b} does not go with multicast={multicasts}")
    opcode = _load_opcode(dim, "shared::cluster", load_mode, multicasts, cta_group)
    return ptx(
        dotted(opcode, hint.modifier),
        address("dst_ptr", dst_ptr, "shared").expr,
        *box,
        _mbarrier(mbar, mbar_is_shared_addr),
        *[mask] * multicasts,
        *hint.operands,
        pred=guard(pred),
    )


@intrinsic("cp_async.bulk.tensor.s2g", needs=SM90)
def s2g(
    dim: int,
    src_ptr: Expr,
    tensormap_addr: Expr,
    cache_hint: cache.Hint,
    *coords: Expr,
    cache_policy: Expr = None,
    pred: Expr = None,
) -> Code:
    """Copy a box from shared memory to the tensor, as part of this thread's next bulk group.

    Examples
    --------
    >>> T.ptx.cp_async.bulk.tensor.s2g(2, tile.data, T.address_of(C_map), "", column, row)
    >>> T.ptx.cp_async.bulk.commit_group()
    """
    box, hint = _box(dim, tensormap_addr, coords), cache.policy(cache_hint, cache_policy)
    opcode = f"cp.async.bulk.tensor.{constant(dim)}d.global.shared::cta.tile.bulk_group"
    source = address("src_ptr", src_ptr, "shared").expr
    return ptx(dotted(opcode, hint.modifier), *box, source, *hint.operands, pred=guard(pred))


@intrinsic("cp_async.bulk.tensor.s2g_reduce", needs=SM90)
def s2g_reduce(
    dim: int,
    src_ptr: Expr,
    tensormap_addr: Expr,
    cache_hint: cache.Hint,
    red_op: Reduction,
    *coords: Expr,
    cache_policy: Expr = None,
    pred: Expr = None,
) -> Code:
    """As ``s2g``, but combine each element into the tensor atomically, in the tensor map's dtype.

    Examples
    --------
    >>> T.ptx.cp_async.bulk.tensor.s2g_reduce(2, tile.data, tensor_map, "", "add", column, row)
    """
    box, hint = _box(dim, tensormap_addr, coords), cache.policy(cache_hint, cache_policy)
    opcode = dotted(
        f"cp.reduce.async.bulk.tensor.{constant(dim)}d.global.shared::cta",
        choice("red_op", red_op, _REDUCTIONS),
        "tile.bulk_group",
        hint.modifier,
    )
    source = address("src_ptr", src_ptr, "shared").expr
    return ptx(opcode, *box, source, *hint.operands, pred=guard(pred))


@intrinsic("cp_async.bulk.tensor.prefetch", needs=SM90)
def prefetch(
    dim: int,
    tensormap_addr: Expr,
    cache_hint: cache.Hint,
    *coords: Expr,
    cache_policy: Expr = None,
    pred: Expr = None,
) -> Code:
    """Bring a box into L2.

    Examples
    --------
    >>> T.ptx.cp_async.bulk.tensor.prefetch(2, T.address_of(A_map), "", k + 64, row)
    """
    box, hint = _box(dim, tensormap_addr, coords), cache.policy(cache_hint, cache_policy)
    opcode = dotted(f"cp.async.bulk.prefetch.tensor.{constant(dim)}d.L2.global.tile", hint.modifier)
    return ptx(opcode, *box, *hint.operands, pred=guard(pred))


@intrinsic("prefetch_tensormap", needs=SM90)
def prefetch_tensormap(tensormap_addr: Expr, space: Literal["", "const", "param"] = "") -> Code:
    """Fetch a tensor map ahead of the first copy that uses it.

    ``tensormap_addr`` is a generic address, which serves for whichever ``space`` the map is in.

    Examples
    --------
    >>> T.ptx.prefetch_tensormap(T.address_of(A_map))
    """
    choice("space", space, ("", "const", "param"))
    return ptx("prefetch.tensormap", _tensor_map(tensormap_addr))
