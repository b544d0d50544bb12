"""What lies where in a symmetric allocation, declared once for the kernel and the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..compiler.expansion import BrokenRule
from . import _args, _memory, _packing, _peer_signals
from .channel import Channel


@dataclass(frozen=True)
class PeerFlags:
    """Declares ``count`` flags in a :class:`SymmetricLayout`, such as one for each tile.

    A kernel reaches one through ``PeerGroup.flag``.
    """

    count: int


@dataclass(frozen=True)
class Region:
    """A part of a :class:`SymmetricLayout`.

    Attributes
    ----------
    name, offset, shape, dtype
        Its name, its first byte in each rank's allocation, and what it holds.
    world
        How many ranks the layout is for.
    protocol
        The ``PeerFlags`` or the ``Channel`` whose state it is, or ``None`` for data.
    """

    name: str
    offset: int
    shape: tuple[int, ...]
    dtype: str
    world: int
    protocol: PeerFlags | Channel | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _packing.scalar_bits(self.dtype) // 8


class SymmetricLayout:
    """Named, typed regions and protocol state, at the same offsets on every rank.

    ``PeerGroup``'s own state comes first. Each region is aligned to 128 bytes, and becomes an
    attribute of the layout.

    Parameters
    ----------
    world
        How many ranks there are.
    slots
        How many CTAs of a GPU may meet their counterparts through a ``PeerGroup``.
    **regions
        Each is ``(shape, dtype)`` for data, a :class:`PeerFlags`, or a ``Channel`` to every rank.

    Attributes
    ----------
    nbytes
        The size of each rank's allocation.
    regions
        Every :class:`Region`, in order.

    Examples
    --------
    >>> layout = SymmetricLayout(4, slots=8, inbox=((8, 256), "float32"), ready=PeerFlags(8))
    >>> memory = tirx_sync.distributed.symmetric_memory(layout)
    >>> memory.view(layout.inbox).shape
    torch.Size([8, 256])
    """

    @_args.checked
    def __init__(
        self,
        world: int,
        *,
        slots: int = 1,
        **regions: tuple[Sequence[int], str] | PeerFlags | Channel,
    ) -> None:
        self.world, self.slots = _args.static("world", world), _args.static("slots", slots)
        self._grid_offset = self.slots * _peer_signals.slot_bytes(self.world)
        self.nbytes: int = self._grid_offset + _peer_signals.grid_bytes(self.world)
        self.regions: tuple[Region, ...] = ()
        for name, declared in regions.items():
            if not (name.isascii() and name.isidentifier()) or hasattr(self, name):
                raise BrokenRule(f"a region's name must be an unused identifier, got {name!r}")
            region = self._place(name, declared)
            setattr(self, name, region)
            self.regions += (region,)
            self.nbytes += _memory.whole_lines(region.nbytes)

    def __getattr__(self, name: str) -> Region:
        names = [region.name for region in vars(self).get("regions", ())]
        raise AttributeError(f"the layout has no region {name!r}, only {names}")

    def __repr__(self) -> str:
        parts = "".join(f", {region.name} at {region.offset}" for region in self.regions)
        return f"<SymmetricLayout of {self.nbytes} bytes on {self.world} ranks{parts}>"

    def _place(self, name: str, declared: Any) -> Region:
        match declared:
            case PeerFlags(count):
                count = _args.static(f"the count of {name}", count)
                state = count, _peer_signals.slot_bytes(self.world)
            case Channel():
                state = self.world, declared.state_bytes
            case ([*shape], str(dtype)):
                _packing.scalar_bits(dtype)
                lengths = tuple(_args.static(f"each length of {name}", n) for n in shape)
                return Region(name, self.nbytes, lengths or (1,), dtype, self.world)
            case _:
                raise BrokenRule(
                    f"{name} must be (shape, dtype), PeerFlags or a Channel, got {declared!r}"
                )
        return Region(name, self.nbytes, state, "uint8", self.world, declared)
