"""Follow states along every path through a kernel.

Threads that part at a known condition run side by side, so their operations are simply met one
after the other. Only conditions that are not known fork the path. Where such a condition cannot be
settled from the inputs either, the state that would get past it untouched is dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from .outline.model import JUMPS, Branch, Guard, Kernel, Kind, Loop, Node, Op, walk
from .outline.values import unknown
from .witness import described, inputs_for

State = TypeVar("State", bound=Hashable)

# Paths beyond these limits are not followed, which can hide a fault but not invent one.
_MOST_PATHS = 32
_MOST_STEPS = 20_000


class Trail(NamedTuple):
    """How a path came to be where it is.

    ``guards`` are the turns that mattered to its state. It has ``skipped`` if one of them went
    around something that would have changed the state, and ``looped`` if it has been around a loop.
    ``born`` is the operation that started it.
    """

    guards: frozenset[Guard] = frozenset()
    skipped: bool = False
    looped: bool = False
    born: Op | None = None


class _Path(NamedTuple):
    state: Any
    trail: Trail


# An ordered set. In its place, None means that control does not arrive.
_Paths = dict[_Path, None]


class Arrival(NamedTuple):
    """A path at an operation. At the kernel's end that is an ``EXIT`` of all threads."""

    kernel: Kernel
    op: Op
    trail: Trail
    around: tuple[Guard, ...]
    loops: tuple[Loop, ...]

    @property
    def is_end(self) -> bool:
        """Whether the last threads leave here, whatever the inputs."""
        op = self.op
        return op.kind is Kind.EXIT and op.threads == op.alive and not (op.guards or self.around)

    def condition(self, *earlier: Op) -> str | None:
        """When the path is taken, as the end of a sentence. ``None`` if it may never be.

        Code under a guard that inputs do not settle is taken to be reachable. Such a guard might
        rule out the turn that skipped something, so then it must stand around ``earlier`` as well.
        """
        born = self.trail.born
        entered = (loop for loop in self.loops if born is None or born.order not in loop.span)
        if any(_varies_with(self.op, loop) for loop in entered):
            return None  # It may not run until a trip has changed the state.
        here = {*self.around, *self.op.guards}
        guards = {*self.trail.guards, *here, *(guard for op in earlier for guard in op.guards)}
        if any(guard.test.reads_written for guard in guards) and not self._needs_only(earlier):
            return None
        shared = here.intersection(*(op.guards for op in earlier))
        if self.trail.skipped and not all(guard.decidable for guard in guards - shared):
            return None
        inputs = inputs_for(self.kernel, guards)
        if inputs is None:
            return None
        turns = self.trail.guards - shared if self.trail.skipped else set()
        if self.op.kind is Kind.EXIT:
            turns = turns | here
        return described(inputs, (guard.test for guard in turns))

    def _needs_only(self, earlier: tuple[Op, ...]) -> bool:
        """Whether the path is taken whenever the operation that begins the fault runs.

        Nothing else is certain under a test of memory that the kernel writes: the test may always
        go one way, agree with any other test, and change its answer.
        """
        turns, here = self.trail.guards, {*self.around, *self.op.guards}
        if any(guard.test.reads_written for guard in turns & here):
            return False
        first = earlier or (self.trail.born or self.op,)
        if first == (self.op,) and (turns or self.op.kind is Kind.EXIT):
            return False
        return all(turns | here <= set(op.guards) for op in first)


def follow(
    kernel: Kernel,
    kinds: Collection[Kind],
    step: Callable[[State, Arrival], State | None],
    *,
    start: Callable[[Op], State | None] = lambda op: None,
    initial: Iterable[State] = (),
    trips: int = 2,
) -> None:
    """Call ``step`` for each state at each operation of ``kinds``, and at each exit.

    It returns the next state, or ``None`` to follow this one no further. ``start`` may begin a
    new state at an operation. Loops are followed for at most ``trips`` trips.
    """
    walker = _Walk(kernel, frozenset(kinds), step, start, trips)
    paths = dict.fromkeys(_Path(state, Trail()) for state in initial)
    end = Op(Kind.EXIT, frozenset(), {}, lambda: None, kernel.threads, alive=kernel.threads)
    walker.block([*walker.relevant(kernel.body), end], paths, ())


