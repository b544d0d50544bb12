"""A persistent kernel's schedule that cuts the last waves along K, and the sum of their shares."""

from __future__ import annotations

from typing import Any

from tvm.script import tirx as T

from ..compiler import operands
from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics.group import GroupLike
from . import _args, _memory, _threads
from ._build import either, emit, register, when
from ._divisors import Divisor, fixed
from .fan_in import FanIn

_VECTOR = 4  # The floats in one access to a share.
_CHUNK = 32  # The most floats that a thread adds up at a time, of three shares or more.
_NOTHING = T.float32(-0.0)  # Adding it changes no bit.
_MOST_BATCHED = 8  # Shares that it loads at a time.


@T.meta_class
class StreamK:
    """Deals tiles of ``steps`` steps to the workers of a persistent kernel, in equal amounts.

    The first tiles go round whole. The steps of the others are laid end to end and cut into a range
    for each worker, so a worker may get only a share of a tile. :class:`ShareSum` adds those up.
    Any argument may be a run-time value. Made ahead of ``T.device_entry()``, it then leaves its
    divisions to the host. After :meth:`init`, each role walks the same pieces.

    Parameters
    ----------
    tiles, steps
        How many tiles there are, and how many steps along K each takes.
    workers
        How many CTAs or clusters share them.
    whole
        How many tiles go round whole. By default all if the waves are full, and otherwise all but
        the last two waves.
    splits
        If it is not 0, each of the other tiles is cut into this many shares instead, as in split-K.

    Attributes
    ----------
    tile, first_step, steps
        The current piece: its tile, and its range of steps, which is never empty.
    share, shares
        Its place among the pieces of that tile, in the order of K, and how many those are.

    Examples
    --------
    >>> work = StreamK(tiles, steps, workers=132)
    >>> work.init(cta)
    >>> while work.valid():
    ...     for k in range(work.first_step, work.first_step + work.steps):
    ...         total[0] += X[work.tile, k, tid]
    ...     work.next_tile()
    """

    # A worker takes the pieces of its range from last to first. It then starts at step 0 of one
    # tile and ends at the last step of another, so all workers are near one K, and share L2.

    @_args.checked
    def __init__(
        self, tiles: Expr, steps: Expr, *, workers: Expr, whole: Expr = None, splits: Expr = 0
    ) -> None:
        tiles, splits = _args.index("tiles", tiles), _args.index("splits", splits)
        self._steps = Divisor(_args.index("steps", steps, _args.POSITIVE))
        self._workers = fixed(_args.index("workers", workers, _args.POSITIVE))
        if whole is not None:
            whole = _args.index("whole", whole, range((operands.constant(tiles) or 2**31 - 1) + 1))
        self._whole = fixed(_whole_tiles(tiles, self._workers, whole, splits))
        never = whole is not None and whole.same_as(tiles)
        self._cut_tiles = T.int32(0) if never else fixed(tiles - self._whole)
        self._slots = _slots(self._cut_tiles, self._workers, splits)
        # Every `_span` tiles are cut into `_parts` ranges. The first `_longer` have a step more.
        self._span = fixed(T.max(_choose(splits > 0, 1, self._cut_tiles), 1))
        length = self._span * self._steps.value
        self._parts = Divisor(T.min(_choose(splits > 0, splits, self._workers), length))
        self._short = Divisor(T.truncdiv(length, self._parts.value))
        self._long = Divisor(self._short.value + 1)
        self._longer = fixed(T.truncmod(length, self._parts.value))
        self._ranges = fixed(T.truncdiv(self._cut_tiles, self._span) * self._parts.value)

    @_args.checked
    def init(self, worker: Expr) -> None:
        """In the kernel, ahead of the roles: go to the first piece of the worker of that index."""
        worker = _args.index("worker", worker, range(operands.constant(self._workers) or 2**31))
        self._next_whole, self._next_range = register("int32", worker), register("int32", worker)
        self._set, self._part, self._begin, self._end = (register("int32", 0) for _ in range(4))
        self._piece = [register("int32", 0) for _ in range(6)]
        self.tile, self.first_step, self.steps, self.share, self.shares, self._first_slot = (
            field[0] for field in self._piece
        )
        self.next_tile()

    @staticmethod
    @_args.checked
    def slots(tiles: int, workers: int, *, whole: int | None = None, splits: int = 0) -> int:
        """How many shares of a tile a :class:`ShareSum` needs room for."""
        tiles, workers = (
            _args.index("tiles", tiles),
            _args.index("workers", workers, _args.POSITIVE),
        )
        splits = _args.index("splits", splits)
        cut_tiles = tiles - _whole_tiles(tiles, workers, whole, splits)
        return _args.static("slots", T.max(_slots(cut_tiles, workers, splits), 1))

    def valid(self) -> Expr:
        """Whether there is a current piece."""
        return self.steps > 0

    def next_tile(self) -> None:
        """Move to this worker's next piece."""
        tile = self._next_whole[0]
        with either(tile < self._whole) as (is_whole, is_cut):
            with is_whole:
                self._take(tile, 0, self._steps.value, 0, 1)
                T.buffer_store(self._next_whole, tile + self._workers, [0])
            with is_cut:
                self._take(0, 0, 0)
                if operands.constant(self._cut_tiles) != 0:
                    self._next_share()

    def _next_share(self) -> None:
        begin, end, number = self._begin[0], self._end[0], self._next_range[0]
        with when(T.And(T.EQ(begin, end), number < self._ranges)):
            T.buffer_store(self._set, self._parts.into(number), [0])
            T.buffer_store(self._part, number - self._set[0] * self._parts.value, [0])
            T.buffer_store(self._begin, self._start_of(self._part[0]), [0])
            T.buffer_store(self._end, self._start_of(self._part[0] + 1), [0])
            T.buffer_store(self._next_range, number + self._workers, [0])
        with when(begin < end):
            tile = T.Bind(self._steps.into(end - 1))
            origin = tile * self._steps.value
            start, first = T.Bind(T.max(begin, origin)), T.Bind(self._part_at(origin))
            self._take(
                self._whole + self._set[0] * self._span + tile,
                start - origin,
                end - start,
                self._part[0] - first,
                self._part_at(origin + self._steps.value - 1) - first + 1,
                self._set[0] * self._parts.value + first + tile,
            )
            T.buffer_store(self._end, start, [0])

    def _take(self, *fields: Expr) -> None:
        for field, value in zip(self._piece, fields, strict=False):
            T.buffer_store(field, value, [0])

    def _start_of(self, part: Expr) -> Expr:
        return part * self._short.value + T.min(part, self._longer)

    def _part_at(self, step: Expr) -> Expr:
        return T.max(self._long.into(step), self._short.into(T.max(step - self._longer, 0)))


