"""What one process has: a context on each GPU, and the work that it has waited for."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ...core.host_work import Access, Kind, Origin
from ...core.system import Launches
from .stream import Stream

if TYPE_CHECKING:
    from .graph import Graph
    from .runtime import Runtime


class Device:
    """A host's context on one GPU. ``allocated`` and ``peak`` count the bytes of its blocks."""

    def __init__(self, host: Host, index: int) -> None:
        self.host = host
        self.index = index
        self.allocated = self.peak = 0
        self.default_stream = Stream(self, "the default stream", handle=0)
        self.blocking_streams: set[Stream] = set()  # Those with work since the host last waited.
        self._thread = threading.local()

    @property
    def current(self) -> Stream:
        """The calling thread's stream, as torch sets it."""
        return getattr(self._thread, "current", self.default_stream)

    @current.setter
    def current(self, stream: Stream) -> None:
        self._thread.current = stream

    @property
    def per_thread_stream(self) -> Stream:
        if not hasattr(self._thread, "own"):
            self._thread.own = self.new_stream(blocking=True, name="a thread's default stream")
        return self._thread.own

    def new_stream(self, *, blocking: bool = False, name: str = "") -> Stream:
        """A ``blocking`` stream and the default stream wait for each other's earlier work."""
        with self.host.runtime.lock:
            self.host.runtime.system.has_side_streams = True
            self.host.numbered_streams += not name
            name = name or f"stream {self.host.numbered_streams}"
            stream = Stream(self, name, self.host.runtime.next_handle(), blocking=blocking)
            self.host.runtime.streams[stream.handle] = stream
        return stream

    def synchronize(self) -> None:
        """``cudaDeviceSynchronize``."""
        with self.host.runtime.lock:
            for graph in self.host.captures:
                if graph.device is self:
                    graph.refuse()
            busy = [stream for stream in self.host.busy if stream.device is self]
            self.host.wait([launch for stream in busy for launch in stream.work_to_await()])


class Host:
    """One process's view of the GPUs. Its waits order only its own later work.

    Attributes
    ----------
    clocks
        Streams of the core that serve as its threads' vector clocks: each follows the work that its
        threads have awaited. Threads share the first, unless their own synchronization is seen.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.numbered_streams = 0
        self.busy: set[Stream] = set()  # Its streams with work that it has not waited for.
        self.captures: set[Graph] = set()
        self.devices = [Device(self, index) for index in range(runtime.system.gpus)]
        self.clocks = [runtime.system.new_stream()]
        self._callbacks: list[tuple[Launches, Callable[[], object]]] = []

    @property
    def _clock(self) -> int:
        return self.runtime.thread.clock or self.clocks[0]

    def add_clock(self, clock: int) -> None:
        """``clock`` is for a thread that starts with what the calling one has waited for."""
        with self.runtime.lock:
            for stream in self.busy:
                stream.flush()
            self.runtime.system.wait(clock, self.known())
            self.clocks.append(clock)

    def remove_clock(self, clock: int) -> None:
        with self.runtime.lock:
            self.clocks.remove(clock)
            if self.runtime.has_one_clock:
                self.wait(self.runtime.system.record(self.clocks[0]))

    def all_know(self, launches: Launches) -> bool:
        return all(self.runtime.system.follows(clock, launches) for clock in self.clocks)

    def known(self) -> Launches:
        """The work that the host has waited for."""
        return self.runtime.system.record(self._clock)

    def knows(self, launches: Launches) -> bool:
        return self.runtime.system.follows(self._clock, launches)

    def learn(self, launches: Launches) -> None:
        """Order the host's later work after ``launches``, which have ended."""
        runtime, system = self.runtime, self.runtime.system
        with runtime.lock:
            system.wait(self._clock, launches)
            if not runtime.has_one_clock and all(h.all_know(launches) for h in runtime.hosts):
                runtime.run(launches, order=True)
            for stream in [stream for stream in self.busy if stream.is_awaited()]:
                self.busy.remove(stream)
                stream.device.blocking_streams.discard(stream)
            pending, self._callbacks = self._callbacks, []
            for event, function in pending:
                if self.knows(event):
                    function()
                else:
                    self._callbacks.append((event, function))

    def wait(self, launches: Sequence[int]) -> None:
        """Block until ``launches`` have ended."""
        with self.runtime.lock:
            self.runtime.run(tuple(launches), order=self.runtime.has_one_clock)
            self.learn(tuple(launches))

    def when_known(self, launches: Launches, function: Callable[[], object]) -> None:
        self._callbacks.append((launches, function))

    def access(self, origin: Origin, accesses: Sequence[Access]) -> None:
        """The CPU reads or writes memory that the GPUs can reach too."""
        with self.runtime.lock:
            if (self.busy or len(self.clocks) > 1) and accesses:
                for stream in self.busy:
                    stream.flush()
                origin = Origin(f"{origin.name} on the CPU", origin.location)
                node = self.runtime.system.submit(self._clock, Kind.ON_CPU, origin, accesses)
                self.wait([node])

    def refuse_in_capture(self) -> None:
        """A capture that is not relaxed forbids waits and queries on the other streams too."""
        if self.runtime.thread.capture_mode != "relaxed":
            for graph in self.captures:
                if graph.restricts_this_thread():
                    graph.refuse()
