"""What the stack of another Python thread says that it can still do."""

from __future__ import annotations

import gc
import itertools
import threading
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

_WAITING_MODULES = ("threading", "concurrent.futures")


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
