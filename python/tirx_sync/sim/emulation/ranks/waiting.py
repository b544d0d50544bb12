"""How a rank waits outside of torch and the GPU, and what it knows afterwards."""

from __future__ import annotations

import contextlib
import enum
import multiprocessing
import os
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from threading import Thread
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from ....diagnostics import Location
from ...core import reach, threads
from ...core.system import Launches

if TYPE_CHECKING:
    from .job import Job, Rank

_POLL_SECONDS = 0.002
# These wait only for their own threads and compilers, and are not safe to leave halfway.
_SELF_CONTAINED = ("cutlass", "subprocess", "tirx_sync", "triton", "tvm", "tvm_ffi")
_STAND_INS = (__name__, f"{__package__}.os_calls", "tirx_sync._stand_in")
_FEEDER = "QueueFeederThread"  # It writes for every rank, as they share the queue.
_sleep = time.sleep


class Caller(NamedTuple):
    """The code that has called into the standard library, and the function that it called."""

    frame: FrameType
    callee: FrameType | None

    @staticmethod
    def find() -> Caller:
        frame, callee = sys._getframe(1), None
        while frame.f_back is not None:
            module = reach.module_of(frame)
            if module not in _STAND_INS:
                if module == "subprocess" or not reach.is_standard(frame):
                    break
                callee = frame
            frame = frame.f_back
        return Caller(frame, callee)

    @property
    def is_self_contained(self) -> bool:
        if self._is_bare_thread:
            return threading.current_thread().name == _FEEDER
        return reach.module_of(self.frame).partition(".")[0] in _SELF_CONTAINED

    @property
    def is_program(self) -> bool:
        return reach.is_programs_own(self.frame.f_globals)

    @property
    def is_package(self) -> bool:
        return not (self.is_program or self._is_bare_thread)

    @property
    def _is_bare_thread(self) -> bool:
        """Whether the thread runs only the standard library's code."""
        return self.callee is not None and self.callee.f_code is Thread.run.__code__

    def describe(self, what: str) -> tuple[str, Location]:
        """What it waits for, as the class that it called if there is one, and its line."""
        if self.callee is not None and "self" in self.callee.f_locals:
            what = f"its {type(self.callee.f_locals['self']).__name__}"
        return what, Location(self.frame.f_code.co_filename, self.frame.f_lineno)


class _State(enum.Enum):
    """Of a thread that is not a rank's main one."""

    BUSY = enum.auto()
    TAKING_TURNS = enum.auto()  # It waits in its rank's place, or for the GPU.
    TIMED = enum.auto()  # Time, or another process, may wake it.
    BLOCKED = enum.auto()


_parked: dict[Thread, Callable[[], _State]] = {}  # In a stand-in. A thread may outlive its job.


def _latched(condition: Callable[[], Any]) -> Callable[[], bool]:
    """True from when ``condition()`` first is. Other threads may make that false again."""
    held = False

    def check() -> bool:
        nonlocal held
        return (held := held or bool(condition()))

    return check


