"""The rule that a bulk store has read its source before that is overwritten, or its CTA exits."""

from __future__ import annotations

import weakref

from .groups import GROUP_KINDS, InFlight, loops_around
from .outline.model import Guard, Kernel, Kind, Loop, Op
from .outline.values import Symbol, Value
from .paths import Arrival, follow
from .rule import Fault, hidden, named, rule, sink
from .witness import inputs_for, instances

_WRITES = (Kind.STORE, Kind.ASYNC_COPY)
_MOST_STAGES = 8
_STEM = "cp.async.bulk"


class _Stores:
    """One walk, shared by the two rules."""

    def __init__(self, kernel: Kernel) -> None:
        self.overwritten: list[Fault] = []
        self.abandoned: list[Fault] = []
        self._kernel = kernel
        self._waits = [op for op in kernel.ops(Kind.WAIT_GROUP) if "bulk" in op.modifiers]
        stores = any(map(self._start, kernel.ops(Kind.ASYNC_COPY)))
        if stores and not hidden(kernel, "commit_group", "wait_group"):
            follow(kernel, {*_WRITES, *GROUP_KINDS}, self._step, start=self._start)

    @staticmethod
    def _start(op: Op) -> InFlight | None:
        is_store = op.kind is Kind.ASYNC_COPY and "bulk_group" in op.modifiers
        return InFlight(op, op.threads) if is_store else None

    def _step(self, store: InFlight, arrival: Arrival) -> InFlight | None:
        op = arrival.op
        if op.kind in GROUP_KINDS:
            return store.after(op, "bulk")
        # A write in another role may be held back until this one has waited.
        if not op.threads & store.threads or (loops := loops_around(store.op, arrival)) is None:
            return store
        if op.kind is not Kind.EXIT and not self._overwrites(arrival, store.op, loops):
            return store
        if (when := arrival.condition(store.op)) is None:
            return None
        missing = f"no {store.lacks(_STEM)} comes between"
        if op.kind is Kind.EXIT:
            message = f"{missing} a bulk store and {sink(arrival)}{when}"
            self.abandoned.append(Fault(store.op, message, downgraded=True))
        else:
            message = f"{missing} {named(store.op)} and this write to its source{when}"
            self.overwritten.append(Fault(op, message))
        return None

    def _overwrites(self, arrival: Arrival, store: Op, loops: list[Loop]) -> bool:
        write = arrival.op
        written, read = write.place("address"), store.place("source")
        if not (written and read and written.buffer.root == read.buffer.root) or written.rank:
            return False
        plain = written.buffer.row_major and read.buffer.row_major
        if not (plain or written.buffer is read.buffer):
            return False
        own = written.offset.leaves - read.offset.leaves
        counters = {s for s in (written.offset - read.offset).leaves if s.role == "counter"}
        guards = (*write.guards, *store.guards)
        if any(guard.test.leaves & (own | counters) for guard in guards) or not write.exact:
            return False
        if (trips := self._nearest_trips(counters, store, arrival)) is None:
            return False
        target, source = _at(written.offset, trips), _at(read.offset, trips)
        leaves = target.leaves | source.leaves
        moving = {s for s in leaves for loop in loops if s.loop in loop.span}
        moving -= {s for s in own if s.role == "counter" and store.order not in s.key.span}
        if not moving:
            return _reaches(target, source, write.threads)
        counter = moving.pop()
        if moving or counter.role != "counter" or len(loops) > 1:
            return False
        # In a ring of stages the write comes several trips later, unless a wait lies between.
        waits = any(wait.order in loops[0].span for wait in self._waits)
        return any(
            _reaches(_at(target, {counter: trip}), _at(source, {counter: 0}), write.threads)
            and self._has_trip(loops[0], trip, write)
            for trip in range(1, 2 if waits else _MOST_STAGES + 1)
        )

    def _nearest_trips(
        self, counters: set[Symbol], store: Op, arrival: Arrival
    ) -> dict[Symbol, int] | None:
        """The last trip of the store's own loops, and the first of the write's.

        They are all that the path stands for, where a wait may cover the other trips.
        """
        write, trips = arrival.op, {}
        for counter in counters:
            span = counter.key.span
            if store.order not in span:
                if any(wait.order in span for wait in self._waits):
                    trips[counter] = 0
            elif write.order not in span and any(
                arrival.trail.looped or span.start <= wait.order < write.order
                for wait in self._waits
            ):
                breaks = any(op.order in span for op in self._kernel.ops(Kind.BREAK))
                if breaks or not counter.limit:
                    return None
                trips[counter] = counter.limit - 1
        return trips

    def _has_trip(self, loop: Loop, trip: int, op: Op) -> bool:
        if not (test := loop.runs(trip)).terms:
            return bool(test.constant)
        guards = (*op.guards, Guard.of(test))
        return test.decidable and inputs_for(self._kernel, guards) is not None


def _at(value: Value, trips: dict[Symbol, int]) -> Value:
    return value.substitute(lambda symbol: Value(trips[symbol]) if symbol in trips else None)


def _reaches(written: Value, read: Value, threads: int) -> bool:
    """Whether one of the offsets ``written`` is that of the store's first byte."""
    offsets = instances(written - read, threads)
    return offsets is not None and 0 in offsets


_WALKS: weakref.WeakKeyDictionary[Kernel, tuple[list[Fault], list[Fault]]] = (
    weakref.WeakKeyDictionary()
)


def _faults(kernel: Kernel) -> tuple[list[Fault], list[Fault]]:
    if kernel not in _WALKS:
        stores = _Stores(kernel)
        _WALKS[kernel] = stores.overwritten, stores.abandoned
    return _WALKS[kernel]


@rule(
    "data-race",
    "Commit the store, and call cp.async.bulk.wait_group.read before the barrier that lets "
    "threads write.",
)
def source_overwritten(kernel: Kernel) -> list[Fault]:
    return _faults(kernel)[0]


@rule("exited-cta", "Commit the store, and call cp.async.bulk.wait_group.read 0 before the end.")
def exit_under_store(kernel: Kernel) -> list[Fault]:
    return _faults(kernel)[1]
