"""The core's machine: memory, queues of launches, and the run that empties them."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from ... import rules
from ...diagnostics import Finding
from ..report import Report
from . import daemons, seeds
from .arrays import HostArray, Region
from .callers import Callers
from .host_work import Access, Kind, Origin
from .mappings import Mappings
from .native import callback, core, decode, unwrap
from .program import Program
from .results import Reporter, Result, publish

Extent = int | Sequence[int]
Launches = tuple[int, ...]
"""An event: the ids of the launches that it follows."""
_Method = TypeVar("_Method", bound=Callable[..., Any])

MAX_STEPS = 500_000_000
MAX_MEMORY = 8 << 30


def check_integer(name: str, value: object, low: int, high: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be in {low}..{high}, got {value}")
    return int(value)


def _three(name: str, extent: Extent) -> list[int]:
    sizes: list[Any] = (
        [*cast(Any, extent)] if isinstance(extent, Sequence) or np.ndim(extent) else [extent]
    )
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{name} must have 1 to 3 dimensions, got {extent!r}")
    return [check_integer(name, size, 1, 2**31 - 1) for size in (*sizes, 1, 1)[:3]]


@dataclass(frozen=True)
class LaunchShape:
    grid: Extent
    block: Extent
    cluster: Extent | None = None
    smem: int = 0
    cooperative: bool = False
    dependent: bool = False


def _locked(method: _Method) -> _Method:
    """The core runs without the GIL, and is not safe for two threads at once."""

    @functools.wraps(method)
    def call(self: System, *args: Any, **keywords: Any) -> Any:
        with self.lock:
            return method(self, *args, **keywords)

    return cast(_Method, call)


class System:
    """Stream ``g``, for each GPU ``g``, is that GPU's default stream. Any thread may call.

    ``progress`` is given a line of text every few seconds of a long run. ``on_stuck``, if it is
    set, is given a deadlock. It returns the finding to report, or None if more has been launched.
    """

    def __init__(
        self,
        gpus: int = 1,
        *,
        seed: int = 0,
        detect: bool = True,
        sm_count: int | None = None,
        resident_ctas: int | None = None,
        max_steps: int = MAX_STEPS,
        max_memory: int = MAX_MEMORY,
        ignore: str | Iterable[str] | None = None,
        progress: Callable[[str], object] | None = None,
    ) -> None:
        self.gpus = check_integer("gpus", gpus, 1, 64)
        recording = seeds.decode(seed)
        drawn = check_integer("seed", seed, 0, 2**63 - 1) if recording is None else 1
        ignored = rules.validate(ignore)
        self.handle = core().new_machine(
            drawn,
            self.gpus,
            0 if sm_count is None else check_integer("sm_count", sm_count, 1, 1024),
            0 if resident_ctas is None else check_integer("resident_ctas", resident_ctas, 1, 2**16),
            check_integer("max_steps", max_steps, 1, 2**63 - 1),
            check_integer("max_memory", max_memory, 1, 2**63 - 1),
        )
        # At exit, a daemon thread may still be running the machine.
        weakref.finalize(self, core().free_machine, self.handle).atexit = False
        self._detect = detect
        shown_seed = drawn if recording is None else seeds.RecordedSeed(seed)
        self.reporter = Reporter(self.handle, shown_seed, detect, ignored)
        if detect:
            core().detect_races(self.handle)
        if recording is not None:
            core().replay(self.handle, recording)
        self.callers = Callers()
        self.lock = self.callers.lock
        self.launches = 0
        self.on_map: Callable[[HostArray, str], object] = lambda array, name: None
        self.on_stuck: Callable[[Finding], Finding | None] | None = None
        self.has_side_streams = False  # Whether a GPU takes launches on more than one stream.
        self.has_history = False  # Whether there is work that the host has not waited for.
        self._progress = progress
        self._mappings = Mappings(self.handle)
        self._named: set[Region] = set()
        self._empty: dict[str, int] = {}
        self._stream_gpus = list(range(self.gpus))
        self._freed: list[int] = []
        self._has_run = False  # Whether some of that work has run.
        self._nodes = 0

    @property
    def seed(self) -> int:
        return self.reporter.seed

    @_locked
    def reseed(self, seed: int) -> None:
        self.reporter.seed = seed
        core().reseed(self.handle, seed)

    @_locked
    def map(self, array: HostArray, name: str, gpu: int, *, keep: bool = True) -> int:
        """The device address of ``array``.

        With ``keep``, the array stays for as long as the system does, and findings call it
        ``name``. Without, it is held until no launch is queued, and ``enqueue`` takes its name.
        """
        self.on_map(array, name)
        if array.nbytes == 0:
            if name not in self._empty:
                self._empty[name] = self.attach(name, gpu, 0, 0)
            return self._empty[name]
        address = self._mappings.place(array, name, gpu, keep=keep)
        if self._mappings.merged and self._has_run:
            self.reporter.notes.append(
                f"{name} overlaps memory that earlier launches reached through another object, "
                "and their races with later launches are not seen"
            )
        self._mappings.merged = False
        if keep and (region := Region.of(array, name, address)) not in self._named:
            self._named.add(region)
            core().name_arrays(self.handle, [region], 0)
        return address

    @_locked
    def attach(
        self,
        name: str,
        gpu: int,
        host: int,
        nbytes: int,
        *,
        read_only: bool = False,
        poisoned: bool = False,
    ) -> int:
        """A new buffer over host memory, which the caller keeps in place until it frees that.

        ``poisoned`` says that the memory holds poison, which nothing has written over.
        """
        return unwrap(core().map_buffer(self.handle, name, gpu, host, nbytes, read_only, poisoned))

    @_locked
    def attach_unified(self, name: str, gpu: int, address: int, host: int, nbytes: int) -> None:
        """As ``attach``, at the ``address`` by which the program reaches the memory at ``host``."""
        unwrap(core().map_unified(self.handle, name, gpu, address, host, nbytes))

    @_locked
    def find_buffer(self, address: int) -> tuple[int, ...] | None:
        """The address, size and GPU of the buffer, live or freed, that holds ``address``."""
        found = core().find_buffer(self.handle, address) if address < 2**63 else None
        return found and tuple(found)

    @_locked
    def find_variable(self, program: Program, name: str, gpu: int) -> tuple[int, int] | None:
        """The address and size of one of a module's global or constant variables."""
        found = unwrap(core().find_variable(self.handle, program.handle, name, gpu))
        return found and (found[0], found[1])

    @_locked
    def map_multicast(self, name: str, nbytes: int, replicas: Sequence[int]) -> int:
        return unwrap(core().map_multicast(self.handle, name, nbytes, list(replicas)))

    @_locked
    def allocate(self, name: str, gpu: int, nbytes: int) -> int:
        return unwrap(core().allocate(self.handle, name, gpu, nbytes))

    @_locked
    def free(self, address: int, *, now: bool = False) -> None:
        """Free a buffer once no launch is queued, or ``now``."""
        if now or self.done():
            core().free(self.handle, address)
        else:
            self._freed.append(address)

    @_locked
    def revoke(self, address: int, freed_at: str) -> None:
        """Take back the host memory of a buffer. Its history lasts until it is freed."""
        core().revoke(self.handle, address, os.fsencode(freed_at))

    @_locked
    def mark_written(self, access: Access) -> bool:
        """The host has written these bytes. Returns whether their buffer may still hold poison."""
        return core().mark_written(self.handle, access.pack())

    @_locked
    def find_unwritten(self, access: Access) -> str | None:
        """The first of these items that still holds poison, as findings name it."""
        place = core().find_unwritten(self.handle, access.pack())
        return None if place is None else decode(place)

    @_locked
    def host_address(self, address: int, nbytes: int, *, write: bool) -> int:
        return unwrap(core().host_address(self.handle, address, nbytes, write))

    @_locked
    def gpu_of(self, address: int) -> int:
        return core().gpu_of(self.handle, address)

    @_locked
    def new_stream(self, gpu: int = 0) -> int:
        self._stream_gpus.append(gpu)
        return len(self._stream_gpus) - 1

    @_locked
    def record(self, stream: int | None = None) -> Launches:
        """An event that follows all that is so far in ``stream``, or in any."""
        return tuple(core().record(self.handle, stream))

    @_locked
    def wait(self, stream: int, event: Launches) -> None:
        core().wait(self.handle, stream, event)

    @_locked
    def follows(self, stream: int, event: Launches) -> bool:
        """Whether the next launch of ``stream`` would follow ``event``."""
        return core().follows(self.handle, stream, event)

    @_locked
    def done(self, event: Launches | None = None) -> bool:
        """Whether the launches of ``event``, or all launches, have ended."""
        return core().have_ended(self.handle, event)

    @_locked
    def enqueue(
        self,
        program: Program,
        kernel: str,
        gpu: int,
        shape: LaunchShape,
        args: Sequence[bytes],
        stream: int | None = None,
        names: Sequence[Region] = (),
    ) -> None:
        """Queue a kernel on a stream of ``gpu``. Its findings call arrays by ``names``."""
        extents = _three("grid", shape.grid) + _three("block", shape.block)
        if shape.cluster is not None:
            extents += _three("cluster", shape.cluster)
        smem = check_integer("smem", shape.smem, 0, 2**31 - 1)
        stream = gpu if stream is None else stream
        config = (gpu, extents, smem, bool(shape.cooperative), stream, bool(shape.dependent))
        launch = unwrap(core().enqueue(self.handle, program.handle, kernel, *config, list(args)))
        if names:
            core().name_arrays(self.handle, names, launch)
        if self._detect and (note := program.notes.get(kernel)) and note not in self.reporter.notes:
            self.reporter.notes.append(note)
        self.reporter.languages[kernel] = program.language
        self.launches += 1
        self._queued(stream, launch)

    @_locked
    def submit(
        self,
        stream: int,
        kind: Kind,
        origin: Origin,
        work: Sequence[Access] | Callable[[], Sequence[Access]],
        *,
        after: Launches | None = None,
    ) -> int:
        """Queue the host's work: its accesses, or a function that makes and returns them.

        With ``after``, the node follows that event and the stream, and nothing follows the node.
        """

        def packed() -> list[tuple[Any, ...]]:
            return [access.pack() for access in (work() if callable(work) else work)]

        where = origin.location
        place = (os.fsencode(where.file), where.line) if where else (b"", 0)
        name = origin.name.encode(errors="backslashreplace")
        body = callback(packed) if callable(work) else packed()
        gpu = self._stream_gpus[stream]
        node = core().submit(self.handle, gpu, stream, int(kind), name, *place, body, after)
        self._queued(stream, node)
        return node

    @daemons.delaying_exit()
    @_locked
    def run(
        self, until: Launches | None = None, *, order: bool = True, block: bool = True
    ) -> tuple[Report, Finding | None]:
        """Run until an event has happened, or every queued launch has ended.

        With ``order`` the host has waited for that, and so all later launches follow it. A fault
        that stops the run drops every launch. It is returned, and ends the report's findings.
        Without ``block``, kernels that are stuck are no fault, and stay where they are.
        """
        try:
            stopped_by = self._advance(self.record() if until is None else until, order, block)
        except BaseException:
            self._abort()
            self._take_results(None)
            raise
        return self._take_results(stopped_by)

    def synchronize(self, until: Launches | None = None, *, strict: bool) -> Report:
        """``run``, and then ``publish``."""
        report, fault = self.run(until)
        publish(report, fault, strict=strict)
        return report

    def _queued(self, stream: int, node: int) -> None:
        self._nodes += 1
        self.has_history = True
        self.callers.launched(stream, node)

    def _advance(self, until: Launches, order: bool, block: bool) -> Result | None:
        while True:
            if fault := self.callers.take_fault():
                return Result(fault)
            self._has_run = True
            if (stopped_by := self._run_core(until, block)) is None:
                if order and core().wait_on_host(self.handle, until):
                    self.has_history = self._has_run = False
                return None
            if stopped_by.finding.rule == "deadlock":
                if not block:
                    return None
                if self.on_stuck is not None:
                    if (deadlock := self.on_stuck(stopped_by.finding)) is None:
                        continue
                    stopped_by = dataclasses.replace(stopped_by, finding=deadlock)
                elif later := self._await_peers(until):
                    until = later
                    continue
            self.callers.stop(stopped_by.finding, self.done)
            self._abort()
            return stopped_by

    def _run_core(self, until: Launches, block: bool) -> Result | None:
        if moved := self._mappings.take_moved():
            message = f"the storage of {', '.join(moved)} moved while the machine held its address"
            fix = "resize or share a tensor before its launch, or after synchronize()"
            return Result(rules.finding("invalid-launch", message, fix=fix))
        thread, progress = threading.current_thread(), self._progress

        def show(text: bytes) -> None:
            daemons.leave_if_exiting()
            if progress:
                progress(decode(text))

        poll = callback(show) if progress or thread.daemon else None
        fields = core().run(self.handle, until, poll, thread is threading.main_thread(), block)
        return fields and self.reporter.unpack(fields)

    def _await_peers(self, until: Launches) -> Launches | None:
        """Kernels are stuck. If another thread may yet launch their peers, what to run next."""
        if not self.has_side_streams and core().busy_gpus(self.handle) == self.gpus:
            return None  # Any new launch would queue behind a stuck one.
        own, nodes, me = self.callers.own_launches(), self._nodes, threading.current_thread()

        def blocks_another() -> bool:
            """This thread's launches have ended, and a thread a round ahead awaits its next."""
            return bool(own) and self.done(own) and self.callers.another_waits(me)

        if not self.callers.wait(
            lambda: self._nodes != nodes or self.done(until) or blocks_another(), self._progress
        ):
            return None
        return own if blocks_another() else until

    def _abort(self) -> None:
        core().abort(self.handle)
        self.has_history = self._has_run = False

    def _take_results(self, stopped_by: Result | None) -> tuple[Report, Finding | None]:
        report, fault = self.reporter.take(stopped_by)
        if self.done():
            self._mappings.let_go(idle=not self._has_run)
            self.callers.forget_finished()
            while self._freed:
                self.free(self._freed.pop())
        return report, fault
