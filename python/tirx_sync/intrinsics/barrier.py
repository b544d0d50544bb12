"""Fences, named and cluster barriers, and finding one thread or another CTA's shared memory."""

from __future__ import annotations

from typing import Literal

from ..arch import SM70, SM90
from ..compiler import stock
from ..compiler.expansion import (
    BrokenRule,
    Code,
    Expr,
    Helper,
    asm,
    call_helper,
    dotted,
    ptx,
    require,
)
from ..compiler.operands import address, choice, flag, integer
from ..compiler.registry import intrinsic
from .group import Group
from .ordering import Scope, check_scope, reads_shared_data

CLUSTER_RANKS = range(16)

_MAP_SHARED_RANK = """
__forceinline__ __device__ uint64_t tirx_sync_map_shared_rank(const void* ptr, uint32_t rank) {
  uint64_t mapped;
  asm volatile("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(ptr), "r"(rank));
  return mapped;
}
"""


@intrinsic("fence", needs=SM70)
def fence(sem: Literal["sc", "acq_rel", "acquire", "release"], scope: Scope) -> Code:
    """Order this thread's memory accesses, as seen within ``scope``.

    Examples
    --------
    >>> T.ptx.fence("acq_rel", "gpu")
    """
    if choice("sem", sem, ("sc", "acq_rel", "acquire", "release")) in ("acquire", "release"):
        require(SM90, f"sem={sem!r}")
    if check_scope(scope) != "cta":
        reads_shared_data()
    return ptx(f"fence.{sem}.{scope}")


@intrinsic("_fence.release_shared", needs=SM90)
def release_shared() -> Code:
    """Release to the cluster the accesses to this CTA's shared memory, and wait for no others."""
    return asm("fence.release.sync_restrict::shared::cta.cluster", "")


@intrinsic("_fence.acquire_shared", needs=SM90)
def acquire_shared() -> Code:
    """Acquire from the cluster the accesses to shared memory, and leave L1 as it is."""
    return asm("fence.acquire.sync_restrict::shared::cluster.cluster", "")


@intrinsic("fence.proxy_async", needs=SM90)
def proxy_async(space: Literal["", "global", "shared::cta", "shared::cluster"] = "") -> Code:
    """Order this thread's ordinary accesses to ``space`` against those of TMA and the MMA.

    Examples
    --------
    >>> T.ptx.fence.proxy_async("shared::cta")
    """
    choice("space", space, ("", "global", "shared::cta", "shared::cluster"))
    return ptx(dotted("fence.proxy.async", space))


@intrinsic("fence.proxy_alias", needs=SM70)
def proxy_alias() -> Code:
    """Order this thread's accesses to one place through two addresses, such as a multicast one.

    Examples
    --------
    >>> T.ptx.fence.proxy_alias()
    """
    reads_shared_data()
    return ptx("fence.proxy.alias")


@intrinsic("fence.proxy_tensormap", needs=SM90)
def proxy_tensormap(
    sem: Literal["release", "acquire"] = "release", scope: Scope = "gpu", addr: Expr = None
) -> Code:
    """Order ordinary writes to a tensor map before TMA's use of it.

    The writer releases. Each thread that will start a copy then acquires the map at ``addr``.

    Examples
    --------
    >>> T.ptx.fence.proxy_tensormap("release", "gpu")
    >>> T.ptx.fence.proxy_tensormap("acquire", "gpu", maps.ptr_to([cta, 0]))
    """
    if (choice("sem", sem, ("release", "acquire")) == "acquire") != (addr is not None):
        has = "no addr" if addr is None else "addr"
        raise BrokenRule(f"addr goes with sem='acquire' and no other, got sem={sem!r} and {has}")
    operands = [] if addr is None else [address("addr", addr, "global").expr]
    return ptx(f"fence.proxy.tensormap::generic.{sem}.{check_scope(scope)}", *operands)


