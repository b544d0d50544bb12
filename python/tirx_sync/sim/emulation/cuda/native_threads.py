"""Whether another thread of a native program may yet do what stuck kernels wait for."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ....diagnostics import Finding
from ...core import tasks
from ..device import Runtime

_POLL_SECONDS = 0.01
_POLLS_BEFORE_TELLING = 300


class NativeThreads:
    """Stuck kernels are a deadlock once each other thread waits for one too, with no time-out.

    Make it before the program starts.

    Parameters
    ----------
    may_store_flags
        Says whether kernels may be waiting for the CPU's stores.
    are_bystanders
        Says whether the other threads cannot help, whatever they do.
    """

    def __init__(
        self,
        runtime: Runtime,
        may_store_flags: Callable[[], object],
        are_bystanders: Callable[[], bool],
    ) -> None:
        self._runtime = runtime
        self._may_store_flags, self._are_bystanders = may_store_flags, are_bystanders
        self._pythons = tasks.all_ids() - {threading.get_native_id()}
        self._waiting: set[int] = set()
        self._state: object = None
        self._confirmed: set[int] = set()  # The threads that have been stuck again in that state.
        self._polls = 0

    def await_launch(self, deadlock: Finding) -> Finding | None:
        """``System.on_stuck``. Threads run while they are inspected, so two looks must agree."""
        runtime, me = self._runtime, threading.get_native_id()
        position = runtime.position
        self._waiting.add(me)
        try:
            while True:
                threads = self.look(but=self._waiting)
                is_quiet = None not in threads.values()
                if is_quiet and (position, threads) == self._state:
                    self._confirmed.add(me)
                    if self._confirmed >= self._waiting:
                        return deadlock
                elif not is_quiet and self._are_bystanders():
                    return deadlock
                else:
                    self._state, self._confirmed = (position, threads), set()
                self._tell(deadlock)
                runtime.lock.wait(_POLL_SECONDS)
                has_news = runtime.position != position or runtime.system.done()
                if is_quiet or has_news or self._may_store_flags():
                    self._polls *= not has_news
                    return None
        finally:
            self._waiting.remove(me)

    def look(self, but: set[int]) -> dict[int, int | None]:
        """``tasks.blocked`` of the program's threads."""
        return {task: tasks.blocked(task) for task in tasks.all_ids() - self._pythons - but}

    def _tell(self, deadlock: Finding) -> None:
        self._polls += 1
        if self._polls == _POLLS_BEFORE_TELLING and self._runtime.log is not None:
            self._runtime.log.tell(
                "the kernels are stuck until another thread launches, blocks or ends: "
                + deadlock.message
            )
