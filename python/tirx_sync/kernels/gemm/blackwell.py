"""The MMA role on Blackwell: one thread issues tcgen05 MMAs into two accumulators in turn.

The two CTAs of a pair each load half of the tile of B, and the even one issues the MMAs of both.
"""

from typing import TYPE_CHECKING, Any

from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from ...compiler.expansion import Expr
from ...protocols import NamedBarrier, Pipeline, TmemAllocator
from ...protocols._build import emit
from .roles import Epilogue, Hook, RowEpilogue
from .tiling import ROWS

if TYPE_CHECKING:
    from .mainloop import GemmMainloop

_MULTIPLY_WARP, _LOAD_WARP = 4, 5  # Warps 0 to 3 run the epilogue.


class Blackwell(RowEpilogue):
    def __init__(self, gemm: "GemmMainloop") -> None:
        pool, pair = gemm.pool, gemm.cta_group
        T.thread_id([32 * (_LOAD_WARP + 1)])
        super().__init__(gemm, consumer="tcgen05", cta_group=pair)
        self.accumulators = Pipeline(
            2, producer="tcgen05", consumer="threads", consumers=ROWS, cta_group=pair, pool=pool
        )
        self._sums = self.share_sum(gemm.tile_n, gemm.threads)
        self._tmem = TmemAllocator(pool, cta_group=pair)
        pool.commit()
        self.ring.init(self.accumulators)

    @T.inline
    def run(self, epilogue: Epilogue, before: Hook, after: Hook) -> None:
        gemm = T.meta_var(self.gemm)
        T.ptx["griddepcontrol.wait"]()  # All before may run while the previous kernel drains.
        if gemm.warp == _LOAD_WARP:
            if T.cuda.elect_sync():
                self.load(gemm._rank * self.tiling.b_rows)
                self.ring.tail()
        else:
            self._allocate()
            T.ptx["griddepcontrol.launch_dependents"]()  # Any sooner, they could take the columns.
            if gemm.warp < _MULTIPLY_WARP:
                self.drain(self._sums, epilogue, before, after)
            elif gemm._rank == 0:
                if T.cuda.elect_sync():
                    self._multiply()
        T.cuda.warp_sync()
        self._tmem.free()

    def read(self, dst: Any, count: int, stage: Expr, col: Expr) -> None:
        emit(T.ptx.tcgen05.ld(self._address(stage, col), dst, **self._rows(count)))
        emit(T.ptx.tcgen05.wait.ld())

    def write(self, src: Any, count: int, stage: Expr, col: Expr) -> None:
        emit(T.ptx.tcgen05.st(self._address(stage, col), src, **self._rows(count)))
        emit(T.ptx.tcgen05.wait.st())

    def _address(self, stage: Expr, col: Expr) -> Expr:
        return self._block.addr + T.uint32(stage * self.gemm.tile_n + col)

    def _rows(self, count: int) -> dict[str, Any]:
        return {"shape": "32x32b", "num": count, "row": 32 * self.gemm.warp}

    def _allocate(self) -> None:
        self._block = self._tmem.allocate(2 * self.gemm.tile_n, group=NamedBarrier(ROWS + 32))
        self._tmem.relinquish()

    @T.inline
    def _multiply(self) -> None:
        width = T.meta_var(self.gemm.tile_n)
        both = self._block.buffer((ROWS, 2 * width))
        while self.work.valid():
            with self.accumulators.produce() as acc:
                for step in T.serial(self.work.steps):
                    with self.ring.consume() as stage:
                        Tx.gemm_async(
                            both[:, acc * width : acc * width + width],
                            self.tiles[stage, 0, :ROWS, :],
                            self.tiles[stage, 0, ROWS:, :],
                            accum=step > 0,
                            cta_group=self.gemm.cta_group,
                        )
            self.work.next_tile()
        self.accumulators.tail()
