"""The kernels of ``all_reduce``, ``all_gather`` and ``reduce_scatter``.

Sums run in the order of the ranks, or are made once and sent to all, so every rank gets the same
bits. collective_parts.py describes the two routes.
"""

import functools
from typing import Any

import tvm
from tvm.script import tirx as T

from ...compiler.expansion import Expr
from ...protocols.peer_vectors import add_rows
from .parts import ONE_SHOT_CTAS, THREADS, TWO_SHOT_CTAS, Cta, Shards, batch_for, copy, start_kernel


@functools.cache
def flat_kernel(call: str, dtype: str, world: int, algorithm: str) -> tvm.tirx.PrimFunc:
    """A collective between ``whole`` and ``part``, which are one tensor for ``all_reduce``.

    ``whole`` has a shard of ``size`` bytes for each rank. One-shot ``all_reduce`` takes it as one.
    """
    body = _one_shot if algorithm == "one_shot" else _two_shot

    @T.prim_func
    def collective(
        table: T.handle,
        rank: T.int32,
        multicast: T.int64,
        kind: T.int64,
        rows: T.int64,
        columns: T.int64,
        room: T.int32,
        whole: T.handle,
        part: T.handle,
        size: T.int64,
    ) -> None:
        T.func_attr({"global_symbol": f"{call}_{algorithm}"})
        peers = T.match_buffer(table, (world,), "int64")
        Whole = T.match_buffer(whole, (T.int64(),), "uint8", align=1)
        Part = T.match_buffer(part, (T.int64(),), "uint8", align=1)
        T.device_entry()
        given = T.meta_var((peers, rank, multicast, (kind, rows, columns), room))
        run = T.meta_var(functools.partial(body, whole=Whole, part=Part, size=size))
        start_kernel(call, dtype, world, algorithm, T.ceildiv(size, 16 * THREADS), given, run)

    return collective


@T.inline
def _one_shot(cta: Cta, whole: Any, part: Any, size: Expr) -> None:
    """Every rank sends every rank what that one needs."""
    shards, own, exchange = T.meta_var((Shards(whole, size), Shards(part, size), cta.exchange()))
    words = T.alloc_local((cta.world, 4), "uint32")
    for vector in T.serial(
        T.int64(cta.lane), T.ceildiv(size, 16), step=ONE_SHOT_CTAS * THREADS, unroll=False
    ):
        if cta.call == "all_gather":
            own.read(words, 0, 0, vector)
            exchange.all_gather(words, words[0, :])
            for peer in T.unroll(cta.world):
                shards.write(words, peer, peer, vector)
        elif cta.call == "reduce_scatter":
            for peer in T.unroll(cta.world):
                shards.read(words, peer, peer, vector)
            exchange.all_to_all(words, words)
            add_rows(words.view(cta.dtype), 0, cta.world)
            own.write(words, 0, 0, vector)
        else:
            cta.read_sum(exchange, own, words, 0, 0, vector)
            own.write(words, 0, 0, vector)


@T.inline
def _two_shot(cta: Cta, whole: Any, part: Any, size: Expr) -> None:
    """Each rank sums, or offers, one shard. A pass moves as much of each as can be staged."""
    staged = T.meta_var((cta.world, 1)[cta.call == "all_gather"])
    pitch: T.let = cta.room // staged
    staging = T.meta_var(cta.staging(staged, pitch))
    for number in T.serial(T.ceildiv(size, 16 * T.int64(pitch)), unroll=False):
        start: T.let = 16 * number * pitch
        length: T.let = T.min(size - start, 16 * T.int64(pitch))
        shards = T.meta_var(Shards(whole, size, start, length))
        own = T.meta_var(Shards(part, size, start, length))
        mine = T.meta_var((cta.lane, TWO_SHOT_CTAS * THREADS, T.int32(T.ceildiv(length, 16))))
        copy(staging.write, (shards, own)[cta.call == "all_gather"].read, 0, staged, *mine)
        cta.team.barrier()
        if cta.call == "all_gather":
            copy(shards.write, staging.pull, 0, cta.world, *mine)
        elif cta.call == "reduce_scatter":
            staging.add_up(cta.rank, *mine, batch_for(cta.world), own.write)
        else:
            staging.add_up(cta.rank, *mine, batch_for(cta.world))
        cta.team.barrier()
        if cta.call == "all_reduce":
            copy(shards.write, staging.read, 0, cta.world, *mine)
