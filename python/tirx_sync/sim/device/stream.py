"""Streams and events."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..program import Program
from ..system import LaunchShape
from .memory import Access, Buffer, Origin

if TYPE_CHECKING:
    from .gpu import Device
    from .graph import Graph


@dataclass(frozen=True)
class Event:
    """A point in a stream. ``position`` counts the launches and ops of the GPU before it."""

    stream: Stream
    position: int
    captured: Callable[[Stream], None] | None = None

    def synchronize(self) -> None:
        if self.captured is not None:
            raise RuntimeError("CUDA error: operation not permitted on a captured event")
        self.stream.device.run(self.stream, order=True)


class Stream:
    """A queue of launches, and of ops that the host computes. ``capture`` diverts it to a graph."""

    def __init__(self, device: Device, handle: int) -> None:
        self.device = device
        self.handle = handle
        self.capture: Graph | None = None
        # Accesses that no other stream could race with when they were made. Telling the race
        # detector costs time, so that waits until another stream has work.
        self._untold: weakref.WeakKeyDictionary[Buffer, dict[Access, Origin]]
        self._untold = weakref.WeakKeyDictionary()

    def launch(self, code: Program, name: str, shape: LaunchShape, args: Sequence[bytes]) -> None:
        if self.capture is not None:
            self.capture.add(self, lambda on: on.launch(code, name, shape, args))
        else:
            self.device.enqueue(self, code, name, shape, args)

    def advance(self) -> None:
        """Run what is queued, so that an op can compute on the result. The host does not wait."""
        self.device.run(self, order=False)

    def computed(self, origin: Origin, accesses: Sequence[tuple[Buffer, Access]]) -> None:
        """Put an op that the host has just computed at the end of the stream."""
        with self.device.lock:
            for buffer, access in accesses:
                self._untold.setdefault(buffer, {})[access] = origin
            self.device.begin_work(self)

    def record(self) -> Event:
        if self.capture is not None:
            return Event(self, self.device.position, self.capture.record(self))
        self.tell_accesses()
        return Event(self, self.device.position)

    def wait(self, event: Event) -> None:
        if event.captured is not None:
            event.captured(self)
        elif self.capture is not None:
            raise RuntimeError("CUDA error: dependency created on uncaptured work")

    def synchronize(self) -> None:
        self.refuse_in_capture()
        self.device.run(self, order=True)

    def refuse_in_capture(self) -> None:
        if self.capture is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def tell_accesses(self) -> None:
        self._untold.clear()

    def forget_accesses(self) -> None:
        """The host has waited for the stream, so nothing later can race with them."""
        self._untold.clear()
