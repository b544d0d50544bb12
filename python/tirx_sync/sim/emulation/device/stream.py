"""Streams and events."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...core.arrays import Region
from ...core.host_access import Range
from ...core.program import Program
from ...core.system import Launches, LaunchShape
from .host_copy import HostCopy
from .memory import Access, Buffer, Origin

if TYPE_CHECKING:
    from .gpu import Device
    from .graph import Graph


@dataclass(frozen=True)
class Event:
    """A point in a stream. ``position`` counts the launches and ops of the GPU before it."""

    device: Device
    position: int
    launches: Launches = ()
    captured: Callable[[Stream], None] | None = None
    copies: tuple[HostCopy, ...] = ()

    def synchronize(self) -> None:
        if self.captured is not None:
            raise RuntimeError("CUDA error: operation not permitted on a captured event")
        for copy in self.copies:
            copy.awaited = True
        self.device.run(self.launches, order=True)


class Stream:
    """A queue of launches, and of ops that the host computes. ``capture`` diverts it to a graph."""

    def __init__(self, device: Device, id: int, handle: int) -> None:
        self.device = device
        self.id = id
        self.handle = handle
        self.capture: Graph | None = None
        self.copies: weakref.WeakSet[HostCopy] = weakref.WeakSet()  # That its next work follows.
        self._ends_in_op = False
        # Accesses that no other stream could race with when they were made. Telling the race
        # detector costs time, so that waits until another stream has work.
        self._untold: weakref.WeakKeyDictionary[Buffer, dict[Access, Origin]]
        self._untold = weakref.WeakKeyDictionary()

    def launch(
        self,
        code: Program,
        name: str,
        shape: LaunchShape,
        args: Sequence[bytes],
        arrays: Sequence[Region] = (),
    ) -> None:
        if self.capture is not None:
            self.capture.add(self, lambda on: on.launch(code, name, shape, args, arrays))
            return
        device = self.device
        with device.lock:
            if self._ends_in_op:  # A dependent launch cannot overlap the kernel before that op.
                shape, self._ends_in_op = replace(shape, dependent=False), False
            device.free_before(shape, args)
            device.begin_work(self)
            device.system.enqueue(code, name, 0, shape, args, self.id, arrays)
            device.launches += 1
            if device.log is not None:
                device.log.launched()
            if device.blocking:
                device.synchronize()

    def advance(self) -> None:
        """Run what is queued, so that an op can compute on the result. The host does not wait."""
        self.device.run(self.device.system.record(self.id), order=False)

    def computed(self, origin: Origin, accesses: Sequence[tuple[Buffer, Access]]) -> None:
        """Put an op that the host has just computed at the end of the stream."""
        with self.device.lock:
            for buffer, access in accesses:
                self._untold.setdefault(buffer, {})[access] = origin
            self._ends_in_op = True
            self.device.begin_work(self)

    def record(self) -> Event:
        device = self.device
        if self.capture is not None:
            return Event(device, device.position, captured=self.capture.record(self))
        with device.lock:
            self.tell_accesses()
            return Event(
                device, device.position, device.system.record(self.id), copies=(*self.copies,)
            )

    def wait(self, event: Event) -> None:
        if event.captured is not None:
            event.captured(self)
        elif self.capture is not None:
            raise RuntimeError("CUDA error: dependency created on uncaptured work")
        else:
            self.device.system.wait(self.id, event.launches)
            self.copies.update(event.copies)

    def synchronize(self) -> None:
        self.refuse_in_capture()
        with self.device.lock:
            self.device.end_work([self])
            self.device.run(self.device.system.record(self.id), order=True)

    def refuse_in_capture(self) -> None:
        if self.capture is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def tell_accesses(self) -> None:
        """Show the race detector what the ops so far have read and written."""
        ops: dict[Origin, tuple[list[Range], list[Range]]] = defaultdict(lambda: ([], []))
        for buffer, accesses in list(self._untold.items()):
            for access, origin in accesses.items() if (address := buffer.address()) else ():
                ops[origin][access.write].extend(access.ranges(address))
        self._untold.clear()
        for origin, (reads, writes) in ops.items():
            self.device.system.touch(self.id, origin.name, origin.location, reads, writes)

    def forget_accesses(self) -> None:
        """The host has waited for the stream, so nothing later can race with them."""
        self._untold.clear()
        while self.copies:
            self.copies.pop().awaited = True