@intrinsic("fence.mbarrier_init", needs=SM90)
def mbarrier_init() -> Code:
    """Release this thread's ``mbarrier.init`` calls to the cluster. A barrier must follow.

    Examples
    --------
    >>> T.ptx.fence.mbarrier_init()
    """
    return ptx("fence.mbarrier_init.release.cluster")


def _named(opcode: str, name_bar_id: Expr, thread_count: Expr) -> Code:
    group = Group.parse((name_bar_id, thread_count))
    return ptx(opcode, group.barrier, group.threads)


@intrinsic("bar.sync")
def bar_sync(name_bar_id: Expr, thread_count: Expr) -> Code:
    """Wait, with the whole warp, until ``thread_count`` threads have reached a named barrier.

    Examples
    --------
    >>> T.ptx.bar.sync(1 + warpgroup, 128)
    """
    return _named("bar.sync", name_bar_id, thread_count)


@intrinsic("bar.arrive")
def bar_arrive(name_bar_id: Expr, thread_count: Expr) -> Code:
    """Count this warp among a named barrier's ``thread_count`` threads, and go on.

    Examples
    --------
    >>> T.ptx.bar.arrive(1 + warpgroup, 256)
    """
    return _named("bar.arrive", name_bar_id, thread_count)


@intrinsic("barrier.sync", needs=SM70)
def barrier_sync(name_bar_id: Expr, thread_count: Expr) -> Code:
    """As ``bar.sync``, but the lanes of a warp may come by different paths.

    Examples
    --------
    >>> T.ptx.barrier.sync(1 + warpgroup, 128)
    """
    return _named("barrier.sync", name_bar_id, thread_count)


@intrinsic("barrier.cluster.arrive", needs=SM90)
def cluster_arrive(sem: Literal["", "release", "relaxed"] = "", aligned: bool = True) -> Code:
    """Arrive at the cluster's barrier. It releases unless ``sem="relaxed"``.

    With ``aligned``, all threads of the warp make the same call.

    Examples
    --------
    >>> T.ptx.barrier.cluster.arrive("relaxed")
    """
    choice("sem", sem, ("", "release", "relaxed"))
    return ptx(dotted("barrier.cluster.arrive", sem, flag("aligned", aligned) and "aligned"))


@intrinsic("barrier.cluster.wait", needs=SM90)
def cluster_wait(acquire: bool = False, aligned: bool = True) -> Code:
    """Wait until every thread of the cluster has arrived.

    The instruction always acquires. Pass ``acquire`` if it guards global memory, so that the
    compiler keeps those loads behind it too.

    Examples
    --------
    >>> T.ptx.barrier.cluster.wait(acquire=True)
    """
    if flag("acquire", acquire):
        reads_shared_data()
    modifiers = bool(acquire) and "acquire", flag("aligned", aligned) and "aligned"
    return ptx(dotted("barrier.cluster.wait", *modifiers))


@intrinsic("elect_sync", needs=SM90)
def elect_sync() -> Code:
    """Nonzero in one lane of the warp, all of whose lanes must make the call.

    Examples
    --------
    >>> if T.ptx.elect_sync():
    ...     T.ptx.mbarrier.arrive(bar.ptr_to([0]))
    """
    return stock.elect_sync()


@intrinsic("map_shared_rank", needs=SM90)
def map_shared_rank(ptr: Expr, rank: Expr) -> Code:
    """The generic address of ``ptr``'s place in the shared memory of the cluster's CTA ``rank``.

    Examples
    --------
    >>> T.ptx.red(T.ptx.map_shared_rank(count.ptr_to([0]), 0), 1, scope="cluster")
    """
    pointer = address("ptr", ptr, "shared")
    if not pointer.is_pointer:
        raise BrokenRule("ptr must be a pointer, got a 32-bit shared address")
    operands = pointer.expr, integer("rank", rank, "uint32", CLUSTER_RANKS)
    name, does = "tirx_sync_map_shared_rank", Helper(("mapa.u64",))
    return call_helper(name, does, *operands, source=_MAP_SHARED_RANK, returns="uint64")
