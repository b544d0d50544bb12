"""The device: its streams, its memory, and when its queued launches run."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ....arch import Arch
from ....diagnostics import SyncError
from ....sink import Sink
from ...core.system import Launches, LaunchShape, System
from .memory import Memory
from .model import Model
from .stream import Stream

_FIRST_HANDLE = 0x1000
_REFUSED_BY_A_GPU = ("invalid-launch", "tensor-map")  # So a program may expect the error.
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
        log: Sink | None = None,
        blocking: bool = False,
        **options: Any,
    ) -> None:
        self.arch = Arch.parse(arch)
        self.name = f"simulated {self.arch}"
        self.system = System(progress=log.tell if log else None, **options)
        self.model = Model.of(self.arch, options.get("sm_count"))
        self.memory = Memory(self.system)
        self.log = log
        self.lock = threading.RLock()
        self.default_stream = Stream(self, 0, handle=0)
        self.launches = 0
        self.position = 0  # Launches and ops so far.
        self.steps = 0  # Warp instructions so far.
        self._strict = strict
        self.blocking = blocking
        self._streams: dict[int, Stream] = {}
        self._thread = threading.local()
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
            stream = Stream(self, self.system.new_stream(), _FIRST_HANDLE + len(self._streams))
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
        self.finish()

    def finish(self) -> None:
        """Wait for every stream, even during a capture."""
        with self.lock:
            self.end_work(list(self._busy))
            self.run(None, order=True)

    def begin_work(self, stream: Stream) -> None:
        self.position += 1
        self._busy.add(stream)
        if len(self._busy) > 1:
            for busy in self._busy:
                busy.tell_accesses()

    def end_work(self, streams: Iterable[Stream]) -> None:
        for stream in streams:
            stream.forget_accesses()
            self._busy.discard(stream)

    def free_before(self, shape: LaunchShape, args: Sequence[bytes]) -> None:
        """Memory that the program has dropped is there for earlier launches, but not for this one.

        So they run first, if it names that memory or if they cannot be meant to overlap with it.
        """
        if unused := self.memory.unused():
            if not (self._streams or shape.dependent) or self.memory.points_into(args, unused):
                self.run(None, order=False)
            self.reclaim()

    def reclaim(self) -> None:
        """Free the memory that the program has dropped, unless a queued launch may use it."""
        with self.lock:
            if self.system.done():
                self.memory.free(self.memory.unused())

    @contextlib.contextmanager
    def logging_refusals(self) -> Iterator[None]:
        """A kernel that the simulator cannot run is an error, even if the program catches that."""
        try:
            yield
        except SyncError as error:
            for finding in error.findings:
                if self.log is not None and finding.rule not in _REFUSED_BY_A_GPU:
                    self.log.add(finding, fatal=True)
            raise

    def run(self, until: Launches | None, *, order: bool) -> None:
        """Run some launches, or all. With ``order`` the host waits, so later work follows them."""
        with self.lock:
            if not order and self.system.done(until):
                return
            self.memory.free(self.memory.moved())
            try:
                self._simulate(until, order)
            finally:
                self.reclaim()
                if self.log is not None and self.system.done():
                    self.log.checked()

    def _simulate(self, until: Launches | None, order: bool) -> None:
        if self.log is None:
            self.steps += self.system.synchronize(until, strict=self._strict).steps
            return
        report, fault = self.system.run(until, order=order)
        self.steps += report.steps
        sys.stdout.write(report.output)
        for finding in report.findings:
            self.log.add(finding, fatal=finding is fault)
        for finding in report.generated:
            self.log.add_generated(finding)
        for note in report.notes:
            self.log.note(note)
        if fault is not None:
            raise SyncError(fault, report=report)
