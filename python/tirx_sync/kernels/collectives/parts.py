"""What the collectives' kernels are made of: their memory, and loops over 16-byte vectors.

A message takes one of two routes. *One shot* sends it to every rank through a ``Channel``. *Two
shots* copy it to the staging area, meet the peers, move it between GPUs, and meet them again.

Peers touch a rank's staging area only between those two meetings, and each CTA keeps to the same
part of it on every rank. So a CTA needs to meet only its counterparts, and any collective can
follow any other with nothing to reset.
"""

import functools
from collections.abc import Callable
from typing import Any

import tvm
from tvm.script import tirx as T

from ...compiler.expansion import Expr
from ...protocols import Channel, NamedBarrier, PeerGroup, SymmetricLayout
from ...protocols._build import emit, register
from ...protocols.peer_vectors import add_rows, load_words, store_words
from . import signatures

THREADS = 256  # That move data. One more warp compares the ranks' signatures.
# A CTA waits for its counterparts on the other GPUs, so a whole grid must be resident at once.
ONE_SHOT_CTAS = 16
TWO_SHOT_CTAS = 64
MOST_CTAS = 160  # For a GEMM, which has one on each SM.
_IN_FLIGHT = 8  # Loads of a thread.


@functools.cache
def layout(world: int) -> SymmetricLayout:
    """The collectives' state. The rest of the memory is their staging area."""
    links = Channel("uint32", lanes=ONE_SHOT_CTAS * THREADS, count=4, depth=2)
    return SymmetricLayout(world, slots=MOST_CTAS, signatures=signatures.CHANNEL, links=links)


class Shards:
    """Pieces of a buffer of bytes, ``size`` apart from byte ``start`` on, read as vectors.

    A piece has ``length`` bytes, less any beyond the buffer. Bytes outside it read as zeros and
    are not written. A vector that is cut short or misaligned moves byte by byte.
    """

    def __init__(self, buffer: Any, size: Expr, start: Expr = 0, length: Expr = None) -> None:
        self._buffer, self._size, self._start = buffer, size, start
        self._length = size if length is None else length
        self._address = register("uint64")[0]  # TVM cannot reinterpret a pointer for sm_80.
        emit(T.ptx["cvta.to.global.u64"](self._address, buffer.ptr_to([0])))

    def _span(self, shard: Expr, vector: Expr) -> tuple[Expr, Expr, Expr]:
        """A vector's first byte, how many it has, and whether it can move in one access."""
        skipped = 16 * T.int64(vector)
        first = T.Bind(self._start + T.int64(shard) * self._size + skipped)
        left = T.min(self._length - skipped, self._buffer.shape[0] - first)
        count = T.Bind(T.int32(T.max(T.min(left, 16), 0)))
        return first, count, T.And(count == 16, (self._address + T.uint64(first)) % 16 == 0)

    @T.inline
    def read(self, words: Any, row: Expr, shard: Expr, vector: Expr) -> None:
        first, count, whole = T.meta_var(self._span(shard, vector))
        if whole:
            load_words(words, row, self._buffer.ptr_to([first]))
        else:
            for i in T.unroll(4):
                words[row, i] = T.uint32(0)
            for j in T.serial(count, unroll=False):
                for i in T.unroll(4):
                    if i == j // 4:
                        words[row, i] |= T.uint32(self._buffer[first + j]) << T.uint32(j % 4 * 8)

    @T.inline
    def write(self, words: Any, row: Expr, shard: Expr, vector: Expr) -> None:
        first, count, whole = T.meta_var(self._span(shard, vector))
        if whole:
            store_words(self._buffer.ptr_to([first]), words, row)
        else:
            for j in T.serial(count, unroll=False):
                for i in T.unroll(4):
                    if i == j // 4:
                        self._buffer[first + j] = T.uint8(words[row, i] >> T.uint32(j % 4 * 8))