def _is_alive(child: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    return False


class Waiting:
    """A rank's main thread gives up its turn to wait. The threads that it starts just wait.

    Attributes
    ----------
    helpers, children
        The threads that each rank has started, and the ids of the ranks' processes.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.helpers: weakref.WeakKeyDictionary[Thread, Rank] = weakref.WeakKeyDictionary()
        self.children: list[int] = []
        self._launcher = threading.current_thread()
        self._channels: dict[Hashable, dict[Rank, Launches]] = defaultdict(dict)

    def publish(
        self, channel: Hashable, rank: Rank | None = None, known: Launches | None = None
    ) -> None:
        """A rank signals after ``known``, which by default is all that it has waited for."""
        rank = rank or self.job.rank
        self._channels[channel][rank] = rank.host.known() if known is None else known

    def learn(self, channel: Hashable) -> None:
        """The calling rank has received the channel's signals."""
        for known in list(self._channels.get(channel, {}).values()):
            if not self.job.rank.host.knows(known):
                self.job.rank.host.learn(known)

    def poll(self) -> None:
        """The program may be in a loop that another rank must end."""
        if not self._is_helper() and Caller.find().is_program:
            self.job.pause()

    def sleep(self, seconds: float) -> None:
        with self._parking(lambda: _State.TIMED):
            _sleep(seconds)
        if not self._is_helper():
            self.job.pause()

    def until(
        self,
        ready: Callable[[], Any],
        what: str,
        timeout: float | None = None,
        *,
        is_open: Callable[[], bool] = bool,
        on_helpers: bool = False,
    ) -> bool:
        """Wait for ``ready()``. Returns False after ``timeout``, which others' turns do not use up.

        It is a deadlock if nothing can make it true. ``is_open()`` says that another program can.
        With ``on_helpers``, the rank keeps its turn while its own threads work.
        """
        if timeout is not None and timeout <= 0:
            self.poll()
            return bool(ready())
        rank, slept = self.job.rank, 0.0

        def own_state() -> _State:
            endless = timeout is None and not is_open()
            return _State.BUSY if ready() else _State.BLOCKED if endless else _State.TIMED

        def keeps_turn() -> bool:
            working = _State.BUSY, _State.TAKING_TURNS
            own = (thread for thread, owner in list(self.helpers.items()) if owner is rank)
            return on_helpers and any(self._state(thread) in working for thread in own)

        def may_end_unaided() -> bool:
            return timeout is not None or is_open() or self._has_other_agents()

        with self._parking(own_state):
            while not ready():
                if timeout is not None and slept >= timeout:
                    return False
                if not (self._is_helper() or keeps_turn() or ready()):
                    if not may_end_unaided():
                        may_go_on = _latched(lambda: may_end_unaided() or keeps_turn() or ready())
                        self.job.wait(may_go_on, *Caller.find().describe(what))
                        continue
                    self.job.pause()
                if not ready():
                    _sleep(_POLL_SECONDS)
                    slept += _POLL_SECONDS
        return True

    def let_finish(self, thread: Thread, can_go_on: Callable[[], bool]) -> None:
        """Keep the turn while ``thread`` works, so that its timing decides nothing."""
        while self._state(thread) is _State.BUSY and can_go_on():
            _sleep(_POLL_SECONDS / 10)

    def _is_helper(self) -> bool:
        return threading.current_thread() in self.helpers

    @contextlib.contextmanager
    def _parking(self, state: Callable[[], _State]) -> Iterator[None]:
        _parked[thread := threading.current_thread()] = state
        try:
            yield
        finally:
            _parked.pop(thread, None)

    def _has_other_agents(self) -> bool:
        """Whether a child process or a thread may yet act, though every rank waits."""
        ours = {self._launcher, *(rank.thread for rank in self.job.ranks)}
        # Twice, as one thread may wake another, and then block, in the middle of a pass.
        others = (each for _ in range(2) for each in threading.enumerate() if each not in ours)
        states = set(map(self._state, others))
        has_child = multiprocessing.active_children() or any(map(_is_alive, self.children))
        return bool(states & {_State.BUSY, _State.TIMED} or has_child)

    def _state(self, thread: Thread) -> _State:
        if isinstance(thread, threading._DummyThread) or thread not in threading.enumerate():
            return _State.BLOCKED
        if (frame := sys._current_frames().get(thread.ident or 0)) is None:  # It is just starting.
            return _State.BUSY
        parked = _parked.get(thread)
        state = parked() if parked else self._state_in(frame)
        if state is not _State.TIMED and (thread in self.helpers or thread.name == _FEEDER):
            return state
        # A library's own timer, such as tqdm's, wakes no rank. Nor does its server in the launcher.
        is_own = any(reach.is_programs_own(each.f_globals) for each in reach.stack_of(frame))
        return state if is_own or not thread.daemon else _State.BLOCKED

    def _state_in(self, frame: FrameType) -> _State:
        if (awaited := threads.awaited_in_threading(frame)) is not None:
            return _State.TAKING_TURNS if self.job.runtime.lock in awaited else _State.BLOCKED
        waits = reach.module_of(frame) == "threading" and frame.f_code.co_name == "wait"
        return _State.TIMED if waits and frame.f_locals.get("timeout") else _State.BUSY
