"""Whether another thread of a native program may yet launch what stuck kernels wait for."""

from __future__ import annotations

import os
import threading

from ....diagnostics import Finding
from ...core.threads import TASKS, Idleness, task_status
from ..device import Runtime

_POLL_SECONDS = 0.05
_IDLE_POLLS = 20  # A thread that is blocked this many times in a row is taken to stay so.


class NativeThreads:
    """Python cannot see their stacks, so this asks Linux. Make it before the program starts."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pythons = set(os.listdir(TASKS)) - {str(threading.get_native_id())}
        self._waiting: set[str] = set()

    def await_launch(self, deadlock: Finding) -> Finding | None:
        """``System.on_stuck``."""
        runtime, me, idle = self._runtime, str(threading.get_native_id()), 0
        position, idleness = runtime.position, Idleness()
        self._waiting.add(me)
        try:
            while idle < _IDLE_POLLS and (others := set(os.listdir(TASKS)) - self._pythons - {me}):
                runtime.lock.wait(_POLL_SECONDS)
                if runtime.position != position or runtime.system.done():
                    return None
                if idleness.has_lasted(others - self._waiting):
                    if runtime.log is not None:
                        runtime.log.note(idleness.note)
                    break
                idle = 0 if any(map(_is_active, others - self._waiting)) else idle + 1
            return deadlock
        finally:
            self._waiting.remove(me)


def _is_active(task: str) -> bool:
    """Whether it runs, or sleeps for a time."""
    try:
        return task_status(task)[0] != "S" or "nanosleep" in (TASKS / task / "wchan").read_text()
    except OSError:  # It has ended.
        return False
