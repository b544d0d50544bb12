"""The kernels that sum a tensor across GPUs, and the symmetric memory that they lay out.

Each sees the tensor as vectors of 16 bytes, of which the first ``whole`` are complete and aligned,
and ends with nothing to reset. Sums run in the order of the ranks, or are made once and sent to
all, so every rank gets the same bits.
"""

import functools
from typing import Any

import tvm
from tvm.script import tirx as T

from .. import Channel, PeerGroup

THREADS = 256
# A CTA waits for its counterparts on the other GPUs, so a whole grid must be resident at once.
ONE_SHOT_CTAS = 16
TWO_SHOT_CTAS = 64

_LINK = Channel("uint32", lanes=ONE_SHOT_CTAS * THREADS, count=4, depth=2)


def _links_offset(world: int) -> int:
    return PeerGroup.state_bytes(world, TWO_SHOT_CTAS)


def staging_offset(world: int) -> int:
    """Where the barriers and channels end, and the two-shot kernels stage the data."""
    return _links_offset(world) + world * _LINK.state_bytes


def _words(registers: Any, row: Any) -> list[Any]:
    return [registers[row, i] for i in range(4)]


def _load(registers: Any, row: Any, pointer: Any) -> Any:
    return T.ptx["ld.global.v4.b32"](*_words(registers, row), pointer)


def _store(pointer: Any, registers: Any, row: Any) -> Any:
    return T.ptx["st.global.v4.b32"](pointer, *_words(registers, row))


def _bytes_in(X: Any, vector: Any) -> Any:
    """A loop over the bytes of a vector that is cut short or misaligned."""
    return T.serial(16 * vector, T.min(16 * vector + 16, X.shape[0]), unroll=False)


@T.inline
def _read(registers: Any, X: Any, vector: Any, whole: Any) -> None:
    if vector < whole:
        _load(registers, 0, X.ptr_to([16 * vector]))
    else:
        for i in T.unroll(4):
            registers[0, i] = T.uint32(0)
        for j in _bytes_in(X, vector):
            for i in T.unroll(4):
                if i == j % 16 // 4:
                    registers[0, i] |= T.uint32(X[j]) << T.uint32(j % 4 * 8)


@T.inline
def _write(X: Any, registers: Any, vector: Any, whole: Any) -> None:
    if vector < whole:
        _store(X.ptr_to([16 * vector]), registers, 0)
    else:
        for j in _bytes_in(X, vector):
            for i in T.unroll(4):
                if i == j % 16 // 4:
                    X[j] = T.uint8(registers[0, i] >> T.uint32(j % 4 * 8))


@T.inline
def _copy_tiles(dst: Any, src: Any, first: Any, whole: Any, registers: Any) -> None:
    """Copy this thread's vectors, from ``first`` on, of each of the CTA's tiles."""
    rows = T.meta_var(int(registers.shape[0]))
    vectors: T.let = T.ceildiv(src.shape[0], 16)
    for start in T.serial(first, vectors, step=TWO_SHOT_CTAS * rows * THREADS, unroll=False):
        if start + (rows - 1) * THREADS < whole:
            for row in T.unroll(rows):
                _load(registers, row, src.ptr_to([16 * (start + row * THREADS)]))
            for row in T.unroll(rows):
                _store(dst.ptr_to([16 * (start + row * THREADS)]), registers, row)
        else:
            end: T.let = T.min(start + rows * THREADS, vectors)
            for vector in T.serial(start, end, step=THREADS, unroll=False):
                _read(registers, src, vector, whole)
                _write(dst, registers, vector, whole)


@T.inline
def _add_rows(registers: Any, first: Any, world: int, dtype: str) -> None:
    """Add ``world`` rows in float32, and round the sum once into the first of them."""
    values = registers.view(dtype)
    for i in T.unroll(values.shape[1]):
        total: T.float32 = T.cast(values[first, i], "float32")
        for peer in T.unroll(1, world):
            total += T.cast(values[first + peer, i], "float32")
        values[first, i] = T.cast(total, dtype)


