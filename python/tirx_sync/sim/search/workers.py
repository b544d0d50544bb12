"""Apply a function to many seeds in forked processes, which inherit compiled kernels."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Generator
from typing import Any, TypeVar

_T = TypeVar("_T")


def in_order(work: Callable[[int], _T], seeds: range, jobs: int) -> Generator[_T, None, None]:
    """Yield ``work(seed)`` for each seed, or raise what it raised. Closing ends the workers."""
    if jobs == 1 or len(seeds) < 2:
        yield from map(work, seeds)
        return
    context = multiprocessing.get_context("fork")
    taken = context.Value("q", 0)
    workers: dict[Any, int] = {}
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        for _ in range(min(jobs, len(seeds))):
            reader, writer = context.Pipe(duplex=False)
            if (pid := os.fork()) == 0:
                reader.close()
                _serve(work, seeds, taken, writer)
            writer.close()
            workers[reader] = pid
        yield from _collect(list(workers), len(seeds))
    finally:
        for reader, pid in workers.items():
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            reader.close()


def _collect(readers: list[Any], count: int) -> Generator[Any, None, None]:
    arrived: dict[int, tuple[Any, BaseException | None]] = {}
    for index in range(count):
        while index not in arrived:
            reader: Any = multiprocessing.connection.wait(readers)[0]
            try:
                message = reader.recv()
            except EOFError:
                raise RuntimeError("a worker process has died; try jobs=1") from None
            if message is None:
                readers.remove(reader)
            else:
                arrived[message[0]] = message[1:]
        result, error = arrived.pop(index)
        if error is not None:
            raise error
        yield result


def _serve(work: Callable[[int], Any], seeds: range, taken: Any, writer: Any) -> None:
    try:
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # Its pool of threads has not survived the fork.
        while True:
            with taken.get_lock():
                index = taken.value
                taken.value += 1
            if index >= len(seeds):
                break
            try:
                message = index, work(seeds[index]), None
            except BaseException as error:
                message = index, None, _portable(error)
            sys.stdout.flush()
            writer.send(message)
        writer.send(None)
    finally:
        os._exit(0)


def _portable(error: BaseException) -> Any:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError("".join(traceback.format_exception(error)))
