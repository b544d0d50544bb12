"""Which assignment a variable or a local buffer has its value from, at a point of the text."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from .values import Symbol, Value, apply, unknown

_LOOK_BACK = 24
_MAX_DEPTH = 24


@dataclass(eq=False)
class Scope:
    """The body of a loop, or one side of a branch. Both sides have the same ``start``."""

    parent: Scope | None
    start: int
    read_test: Callable[[], Value] | None = None
    is_while: bool = False
    lanes: int | None = None  # Of a vectorized loop.
    end: int = 0

    def __post_init__(self) -> None:
        self.chain: tuple[Scope, ...] = (self, *(self.parent.chain if self.parent else ()))

    @property
    def span(self) -> range:
        """The positions within it."""
        return range(self.start, self.end + 1)

    @functools.cached_property
    def test(self) -> Value:
        assert self.read_test is not None
        return self.read_test()

    @functools.cached_property
    def loops(self) -> list[Scope]:
        """The loops around it, innermost first."""
        return [scope for scope in self.chain if scope.parent and scope.read_test is None]


class Point(NamedTuple):
    """A point of the text. Assignments with a lower position come before it."""

    position: int
    scope: Scope

    @property
    def loop(self) -> int:
        return self.scope.loops[0].start if self.scope.loops else 0


@dataclass(eq=False)
class _Assignment:
    point: Point
    read: Callable[[], Value] | None
    index: Callable[[], Value] | None
    value: Value | None = None


class _Carried(NamedTuple):
    """An element whose value is not known, after so many of its buffer's assignments."""

    target: Hashable
    element: Value
    count_before: int


class Definitions:
    """Assignments, recorded in the order of the text and read only when a rule needs them."""

    def __init__(self) -> None:
        self._assignments: dict[Hashable, list[_Assignment]] = {}
        self._found: dict[Hashable, Value | None] = {}
        self._depth = 0

    def __contains__(self, target: Hashable) -> bool:
        return target in self._assignments

    def assign(
        self,
        target: Hashable,
        point: Point,
        read: Callable[[], Value] | None = None,
        index: Callable[[], Value] | None = None,
    ) -> None:
        """Record an assignment: of an unknown value without ``read``, of all without ``index``."""
        self._assignments.setdefault(target, []).append(_Assignment(point, read, index))

    def forget_after(self, position: int) -> None:
        for assignments in self._assignments.values():
            del assignments[_count_before(assignments, position + 1) :]

    def binding(self, target: Hashable, point: Point) -> Value:
        """The value of a variable that is bound and never assigned again."""
        assignments = self._assignments[target]
        return self._value(assignments[_count_before(assignments, point.position) - 1])

    def element(self, target: Hashable, index: Value, point: Point) -> Value:
        """The value of an element of a local buffer."""
        assignments = self._assignments.get(target, [])
        count = _count_before(assignments, point.position)
        key = (target, index, count, point.scope)
        if key not in self._found:
            self._found[key] = self._merge(assignments, count, index, point)
        found = self._found[key]
        if found is None:
            return Value.of(
                Symbol("unknown", _Carried(*key[:3]), loop=_carrier(assignments, point))
            )
        return found

    def after_trips(self, value: Value, loop: Scope, trips: int) -> Value:
        """What ``value``, read at the end of a loop's body, is when that many trips are done."""
        assert loop.parent is not None
        before, end = Point(loop.start, loop.parent), Point(loop.end + 1, loop)

        @functools.cache
        def at_start(trip: int, symbol: Symbol) -> Value | None:
            if symbol.loop != loop.start or not isinstance(symbol.key, _Carried):
                return None
            target, index, count = symbol.key
            if count != _count_before(self._assignments[target], loop.start):
                return None  # It is from the middle of a trip.
            if trip == 0:
                return self.element(target, index, before)
            return self.element(target, index, end).substitute(
                functools.partial(at_start, trip - 1)
            )

        return value.substitute(functools.partial(at_start, trips - 1))

    def _merge(
        self, assignments: list[_Assignment], count: int, index: Value, point: Point
    ) -> Value | None:
        carrier = _carrier(assignments, point)
        cases: list[tuple[Value, Value]] = []
        around = point.scope.chain
        for assignment in reversed(assignments[max(0, count - _LOOK_BACK) : count]):
            if assignment.point.position < carrier:
                return None
            inner = [scope for scope in assignment.point.scope.chain if scope not in around]
            if inner and any(scope.start == inner[-1].start for scope in around):
                continue  # It is on the other side of a branch.
            apart = (assignment.index() - index).constant if assignment.index else 0
            if apart:
                continue
            if apart is None or any(scope.read_test is None for scope in inner):
                return None
            test = Value(1)
            for scope in inner:
                test = apply("and", test, scope.test)
            if test.constant != 0:
                whole = assignment.read is None and assignment.index is None
                value = self._value(assignment)
                cases.append((test, _element_of(value, index) if whole else value))
                if test.constant:
                    break
        else:
            if carrier or count > _LOOK_BACK or not cases:
                return None
        # What was never assigned may be anything, so the earliest case needs no test.
        merged = cases.pop()[1]
        for test, value in reversed(cases):
            merged = apply("select", test, value, merged)
        return merged

    def _value(self, assignment: _Assignment) -> Value:
        if assignment.value is None:
            if assignment.read is None or self._depth > _MAX_DEPTH:
                assignment.value = unknown(assignment.point.loop)
            else:
                self._depth += 1
                assignment.value = assignment.read()
                self._depth -= 1
        return assignment.value


def _element_of(whole: Value, index: Value) -> Value:
    (symbol,) = whole.terms
    return Value.of(Symbol("unknown", (symbol, index), loop=symbol.loop))


def _count_before(assignments: list[_Assignment], position: int) -> int:
    return bisect.bisect_left(assignments, position, key=lambda each: each.point.position)


def _carrier(assignments: list[_Assignment], point: Point) -> int:
    """Where the innermost loop around ``point`` that holds one of ``assignments`` starts, or 0."""
    for loop in point.scope.loops:
        if _count_before(assignments, loop.start) < _count_before(assignments, loop.end + 1):
            return loop.start
    return 0
