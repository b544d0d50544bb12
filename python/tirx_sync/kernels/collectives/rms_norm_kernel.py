"""The kernels of ``all_reduce_rms_norm``: a sum over ranks, then each row's norm on each."""

import functools
from typing import Any

import tvm
from tvm.script import tirx as T

from ...compiler.expansion import Expr
from ...protocols.peer_vectors import add_rows
from .parts import ONE_SHOT_CTAS, THREADS, TWO_SHOT_CTAS, Cta, Shards, batch_for, copy, start_kernel


@functools.cache
def rms_norm_kernel(dtype: str, world: int, algorithm: str) -> tvm.tirx.PrimFunc:
    """``all_reduce_rms_norm``. A CTA takes whole rows. With two shots, a row fits in ``room``."""
    body = _rows_in_one_shot if algorithm == "one_shot" else _rows_in_two_shots

    @T.prim_func
    def all_reduce_rms_norm(
        table: T.handle,
        rank: T.int32,
        multicast: T.int64,
        kind: T.int64,
        rows: T.int64,
        columns: T.int64,
        room: T.int32,
        x: T.handle,
        residual: T.handle,
        weight: T.handle,
        eps: T.float32,
    ) -> None:
        peers = T.match_buffer(table, (world,), "int64")
        X = T.match_buffer(x, (T.int64(),), "uint8", align=1)
        Residual = T.match_buffer(residual, (T.int64(),), "uint8", align=1)
        Weight = T.match_buffer(weight, (T.int64(),), "uint8", align=1)
        T.device_entry()
        given = T.meta_var((peers, rank, multicast, (kind, rows, columns), room))
        norm = T.meta_var(_Norm(X, Residual, Weight, rows, columns, eps, dtype))
        run = T.meta_var(functools.partial(body, norm=norm))
        start_kernel("all_reduce_rms_norm", dtype, world, algorithm, rows, given, run)

    return all_reduce_rms_norm


class _Norm:
    """Adds a row's sum to the residual, and writes the normalized residual to x."""

    def __init__(
        self, x: Any, residual: Any, weight: Any, rows: Expr, columns: Expr, eps: Expr, dtype: str
    ) -> None:
        self.x, self.rows, self._columns, self._eps = x, rows, columns, eps
        self.row_bytes = columns * (tvm.DataType(dtype).bits // 8)
        self.vectors = T.int32(T.ceildiv(self.row_bytes, 16))
        self._tensors = [Shards(buffer, self.row_bytes) for buffer in (x, residual, weight)]
        self._by_warp = T.alloc_buffer((THREADS // 32,), "float32", scope="shared")

    @T.inline
    def finish(self, cta: Cta, row: Expr, read_sum: Any, shard: Expr) -> None:
        x, residual, weight = T.meta_var(self._tensors)
        words = T.alloc_local((2, 4), "uint32")
        values = words.view(cta.dtype)
        squares: T.float32 = 0.0
        for vector in T.serial(cta.thread, self.vectors, step=THREADS, unroll=False):
            residual.read(words, 1, row, vector)
            read_sum(words, 0, shard, vector)
            add_rows(values, 0, 2)
            residual.write(words, 0, row, vector)
            for i in T.unroll(values.shape[1]):
                squares += T.cast(values[0, i], "float32") * T.cast(values[0, i], "float32")
        squares = T.cuda.warp_sum(squares)
        if cta.thread % 32 == 0:
            self._by_warp[cta.thread // 32] = squares
        cta.threads.sync()
        squares = 0.0
        for warp in T.unroll(THREADS // 32):
            squares += self._by_warp[warp]
        cta.threads.sync()
        scale: T.let = T.rsqrt(squares / T.cast(self._columns, "float32") + self._eps)
        for vector in T.serial(cta.thread, self.vectors, step=THREADS, unroll=False):
            residual.read(words, 0, row, vector)
            weight.read(words, 1, 0, vector)
            for i in T.unroll(values.shape[1]):
                normal: T.let = T.cast(values[0, i], "float32") * scale
                values[0, i] = T.cast(normal * T.cast(values[1, i], "float32"), cta.dtype)
            x.write(words, 0, row, vector)


@T.inline
def _rows_in_one_shot(cta: Cta, norm: _Norm) -> None:
    read_sum = T.meta_var(
        functools.partial(cta.read_sum, cta.exchange(), Shards(norm.x, norm.row_bytes))
    )
    for row in T.serial(T.int64(cta.index), norm.rows, step=ONE_SHOT_CTAS, unroll=False):
        norm.finish(cta, row, read_sum, row)


@T.inline
def _rows_in_two_shots(cta: Cta, norm: _Norm) -> None:
    """The ranks take turns to sum a row. A pass takes as many rows as can be staged."""
    capacity: T.let = cta.room // norm.vectors
    staging = T.meta_var(cta.staging(capacity, norm.vectors))
    mine = T.meta_var((cta.thread, THREADS, norm.vectors))
    for number in T.serial(T.ceildiv(norm.rows, T.int64(capacity)), unroll=False):
        top: T.let = number * capacity
        rows: T.let = T.int32(T.min(norm.rows - top, T.int64(capacity)))
        x = T.meta_var(Shards(norm.x, norm.row_bytes, top * norm.row_bytes))
        for row in T.serial(cta.index, rows, step=TWO_SHOT_CTAS, unroll=False):
            copy(staging.write, x.read, row, 1, *mine)
        cta.team.barrier()
        for row in T.serial(cta.index, rows, step=TWO_SHOT_CTAS, unroll=False):
            if (cta.index + row // TWO_SHOT_CTAS) % cta.world == cta.rank:
                staging.add_up(row, *mine, batch_for(cta.world))
        cta.team.barrier()
        for row in T.serial(cta.index, rows, step=TWO_SHOT_CTAS, unroll=False):
            norm.finish(cta, top + row, staging.read, row)