@functools.cache
def one_shot(dtype: str, world: int) -> tvm.tirx.PrimFunc:
    """Every rank sends all of its data to every rank, and adds up what it receives."""

    @T.prim_func
    def all_reduce_one_shot(
        table: T.handle, rank: T.int32, multicast: T.int64, x: T.handle, whole: T.int32
    ) -> None:
        peers = T.match_buffer(table, (world,), "int64")
        nbytes = T.int32()
        X = T.match_buffer(x, (nbytes,), "uint8", align=1)
        T.device_entry()
        cta = T.cta_id([T.min(T.ceildiv(nbytes, 16 * THREADS), ONE_SHOT_CTAS)])
        tid = T.thread_id([THREADS])
        mine = T.alloc_local((1, 4), "uint32")
        everyones = T.alloc_local((world, 4), "uint32")
        lane: T.let = cta * THREADS + tid
        exchange = _LINK.exchange(peers, rank, lane, offset=_links_offset(world))
        for vector in T.serial(
            lane, T.ceildiv(nbytes, 16), step=ONE_SHOT_CTAS * THREADS, unroll=False
        ):
            _read(mine, X, vector, whole)
            exchange.all_gather(everyones, mine)
            _add_rows(everyones, 0, world, dtype)
            _write(X, everyones, vector, whole)

    return all_reduce_one_shot


@functools.cache
def two_shot(dtype: str, world: int, has_multicast: bool, in_switch: bool) -> tvm.tirx.PrimFunc:
    """Each rank adds up one share of the data, and sends the sums to every rank.

    With ``in_switch`` both go through the multicast address. A CTA keeps to the same tiles on
    every rank, so it needs to meet only its counterparts.
    """
    share = max(1, 8 // world)  # Vectors of a tile that a thread adds up.
    rows = share * world
    tile = rows * THREADS
    width = 128 // tvm.DataType(dtype).bits
    offset = staging_offset(world)

    @T.prim_func
    def all_reduce_two_shot(
        table: T.handle, rank: T.int32, multicast: T.int64, x: T.handle, whole: T.int32
    ) -> None:
        peers = T.match_buffer(table, (world,), "int64")
        nbytes = T.int32()
        X = T.match_buffer(x, (nbytes,), "uint8", align=1)
        T.device_entry()
        cta = T.cta_id([T.min(T.ceildiv(nbytes, 16 * tile), TWO_SHOT_CTAS)])
        tid = T.thread_id([THREADS])
        data = T.alloc_local((rows, 4), "uint32")
        vectors: T.let = T.ceildiv(nbytes, 16)
        team = PeerGroup(peers, rank, multicast=multicast if has_multicast else None)
        staged = team.buffer(rank, (nbytes,), "uint8", offset=offset)

        _copy_tiles(staged, X, cta * tile + tid, whole, data)
        team.barrier()
        first: T.let = cta * tile + rank * THREADS + tid
        for start in T.serial(first, vectors, step=TWO_SHOT_CTAS * tile, unroll=False):
            for i in T.unroll(share):
                vector: T.let = start + i * world * THREADS
                if vector < vectors:
                    if in_switch:
                        copies = team.multicast_buffer((vectors, width), dtype, offset=offset)
                        T.ptx.multimem.ld_reduce(data.view(dtype)[i, :], copies.ptr_to([vector, 0]))
                    else:
                        for peer in T.unroll(world):
                            theirs = team.buffer(peer, (vectors, width), dtype, offset=offset)
                            _load(data, i * world + peer, theirs.ptr_to([vector, 0]))
            for i in T.unroll(share):
                vector: T.let = start + i * world * THREADS  # type: ignore[no-redef]
                if vector < vectors:
                    if in_switch:
                        copies = team.multicast_buffer((vectors, width), dtype, offset=offset)
                        T.ptx.multimem.st(copies.ptr_to([vector, 0]), data[i, :])
                    else:
                        _add_rows(data, i * world, world, dtype)
                        for peer in T.unroll(world):
                            theirs = team.buffer(peer, (vectors, width), dtype, offset=offset)
                            _store(theirs.ptr_to([vector, 0]), data, i * world)
        team.barrier()
        _copy_tiles(X, staged, cta * tile + tid, whole, data)

    return all_reduce_two_shot