class Staging:
    """This rank's staging area, as ``shards`` pieces of ``pitch`` vectors of ``dtype``."""

    def __init__(
        self, team: PeerGroup, world: int, rank: Expr, shards: Expr, pitch: Expr, dtype: str
    ) -> None:
        self._team, self._rank, self._dtype = team, rank, dtype
        self._shape = shards, pitch, 128 // tvm.DataType(dtype).bits
        self._offset = layout(world).nbytes

    def _on(self, rank: Expr) -> Any:
        return self._team.buffer(rank, self._shape, self._dtype, offset=self._offset)

    def read(self, words: Any, row: Expr, shard: Expr, vector: Expr) -> None:
        load_words(words, row, self._on(self._rank).ptr_to([shard, vector, 0]))

    def write(self, words: Any, row: Expr, shard: Expr, vector: Expr) -> None:
        store_words(self._on(self._rank).ptr_to([shard, vector, 0]), words, row)

    def pull(self, words: Any, row: Expr, peer: Expr, vector: Expr) -> None:
        """Read the first shard of ``peer``."""
        load_words(words, row, self._on(peer).ptr_to([0, vector, 0]))

    @T.inline
    def add_up(
        self, shard: Expr, lane: Expr, lanes: int, vectors: Expr, batch: int, write: Any = None
    ) -> None:
        """Sum every rank's copy of the vectors ``lane``, ``lane + lanes``, ... of a shard.

        The sums go to ``write``, or else replace every rank's copy.
        """
        staged, step = T.meta_var((self._on(self._rank), lanes * self._shape[2]))
        words = T.alloc_local((batch, 4), "uint32")
        values = words.view(self._dtype)
        for first in T.serial(lane, vectors, step=batch * lanes, unroll=False):
            count: T.let = T.ceildiv(vectors - first, lanes)
            # The group has a multicast address only if that is wanted. Its barriers have the fence.
            how = T.meta_var({"step": step, "count": count, "multimem": True, "fence": False})
            self._team.load_reduce(values, staged[shard, first, 0], **how)
            if write is None:
                self._team.store_broadcast(staged[shard, first, 0], values, **how)
            else:
                for i in T.unroll(batch):
                    write(words, i, 0, first + i * lanes)


def batch_for(loads: int) -> int:
    """How many vectors a thread takes at once, if each costs it ``loads``."""
    return max(1, _IN_FLIGHT // loads)


@T.inline
def copy(
    write: Any, read: Any, first_shard: Expr, shards: int, lane: Expr, lanes: int, vectors: Expr
) -> None:
    """Copy the vectors ``lane``, ``lane + lanes``, ... of each of ``shards`` shards."""
    batch = T.meta_var(batch_for(shards))
    words = T.alloc_local((batch * shards, 4), "uint32")
    for first in T.serial(lane, vectors, step=batch * lanes, unroll=False):
        for i in T.unroll(batch * shards):
            if first + i // shards * lanes < vectors:
                read(words, i, first_shard + i % shards, first + i // shards * lanes)
        for i in T.unroll(batch * shards):
            if first + i // shards * lanes < vectors:
                write(words, i, first_shard + i % shards, first + i // shards * lanes)


class Cta:
    """What a kernel's body works with. ``room`` is the staging area's size, in vectors."""

    def __init__(
        self, call: str, dtype: str, world: int, team: PeerGroup, threads: NamedBarrier, *ids: Expr
    ) -> None:
        self.call, self.dtype, self.world = call, dtype, world
        self.team, self.threads = team, threads
        self.rank, self.index, self.thread, self.room = ids
        self.lane = self.index * THREADS + self.thread

    def staging(self, shards: Expr, pitch: Expr) -> Staging:
        return Staging(self.team, self.world, self.rank, shards, pitch, self.dtype)

    def exchange(self) -> Any:
        return self.team.exchange(layout(self.world).links, self.lane)

    @T.inline
    def read_sum(
        self, exchange: Any, source: Shards, dst: Any, row: Expr, shard: Expr, vector: Expr
    ) -> None:
        """Read a vector of ``source`` as its sum over the ranks, in one shot."""
        words = T.alloc_local((self.world, 4), "uint32")
        source.read(words, 0, shard, vector)
        exchange.all_gather(words, words[0, :])
        add_rows(words.view(self.dtype), 0, self.world)
        for i in T.unroll(4):
            dst[row, i] = words[0, i]


@T.inline
def start_kernel(
    call: str, dtype: str, world: int, algorithm: str, work: Expr, given: Any, body: Callable
) -> None:
    """Declare the grid, compare signatures in a warp of their own, and run ``body`` in the rest."""
    peers, rank, multicast, signature, room = T.meta_var(given)
    most = T.meta_var((TWO_SHOT_CTAS, ONE_SHOT_CTAS)[algorithm == "one_shot"])
    cta = T.cta_id([T.cast(T.max(T.min(work, most), 1), "int32")])  # An empty call is compared too.
    tid = T.thread_id([THREADS + 32])
    threads = NamedBarrier(THREADS)
    address = T.meta_var({"multimem": multicast}.get(algorithm))
    team = PeerGroup(peers, rank, multicast=address, layout=layout(world), group=threads)
    if tid < THREADS:
        body(Cta(call, dtype, world, team, threads, rank, cta, tid, room))
    elif cta == 0:
        signatures.compare(team, layout(world), rank, tid - THREADS, *signature)
