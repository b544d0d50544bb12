"""Barriers, signals and data between GPUs."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tvm.script import tirx as T

from ..compiler import operands
from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics import kernel
from ..intrinsics.group import GroupLike
from . import _args, _memory, _peer_signals, _peer_views, _threads
from ._build import emit
from ._peer_signals import PeerFlag
from .channel import Channel, Exchange
from .layout import PeerFlags, Region, SymmetricLayout
from .peer_vectors import Vectors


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
    layout
        The allocation's :class:`SymmetricLayout`. The allocation is zeroed on every rank before
        the first launch on any.
    offset
        Without a layout, where the group's :meth:`state_bytes` bytes start in each allocation.
    slot
        Which CTAs meet: those with the same slot. By default, the CTA's index in the grid. A CTA
        traps if its slot is beyond the layout's, or runs into a buffer or another group's state.
    group
        The threads of the CTA that call it: ``"cta"``, a ``NamedBarrier``, or one ``"warp"`` or
        ``"thread"``.

    Examples
    --------
    >>> team = PeerGroup(peers, rank, multicast=multicast, layout=layout)
    >>> team.view(layout.data)[cta, tid] = x
    >>> team.barrier()
    >>> y = team.view(layout.data, 0)[cta, tid]
    """

    @_args.checked
    def __init__(
        self,
        peers: Any,
        rank: Expr,
        *,
        multicast: Expr = None,
        layout: SymmetricLayout | None = None,
        offset: Expr = 0,
        slot: Expr = None,
        group: GroupLike = "cta",
    ) -> None:
        table = _memory.PeerTable(peers)
        address = None if multicast is None else _memory.address("multicast", multicast)
        team = _peer_signals.Team(table, table.rank("rank", rank), address, _threads.Group(group))
        self._team, self._peers, self._layout = team, peers, layout
        self._allocation = _peer_views.Allocation.of(peers)
        if layout is not None:
            _check_layout(layout, table.world, offset)
        if slot is None:
            slot, slots = _threads.cta_index(), _peer_views.cta_bounds()
        else:
            slot = _args.index("slot", slot, range(layout.slots if layout else 2**31))
            slots = _peer_views.bounds(slot)
        size, first = _peer_signals.slot_bytes(table.world), _memory.offset(offset, 4)
        if layout is not None:
            guard = self._bounds_guard("PeerGroup state", "slots", slot, slots, layout.slots)
        else:
            offsets = _peer_views.bounds(operands.plain(offset))
            reach = slots[-1] * _peer_views.bounds(size)[-1]
            starts = range(offsets[0], offsets.stop + reach)
            extent = _peer_views.Extent("a slot", first + T.uint64(slot * size), size, starts)
            start = operands.plain(offset) + max(slots[0], 0) * size
            lowest = _peer_views.Extent("another PeerGroup's state", start, size)
            state = _peer_views.State(first, extent, lowest, team.group.leader())
            self._used = state.used  # TVM's parser wants a constructor's buffers in attributes.
            self._allocation.add_state(state)
            guard = functools.partial(self._allocation.use, state)
        count = layout.slots if layout else slots.stop
        self._slot = PeerFlag(team, "peer_group_state", first, slot, count, guard)
        emit(kernel.no_restrict())

    @staticmethod
    @_args.checked
    def state_bytes(world: int, slots: int = 1) -> int:
        """The size of the state on each of ``world`` ranks, for slots below ``slots``."""
        world = _args.static("world", world)
        return _args.static("slots", slots) * _peer_signals.slot_bytes(world)

    def barrier(self) -> None:
        """Signal every rank, and wait for every rank."""
        self.signal()
        self.wait()

    def signal(self, peer: Expr = None) -> None:
        """Publish the group's earlier accesses to ``peer``, or to every rank, this one included."""
        self._slot.signal(peer)

    def wait(self, peer: Expr = None) -> None:
        """Wait for the next signal from ``peer``, or from every rank, this one included."""
        self._slot.wait(peer)

    @_args.checked
    def grid_barrier(self) -> None:
        """Wait for every CTA of every GPU, and see what they all wrote before.

        It needs a layout, and no slot. The GPUs' grids may differ in size. The kernel is launched
        cooperatively, so a grid too large to be resident is an error at launch.
        """
        _peer_signals.grid_barrier(self._team, self._need_layout()._grid_offset)

    @_args.checked
    def flag(self, region: Region, index: Expr) -> PeerFlag:
        """One of the layout's ``PeerFlags``, with the ``signal`` and ``wait`` of a slot.

        A flag belongs to no CTA. On each GPU, any one group may signal it and any one may wait.

        Examples
        --------
        >>> team.flag(layout.ready, tile).signal(owner)  # In the CTA that made the tile.
        >>> team.flag(layout.ready, tile).wait()  # In the owner's CTA that needs every rank's.
        """
        count, _ = self._region(region, PeerFlags, "PeerFlags").shape
        index = _args.index("index", index, range(count))
        guard = self._bounds_guard(region.name, "flags", index, _peer_views.bounds(index), count)
        return PeerFlag(self._team, region.name, T.uint64(region.offset), index, count, guard)

    @_args.checked
    def exchange(self, region: Region, lane: Expr, *, peer: Expr = None) -> Exchange:
        """``Channel.exchange`` on one of the layout's channels."""
        channel: Any = self._region(region, Channel, "a Channel").protocol
        return channel.exchange(self._peers, self._team.rank, lane, offset=region.offset, peer=peer)

    @_args.checked
    def view(self, region: Region, rank: Expr = None) -> Any:
        """The buffer of one of the layout's regions: this rank's, or that of ``rank``."""
        self._region(region, type(None), "data")
        base = self._base(self._team.rank if rank is None else rank)
        return self._declare(base, region.shape, region.dtype, region.offset, region.name)

    @_args.checked
    def buffer(self, rank: Expr, shape: Sequence[Expr], dtype: str, *, offset: Expr) -> Any:
        """A buffer at ``offset`` bytes into the symmetric allocation of ``rank``."""
        return self._declare(self._base(rank), shape, dtype, offset)

    @_args.checked
    def multicast_buffer(self, shape: Sequence[Expr], dtype: str, *, offset: Expr) -> Any:
        """The same bytes of every rank at once. Only ``T.ptx.multimem`` may access it."""
        if self._team.multicast is None:
            raise BrokenRule("this PeerGroup was made without multicast=")
        return self._declare(self._team.multicast, shape, dtype, offset)

    @_args.checked
    def load_reduce(
        self,
        dst: Any,
        src: Expr,
        *,
        step: Expr = None,
        count: Expr = None,
        multimem: bool | None = None,
        fence: bool = True,
    ) -> None:
        """Fill ``dst`` with the sum of every rank's copy of the elements from ``src`` on.

        Each thread calls it for itself, after a barrier or a wait for the writers. With a multicast
        address the switch adds, in an order of its own. Without one the thread reads each copy,
        adds in the order of the ranks in float32, and rounds once.

        Parameters
        ----------
        dst
            A local buffer or slice: one vector of 4 or 8 bytes, or any number of 16 bytes, whose
            loads are all in flight at once. Floats of up to 32 bits, int32 or uint32.
        src
            The first element, or its pointer, in a buffer from :meth:`view` or :meth:`buffer`.
            It is aligned to the size of a vector.
        step
            The elements from one vector's start to the next. By default they are adjacent.
        count
            How many of the vectors to move, if not all.
        multimem
            Whether to use a multicast address. By default yes, but not to add fp8, which the
            switch does in float16.
        fence
            Whether to put ``fence.proxy.alias`` before and after multimem. Signals and barriers
            include one, so it may be left out if one of them parts this from each ordinary access
            to the same bytes.

        Examples
        --------
        >>> total = T.alloc_local((8,), "bfloat16")
        >>> team.load_reduce(total, team.view(layout.data)[8 * tid])
        """
        vectors = Vectors(self._team, self._allocation, ("dst", "src"), dst, src, step, count)
        vectors.load_reduce(multimem, fence)

    @_args.checked
    def store_broadcast(
        self,
        dst: Expr,
        src: Any,
        *,
        step: Expr = None,
        count: Expr = None,
        multimem: bool | None = None,
        fence: bool = True,
    ) -> None:
        """Store the local ``src``, of any dtype, in every rank's copy from the element ``dst`` on.

        The arguments are those of :meth:`load_reduce`. A barrier or a signal publishes the stores.
        """
        vectors = Vectors(self._team, self._allocation, ("src", "dst"), src, dst, step, count)
        vectors.store_broadcast(multimem, fence)

    def _base(self, rank: Expr) -> Expr:
        return self._team.peers[self._team.peers.rank("rank", rank)]

    def _declare(
        self, base: Expr, shape: Sequence[Expr], dtype: str, offset: Expr, name: str = "peer_buffer"
    ) -> Any:
        unit = max(operands.bits_of(dtype) // 8, 1)
        buffer = _memory.view(base + _memory.offset(offset, unit), dtype, *shape, name=name)
        size = math.prod(map(T.int64, buffer.shape)) * operands.bits_of(dtype) // 8
        extent = _peer_views.Extent("the buffer", operands.plain(offset), size)
        if self._layout and extent.is_constant():
            _check_off_state(self._layout, extent.limits)
        self._allocation.add(extent, buffer)
        return buffer

    def _need_layout(self) -> SymmetricLayout:
        if self._layout is None:
            raise BrokenRule("this PeerGroup was made without layout=")
        return self._layout

    def _region(self, region: Any, kind: type, description: str) -> Region:
        if region not in self._need_layout().regions:
            raise BrokenRule(f"region must be one of {self._layout!r}, got {region!r}")
        if not isinstance(region.protocol, kind):
            raise BrokenRule(f"the region {region.name} was not declared as {description}")
        return region

    def _bounds_guard(self, name: str, unit: str, index: Expr, may: range, count: int) -> Any:
        """What traps on an ``index`` that is not below ``count``, unless bounds rule that out."""
        if may[0] >= 0 and may[-1] < count:
            return lambda: None
        index = T.Bind(index)
        message = f"the layout's {name} has {count} {unit}, and this CTA uses number {{}}"
        outside, leader = T.uint32(index) >= T.uint32(count), self._team.group.leader()
        return functools.partial(_peer_views.trap_if, outside, leader, message, index)


def _check_layout(layout: Any, world: Expr, offset: Expr) -> None:
    if not isinstance(layout, SymmetricLayout):
        raise BrokenRule(f"layout must be a SymmetricLayout, got {layout!r}")
    if _args.static("the length of peers", world) != layout.world:
        raise BrokenRule(f"the layout is for {layout.world} ranks, and peers has {world}")
    if operands.constant(offset) != 0:
        raise BrokenRule("give layout= or offset=, not both")


def _check_off_state(layout: SymmetricLayout, span: range) -> None:
    states = {"PeerGroup": range(layout.regions[0].offset if layout.regions else layout.nbytes)}
    states |= {r.name: range(r.offset, r.offset + r.nbytes) for r in layout.regions if r.protocol}
    for name, state in states.items():
        if max(span.start, state.start) < min(span.stop, state.stop):
            raise BrokenRule(
                f"the buffer at bytes {span.start} to {span.stop} overlaps the state of {name}, "
                f"at bytes {state.start} to {state.stop}",
                fix="declare it in the layout, and use PeerGroup.view",
            )
