"""Every outcome that the axioms of the PTX memory model (8.10) allow a small program."""

from __future__ import annotations

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from .events import Event, Graph, Trace
from .model import Edge, Execution, conflicts, morally_strong
from .program import Program, Thread


class Outcome(NamedTuple):
    """The final registers of each thread, and words of global memory by offset, except zeros."""

    registers: frozenset[tuple[tuple[Thread, str], int]]
    memory: frozenset[tuple[int, int]]

    @classmethod
    def of(cls, registers: dict[Thread, dict[str, int]], memory: dict[int, int]) -> Outcome:
        named = (((t, name), v) for t, values in registers.items() for name, v in values.items())
        return cls(
            *(frozenset(pair for pair in pairs if pair[1]) for pairs in (named, memory.items()))
        )

    def register(self, thread: Thread, name: str) -> int:
        return dict(self.registers).get((thread, name), 0)

    def word(self, offset: int) -> int:
        return dict(self.memory).get(offset, 0)


def outcomes(program: Program, repeats: int = 1, load_buffering: bool = True) -> set[Outcome]:
    """The outcomes of the executions in which no thread loops back more than ``repeats`` times."""
    return {
        outcome
        for execution, final in executions(program, repeats)
        if load_buffering or not has_load_buffering(execution)
        for outcome in outcomes_of(program, execution, final)
    }


def outcomes_of(program: Program, execution: Execution, final: dict[int, set]) -> Iterator[Outcome]:
    registers = {trace.thread: trace.registers for trace in execution.graph.traces}
    for values in itertools.product(*final.values()):
        yield Outcome.of(registers, dict(program.initial) | dict(zip(final, values, strict=True)))


def executions(program: Program, repeats: int = 1) -> Iterator[tuple[Execution, dict[int, set]]]:
    """Each consistent execution, with the values that each word of global memory may end with.

    ``execution.races()`` gives its races. Accesses must be of 32 bits, and none asynchronous.
    """
    if any(each.source or (each.address and each.size != 4) for each in program.code):
        raise NotImplementedError("outcomes are for programs of 32-bit accesses, with no copies")
    for traces in itertools.product(*_traces(program, repeats)):
        events = [event for trace in traces for event in trace.events]
        sources = {read: _sources(program, read, events) for read in events if read.reads}
        if not all(sources.values()):
            continue
        graph = Graph(program, traces)
        fences = [event for event in events if event.sem == "sc"]
        pairs = [pair for pair in itertools.combinations(fences, 2) if morally_strong(*pair)]
        for chosen in itertools.product(*sources.values()):
            reads_from = dict(zip(sources, chosen, strict=True))
            if _out_of_thin_air(reads_from, events):
                continue
            for execution in _fence_sc_orders(Execution(graph, reads_from), pairs):
                yield execution, _final_values(execution)


def has_load_buffering(execution: Execution) -> bool:
    """Whether no order of execution runs each write before the reads of it."""
    graph, done = execution.graph, {None}
    while ready := [
        event
        for event in graph.events
        if event not in done
        and done.issuperset([execution.reads_from.get(event), *graph.after[event]])
        and all(any(map(done.issuperset, ways)) for ways in graph.triggers.get(event, ()))
    ]:
        done.update(ready)
    return len(done) <= len(graph.events)


def _initial(program: Program, location: tuple) -> int:
    return dict(program.initial).get(location[1], 0) if location[0] is None else 0


def _sources(program: Program, read: Event, events: list[Event]) -> list[Event | None]:
    writes = [e for e in events if e.writes and e.location == read.location and e is not read]
    initial = [None] * (read.loaded == _initial(program, read.location))
    return initial + [write for write in writes if write.stored == read.loaded]


def _traces(program: Program, repeats: int) -> list[list[Trace]]:
    """For each thread, its path for each choice among the values that its reads might return."""
    # For each location, its values, and the sets of writes through which each can be computed.
    values: dict[tuple, dict[int, set[frozenset]]] = {}

    def candidates(location: tuple) -> dict[int, set[frozenset]]:
        return values.setdefault(location, {_initial(program, location): {frozenset()}})

    def paths(thread: Thread, prefix: tuple[int, ...] = ()) -> Iterator[Trace]:
        given = iter(prefix)

        def read(event: Event) -> int:
            for value in given:
                return value
            raise _Undecided(event.location)

        try:
            yield Trace(program, thread, read, repeats)
        except _Undecided as undecided:
            (location,) = undecided.args
            for value in candidates(location):
                yield from paths(thread, (*prefix, value))

    changed = True
    while changed:
        traces, changed = [list(paths(thread)) for thread in program.positions], False
        for trace in itertools.chain(*traces):
            for at, write in enumerate(event for event in trace.events if event.writes):
                inputs = (candidates(read.location)[read.loaded] for read in write.depends)
                ways = {frozenset().union(*chosen) for chosen in itertools.product(*inputs)}
                # No value depends on itself (8.10.4), so it passes through no write twice.
                ways = {way | {(trace.thread, at)} for way in ways if (trace.thread, at) not in way}
                if not ways <= candidates(write.location).get(write.stored, set()):
                    candidates(write.location).setdefault(write.stored, set()).update(ways)
                    changed = True
    return [[trace for trace in choices if trace.finished] for choices in traces]


