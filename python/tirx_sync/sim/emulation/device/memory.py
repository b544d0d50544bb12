"""Device memory whose bytes a front end owns, such as torch's storages."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ....diagnostics import Location
from ...core.system import System

_SWEEP_AFTER_BYTES = 64 << 20
_LIBRARIES = ("torch.", "tvm.", "tvm_ffi.", "tirx_sync.sim.")


class Buffer(Protocol):
    def address(self) -> int:
        """Its device address. The first call lends it to the device."""


class Loan(Protocol):
    """Keeps host memory alive while the device has an address for it."""

    host: int
    nbytes: int

    def unused(self) -> bool:
        """Whether the program has dropped its last reference, which frees the memory on a GPU."""

    def moved(self) -> bool:
        """Whether the memory is no longer at ``host``."""


@dataclass(frozen=True)
class Access:
    """A strided read or write by an op that the host computes. All sizes are in bytes."""

    offset: int
    item: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    write: bool

    def ranges(self, base: int) -> list[tuple[int, int]]:
        """The address and length of each contiguous run."""
        starts, length = np.array([base + self.offset]), self.item
        for stride, count in sorted(zip(self.strides, self.shape, strict=True)):
            if stride <= length and len(starts) == 1:
                length += (count - 1) * stride
            else:
                starts = np.add.outer(np.arange(count) * stride, starts).ravel()
        return [(start, length) for start in starts.tolist()]


@dataclass(frozen=True)
class Origin:
    """The op that made an access."""

    name: str
    location: Location | None


def user_location() -> Location | None:
    frame: Any = sys._getframe(1)
    while frame is not None:
        if not f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
            return Location(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


class Memory:
    def __init__(self, system: System) -> None:
        self._system = system
        self._loans: dict[int, Loan] = {}
        self._lent_since_sweep = 0

    def lend(self, loan: Loan, name: str, *, poisoned: bool) -> int:
        address = self._system.attach(name, 0, loan.host, loan.nbytes, poisoned=poisoned)
        self._loans[address] = loan
        self._lent_since_sweep += loan.nbytes
        return address

    @property
    def wants_sweep(self) -> bool:
        return self._lent_since_sweep > _SWEEP_AFTER_BYTES

    def unused(self) -> list[int]:
        self._lent_since_sweep = 0
        return [address for address, loan in self._loans.items() if loan.unused()]

    def moved(self) -> list[int]:
        return [address for address, loan in self._loans.items() if loan.moved()]

    def free(self, addresses: Iterable[int]) -> None:
        for address in addresses:
            self._system.free(address, now=True)
            del self._loans[address]

    def points_into(self, args: Sequence[bytes], addresses: Sequence[int]) -> bool:
        """Whether a word of a kernel's arguments lies in one of these buffers."""
        words = [
            int.from_bytes(arg[start : start + 8], "little")
            for arg in args
            for start in range(0, len(arg) - 7, 8)
        ]
        return any(0 <= word - at < self._loans[at].nbytes for at in addresses for word in words)
