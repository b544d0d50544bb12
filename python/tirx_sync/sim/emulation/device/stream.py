"""Streams and events."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...core.arrays import Region
from ...core.host_work import Access, Buffer, Kind, Origin
from ...core.program import Program
from ...core.system import Launches, LaunchShape
from .allocator import Freed, Pool
from .graph import CapturedEvent, Graph
from .memory import Block, user_location

if TYPE_CHECKING:
    from .host import Device

Compute = Callable[[], Sequence[Access] | None]
"""Moves the bytes of host work. It may return the exact accesses, if only it can know them."""

_MILLISECONDS_PER_OP = 100.0  # So that benchmarks which run for a fixed time end soon.
_MOST_BUFFERED = 1 << 14
_MOST_FAILED_QUERIES = 100


@dataclass(frozen=True)
class Event:
    """A point in a stream. ``position`` counts the launches and host work before it."""

    stream: Stream
    position: int
    launches: Launches = ()
    captured: CapturedEvent | None = None

    @property
    def awaited(self) -> bool:
        """Whether the host has waited for it, or for something later."""
        return self.captured is None and self.stream.device.host.knows(self.launches)

    def synchronize(self) -> None:
        self._refuse_in_capture()
        self.stream.runtime.host.wait(self.launches)

    def milliseconds_to(self, end: Event) -> float:
        if (log := self.stream.runtime.log) is not None:
            log.note(
                f"the simulator has no clock; events count {_MILLISECONDS_PER_OP:g} ms for each "
                "launch, copy or torch op"
            )
        return _MILLISECONDS_PER_OP * max(end.position - self.position, 1)

    def query(self) -> bool:
        self._refuse_in_capture()
        return self.stream.poll(self.launches)

    def _refuse_in_capture(self) -> None:
        if self.captured is not None:
            self.captured.graph.refuse("cudaErrorCapturedEvent")
        self.stream.runtime.host.refuse_in_capture()


class Stream:
    """A queue of launches and of host work. ``capture`` diverts it to a graph.

    ``pool`` has the freed memory that a caching allocator would give to this stream again.
    """

    def __init__(self, device: Device, name: str, handle: int, *, blocking: bool = False) -> None:
        self.device = device
        self.runtime = runtime = device.host.runtime
        self.name = name if runtime.system.gpus == 1 else f"{name} of GPU {device.index}"
        self.id = runtime.system.new_stream(device.index)
        self.handle = handle
        self.blocking = blocking
        self.capture: Graph | None = None
        self.pool = Pool()
        self._ends_in_host_work = False
        self._position = 0  # How many nodes it has been given.
        # How many the other streams had when it last could not advance. Only more can unblock it.
        self._stuck_at: int | None = None
        self._failed_queries = 0
        # Shadow memory costs time. So while nothing else is busy, the accesses of host work are
        # buffered until the next launch or event, and are dropped if the host waits first.
        self._buffered: dict[Buffer, dict[Access, Origin]] = defaultdict(dict)
        self._buffered_count = 0

    def launch(
        self,
        code: Program,
        name: str,
        shape: LaunchShape,
        args: Sequence[bytes],
        arrays: Sequence[Region] = (),
        *,
        counted: bool = True,
    ) -> None:
        """A kernel that is not ``counted`` is the emulation's own, and is never captured."""
        runtime = self.runtime
        with runtime.lock:
            runtime.memory.sweep()
            if self.capture is not None:
                self._check_reuse(name, runtime.memory.first_used_by_kernel(args))
                self.capture.add(self, lambda on: on.launch(code, name, shape, args, arrays))
                return
            if self._ends_in_host_work:  # A dependent launch cannot overlap a kernel across a copy.
                shape = replace(shape, dependent=False)
            runtime.free_before(shape, args)
            self._begin_node()
            self.flush()
            runtime.system.enqueue(code, name, self.device.index, shape, args, self.id, arrays)
            self._ends_in_host_work = False
            runtime.launches += counted
            if runtime.log is not None:
                runtime.log.queued(launches=int(counted))
            self._check_reuse(name, runtime.memory.first_used_by_kernel(args))
            if runtime.blocking:
                self.device.synchronize()

    def submit(
        self, origin: Origin, accesses: Sequence[Access], compute: Compute | None = None
    ) -> None:
        """Add host work. The caller never blocks.

        ``compute`` is called at once if the stream's earlier work can end. Otherwise it is called
        during a later run, on any thread, and must then neither launch, submit nor wait.
        """
        runtime, memory = self.runtime, self.runtime.memory

        def perform() -> Sequence[Access]:
            exact = compute() if compute else None
            memory.mark_written(exact := accesses if exact is None else exact)
            return exact

        with runtime.lock:
            if self.capture is not None:
                memory.sweep()
                self._check_reuse(origin.name, memory.first_used_by_host(accesses))
                self.capture.add(self, lambda on: on.submit(origin, accesses, compute))
                return
            with runtime.logging_refusals():
                memory.check_alive(origin, accesses)
            named = Origin(f"{origin.name} on {self.name}", origin.location)
            ready = self.advance()
            done = perform() if ready else accesses
            self._begin_node()
            self._ends_in_host_work = True
            concurrent = runtime.is_concurrent(self)
            if runtime.log is not None and (concurrent or not ready):
                runtime.log.queued()
            self._check_reuse(origin.name, memory.first_used_by_host(done))
            if not ready:
                for access in accesses:
                    access.buffer.address()  # A block with an address outlives the queued work.
                self.flush()
                runtime.system.submit(self.id, Kind.IN_STREAM, named, perform)
                return
            for access in done:
                self._buffered[access.buffer][access] = named
            self._buffered_count += len(done)
            if concurrent or self._buffered_count > _MOST_BUFFERED:
                self.flush()

    def advance(self) -> bool:
        """Run what is queued, unless it waits for a later launch. The host does not wait."""
        runtime = self.runtime
        with runtime.lock:
            self._add_implicit_waits()
            queued = () if runtime.system.done() else runtime.system.record(self.id)
            others = runtime.position - self._position
            ended = (
                runtime.system.done(queued) if others == self._stuck_at else runtime.advance(queued)
            )
            self._stuck_at = None if ended else others
            return ended

    def record(self) -> Event:
        with self.runtime.lock:
            if self.capture is not None:
                return Event(self, self.runtime.position, captured=self.capture.record(self))
            self._add_implicit_waits()
            return Event(self, self.runtime.position, self.queued_work())

    def wait(self, event: Event) -> None:
        with self.runtime.lock:
            self.runtime.memory.sweep()
            if event.captured is not None:
                event.captured.graph.wait(self, event.captured)
            elif self.capture is not None:
                self.capture.refuse("cudaErrorStreamCaptureIsolation")
            else:
                self.runtime.system.wait(self.id, event.launches)
                if self.blocking:  # The default stream now waits for the event too.
                    self.device.blocking_streams.add(self)

    def synchronize(self) -> None:
        with self.runtime.lock:
            self.refuse_in_capture()
            self._add_implicit_waits()
            self.runtime.host.wait(self.work_to_await())

    def query(self) -> bool:
        with self.runtime.lock:
            self.refuse_in_capture()
            return self.poll(self.record().launches)

    def poll(self, launches: Launches) -> bool:
        """Whether ``launches`` have ended. A loop of queries that cannot succeed is a wait."""
        with self.runtime.lock:
            if not self.runtime.advance(launches) and self._failed_queries < _MOST_FAILED_QUERIES:
                self._failed_queries += 1
                return False
            self._failed_queries = 0
            self.runtime.host.wait(launches)
            return True

    def when_awaited(self, function: Callable[[], object]) -> None:
        """Call ``function`` once the host has waited for the stream's work so far."""
        with self.runtime.lock:
            if self.capture is not None:
                self.capture.add(self, lambda on: on.when_awaited(function))
            else:
                self.device.host.when_known(self.queued_work(), function)

    def refuse_in_capture(self) -> None:
        if self.capture is not None:
            self.capture.refuse()
        self.device.host.refuse_in_capture()

    def queued_work(self) -> Launches:
        """The stream's work so far, outside of any capture."""
        self.flush()
        return self.runtime.system.record(self.id)

    def work_to_await(self) -> Launches:
        """As `queued_work`, for a wait of the host, after which no buffered access can race."""
        self._buffered.clear()
        return self.queued_work()

    def is_awaited(self) -> bool:
        work = self.runtime.system.record(self.id)
        return not self._buffered and self.device.host.all_know(work)

    def flush(self) -> None:
        """Queue a node for each op whose accesses are buffered."""
        nodes: dict[Origin, list[Access]] = defaultdict(list)
        for accesses in self._buffered.values():
            for access, origin in accesses.items():
                nodes[origin].append(access)
        self._buffered.clear()
        self._buffered_count = 0
        for origin, listed in nodes.items():
            self.runtime.system.submit(self.id, Kind.IN_STREAM, origin, listed)

    def _add_implicit_waits(self) -> None:
        """Add CUDA's implicit order: after the host's waits, and with the legacy stream."""
        device, system = self.device, self.runtime.system
        if not self.runtime.has_one_clock:
            system.wait(self.id, device.host.known())
        if self is device.default_stream:
            for graph in device.host.captures:
                if any(stream.blocking and stream.device is device for stream in graph.streams):
                    graph.refuse("cudaErrorStreamCaptureImplicit")
            for stream in device.blocking_streams:
                system.wait(self.id, stream.queued_work())
        elif self.blocking:
            system.wait(self.id, device.default_stream.queued_work())

    def _begin_node(self) -> None:
        self._add_implicit_waits()
        self.runtime.position += 1
        self._position += 1
        busy = self.device.host.busy
        if len(busy) == 1 and self not in busy:
            next(iter(busy)).flush()
        busy.add(self)
        if self.blocking:
            self.device.blocking_streams.add(self)

    def _check_reuse(self, name: str, blocks: Sequence[Block]) -> None:
        """The first use of a block overwrites the freed memory that the allocator gave it."""
        for freed in itertools.chain.from_iterable(map(self.runtime.memory.take_reused, blocks)):
            if self.capture is not None:
                self._capture_overwrite(Origin(name, user_location()), freed)
            elif self.runtime.is_concurrent(self):
                self._overwrite(Origin(name, user_location()), freed, self.id, freed.after)
            else:
                self._buffered.pop(freed.block, None)

    def _capture_overwrite(self, origin: Origin, freed: Freed) -> None:
        assert self.capture is not None
        nodes = self.capture.reuse_nodes
        self.capture.add(self, lambda on: nodes.append(on._replay_overwrite(origin, freed)))

    def _replay_overwrite(self, origin: Origin, freed: Freed) -> int:
        """The write goes on a separate stream, so that a dependent launch need not wait for it."""
        self.runtime.system.wait(self._reuse_stream, self.queued_work())
        return self._overwrite(origin, freed, self._reuse_stream, None)

    @functools.cached_property
    def _reuse_stream(self) -> int:
        return self.runtime.system.new_stream(self.device.index)

    def _overwrite(self, origin: Origin, freed: Freed, stream: int, after: Launches | None) -> int:
        name = (
            f"{origin.name} on {self.name}, whose tensor takes the memory freed at {freed.where},"
        )
        access = Access(freed.block, freed.offset, freed.nbytes, write=True)
        self.flush()
        return self.runtime.system.submit(
            stream, Kind.REUSE, Origin(name, origin.location), [access], after=after
        )
