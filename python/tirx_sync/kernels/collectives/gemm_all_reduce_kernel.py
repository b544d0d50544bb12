"""The kernel of ``gemm_all_reduce``: the main loop, with an epilogue that sums over the ranks.

A CTA has the same tiles on every rank, and two places to stage them in turn. For each tile it

1. stages its own product, and gives the accumulator back to the MMAs;
2. stores the tile before, whose sums have come meanwhile;
3. sums its rank's share of this tile, and sends that to every rank.

So the signal after step 1 travels during step 2, and the one after step 3 during the MMAs.
"""

import functools
from typing import Any, Literal

import tvm
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx
from tvm.tirx.layout import S, TileLayout

from ...compiler.expansion import Expr
from ...protocols import PeerGroup
from ..gemm.mainloop import GemmMainloop, TileStore
from ..gemm.roles import GemmTile
from ..gemm.tiling import ROWS, SPAN, match_matrix
from . import signatures
from .parts import MOST_CTAS, Staging, layout

_CHUNK_VECTORS = SPAN // 16
_BATCH = 4  # Sums that a thread has in flight.


def staged_bytes(tile_n: int, itemsize: int) -> int:
    """What one CTA takes of the staging area."""
    return 2 * ROWS * tile_n * itemsize


class _Epilogue:
    """A thread keeps to its row of a tile. The rows' vectors lie side by side in the staging."""

    def __init__(self, gemm: GemmMainloop, team: PeerGroup, world: int, rank: Expr, C: Any) -> None:
        self._gemm, self._team, self._world, self._rank = gemm, team, world, rank
        self._output, self._dtype = TileStore(gemm, C), str(C.dtype)
        self._width = self._output.chunk // _CHUNK_VECTORS
        pitch = ROWS * gemm.tile_n // self._width
        self._staging = Staging(team, world, rank, 2 * MOST_CTAS, pitch, self._dtype)
        self._tiles, self._row, self._col = (T.alloc_local((1,), "int32") for _ in range(3))
        T.buffer_store(self._tiles, 0, [0])

    def _place(self, tile_number: Expr) -> Expr:
        return 2 * self._gemm.cta + tile_number % 2

    def _columns(self, col: Expr) -> Expr:
        return T.min(self._gemm.tile_n, self._gemm.n - col)

    def _vector(self, at: Expr, i: Expr) -> Expr:
        return (at // self._width + i) * ROWS + self._gemm.thread

    @T.inline
    def take(self, tile: GemmTile) -> None:
        place: T.let = self._place(self._tiles[0])
        self._stage(tile, place)
        tile.release()
        self._team.signal()
        self.store_previous()
        self._team.wait()
        if tile.row + self._gemm.thread < self._gemm.m:
            vectors: T.let = T.ceildiv(self._columns(tile.col), self._width) * ROWS
            lane: T.let = self._rank * ROWS + self._gemm.thread
            self._staging.add_up(place, lane, self._world * ROWS, vectors, _BATCH)
        self._team.signal()
        self._row[0] = tile.row
        self._col[0] = tile.col
        self._tiles[0] += 1

    @T.inline
    def _stage(self, tile: GemmTile, place: Expr) -> None:
        part = T.alloc_local((self._output.chunk,), "float32")
        words = T.alloc_local((_CHUNK_VECTORS, 4), "uint32")
        values = words.view(self._dtype)
        for at in T.serial(0, self._columns(tile.col), step=self._output.chunk, unroll=False):
            tile.read(part, at)
            if tile.row + self._gemm.thread < self._gemm.m:
                for i in T.unroll(_CHUNK_VECTORS):
                    for j in T.unroll(self._width):
                        values[i, j] = T.cast(part[i * self._width + j], self._dtype)
                    self._staging.write(words, i, place, self._vector(at, i))

    @T.inline
    def store_previous(self) -> None:
        if self._tiles[0] > 0:
            row, col, chunk = T.meta_var((self._row[0], self._col[0], self._output.chunk))
            values = T.alloc_local((chunk,), self._dtype)
            words = values.view("uint32").view(_CHUNK_VECTORS, 4)
            Tx.fill(values[:], 0.0)
            self._team.wait()
            for at in T.serial(0, self._columns(col), step=chunk, unroll=False):
                if row + self._gemm.thread < self._gemm.m:
                    for i in T.unroll(_CHUNK_VECTORS):
                        place: T.let = self._place(self._tiles[0] - 1)
                        self._staging.read(words, i, place, self._vector(at, i))
                self._output.store(values, row, col + at)

    def finish(self) -> None:
        self.store_previous()
        self._output.wait()


@functools.cache
def gemm_all_reduce_kernel(
    dtype: str, out_dtype: str, ctas: Literal[1, 2], tile_n: int, world: int, algorithm: str
) -> tvm.tirx.PrimFunc:
    """The kernel for tiles of ``128 * ctas`` by ``tile_n``. All its CTAs must be resident."""

    @T.prim_func
    def gemm_all_reduce(
        table: T.handle,
        rank: T.int32,
        multicast: T.int64,
        kind: T.int64,
        rows: T.int64,
        columns: T.int64,
        room: T.int32,
        a: T.handle,
        b: T.handle,
        c: T.handle,
        clusters: T.int32,
    ) -> None:
        T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        M, N, K = T.int64(), T.int64(), T.int64()
        peers = T.match_buffer(table, (world,), "int64")
        A = match_matrix(a, M, K, dtype)
        B = match_matrix(b, N, K, dtype)
        C = match_matrix(c, M, T.int64(), out_dtype)  # N columns, and any padding.
        T.device_entry()
        most = T.meta_var(T.min(clusters, MOST_CTAS // ctas))
        gemm = GemmMainloop(A, B, clusters=most, cta_group=ctas, tile_n=tile_n)
        address = T.meta_var({"multimem": multicast}.get(algorithm))
        team = PeerGroup(peers, rank, multicast=address, layout=layout(world), group=gemm.threads)
        epilogue = T.meta_var(_Epilogue(gemm, team, world, rank, C))

        @T.inline
        def compare() -> None:  # These threads are idle until the first tile is complete.
            if gemm.cta == 0:
                signatures.compare(team, layout(world), rank, gemm.thread, kind, rows, columns)
                T.cuda.warp_sync()

        gemm.run(epilogue.take, before=compare, after=epilogue.finish)

    return gemm_all_reduce


@functools.cache
def copy_kernel(dtype: str) -> tvm.tirx.PrimFunc:
    """Copies a matrix with any strides. It stands in for torch's copy on a simulated GPU."""

    def strided(handle: Any, *shape: Expr) -> Any:
        strides = T.int64(), T.int64()
        layout = TileLayout(S[shape:strides])
        return T.match_buffer(handle, shape, dtype, strides=strides, layout=layout, align=1)

    @T.prim_func
    def copy_matrix(
        table: T.handle, rank: T.int32, multicast: T.int64, dst: T.handle, src: T.handle
    ) -> None:
        M, N = T.int64(), T.int64()
        Dst = strided(dst, M, N)
        Src = strided(src, M, N)
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([256])
        for i in T.serial(T.int64(tid), M * N, step=256):
            Dst[i // N, i % N] = Src[i // N, i % N]

    return copy_matrix
