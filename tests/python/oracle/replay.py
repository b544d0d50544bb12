"""Recovers an execution from the values that a run's threads read.

It relies on two habits of ``generate``: stores to one place write different values, and on a word
that takes additions, each write has a bit of its own. A load may have read any write, however old.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from .events import Event, Graph, Trace
from .model import Execution, morally_strong
from .program import MEMORY_BYTES, MULTICAST, Program, Thread


def replay(
    program: Program, log: Callable[[Thread], Sequence[int]], found: Mapping[Thread, Sequence[int]]
) -> Execution:
    """The execution in which each thread reads its ``log``, and its reductions what they ``found``.

    Weak reads and those of the initial value are left out of reads-from: they observe no write.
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
    reads_from: dict[Event, Event | None] = {}
    for events in places.values():
        writers = {event.stored: event for event in events if event.writes}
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
    Reading: only a write that is read forces an edge, and not one that replaces what was read. The
    writer has then seen nothing from after the other fence, so it may as well have passed its own
    first, and the program races. This is stricter than the ISA for a thread that learns of the
    order afterwards, by a relaxed message, and makes its access only then. The detector shares the
    reading, so the comparison cannot show that false error.
    """
    fences = [event for event in execution.events if event.sem == "sc"]
    if len({fence.thread for fence in fences}) < 2:
        return execution
    everyone, before = sum(1 << fence.index for fence in fences), execution.before
    # For each event, the fences before the writes that it reads or observes.
    visible: dict[Event, int] = defaultdict(int)
    for read, source in execution.reads_from.items():
        if source:
            visible[read] |= before[source.index] & everyone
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
