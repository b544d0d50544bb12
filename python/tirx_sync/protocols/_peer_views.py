"""The buffers that a kernel declares in symmetric memory, and keeping them off protocol state.

Which slots a kernel uses depends on its grid and its branches. So where bounds on the indices do
not rule out an overlap, the kernel tests for it when it uses a slot, and traps with a message.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm.script import tirx as T

from .. import diagnostics, rules
from ..compiler import operands, registry, source_lines, tracing
from ..compiler.expansion import BrokenRule, Expr
from ._build import emit, register, when

_GRID = 1  # The scope of the ids that `T.cta_id` declares.
_ADVICE = (
    "size the state with PeerGroup.state_bytes(world, slots), a slot for each CTA that uses it, "
    "or let a SymmetricLayout compute the offsets"
)


def _scope_ids() -> Iterator[Any]:
    for frame in tracing.place().frames:
        for statement in getattr(frame, "stmts", ()):
            if (ids := getattr(statement, "def", None)) is not None and ids.extents:
                yield ids


def bounds(value: Expr) -> range:
    """What an integer may be, given the extents of the kernel's grid and block."""
    if (known := operands.constant(value)) is not None:
        return range(known, known + 1)
    analyzer = tvm.sym.Analyzer()
    for ids in _scope_ids():
        for var, extent in zip(ids.def_ids, ids.extents, strict=True):
            most = min(analyzer.const_int_bound(extent).max_value, 2**31 - 1)
            analyzer.bind(var, tvm.ir.Range(0, max(most, 1)))
    found = analyzer.const_int_bound(value)
    return range(found.min_value, found.max_value + 1)


def cta_bounds() -> range:
    """What the CTA's linear index in the grid may be."""
    grids = [ids.extents for ids in _scope_ids() if ids.scope == _GRID]
    return range(math.prod(bounds(extent)[-1] for extent in grids[0]) if grids else 2**31)


def trap_if(condition: Expr, leader: Expr, message: str, *values: Expr) -> None:
    """Stop the kernel. ``leader`` prints ``message``, with each ``{}`` the next of ``values``."""
    text = f"error: {message}\n".replace("{}", "%u")
    with when(condition), when(leader):
        emit(T.cuda.printf(text, *(T.uint32(value) for value in values)))
        emit(T.cuda.trap_when_assert_failed(False))


def _fixed(value: Expr) -> Expr:
    """``value`` as it is now, in 64 bits."""
    known = operands.constant(value)
    return T.Bind(T.int64(value)) if known is None else T.int64(known)


class Extent:
    """Bytes from ``start`` to ``end`` of an allocation, which always lie within ``limits``."""

    def __init__(self, what: str, start: Expr, size: Expr, starts: range | None = None) -> None:
        self.what, starts = what, starts or bounds(start)
        self.limits = range(starts[0], starts[-1] + bounds(size)[-1])
        self.start = _fixed(start)
        self.end = self.start + _fixed(size)
        self.place = tracing.place()

    def __str__(self) -> str:
        return f"{self.what} at bytes {self.limits.start} to {self.limits.stop}"

    def may_meet(self, other: Extent) -> bool:
        here = tracing.place()
        first = max(self.limits.start, other.limits.start)
        in_scope = all(e.place.encloses(here) or e.is_constant() for e in (self, other))
        return first < min(self.limits.stop, other.limits.stop) and in_scope

    def is_constant(self) -> bool:
        return operands.constant(self.end) is not None


class State:
    """One CTA's slot of the ``PeerGroup`` state at ``offset``, and the lowest slot of any CTA."""

    def __init__(self, offset: Expr, slot: Extent, lowest: Extent, leader: Expr) -> None:
        self.offset, self.slot, self.lowest, self.leader = _fixed(offset), slot, lowest, leader
        self.used = register("int32", 0)

    def keep_off(self, view: Extent, guard: Expr = True) -> None:
        slot = self.slot
        if not (slot.place.encloses(tracing.place()) and slot.may_meet(view)):
            return
        # A buffer over the whole allocation need not touch the state, so it gets only a warning.
        partial = T.Or(view.start > self.offset, view.end < slot.end)
        meets = T.max(view.start, slot.start) < T.min(view.end, slot.end)
        with when(guard):
            trap_if(
                T.And(meets, partial),
                self.leader,
                "this CTA's PeerGroup state, at bytes {} to {} of the symmetric memory, overlaps "
                f"{view.what} at bytes {{}} to {{}}: {_ADVICE}",
                *(slot.start, slot.end, view.start, view.end),
            )

    def keep_off_state(self, other: State, guard: Expr = True) -> None:
        """Groups at one offset share their state on purpose. Otherwise the lower must end first."""
        mine, theirs = operands.constant(self.offset), operands.constant(other.offset)
        if mine is not None and theirs is not None and mine < theirs:
            self.keep_off(other.lowest, guard)

    def warn_if_inside(self, view: Extent) -> None:
        offset = operands.constant(self.offset)
        if offset is not None and view.is_constant() and offset in view.limits:
            _warn(f"{view} of the symmetric memory covers the PeerGroup state at byte {offset}")


def _warn(message: str) -> None:
    where = source_lines.location(registry.traced_span())
    diagnostics.report([rules.finding("state-overlap", message, where)], strict=False)


@dataclass
class Allocation:
    """What the kernel that is being traced has declared over one table of peers."""

    extents: list[Extent] = field(default_factory=list)
    buffers: dict[Any, Extent] = field(default_factory=dict)
    states: list[State] = field(default_factory=list)

    @staticmethod
    def of(peers: Any) -> Allocation:
        return tracing.kernel_state((Allocation, hash(peers)), Allocation)

    def add(self, extent: Extent, buffer: Any = None) -> None:
        """Declare a buffer, or else a channel's state."""
        for other in self.extents:
            known = extent.is_constant() and other.is_constant()
            if known and extent.what != other.what and extent.may_meet(other):
                _warn(f"{extent} of the symmetric memory overlaps {other}")
        for state in self.states:
            state.warn_if_inside(extent)
            state.keep_off(extent, guard=state.used[0])
        self.extents.append(extent)
        if buffer is not None:
            self.buffers[buffer] = extent

    def add_state(self, state: State) -> None:
        for other in self.states:
            other.keep_off_state(state, guard=other.used[0])
        self.states.append(state)
        for extent in self.extents:
            state.warn_if_inside(extent)

    def use(self, state: State) -> None:
        for extent in self.extents:
            state.keep_off(extent)
        for other in self.states:
            state.keep_off_state(other)
        T.buffer_store(state.used, 1, [0])

    def start_of(self, name: str, element: Any) -> Expr:
        """The byte offset of the buffer, one of these, in which an element lies."""
        if element.source not in self.buffers:
            raise BrokenRule(
                f"{name} must lie in a buffer from PeerGroup.view or PeerGroup.buffer, "
                f"got {operands.show(element)}"
            )
        return self.buffers[element.source].start
