"""Barriers and signals between GPUs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tvm.script import tirx as T

from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics import kernel
from ..intrinsics.group import GroupLike
from . import _args, _memory, _threads
from ._build import emit, register, when

# A slot has three counters for each peer: its signals that have come, those that were waited for,
# and those sent to it. Peers write only the first kind.
_RECEIVED, _AWAITED, _SENT = range(3)


@T.meta_class
class PeerGroup:
    """Synchronizes one CTA on each GPU of a group, over symmetric memory.

    Signals are counted for each pair of ranks: the n-th ``wait`` for a rank returns after that
    rank's n-th ``signal`` to this one, and sees what it wrote before. The counts run on across
    launches, so nothing is ever reset.

    Parameters
    ----------
    peers
        A 64-bit integer buffer with the address of each rank's symmetric allocation.
    rank
        This GPU's index in ``peers``.
    multicast
        The allocation's multicast address, or 0 at run time if there is none. With it, signalling
        every rank is one ``multimem.red``, and multimem accesses are ordered like any other.
    offset
        Where the group's state starts in each allocation: :meth:`state_bytes` bytes, zeroed on
        every rank before the first launch on any.
    slot
        Which CTAs meet: those with the same slot. By default, the CTA's index in the grid.
    group
        The threads of the CTA that call it: ``"cta"``, a ``NamedBarrier``, or one ``"warp"`` or
        ``"thread"``.

    Examples
    --------
    >>> team = PeerGroup(peers, rank, multicast=multicast)
    >>> team.buffer(rank, (256,), "float32", offset=4096)[tid] = x
    >>> team.barrier()
    >>> y = team.buffer(0, (256,), "float32", offset=4096)[tid]
    """

    @_args.checked
    def __init__(
        self,
        peers: Any,
        rank: Expr,
        *,
        multicast: Expr = None,
        offset: Expr = 0,
        slot: Expr = None,
        group: GroupLike = "cta",
    ) -> None:
        self._peers = _memory.PeerTable(peers)
        self._rank = self._peers.rank("rank", rank)
        self._multicast = None if multicast is None else _memory.address("multicast", multicast)
        self._group = _threads.Group(group)
        slot = _threads.cta_index() if slot is None else _args.index("slot", slot)
        self._start = register(
            "uint64", _memory.offset(offset, 4) + T.uint64(slot * _slot_bytes(self._peers.world))
        )
        emit(kernel.no_restrict())

    @staticmethod
    @_args.checked
    def state_bytes(world: int, slots: int = 1) -> int:
        """The size of the state on each of ``world`` ranks, for slots below ``slots``."""
        world = _args.static("world", world)
        return _args.static("slots", slots) * _slot_bytes(world)

    def barrier(self) -> None:
        """Signal every rank, and wait for every rank."""
        self.signal()
        self.wait()

    @_args.checked
    def signal(self, peer: Expr = None) -> None:
        """Publish the group's earlier accesses to ``peer``, or to every rank, this one included."""
        self._group.sync()
        if self._multicast is None:
            with self._each(peer) as each:
                self._store(each, self._count(_SENT, each))
            return
        # Mixed with reductions, a store could overtake one and be counted twice. So with a
        # multicast address every signal is a reduction.
        present = self._multicast != T.uint64(0)
        with self._each(peer) as each:
            sent = self._count(_SENT, each)
            with when(T.Not(present)):
                self._store(each, sent)
        with when(present), when(self._group.leader()):
            emit(T.ptx["fence.proxy.alias"]())
            if peer is None:
                emit(T.ptx.multimem.red(self._flag(self._multicast), 1, sem="release"))
            else:
                emit(T.ptx.red(self._flag(self._peers[peer]), 1, sem="release", scope="sys"))

    @_args.checked
    def wait(self, peer: Expr = None) -> None:
        """Wait for the next signal from ``peer``, or from every rank, this one included."""
        with self._each(peer) as each:
            awaited = self._count(_AWAITED, each)
            flag = self._counters(self._peers[self._rank]).ptr_to([_RECEIVED, each])
            emit(T.ptx.semaphore.wait(flag, awaited, cmp="ge", scope="sys", group="thread"))
        self._group.sync()

    @_args.checked
    def buffer(self, rank: Expr, shape: Sequence[Expr], dtype: str, *, offset: Expr) -> Any:
        """A buffer at ``offset`` bytes into the symmetric allocation of ``rank``."""
        return _memory.view_at(self._peers[self._peers.rank("rank", rank)], offset, dtype, shape)

    @_args.checked
    def multicast_buffer(self, shape: Sequence[Expr], dtype: str, *, offset: Expr) -> Any:
        """The same bytes of every rank at once. Only ``T.ptx.multimem`` may access it."""
        if self._multicast is None:
            raise BrokenRule("this PeerGroup was made without multicast=")
        return _memory.view_at(self._multicast, offset, dtype, shape)

    @contextlib.contextmanager
    def _each(self, peer: Expr) -> Iterator[Expr]:
        """Spread ``peer``, or every rank, over the group's threads."""
        if peer is None:
            with T.serial(self._group.rank(), self._peers.world, step=self._group.size()) as each:
                yield each
        else:
            with when(self._group.leader()):
                yield self._peers.rank("peer", peer)

    def _counters(self, base: Expr) -> Any:
        return _memory.view(base + self._start[0], "uint32", 3, self._peers.world)

    def _flag(self, base: Expr) -> Expr:
        """Where the allocation at ``base`` counts this rank's signals."""
        return self._counters(base).ptr_to([_RECEIVED, self._rank])

    def _count(self, kind: int, peer: Expr) -> Expr:
        """Add one to a counter of this rank's own, and return it."""
        counters = self._counters(self._peers[self._rank])
        count = register("uint32", counters[kind, peer] + T.uint32(1))
        T.buffer_store(counters, count[0], [kind, peer])
        return count[0]

    def _store(self, peer: Expr, sent: Expr) -> None:
        flag = self._flag(self._peers[peer])
        emit(T.ptx.semaphore.release(flag, sent, scope="sys", group="thread"))


def _slot_bytes(world: Expr) -> Expr:
    return _memory.whole_lines(3 * 4 * world)
