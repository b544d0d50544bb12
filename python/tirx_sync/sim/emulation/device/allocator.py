"""Which freed memory a caching allocator, such as torch's, hands out next.

Each block keeps its own address and bounds here. Only the race detector sees the reuse.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING

from ...core.system import Launches

if TYPE_CHECKING:
    from .memory import Block

_GRANULE = 512
_LARGEST_SMALL = 1 << 20  # Small and large requests are served from separate segments.
_capacity = attrgetter("capacity")


def rounded(nbytes: int) -> int:
    return -(-nbytes // _GRANULE) * _GRANULE


@dataclass(frozen=True)
class Freed:
    """A range of a freed block. ``after`` is the work that ``record_stream`` makes reuse await."""

    block: Block
    offset: int
    nbytes: int
    where: str
    after: Launches = ()

    @property
    def capacity(self) -> int:
        return rounded(self.nbytes)


class Pool:
    """The free list of one stream: best fit, the latest first, and the rest is split off."""

    def __init__(self) -> None:
        self._lists: tuple[list[Freed], list[Freed]] = ([], [])

    def give(self, freed: Freed) -> None:
        bisect.insort_left(self._lists[freed.block.nbytes > _LARGEST_SMALL], freed, key=_capacity)

    def take(self, nbytes: int) -> list[Freed]:
        """If no block is large enough, smaller ones may be neighbours, which are merged."""
        free, taken = self._lists[nbytes > _LARGEST_SMALL], []
        while free and nbytes > 0:
            size = min(rounded(nbytes), free[-1].capacity)
            found = free.pop(bisect.bisect_left(free, size, key=_capacity))
            if found.capacity > size:
                self.give(replace(found, offset=found.offset + size, nbytes=found.nbytes - size))
            taken.append(found if found.nbytes <= nbytes else replace(found, nbytes=nbytes))
            nbytes -= size
        return taken

    def clear(self) -> None:
        for free in self._lists:
            free.clear()
