"""Values handed between CTAs or GPUs, each word carrying its own flag."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm.script import tirx as T

from ..compiler import operands
from ..compiler.expansion import BrokenRule, Expr
from . import _args, _memory, _packing
from ._build import emit, register
from ._peer_views import Allocation, Extent

# After the slots, a channel's state has three counters for each lane. The sender's GPU holds the
# first two, and the receiver's GPU holds the slots and the third, so that all polling is local.
_SENT, _ACKNOWLEDGED, _RECEIVED = range(3)


@T.meta_class
class Channel:
    """The layout of a channel: ``lanes`` independent queues, each from one thread to one thread.

    Every 32 bits of a message share one atomic 64-bit word with the message's number, so a value
    needs no fence and may have any bit pattern. A channel orders nothing but its own values.

    Make it on the host, to size the state, and open its ends in the kernel.

    Parameters
    ----------
    dtype
        The type of the values, of 8, 16, 32 or 64 bits.
    lanes
        How many queues.
    count
        How many values make a message.
    depth
        The slots of a lane: a power of two, at least 2. ``send`` returns once one of them is free,
        so a sender may run ``depth - 1`` messages ahead.

    Attributes
    ----------
    state_bytes
        The size of one channel's state in global memory. Align it to 16 bytes and zero it once.
        Messages and counts then carry over from launch to launch.

    Notes
    -----
    It needs no fence by the PTX memory model:

    1. Relaxed accesses to a 64-bit word, at a scope that includes both threads, are single-copy
       atomic, so a receiver that sees the number has the data. A 16-byte access is two such words,
       and both numbers are checked.
    2. A slot is written again only after the sender has read the acknowledgement, and that is
       written only if the receiver's load returned the message. For that load to see the new value
       instead would be a value out of thin air.

    Examples
    --------
    >>> link = Channel("float32", lanes=256)
    >>> if cta == 0:
    ...     link.sender(state, tid).send(x)
    ... else:
    ...     link.receiver(state, tid).recv(y)
    """

    @_args.checked
    def __init__(self, dtype: str, *, lanes: int, count: int = 1, depth: int = 4) -> None:
        count = _args.static("count", count)
        self._format = _packing.Format(dtype, count)
        self._lanes = _args.static("lanes", lanes)
        self._depth = _args.static("depth", depth)
        if self._depth < 2 or self._depth.bit_count() != 1:
            raise BrokenRule(f"depth must be a power of two from 2 up, got {depth}")
        # Words move in pairs where they can, and neighbouring lanes' pairs are adjacent.
        width = min(self._format.words, 2)
        self._slots_shape = (self._depth, math.ceil(self._format.words / width), self._lanes, width)
        self._slots_bytes = _memory.whole_lines(8 * math.prod(self._slots_shape))
        self._counters_bytes = _memory.whole_lines(4 * self._lanes)
        self.state_bytes: int = self._slots_bytes + 3 * self._counters_bytes

    @_args.checked
    def sender(self, state: Any, lane: Expr, *, peer: Any = None) -> Sender:
        """Open this thread's sending end of ``lane``. Keep one such end open at a time.

        ``state`` is a buffer, a pointer or an address. To reach another GPU, each side has a state
        of its own and gives the other's as ``peer``. Such a pair carries a channel each way.
        """
        return Sender(*self._ports(state, peer, lane))

    @_args.checked
    def receiver(self, state: Any, lane: Expr, *, peer: Any = None) -> Receiver:
        """Open this thread's receiving end of ``lane``. The arguments are those of ``sender``."""
        return Receiver(*self._ports(state, peer, lane))

    @_args.checked
    def exchange(
        self, peers: Any, rank: Expr, lane: Expr, *, offset: Expr = 0, peer: Expr = None
    ) -> Exchange:
        """Open ``lane`` to and from every rank at once, or to and from ``peer`` alone.

        ``peers`` holds the address of each rank's symmetric allocation, as for ``PeerGroup``. At
        ``offset`` bytes, each has a state for every rank, which no other end may use. Open a lane
        always with ``peer``, or never.
        """
        table = _memory.PeerTable(peers)
        world = _args.static("the length of peers", table.world)
        rank, first = table.rank("rank", rank), _memory.offset(offset, 16)
        extent = Extent("a Channel's state", operands.plain(offset), world * self.state_bytes)
        Allocation.of(peers).add(extent)

        def port(holder: Expr, source: Expr) -> _Port:
            start = first + T.uint64(source) * T.uint64(self.state_bytes)
            return _Port(self, table[holder] + start, lane, "sys")

        others = list(range(world)) if peer is None else [table.rank("peer", peer)]
        own = port(rank, rank if peer is None else others[0])
        return Exchange(own, [port(to, rank) for to in others], [port(rank, by) for by in others])

    def _ports(self, state: Any, peer: Any, lane: Expr) -> tuple[_Port, _Port]:
        def port(name: str, memory: Any) -> _Port:
            address = _memory.base(name, memory, size=self.state_bytes, align=16)
            return _Port(self, address, lane, "gpu" if peer is None else "sys")

        near = port("state", state)
        return near, near if peer is None else port("peer", peer)


