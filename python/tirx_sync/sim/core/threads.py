"""What another Python thread waits for, as its stack shows, or else as Linux does."""

from __future__ import annotations

import itertools
import multiprocessing
import queue
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType

from . import tasks
from .reach import THREAD_MODULES, Reach, module_of, stack_of

# Those that are written in C, and so leave no frame of their own.
_BARE_LOCKS = (type(threading.Lock()), type(threading.RLock()), queue.SimpleQueue)

# A wait for other threads with a time-out this long is not meant to expire.
_SAFETY_NET_SECONDS = 5


@dataclass(frozen=True)
class Blocked:
    """A wait that only another thread can end, through one of the objects in ``on``.

    Two are equal if they are the same wait.
    """

    frame: FrameType
    on: Sequence[object] = field(compare=False)
    switches: int = 0


def find_wait(thread: threading.Thread, frame: FrameType) -> Blocked | None:
    """None if the thread runs, sleeps for a time, or waits for the world outside the process."""
    if (objects := awaited_in_threading(frame)) is not None:
        return Blocked(frame, objects)
    if (switches := tasks.blocked(thread.native_id or 0)) is None:
        return None
    if tasks.is_shared(thread.native_id or 0) and multiprocessing.active_children():
        return None
    natives = tasks.all_ids() - {each.native_id for each in threading.enumerate()}
    if any(map(tasks.is_running, natives)):  # It may wait for a library's pool, such as OpenMP's.
        return None
    locks = [each for each in Reach([frame]).objects.values() if type(each) in _BARE_LOCKS]
    return Blocked(frame, locks, switches)


def awaited_in_threading(frame: FrameType) -> list[object] | None:
    """Events, queues, barriers, semaphores and futures all wait on conditions."""
    if not module_of(frame).startswith(THREAD_MODULES):
        return None
    function, names = frame.f_code.co_name, frame.f_locals
    if function == "wait" and isinstance(condition := names.get("self"), threading.Condition):
        unsignalled = names.get("waiter") in vars(condition)["_waiters"]
        timeout = names["timeout"]
        endless = timeout is None or (_is_safety_net(timeout) and _awaits_threads(frame))
        return [condition] if unsignalled and endless else None
    if function in ("join", "_wait_for_tstate_lock"):
        endless = names["timeout"] in (None, -1) or _is_safety_net(names["timeout"])
        return [names["self"]] if endless and names["self"] in threading.enumerate() else None
    if function == "_worker":  # Of a pool.
        is_idle = names["work_queue"].empty() and "work_item" not in names
        return [names["work_queue"]] if is_idle else None
    return [] if function == "_shutdown" else None


def _is_safety_net(timeout: float) -> bool:
    return timeout > _SAFETY_NET_SECONDS - 0.1  # `as_completed` passes on the time that is left.


def _awaits_threads(frame: FrameType) -> bool:
    """Whether it waits on a future or a barrier. Any other timed wait may be a timer."""
    inside = itertools.takewhile(lambda f: module_of(f).startswith(THREAD_MODULES), stack_of(frame))
    return any(
        module_of(each) != "threading" or isinstance(each.f_locals.get("self"), threading.Barrier)
        for each in inside
    )
