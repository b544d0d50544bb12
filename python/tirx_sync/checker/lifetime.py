"""Rules on the life of TMEM blocks, from alloc to dealloc along every path."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import NamedTuple

from .outline.model import Kernel, Kind, Op, whole_warps
from .outline.values import Place
from .paths import Arrival, follow
from .rule import Fault, hidden, is_closed, named, rule

COLUMNS = 512
_KINDS = (Kind.ALLOC, Kind.DEALLOC, Kind.RELINQUISH)


class _Heap(NamedTuple):
    """TMEM on one path. ``early`` has the frees of blocks that a later role allocates."""

    live: tuple[Op, ...] = ()
    early: tuple[Op, ...] = ()
    smallest: Op | None = None
    relinquished: Op | None = None


def slot_read_by(op: Op) -> Place | None:
    """Where in shared memory the TMEM address of ``op`` was read from."""
    address = op.operand("tmem")
    loads = [symbol for symbol in (address.terms if address else ()) if symbol.role == "load"]
    return Place.of(loads[0].args[0]) if len(loads) == 1 else None


def same_slot(a: Place | None, b: Place | None) -> bool | None:
    if a is None or b is None:
        return None
    if a.buffer.root != b.buffer.root:
        return False
    apart = (a.offset - b.offset).constant
    return None if apart is None else apart == 0


class _Lifetimes:
    """One walk, shared by the rules below."""

    def __init__(self, kernel: Kernel) -> None:
        self.faults: list[tuple[str, Fault]] = []
        self._ops = kernel.ops(*_KINDS)
        self._allocs, self._frees = kernel.ops(Kind.ALLOC), kernel.ops(Kind.DEALLOC)
        if not self._ops or any(map(_has_a_slot_per_warp, self._allocs)):
            return
        self._barriers = [
            op.order
            for op in kernel.ops(Kind.BARRIER, Kind.CLUSTER_BARRIER)
            if op.threads == op.alive and (op.kind is Kind.CLUSTER_BARRIER or is_closed(op))
        ]
        self._common = set(self._ops[0].guards).intersection(*(op.guards for op in self._ops))
        if not hidden(kernel, "tcgen05.alloc", "tcgen05.dealloc"):
            follow(kernel, _KINDS, self._step, initial=[_Heap()], trips=COLUMNS // 32 + 2)

    def _side_by_side(self, a: Op, b: Op) -> bool:
        """Whether the order of the text says nothing of which runs first."""
        first, last = sorted((a.order, b.order))
        if whole_warps(a.threads) & b.threads:
            return False
        return not any(first < barrier < last for barrier in self._barriers)

    def _report(self, name: str, at: Op, message: str, arrival: Arrival, *earlier: Op) -> None:
        if any(found == name and fault.at is at for found, fault in self.faults):
            return
        doubtful = {guard for guard in arrival.trail.guards if not guard.decidable}
        doubtful -= self._common | set(at.guards)
        if arrival.trail.guards.difference(arrival.op.guards):
            # What led to this state might be just what keeps the operation from running.
            doubtful |= {guard for guard in arrival.op.guards if not guard.decidable} - self._common
        if not doubtful and (when := arrival.condition(*earlier)) is not None:
            self.faults.append((name, Fault(at, message + when)))

    def _step(self, heap: _Heap, arrival: Arrival) -> _Heap | None:
        op = arrival.op
        if op.kind is Kind.EXIT:
            self._exit(heap, arrival)
            return None
        if arrival.trail.looped and not all(g.decidable for g in (*op.guards, *arrival.around)):
            return None  # It may run on one trip only.
        if op.kind is Kind.RELINQUISH:
            return heap._replace(relinquished=heap.relinquished or op)
        return self._alloc(heap, arrival) if op.kind is Kind.ALLOC else self._free(heap, arrival)

    def _alloc(self, heap: _Heap, arrival: Arrival) -> _Heap | None:
        op, columns = arrival.op, arrival.op.number("columns")
        if (permit := heap.relinquished) and not self._side_by_side(permit, op):
            message = f"tcgen05.alloc comes after {named(permit)}"
            self._report("tmem-alloc-after-relinquish", op, message, arrival, permit)
        smallest = heap.smallest
        if columns and (smallest is None or columns < (smallest.number("columns") or 0)):
            heap = heap._replace(smallest=op)
        elif columns and smallest and columns != (before := smallest.number("columns")):
            if not self._side_by_side(smallest, op):
                message = f"{columns} columns are allocated after {before} by {named(smallest)}"
                self._report("tmem-growing-size", op, message, arrival, smallest)
        for free in heap.early:
            if same_slot(slot_read_by(free), op.place("address")) is not False:
                self._check_size(op, free, arrival)
                return heap._replace(early=_without(heap.early, free))
        total = sum(block.number("columns") or 0 for block in (*heap.live, op))
        if total > COLUMNS and heap.live and not _is_exclusive(op):
            if not any(self._side_by_side(op, free) for free in self._frees):
                message = (
                    f"{total} TMEM columns would be live, of {COLUMNS}, so tcgen05.alloc hangs"
                )
                self._report("tmem-overflow", op, message, arrival, *heap.live)
            return None
        return heap._replace(live=(*heap.live, op))

    def _free(self, heap: _Heap, arrival: Arrival) -> _Heap | None:
        op, slot = arrival.op, slot_read_by(arrival.op)
        if not any(same_slot(slot, alloc.place("address")) for alloc in self._allocs):
            slot = None  # The address may have been copied.
        owners = [a for a in self._allocs if same_slot(slot, a.place("address")) is not False]
        blocks = [block for block in reversed(heap.live) if block in owners]
        if blocks:
            fitting = (b for b in blocks if b.number("columns") == op.number("columns"))
            block = next(fitting, blocks[0])
            self._check_size(block, op, arrival)
            return heap._replace(live=_without(heap.live, block))
        if any(self._side_by_side(op, alloc) for alloc in owners):
            return heap._replace(early=(*heap.early, op))
        message = "tcgen05.dealloc frees a block that is not allocated, or is already freed"
        self._report("tmem-double-free", op, message, arrival)
        return heap

    def _check_size(self, alloc: Op, free: Op, arrival: Arrival) -> None:
        taken, given = alloc.number("columns"), free.number("columns")
        if None not in (taken, given) and taken != given:
            message = f"{given} columns are freed, but {named(alloc)} took {taken}"
            self._report("tmem-free-size", free, message, arrival, alloc, free)

    def _exit(self, heap: _Heap, arrival: Arrival) -> None:
        op = arrival.op
        if heap.early or not op.exact or any(free.threads & ~op.threads for free in self._frees):
            return
        end = "the kernel's end" if arrival.is_end else named(op)
        for block in heap.live:
            message = f"{block.number('columns') or 'the'} TMEM columns are not freed before {end}"
            self._report("tmem-leak", block, message, arrival, block)


def _without(ops: tuple[Op, ...], op: Op) -> tuple[Op, ...]:
    position = ops.index(op)
    return ops[:position] + ops[position + 1 :]


def _is_exclusive(op: Op) -> bool:
    return "exclusive" in op.modifiers


def _has_a_slot_per_warp(alloc: Op) -> bool:
    slot = alloc.operand("address")
    return slot is not None and slot.varies and whole_warps(alloc.threads).bit_count() > 32


_WALKS: weakref.WeakKeyDictionary[Kernel, _Lifetimes] = weakref.WeakKeyDictionary()


def _register(name: str) -> None:
    @rule(name)
    def find(kernel: Kernel) -> Iterator[Fault]:
        if kernel not in _WALKS:
            _WALKS[kernel] = _Lifetimes(kernel)
        return (fault for found, fault in _WALKS[kernel].faults if found == name)


_register("tmem-leak")
_register("tmem-free-size")
_register("tmem-double-free")
_register("tmem-overflow")
_register("tmem-alloc-after-relinquish")
_register("tmem-growing-size")