def _choose(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if operands.constant(condition) is None:
        return T.Select(condition, then, otherwise)
    return T.int32(then if operands.constant(condition) else otherwise)


def _whole_tiles(tiles: Expr, workers: Expr, whole: Expr, splits: Expr) -> Expr:
    if whole is not None:
        return whole
    left_over = T.truncmod(tiles, workers)
    streamed = _choose(left_over > 0, T.max(tiles - left_over - workers, 0), tiles)
    return _choose(splits > 0, 0, streamed)


def _slots(cut_tiles: Expr, workers: Expr, splits: Expr) -> Expr:
    return _choose(splits > 0, cut_tiles * splits, cut_tiles + T.min(cut_tiles, 1) * (workers - 1))


@T.meta_class
class ShareSum:
    """Adds up the shares of each tile of a :class:`StreamK`, in the order of K.

    The share that finishes last does so, through a :class:`FanIn`. So every run gives the same
    bits, nothing needs a reset, and no limit on residency can hang it. A whole tile costs nothing.

    Parameters
    ----------
    work
        The schedule.
    state
        ``FanIn.state_bytes(slots * teams)`` of global memory, zeroed once, where ``slots`` is
        ``StreamK.slots(...)``.
    scratch
        Global memory for ``slots * teams`` shares, each of ``size`` floats for each thread.
    size
        The floats of a tile that one thread holds: a multiple of 4.
    group
        The threads that hold a share: ``"cta"``, a ``NamedBarrier``, ``"warp"`` or ``"thread"``.
    teams, team
        If several groups of a worker each hold a part of its tile: how many, and which this is.
    registers
        How many a thread has to spare. More keep more loads in flight.
    pool
        TVM's ``SMEMPool``, for the word that tells a group its ticket. By default it is static.

    Examples
    --------
    >>> sums = ShareSum(work, state, scratch, 128, group=warpgroup, teams=2, team=wg)
    >>> sums.reduce(acc)
    >>> if sums.last:
    ...     store(acc, work.tile)
    """

    @_args.checked
    def __init__(
        self,
        work: StreamK,
        state: Any,
        scratch: Any,
        size: int,
        *,
        group: GroupLike = "cta",
        teams: int = 1,
        team: Expr = 0,
        registers: int = 64,
        pool: Any = None,
    ) -> None:
        if not isinstance(work, StreamK):
            raise BrokenRule(f"work must be a StreamK, got {operands.show(work)}")
        self._work, self._teams = work, _args.static("teams", teams)
        self._size = _args.static("size", size, range(_VECTOR, 2**16, _VECTOR))
        self._team = _args.index("team", team, range(self._teams))
        self._registers = _args.static("registers", registers, range(8, 256, 8))
        members = _threads.Group(group)
        self._rank, self._threads = members.rank(), T.int32(members.size())
        slots, counters = (T.max(n, 1) * self._teams for n in (work._slots, work._cut_tiles))
        least = (operands.constant(slots) or 1) * (operands.constant(self._threads) or 1) * size
        start = _memory.base("scratch", scratch, size=4 * least, align=16)
        vectors = T.int64(slots) * (size // _VECTOR) * self._threads
        self._shares = _memory.view(start, "float32", vectors, _VECTOR, name="shares")
        self._fan = FanIn(state, 2, tiles=counters, group=group, pool=pool)
        self._last = register("bool", T.bool(True))
        self._is_cut = work.shares > 1 if operands.constant(work._cut_tiles) != 0 else False

    @property
    def last(self) -> Expr:
        """After ``reduce`` or ``wait``: whether this group has, or is to make, the tile's sum."""
        return self._last[0]

    @_args.checked
    def reduce(self, values: Any, *, pred: Expr = True) -> None:
        """Sum the tile in the local ``values``, if this share is the last. It makes the four calls.

        A thread whose ``pred`` is false, in every share, moves no data. If ``pred`` differs within
        a warp, ptxas keeps the enclosing loop out of its uniform registers.
        """
        self.draw()
        self.wait()
        self.exchange(values, pred=pred)
        self.signal()

    def draw(self) -> None:
        """Take a ticket. Nothing that waits for another CTA may lie between this and ``signal``."""
        work = self._work
        with when(self._is_cut):
            self._fan.draw(
                (work.tile - work._whole) * self._teams + self._team, parties=work.shares
            )

    def wait(self) -> None:
        """Settle ``last``. The last share then waits for the others."""
        T.buffer_store(self._last, T.bool(True), [0])
        with when(self._is_cut):
            self._fan.wait()
            T.buffer_store(self._last, self._fan.last, [0])

    @_args.checked
    def exchange(self, values: Any, at: Expr = 0, *, pred: Expr = True) -> None:
        """Leave ``values`` for the last share, or there replace them by their sum.

        They are this thread's floats from number ``at`` on, both multiples of 4.
        """
        count = operands.registers("values", values).count
        _args.static("the length of values", count, range(_VECTOR, self._size + 1, _VECTOR))
        at = _args.index("at", at, range(0, self._size - count + 1, _VECTOR))
        floats = _memory.local_elements("values", values, "float32", count)
        with when(self._is_cut), when(pred), either(self.last) as (in_last, in_others):
            with in_last, either(T.EQ(self._work.shares, 2)) as (of_two, of_more):
                with of_two:
                    for first in range(0, count, self._registers):
                        self._add_other(floats[first : first + self._registers], at + first)
                with of_more:
                    chunk = min(_CHUNK, self._registers // 2)
                    for first in range(0, count, chunk):
                        self._add_up(floats[first : first + chunk], at + first)
            with in_others:
                for first in range(0, count, _VECTOR):
                    to = self._vector(self._work.share, at + first)
                    emit(T.ptx["st.global.cg.v4.f32"](to, *floats[first : first + _VECTOR]))

    def signal(self) -> None:
        """Publish this share to the last."""
        with when(self._is_cut):
            self._fan.signal()

    def _vector(self, share: Expr, at: Expr) -> Expr:
        """The threads' vectors lie side by side."""
        slot = T.int64((self._work._first_slot + share) * self._teams + self._team)
        first = slot * (self._size // _VECTOR * self._threads) + self._rank
        return self._shares.ptr_to([first + T.int64(at // _VECTOR * self._threads), 0])

    def _load(self, share: Expr, at: Expr, count: int, into: Any) -> list[Expr]:
        floats = [into[i] for i in range(count)]
        for i in range(0, count, _VECTOR):
            vector = self._vector(share, at + i)
            emit(T.ptx["ld.global.cg.v4.f32"](*floats[i : i + _VECTOR], vector))
        return floats

    def _add_other(self, floats: list[Expr], at: Expr) -> None:
        """Two shares give the same sum in either order."""
        other = T.alloc_local((len(floats),), "float32")
        _add(floats, self._load(1 - self._work.share, at, len(floats), other))

    def _add_up(self, floats: list[Expr], at: Expr) -> None:
        """Load the other shares a batch at a time, and add this one in its place among them."""
        count, own, others = len(floats), self._work.share, self._work.shares - 1
        batch = min(self._registers // count - 1, _MOST_BATCHED)
        sums, *parts = (T.alloc_local((count,), "float32") for _ in range(1 + batch))
        total = [sums[i] for i in range(count)]
        _clear(sums)
        with T.serial(0, others, step=batch, unroll=False) as first:
            for i, part in enumerate(parts):
                with either(first + i < others) as (exists, is_beyond):
                    with exists:
                        self._load(first + i + T.int32(first + i >= own), at, count, part)
                    with is_beyond:
                        _clear(part)
            for i, part in enumerate(parts):
                _add_if(T.And(T.EQ(first + i, own), own < others), total, floats)
                _add(total, [part[j] for j in range(count)])
        for value in floats:
            T.buffer_store(
                value.source, T.Select(own < others, _NOTHING, value), list(value.indices)
            )
        _add(floats, total)


def _clear(floats: Any) -> None:
    with T.unroll(floats.shape[0]) as i:
        T.buffer_store(floats, _NOTHING, [i])


def _add_if(condition: Expr, totals: list[Expr], terms: list[Expr]) -> None:
    """Under a branch, the compiler would hold both the old totals and the new."""
    chosen = T.Bind(condition)
    _add(totals, [T.Select(chosen, term, _NOTHING) for term in terms])


def _add(totals: list[Expr], terms: list[Expr]) -> None:
    """TVM's own additions flush subnormals."""
    emit(*(T.ptx["add.rn.f32"](a, a, b) for a, b in zip(totals, terms, strict=True)))
