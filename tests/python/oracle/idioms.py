"""The races that production kernels rely on, for which a warning may stand in for an error."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from .events import Event
from .model import Edge, Execution, Race


class RelayedFences(Execution):
    """As if a barrier could lie between a ``fence.sc`` and the thread that touches the flag."""

    @functools.cached_property
    def _barriers(self) -> Execution:
        return Execution(self.graph, {})

    @functools.cached_property
    def _fences(self) -> list[Event]:
        return [event for event in self.events if event.sem == "sc"]

    def release_patterns(self, write: Event) -> list[Event]:
        relayed = [f for f in self._fences if write.scope >= 0 and self._barriers.base(f, write)]
        return super().release_patterns(write) + relayed

    def acquire_patterns(self, read: Event) -> list[Event]:
        relayed = [f for f in self._fences if read.scope >= 0 and self._barriers.base(read, f)]
        return super().acquire_patterns(read) + relayed * (read.kind != "red")


class ExecutionOrder(Execution):
    """As if every signal released and every wait acquired."""

    def synchronizes(self) -> Iterator[Edge]:
        yield from ((write, read) for read, write in self.reads_from.items() if write)
        for wait in (event for event in self.events if event.kind == "wait"):
            yield from ((arrival, wait) for arrival in self.observed_by(wait))


class Idioms:
    """Names the idiom that covers a race of ``execution``."""

    def __init__(self, execution: Execution) -> None:
        self._arguments = execution.graph, execution.reads_from, execution.fence_sc

    @functools.cached_property
    def _relayed(self) -> dict[frozenset[Event], Race]:
        return {frozenset(race[:2]): race for race in RelayedFences(*self._arguments).races()}

    @functools.cached_property
    def _executed(self) -> Execution:
        return ExecutionOrder(*self._arguments)

    def covering(self, race: Race) -> str | None:
        first, second = race.first, race.second
        if race.lacks_proxy_fence:
            stored_to_shared = first.writes and not first.asynchronous and first.location[0]
            return None if stored_to_shared else "proxy fence"
        if first.writes and second.writes and _may_store_one_value(first, second):
            return "one value"
        for copy, other in (first, second), (second, first):
            if copy.asynchronous and copy.reads and self._executed.base(copy, other):
                return "finished asynchronous read"
        if any(event.sem == "sc" for event in self._arguments[0].events):
            left = self._relayed.get(frozenset(race[:2]))
            if not left or (left.lacks_proxy_fence and self.covering(left)):
                return "relayed fence.sc"
        return None


def _may_store_one_value(a: Event, b: Event) -> bool:
    if a.kind == "copy" or b.kind == "copy":
        return True  # The reference does not follow values through copies.
    if a.reads or b.reads:
        return False
    shift = 8 * (b.location[1] - a.location[1])
    x, y = a.stored >> max(shift, 0), b.stored >> max(-shift, 0)
    return (x ^ y) % (1 << 8 * min(a.location[2], b.location[2])) == 0
