"""Dependencies between the tiles of a persistent kernel."""

from __future__ import annotations

from typing import Any

from tvm.script import tirx as T

from ..compiler.expansion import Expr
from ..intrinsics import kernel
from ..intrinsics.group import GroupLike
from . import _args, _memory, _threads
from ._build import emit, register, when

_LINE_WORDS = _memory.whole_lines(4) // 4
_PARITY_BIT = 31


@T.meta_class
class TileCounters:
    """A counter for each tile: its producers signal it, and a consumer waits for those it needs.

    Every counter starts each launch at zero, whatever earlier launches did with it.

    Every thread of every CTA makes this object, once. The kernel is launched cooperatively, so a
    grid too large to be resident is an error at launch, and no wait is for a CTA that cannot start.

    Parameters
    ----------
    state
        ``state_bytes(tiles)`` of global memory, zeroed once. It then serves any number of launches
        and graph replays with the same ``tiles`` and grids of any size, one launch at a time.
    tiles
        How many counters. A launch need not use them all.
    pool
        TVM's ``SMEMPool``, for one word of shared memory. By default the word is static.

    Examples
    --------
    >>> ready = TileCounters(state, tiles)
    >>> halves[tile, half, tid] = x
    >>> ready.signal(tile)
    >>> ready.wait(other, 2)
    >>> y = halves[other, 0, tid] + halves[other, 1, tid]
    """

    # Each tile has two words. A launch counts in one and clears the other for the next launch. The
    # top bit of the state's first word says which: the CTAs' shares add up to that bit, so it flips
    # only once all have read it.
    #
    # Polls slow the writes to their cache line. So each tile has a line of its own, and its
    # producers share one counter, which is faster than a flag for each.

    @_args.checked
    def __init__(self, state: Any, tiles: int, *, pool: Any = None) -> None:
        self._tiles = _args.static("tiles", tiles)
        start = _memory.base("state", state, size=self.state_bytes(tiles), align=4)
        self._lines = _memory.view(
            start, "uint32", 1 + self._tiles, _LINE_WORDS, name="tile_counters"
        )
        self._before = register("uint32", T.uint32(0))
        cta = _threads.Group("cta")
        self._broadcast = _threads.Broadcast(cta, pool)
        with when(cta.leader()):
            first = T.uint32(2**_PARITY_BIT + 1) - T.uint32(_threads.cta_count())
            share = T.Select(_threads.cta_index() == 0, first, T.uint32(1))
            emit(T.ptx.atom(self._before, self._lines.ptr_to([0, 0]), share))
        self._broadcast(self._before)
        self._parity = T.int32(self._before[0] >> T.uint32(_PARITY_BIT))
        me, threads = (
            _threads.cta_index() * cta.size() + cta.rank(),
            _threads.cta_count() * cta.size(),
        )
        with T.serial(0, T.ceildiv(self._tiles - me, threads), unroll=False) as i:
            T.buffer_store(self._lines, T.uint32(0), [1 + me + i * threads, 1 - self._parity])
        emit(kernel.require_cooperative_launch(), kernel.no_restrict())

    @staticmethod
    @_args.checked
    def state_bytes(tiles: int) -> int:
        """The size of the state: a cache line for each tile, and one more."""
        return 4 * _LINE_WORDS * (1 + _args.static("tiles", tiles))

    @_args.checked
    def signal(self, tile: Expr, count: Expr = 1, *, group: GroupLike = "cta") -> None:
        """Synchronize ``group``, then add ``count`` to ``tile``, publishing the group's writes."""
        count = _args.index("count", count)
        emit(T.ptx.semaphore.signal(self._counter(tile), count, group=group))

    @_args.checked
    def wait(self, tile: Expr, count: Expr = 1, *, group: GroupLike = "cta") -> None:
        """Block ``group`` until this launch's signals to ``tile`` add up to ``count`` or more.

        What those signals published is then visible. A counter must stay below 2**31.
        """
        count = _args.index("count", count)
        emit(T.ptx.semaphore.wait(self._counter(tile), count, cmp="ge", group=group))

    def _counter(self, tile: Expr) -> Expr:
        return self._lines.ptr_to([1 + _args.index("tile", tile, range(self._tiles)), self._parity])
