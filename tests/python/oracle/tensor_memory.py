"""The order of accesses to tensor memory, which the ISA gives apart from its memory model."""

from __future__ import annotations

from collections.abc import Iterator

from .events import Event
from .idioms import WithExits
from .model import Edge, Execution, Race, conflicts

_QUEUED = ("tcgen05.cp", "tcgen05.mma")


class ExecutionOrder(WithExits):
    """Any signal that is observed orders what ran before it, whether or not it releases."""

    def synchronizes(self) -> Iterator[Edge]:
        yield from super().synchronizes()
        for read, writes in self.observed.items():
            for write in writes if read.kind != "red" else ():
                yield write, read
                yield write.issue or write, read

    def finishes_before(self, x: Event, y: Event) -> bool:
        return self.base(x, y) or (self.queues_before(x, y) and y.kind == "tcgen05.mma")

    def queues_before(self, x: Event, y: Event) -> bool:
        return x.kind in _QUEUED and y.kind in _QUEUED and self.base(x.issue, y.issue)

    def is_fenced(self, x: Event, y: Event) -> bool:
        """Reading: a commit implies the fence before, and a dealloc needs neither fence."""
        queued = x.kind in _QUEUED and y.kind in _QUEUED
        if "tcgen05.dealloc" in (x.kind, y.kind):
            return True
        if x.thread == y.thread and (queued or x.kind not in _QUEUED):
            return True
        before = (x.kind in _QUEUED and self.base(x, y)) or any(
            self.base(x.issue, fence) and self.base(fence, y) for fence in self._fences(x, "before")
        )
        return before and any(
            self.base(x.issue if queued else x, fence) and self.base(fence, y)
            for fence in self._fences(y, "after")
        )

    def _fences(self, access: Event, side: str) -> list[Event]:
        kind = f"tcgen05.fence::{side}_thread_sync"
        return [event for event in self.program_order[access.thread] if event.kind == kind]


def tensor_races(execution: Execution) -> list[Race]:
    accesses = [event for event in execution.events if event.proxy == "tensor"]
    if not accesses:
        return []
    order = ExecutionOrder(execution.graph, execution.reads_from)
    races = []
    for x, y in conflicts(accesses):
        if order.base(y.issue, x.issue):
            x, y = y, x
        finished = order.finishes_before(x, y)
        if not (finished and order.is_fenced(x, y)) and not _overwritten(order, accesses, x, y):
            races.append(
                Race(x, y, finished, "tcgen05 fence" if finished else _idiom(order, accesses, x, y))
            )
    return races


def _overwritten(order: ExecutionOrder, accesses: list[Event], x: Event, y: Event) -> bool:
    """Reading: an access is over once a write that follows it, to the same cells, is."""
    start = max(x.location[1], y.location[1])
    end = min(x.location[1] + x.location[2], y.location[1] + y.location[2])
    return any(
        order.finishes_before(x, z) and order.finishes_before(z, y)
        for z in accesses
        if z.writes and z.location[1] <= start and end <= z.location[1] + z.location[2]
    )


def _idiom(order: ExecutionOrder, accesses: list[Event], x: Event, y: Event) -> str:
    if x.kind == y.kind and order.queues_before(x, y):
        return "tcgen05 work in order"
    for z in accesses if x.kind not in _QUEUED else ():
        stands_in = z.kind == "tcgen05.st" and (z.thread, z.location) == (x.thread, x.location)
        if stands_in and z.position > x.position and (z is y or order.finishes_before(z, y)):
            return "no tcgen05.wait"
    return ""
