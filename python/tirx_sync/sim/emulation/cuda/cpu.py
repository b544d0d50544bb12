"""What a program's threads do between their calls of CUDA."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ....diagnostics import Location, SyncError
from ...core.host_work import Pointer
from ...core.native import callback, core
from ...core.system import Launches
from ..device import Access, Origin, Runtime, Stream

_ACCESS, _MARK, _LEARN, _FORK, _JOIN = range(5)  # See src/bindings/ffi/cpu_log.cc.
_MOST_STATES = 64  # How many polls one round of a loop may have.
_SIGNALLING_MODULES = ("_thread", "_queue", "_socket", "socket")


class Cpu:
    """A Python program's accesses are not seen here, and its threads share one clock."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def watch(self, address: int, nbytes: int) -> None:
        """The GPUs reach this memory of the CPU's. With a size of zero, they no longer do."""

    def expect_flags(self, stream: Stream) -> None:
        """The kernel that was just launched may exchange flags with the CPU."""

    def catch_up(self) -> None:
        """The calling thread enters CUDA."""

    def resume(self) -> None:
        """The calling thread goes back to the program's code."""

    @contextlib.contextmanager
    def in_host_function(self) -> Iterator[None]:
        """One that uses a lock, an event or a queue is taken to have told every thread."""
        runtime = self._runtime

        def on_call(_frame: object, event: str, called: Any) -> None:
            if (
                event == "c_call"
                and type(getattr(called, "__self__", None)).__module__ in _SIGNALLING_MODULES
            ):
                sys.setprofile(None)
                runtime.run(runtime.host.known(), order=True)
                if runtime.log is not None:
                    runtime.log.note("a Python host function that signals counts as a wait")

        sys.setprofile(on_call)
        try:
            yield
        finally:
            sys.setprofile(None)


class NativeCpu(Cpu):
    """The host code of a C++ program is instrumented, and this replays its log.

    Each thread has a clock, and learns what another has waited for through a lock, an atomic or
    the like. Its accesses to pinned and managed memory go to the race detector.

    Attributes
    ----------
    entries
        The code of each thread that the program has started and not joined.
    signalling
        How many kernels that may exchange flags with the CPU have not been waited for.
    on_futile_poll
        Is called when a thread polls and the kernels are stuck or done. It is told whether the
        thread has been in that very state before, with no store or call of CUDA since.
    """

    def __init__(
        self, runtime: Runtime, locate: Callable[[Iterable[int]], Location | None]
    ) -> None:
        super().__init__(runtime)
        self.entries: dict[int, int] = {}
        self.signalling = 0
        self.on_futile_poll: Callable[[bool], object] = lambda repeated: None
        self._states: deque[int] = deque(maxlen=_MOST_STATES)
        self._locate = functools.cache(lambda packed: locate(memoryview(packed).cast("Q")))
        self._clocks: dict[int, int | None] = {0: None}
        self._marks: dict[tuple[int, int], Launches] = {}
        self._events: deque[Sequence[Any]] = deque()
        self._buffers: set[int] = set()
        self._uses_flags = False
        core().cpu_set_poll(callback(self._poll))

    def watch(self, address: int, nbytes: int) -> None:
        (self._buffers.add if nbytes else self._buffers.remove)(address)
        core().cpu_watch(address, nbytes)

    def expect_flags(self, stream: Stream) -> None:
        def awaited() -> None:
            self.signalling -= 1
            self._uses_flags &= self.signalling > 0

        if stream.capture is not None:
            stream.capture.add(stream, self.expect_flags)
        elif self._buffers:
            self.signalling += 1
            stream.when_awaited(awaited)
            self._uses_flags |= not stream.advance()  # It may wait for a store of any kind.

    def catch_up(self) -> None:
        self._states.clear()
        self._replay_log()

    def _replay_log(self) -> None:
        thread = self._runtime.thread
        with self._runtime.lock:
            me, taken = core().cpu_take_events()
            self._events.extend(events := list(map(tuple, taken)))
            if self.signalling:
                self._uses_flags |= any(event[0] == _ACCESS and event[4] for event in events)
            try:
                while self._events:
                    kind, number, *fields = self._events.popleft()
                    thread.clock = self._clocks[number]
                    self._replay(kind, number, fields)
            finally:
                thread.clock = self._clocks.get(me)

    def resume(self) -> None:
        with self._runtime.lock:
            core().cpu_resume(bool(self._runtime.host.busy), not self._runtime.system.done())

    @contextlib.contextmanager
    def in_host_function(self) -> Iterator[None]:
        self._clocks[core().cpu_adopt()] = self._runtime.thread.clock
        self.resume()
        yield
        self.catch_up()

    def _replay(self, kind: int, thread: int, fields: list[Any]) -> None:
        host = self._runtime.host
        if kind == _MARK:
            self._marks[thread, fields[0]] = host.known()
        elif kind == _LEARN:
            host.learn(self._marks[fields[0], fields[1]])
        elif kind == _FORK:
            self._clocks[fields[0]] = clock = self._runtime.system.new_stream()
            self.entries[fields[0]] = fields[1]
            host.add_clock(clock)
        elif kind == _JOIN:
            del self.entries[fields[0]]
            host.remove_clock(self._clocks.pop(fields[0]) or 0)
        elif self._uses_flags:
            assert self._runtime.log
            self._runtime.log.note(
                "the CPU's accesses are not checked while it exchanges flags with a kernel"
            )
        else:
            same = itertools.takewhile(
                lambda e: [*e[:3]] == [kind, thread, fields[0]], self._events
            )
            runs = [fields, *(self._events.popleft()[2:] for _ in list(same))]
            accesses = [
                Access(Pointer(buffer), 0, size, write=write, starts=bytes(starts))
                for _, write, _, buffer, size, starts in runs
            ]
            host.access(Origin("the program", self._locate(bytes(fields[0]))), accesses)

    def _poll(self, state: int) -> None:
        """``state`` stands for the thread's stack and registers. It is zero after a store."""
        with contextlib.suppress(SyncError), self._runtime.lock:  # The sink has the error.
            self._replay_log()
            self._runtime.advance()
            if not state:
                self._states.clear()
            self.on_futile_poll(state in self._states)
            self._states.append(state)
        self.resume()
