"""Memory that every GPU of a group can reach, real or simulated."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import tvm

from . import _torch

if TYPE_CHECKING:
    from ..sim import Machine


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
    """

    local: Any = field(repr=False)
    peers: Any
    rank: int
    multicast: int
    arch: str
    _owner: Any = field(default=None, repr=False)  # What keeps the mappings alive.

    @staticmethod
    def simulate(machine: Machine, nbytes: int, *, multicast: bool = True) -> list[SymmetricMemory]:
        """``nbytes`` on each GPU of ``machine``, by rank."""
        copies = [np.zeros(nbytes, "uint8") for _ in range(machine.gpus)]
        name = "symmetric memory"
        addresses = [machine.address(copy, rank, name=name) for rank, copy in enumerate(copies)]
        everywhere = machine.multicast(copies, name=name).address if multicast else 0
        return [
            SymmetricMemory(
                copy, np.array(addresses, "int64"), rank, everywhere, machine.arch, machine
            )
            for rank, copy in enumerate(copies)
        ]

    @property
    def world(self) -> int:
        """How many ranks there are."""
        return len(self.peers)

    @property
    def simulated(self) -> bool:
        return isinstance(self.local, np.ndarray)

    def launch(self, func: tvm.tirx.PrimFunc, *args: Any) -> None:
        """Start ``func(peers, rank, multicast, *args)`` on this rank's GPU and current stream.

        The first three are what ``PeerGroup`` takes. ``func`` is compiled on first use.
        """
        args = self.peers, self.rank, self.multicast, *args
        if self.simulated:
            self._owner.launch(func, *args, gpu=self.rank)
        else:
            _torch.launcher(func, self.arch)(*args)
