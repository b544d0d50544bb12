"""Rules on mbarriers: their counts, where they live, and their initialization."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator

from ..arch import ARRIVAL_COUNTS
from .outline.model import Guard, Kernel, Kind, Op, distinct, whole_warps
from .outline.values import Place, Value, apply
from .paths import Arrival, follow
from .rule import BARRIERS, Fault, Pending, hidden, is_closed, named, rule, starting_at, who
from .witness import described, inputs_for, instances, runs_throughout

_LIMIT = ARRIVAL_COUNTS[-1]
_USES = (Kind.MBARRIER_ARRIVE, Kind.MBARRIER_TX, Kind.MBARRIER_WAIT, Kind.COMMIT, Kind.ASYNC_COPY)
_ALL = (Kind.MBARRIER_INIT, Kind.MBARRIER_INVAL, *_USES)
_OFFSETS: weakref.WeakKeyDictionary[Op, set[int] | None] = weakref.WeakKeyDictionary()


def _placed(kernel: Kernel, *kinds: Kind) -> list[tuple[Op, Place]]:
    return [(op, place) for op in kernel.ops(*kinds) if (place := op.place("mbarrier"))]


def _offsets(op: Op, place: Place) -> set[int] | None:
    if op not in _OFFSETS:
        _OFFSETS[op] = instances(place.offset, op.threads)
    return _OFFSETS[op]


def reach(op: Op, place: Place) -> range:
    """Offsets in its root among which lie all the mbarriers that ``op`` may name."""
    if (offsets := _offsets(op, place)) is not None:
        return range(min(offsets), max(offsets) + 1)
    view = place.buffer
    start, known = view.start.constant, distinct(place.offset.known, op.threads)[0]
    if start is None or view.size is None or not 0 <= known - start < view.size:
        return range(2**32)
    return range(start, start + view.size)


def surely_same(a: Op, b: Op) -> bool:
    """Whether two operations name one mbarrier, or stages of one array of them."""
    first, second = a.place("mbarrier"), b.place("mbarrier")
    if first is None or second is None or first.buffer.root != second.buffer.root:
        return False
    these, those = _offsets(a, first), _offsets(b, second)
    if these is not None and those is not None:
        return bool(these & those)
    return first.buffer is second.buffer and Value(first.offset.known) == Value(second.offset.known)


def _is_remote(kernel: Kernel, op: Op, place: Place) -> str | None:
    """When ``op`` names another CTA's mbarrier, if it surely can."""
    if place.rank is None or kernel.cluster == 1:
        return None
    own = apply("eq", place.rank, kernel.rank)
    ours = kernel.rank.leaves
    if not own.decidable or any(not g.test.decidable and g.test.leaves - ours for g in op.guards):
        return None
    inputs = inputs_for(kernel, (*op.guards, Guard.of(own, False)))
    return None if inputs is None else described(inputs, [own])


@rule("mbarrier-count")
def bad_count(kernel: Kernel) -> Iterator[Fault]:
    for op in kernel.ops(Kind.MBARRIER_INIT, Kind.MBARRIER_ARRIVE, Kind.MBARRIER_TX):
        for name, least, noun in (("count", 1, "arrivals"), ("bytes", 0, "bytes")):
            numbers = op.numbers(name)
            bad = [number for number in numbers if not least <= number <= _LIMIT]
            if bad and (op.exact or bad == numbers):
                yield Fault(op, f"{op.kind.value} cannot count {bad[0]} {noun}")


@rule("mbarrier-space")
def outside_shared_memory(kernel: Kernel) -> Iterator[Fault]:
    for op, place in _placed(kernel, *_ALL):
        if (space := place.buffer.space) != "shared":
            yield Fault(op, f"the mbarrier {place.buffer.name} is in {space} memory, not in shared")


@rule("mbarrier-remote-wait")
def remote_wait(kernel: Kernel) -> Iterator[Fault]:
    for op, place in _placed(kernel, Kind.MBARRIER_WAIT, Kind.MBARRIER_INIT, Kind.MBARRIER_INVAL):
        if (when := _is_remote(kernel, op, place)) is not None:
            yield Fault(op, f"{op.kind.value} names another CTA's mbarrier{when}")


@rule("mbarrier-remote-arrive")
def local_arrive_on_remote(kernel: Kernel) -> Iterator[Fault]:
    for op, place in _placed(kernel, Kind.MBARRIER_ARRIVE, Kind.MBARRIER_TX):
        local = op.modifiers & {"shared", "shared::cta"}
        if local and (when := _is_remote(kernel, op, place)) is not None:
            message = f"{op.kind.value} in its shared::cta form names another CTA's mbarrier"
            yield Fault(op, message + when)


@rule("mbarrier-uninitialized")
def uninitialized(kernel: Kernel) -> Iterator[Fault]:
    inits = _placed(kernel, Kind.MBARRIER_INIT)
    if len(inits) < len(kernel.ops(Kind.MBARRIER_INIT)) or hidden(kernel, "mbarrier.init"):
        return
    covered = [(op, place.buffer.root, _offsets(op, place)) for op, place in inits]

    @functools.cache
    def setting_up(root: object, first: int, last: int) -> tuple[Op, ...]:
        return tuple(
            op
            for op, within, offsets in covered
            if within == root and (offsets is None or any(first <= at <= last for at in offsets))
        )

    doubtful: dict[tuple[Op, ...], list[Op]] = {}
    for op, place in _placed(kernel, *_USES):
        for first, last in _needed(op, place) if place.buffer.space == "shared" else ():
            found = setting_up(place.buffer.root, first, last)
            if not found:
                yield Fault(op, f"{_element(place, first, last)} is used but never initialized")
                break
            sure = (init.order < op.order and set(init.guards) <= set(op.guards) for init in found)
            if place.rank is None and not any(sure):
                doubtful.setdefault(found, []).append(op)
    for found, uses in doubtful.items():
        yield from _uses_before(kernel, found, uses)
    if kernel.ops(Kind.MBARRIER_INVAL):
        yield from _uses_after_inval(kernel)


