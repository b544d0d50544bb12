"""Rules on wgmma: its fence, its commit and its wait, and the threads that run it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from .groups import GROUP_KINDS, InFlight, loops_around
from .outline.model import Kernel, Kind, Op
from .paths import Arrival, follow
from .rule import Fault, Pending, hidden, named, rule, sink, starting_at, who
from .witness import instances

_WARPGROUP = (1 << 128) - 1
_ACCESSES = (Kind.REGISTER_READ, Kind.REGISTER_WRITE)
_REGISTER_BYTES = 4


class _Registers:
    """Tells whether an access surely touches the registers of a wgmma."""

    def __init__(self, kernel: Kernel) -> None:
        self._family = kernel.ops(Kind.WGMMA, Kind.WGMMA_FENCE, *GROUP_KINDS, *_ACCESSES)
        self._words = functools.cache(self._read_words)

    def touches(self, access: Op, mma: Op) -> bool:
        """A's registers may be read meanwhile, and the accumulators may not."""
        held = r"d\d+" if access.kind is Kind.REGISTER_READ else r"[ad]\d+"
        return not self._words(access, "address").isdisjoint(self._words(mma, held))

    def _read_words(self, op: Op, names: str) -> set[tuple[int, int]]:
        words = set()
        for name in filter(re.compile(names).fullmatch, op.readers):
            place = op.place(name)
            if place and place.buffer.row_major and self._runs_every_trip(op, name):
                offsets = instances(place.offset, op.threads) or ()
                words |= {(place.buffer.root, offset // _REGISTER_BYTES) for offset in offsets}
        return words

    def _runs_every_trip(self, op: Op, name: str) -> bool:
        """Whether the loops that move an operand do so with nothing in between that matters."""
        place = op.place(name)
        leaves = place.offset.leaves if place else frozenset()
        if any(guard.test.leaves & leaves for guard in op.guards):
            return False
        loops = [s.key.span for s in leaves if s.role == "counter"]
        inside = {other.kind for loop in loops for other in self._family if other.order in loop}
        return inside <= ({Kind.WGMMA} if op.kind is Kind.WGMMA else set(_ACCESSES))


@rule("partial-warp")
def partial_warpgroup(kernel: Kernel) -> Iterator[Fault]:
    for op in kernel.ops(Kind.WGMMA, Kind.WGMMA_FENCE, *GROUP_KINDS) if kernel.block else ():
        groups = {op.threads >> first & _WARPGROUP for first in range(0, kernel.block or 0, 128)}
        # A condition that is not known may leave out the partial groups, if a whole one remains.
        certain = op.exact or _WARPGROUP not in groups
        if "wgmma" in op.modifiers and certain and groups - {0, _WARPGROUP}:
            yield Fault(op, f"wgmma needs whole warpgroups, but only {who(op.threads)} run it")


@rule("wgmma-fence")
def missing_fence(kernel: Kernel) -> list[Fault]:
    faults: list[Fault] = []
    if not kernel.ops(Kind.WGMMA) or hidden(kernel, "wgmma."):
        return faults
    registers = _Registers(kernel)

    def first(threads: int, arrival: Arrival) -> int | None:
        op = arrival.op
        if op.kind is Kind.WGMMA and op.threads & threads:
            if (when := arrival.condition()) is not None:
                faults.append(Fault(op, f"no wgmma.fence comes before the first wgmma{when}"))
        return threads & ~op.threads or None

    def later(write: Pending, arrival: Arrival) -> Pending | None:
        op = arrival.op
        if op.kind is Kind.WGMMA_FENCE:
            return write.without(op.threads)
        if op.kind is not Kind.WGMMA or not op.threads & write.threads:
            return write
        if not registers.touches(write.op, op) or loops_around(write.op, arrival) is None:
            return write
        if (when := arrival.condition(write.op)) is not None:
            message = f"no wgmma.fence comes between {named(write.op)} and wgmma{when}"
            faults.append(Fault(op, message))
        return None

    kinds = {Kind.WGMMA, Kind.WGMMA_FENCE}
    follow(kernel, kinds, first, initial=[kernel.threads])
    follow(kernel, {*kinds, Kind.REGISTER_WRITE}, later, start=starting_at(Kind.REGISTER_WRITE))
    return faults


@rule("wgmma-wait")
def missing_wait(kernel: Kernel) -> list[Fault]:
    faults: list[Fault] = []
    if not kernel.ops(Kind.WGMMA) or hidden(kernel, "wgmma."):
        return faults
    registers = _Registers(kernel)

    def start(op: Op) -> InFlight | None:
        return InFlight(op, op.threads) if op.kind is Kind.WGMMA else None

    def step(mma: InFlight, arrival: Arrival) -> InFlight | None:
        op = arrival.op
        if op.kind in GROUP_KINDS:
            return mma.after(op, "wgmma")
        if op.kind is Kind.WGMMA or not op.threads & mma.threads:
            return mma
        if op.kind in _ACCESSES and not registers.touches(op, mma.op):
            return mma
        if loops_around(mma.op, arrival) is not None:
            if (when := arrival.condition(mma.op)) is not None:
                message = f"no {mma.lacks('wgmma')} comes between wgmma and {sink(arrival)}{when}"
                faults.append(Fault(mma.op, message))
        return None

    follow(kernel, {Kind.WGMMA, *GROUP_KINDS, *_ACCESSES}, step, start=start)
    return faults
