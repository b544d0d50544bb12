"""Whether another thread of a native program may yet launch what stuck kernels wait for."""

from __future__ import annotations

import threading

from ....diagnostics import Finding
from ...core import tasks
from ..device import Runtime

_POLL_SECONDS = 0.05
_IDLE_POLLS = 20  # A thread that is blocked this many times in a row is taken to stay so.


class NativeThreads:
    """Python cannot see their stacks, so this asks Linux. Make it before the program starts."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pythons = tasks.all_ids() - {threading.get_native_id()}
        self._waiting: set[int] = set()

    def await_launch(self, deadlock: Finding) -> Finding | None:
        """``System.on_stuck``."""
        runtime, me, idle = self._runtime, threading.get_native_id(), 0
        position = runtime.position
        self._waiting.add(me)
        try:
            while idle < _IDLE_POLLS and (others := tasks.all_ids() - self._pythons - {me}):
                runtime.lock.wait(_POLL_SECONDS)
                if runtime.position != position or runtime.system.done():
                    return None
                idle = 0 if None in map(tasks.blocked, others - self._waiting) else idle + 1
            return deadlock
        finally:
            self._waiting.remove(me)
