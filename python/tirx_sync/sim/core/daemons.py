"""Gets daemon threads out of the core before Python exits.

One that came back from it later would take the GIL, and that aborts the process.
"""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
from collections.abc import Iterator

_inside: set[threading.Thread] = set()
_exiting = threading.Event()


def leave_if_exiting() -> None:
    """End this thread quietly, if it is a daemon and Python is exiting."""
    if _exiting.is_set() and threading.current_thread().daemon:
        raise SystemExit


@contextlib.contextmanager
def delaying_exit() -> Iterator[None]:
    """Python's exit waits for this block, which must call ``leave_if_exiting`` now and then."""
    _inside.add(thread := threading.current_thread())
    try:
        leave_if_exiting()
        yield
    finally:
        _inside.discard(thread)
        leave_if_exiting()


@atexit.register
def _wait() -> None:
    _exiting.set()
    while any(thread.daemon and thread.is_alive() for thread in list(_inside)):
        time.sleep(0.01)
