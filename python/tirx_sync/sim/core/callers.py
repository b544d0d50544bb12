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
from .reach import Reach, calling_package, stack_of
from .threads import Blocked

_POLL_SECONDS = 0.01  # How often a waiter looks at the other threads.
_POLLS_BEFORE_TELLING = 300


class Callers:
    """Which thread has launched what, and which may still launch. Each method needs ``lock``.

    ``serves_packages`` says that installed packages, such as torch, launch on the machine.
    """

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.serves_packages = False
        self._users = {threading.current_thread()}  # Those known to reach the machine.
        self._latest: dict[Thread, dict[int, int]] = {}  # The last launch by stream.
        self._faults: dict[Thread, Finding] = {}
        self._waiting: dict[Thread, Callable[[], bool]] = {}  # With the condition of each.

    def launched(self, stream: int, launch: int) -> None:
        self._users.add(threading.current_thread())
        self._latest.setdefault(threading.current_thread(), {})[stream] = launch
        self.lock.notify_all()

    def own_launches(self) -> tuple[int, ...]:
        return tuple(self._latest.get(threading.current_thread(), {}).values())

    def another_waits(self, me: Thread) -> bool:
        return bool(self._waiting.keys() - {me})

    def wait(self, ready: Callable[[], bool], tell: Callable[[str], object] | None) -> bool:
        """Give up the lock until ``ready()``. Returns False if no other thread can make it true.

        Threads run while they are inspected, so that takes two equal snapshots in a row.
        """
        me, previous = threading.current_thread(), None
        self._waiting[me] = woken = lambda: ready() or me in self._faults
        self.lock.notify_all()
        try:
            for poll in itertools.takewhile(lambda _: not woken(), itertools.count()):
                peers = self._inspect_peers()
                if not isinstance(peers, Thread) and peers == previous:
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
        self._users = {thread for thread in self._users if thread.is_alive()}

    def _inspect_peers(self) -> Thread | dict[Thread, Blocked]:
        """A thread that may still bring about a launch, or else the waits of the blocked ones."""
        frames, blocked, active = sys._current_frames(), {}, []
        for thread in threading.enumerate():
            if thread in self._waiting:
                if self._waiting[thread]():
                    return thread
            elif isinstance(thread, threading._DummyThread) and thread not in self._users:
                continue  # A library's own, such as pytest-xdist's.
            elif (frame := frames.get(thread.ident or 0)) is None:  # It is just starting.
                return thread
            elif wait := threads.find_wait(thread, frame):
                blocked[thread] = wait
            elif thread in self._users:
                return thread
            else:
                active.append(thread)
        return (self._find_launcher(active, blocked, frames) if active else None) or blocked

    def _find_launcher(
        self, active: list[Thread], blocked: dict[Thread, Blocked], frames: dict[int, FrameType]
    ) -> Thread | None:
        """An active thread that can launch, or that can wake a chain of threads up to one."""
        package = None if self.serves_packages else calling_package()  # It may be installed.
        stacks = {each: stack_of(frames[each.ident or 0]) for each in [*active, *blocked]}
        reaches = {each: Reach(stack, package) for each, stack in stacks.items()}
        self._users.update(each for each, reach in reaches.items() if self._can_launch(each, reach))
        needed = [thread for thread in reaches if thread in self._users]
        for thread in needed:  # The list grows.
            if thread not in blocked:
                return thread
            awaited = set(map(id, blocked[thread].on))
            others = [other for other in reaches if other not in needed]
            needed += [other for other in others if not awaited.isdisjoint(reaches[other].objects)]
        return None

    def _can_launch(self, thread: Thread, reach: Reach) -> bool:
        if id(self) in reach.objects:
            return True
        is_librarys_own = thread.daemon and not reach.has_own_code
        uses_package = reach.names_package or (reach.has_gpu_object and not is_librarys_own)
        return self.serves_packages and uses_package
