"""The races that production kernels rely on, for which a warning or a note may replace an error.

These are the idioms of src/base/policy.h that the random programs can contain.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator

from .events import Event
from .model import Edge, Execution, Race, overlap
from .program import Program


class WithExits(Execution):
    """As if an exit were an arrival on each barrier that waits for it."""

    def synchronizes(self) -> Iterator[Edge]:
        yield from super().synchronizes()
        rounds = defaultdict(list)
        for event in self.events:
            if event.kind == "bar.arrive" and isinstance(event.barrier[1], int):
                # A named barrier waits for the warps that join it, and barrier 0 for the CTA.
                depth = 5 if event.barrier[1] else 4
                rounds[event.barrier, event.phase].append((event.thread, depth))
            elif event.kind == "arrive" and len(event.barrier) == 3:
                rounds[event.barrier, event.phase].append((event.thread, 3))
        exits = {}
        for key, arrivals in rounds.items():
            present = {thread for thread, _ in arrivals}
            units = {thread[:depth] for thread, depth in arrivals}
            exits[key] = [
                next(event for event in reversed(events) if not event.asynchronous)
                for thread, events in self.program_order.items()
                if thread not in present and thread[: arrivals[0][1]] in units
                if any(not event.asynchronous for event in events)
            ]
        for event in self.events:
            if event.kind in ("bar.leave", "wait"):
                yield from ((last, event) for last in exits.get((event.barrier, event.phase), ()))


class WithRelayedFences(WithExits):
    """And as if a ``fence.sc`` served any thread that causality order joins to it."""

    @functools.cached_property
    def _unrelayed(self) -> Execution:
        return WithExits(self.graph, self.reads_from)

    @functools.cached_property
    def _fences(self) -> list[Event]:
        return [event for event in self.events if event.sem == "sc"]

    def release_patterns(self, write: Event) -> list[Event]:
        relayed = [f for f in self._fences if write.scope >= 0 and self._unrelayed.base(f, write)]
        return super().release_patterns(write) + relayed

    def acquire_patterns(self, read: Event) -> list[Event]:
        relayed = [f for f in self._fences if read.scope >= 0 and self._unrelayed.base(read, f)]
        return super().acquire_patterns(read) + relayed * (read.kind != "red")


class WithUnscopedArrivals(WithRelayedFences):
    """And as if every arrival released, and every wait acquired, at any distance."""

    def synchronizes(self) -> Iterator[Edge]:
        yield from super().synchronizes()
        for wait in (event for event in self.events if event.kind == "wait"):
            yield from ((arrival, wait) for arrival in self.observed_by(wait))


class Idioms:
    """Names the idiom that covers a race of ``execution``."""

    def __init__(self, program: Program, execution: Execution) -> None:
        self._program, self._execution = program, execution
        self._left: dict[type, dict[frozenset[Event], Race]] = {}

    def covering(self, race: Race) -> str | None:
        first, second = race.first, race.second
        if first.proxy == "tensor":
            return race.idiom or None
        if race.lacks_proxy_fence:
            stored_to_shared = (
                first.kind in ("st", "atom", "red") and first.writes and first.location[0]
            )
            overwritten = stored_to_shared and any(
                write.kind == "copy" and self._execution.base(first, write)
                for write in self._writes_before(second, first)
            )
            return "proxy fence" if overwritten or not stored_to_shared else None
        if first.writes and second.writes and _may_store_one_value(first, second):
            return "one value"
        for write, read in (first, second), (second, first):
            if write.writes and not read.writes and self._reads_that_value_anyway(read, write):
                return "one value"
        if min(first.scope, second.scope) >= first.thread.distance(second.thread):
            if first.reads and first.writes and second.reads and second.writes:
                return "mixed-size atomics"
            if self._bytes(first) == self._bytes(second):
                return "packed elements"
        if self._ordered(WithExits, race):
            return "exit before a barrier"
        if self._ordered(WithRelayedFences, race):
            return "relayed fence.sc"
        # A copy that overwrites the one access may also be all that orders the other after it.
        copies = [
            write
            for access, other in ((first, second), (second, first))
            for write in self._writes_before(access, other)
            if write.asynchronous and write.location[0]
        ]
        if copies or any(e.asynchronous and (e.reads or e.location[0]) for e in (first, second)):
            if self._ordered(WithUnscopedArrivals, race):
                return "unscoped arrival"
        return None

    def _writes_before(self, access: Event, other: Event) -> list[Event]:
        """The writes that precede ``access``, to bytes that it and ``other`` both touch."""
        earlier = self._execution.members(self._execution.before[access.index])
        return [e for e in earlier if e.writes and overlap(e, access) and overlap(e, other)]

    def _reads_that_value_anyway(self, read: Event, write: Event) -> bool:
        """Whether ``write`` repeats a store, and the read finds that value with or without it."""
        execution = self._execution
        earlier = self._writes_before(read, write)
        latest = [a for a in earlier if not any(execution.base(a, b) for b in earlier)]
        holds_it = _may_hold_one_value(read, write) and (
            any(_may_hold_one_value(e, write) for e in latest) or not (latest or write.stored)
        )
        return any(
            execution.base(other, read) or (holds_it and execution.base(read, other))
            for other in execution.events
            if other.writes
            and other is not write
            and overlap(other, read)
            and overlap(other, write)
            if _may_store_one_value(write, other) and not execution.base(other, write)
        )

    def _bytes(self, event: Event) -> int:
        instruction = self._program.code[event.line]
        return instruction.size * instruction.vector

    def _ordered(self, model: type[Execution], race: Race) -> bool:
        if model not in self._left:
            given = self._execution
            races = model(given.graph, given.reads_from, given.fence_sc).races()
            self._left[model] = {frozenset(race[:2]): race for race in races}
        left = self._left[model].get(frozenset(race[:2]))
        return not left or (left.lacks_proxy_fence and bool(self.covering(left)))


def _may_store_one_value(a: Event, b: Event) -> bool:
    return not (a.reads or b.reads) and _may_hold_one_value(a, b)


def _may_hold_one_value(a: Event, b: Event) -> bool:
    x, y = (event.stored if event.writes else event.loaded for event in (a, b))
    if x is None or y is None:
        return True  # The reference does not follow values through copies.
    shift = 8 * (b.location[1] - a.location[1])
    x, y = x >> max(shift, 0), y >> max(-shift, 0)
    return (x ^ y) % (1 << 8 * min(a.location[2], b.location[2])) == 0
