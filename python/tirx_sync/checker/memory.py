"""Rules on ordinary loads and stores."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from .outline.model import VECTORS, Kernel, Kind, Loop, Op, distinct, walk
from .outline.values import Place, Symbol, Value
from .rule import Fault, rule
from .witness import runs_throughout

_MBARRIER_BYTES = 8
_WIDEST = 16


@rule("plain-spin")
def plain_spin(kernel: Kernel) -> Iterator[Fault]:
    for loop in walk(kernel.body):
        if not isinstance(loop, Loop) or loop.polls is None:
            continue
        changing = [s for test in loop.polls() for s in test.leaves if s.loop in loop.span]
        # Only a load can end it, and one whose address stays the same.
        if changing and all(
            s.role == "load" and not any(part.loop in loop.span for part in _parts(s.args[0]))
            for s in changing
        ):
            places = filter(None, (Place.of(symbol.args[0]) for symbol in changing))
            name = min(place.buffer.name for place in places)
            message = (
                f"a loop spins on a plain load of {name}, which the compiler may run only once"
            )
            yield Fault(loop, message)


def _parts(value: Value) -> Iterator[Symbol]:
    for leaf in value.leaves:
        yield leaf
        for arg in leaf.args:
            yield from _parts(arg)


def _width(op: Op) -> int:
    """The bytes that a vector access moves at once, or 1 for an access to one element."""
    if {"cp", "bulk"} <= op.modifiers:
        return 1 if "tensor" in op.modifiers else _WIDEST
    if (size := op.number("size")) is not None:
        return min(size, _WIDEST) if size.bit_count() == 1 else 1
    return _width_of(op.modifiers)


@functools.cache
def _width_of(modifiers: frozenset[str]) -> int:
    lanes = next((int(word[1:]) for word in modifiers if re.fullmatch(r"v\d", word)), 1)
    for word in modifiers if modifiers & VECTORS else ():
        if match := re.fullmatch(r"(?:b?f|[bsu])(\d+)(?:x(\d))?|e\dm\d(?:x(\d))?", word):
            return lanes * int(match[1] or 8) // 8 * int(match[2] or match[3] or 1)
    return 1


def _misalignment(op: Op, place: Place, width: int) -> int:
    """By how many bytes the access surely misses a multiple of ``width`` at some time, or 0."""
    if place.buffer.space not in ("global", "shared") or not place.buffer.row_major:
        return 0
    terms = dict(place.offset.terms)
    if "vectorized" in op.modifiers:
        # The innermost counter runs over the lanes, and must step from one element to the next.
        lane = max(terms, key=lambda symbol: symbol.loop, default=None)
        if lane is None or terms.pop(lane) * (lane.limit or 0) != op.number("size"):
            return 0
    loose = {symbol: factor for symbol, factor in terms.items() if factor % width}
    if any(symbol.role != "counter" or not symbol.limit for symbol in loose):
        return 0
    misses = [offset % width for offset in distinct(place.offset.known, op.threads)]
    if runs_throughout(op, Value(place.offset.known, loose)):
        return max(misses) or max((factor % width for factor in loose.values()), default=0)
    return 0 if loose else min(misses)


@rule("misaligned-access")
def misaligned(kernel: Kernel) -> Iterator[Fault]:
    accesses = [(op, "mbarrier", _MBARRIER_BYTES) for op in kernel.ops(Kind.MBARRIER_INIT)]
    for op in kernel.ops(Kind.LOAD, Kind.STORE, Kind.STRONG, Kind.ASYNC_COPY):
        if (width := _width(op)) > 1:
            accesses += [(op, name, width) for name in ("address", "source") if name in op.readers]
    for op, name, width in accesses:
        if (place := op.place(name)) and (miss := _misalignment(op, place, width)):
            message = f"needs an address aligned to {width} bytes, but one in {place.buffer.name}"
            yield Fault(op, f"{op.kind.value} {message} is {miss} bytes past that")
