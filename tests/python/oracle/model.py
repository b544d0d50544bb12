"""Chapter 8 of the PTX ISA 9.1, for one execution: causality order, and the data races.

A set of events is an integer, with a bit for each ``Event.index``.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .events import ACQUIRES, RELEASES, Event, Graph
from .program import MULTICAST

Edge = tuple[Event, Event]


class Race(NamedTuple):
    """If ``lacks_proxy_fence``, ``first`` precedes ``second`` in base causality order.

    ``idiom`` names one that is already known to cover it.
    """

    first: Event
    second: Event
    lacks_proxy_fence: bool
    idiom: str = ""


def overlap(a: Event, b: Event) -> bool:
    """8.2.1, taken to hold of aliases too."""
    (memory, start, size), (other_memory, other_start, other_size) = a.location, b.location
    return (
        memory == other_memory and start < other_start + other_size and other_start < start + size
    )


def morally_strong(a: Event, b: Event) -> bool:
    """8.7. A fence is in the generic proxy, and an alias is as another proxy (8.6).

    Reading: a multicast address is not, since signalling through it is what it is for.
    """
    if a.proxy != b.proxy:
        return False
    if a.location and b.location and a.location != b.location:
        return False
    if a.location and b.location and a.alias != b.alias:
        if MULTICAST not in (a.alias, b.alias) or min(a.scope, b.scope) < 0:
            return False
        return min(a.scope, b.scope) >= a.thread.distance(b.thread)
    if a.thread == b.thread and not (a.asynchronous or b.asynchronous):
        return True
    return a.scope >= 0 and a.scope >= a.thread.distance(b.thread) <= b.scope


class Execution:
    """A graph of events, the write that each read reads from, and a Fence-SC order (8.9.3).

    ``reads_from`` gives None for the initial write. It may leave out a read that observes nothing.
    """

    def __init__(
        self, graph: Graph, reads_from: Mapping[Event, Event | None], fence_sc: Sequence[Edge] = ()
    ) -> None:
        self.graph, self.events = graph, graph.events
        self.reads_from, self.fence_sc = reads_from, fence_sc
        self.program_order = {trace.thread: trace.events for trace in graph.traces}
        self.proxy_fences = [e for e in self.events if e.kind in ("fence.proxy", "launch")]
        self.observed: dict[Event, list[Event]] = {}
        self.observers: dict[Event, int] = defaultdict(int)
        for read in itertools.chain(reads_from, (e for e in self.events if e.kind == "wait")):
            for write in self.observed_by(read):
                self.observers[write] |= 1 << read.index
        self.before = self._close([*self.synchronizes(), *fence_sc])

    def observed_by(self, read: Event) -> list[Event]:
        """8.9.2: the writes that precede ``read`` in observation order."""
        if read not in self.observed:
            writes = self.observed[read] = []
            if read.kind == "wait":
                # Reading: arrivals are atomic with each other whatever their scopes, so a wait
                # observes all those of its phase and of the phases before.
                writes += [e for e in self.graph.arrivals[read.barrier] if e.phase <= read.phase]
            elif (write := self.reads_from.get(read)) and morally_strong(write, read):
                writes += [write, *(self.observed_by(write) if write.reads else ())]
        return self.observed[read]

    def release_patterns(self, write: Event) -> list[Event]:
        """8.8: the first operation of each release pattern that ends in ``write``."""
        if write.asynchronous or write.scope < 0:
            return [write] if write.sem in RELEASES else []
        return [
            event
            for event in self.program_order[write.thread]
            if event.sem in RELEASES
            and event.index <= write.index
            and (event.kind == "fence" or _on_one_location(event, write))
        ]

    def acquire_patterns(self, read: Event) -> list[Event]:
        """8.8: the last operation of each acquire pattern that starts with ``read``."""
        if read.scope < 0 or read.kind == "red":  # 8.11.1
            return []
        return [
            event
            for event in self.program_order[read.thread]
            if event.sem in ACQUIRES
            and event.index >= read.index
            and (event.kind == "fence" or (event.kind != "red" and _on_one_location(event, read)))
        ]

    def synchronizes(self) -> Iterator[Edge]:
        """8.9.4, item 4. The graph holds the barriers and launches."""
        observed: dict[Event, set[Event]] = defaultdict(set)
        for read, writes in self.observed.items():
            for last in self.acquire_patterns(read) if writes else ():
                observed[last].update(writes)
        firsts = {write: self.release_patterns(write) for write in set().union(*observed.values())}
        for last, writes in observed.items():
            for write in writes:
                for first in firsts[write]:
                    if morally_strong(first, last):
                        yield first, last

    def _close(self, edges: Iterable[Edge]) -> list[int]:
        """8.9.5: for each event, the set that precedes it in base causality order."""
        after = [[earlier.index for earlier in self.graph.after[event]] for event in self.events]
        for first, last in edges:
            after[last.index].append(first.index)
        # Completion is not transitive (8.9.1.1): it hands on the copy, and not the copy's past.
        before = [sum(1 << copy.index for copy in event.completes) for event in self.events]
        # Sweeping by position follows most edges forwards, so that few sweeps are needed.
        order = sorted(range(len(after)), key=lambda index: self.events[index].position)
        changed = True
        while changed:
            changed = False
            for index in order:
                found = before[index]
                for earlier in after[index]:
                    found |= before[earlier] | 1 << earlier
                if found != before[index]:
                    before[index], changed = found, True
        return before

    def base(self, x: Event, y: Event) -> bool:
        """8.9.5: whether ``x`` precedes ``y`` in base causality order."""
        return bool(self.before[y.index] >> x.index & 1)

    def proxy_preserved(self, x: Event, y: Event) -> bool:
        """8.9.5: the same in proxy-preserved base causality order, for overlapping operations.

        Reading: the text lists only the alias fence. By 8.6, the path also needs a fence out of
        the proxy of ``x``, and one into that of ``y``. An asynchronous copy's completion includes
        the first of these (9.7.9.25.2).
        """
        if not self.base(x, y):
            return False
        if MULTICAST in (x.alias, y.alias) and (not x.writes or morally_strong(x, y)):
            return True  # Reading: only what a write leaves in one alias can be missed in another.
        if x.proxy == y.proxy and x.alias == y.alias:
            if x.proxy in ("generic", "async") or x.thread.distance(y.thread) == 0:
                return True
        needed = [(x.proxy, x)] if x.proxy not in ("generic", "async") else []
        needed += [("alias", x)] if x.alias != y.alias else []
        needed += [(y.proxy, y)] if y.proxy != "generic" else []
        reached = [x]
        for proxy, access in needed:
            reached = [
                fence
                for fence in self.proxy_fences
                if _covers(fence, proxy, access)
                and any(self.base(earlier, fence) for earlier in reached)
            ]
        return any(self.base(earlier, y) for earlier in reached)

    def causes(self, x: Event, y: Event) -> bool:
        """8.9.5: the same in causality order."""
        if self.proxy_preserved(x, y):
            return True
        between = self.observers.get(x, 0) & self.before[y.index]
        return any(self.proxy_preserved(z, y) for z in self.members(between))

    def members(self, events: int) -> Iterator[Event]:
        while events:
            yield self.events[index := events.bit_length() - 1]
            events ^= 1 << index

    def ordered_by_copy(self, x: Event, y: Event, precedes: Callable[..., bool]) -> bool:
        """Whether an asynchronous write to their common bytes lies between them, by ``precedes``.

        Reading: completion does not hand on the copy's past, but coherence order is transitive
        (8.9.6), so what the copy overwrites is over before whatever follows the copy.
        """
        start = max(x.location[1], y.location[1])
        end = min(x.location[1] + x.location[2], y.location[1] + y.location[2])
        return any(
            z.location[0] == x.location[0]
            and z.location[1] <= start < end <= z.location[1] + z.location[2]
            and self.base(z, y)
            and precedes(z, y)
            and (precedes(x, z) or self.ordered_by_copy(x, z, precedes))
            for z in self._copies
            if z is not x and z is not y
        )

    @functools.cached_property
    def _copies(self) -> list[Event]:
        return [event for event in self.events if event.kind == "copy" and event.writes]

    def _precedes(self, x: Event, y: Event) -> bool:
        """Causality order, were there only one proxy."""
        return bool(self.before[y.index] & (1 << x.index | self.observers.get(x, 0)))

    def races(self) -> list[Race]:
        """8.7.1: the conflicting pairs that are neither in causality order nor morally strong."""
        found = []
        for x, y in conflicts(event for event in self.events if event.proxy != "tensor"):
            if morally_strong(x, y) or self.causes(x, y) or self.causes(y, x):
                continue
            orders = (x, y), (y, x)
            if unfenced := next((pair for pair in orders if self._precedes(*pair)), None):
                if not self.ordered_by_copy(*unfenced, self.causes):
                    found.append(Race(*unfenced, True))
            elif not any(self.ordered_by_copy(*pair, self._precedes) for pair in orders):
                found.append(Race(x, y, False))
        return found


def conflicts(events: Iterable[Event]) -> Iterator[Edge]:
    """8.7.1: each pair of overlapping operations of which one writes, in the order of the code."""
    accesses = defaultdict(list)
    for event in events:
        if event.location:
            accesses[event.location[0]].append(event)
    for group in accesses.values():
        group.sort(key=lambda event: event.location[1])
        writes = [event for event in group if event.writes]
        passed = 0
        for at, x in enumerate(group):
            passed += x.writes
            end = x.location[1] + x.location[2]
            for y in group[at + 1 :] if x.writes else writes[passed:]:
                if y.location[1] >= end:
                    break
                yield (x, y) if x.position <= y.position else (y, x)


def _on_one_location(a: Event, b: Event) -> bool:
    same = (a.location, a.barrier) == (b.location, b.barrier) and not a.asynchronous
    return same and (a.alias == b.alias or MULTICAST in (a.alias, b.alias))


def _covers(fence: Event, proxy: str, access: Event) -> bool:
    """Whether ``fence`` orders ``access`` across ``proxy`` (9.7.13.4)."""
    if fence.kind == "launch":  # 8.9.4, the last sentence.
        return True
    if fence.proxy != proxy:
        return False
    if proxy not in ("alias", "async"):
        # Reading: these proxies are caches of one CTA, as item 2 in 8.9.5 implies.
        return fence.thread.distance(access.thread) == 0
    # Reading: any thread along the path may run an async fence, as it may an alias fence.
    memory = access.location[0]
    if fence.space == "shared::cta":
        return memory == (fence.thread.launch, fence.thread.cta)
    if fence.space == "shared::cluster":
        return memory is not None and fence.thread.distance(access.thread) <= 1
    return not fence.space or memory is None
