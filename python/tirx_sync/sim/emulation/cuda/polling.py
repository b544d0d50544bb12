"""Whether a thread that polls memory, while no kernel can go on, will do so for ever."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable

from ..device import Runtime
from . import call_graph
from .cpp_lines import HostLines
from .native_threads import NativeThreads

# With these, a signal or another process may end a loop.
_INTERRUPTS = re.compile(
    r"((__sysv_)?signal|sigaction|u?alarm|setitimer|timer_create|fork|mmap(64)?|shmat)$"
)
_DEPTH = 256
_REPEATS = 100  # Between two looks at the other threads.
_POLLS_BEFORE_TELLING = 5000


class Polling:
    """A loop is endless if its state repeats, it reads no clock, and the other threads sleep."""

    def __init__(
        self, runtime: Runtime, lines: HostLines, threads: NativeThreads, imports: Iterable[str]
    ) -> None:
        self._runtime, self._lines, self._threads = runtime, lines, threads
        self._may_be_interrupted = any(map(_INTERRUPTS.match, imports))
        self._others: object = None
        self._polls = self._repeats = 0

    def is_endless(self, repeated: bool) -> bool:
        """For the calling thread. See ``NativeCpu.on_futile_poll``."""
        self._polls = 0 if self._runtime.system.done() else self._polls + 1
        if self._polls == _POLLS_BEFORE_TELLING and self._runtime.log is not None:
            where = self._lines.of_caller()
            self._runtime.log.tell(f"the kernels are stuck while the CPU polls at {where}")
        self._repeats = self._repeats + 1 if repeated else 0
        if not self._repeats:
            self._others = None
        if not self._repeats or self._repeats % _REPEATS or self._may_be_interrupted:
            return False
        me = threading.get_native_id()
        before, self._others = self._others, (others := self._threads.look(but={me}))
        if None in others.values() or others != before:
            return False
        self._repeats = 0
        stack = self._lines.stack(_DEPTH)
        returns = tuple(filter(None, map(self._lines.offset_of, stack)))
        return len(stack) < _DEPTH and call_graph.loops_are_closed(self._lines.path, returns)