def _needed(op: Op, place: Place) -> list[tuple[int, int]]:
    """Ranges of offsets, each of which surely has an mbarrier that ``op`` uses."""
    offsets = _offsets(op, place)
    if offsets is not None and runs_throughout(op, place.offset):
        return [(offset, offset) for offset in sorted(offsets)]
    within = reach(op, place)
    return [(within[0], within[-1])]


def _element(place: Place, first: int, last: int) -> str:
    view, start = place.buffer, place.buffer.start.constant
    if first != last or start is None or view.size == 8 or view.is_pool:
        return f"the mbarrier in {view.name}"
    return f"the mbarrier {view.name}[{(first - start) // 8}]"


def _uses_before(kernel: Kernel, inits: tuple[Op, ...], uses: list[Op]) -> list[Fault]:
    faults = []

    def step(threads: int, arrival: Arrival) -> int | None:
        op = arrival.op
        if op in inits or op.kind is Kind.EXIT:
            return None
        if op in uses and op.threads & threads:
            if (when := arrival.condition()) is not None:
                faults.append(Fault(op, f"{op.kind.value} comes before {named(inits[0])}{when}"))
            return None
        # A role that is later in the text may initialize it while this one waits here.
        later = any(init.order > op.order and not init.threads & op.threads for init in inits)
        if later and op.kind in (*BARRIERS, Kind.MBARRIER_WAIT, Kind.STRONG):
            return threads & ~op.threads or None
        return threads

    follow(kernel, {*_ALL, *BARRIERS, Kind.STRONG}, step, initial=[kernel.threads])
    return faults


def _uses_after_inval(kernel: Kernel) -> list[Fault]:
    faults = []

    # The threads of the state are those that surely come after it.
    def step(inval: Pending, arrival: Arrival) -> Pending | None:
        op = arrival.op
        if op.kind is Kind.MBARRIER_INIT:
            return None
        if is_closed(op) and op.threads & inval.threads:
            return inval._replace(threads=inval.threads | op.threads)
        place = op.place("mbarrier")
        if not (place and op.threads & inval.threads and place == inval.op.place("mbarrier")):
            return inval
        if op.kind in _USES and not place.offset.terms:
            if (when := arrival.condition(inval.op)) is not None:
                faults.append(Fault(op, f"{op.kind.value} comes after {named(inval.op)}{when}"))
        return None

    follow(kernel, {*_ALL, Kind.BARRIER}, step, start=starting_at(Kind.MBARRIER_INVAL))
    return faults


@rule("mbarrier-init-race")
def init_race(kernel: Kernel) -> list[Fault]:
    faults = []

    def start(op: Op) -> Pending | None:
        place = op.place("mbarrier") if op.kind is Kind.MBARRIER_INIT else None
        if place is None:
            return None
        # A thread may rely on its own init, unless another thread repeats it.
        alone = op.threads.bit_count() == 1 or not (op.exact and place.offset.uniform)
        return Pending(op, kernel.threads & ~op.threads if alone else kernel.threads)

    def step(init: Pending, arrival: Arrival) -> Pending | None:
        op = arrival.op
        if op.kind in _USES and (place := op.place("mbarrier")) and surely_same(init.op, op):
            early = who(threads) if (threads := op.surely_among(init.threads)) else ""
            if place.rank is not None:
                early = "another CTA" if _is_remote(kernel, op, place) is not None else ""
            if early and (when := arrival.condition(init.op)) is not None:
                barrier = "barrier" if place.rank is None else "cluster barrier"
                message = f"no {barrier} comes between {named(init.op)} and its use by {early}"
                faults.append(Fault(op, message + when))
                return None
        elif op.kind is Kind.MBARRIER_WAIT:
            return None  # Another mbarrier may bring the news.
        elif op.kind is Kind.MBARRIER_ARRIVE and op.threads & init.op.threads:
            waits = kernel.ops(Kind.MBARRIER_WAIT)
            if any(wait.order < init.op.order and not wait.threads & op.threads for wait in waits):
                return None  # Or bring it to an earlier role.
        if op.kind is Kind.WARP_BARRIER and whole_warps(init.op.threads).bit_count() == 32:
            return init._replace(
                threads=init.threads & ~(op.threads & whole_warps(init.op.threads))
            )
        if is_closed(op):
            if not op.threads & ~init.threads and not op.threads & init.op.threads:
                return init  # None of its threads knows yet.
            left = init._replace(threads=init.threads & ~op.threads)
            return left if left.threads or kernel.cluster != 1 else None
        if op.kind is Kind.CLUSTER_BARRIER and "wait" not in op.modifiers:
            return init
        return None if op.kind in (*BARRIERS, Kind.STRONG) else init

    if kernel.block and kernel.ops(Kind.MBARRIER_INIT):
        follow(kernel, {*_ALL, *BARRIERS, Kind.WARP_BARRIER, Kind.STRONG}, step, start=start)
    return faults
