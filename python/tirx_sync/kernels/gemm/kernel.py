"""The kernel of ``gemm_sm100``: the main loop, with an epilogue that adds shares and stores."""

import functools
from typing import Any, Literal

import tvm
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from ...protocols._build import emit, register
from .mainloop import ROWS, GemmMainloop, GemmTile, match_matrix, span_of, tma
from .split_k import SplitK


@T.meta_class
class TileStore:
    """Sends a :class:`GemmMainloop` epilogue's results to a matrix by TMA, clipped to its edges.

    Make it before ``gemm.run``, and pass its ``wait`` as ``after``. It takes 32 KiB of the pool.

    Parameters
    ----------
    gemm
        The main loop.
    C
        A kernel argument whose rows are whole multiples of 16 bytes, and so aligned.

    Attributes
    ----------
    chunk
        The columns of one ``store``: 128 bytes of ``C``.

    Examples
    --------
    >>> output = TileStore(gemm, C)
    >>> @T.inline
    ... def epilogue(tile):
    ...     values = T.alloc_local((output.chunk,), "float32")
    ...     for at in range(0, gemm.tile_n, output.chunk):
    ...         tile.read(values, at)
    ...         output.store(values, tile.row, tile.col + at)
    >>> gemm.run(epilogue, after=output.wait)
    """

    def __init__(self, gemm: GemmMainloop, C: Any) -> None:
        self._gemm, self._C, self._dtype = gemm, C, str(C.dtype)
        self.chunk = span_of(self._dtype)
        self._tiles = gemm.pool.alloc_tcgen05_mma_AB((2, ROWS, self.chunk), self._dtype)
        self._stage = register("int32", 0)

    @T.inline
    def store(self, values: Any, row: Any, col: Any) -> None:
        """Round each thread's local ``values``, and start storing them at ``row + thread``."""
        gemm, stage = T.meta_var((self._gemm, self._stage[0]))
        if str(values.dtype) == self._dtype:
            Tx.copy(self._tiles[stage, gemm.thread, :], values[:])
        else:
            rounded = T.alloc_local((self.chunk,), self._dtype)
            Tx.cast(rounded[:], values[:])
            Tx.copy(self._tiles[stage, gemm.thread, :], rounded[:])
        T.ptx.fence.proxy_async("shared::cta")
        T.ptx["cp.async.bulk.wait_group.read"](0)  # With the barrier, frees the other stage.
        gemm.threads.sync()
        if gemm.warp == 0:
            if T.cuda.elect_sync():
                tma(self._C[row : row + ROWS, col : col + self.chunk], self._tiles[stage, :, :])
                T.ptx["cp.async.bulk.commit_group"]()
        self._stage[0] = stage ^ 1

    def wait(self) -> None:
        """Wait until this thread's stores are complete."""
        emit(T.ptx["cp.async.bulk.wait_group"](0))


@functools.cache
def gemm_kernel(dtype: str, out_dtype: str, ctas: Literal[1, 2], tile_n: int) -> tvm.tirx.PrimFunc:
    """The kernel for tiles of ``128 * ctas`` by ``tile_n``, for any size and any split of K."""

    @T.prim_func
    def gemm_sm100(
        a: T.handle, b: T.handle, c: T.handle, sums: T.handle, state: T.handle, clusters: T.int32
    ) -> None:
        T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        M, N, K, SPLITS = T.int64(), T.int64(), T.int64(), T.int64()
        A = match_matrix(a, M, K, dtype)
        B = match_matrix(b, N, K, dtype)
        C = match_matrix(c, M, T.int64(), out_dtype)  # N columns, and any padding.
        shares = T.match_buffer(sums, (T.int64(), SPLITS, tile_n // 4, ROWS, 4), align=16)
        counters = T.match_buffer(state, (T.int32(), 2), "uint32", align=4)
        T.device_entry()
        gemm = GemmMainloop(A, B, clusters=clusters, cta_group=ctas, tile_n=tile_n, splits=SPLITS)
        output = TileStore(gemm, C)
        split = T.meta_var(SplitK(gemm, shares, counters, output.chunk))

        @T.inline
        def epilogue(tile: GemmTile) -> None:
            total = T.alloc_local((output.chunk,), "float32")
            split.begin(tile)
            for at in T.serial(0, T.min(tile_n, gemm.n - tile.col), step=output.chunk):
                if split.last:
                    split.add_up(total, tile, at)
                    output.store(total, tile.row, tile.col + at)
                else:
                    split.hand_over(tile, at)
            tile.release()
            split.end()

        gemm.run(epilogue, after=output.wait)

    return gemm_sm100
