"""The Python threads that share a machine, as when each rank has one."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable
from threading import Thread
from types import FrameType

from ...diagnostics import Finding
from . import threads

_POLL_SECONDS = 0.01  # How often a waiter looks at the other threads.
_POLLS_BEFORE_TELLING = 300


class Callers:
    """Which thread has launched what, and which may still launch. Each method needs ``lock``."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self._users = {threading.current_thread()}
        self._older = set(threading.enumerate())  # The threads that started before the machine.
        self._latest: dict[Thread, dict[int, int]] = {}  # The last launch by stream.
        self._faults: dict[Thread, Finding] = {}
        self._waiting: dict[Thread, Callable[[], bool]] = {}  # With the condition of each.

    def launched(self, stream: int, launch: int) -> None:
        self._latest.setdefault(threading.current_thread(), {})[stream] = launch
        self.lock.notify_all()

    def own_launches(self) -> tuple[int, ...]:
        return tuple(self._latest.get(threading.current_thread(), {}).values())

    def another_waits(self, me: Thread) -> bool:
        return bool(self._waiting.keys() - {me})

    def wait(
        self,
        ready: Callable[[], bool],
        tell: Callable[[str], object] | None,
        note: Callable[[str], object],
    ) -> bool:
        """Give up the lock until ``ready()``. Returns False if no other thread can make it true.

        Threads run while they are inspected, so that takes two equal snapshots in a row.
        """
        me, previous, idleness = threading.current_thread(), None, threads.Idleness()
        self._waiting[me] = woken = lambda: ready() or me in self._faults
        self.lock.notify_all()
        try:
            for poll in itertools.takewhile(lambda _: not woken(), itertools.count()):
                peers = self._inspect_peers()
                if not isinstance(peers, Thread) and peers == previous:
                    return False
                if any(map(threads.awaits_process, sys._current_frames().values())):
                    idleness.restart(())
                elif idleness.has_lasted(self._running()) and self._are_bystanders():
                    note(idleness.note)
                    return False
                if isinstance(peers, Thread) and tell and poll == _POLLS_BEFORE_TELLING:
                    tell(f"the kernels are stuck until the thread {peers.name} launches, or ends")
                previous = peers
                self.lock.wait(_POLL_SECONDS)
            return True
        finally:
            del self._waiting[me]

    def stop(self, fault: Finding, done: Callable[[tuple[int, ...]], bool]) -> None:
        """Keep ``fault`` for each other thread whose launches it drops."""
        for thread, latest in self._latest.items():
            if thread is not threading.current_thread() and not done(tuple(latest.values())):
                self._faults[thread] = fault
        self.lock.notify_all()

    def has_fault(self) -> bool:
        return threading.current_thread() in self._faults

    def take_fault(self) -> Finding | None:
        return self._faults.pop(threading.current_thread(), None)

    def forget_finished(self) -> None:
        self._latest = {key: value for key, value in self._latest.items() if key.is_alive()}

    def _running(self) -> list[int | None]:
        return [thread.native_id for thread in threading.enumerate() if thread not in self._waiting]

    def _are_bystanders(self) -> bool:
        """Whether none of the threads that may still launch has anything to do with the machine."""
        return not isinstance(self._inspect_peers(users_only=True), Thread)

    def _inspect_peers(self, *, users_only: bool = False) -> Thread | dict[Thread, FrameType]:
        """A thread that may still launch, or else the frames in which the others are blocked."""
        frames, blocked = sys._current_frames(), {}
        for thread in threading.enumerate():
            frame = frames.get(thread.ident or 0)
            if thread in self._waiting:
                if self._waiting[thread]():
                    return thread
            elif frame is None:  # It is just starting.
                if thread not in self._older:
                    return thread
            elif threads.is_blocked(frame):
                blocked[thread] = frame
            elif self._could_launch(thread, frame, users_only):
                return thread
        return blocked

    def _could_launch(self, thread: Thread, frame: FrameType, users_only: bool) -> bool:
        """A daemon, or a thread older than the machine, counts only if it can reach the machine."""
        if not (users_only or thread.daemon or thread in self._older) or thread in self._latest:
            return True
        if isinstance(thread, threading._DummyThread):  # A library's own, such as pytest-xdist's.
            return False
        if thread not in self._users and threads.can_reach(frame, self):
            self._users.add(thread)
        return thread in self._users
