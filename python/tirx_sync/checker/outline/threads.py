"""Work out which threads reach each operation, and under which conditions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .definitions import Scope
from .model import JUMPS, Branch, Guard, Kind, Loop, Node, Op, where
from .values import Value, apply, operands, unknown


@dataclass
class If:
    """A branch as it was read, before its condition is."""

    scope: Scope
    then: list[Draft]
    otherwise: list[Draft]


@dataclass
class Repeat:
    """A loop as it was read. Its ``body`` becomes that of ``loop``."""

    loop: Loop
    body: list[Draft]


Draft = Op | If | Repeat


def ops_in(drafts: list[Draft]) -> Iterator[Op]:
    for draft in drafts:
        if isinstance(draft, Op):
            yield draft
        else:
            yield from ops_in(
                draft.body if isinstance(draft, Repeat) else draft.then + draft.otherwise
            )


class _Reach(NamedTuple):
    """Who reaches a point. ``threads``, ``alive`` and ``guards`` are as in :class:`Op`."""

    threads: int
    alive: int
    guards: tuple[Guard, ...] = ()
    # The jumps that lie behind it in the innermost branch or loop.
    jumps: frozenset[Kind] = frozenset()
    # The threads that entered the innermost branch and the innermost loop.
    forked: int = 0
    looping: int = 0

    def entered_by(self, threads: int, guard: Guard | None) -> _Reach:
        guards = self.guards if guard is None else (*self.guards, guard)
        return _Reach(threads, self.alive, guards, frozenset(), threads, self.looping)


def settle(drafts: list[Draft], threads: int) -> list[Node]:
    return _block(drafts, _Reach(threads, threads, forked=threads))[0]


def _block(drafts: list[Draft], reach: _Reach) -> tuple[list[Node], _Reach]:
    """The nodes, and what reaches their end."""
    nodes: list[Node] = []
    for draft in drafts:
        if not reach.threads:
            break
        if isinstance(draft, Op):
            reach = _op(draft, reach, nodes)
        elif isinstance(draft, If):
            reach = _branch(draft, reach, nodes)
        else:
            reach = _loop(draft, reach, nodes)
    return nodes, reach


def _op(op: Op, reach: _Reach, nodes: list[Node]) -> _Reach:
    op.threads, op.guards, op.alive = reach.threads, reach.guards, reach.alive
    nodes.append(op)
    if op.kind not in JUMPS:
        return reach
    ends = op.kind in (Kind.EXIT, Kind.TRAP)
    op.takes_all = op.threads == (reach.forked if ends else reach.looping)
    alive = reach.alive & ~op.threads if ends else reach.alive
    return reach._replace(threads=0, alive=alive, jumps=reach.jumps | {op.kind})


def _branch(draft: If, reach: _Reach, nodes: list[Node]) -> _Reach:
    test = draft.scope.test
    taken, rest = _split(test, reach.threads)
    if rest is None or not taken:
        return _roles(draft, taken, reach, nodes)
    if taken != reach.threads and draft.otherwise:
        rest = test  # The other side runs in the threads left out, whatever the rest says.
    guard, skipping = Guard.of(rest), _split(test, reach.threads, holds=False)[0]
    then, first = _block(draft.then, reach.entered_by(taken, guard))
    otherwise, second = _block(draft.otherwise, reach.entered_by(skipping, guard.opposite))
    nodes.append(Branch(guard, then, otherwise))
    if not first.jumps | second.jumps:
        return reach
    after = reach._replace(jumps=reach.jumps | first.jumps | second.jumps)
    for gone, left in ((first, second), (second, first)):
        if not gone.threads and taken == skipping:
            return after._replace(threads=left.threads, alive=left.alive, guards=left.guards)
    together = first.threads == second.threads
    passing = apply("or", _passing(first, reach), _passing(second, reach))
    return after._replace(
        threads=first.threads | second.threads,
        alive=first.alive | second.alive,
        guards=(*reach.guards, Guard.of(passing if together else unknown())),
    )


def _roles(draft: If, taken: int, reach: _Reach, nodes: list[Node]) -> _Reach:
    """A known branch, whose sides different threads take."""
    for op in () if taken else draft.then:
        if isinstance(op, Op):
            op.passed_by = reach.threads
    then, first = _block(draft.then, reach._replace(threads=taken))
    others = reach._replace(threads=reach.threads & ~taken, alive=first.alive, jumps=first.jumps)
    otherwise, second = _block(draft.otherwise, others)
    nodes += then + otherwise
    ends = [end.guards for end in (first, second) if end.threads] or [reach.guards]
    guards = ends[0] if ends[0] == ends[-1] else (*reach.guards, Guard(unknown(), True))
    return second._replace(threads=first.threads | second.threads, guards=guards)


def _loop(draft: Repeat, reach: _Reach, nodes: list[Node]) -> _Reach:
    entering, rest = _split(draft.loop.runs(0), reach.threads)
    if not entering:
        return reach
    inside = reach.entered_by(entering, None if rest is None else Guard.of(rest))
    draft.loop.body, after = _block(draft.body, inside._replace(looping=entering))
    nodes.append(draft.loop)
    if Kind.EXIT not in after.jumps:
        return reach
    alive = after.alive if rest is None else reach.alive
    skipping = Value() if rest is None else apply("not", rest)
    passing = apply("or", skipping, _passing(after, reach))
    together = after.threads in (0, reach.threads) and passing.terms
    guards = (*reach.guards, Guard.of(passing if together else unknown()))
    jumps = reach.jumps | {Kind.EXIT}
    return reach._replace(threads=reach.threads & alive, alive=alive, guards=guards, jumps=jumps)


def _passing(end: _Reach, outer: _Reach) -> Value:
    """When control gets from ``outer`` to ``end`` without a jump."""
    test = Value(int(end.threads != 0))
    for guard in end.guards[len(outer.guards) :]:
        test = apply("and", test, guard.test if guard.holds else apply("not", guard.test))
    return test


def _split(test: Value, threads: int, holds: bool = True) -> tuple[int, Value | None]:
    """The threads for which ``test`` may go this way, and what else it depends on for them."""
    if not test.terms:
        return threads & (where(test.known) if holds else ~where(test.known)), None
    if inner := operands(test, "not"):
        return _split(inner[0], threads, not holds)
    if parts := operands(test, "and" if holds else "or"):
        threads, first = _split(parts[0], threads, holds)
        threads, second = _split(parts[1], threads, holds)
        if first is None or second is None:
            return threads, first or second
        return threads, apply("and", first, second)
    if parts := operands(test, "or" if holds else "and"):
        sides = [_split(part, threads, holds) for part in parts]
        for (some, rest), (others, _) in (sides, sides[::-1]):
            if not others or (some == threads and rest is None):
                return some, rest
        threads = sides[0][0] | sides[1][0]
    return threads, test if holds else apply("not", test)
