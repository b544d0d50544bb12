"""The loops of generated code, from its flow of control.

A backward branch is no sign of one: ptxas moves the slow path of a wait to the kernel's end.
A loop is a strongly connected component, and those within it are what remains connected without
its entries.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Loop:
    """``body`` has the indices of its instructions, those of the ``inner`` loops included.

    A trip starts at ``entry``.
    """

    body: frozenset[int]
    entry: int
    inner: list[Loop]

    def in_order(self) -> list[int]:
        """The body from its entry on: a compiler may put the end of a trip before its start."""
        return sorted(self.body, key=lambda index: (index < self.entry, index))


def around(successors: Sequence[Sequence[int]], marked: Iterable[int]) -> list[Loop]:
    """The outermost loops that hold one of the ``marked`` instructions, and such loops in them."""
    forward, backward = defaultdict(list, enumerate(successors)), defaultdict(list)
    for index, targets in enumerate(successors):
        for target in targets:
            backward[target].append(index)

    def within(region: frozenset[int], marked: set[int]) -> list[Loop]:
        loops, pending = [], sorted(marked & region, reverse=True)
        while pending:
            start = pending.pop()
            if start not in (ahead := _reach(forward, start, region)):
                continue
            body = _reach(backward, start, ahead)
            entries = {index for index in body if not body.issuperset(backward[index])}
            entries = entries or {min(body)}
            loops.append(Loop(body, min(entries), within(body - entries, marked)))
            pending = [index for index in pending if index not in body]
        return loops

    return within(frozenset(range(len(successors))), set(marked))


def innermost(loops: Iterable[Loop]) -> list[Loop]:
    return [leaf for loop in loops for leaf in innermost(loop.inner) or [loop]]


def _reach(
    edges: Mapping[int, Sequence[int]], start: int, region: frozenset[int]
) -> frozenset[int]:
    """What one or more steps within ``region`` lead to."""
    seen, pending = set(), [start]
    while pending:
        for target in edges[pending.pop()]:
            if target in region and target not in seen:
                seen.add(target)
                pending.append(target)
    return frozenset(seen)
