"""Compare the arrays that two schedules of one scenario leave."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import arrays

Deterministic = bool | Sequence[Any]


@dataclass
class Result:
    """An array of one schedule, before its first launch and after the scenario."""

    name: str
    view: arrays.HostArray
    before: bytes
    is_input: bool  # Placed before anything had run.
    after: bytes = b""
    required: bool = False  # To be the same in every schedule.

    def finish(self) -> None:
        """Set ``after``. A tensor whose storage has since been resized counts as unchanged."""
        storage = arrays.storage_of(self.view)
        extent = None if isinstance(storage, np.ndarray) else arrays.extent_of(storage)
        moved = extent and not extent[0] <= self.view.address <= extent[1] - self.view.nbytes
        self.after = self.before if moved else arrays.snapshot(self.view)


@dataclass(frozen=True)
class Difference:
    """The first element in which the array number ``position`` differs."""

    position: int
    message: str
    required: bool


class Requirement:
    """Which arrays must come out the same: all, or those given by name, position or identity."""

    def __init__(self, deterministic: Deterministic, args: Sequence[Any]) -> None:
        self._all = deterministic is True
        self.names: set[str] = set()
        self._positions: set[int] = set()
        if not isinstance(deterministic, bool | list | tuple | set | frozenset):
            raise TypeError(
                "deterministic must be True, False or a list of arguments, "
                f"got {type(deterministic).__name__}"
            )
        for item in () if isinstance(deterministic, bool) else deterministic:
            if isinstance(item, str):
                self.names.add(item)
                continue
            given = [i for i, arg in enumerate(args) if arg is item and arrays.is_array(arg)]
            if isinstance(item, numbers.Integral) and 0 <= int(item) < len(args):
                given = [int(item)] if arrays.is_array(args[int(item)]) else []
            if not given:
                shown = item if isinstance(item, numbers.Integral) else f"a {type(item).__name__}"
                raise ValueError(
                    "deterministic must list array arguments, their positions or the names of "
                    f"buffers, got {shown}"
                )
            self._positions.update(given)

    def mark(self, results: Sequence[Result], args: Sequence[Any]) -> None:
        """Set ``required``. ``args`` are the schedule's own copies."""
        views = [arrays.view(args[i], f"argument {i}") for i in self._positions]
        unknown = set(self.names)
        for result in results:
            start, end = result.view.address, result.view.address + result.view.nbytes
            named = self.names & {result.name, result.name.partition("'s ")[2]}
            unknown -= named
            result.required = (
                self._all
                or bool(named)
                or any(v.address < end and start < v.address + v.nbytes for v in views)
            )
        if unknown:
            known = ", ".join(dict.fromkeys(result.name for result in results))
            raise ValueError(f"deterministic names {sorted(unknown)}, but the buffers are: {known}")


def differences(
    first: Sequence[Result], second: Sequence[Result], seeds: tuple[object, object]
) -> Iterator[Difference]:
    """Bits are compared, and only in elements that one of the two schedules has changed."""
    for position, (a, b) in enumerate(zip(first, second, strict=False)):
        if (a.name, a.view.shape, len(a.after)) != (b.name, b.view.shape, len(b.after)):
            return  # The scenario has taken another course.
        if a.after == b.after:
            continue
        x, x0, y, y0 = (_elements(r.view, data) for r in (a, b) for data in (r.after, r.before))
        differs = (x != y).any(-1) & ((x != x0).any(-1) | (y != y0).any(-1))
        if not (count := int(differs.sum())):
            continue
        index = np.unravel_index(differs.argmax(), differs.shape)
        values = [_describe(a.view.dtype, array[index].tobytes()) for array in (x, y)]
        message = (
            f"{a.name}[{', '.join(map(str, index))}] ends as {values[0]} under seed {seeds[0]} "
            f"and as {values[1]} under seed {seeds[1]}"
        )
        others = f"; {count} of its elements differ" if count > 1 else ""
        yield Difference(position, message + others, a.required)


def changed_input(first: Sequence[Result], second: Sequence[Result]) -> str | None:
    """The name of an array that the two were given with different contents, and did not write."""
    for a, b in zip(first, second, strict=False):
        if not (a.is_input and b.is_input) or a.before == b.before:
            continue
        if a.view.shape != b.view.shape or len(a.before) != len(b.before):
            return a.name
        x, x0, y, y0 = (_elements(r.view, data) for r in (a, b) for data in (r.after, r.before))
        if ((x0 != y0).any(-1) & (x == x0).all(-1) & (y == y0).all(-1)).any():
            return a.name
    return None


def _elements(view: arrays.HostArray, data: bytes) -> np.ndarray:
    """The array's shape, and then the bytes of an element. Packed types count whole bytes."""
    if view.item_bits % 8:
        return np.frombuffer(data, np.uint8)[:, None]
    size = view.item_bits // 8
    strides = [stride * size for stride in view.strides]
    return np.ndarray((*view.shape, size), np.uint8, data, 0, (*strides, 1))


def _describe(dtype: str, element: bytes) -> str:
    if dtype == "bfloat16":
        dtype, element = "float32", bytes(2) + element
    try:
        return str(np.frombuffer(element, dtype)[0])
    except (TypeError, ValueError):
        return hex(int.from_bytes(element, "little"))
