"""The Python threads that share a machine, as when each rank has one."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from ...diagnostics import Finding

PATIENCE = 10.0
"""Seconds for which stuck kernels wait for another thread to launch their peers."""


class Callers:
    """Who has launched what. All but ``preparing`` need ``lock``."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self._creator = threading.current_thread()
        self._bystanders = set(threading.enumerate())
        self._latest: dict[threading.Thread, dict[int, int]] = {}  # The last launch by stream.
        self._faults: dict[threading.Thread, Finding] = {}
        self._waiting: set[threading.Thread] = set()
        self._preparing: list[None] = []

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Within this a launch is sure to come, however long it takes to compile."""
        self._preparing.append(None)
        try:
            yield
        finally:
            self._preparing.pop()

    def launched(self, stream: int, launch: int) -> None:
        self._latest.setdefault(threading.current_thread(), {})[stream] = launch
        self.lock.notify_all()

    def own_launches(self) -> tuple[int, ...]:
        return tuple(self._latest.get(threading.current_thread(), {}).values())

    def another_waits(self, me: threading.Thread) -> bool:
        return bool(self._waiting - {me})

    def wait(self, ready: Callable[[], bool]) -> bool:
        """Give up the lock until ``ready()``, or until no other thread is likely to launch."""
        me, deadline = threading.current_thread(), time.monotonic() + PATIENCE
        self._waiting.add(me)
        self.lock.notify_all()
        try:
            while not (ready() or me in self._faults):
                if self._preparing:
                    deadline = time.monotonic() + PATIENCE
                elif time.monotonic() > deadline or not self._may_launch():
                    return False
                self.lock.wait(0.05)
            return True
        finally:
            self._waiting.remove(me)

    def _may_launch(self) -> bool:
        if threading.current_thread() is not self._creator:
            return True  # The creator may still be starting the other ranks' threads.
        others = set(threading.enumerate()) - {self._creator}
        return any(thread in self._latest or thread not in self._bystanders for thread in others)

    def stop(self, fault: Finding, done: Callable[[tuple[int, ...]], bool]) -> None:
        """Keep ``fault`` for each other thread whose launches it drops."""
        for thread, latest in self._latest.items():
            if thread is not threading.current_thread() and not done(tuple(latest.values())):
                self._faults[thread] = fault
        self.lock.notify_all()

    def take_fault(self) -> Finding | None:
        return self._faults.pop(threading.current_thread(), None)

    def forget_finished(self) -> None:
        self._latest = {key: value for key, value in self._latest.items() if key.is_alive()}
