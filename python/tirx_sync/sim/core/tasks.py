"""What Linux says of this process's threads, which it calls tasks. See proc_pid(5)."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path

_TASKS = Path("/proc/self/task")
_FUTEX = "202" if platform.machine() == "x86_64" else "98"  # The system call's number.
_PRIVATE = 128  # FUTEX_PRIVATE_FLAG: no other process can wake the sleeper.
_SWITCHES = re.compile(r"ctxt_switches:\s*(\d+)")


def all_ids() -> set[int]:
    return set(map(int, os.listdir(_TASKS)))


def is_running(task: int) -> bool:
    return "State:\tR" in _read(task, "status")


def blocked(task: int) -> int | None:
    """Its count of context switches, if it sleeps on a futex with no time-out.

    Only another thread can wake it. Two equal counts prove that it has slept in between.
    """
    switches = sum(map(int, _SWITCHES.findall(_read(task, "status"))))
    call = _read(task, "syscall").split()  # The number, and then the arguments.
    return switches if call[:1] == [_FUTEX] and call[4] == "0x0" else None


def is_shared(task: int) -> bool:
    """Whether it sleeps on a futex that another process may share, such as a semaphore's."""
    call = _read(task, "syscall").split()
    return call[:1] == [_FUTEX] and not int(call[2], 16) & _PRIVATE


def _read(task: int, name: str) -> str:
    try:
        return (_TASKS / str(task) / name).read_text()
    except OSError:  # It has ended, or a sandbox has no such file.
        return ""