@dataclass
class _Walk(Generic[State]):
    kernel: Kernel
    kinds: frozenset[Kind]
    step: Callable[[State, Arrival], State | None]
    start: Callable[[Op], State | None]
    trips: int

    def __post_init__(self) -> None:
        self._jumped: dict[Kind, _Paths] = {}
        self._outside = self._steps = 0
        self._starting = True
        self._loops: tuple[Loop, ...] = ()

    def relevant(self, nodes: list[Node]) -> list[Node]:
        kept: list[Node] = []
        for node in nodes:
            if isinstance(node, Op):
                # A few threads that jump are simply missing from the operations that follow.
                jumps = node.kind is Kind.EXIT or (node.kind in JUMPS and node.takes_all)
                if jumps or node.kind in self.kinds:
                    kept.append(node)
            elif isinstance(node, Branch):
                then, otherwise = self.relevant(node.then), self.relevant(node.otherwise)
                if then or otherwise:
                    kept.append(Branch(node.guard, then, otherwise))
            elif _matters(body := self.relevant(node.body)):
                kept.append(Loop(body, node.runs, node.locate, node.span, None))
        return kept

    def block(self, nodes: list[Node], paths: _Paths, around: tuple[Guard, ...]) -> _Paths | None:
        for node in nodes:
            if self._steps > _MOST_STEPS:
                return None
            if not paths and not self._starting:
                break
            if isinstance(node, Op):
                after = self._op(node, paths, around)
            elif isinstance(node, Branch):
                sides = (partial(self.block, side) for side in (node.then, node.otherwise))
                after = self._fork(node.guard, paths, around, *sides)
            else:
                after = self._trip(node, 0, paths, around)
            if after is None:
                return None
            paths = after
        return paths

    def _op(self, op: Op, paths: _Paths, around: tuple[Guard, ...]) -> _Paths | None:
        if op.kind in (Kind.BREAK, Kind.CONTINUE):
            turns = frozenset(around[self._outside :])
            jumped = self._jumped.setdefault(op.kind, {})
            # A jump that inputs do not settle may never skip what the rest of the trip does.
            for state, trail in paths if all(turn.decidable for turn in turns) else ():
                jumped[_Path(state, trail._replace(guards=trail.guards | turns))] = None
            return None
        if op.kind is Kind.TRAP:
            return None
        self._steps += len(paths)
        after: _Paths = {}
        for path in paths:
            state = self.step(path.state, Arrival(self.kernel, op, path.trail, around, self._loops))
            if state is not None:
                after[path if state is path.state else _Path(state, path.trail)] = None
        if op.kind is Kind.EXIT:
            return None if op.takes_all else paths
        if self._starting and len(after) < _MOST_PATHS and (state := self.start(op)) is not None:
            after[_Path(state, Trail(born=op))] = None
        return after

    def _fork(
        self,
        guard: Guard,
        paths: _Paths,
        around: tuple[Guard, ...],
        *sides: Callable[[_Paths, tuple[Guard, ...]], _Paths | None],
    ) -> _Paths | None:
        turns = (guard, guard.opposite)
        ends = []
        for side, turn, against in zip(sides, turns, turns[::-1], strict=True):
            entering = {path: None for path in paths if against not in path.trail.guards}
            ends.append(None if against in around else side(entering, (*around, turn)))
        if ends == [None, None]:
            return None
        joined: _Paths = {}
        written = guard.test.reads_written
        for end, other, turn in zip(ends, ends[::-1], turns, strict=True):
            for path in end or ():
                state, trail = path
                either_way = not (guard.decidable or written) if other is None else path in other
                if written and not either_way and turn in trail.guards:
                    continue  # The answer may have changed since.
                if either_way or turn in trail.guards:
                    joined[path] = None
                    continue
                skipped = other is not None and path in paths
                if (guard.decidable or not skipped) and len(joined) < _MOST_PATHS:
                    trail = trail._replace(
                        guards=trail.guards | {turn}, skipped=trail.skipped or skipped
                    )
                    joined[_Path(state, trail)] = None
        return joined

    def _trip(
        self, loop: Loop, done: int, paths: _Paths, around: tuple[Guard, ...]
    ) -> _Paths | None:
        """The paths that leave the loop after ``done`` trips or more."""
        test = loop.runs(done)
        run = partial(self._body, loop, done)
        if not test.terms:
            return paths if test.constant == 0 else run(paths, around)
        return self._fork(Guard.of(test), paths, around, run, lambda leaving, _: leaving)

    def _body(self, loop: Loop, done: int, paths: _Paths, around: tuple[Guard, ...]) -> _Paths:
        outer = self._jumped, self._outside, self._starting, self._loops
        self._loops = (*self._loops, loop)
        self._jumped, self._outside, self._starting = {}, len(around), self._starting and not done
        if done and _may_end_unseen(loop):
            around = (*around, Guard(unknown(), True))
        marked = {_looped(path) if done else path: path for path in paths}
        ended = self.block(loop.body, dict.fromkeys(marked), around) or {}
        ended = {**ended, **self._jumped.get(Kind.CONTINUE, {})}
        ended = {marked.get(path, path): None for path in ended}
        leaving = self._jumped.get(Kind.BREAK, {})
        self._jumped, self._outside, self._starting, self._loops = outer
        # States are started on the first trip only. The last would leave the same ones behind.
        leaving.update((path, None) for path in ended if not done and _each_trip(path, loop))
        if done + 1 == self.trips:
            settled = {path.state for path in paths}
            ended = {path: None for path in ended if path.state in settled}
        elif ended and ended.keys() != paths.keys():
            ended = self._trip(loop, done + 1, ended, around) or {}
        return {**ended, **leaving}


def _looped(path: _Path) -> _Path:
    return _Path(path.state, path.trail._replace(looped=True))


def _varies_with(op: Op, loop: Loop) -> bool:
    return any(leaf.loop in loop.span for guard in op.guards for leaf in guard.test.leaves)


def _each_trip(path: _Path, loop: Loop) -> bool:
    """Whether every trip of the loop starts this path."""
    born = path.trail.born
    return born is not None and born.order in loop.span and not _varies_with(born, loop)


def _may_end_unseen(loop: Loop) -> bool:
    ops = (node for node in walk(loop.body) if isinstance(node, Op))
    return any(op.kind in (Kind.BREAK, Kind.EXIT) and _varies_with(op, loop) for op in ops)


def _matters(body: list[Node]) -> bool:
    """Whether a loop's body does more than steer the loop."""
    return any(
        node.kind not in (Kind.BREAK, Kind.CONTINUE, Kind.TRAP)
        if isinstance(node, Op)
        else isinstance(node, Loop) or _matters(node.then + node.otherwise)
        for node in body
    )
