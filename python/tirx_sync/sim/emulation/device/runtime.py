"""The GPUs of a program, and when their queued work runs."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from .... import diagnostics, rules
from ....arch import Arch
from ....diagnostics import Finding, SyncError
from ....sink import Sink
from ...core.results import publish
from ...core.system import MAX_MEMORY, Launches, LaunchShape, System
from ...report import Report
from .host import Device, Host
from .memory import Memory, user_location
from .model import Model
from .stream import Stream

_FIRST_HANDLE = 0x1000
_DEFAULT_HANDLES = (None, 0, 1)  # The null stream and CU_STREAM_LEGACY.
_PER_THREAD_HANDLE = 2
_REFUSED_BY_A_GPU = ("invalid-launch", "tensor-map")  # A program may catch these.


class _Thread(threading.local):
    """What CUDA keeps for each thread."""

    host: Host | None = None
    clock: int | None = None  # One of its host's, if not the first. See `Host.clocks`.
    gpu = 0
    capture_mode = "global"


class Runtime:
    """Launches wait in their streams until the program needs their results, as on a GPU.

    Parameters
    ----------
    arch, gpus, strict, **options
        As for :class:`Machine`. Every GPU can reach the memory of every other.
    log
        Takes the findings, in which case only a fault that stops a kernel raises.
    blocking
        Whether the host waits for each launch at once.
    multicast
        Whether a switch gives the GPUs multicast addresses, if there are several and they can.
    """

    def __init__(
        self,
        arch: str,
        gpus: int = 1,
        *,
        strict: bool = True,
        log: Sink | None = None,
        blocking: bool = False,
        multicast: bool = True,
        **options: Any,
    ) -> None:
        self.arch = Arch.parse(arch)
        self.name = f"simulated {self.arch}"
        self.system = System(gpus, progress=log.tell if log else None, **options)
        self.system.callers.serves_packages = True
        self.model = Model.of(
            self.arch, options.get("sm_count"), options.get("max_memory", MAX_MEMORY)
        )
        self.memory = Memory(self.system)
        self.log = log
        self.lock = self.system.lock  # A thread gives it up while it waits for another's launch.
        self.blocking = blocking
        self.multicast = multicast and gpus > 1 and self.arch.sm >= 90
        self.thread = _Thread()
        self.streams: dict[int, Stream] = {}  # By handle, without the default streams.
        self.next_handle = itertools.count(_FIRST_HANDLE).__next__
        self.launches = 0
        self.position = 0  # Launches and host work so far.
        self.steps = 0  # Warp instructions so far.
        self._strict = strict
        self.hosts: list[Host] = []
        self.new_host()

    def new_host(self) -> Host:
        """Another process on the same GPUs. A thread joins it by setting ``thread.host``."""
        with self.lock:
            for stream in self._busy():
                stream.flush()
            self.hosts.append(Host(self))
            return self.hosts[-1]

    @property
    def host(self) -> Host:
        return self.thread.host or self.hosts[0]

    @property
    def has_one_clock(self) -> bool:
        """Whether a wait orders all later work, whichever process or thread gives that."""
        return len(self.hosts) == 1 and len(self.hosts[0].clocks) == 1

    @property
    def devices(self) -> list[Device]:
        return self.host.devices

    @property
    def device(self) -> Device:
        """The calling thread's current device."""
        return self.devices[self.thread.gpu]

    @property
    def current(self) -> Stream:
        return self.device.current

    def check_ordinal(self, index: int) -> int:
        if not 0 <= index < self.system.gpus:
            simulated = f"cuda:0 to cuda:{self.system.gpus - 1} are"
            raise RuntimeError(
                f"CUDA error: invalid device ordinal {index}; only "
                f"{simulated if self.system.gpus > 1 else 'cuda:0 is'} simulated (see --gpus)"
            )
        return index

    def select(self, index: int) -> None:
        """``cudaSetDevice``."""
        self.thread.gpu = self.check_ordinal(index)

    def new_stream(self, *, blocking: bool = False) -> Stream:
        return self.device.new_stream(blocking=blocking)

    def stream(self, handle: int | None, gpu: int | None = None) -> Stream:
        """The handles of default streams mean those of ``gpu``, or of the current device."""
        device = self.device if gpu is None else self.devices[gpu]
        if handle in _DEFAULT_HANDLES:
            return device.default_stream
        if handle == _PER_THREAD_HANDLE:
            return device.per_thread_stream
        if handle not in self.streams:
            raise ValueError(f"{handle:#x} is not a stream of the simulated GPU")
        return self.streams[handle]

    def synchronize(self) -> None:
        self.device.synchronize()

    def finish(self) -> None:
        """Every host waits for every stream, even during a capture."""
        with self.lock:
            for stream in self._busy():
                stream.work_to_await()
            everything = self.system.record()
            self.run(everything, order=True)
            for host in self.hosts:
                host.learn(everything)

    def is_concurrent(self, stream: Stream) -> bool:
        """Whether work that ``stream`` is given now could race with anything."""
        busy = stream.device.host.busy
        return not self.has_one_clock or len(busy) > (stream in busy)

    def free_before(self, shape: LaunchShape, args: Sequence[bytes]) -> None:
        """Run the earlier launches, so that this one finds the program's dropped memory freed.

        Launches that may be meant to overlap are left queued, unless this one names that memory.
        """
        if self.memory.has_dropped:
            overlaps = shape.dependent or self.system.has_side_streams or self.system.gpus > 1
            if not overlaps or self.memory.must_reclaim(args):
                self.advance()

    def report(self, finding: Finding) -> None:
        """A finding that does not stop the program."""
        if self.log is None:
            diagnostics.report([finding], strict=self._strict)
        else:
            self.log.add(finding)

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
        except NotImplementedError as error:
            if self.log is not None:
                self.log.add(rules.finding("unsupported", str(error), user_location()), fatal=True)
            raise

    def advance(self, until: Launches | None = None) -> bool:
        """Run some launches, or all, without the host's waiting for them.

        Returns False if they cannot end before the program launches more.
        """
        with self.lock:
            if until == () or self.system.done(until):
                self.memory.sweep()
                return True
            with self._running():
                self._publish(*self.system.run(until, order=False, block=False))
            return self.system.done(until)

    def run(self, until: Launches, *, order: bool) -> None:
        """Run launches to their end. With ``order``, all later work of every host follows them."""
        with self.lock, self._running():
            system = self.system
            if (
                not system.done(until)
                or (order and system.has_history)
                or system.callers.has_fault()
            ):
                self._publish(*system.run(until, order=order))

    def _busy(self) -> list[Stream]:
        return [stream for host in self.hosts for stream in host.busy]

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self.memory.sweep()
        try:
            yield
        finally:
            self.memory.sweep()
            if self.log is not None and self.system.done():
                self.log.checked()

    def _publish(self, report: Report, fault: Finding | None) -> None:
        self.steps += report.steps
        if self.log is None:
            publish(report, fault, strict=self._strict)
            return
        sys.stdout.write(report.output)
        for finding in report.findings:
            self.log.add(finding, fatal=finding is fault)
        for finding in report.generated:
            self.log.add_generated(finding)
        for note in report.notes:
            self.log.note(note)
        if fault is not None:
            raise SyncError(fault, report=report)
