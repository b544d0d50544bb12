"""Pinned and managed memory, which the CPU and the GPUs reach at one address."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ....diagnostics import Location
from ...core.native import core
from ..device import Origin, Runtime, Stream


@dataclass(eq=False)
class HostBuffer:
    """``views`` are the program's mapping and the simulator's. Registered memory has none.

    ``in_use`` counts, for each offset and size, the work that the host has not waited for.
    """

    address: int
    nbytes: int
    managed: bool
    views: tuple[mmap.mmap, ...] = ()
    in_use: Counter[tuple[int, int]] = field(default_factory=Counter)


class HostMemory:
    """The buffers, and the CPU's own accesses to them.

    While work that names a buffer is under way, the program's mapping of it is protected. The first
    read and the first write of each page are then seen, and go to the race detector.

    Attributes
    ----------
    locate
        Gives the line of a machine instruction. Pages are protected only if it is set.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.locate: Callable[[int], Location | None] | None = None
        self.buffers: dict[int, HostBuffer] = {}
        self._runtime = runtime
        self._watching = False

    def allocate(self, name: str, nbytes: int, *, managed: bool) -> int:
        size = nbytes + mmap.PAGESIZE  # So that a short overrun reaches no other buffer.
        file = os.memfd_create("cuda")
        try:
            os.ftruncate(file, size)
            views = mmap.mmap(file, size), mmap.mmap(file, size)
        finally:
            os.close(file)
        address, host = (ctypes.addressof(ctypes.c_char.from_buffer(view)) for view in views)
        self._add(name, HostBuffer(address, nbytes, managed, views), host)
        if self.locate:
            core().add_watched_buffer(address, nbytes)
            self._watching = True
        return address

    def register(self, name: str, address: int, nbytes: int) -> None:
        self._add(name, HostBuffer(address, nbytes, managed=False), address)

    def release(self, address: int) -> None:
        buffer = self.buffers.pop(address)
        buffer.in_use.clear()
        self._runtime.system.free(address, now=True)
        if self.locate and buffer.views:
            core().add_watched_buffer(address, 0)

    def find(self, address: int) -> HostBuffer | None:
        found = self.buffers and self._runtime.system.find_buffer(address)
        return self.buffers.get(found[0]) if found else None

    def watch(self, stream: Stream, ranges: Iterable[tuple[int, int | None]]) -> None:
        """``stream`` has work on each address and size. A size of none is the whole buffer."""
        for address, nbytes in ranges if self._watching else ():
            if (buffer := self.find(address)) and buffer.views:
                span = (address - buffer.address, nbytes) if nbytes else (0, buffer.nbytes)
                self._watch(stream, buffer, span)

    def report_touches(self) -> None:
        """Tell the race detector of the CPU's accesses since the last call."""
        if not (self._watching and self.locate and (words := list(core().take_touches()))):
            return
        touches = list(zip(words[::3], words[1::3], words[2::3], strict=True))
        written = {(address, instruction) for address, instruction, write in touches if write}
        for instruction, group in itertools.groupby(touches, lambda touch: touch[1]):
            accesses = [
                self._runtime.memory.access(address, 1, write=bool(write))
                for address, _, write in group
                if self.find(address) and (write or (address, instruction) not in written)
            ]
            self._runtime.host.access(Origin("the program", self.locate(instruction)), accesses)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """For a stream's own host function, which may use the memory that the stream uses."""
        for buffer in self.buffers.values():
            self._protect(buffer, buffer.in_use, on=False)
        try:
            yield
        finally:
            for buffer in self.buffers.values():
                self._protect(buffer, buffer.in_use, on=True)

    def _add(self, name: str, buffer: HostBuffer, host: int) -> None:
        gpu = self._runtime.device.index
        self._runtime.system.attach_unified(name, gpu, buffer.address, host, buffer.nbytes)
        self.buffers[buffer.address] = buffer

    def _watch(self, stream: Stream, buffer: HostBuffer, span: tuple[int, int]) -> None:
        if stream.capture is not None:
            stream.capture.add(stream, lambda on: self._watch(on, buffer, span))
            return

        def awaited() -> None:
            buffer.in_use[span] -= 1
            if buffer.in_use[span] <= 0:
                del buffer.in_use[span]
                self._protect(buffer, [span], on=False)
                self._protect(buffer, buffer.in_use, on=True)

        buffer.in_use[span] += 1
        self._protect(buffer, [span], on=True)
        stream.when_awaited(awaited)

    def _protect(self, buffer: HostBuffer, spans: Iterable[tuple[int, int]], *, on: bool) -> None:
        for offset, nbytes in spans if self.buffers.get(buffer.address) is buffer else ():
            core().watch_range(buffer.address, offset, nbytes, on)
