"""The calls by which processes wait for each other: semaphores, pipes, sockets, locks and files.

Each stand-in gets the original first. It gives up the rank's turn where that would block, and
orders the rank after whatever the signalling rank had waited for.
"""

from __future__ import annotations

import builtins
import contextlib
import fcntl
import functools
import glob
import io
import os
import pathlib
import select
import selectors
import socket
import stat
import struct
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from multiprocessing import connection, queues, sharedctypes, synchronize
from typing import TYPE_CHECKING, Any
from unittest import mock

from ...._stand_in import stand_in
from . import messages
from .messages import file_of
from .waiting import Caller, Waiting

if TYPE_CHECKING:
    from .job import Rank

_LOCKING = (synchronize.SemLock, synchronize.Condition, sharedctypes.SynchronizedBase)
_RECEIVING = ("accept", "recv", "recv_into", "recvfrom", "recvfrom_into", "recvmsg")
_CHANGING = ("mkdir", "remove", "rename", "replace", "rmdir", "unlink", "utime")
_LISTING = ("listdir", "scandir")
_POLL_EVENTS = {
    selectors.EVENT_READ: select.POLLIN,
    selectors.EVENT_WRITE: select.POLLOUT,
    selectors.EVENT_READ | selectors.EVENT_WRITE: select.POLLIN | select.POLLOUT,
}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class OsCalls:
    def __init__(self, waiting: Waiting) -> None:
        self._waiting, self._job = waiting, waiting.job
        self._messages = messages.Messages(waiting)
        self._paths: set[tuple[Rank, str]] = set()  # That each rank has looked at.
        # For each file, the ranks that have locked it, each with its descriptor and its unlock.
        self._locks: dict[Hashable, dict[Rank, tuple[int, Callable[[], object]]]] = defaultdict(
            dict
        )

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name, replacement in self._replacements():
                ours = self._in_rank(replacement, getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, ours))
                for holder in _holders_of(ours):
                    stack.enter_context(mock.patch.object(holder, name, ours))
            for name, replacement in ("acquire", self._acquire), ("release", self._release):
                method = self._in_rank(replacement, functools.partial(_call_semaphore, name))
                for kind in _LOCKING:
                    stack.enter_context(mock.patch.object(kind, name, _Bound(method), create=True))
            for special, function in ("__enter__", _enter), ("__exit__", _exit):
                stack.enter_context(mock.patch.object(synchronize.SemLock, special, function))
            yield

    def end_rank(self) -> None:
        """A process's file locks end with it."""
        for file, holders in self._locks.items():
            if held := holders.pop(self._job.rank, None):
                self._waiting.publish(file)
                if file_of(held[0]) == file:
                    held[1]()

    def _replacements(self) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        yield time, "sleep", lambda _original, seconds: self._waiting.sleep(seconds)
        yield threading.Condition, "wait", self._wait_on_condition
        yield threading.Thread, "join", self._join
        yield queues.Queue, "put", self._put
        yield queues.JoinableQueue, "put", self._put
        yield queues.Queue, "get", self._get
        yield queues.Queue, "empty", self._is_empty
        yield subprocess.Popen, "__init__", self._start_process
        yield os, "fork", self._fork
        yield connection.Connection, "_send", lambda send, end, data: send(end, data, os.write)
        yield connection.Connection, "_recv", lambda recv, end, size: recv(end, size, os.read)
        yield from ((socket.socket, name, self._receive) for name in _RECEIVING)
        yield from ((socket.socket, name, self._transmit) for name in ("send", "sendto", "sendmsg"))
        yield socket.socket, "sendall", self._send_all
        for kind in selectors.SelectSelector, selectors.PollSelector, selectors.EpollSelector:
            yield kind, "select", self._select
        yield select, "select", self._select_lists
        yield os, "read", self._read
        yield os, "write", self._write
        yield fcntl, "flock", self._flock
        yield fcntl, "lockf", self._lockf
        yield from ((owner, "open", self._open) for owner in (builtins, io))
        yield os, "open", self._open_descriptor
        yield from ((os, name, self._change) for name in _CHANGING)
        yield from ((os, name, self._inspect) for name in ("access", "lstat", "stat", *_LISTING))

    def _in_rank(self, replacement: Callable[..., Any], original: Any) -> Callable[..., Any]:
        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._job.is_in_rank and not Caller.find().is_self_contained:
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        return stand_in(original, call)

    # A rank's own processes.

    def _start_process(self, original: Any, process: Any, *args: Any, **kwargs: Any) -> None:
        original(process, *args, **kwargs)
        self._waiting.children.append(process.pid)

    def _fork(self, original: Any) -> int:
        if child := original():
            self._waiting.children.append(child)
        return child

    # A rank's own threads, which may in turn wait for another rank.

    def _wait_on_condition(self, original: Any, condition: Any, timeout: Any = None) -> bool:
        if threading.current_thread() in self._waiting.helpers or not condition._is_owned():
            return original(condition, timeout)
        (waiter := threading.Lock()).acquire()
        condition._waiters.append(waiter)
        depth = condition._release_save()
        try:
            return self._waiting.until(
                lambda: not waiter.locked(), "a thread", timeout, on_helpers=True
            )
        finally:
            condition._acquire_restore(depth)
            with contextlib.suppress(ValueError):  # `notify` has removed it.
                condition._waiters.remove(waiter)

    def _join(self, original: Any, thread: threading.Thread, timeout: Any = None) -> None:
        if thread is threading.current_thread() or thread.ident is None:
            original(thread, timeout)  # It raises.
        self._waiting.until(lambda: not thread.is_alive(), "a thread", timeout, on_helpers=True)

    # multiprocessing builds its locks, events, barriers, queues and values on these.

    def _acquire(self, _original: Any, lock: Any, block: bool = True, timeout: Any = None) -> bool:
        native = _semaphore_of(lock)
        while not native.acquire(False):
            patience = timeout if block else 0
            what = f"its {type(lock).__name__}"
            if not self._waiting.until(lambda: not native._is_zero(), what, patience):
                return False
        if not Caller.find().is_package:  # Each process would have its own, as it has tqdm's.
            self._waiting.learn(native)
        return True

    def _release(self, _original: Any, lock: Any) -> None:
        self._waiting.publish(native := _semaphore_of(lock))
        native.release()
        self._waiting.poll()

    def _put(self, original: Any, queue: Any, *args: Any, **kwargs: Any) -> None:
        """The queue's own thread writes the item to its pipe."""
        self._messages.add(queue._sem, 1)
        original(queue, *args, **kwargs)
        pipe = queue._writer.fileno()
        self._waiting.let_finish(queue._thread, lambda: _is_ready(pipe, select.POLLOUT))

    def _get(self, original: Any, queue: Any, *args: Any, **kwargs: Any) -> Any:
        item = original(queue, *args, **kwargs)
        self._messages.take(queue._sem, queue.qsize())
        return item

    def _is_empty(self, original: Any, queue: Any) -> bool:
        if not (is_empty := original(queue)):
            self._messages.take(queue._sem, queue.qsize(), peeks=True)
        return is_empty

    def _read(self, original: Any, descriptor: int, count: int) -> bytes:
        if not _can_block(descriptor):
            return original(descriptor, count)
        self._await_descriptor(descriptor, select.POLLIN)
        data = original(descriptor, count)
        self._messages.receive(descriptor)
        return data

    def _write(self, original: Any, descriptor: int, data: Any) -> int:
        if not _can_block(descriptor):
            return original(descriptor, data)
        rest = whole = memoryview(data).cast("B")
        self._messages.send(descriptor, len(whole))
        while rest:
            self._await_descriptor(descriptor, select.POLLOUT)
            rest = rest[original(descriptor, rest[: select.PIPE_BUF]) :]
        return len(whole)

    # Sockets.

    def _receive(self, original: Any, end: socket.socket, *args: Any, **kwargs: Any) -> Any:
        self._await_descriptor(end.fileno(), select.POLLIN, end.gettimeout())
        result = original(end, *args, **kwargs)
        self._messages.receive(end.fileno())
        return result

    def _transmit(self, original: Any, end: socket.socket, data: Any, *args: Any) -> Any:
        if (descriptor := end.fileno()) >= 0:
            self._await_descriptor(descriptor, select.POLLOUT, end.gettimeout())
            is_list = original.__name__ == "sendmsg"
            data = list(data) if is_list else data
            size = sum(memoryview(each).nbytes for each in (data if is_list else [data]))
            has_address = original.__name__ == "sendto" or len(args) == 3
            self._messages.send(descriptor, size, args[-1] if has_address else None)
        return original(end, data, *args)

    def _send_all(self, _original: Any, end: socket.socket, data: Any, flags: int = 0) -> None:
        rest = memoryview(data).cast("B")
        while rest:
            rest = rest[end.send(rest, flags | socket.MSG_DONTWAIT) :]

    def _select(self, original: Any, selector: Any, timeout: float | None = None) -> Any:
        keys = (selector.get_map() or {}).values()
        self._await_any([(key.fd, _POLL_EVENTS[key.events]) for key in keys], timeout)
        return original(selector, 0)

    def _select_lists(
        self, original: Any, read: Any, write: Any, other: Any, timeout: Any = None
    ) -> Any:
        groups = zip(
            (read, write, other), (select.POLLIN, select.POLLOUT, select.POLLPRI), strict=True
        )
        self._await_any(
            [(_number(each), event) for files, event in groups for each in files], timeout
        )
        return original(read, write, other, 0)

    def _await_any(self, wanted: list[tuple[int, int]], timeout: float | None) -> bool:
        """``wanted`` has descriptors, each with its events. A peer's data is a signal."""
        is_open = any(messages.is_open(descriptor) for descriptor, _ in wanted)

        def ready() -> list[int]:
            return [descriptor for descriptor, events in wanted if _is_ready(descriptor, events)]

        self._waiting.until(ready, "a message", timeout, is_open=lambda: is_open)
        for descriptor, events in wanted:
            if events & select.POLLIN and _is_ready(descriptor, select.POLLIN):
                self._messages.receive(descriptor, peeks=True)
        return bool(ready())

    def _await_descriptor(self, descriptor: int, event: int, timeout: float | None = None) -> None:
        if descriptor < 0:  # It is closed, and the original raises.
            return
        if not self._await_any([(descriptor, event)], timeout) and timeout:
            raise TimeoutError("timed out")

    # Locks on files.

    def _flock(self, original: Any, file: Any, operation: int) -> None:
        self._lock(file, operation, original)

    def _lockf(
        self, _original: Any, file: Any, cmd: int, size: int = 0, start: int = 0, whence: int = 0
    ) -> None:
        """Record locks belong to the process, which the ranks share. These belong to the file."""

        def apply(descriptor: int, operation: int) -> None:
            kinds = {fcntl.LOCK_SH: fcntl.F_RDLCK, fcntl.LOCK_EX: fcntl.F_WRLCK}
            kind = kinds.get(operation & ~fcntl.LOCK_NB, fcntl.F_UNLCK)
            record = struct.pack("hhqqi4x", kind, whence, start, size, 0)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, record)

        self._lock(file, cmd, apply)

    def _lock(self, given: Any, operation: int, apply: Callable[[int, int], object]) -> None:
        descriptor = _number(given)
        file, rank = file_of(descriptor), self._job.rank
        holders, unlock = self._locks[file], functools.partial(apply, descriptor, fcntl.LOCK_UN)
        if operation & fcntl.LOCK_UN:
            self._waiting.publish(file)
            holders.pop(rank, None)
            unlock()
            self._waiting.poll()
            return

        def take() -> bool:
            try:
                apply(descriptor, operation | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            for other in [each for each, held in holders.items() if file_of(held[0]) != file]:
                self._waiting.publish(file, other)  # It has unlocked by closing the file.
                del holders[other]
            holders[rank] = descriptor, unlock
            return True

        patience = 0 if operation & fcntl.LOCK_NB else None
        if not self._waiting.until(take, "a lock on a file", patience, is_open=lambda: not holders):
            apply(descriptor, operation)  # It raises.
        self._waiting.learn(file)

    # Files as flags.

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        self._touch(file, changes=mode.strip("bt") != "r", observes=not {*"wa"} & {*mode})
        return original(file, mode, *args, **kwargs)

    def _open_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **kw: Any) -> Any:
        changes = bool(flags & _WRITE_FLAGS)
        self._touch(path, changes=changes, observes=not changes or bool(flags & os.O_EXCL))
        return original(path, flags, *args, **kw)

    def _change(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        for path in args:
            self._touch(path, changes=True, observes=False)
        return original(*args, **kwargs)

    def _inspect(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        for path in args[:1]:
            self._touch(path, changes=False, observes=True, lists=original.__name__ in _LISTING)
        return original(*args, **kwargs)

    def _touch(self, given: Any, *, changes: bool, observes: bool, lists: bool = False) -> None:
        """Only the program's own looks count, or a package's cache on disk would hide races."""
        if not isinstance(given, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(given)) + os.sep * lists
        if observes and Caller.find().is_program:
            if (self._job.rank, path) in self._paths:
                self._waiting.poll()
            self._paths.add((self._job.rank, path))
            self._waiting.learn(path)
        if changes:
            self._waiting.publish(path)
            self._waiting.publish(os.path.dirname(path) + os.sep)


class _Bound:
    """A method that hides the one of the same name in each instance's own attributes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, instance: object, _owner: object = None) -> Any:
        return functools.partial(self._function, instance)

    def __set__(self, instance: Any, _value: object) -> None:
        """Keep the originals, for when the ranks have ended."""
        native = _semaphore_of(instance)
        vars(instance).update(acquire=native.acquire, release=native.release)


def _holders_of(function: Any) -> Iterator[type]:
    """The classes through which pathlib calls ``function`` in Python 3.10 and 3.13."""
    for module, name in (pathlib, "_NormalAccessor"), (glob, "_StringGlobber"):
        holder: Any = getattr(module, name, None)
        if function == getattr(holder, function.__name__, None):
            yield holder


def _semaphore_of(lock: Any) -> Any:
    return _semaphore_of(lock._lock) if hasattr(lock, "_lock") else lock._semlock


def _call_semaphore(name: str, lock: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(_semaphore_of(lock), name)(*args, **kwargs)


def _enter(lock: Any) -> bool:
    return lock.acquire()


def _exit(lock: Any, *_error: object) -> None:
    lock.release()


def _number(file: Any) -> int:
    return file if isinstance(file, int) else file.fileno()


def _is_ready(descriptor: int, event: int) -> bool:
    (poll := select.poll()).register(descriptor, event)
    return bool(poll.poll(0))


def _can_block(descriptor: int) -> bool:
    mode = os.fstat(descriptor).st_mode
    return (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)) and os.get_blocking(descriptor)
