"""The device: its streams, its memory, and when its queued launches run."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from typing import Any

from ...arch import Arch
from ...diagnostics import SyncError
from ..program import Program
from ..system import LaunchShape, System
from .log import Log
from .memory import Memory
from .model import Model
from .stream import Stream

_FIRST_HANDLE = 0x1000
_DEFAULT_HANDLES = (0, 1)  # The null stream and CU_STREAM_LEGACY.


class Device:
    """Launches wait in their streams until the program needs their results, as on a GPU.

    Parameters
    ----------
    arch, strict, **options
        As for :class:`Machine`.
    log
        Takes the findings, in which case only a fault that stops a kernel raises.
    blocking
        Whether the host waits for each launch at once.
    """

    def __init__(
        self,
        arch: str,
        *,
        strict: bool = True,
        log: Log | None = None,
        blocking: bool = False,
        **options: Any,
    ) -> None:
        self.arch = Arch.parse(arch)
        self.name = f"simulated {self.arch}"
        self.system = System(**options)
        self.model = Model.of(self.arch, options.get("sm_count"))
        self.memory = Memory(self.system)
        self.log = log
        self.lock = threading.RLock()
        self.default_stream = Stream(self, 0)
        self.launches = 0
        self.position = 0  # Launches and ops so far.
        self.steps = 0  # Warp instructions so far.
        self._strict = strict
        self._blocking = blocking
        self._streams: dict[int, Stream] = {}
        self._thread = threading.local()
        self._queued = False
        self._busy: set[Stream] = set()  # With work that the host has not waited for.

    @property
    def current(self) -> Stream:
        """The calling thread's stream, as torch sets it."""
        return getattr(self._thread, "stream", self.default_stream)

    @current.setter
    def current(self, stream: Stream) -> None:
        self._thread.stream = stream

    def new_stream(self) -> Stream:
        with self.lock:
            stream = Stream(self, _FIRST_HANDLE + len(self._streams))
            self._streams[stream.handle] = stream
        return stream

    def stream(self, handle: int | None) -> Stream:
        if handle is None or handle in _DEFAULT_HANDLES:
            return self.default_stream
        if handle not in self._streams:
            raise ValueError(f"{handle:#x} is not a stream of the simulated GPU")
        return self._streams[handle]

    def synchronize(self) -> None:
        for stream in self._streams.values():
            stream.refuse_in_capture()
        self.run(None, order=True)

    def enqueue(
        self, stream: Stream, code: Program, name: str, shape: LaunchShape, args: Sequence[bytes]
    ) -> None:
        with self.lock:
            # Memory that the program has dropped is still there for earlier launches, and must be
            # gone for this one. Running those now is safe unless they wait for a later launch.
            if unused := self.memory.unused():
                if not (self._streams or shape.dependent) or self.memory.points_into(args, unused):
                    self.run(None, order=False)
                self.reclaim()
            self.begin_work(stream)
            self.system.enqueue(code, name, 0, shape, args)
            self.launches += 1
            self._queued = True
            if self._blocking:
                self.synchronize()

    def begin_work(self, stream: Stream) -> None:
        self.position += 1
        self._busy.add(stream)
        if len(self._busy) > 1:
            for busy in self._busy:
                busy.tell_accesses()

    def reclaim(self) -> None:
        """Free the memory that the program has dropped, unless a queued launch may use it."""
        with self.lock:
            if not self._queued:
                self.memory.free(self.memory.unused())

    def run(self, stream: Stream | None, *, order: bool) -> None:
        """Run the launches of a stream, or of all. With ``order``, the host waits for them."""
        with self.lock:
            if order:
                for waited in self._busy & {stream} if stream else set(self._busy):
                    waited.forget_accesses()
                    self._busy.remove(waited)
            if not self._queued:
                return
            self.memory.free(self.memory.moved())
            self._queued = False
            try:
                self._simulate()
            finally:
                self.reclaim()

    def _simulate(self) -> None:
        if self.log is None:
            self.steps += self.system.synchronize(strict=self._strict).steps
            return
        report, fault = self.system.run()
        self.steps += report.steps
        sys.stdout.write(report.output)
        for finding in report.findings:
            self.log.add(finding, fatal=finding is fault)
        if fault is not None:
            raise SyncError(fault, report=report)
