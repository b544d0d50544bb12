"""How the shares of K of one tile of ``gemm_sm100`` become one sum.

Each share draws a ``FanIn`` ticket once its product is complete, so the last waits only for shares
that have nothing left to do but store. It adds them all in the order of K.
"""

from typing import Any

from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from ...protocols import FanIn
from .mainloop import GemmMainloop, GemmTile


class SplitK:
    """Called by the epilogue's threads: ``begin``, ``add_up`` or ``hand_over`` by chunks, ``end``.

    ``shares`` has a block for each tile and share of K, in which a warp's vectors of four columns
    lie side by side. ``counters`` has a row of ``FanIn`` state for each tile.
    """

    def __init__(self, gemm: GemmMainloop, shares: Any, counters: Any, chunk: int) -> None:
        self._gemm, self._shares, self._chunk = gemm, shares, chunk
        self._fan = FanIn(
            counters, gemm.splits, tiles=counters.shape[0], group=gemm.threads, pool=gemm.pool
        )
        self._part = T.alloc_local((chunk,), "float32")

    def begin(self, tile: GemmTile) -> None:
        """Settle ``last``. The last share also waits here for the others."""
        self._fan.draw(tile.index)
        self._fan.wait()

    @property
    def last(self) -> Any:
        return self._fan.last

    @T.inline
    def hand_over(self, tile: GemmTile, at: Any) -> None:
        """Leave this share's chunk at column ``at`` for the last."""
        part, thread = T.meta_var((self._part, self._gemm.thread))
        tile.read(part, at)
        if tile.row + thread < self._gemm.m:
            for i in T.unroll(self._chunk // 4):
                for j in T.vectorized(4):
                    self._shares[tile.index, tile.share, at // 4 + i, thread, j] = part[4 * i + j]

    @T.inline
    def add_up(self, total: Any, tile: GemmTile, at: Any) -> None:
        """Add every share's chunk at column ``at`` into the local ``total``."""
        part, thread = T.meta_var((self._part, self._gemm.thread))
        Tx.fill(total[:], 0.0)
        for share in T.serial(self._gemm.splits, unroll=False):
            if share == tile.share:
                tile.read(part, at)
            elif tile.row + thread < self._gemm.m:
                for i in T.unroll(self._chunk // 4):
                    for j in T.vectorized(4):
                        part[4 * i + j] = self._shares[tile.index, share, at // 4 + i, thread, j]
            for i in T.unroll(self._chunk):  # TVM's own additions flush subnormals.
                T.ptx["add.rn.f32"](total[i], total[i], part[i])

    def end(self) -> None:
        self._fan.signal()
