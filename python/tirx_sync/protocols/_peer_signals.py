"""The counters through which GPUs signal each other: for one slot or flag, and for a whole grid."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tvm.script import tirx as T

from ..compiler import operands
from ..compiler.expansion import Expr
from ..intrinsics import kernel
from . import _args, _memory, _threads
from ._build import emit, register, when

# A slot has three counters for each peer: its signals that have come, those that were waited for,
# and those sent to it. Peers write only the first kind.
_RECEIVED, _AWAITED, _SENT = range(3)
_MOST_NAMED = 4096


def slot_bytes(world: Expr) -> Expr:
    return _memory.whole_lines(3 * 4 * world)


def grid_bytes(world: int) -> int:
    """A count of barriers for each rank, and then a ticket for this GPU's CTAs."""
    return _memory.whole_lines(4 * (world + 1))


@dataclass(frozen=True)
class Team:
    """The GPUs, and the threads that act for this one. ``multicast`` may be 0 at run time."""

    peers: _memory.PeerTable
    rank: Expr
    multicast: Expr
    group: _threads.Group

    def has_multicast(self) -> Expr:
        return T.NE(self.multicast, T.uint64(0))

    @contextlib.contextmanager
    def each(self, peer: Expr) -> Iterator[Expr]:
        """Spread ``peer``, or every rank, over the group's threads."""
        if peer is None:
            with T.serial(self.group.rank(), self.peers.world, step=self.group.size()) as each:
                yield each
        else:
            with when(self.group.leader()):
                yield self.peers.rank("peer", peer)


@T.meta_class
class PeerFlag:
    """Counted signals between each pair of ranks. See ``PeerGroup.flag``."""

    def __init__(
        self, team: Team, name: str, first: Expr, index: Expr, count: int, guard: Callable[[], None]
    ) -> None:
        """Number ``index`` of the ``count`` that start at byte ``first``."""
        self._team, self._name, self._guard = team, name, guard
        size = slot_bytes(team.peers.world)
        if count > _MOST_NAMED:  # The grid is unbounded, so declare this one alone.
            first, index, count = first + T.uint64(index * size), 0, 1
        # Findings name a buffer whose place is constant, and say what else lies there.
        self._first = T.Bind(first) if operands.constant(first) is None else first
        self._shape = count, size // 4
        self._index = register("int32", index)

    @_args.checked
    def signal(self, peer: Expr = None) -> None:
        """Publish the group's earlier accesses to ``peer``, or to every rank, this one included."""
        team = self._team
        self._guard()
        team.group.sync()
        if team.multicast is None:
            with team.each(peer) as each:
                self._store(each, self._count(_SENT, each))
            return
        # Mixed with reductions, a store could overtake one and be counted twice. So with a
        # multicast address every signal is a reduction.
        with team.each(peer) as each:
            sent = self._count(_SENT, each)
            with when(T.Not(team.has_multicast())):
                self._store(each, sent)
        with when(team.has_multicast()), when(team.group.leader()):
            emit(T.ptx.fence.proxy_alias())
            if peer is None:
                emit(T.ptx.multimem.red(self._word(team.multicast), 1, sem="release"))
            else:
                emit(T.ptx.red(self._word(team.peers[peer]), 1, sem="release", scope="sys"))

    @_args.checked
    def wait(self, peer: Expr = None) -> None:
        """Wait for the next signal from ``peer``, or from every rank, this one included."""
        team = self._team
        self._guard()
        with team.each(peer) as each:
            awaited = self._count(_AWAITED, each)
            word = self._counters(team.peers[team.rank]).ptr_to(self._at(_RECEIVED, each))
            emit(T.ptx.semaphore.wait(word, awaited, cmp="ge", scope="sys", group="thread"))
        team.group.sync()

    def _counters(self, base: Expr) -> Any:
        return _memory.view(base + self._first, "uint32", *self._shape, name=self._name)

    def _at(self, kind: int, peer: Expr) -> list[Expr]:
        return [self._index[0], kind * self._team.peers.world + peer]

    def _word(self, base: Expr) -> Expr:
        """Where the allocation at ``base`` counts this rank's signals."""
        return self._counters(base).ptr_to(self._at(_RECEIVED, self._team.rank))

    def _count(self, kind: int, peer: Expr) -> Expr:
        """Add one to a counter of this rank's own, and return it."""
        counters = self._counters(self._team.peers[self._team.rank])
        count = register("uint32", counters[tuple(self._at(kind, peer))] + T.uint32(1))
        T.buffer_store(counters, count[0], self._at(kind, peer))
        return count[0]

    def _store(self, peer: Expr, sent: Expr) -> None:
        word = self._word(self._team.peers[peer])
        emit(T.ptx.semaphore.release(word, sent, scope="sys", group="thread"))


def grid_barrier(team: Team, offset: int) -> None:
    """A GPU's CTAs draw tickets, the last tells every GPU, and each CTA waits for every GPU."""
    world = team.peers.world

    def state(rank: Expr) -> Any:
        start = team.peers[rank] + T.uint64(offset)
        return _memory.view(start, "uint32", world + 1, name="grid_barrier_state")

    emit(kernel.require_cooperative_launch())
    own, passed = state(team.rank), register("uint32", T.uint32(0))
    with when(team.group.rank() < world):  # The count stands still until this CTA has arrived.
        emit(T.ptx["ld.relaxed.sys.global.u32"](passed[0], own.ptr_to([team.rank])))
    team.group.sync()
    with when(team.group.leader()):
        if team.multicast is not None:
            with when(team.has_multicast()):
                emit(T.ptx.fence.proxy_alias())
        ticket, last = register("uint32"), T.uint32(_threads.cta_count() - 1)
        emit(T.ptx.atom(ticket[0], own.ptr_to([world]), last, op="inc", sem="acq_rel"))
        with when(T.EQ(ticket[0], last)):
            emit(T.ptx["fence.acq_rel.sys"]())
            with T.serial(world) as peer:
                emit(T.ptx.red(state(peer).ptr_to([team.rank]), 1, scope="sys"))
    with team.each(None) as peer:
        wanted = passed[0] + T.uint32(1)
        word = own.ptr_to([peer])
        emit(T.ptx.semaphore.wait(word, wanted, cmp="ge", scope="sys", group="thread"))
    team.group.sync()
