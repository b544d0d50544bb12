"""What the stack and the CPU time of another thread say that it can still do."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import threading
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

_WAITING_MODULES = ("threading", "concurrent.futures")
_IDLE_SHARE = 0.02  # Of one core.
TASKS = Path("/proc/self/task")
IDLE_SECONDS = 20.0


class Idleness:
    """A thread that sleeps, or waits on a lock or a socket, may launch later or never.

    This takes threads that have done next to nothing for ``IDLE_SECONDS`` to stay so.
    """

    def __init__(self) -> None:
        self.restart(())

    @property
    def note(self) -> str:
        return f"the other threads were idle for {IDLE_SECONDS:g} s, and are taken never to launch"

    def restart(self, tasks: Iterable[object]) -> None:
        self._since, self._used = time.monotonic(), _cpu_seconds(tasks)

    def has_lasted(self, tasks: Iterable[object]) -> bool:
        """Call it again and again, with Linux's ids of the threads."""
        if not self._used:
            self.restart(tasks)
        if time.monotonic() - self._since < IDLE_SECONDS:
            return False
        before = self._used
        self.restart(tasks)
        used = sum(seconds - before.get(task, 0) for task, seconds in self._used.items())
        return used < _IDLE_SHARE * IDLE_SECONDS


def _cpu_seconds(tasks: Iterable[object]) -> dict[object, float]:
    used = {}
    for task in tasks:
        with contextlib.suppress(OSError):  # It has ended.
            user, system = task_status(task)[11:13]
            used[task] = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
    return used


def task_status(task: object) -> list[str]:
    """The fields of proc_pid_stat(5), from the state on."""
    return (TASKS / str(task) / "stat").read_text().rpartition(")")[2].split()


def awaits_process(frame: FrameType) -> bool:
    """Whether a thread waits for a program, such as a compiler."""
    return any(_module(each) == "subprocess" for each, _ in traceback.walk_stack(frame))


def is_blocked(frame: FrameType) -> bool:
    """Whether a thread waits for another: in a join, on a condition, or as a pool's idle worker.

    Events, queues, barriers, semaphores and futures all wait on conditions.
    """
    if not _module(frame).startswith(_WAITING_MODULES):
        return False
    function, names = frame.f_code.co_name, frame.f_locals
    if frame.f_code is threading.Condition.wait.__code__:
        unsignalled = names.get("waiter") in names["self"]._waiters
        return unsignalled and (names["timeout"] is None or _awaits_threads(frame))
    if function in ("join", "_wait_for_tstate_lock"):
        return names["self"] in threading.enumerate()
    if function == "_worker":
        return names["work_queue"].empty() and "work_item" not in names
    return function == "_shutdown"


def can_reach(frame: FrameType, target: object) -> bool:
    """Whether references lead to ``target`` from a stack's locals, or the globals that it names."""
    pending: list[Any] = []
    for each, _ in traceback.walk_stack(frame):
        pending += [*each.f_locals.values(), *_named_globals(each.f_code, each.f_globals)]
    seen: dict[int, object] = {}
    while pending:
        if (value := pending.pop()) is target:
            return True
        if id(value) in seen or issubclass(type(value), ModuleType | type | FrameType):
            continue
        seen[id(value)] = value
        if type(value) is FunctionType:
            pending += [value.__closure__, value.__defaults__]
            pending += _named_globals(value.__code__, value.__globals__)
        else:
            pending += gc.get_referents(value)
    return False


def _awaits_threads(frame: FrameType) -> bool:
    """A time-out on a future or a barrier is a safety net. Any other may be a timer."""
    stack = (each for each, _ in traceback.walk_stack(frame))
    return any(
        _module(each) != "threading" or isinstance(each.f_locals.get("self"), threading.Barrier)
        for each in itertools.takewhile(lambda f: _module(f).startswith(_WAITING_MODULES), stack)
    )


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _named_globals(code: CodeType, names: dict[str, Any]) -> Iterable[Any]:
    if (names.get("__name__") or "").startswith(_WAITING_MODULES):
        return []  # Their tables of threads would lead from every thread to every other.
    return [names[name] for name in code.co_names if name in names]
