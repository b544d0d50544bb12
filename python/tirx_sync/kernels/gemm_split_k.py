"""How the shares of K of one tile of ``gemm_sm100`` become one sum.

Each share draws a ticket once its product is complete. The holder of the last ticket adds all the
shares, in the order of K. It waits only for shares that have nothing left to do but store, so no
order of starting and no limit on residency can hang it. Both the ticket and the semaphore return
to zero by themselves.
"""

from typing import Any

from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from .gemm_mainloop import GemmMainloop, GemmTile


class SplitK:
    """Called by the epilogue's threads: ``begin``, ``add_up`` or ``hand_over`` by chunks, ``end``.

    ``shares`` has a block for each tile and share of K, in which a warp's vectors of four columns
    lie side by side. ``counters`` has a ticket and a semaphore for each tile.
    """

    def __init__(self, gemm: GemmMainloop, shares: Any, counters: Any, chunk: int) -> None:
        self._gemm, self._shares, self._counters, self._chunk = gemm, shares, counters, chunk
        self._ticket = gemm.pool.alloc((1,), "uint32")
        self._drawn = T.alloc_local((1,), "uint32")
        self._part = T.alloc_local((chunk,), "float32")
        self.last = T.EQ(T.cast(self._drawn[0], "int32"), gemm.splits - 1)

    @T.inline
    def begin(self, tile: GemmTile) -> None:
        """Settle ``last``. The last share also waits here for the others."""
        gemm, others = T.meta_var((self._gemm, self._gemm.splits - 1))
        self._drawn[0] = T.uint32(0)
        if others > 0:
            if gemm.thread == 0:
                T.ptx.atom(self._drawn, self._counters.ptr_to([tile.index, 0]), others, op="inc")
                self._ticket[0] = self._drawn[0]
            gemm.threads.sync()
            self._drawn[0] = self._ticket[0]
            if self.last:
                T.ptx.semaphore.wait_and_reset(self._semaphore(tile), others, group=gemm.threads)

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

    @T.inline
    def end(self, tile: GemmTile) -> None:
        if not self.last:
            T.ptx.semaphore.signal(self._semaphore(tile), group=self._gemm.threads)

    def _semaphore(self, tile: GemmTile) -> Any:
        return self._counters.ptr_to([tile.index, 1])
