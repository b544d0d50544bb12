"""Rules on who allocates and frees tensor memory, and on what must come in between."""

from __future__ import annotations

from collections.abc import Iterator

from ..arch import TMEM_COLUMN_COUNTS
from .lifetime import COLUMNS, same_slot, slot_read_by
from .outline.model import Kernel, Kind, Op, warps, whole_warps
from .paths import Arrival, follow
from .rule import (
    RELEASES,
    TMEM_ACCESSES,
    TMEM_WRITES,
    Fault,
    Pending,
    cta_group,
    is_closed,
    named,
    rule,
    who,
)

_ALLOCATION = (Kind.ALLOC, Kind.DEALLOC, Kind.RELINQUISH)
_WAITS = {Kind.TMEM_LOAD: Kind.WAIT_LOAD, Kind.TMEM_STORE: Kind.WAIT_STORE}


@rule("tmem-columns")
def columns(kernel: Kernel) -> Iterator[Fault]:
    for op in kernel.ops(Kind.ALLOC, Kind.DEALLOC):
        exclusive = "exclusive" in op.modifiers
        legal = range(32, COLUMNS + 65, 32) if exclusive else TMEM_COLUMN_COUNTS
        if (count := op.number("columns")) is not None and count not in legal:
            yield Fault(op, f"{op.kind.value} cannot take {count} columns")


@rule("tmem-partial-warp")
def partial_warp(kernel: Kernel) -> Iterator[Fault]:
    for op in kernel.ops(*_ALLOCATION, *_WAITS, *_WAITS.values()):
        if op.threads != whole_warps(op.threads):
            yield Fault(
                op, f"{op.kind.value} needs a whole warp, but only {who(op.threads)} run it"
            )


@rule("tmem-every-warp")
def every_warp(kernel: Kernel) -> Iterator[Fault]:
    for op in kernel.ops(Kind.ALLOC, Kind.DEALLOC):
        block = op.operand("address" if op.kind is Kind.ALLOC else "tmem")
        if kernel.block and op.exact and len(warps(op.threads)) > 1 and block and block.uniform:
            yield Fault(op, f"{who(whole_warps(op.threads))} each run the same {op.kind.value}")


def _grouped(kernel: Kernel) -> list[Op]:
    return [op for op in kernel.ops(*_ALLOCATION, *TMEM_WRITES, Kind.COMMIT) if cta_group(op)]


@rule("cta-group-mixed")
def mixed_groups(kernel: Kernel) -> Iterator[Fault]:
    ops = _grouped(kernel)
    if odd := next((op for op in ops if cta_group(op) != cta_group(ops[0])), None):
        message = f"has cta_group {cta_group(odd)}, but {named(ops[0])} has {cta_group(ops[0])}"
        yield Fault(odd, f"{odd.kind.value} {message}")


@rule("cta-pair-cluster")
def pair_without_cluster(kernel: Kernel) -> Iterator[Fault]:
    paired = next((op for op in _grouped(kernel) if cta_group(op) == 2), None)
    if paired and kernel.cluster and kernel.cluster % 2:
        message = f"with cta_group 2 needs a pair of CTAs, but a cluster has {kernel.cluster}"
        yield Fault(paired, f"{paired.kind.value} {message}")


@rule("tmem-address-race")
def address_race(kernel: Kernel) -> list[Fault]:
    faults = []

    def start(op: Op) -> Pending | None:
        return (
            Pending(op, kernel.threads & ~whole_warps(op.threads))
            if op.kind is Kind.ALLOC
            else None
        )

    def step(alloc: Pending, arrival: Arrival) -> Pending | None:
        op = arrival.op
        if op.kind in RELEASES and op.threads & alloc.op.threads:
            return None
        if op.kind in (*TMEM_ACCESSES, Kind.DEALLOC) and (early := op.surely_among(alloc.threads)):
            if same_slot(slot_read_by(op), alloc.op.place("address")):
                if (when := arrival.condition(alloc.op)) is not None:
                    message = (
                        f"no barrier comes between {named(alloc.op)} and the read of its address"
                    )
                    faults.append(Fault(op, f"{message} by {who(early)}{when}"))
                return None
        return alloc

    if kernel.ops(Kind.ALLOC):
        follow(kernel, {*RELEASES, *TMEM_ACCESSES, *_ALLOCATION}, step, start=start)
    return faults


@rule("tmem-free-under-access")
def free_under_access(kernel: Kernel) -> Iterator[Fault]:
    for free in kernel.ops(Kind.DEALLOC):
        yield from _unordered_accesses(kernel, free)


def _unordered_accesses(kernel: Kernel, free: Op) -> list[Fault]:
    """Follow each access from its issue, through its wait, to a barrier that ``free`` is behind."""
    faults, owner, pair = [], whole_warps(free.threads), cta_group(free) == 2
    alone = len(kernel.ops(Kind.ALLOC)) == 1

    def start(op: Op) -> Pending | None:
        if op.kind not in _WAITS:
            return None
        if not alone and not same_slot(slot_read_by(op), slot_read_by(free)):
            return None
        threads = op.threads if pair else op.surely_among(~owner)
        return Pending(op, threads, "issued") if threads else None

    def step(access: Pending, arrival: Arrival) -> Pending | None:
        op = arrival.op
        # A free in an earlier role runs beside whatever is left at the end.
        beside = arrival.is_end and free.order < access.op.order and not owner & access.op.threads
        if (op is free or (beside and alone)) and access.stage != "passed":
            if (when := arrival.condition(access.op, free)) is not None:
                others = who(access.threads & ~owner) if access.threads & ~owner else ""
                others = others if others and access.stage != "in CTA" else "the other CTA"
                message = f"no barrier orders tcgen05.dealloc after {named(access.op)} in {others}"
                # A pair's dealloc may itself wait for the peer, and production kernels rely on it.
                faults.append(Fault(free, message + when, downgraded=others == "the other CTA"))
            return None
        if access.stage == "in CTA":
            return None if op.kind in RELEASES and not is_closed(op) else access
        if not op.threads & access.threads:
            return access
        if op.kind is _WAITS[access.op.kind]:
            return access.at("done")
        if op.kind is Kind.FOREIGN:
            return None
        if op.kind not in RELEASES or (
            is_closed(op) and not op.threads & (owner | ~access.op.threads)
        ):
            return access
        if access.stage != "done":
            return access.at("passed")  # Too early, unless no wait follows: that is another rule's.
        if not is_closed(op) or not op.threads & owner:
            return None
        return access.at("in CTA") if pair else access.without(op.threads)

    follow(kernel, {*RELEASES, *_WAITS, *_WAITS.values(), Kind.DEALLOC}, step, start=start)
    return faults


@rule("tmem-no-warp")
def no_warp(kernel: Kernel) -> Iterator[Fault]:
    uses = kernel.ops(*TMEM_ACCESSES, Kind.DEALLOC, Kind.FENCE_AFTER)
    for op in kernel.skipped if uses and kernel.block else ():
        slots = (other.place("address") for other in kernel.ops(Kind.ALLOC))
        if op.kind is Kind.ALLOC and all(same_slot(op.place("address"), s) is False for s in slots):
            message = f"no warp runs tcgen05.alloc: only {who(op.passed_by)} come to its condition"
            yield Fault(op, message)
