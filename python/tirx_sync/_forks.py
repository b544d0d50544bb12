"""A pool of forked processes, which inherit what has been imported and compiled."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")

_work: Callable[..., Any]  # In a worker.


class Pool(Generic[_T]):
    """Runs ``work``, which need not be picklable. Leaving the block kills the workers.

    A future raises ``BrokenProcessPool`` if a worker has died.
    """

    def __init__(self, work: Callable[..., _T], jobs: int) -> None:
        self.workers: set[BaseProcess] = set()
        self._executor = ProcessPoolExecutor(
            jobs, multiprocessing.get_context("fork"), _adopt, (work,)
        )

    def submit(self, *args: Any) -> Future[_T]:
        others = set(multiprocessing.active_children())
        future = self._executor.submit(_call, *args)
        self.workers |= set(multiprocessing.active_children()) - others
        return future

    def __enter__(self) -> Pool[_T]:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.kill()  # Its task, or a thread that the task has started, may never end.
        self._executor.shutdown()


def _adopt(work: Callable[..., Any]) -> None:
    global _work
    _work = work
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its pool of threads has not survived the fork.


def _call(*args: Any) -> Any:
    try:
        return _work(*args)
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