class _Port:
    """One lane of one state. Every access is relaxed, and so never a data race."""

    def __init__(self, channel: Channel, address: Expr, lane: Expr, scope: str) -> None:
        self.format = channel._format
        self.depth = channel._depth
        self._scope = scope
        _, self._vectors, lanes, self._width = channel._slots_shape
        self._lane = register("int32", _args.index("lane", lane, range(lanes)))[0]
        self._slots = _memory.view(address, "uint64", *channel._slots_shape, name="channel_state")
        shape = 3, channel._counters_bytes // 4
        self._counters = _memory.view(
            address, "uint32", *shape, skip=channel._slots_bytes, name="channel_state"
        )
        self.words = self._vectors * self._width

    def load(self, dst: Any, counter: int) -> None:
        emit(self._op("ld", "u32")(dst[0], self._counters.ptr_to([counter, self._lane])))

    def store(self, counter: int, value: Expr) -> None:
        emit(self._op("st", "u32")(self._counters.ptr_to([counter, self._lane]), value))

    def put(self, number: Expr, payload: Sequence[Expr]) -> None:
        """Write message ``number``."""
        padded = [*payload, T.uint32(0)][: self.words]
        # One number for a 128-bit word would be slower: a warp then polls twice the cache lines.
        words = [T.uint64(number) << T.uint64(32) | T.uint64(part) for part in padded]
        for op, slot, vector in self._accesses("st", number, words):
            emit(op(slot, *vector))

    def peek(self, number: Expr, words: Sequence[Expr]) -> None:
        """Read the slot of message ``number``, which may not have come yet."""
        for op, slot, vector in self._accesses("ld", number, words):
            emit(op(*vector, slot))

    def _accesses(self, verb: str, number: Expr, words: Sequence[Expr]) -> list[tuple]:
        op = self._op(verb, "u64" if self._width == 1 else "v2.u64")
        stage = T.int32(number & T.uint32(self.depth - 1))
        return [
            (
                op,
                self._slots.ptr_to([stage, i, self._lane, 0]),
                words[i * self._width : (i + 1) * self._width],
            )
            for i in range(self._vectors)
        ]

    def _op(self, verb: str, form: str) -> Any:
        return T.ptx[f"{verb}.relaxed.{self._scope}.global.{form}"]


@T.meta_class
class Sender:
    """The sending end of a lane. See ``Channel.sender``."""

    def __init__(self, near: _Port, far: _Port) -> None:
        self._near, self._far = near, far
        self._sent, self._acknowledged = register("uint32"), register("uint32")
        near.load(self._sent, _SENT)
        near.load(self._acknowledged, _ACKNOWLEDGED)

    @_args.checked
    def send(self, src: Any) -> None:
        """Send a value or a local buffer of ``count``, then wait if that has filled the lane."""
        # Making room after the write keeps that wait out of the message's latency.
        payload = self._far.format.pack(src)
        number = _advance(self._sent)
        self._far.put(number, payload)
        self._near.store(_SENT, number)
        with T.While(number - self._acknowledged[0] >= T.uint32(self._far.depth)):
            self._near.load(self._acknowledged, _ACKNOWLEDGED)


@T.meta_class
class Receiver:
    """The receiving end of a lane. See ``Channel.receiver``."""

    def __init__(self, near: _Port, far: _Port) -> None:
        self._near, self._far = near, far
        self._received = register("uint32")
        near.load(self._received, _ACKNOWLEDGED if near is far else _RECEIVED)

    @_args.checked
    def recv(self, dst: Any) -> None:
        """Wait for the next message, and put it in a local scalar or buffer of ``count``."""
        number = _advance(self._received)
        _collect(dst, [self._near], number)
        # No fence: this store happens only if the loads have already returned the message.
        self._far.store(_ACKNOWLEDGED, number)
        if self._near is not self._far:
            self._near.store(_RECEIVED, number)


@T.meta_class
class Exchange:
    """A lane to and from every rank. See ``Channel.exchange``."""

    def __init__(self, own: _Port, outboxes: list[_Port], inboxes: list[_Port]) -> None:
        self._own, self._outboxes, self._inboxes = own, outboxes, inboxes
        self._sent = register("uint32")
        own.load(self._sent, _SENT)

    @_args.checked
    def all_gather(self, dst: Any, src: Any) -> None:
        """Send ``src`` to every rank, and fill the local buffer ``dst`` with theirs, by rank."""
        self._swap(dst, [self._own.format.pack(src)] * len(self._outboxes))

    @_args.checked
    def all_to_all(self, dst: Any, src: Any) -> None:
        """Send row ``i`` of the local matrix ``src`` to rank ``i``, and fill ``dst`` by rank."""
        ranks = len(self._outboxes)
        if not (tvm.tirx.is_buffer_var(src) and len(src.shape) == 2 and src.shape[0] == ranks):
            raise BrokenRule(f"src must be a matrix of {ranks} rows, got {operands.show(src)}")
        self._swap(dst, [self._own.format.pack(src[rank, :]) for rank in range(ranks)])

    def _swap(self, dst: Any, payloads: list[list[Expr]]) -> None:
        # No acknowledgement: a rank's message n shows that it has read every message n - 1.
        number = _advance(self._sent)
        for outbox, payload in zip(self._outboxes, payloads, strict=True):
            outbox.put(number, payload)
        self._own.store(_SENT, number)
        _collect(dst, self._inboxes, number)


def _advance(counter: Any) -> Expr:
    T.buffer_store(counter, counter[0] + T.uint32(1), [0])
    return counter[0]


def _collect(dst: Any, ports: list[_Port], number: Expr) -> None:
    """Poll until every word of every port bears ``number``, and unpack them into ``dst``."""
    size = ports[0].words
    seen = T.alloc_local([len(ports) * size], "uint64")
    messages = [[seen[i * size + j] for j in range(size)] for i in range(len(ports))]

    @_args.checked
    def peek() -> None:
        for port, words in zip(ports, messages, strict=True):
            port.peek(number, words)

    tags = [T.uint32(word >> T.uint64(32)) for words in messages for word in words]
    peek()
    with T.While(functools.reduce(T.Or, [tag != number for tag in tags])):
        peek()
    ports[0].format.unpack(dst, [[T.uint32(word) for word in words] for words in messages])
