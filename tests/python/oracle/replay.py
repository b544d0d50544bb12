"""Recovers an execution from the values that a run's threads read.

It relies on two habits of ``generate``: stores to one place write different values, and on a word
that takes additions, each write has a bit of its own. A load may have read any write, however old.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from .events import Event, Graph, Trace
from .model import Execution, morally_strong, overlap
from .program import MEMORY_BYTES, MULTICAST, Program, Thread


def replay(
    program: Program, log: Callable[[Thread], Sequence[int]], found: Mapping[Thread, Sequence[int]]
) -> Execution:
    """The execution in which each thread reads its ``log``, and its reductions what they ``found``.

    Weak reads are left out of reads-from: they observe no other thread's write.
    """
    traces = []
    for thread in program.positions:
        read = functools.partial(_read, iter(log(thread)), iter(found.get(thread, ())))
        traces.append(Trace(program, thread, read))
    graph = Graph(program, traces)
    places = defaultdict(list)
    for event in sorted(graph.events, key=lambda event: event.position):
        if event.location and not event.issue:
            places[event.location].append(event)
    # The values that these write are not followed, so a zero there need not be the initial one.
    opaque = [
        event for event in graph.events if event.writes and event.kind in ("copy", "mbarrier")
    ]
    reads_from: dict[Event, Event | None] = {}
    for events in places.values():
        writers = {event.stored: event for event in events if event.writes}
        if not any(overlap(events[0], write) for write in opaque):
            writers.setdefault(0, None)
        reads = [event for event in events if event.reads and event.scope >= 0]
        reads_from |= {read: writers[read.loaded] for read in reads if read.loaded in writers}
    return Execution(graph, reads_from)


def _read(log: Iterator[int], found: Iterator[int], event: Event) -> int | None:
    if event.kind == "red":
        return next(found)
    if event.alias == MULTICAST and event.location[1] >= 2 * MEMORY_BYTES:
        return None  # A load through the multicast address logs one sum.
    return next(log)


def with_forced_fence_order(execution: Execution) -> Execution:
    """Add each edge of Fence-SC order whose reverse would break the causality axiom (8.10.6).

    No other is added, so that a pair races if some Fence-SC order leaves it unordered.
    """
    fences = [event for event in execution.events if event.sem == "sc"]
    if len({fence.thread for fence in fences}) < 2:
        return execution
    everyone, before = sum(1 << fence.index for fence in fences), execution.before
    # For each event, the fences before whatever precedes it in communication order.
    visible: dict[Event, int] = defaultdict(int)
    readers: dict[tuple, int] = defaultdict(int)
    for read, source in execution.reads_from.items():
        readers[read.location, source] |= before[read.index] & everyone
        if source:
            visible[read] |= before[source.index] & everyone
    for (location, source), earlier in readers.items():
        for write in execution.events if earlier else ():
            if write.writes and write.location == location and write is not source:
                if (
                    source is None
                    or source in execution.observed_by(write)
                    or execution.causes(source, write)
                ):
                    visible[write] |= earlier
    for read, writes in execution.observed.items():  # Through atomics and barriers too.
        for write in writes:
            visible[read] |= before[write.index] & everyone
    forced = []
    for last in fences:
        firsts = 0
        for event, earlier in visible.items():
            firsts |= earlier * execution.base(event, last)
        firsts &= ~before[last.index] & ~(1 << last.index)
        forced += [
            (first, last) for first in execution.members(firsts) if morally_strong(first, last)
        ]
    if not forced:
        return execution
    order = [*execution.fence_sc, *forced]
    return with_forced_fence_order(Execution(execution.graph, execution.reads_from, order))
