"""Inputs that lead along a path. A path is believed only once such inputs are found."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from .outline.model import Guard, Kernel, Op, distinct, where
from .outline.values import Number, Symbol, Value

Inputs = dict[Symbol, Number]

_SEARCHES: weakref.WeakKeyDictionary[Kernel, dict[frozenset[Guard], Inputs | None]] = (
    weakref.WeakKeyDictionary()
)
_ATTEMPTS = 1500
_MOST_FAILURES = 200
_MOST_TRIPS = 4096
_MOST_TRIPS_BY_THREAD = 32


def inputs_for(kernel: Kernel, guards: Iterable[Guard]) -> Inputs | None:
    """Inputs under which all the guards hold that inputs can settle, if any are found."""
    guards, known = frozenset(guards), _SEARCHES.setdefault(kernel, {})
    if any(guard.opposite in guards for guard in guards):
        return None
    if guards not in known and sum(found is None for found in known.values()) < _MOST_FAILURES:
        known[guards] = next(launches(kernel, guards), None)
    return known.get(guards)


def launches(kernel: Kernel, guards: Iterable[Guard], *values: Value) -> Iterator[Inputs]:
    """Some inputs that pass the guards and settle ``values``, from the smallest up."""
    tests = [guard for guard in {*guards, *kernel.given} if guard.test.decidable]
    everything = [*(guard.test for guard in tests), *values]
    symbols = sorted({leaf for value in everything for leaf in value.leaves}, key=_by_name)
    # A guard is tried as soon as its last input is chosen.
    due: list[list[Guard]] = [[] for _ in symbols]
    for guard in tests:
        if guard.test.leaves:
            due[max(map(symbols.index, guard.test.leaves))].append(guard)
    choices = [
        _choices(symbol, [value for value in everything if symbol in value.leaves])
        for symbol in symbols
    ]
    attempts = iter(range(_ATTEMPTS))

    def extend(chosen: Inputs) -> Iterator[Inputs]:
        depth = len(chosen)
        if depth == len(symbols):
            yield chosen
            return
        for number, _ in zip(choices[depth], attempts, strict=False):
            tried = {**chosen, symbols[depth]: number}
            if all(_passes(guard, tried) for guard in due[depth]):
                yield from extend(tried)

    return extend({})


def _by_name(symbol: Symbol) -> tuple[bool, str]:
    return symbol.limit is not None, symbol.name


def _passes(guard: Guard, inputs: Inputs) -> bool:
    truth = where(guard.test.evaluate(dict(inputs)))
    return bool(truth if guard.holds else ~truth)


def _constants(values: Iterable[Value]) -> set[int]:
    found, seen, pending = set(), set(), list(values)
    while pending:
        value = pending.pop()
        if type(value.known) is int:
            found.add(abs(value.known))
        for symbol, factor in value.terms.items():
            found.add(abs(factor))
            if symbol.role == "apply" and symbol not in seen:
                seen.add(symbol)
                pending += symbol.args
    return found


def _choices(symbol: Symbol, values: list[Value]) -> list[Number]:
    near = {number + step for number in _constants(values) for step in (-1, 0, 1)}
    near |= {0, 1, 2, 3, 2 * max(near, default=0), (symbol.limit or 1) - 1}
    numbers = sorted(number for number in near if 0 <= number < (symbol.limit or 2**31))
    offset: Number = symbol.args[0].known if symbol.args else 0
    if type(offset) is int:
        return list(numbers)
    # Threads read different elements, so one element may differ from the rest.
    return [*numbers, *((offset == offset[0]).astype(np.int64) * number for number in numbers[1:])]


def described(inputs: Inputs, values: Iterable[Value]) -> str:
    """The inputs that ``values`` depend on, as the end of a sentence."""
    named = {leaf for value in values for leaf in value.leaves}
    parts = [
        f"{symbol.name} is {number}" if type(number) is int else f"{symbol.name} differs"
        for symbol, number in inputs.items()
        if symbol in named
    ]
    return f" when {' and '.join(parts)}" if parts else ""


def instances(value: Value, threads: int) -> set[int] | None:
    """Every number that ``value`` takes over these threads and all loop trips, if few are known."""
    counters = list(value.leaves)
    limits = [counter.limit or 0 if counter.role == "counter" else 0 for counter in counters]
    if not 0 < math.prod(limits) <= (_MOST_TRIPS_BY_THREAD if value.varies else _MOST_TRIPS):
        return None
    if counters and not value.varies:  # The axis of threads is free to hold the trips.
        trips = np.indices(limits).reshape(len(limits), -1)
        return set(np.unique(value.evaluate(dict(zip(counters, trips, strict=True)))).tolist())
    found: set[int] = set()
    for trip in itertools.product(*map(range, limits)):
        found.update(distinct(value.evaluate(dict(zip(counters, trip, strict=True))), threads))
    return found


def spans(written: Value, read: Value, threads: int) -> bool | None:
    """Whether the offsets ``written`` reach from below to above ``read``. None if not known."""
    if written.terms == read.terms:
        known = distinct((Value(written.known) - Value(read.known)).known, threads)
        return known[0] <= 0 <= known[-1]
    apart = written - read
    if apart.leaves & written.leaves & read.leaves:
        return None
    if all(symbol.role == "counter" and symbol.limit for symbol in apart.terms):
        known = distinct(apart.known, threads)
        reach = [factor * ((counter.limit or 1) - 1) for counter, factor in apart.terms.items()]
        down, up = sum(min(0, each) for each in reach), sum(max(0, each) for each in reach)
        return known[0] + down <= 0 <= known[-1] + up
    numbers = instances(apart, threads)
    return None if numbers is None else min(numbers) <= 0 <= max(numbers)


def runs_throughout(op: Op, value: Value) -> bool:
    """Whether no guard can keep ``op`` from some of the threads and trips that ``value`` has."""
    if not value.leaves:
        return op.exact or type(value.known) is int
    return all(guard.decidable for guard in op.guards)
