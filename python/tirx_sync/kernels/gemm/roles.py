"""The roles of a persistent GEMM that are the same on every chip: loading, and the epilogue.

Each role walks the same pieces of a ``StreamK``, and pipelines join them::

    load --stages--> multiply --accumulators--> epilogue
"""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tvm.script import tirx as T
from tvm.tirx.script.builder import frame

from ...compiler import operands, tracing
from ...compiler.expansion import BrokenRule, Expr
from ...protocols import Pipeline, ShareSum
from ...protocols._args import checked, index, static
from ...protocols._build import either, when
from .tiling import MOST_STAGES, ROWS, SHARED_ROOM, span_of

if TYPE_CHECKING:
    from .mainloop import GemmMainloop

Epilogue = Callable[["GemmTile"], object]
Hook = Callable[[], object]

_SUMMED_COLUMNS = 32  # At a time.


class GemmTile:
    """This CTA's 128 rows of a finished tile, in float32. It may reach beyond M and N.

    Attributes
    ----------
    row, col
        Its first element in the product.
    index
        Its number among the product's blocks of 128 by ``tile_n``, in row-major order.
    share
        Which share of K it sums, from 0, where ``splits`` has no ``workspace``.
    """

    def __init__(self, roles: "RowEpilogue", stage: Expr, row: Expr, col: Expr) -> None:
        self.row, self.col, self.share = row, col, roles.work.share
        self.index = row // ROWS * roles.gemm._schedule.n_tiles + col // roles.gemm.tile_n
        self._roles, self._stage = roles, stage
        self._nesting = _nesting()
        self._released = False

    @checked
    def read(self, dst: Any, col: Expr = 0) -> None:
        """Fill the local ``dst``, of up to 128 floats, from this thread's row at column ``col``.

        Every lane of a warp makes the call, with the same ``col``.
        """
        if self._released:
            raise BrokenRule("the tile has been released", "tmem-use-after-free")
        found, width = operands.registers("dst", dst), self._roles.gemm.tile_n
        operands.same_dtype("dst", found, "float32")
        count = static("the length of dst", found.count, range(1, width + 1))
        self._roles.read(dst, count, self._stage, index("col", col, range(width - count + 1)))

    @checked
    def release(self) -> None:
        """Give the accumulator back to the MMAs. The end of the epilogue does so otherwise."""
        if self._released or _nesting() != self._nesting:
            raise BrokenRule("call it once for a tile, outside the epilogue's branches and loops")
        self._released = True
        self._roles.accumulators.release()


def _nesting() -> int:
    """How many branches and loops enclose the line that is being traced."""
    kinds = frame.IfFrame, frame.ForFrame, frame.WhileFrame
    return sum(isinstance(each, kinds) for each in tracing.place().frames)


