"""Ranks that take turns: one runs until it must wait, so a seed fixes the whole run."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar
from unittest import mock

from .... import rules
from ...._stand_in import stand_in
from ....diagnostics import Finding, Location, SyncError
from ...core.reach import is_programs_own, stack_of
from ..device import Host, Runtime, user_location
from . import variables
from .os_calls import OsCalls
from .variables import Variable
from .waiting import Waiting

_QUIET_SECONDS = 30.0
_LAUNCHERS = ("tirx_sync.", "runpy")
_GPU = "its GPU"


class _Exit(BaseException):
    """Unwinds a rank that has called ``os._exit``, or that is stopped because another failed."""


@dataclass(frozen=True)
class _Wait:
    """``what`` is empty if the rank may go on even though it is not ``ready``."""

    ready: Callable[[], bool]
    what: str
    location: Location | None = None


@dataclass(eq=False)
class Rank:
    """``failure`` is the exception that ended it, unless it ended well or was stopped."""

    job: Job
    index: int
    host: Host
    thread: threading.Thread | None = None
    values: list[Any] = field(default_factory=list)  # Of the variables, while it is not running.
    wait: _Wait | None = None
    ended: bool = False
    failure: BaseException | None = None
    result: object = None  # Its globals, whose memory the other ranks may still use.
    at_exit: list[Callable[[], object]] = field(default_factory=list)


def _state(rank: int, wait: _Wait | None) -> str:
    if wait is None:
        return f"rank {rank} has ended"
    return f"rank {rank} waits for {wait.what}{_at(wait.location)}"


def _at(where: Location | None) -> str:
    return f" at {os.path.basename(where.file)}:{where.line}" if where else ""


class Job:
    """The ranks of one launch of a program.

    Attributes
    ----------
    shared
        What the ranks meet through, such as stores and communicators, by any key.
    unjoined
        For each exchange that some rank has yet to join, a function that says which.
    """

    running: ClassVar[Job | None] = None

    def __init__(self, runtime: Runtime, size: int) -> None:
        self.runtime = runtime
        hosts = [runtime.host, *(runtime.new_host() for _ in range(size - 1))]
        for host in hosts[1:]:
            host.learn(runtime.host.known())
        self.ranks = [Rank(self, index, host) for index, host in enumerate(hosts)]
        self.shared: dict[object, Any] = {}
        self.unjoined: dict[object, Callable[[], tuple[str, Location | None]]] = {}
        self._turn: Rank | None = self.ranks[0]
        self._pauses = 0
        self._process = os.getpid()
        self._waiting = Waiting(self)
        self._os_calls = OsCalls(self._waiting)
        self._failed: Rank | None = None
        self._thread = threading.local()
        self._variables: Sequence[Variable] = ()
        self._random = random.Random(runtime.system.seed) if runtime.system.seed else None

    @property
    def rank(self) -> Rank:
        """The calling thread's."""
        return getattr(self._thread, "rank", self.ranks[0])

    @property
    def is_in_rank(self) -> bool:
        """Whether the calling thread is a rank's, or one that a rank has started."""
        return hasattr(self._thread, "rank") and os.getpid() == self._process

    def run(
        self,
        program: Callable[[int], object],
        environment: Callable[[int], Mapping[str, str]],
        more_variables: Sequence[Variable],
    ) -> Rank | None:
        """Call ``program`` as each rank. Returns the first to fail, whose waiters are stopped."""
        self._variables = [*variables.of_python(), *more_variables]
        own = [variable.get() for variable in self._variables]
        for rank in self.ranks:
            rank.values = [each.fresh(v) for each, v in zip(self._variables, own, strict=True)]
            rank.wait = _Wait(lambda: True, "")
            arguments = rank, program, environment(rank.index)
            rank.thread = threading.Thread(target=self._live, args=arguments)
        threads = [rank.thread for rank in self.ranks if rank.thread]
        self._turn = None
        with self._standing_in():
            for thread in threads:
                thread.start()
            with self.runtime.lock:
                self._pass_turn(self._choose(self.ranks[-1]))
            self._watch(threads)
            for variable, value in zip(self._variables, own, strict=True):
                variable.set(value)
            self._finish(self._failed)
        for rank in self.ranks[1:]:
            self.runtime.hosts.remove(rank.host)
        return self._failed

    def wait(self, ready: Callable[[], bool], what: str, location: Location | None = None) -> None:
        """Let the other ranks run until ``ready()``. If none can make it so, raise a deadlock."""
        if not self._wait(wait := _Wait(ready, what, location or user_location())):
            self.fail(self._deadlock(None, wait))

    def give_way(self, ready: Callable[[], bool]) -> None:
        """Let the other ranks run until ``ready()``, or until they cannot, or one of them polls."""
        pauses = self._pauses
        self._wait(_Wait(lambda: self._pauses > pauses or ready(), ""))

    def pause(self) -> None:
        """Give each rank that can run a turn."""
        if self._failed:  # The caller may be polling for that rank.
            raise _Exit
        self._pauses += 1
        rank = self.rank
        self._wait(_Wait(lambda: rank.wait is not None, ""))

    def fail(self, finding: Finding) -> None:
        if self.runtime.log is not None:
            self.runtime.log.add(finding, fatal=True)
        raise SyncError(finding)

    def _on_stuck(self, deadlock: Finding) -> Finding | None:
        runtime, position = self.runtime, self.runtime.position

        def progressed() -> bool:
            return runtime.position != position or runtime.system.done()

        wait = _Wait(progressed, _GPU, user_location())
        return None if self._wait(wait) else self._deadlock(deadlock, wait)

    def _wait(self, wait: _Wait) -> bool:
        rank, lock = self.rank, self.runtime.lock
        with lock:
            if wait.ready() or not self._variables or all(each.ended for each in self.ranks):
                return wait.ready()
            while self._turn is not rank:  # A thread of a rank's own runs on in the others' turns.
                lock.wait()
                if wait.ready():
                    return True
            rank.wait = wait
            self._pass_turn(self._choose(rank))
            self._await_turn(rank)
            if self._failed and not wait.ready():
                raise _Exit
            return wait.ready()

    def _await_turn(self, rank: Rank) -> None:
        self.runtime.lock.wait_for(lambda: self._turn is rank)
        rank.wait = None
        if self._failed and isinstance(self._failed.failure, SyncError):  # No GPU can go on.
            raise _Exit

    def _choose(self, last: Rank) -> Rank | None:
        """Who runs next: a rank that is ready, or that need not be, or else one to give up."""
        order = self.ranks[last.index + 1 :] + self.ranks[: last.index + 1]
        waiting = [(rank, rank.wait) for rank in order if rank.wait is not None]
        able = [rank for rank, wait in waiting if wait.ready()]
        able = able or [rank for rank, wait in waiting if not wait.what]
        if able and self._random:
            return self._random.choice(able)
        stuck = [rank for rank, wait in waiting if wait.what == _GPU]
        return next(iter(able or stuck or [rank for rank, _ in waiting]), None)

    def _pass_turn(self, to: Rank | None) -> None:
        if to is not self._turn:
            if self._turn is not None:
                self._turn.values = [variable.get() for variable in self._variables]
            if to is not None:
                for variable, value in zip(self._variables, to.values, strict=True):
                    variable.set(value)
        self._turn = to
        self.runtime.lock.notify_all()

    def _deadlock(self, stuck: Finding | None, caller: _Wait) -> Finding:
        """``stuck`` is the simulator's finding, if the calling rank waits for its GPU."""
        causes = [describe() for describe in self.unjoined.values()]
        states = [
            _state(rank.index, caller if rank is self.rank and not rank.ended else rank.wait)
            for rank in self.ranks
        ]
        if stuck and not causes:
            return dataclasses.replace(stuck, message="\n  ".join([stuck.message, *states]))
        texts = [text for text, _ in causes] or ["no rank can go on"]
        location = causes[0][1] if causes else caller.location
        fix = "Make the same collective calls, in the same order, on every rank of a group."
        fix = (
            fix if causes else "Signal each waiting rank before the signalling rank waits or ends."
        )
        return rules.finding("deadlock", "\n  ".join([*texts, *states]), location, fix=fix)

    def _live(self, rank: Rank, program: Callable[[int], object], env: Mapping[str, str]) -> None:
        self._enter(rank)
        try:
            with self.runtime.lock:
                self._await_turn(rank)
            os.environ.update(env)
            try:
                rank.result = program(rank.index)
            except SystemExit as exit:
                if exit.code not in (None, 0):
                    raise
                rank.result = exit
            while rank.at_exit:
                rank.at_exit.pop()()
        except BaseException as error:
            if isinstance(error, _Exit):
                rank.result, error = error, SystemExit(*error.args)
            if not self._failed and getattr(error, "code", 1) not in (None, 0):
                self._failed, rank.failure = rank, error
                self._show(error)
        finally:
            with self.runtime.lock:
                self._os_calls.end_rank()
                rank.ended, rank.wait = True, None
                self._pass_turn(self._choose(rank))

    def _show(self, error: BaseException) -> None:
        if not isinstance(error, SystemExit):
            trace = error.__traceback__
            while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(_LAUNCHERS):
                trace = trace.tb_next
            sys.excepthook(type(error), error.with_traceback(trace), trace)
        elif not isinstance(error.code, int):
            print(error.code, file=sys.stderr)

    def _enter(self, rank: Rank) -> None:
        self._thread.rank, self.runtime.thread.host = rank, rank.host

    def _watch(self, threads: Sequence[threading.Thread]) -> None:
        """Wait for the ranks, and say where they are if they may never go on."""
        for thread in threads:
            while thread.is_alive():
                position = self.runtime.position
                thread.join(_QUIET_SECONDS)
                with self.runtime.lock:  # A running kernel shows its own progress.
                    if thread.is_alive() and position == self.runtime.position:
                        self._show_places()

    def _show_places(self) -> None:
        frames, places = sys._current_frames(), []
        for rank in self.ranks:
            if frame := frames.get((rank.thread and rank.thread.ident) or 0):
                own = (each for each in stack_of(frame) if is_programs_own(each.f_globals))
                lines = (Location(each.f_code.co_filename, each.f_lineno) for each in own)
                verb = "has the turn" if rank is self._turn else "waits"
                places.append(f"rank {rank.index} {verb}{_at(next(lines, None))}")
        if self.runtime.log is not None:
            self.runtime.log.tell(f"no rank has used its GPU for a while: {', '.join(places)}")

    def _finish(self, failed: Rank | None) -> None:
        """After a failure, kernels that wait for the failed rank are no further finding."""
        log = self.runtime.log
        with contextlib.suppress(SyncError):
            if failed is None or log is None:
                self.runtime.finish()
                if self.unjoined:
                    self.fail(self._deadlock(None, _Wait(bool, "")))
            else:
                self.runtime.advance()
                with log.collect():
                    self.runtime.finish()

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        """Give the calls that concern a whole process their meaning for one rank."""

        def in_rank(replacement: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.is_in_rank:
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        def start(original: Any, thread: threading.Thread) -> None:
            rank, run = self.rank, thread.run

            def run_for_rank() -> None:
                self._enter(rank)
                run()

            self._waiting.helpers[thread] = rank
            thread.run = run_for_rank  # type: ignore[method-assign]
            original(thread)

        def register(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_programs_own(sys._getframe(2).f_globals):
                return original(function, *args, **kwargs)
            self.rank.at_exit.append(functools.partial(function, *args, **kwargs))
            return function

        def exit(_original: Any, status: int) -> None:
            raise _Exit(status)

        replacements: list[tuple[Any, str, Callable[..., Any]]] = [
            (threading.Thread, "start", start),
            (atexit, "register", register),
            (os, "_exit", exit),
            # No signal reaches a rank, and only the main thread may set a handler.
            (signal, "signal", lambda _original, number, _handler: signal.getsignal(number)),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, replacement in replacements:
                ours = stand_in(getattr(owner, name), functools.partial(in_rank, replacement))
                stack.enter_context(mock.patch.object(owner, name, ours))
            stack.enter_context(self._os_calls.standing_in())
            stack.enter_context(mock.patch.object(Job, "running", self))
            stack.enter_context(mock.patch.object(self.runtime.system, "on_stuck", self._on_stuck))
            # The main thread could not interrupt the ranks, so Ctrl-C ends the process.
            if threading.current_thread() is threading.main_thread():
                handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
                stack.callback(signal.signal, signal.SIGINT, handler)
            yield
