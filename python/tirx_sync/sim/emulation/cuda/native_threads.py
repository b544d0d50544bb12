"""Whether another thread of a native program may yet launch what stuck kernels wait for."""

from __future__ import annotations

import os
import threading
from pathlib import Path

from ....diagnostics import Finding
from ..device import Runtime

_TASKS = Path("/proc/self/task")
_POLL_SECONDS = 0.05
_IDLE_POLLS = 20  # A thread that is blocked this many times in a row is taken to stay so.


class NativeThreads:
    """Python cannot see their stacks, so this asks Linux. Make it before the program starts."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pythons = set(os.listdir(_TASKS)) - {str(threading.get_native_id())}
        self._waiting: set[str] = set()

    def await_launch(self, deadlock: Finding) -> Finding | None:
        """``System.on_stuck``."""
        runtime, me, idle = self._runtime, str(threading.get_native_id()), 0
        position = runtime.position
        self._waiting.add(me)
        try:
            while idle < _IDLE_POLLS and (others := set(os.listdir(_TASKS)) - self._pythons - {me}):
                runtime.lock.wait(_POLL_SECONDS)
                if runtime.position != position or runtime.system.done():
                    return None
                idle = 0 if any(map(_is_active, others - self._waiting)) else idle + 1
            return deadlock
        finally:
            self._waiting.remove(me)


def _is_active(task: str) -> bool:
    """Whether it runs, or sleeps for a time."""
    try:
        state = (_TASKS / task / "stat").read_text().rpartition(")")[2].split()[0]
        return state != "S" or "nanosleep" in (_TASKS / task / "wchan").read_text()
    except OSError:  # It has ended.
        return False