class Roles:
    """The schedule, the stages and their loads. A subclass adds its chip's MMAs."""

    def __init__(self, gemm: "GemmMainloop", **consumer: Any) -> None:
        """Take what is left of the pool for the stages."""
        tiling, pool = gemm._schedule.tiling, gemm.pool
        self.gemm, self.tiling, self.dtype = gemm, tiling, str(gemm._A.dtype)
        room = SHARED_ROOM - -(-pool.offset // 1024) * 1024
        if (stages := min(room // tiling.stage_bytes, MOST_STAGES)) < 2:
            raise BrokenRule(
                f"the epilogue takes {pool.offset} bytes of shared memory, which leaves no room "
                f"for two stages of {tiling.stage_bytes}",
                fix="use a smaller tile_n",
            )
        shape = stages, tiling.depth, tiling.a_rows + tiling.b_rows, span_of(self.dtype)
        self.tiles = pool.alloc_tcgen05_mma_AB(shape, self.dtype)
        self.ring = Pipeline(stages, producer="tma", pool=pool, **consumer)
        self.work = gemm._schedule.work
        self.work.init(gemm.cta // self.tiling.ctas)

    def share_sum(
        self, size: int, group: Any, registers: int = 64, groups: int = 1, which: Expr = 0
    ) -> ShareSum | None:
        """For the ``groups`` of this CTA that hold its tile, if the kernel has a workspace."""
        gemm = self.gemm
        if not gemm._workspace:
            return None
        options = {"teams": self.tiling.ctas * groups, "team": gemm._rank * groups + which}
        options |= {"group": group, "registers": registers, "pool": gemm.pool}
        state, scratch = gemm._workspace
        return ShareSum(self.work, state, scratch, size, **options)

    def origin(self) -> tuple[Expr, Expr]:
        return self.gemm._schedule.origin(self.gemm._rank)

    def loaded_origin(self, row: Expr, col: Expr) -> tuple[Expr, Expr]:
        """Where the product that is computed for the tile at ``row`` and ``col`` starts."""
        return row, col

    @T.inline
    def load(self, b_offset: Expr = 0) -> None:
        """One thread fills the stages. Its rows of B start ``b_offset`` into the tile."""
        work = T.meta_var(self.work)
        while work.valid():
            row, col = T.meta_var(self.loaded_origin(*self.origin()))
            for step in T.serial(work.first_step, work.first_step + work.steps, unroll=False):
                with self.ring.produce() as stage:
                    if step == work.first_step:  # As late as can be, with all else worked out.
                        T.ptx["griddepcontrol.wait"]()
                    self._fetch(stage, step * self.gemm._schedule.step, row, col + b_offset)
            work.next_tile()

    def _fetch(self, stage: Expr, k: Expr, row: Expr, col: Expr) -> None:
        tiling, span = self.tiling, span_of(self.dtype)
        once = "evict_first" if tiling.most_m else ""  # No other tile needs this part of B.
        b = self.gemm._B, col, tiling.a_rows, tiling.b_rows, "x", once
        a = self.gemm._A, row, 0, tiling.a_rows, "y", ""
        parts: list[tuple[Any, ...]] = [b, a]
        for matrix, top, first, rows, line, hint in parts:
            for i in range(tiling.depth):
                box = matrix[top : top + rows, k + i * span : k + (i + 1) * span]
                tile = self.tiles[stage, i, first : first + rows, :]
                self.ring.copy(tile, box, multicast=line, cache_hint=hint, prefetch_tensormap=True)


class RowEpilogue(Roles, abc.ABC):
    """Adds the role of an epilogue that has a thread for each row of an accumulator."""

    accumulators: Pipeline

    @abc.abstractmethod
    def read(self, dst: Any, count: int, stage: Expr, col: Expr) -> None:
        """Fill ``dst`` from this thread's row of an accumulator."""

    @abc.abstractmethod
    def write(self, src: Any, count: int, stage: Expr, col: Expr) -> None:
        """The reverse of :meth:`read`."""

    @T.inline
    def drain(self, sums: Any, epilogue: Epilogue, before: Hook, after: Hook) -> None:
        """128 threads, one for each row, hand each finished tile to the epilogue."""
        before()
        while self.work.valid():
            self._finish(sums, epilogue, *self.origin())
            self.work.next_tile()
        after()

    def _finish(self, sums: ShareSum | None, epilogue: Epilogue, row: Expr, col: Expr) -> None:
        def hand_over() -> None:
            epilogue(tile := GemmTile(self, stage, row, col))
            if not tile._released:
                tile.release()

        stage = self.accumulators.wait()
        if not sums:
            return hand_over()
        sums.draw()
        sums.wait()
        count = min(_SUMMED_COLUMNS, self.tiling.columns & -self.tiling.columns)
        columns = T.min(self.tiling.columns, self.gemm.n - col)
        with when(self.work.shares > 1), T.serial(0, columns, step=count, unroll=False) as at:
            self.read(values := T.alloc_local((count,), "float32"), count, stage, at)
            sums.exchange(values, at, pred=row + self.gemm.thread < self.gemm.m)
            with when(sums.last):
                self.write(values, count, stage, at)
        with either(sums.last) as (in_last, in_others):
            with in_last:
                hand_over()
            with in_others:
                self.accumulators.release()
                sums.signal()
        return None
