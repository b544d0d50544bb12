"""Work out which threads reach each operation, and under which conditions."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .definitions import Scope
from .model import JUMPS, Branch, Guard, Kind, Loop, Node, Op, where
from .values import Symbol, Value, apply, operands, unknown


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


@dataclass(frozen=True)
class _Reach:
    threads: int
    guards: tuple[Guard, ...] = ()
    # The jumps that were passed under a condition that is not known.
    jumps: frozenset[Kind] = frozenset()


class Settler:
    def __init__(self, threads: int) -> None:
        self._alive = threads

    def settle(self, drafts: list[Draft]) -> list[Node]:
        return self._block(drafts, _Reach(self._alive))[0]

    def _block(self, drafts: list[Draft], reach: _Reach) -> tuple[list[Node], _Reach]:
        """The nodes, and what reaches their end."""
        nodes: list[Node] = []
        for draft in drafts:
            if not reach.threads:
                break
            if isinstance(draft, Op):
                reach = self._op(draft, reach, nodes)
            elif isinstance(draft, If):
                reach = self._branch(draft, reach, nodes)
            else:
                reach = self._loop(draft, reach, nodes)
        return nodes, reach

    def _op(self, op: Op, reach: _Reach, nodes: list[Node]) -> _Reach:
        op.threads, op.guards, op.alive = reach.threads, reach.guards, self._alive
        nodes.append(op)
        if op.kind not in JUMPS:
            return reach
        if op.kind is Kind.EXIT and not op.guards:
            self._alive &= ~op.threads
        return _Reach(0, reach.guards, reach.jumps | {op.kind})

    def _branch(self, draft: If, reach: _Reach, nodes: list[Node]) -> _Reach:
        test = draft.scope.test
        taken, rest = _split(test, reach.threads)
        if rest is None or not taken:
            then, after_then = self._block(draft.then, replace(reach, threads=taken))
            others = replace(reach, threads=reach.threads & ~taken)
            otherwise, after_otherwise = self._block(draft.otherwise, others)
            nodes += then + otherwise
            return _rejoin(reach, [after_then, after_otherwise])
        if taken != reach.threads and draft.otherwise:
            rest = test  # The other side runs in the threads left out, whatever the rest says.
        guard = Guard.of(rest)
        inside = [(*reach.guards, guard), (*reach.guards, guard.opposite)]
        skipping = _split(apply("not", test), reach.threads)[0]
        then, after_then = self._block(draft.then, _Reach(taken, inside[0]))
        otherwise, after_otherwise = self._block(draft.otherwise, _Reach(skipping, inside[1]))
        nodes.append(Branch(guard, then, otherwise))
        jumps = reach.jumps | after_then.jumps | after_otherwise.jumps
        for gone, left in ((after_then, after_otherwise), (after_otherwise, after_then)):
            if not gone.threads and taken == skipping:
                return replace(left, jumps=jumps)
        threads = after_then.threads | after_otherwise.threads
        if not after_then.jumps | after_otherwise.jumps:
            return reach
        doubt = _doubt([*after_then.guards, *after_otherwise.guards], reach.guards)
        return _Reach(threads, (*reach.guards, doubt), jumps)

    def _loop(self, draft: Repeat, reach: _Reach, nodes: list[Node]) -> _Reach:
        entering, rest = _split(draft.loop.runs(0), reach.threads)
        if not entering:
            return reach
        guards = reach.guards if rest is None else (*reach.guards, Guard.of(rest))
        draft.loop.body, after = self._block(draft.body, _Reach(entering, guards))
        nodes.append(draft.loop)
        if Kind.EXIT not in after.jumps:
            return reach
        guards = (*reach.guards, _doubt(list(after.guards), reach.guards))
        return _Reach(reach.threads & self._alive, guards, reach.jumps | {Kind.EXIT})


def _rejoin(before: _Reach, ends: list[_Reach]) -> _Reach:
    """What follows the two sides of a known branch, which different threads took."""
    guards = before.guards
    jumps = before.jumps.union(*(end.jumps for end in ends))
    ends = [end for end in ends if end.threads]
    if len(ends) == 1:
        return replace(ends[0], jumps=jumps)
    if any(end.guards != guards for end in ends):
        guards = (*guards, Guard(unknown(), True))
    return _Reach(sum(end.threads for end in ends), guards, jumps)


def _doubt(inner: list[Guard], outer: tuple[Guard, ...]) -> Guard:
    """A guard for code that a jump under ``inner`` may have skipped."""
    tests = tuple(guard.test for guard in inner if guard not in outer)
    return Guard(Value.of(Symbol("depends", object(), tests)), True)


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
