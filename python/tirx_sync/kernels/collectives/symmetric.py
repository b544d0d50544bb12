"""Memory that every GPU of a group can reach, real or simulated."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import ml_dtypes  # noqa: F401 (gives NumPy bfloat16 and fp8)
import numpy as np
import tvm

from ...protocols.layout import Region, SymmetricLayout
from .. import _torch

if TYPE_CHECKING:
    from ...sim import Machine

_serials = itertools.count()
by_name: weakref.WeakValueDictionary[str, SymmetricMemory] = weakref.WeakValueDictionary()


def size_of(nbytes: int | SymmetricLayout, world: int) -> int:
    """The bytes to allocate on each of ``world`` ranks."""
    if isinstance(nbytes, SymmetricLayout):
        if nbytes.world != world:
            raise ValueError(f"the layout is for {nbytes.world} ranks, and there are {world}")
        return nbytes.nbytes
    if isinstance(nbytes, bool) or not isinstance(nbytes, int | np.integer) or nbytes < 1:
        raise ValueError(f"nbytes must be a positive integer or a SymmetricLayout, got {nbytes!r}")
    return int(nbytes)


@dataclass(frozen=True, eq=False)
class SymmetricMemory:
    """One rank's view of an allocation that each rank has a copy of, zeroed before its first use.

    ``tirx_sync.distributed`` makes one from a process group, and :meth:`simulate` for a simulated
    machine.

    Attributes
    ----------
    local
        This rank's copy, as bytes.
    peers
        The address of every rank's copy, as int64, on this rank's GPU.
    rank
        This GPU's index in ``peers``.
    multicast
        The address of all copies at once, or 0 if the hardware has none.
    arch
        The target of this rank's GPU.
    name
        What stands for it as the ``group`` of an op in ``torch.ops.tirx_sync``.
    """

    local: Any = field(repr=False)
    peers: Any
    rank: int
    multicast: int
    arch: str
    _owner: Any = field(default=None, repr=False)  # What keeps the mappings alive.
    _copies: tuple[np.ndarray, ...] = field(default=(), repr=False)  # Every rank's, if simulated.
    name: str = field(default_factory=lambda: f"memory {next(_serials)}", init=False)

    def __post_init__(self) -> None:
        by_name[self.name] = self

    @staticmethod
    def simulate(
        machine: Machine, nbytes: int | SymmetricLayout, *, multicast: bool = True
    ) -> list[SymmetricMemory]:
        """``nbytes``, or room for a layout, on each GPU of ``machine``, by rank."""
        size = size_of(nbytes, machine.gpus)
        copies = tuple(np.zeros(size, "uint8") for _ in range(machine.gpus))
        name = "symmetric memory"
        addresses = [machine.address(copy, rank, name=name) for rank, copy in enumerate(copies)]
        everywhere = machine.multicast(copies, name=name).address if multicast else 0
        ranks = [
            SymmetricMemory(
                copy, np.array(addresses, "int64"), rank, everywhere, machine.arch, machine, copies
            )
            for rank, copy in enumerate(copies)
        ]
        if isinstance(nbytes, SymmetricLayout):  # Findings then call each region by its name.
            for memory, region in itertools.product(ranks, nbytes.regions):
                machine.address(memory.view(region), memory.rank, name=region.name)
        return ranks

    @property
    def world(self) -> int:
        """How many ranks there are."""
        return len(self.peers)

    @property
    def simulated(self) -> bool:
        return isinstance(self.local, np.ndarray)

    def view(self, region: Region, rank: int | None = None) -> Any:
        """A region of this rank's copy, or of ``rank``'s, as a tensor. If simulated, a NumPy array.

        A kernel can take it as an argument, which is how TMA reaches a peer.
        """
        if not isinstance(region, Region):
            raise TypeError(f"region must be part of a SymmetricLayout, got {region!r}")
        rank, end = self.rank if rank is None else rank, region.offset + region.nbytes
        if rank not in range(self.world):
            raise ValueError(f"rank must be from 0 to {self.world - 1}, got {rank!r}")
        if region.world != self.world or end > len(self.local):
            raise ValueError(
                f"{region.name} needs {end} bytes on each of {region.world} ranks, and the memory "
                f"has {len(self.local)} on {self.world}"
            )
        if self.simulated:
            return self._copies[rank][region.offset : end].view(region.dtype).reshape(region.shape)
        import torch

        copy = self.local if rank == self.rank else self._owner.get_buffer(rank, [end], torch.uint8)
        return copy[region.offset : end].view(getattr(torch, region.dtype)).view(region.shape)

    def launch(self, func: tvm.tirx.PrimFunc, *args: Any) -> None:
        """Start ``func(peers, rank, multicast, *args)`` on this rank's GPU and current stream.

        The first three are what ``PeerGroup`` takes. ``func`` is compiled on first use.
        """
        args = self.peers, self.rank, self.multicast, *args
        if self.simulated:
            self._owner.launch(func, *args, gpu=self.rank)
        else:
            _torch.launcher(func, self.arch)(*args)
