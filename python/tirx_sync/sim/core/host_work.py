"""Work that the host does in a stream, as src/runtime/host_work.h describes it."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ...diagnostics import Location

_ONE_START = bytes(8)


class Kind(enum.IntEnum):
    """``HostWork::Kind``."""

    IN_STREAM = 0
    ON_CPU = 1
    REUSE = 2


@dataclass(frozen=True)
class Origin:
    """What findings call the work, and the user's line."""

    name: str
    location: Location | None


class Buffer(Protocol):
    def address(self) -> int:
        """Its device address."""


@dataclass(frozen=True)
class Pointer:
    """A buffer that is known only by a device address."""

    value: int

    def address(self) -> int:
        return self.value


class Access(NamedTuple):
    """A strided read or write. All sizes are in bytes.

    ``starts`` holds 64-bit offsets at each of which the pattern repeats, as in a gather.
    """

    buffer: Buffer
    offset: int
    item: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    write: bool = False
    starts: bytes = _ONE_START

    def pack(self) -> tuple[Any, ...]:
        address = self.buffer.address() + self.offset
        return address, self.item, self.shape, self.strides, self.starts, self.write

    def covers(self, nbytes: int) -> bool:
        """Whether it is one run over the first ``nbytes`` of its buffer."""
        size = self.item
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            size += stride * (length - 1) if stride <= size else 0
        return self.offset == 0 and size >= nbytes and self.starts == _ONE_START