class _Undecided(Exception):
    """A path has come to a read for which no value is chosen yet."""


def _acyclic(edges: Iterable[tuple[Hashable, Hashable]]) -> bool:
    sorter = graphlib.TopologicalSorter()
    for earlier, later in edges:
        sorter.add(later, earlier)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return False
    return True


def _out_of_thin_air(reads_from: dict[Event, Event | None], events: list[Event]) -> bool:
    """8.10.4: a cycle of dependencies and reads-from."""
    return not _acyclic(
        (reads_from[read], write) for write in events if write.writes for read in write.depends
    )


def _fence_sc_orders(execution: Execution, pairs: list[Edge]) -> Iterator[Execution]:
    """8.9.3 and 8.10.2: each consistent way to order the pairs that causality leaves open."""
    # More edges only forbid more, so an order is dropped as soon as a part of it fails.
    if any(execution.base(event, event) for event in execution.events):
        return
    if not all(_final_values(execution, every_memory=True).values()):
        return
    for a, b in pairs:
        if not (execution.base(a, b) or execution.base(b, a)):
            for edge in (a, b), (b, a):
                ordered = Execution(
                    execution.graph, execution.reads_from, [*execution.fence_sc, edge]
                )
                yield from _fence_sc_orders(ordered, pairs)
            return
    yield execution


def _final_values(execution: Execution, every_memory: bool = False) -> dict[Hashable, set[int]]:
    """For each place that is written, what ends a coherence order that satisfies the axioms."""
    places = defaultdict(list)
    for event in execution.events:
        if event.location and (every_memory or event.location[0] is None):
            places[event.location].append(event)
    final = {}
    for location, events in places.items():
        if writes := [event for event in events if event.writes]:
            final[location if every_memory else location[1]] = {
                write.stored
                for coherence in _coherence_orders(execution, writes)
                if _consistent(execution, events, coherence)
                for write in writes
                if not any((write, other) in coherence for other in writes)
            }
    return final


def _coherence_orders(execution: Execution, writes: list[Event]) -> Iterator[set[Edge]]:
    """8.9.6 and 8.10.1. Writes that race stay unrelated. The initial write, None, comes first."""

    def extend(order: set[Edge], edges: list[Edge]) -> Iterator[set[Edge]]:
        for a, b in edges:
            earlier = [a, *(x for x, y in order if y is a)]
            later = [b, *(y for x, y in order if x is b)]
            order = order | set(itertools.product(earlier, later))
        if any((write, write) in order for write in writes):
            return
        for a, b in conflicts(writes):
            if morally_strong(a, b) and (a, b) not in order and (b, a) not in order:
                yield from extend(order, [(a, b)])
                yield from extend(order, [(b, a)])
                return
        yield order

    caused = [pair for pair in itertools.permutations(writes, 2) if execution.causes(*pair)]
    return extend({(None, write) for write in writes}, caused)


def _consistent(execution: Execution, events: list[Event], coherence: set[Edge]) -> bool:
    """Whether the accesses to one location satisfy the axioms that speak of communication."""
    sources = {read: execution.reads_from[read] for read in events if read.reads}
    # 8.9.7
    reads_from = [(write, read) for read, write in sources.items() if write]
    reads_before = [
        (read, write)
        for read, source in sources.items()
        for write in events
        if write is not read and (source, write) in coherence
    ]
    # 8.10.3: no write comes between what an atomic reads and what it writes.
    if any((w, read) in coherence and morally_strong(read, w) for read, w in reads_before):
        return False
    # 8.10.6
    if any(execution.causes(later, earlier) for earlier, later in reads_from + reads_before):
        return False
    # 8.10.5
    program_order = [(a, b) for a, b in itertools.combinations(events, 2) if a.thread == b.thread]
    edges = [*program_order, *reads_from, *reads_before, *(pair for pair in coherence if pair[0])]
    return _acyclic(pair for pair in edges if morally_strong(*pair))
