"""A message in a queue, a pipe or a socket tells its reader what its sender had waited for.

A message that is still unread tells nothing, and nor does one on another connection.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import stat
import sys
import termios
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core.system import Launches
from .waiting import Waiting

if TYPE_CHECKING:
    from .job import Rank

_OUR_NAME = b"\0tirx-sync-"


class Messages:
    def __init__(self, waiting: Waiting) -> None:
        self._waiting = waiting
        # Each unread message's size, its sender and what that knew. The newest is last.
        self._backlogs: dict[Hashable, list[tuple[int, Rank, Launches]]] = defaultdict(list)

    def add(self, channel: Hashable, size: int) -> None:
        rank = self._waiting.job.rank
        self._backlogs[channel].append((size, rank, rank.host.known()))

    def take(self, channel: Hashable, unread: int, *, peeks: bool = False) -> None:
        """Learn from all before the last ``unread`` units, and with ``peeks`` from one more."""
        with self._waiting.job.runtime.lock:
            backlog, unread = self._backlogs.get(channel, []), unread - peeks
            count = len(backlog)
            while count and backlog[count - 1][0] <= unread:
                count -= 1
                unread -= backlog[count][0]
            for _, sender, known in backlog[:count]:
                self._waiting.publish(channel, sender, known)
            del backlog[:count]
            self._waiting.learn(channel)

    def send(self, descriptor: int, size: int, address: Any = None) -> None:
        """The calling rank is about to write at most ``size`` bytes."""
        if not is_socket(descriptor):
            self.add(file_of(descriptor), size)
            return
        with _socket_of(descriptor) as end, contextlib.suppress(OSError):
            if end.family == socket.AF_UNIX and not end.getsockname():  # Its peer can then tell it.
                end.bind(b"%s%d" % (_OUR_NAME, os.fstat(descriptor).st_ino))
        ends = _Ends.of(descriptor)
        if ends.is_connection and ends.own:
            self.add(ends.route, size)
        if to := _name(address) or ends.peer:
            self._waiting.publish(("to", to))

    def receive(self, descriptor: int, *, peeks: bool = False) -> None:
        """The calling rank has read, or with ``peeks`` it has seen that it can."""
        channel = file_of(descriptor)
        if is_socket(descriptor):
            ends = _Ends.of(descriptor)
            channel = ends.reversed.route
            if not ends.is_connection:
                self._waiting.learn(("to", ends.own))
            if channel not in self._backlogs:  # A server in another process may relay messages.
                self._waiting.learn(("to", ends.peer))
        if channel in self._backlogs:
            unread = fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))
            self.take(channel, int.from_bytes(unread, sys.byteorder), peeks=peeks)


class _Ends(NamedTuple):
    """A socket's name and its peer's: a port, a path, or None."""

    own: Hashable
    peer: Hashable
    is_connection: bool

    @staticmethod
    def of(descriptor: int) -> _Ends:
        own = peer = None
        with _socket_of(descriptor) as end:
            is_connection = end.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) != socket.SOCK_DGRAM
            with contextlib.suppress(OSError):
                own = _name(end.getsockname())
                peer = _name(end.getpeername())
            is_local = end.family == socket.AF_UNIX
        is_pair = is_local and not any(map(_is_given, (own, peer)))
        return _Ends(own, peer, is_connection or is_pair)

    @property
    def reversed(self) -> _Ends:
        return self._replace(own=self.peer, peer=self.own)

    @property
    def route(self) -> Hashable:
        """Of what it sends. A Unix socket's peer may get its name only later."""
        return "from", self.own, self.peer if isinstance(self.own, int) else None


def _name(address: Any) -> Hashable:
    """One host has many addresses, so only the port counts."""
    return (address[1] if isinstance(address, tuple) else address) or None


def _is_given(name: Hashable) -> bool:
    return name is not None and not (isinstance(name, bytes) and name.startswith(_OUR_NAME))


@contextlib.contextmanager
def _socket_of(descriptor: int) -> Iterator[socket.socket]:
    # Without the flag, a default time-out would make the program's socket non-blocking.
    end = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        yield end
    finally:
        end.detach()


def is_socket(descriptor: int) -> bool:
    return stat.S_ISSOCK(os.fstat(descriptor).st_mode)


def file_of(descriptor: int) -> Hashable:
    """A pipe's ends are one file. None if the descriptor has been closed."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def is_open(descriptor: int) -> bool:
    """Whether its other end may be in another program: it is no pipe, and none of a pair."""
    if not is_socket(descriptor):
        return not os.readlink(f"/proc/self/fd/{descriptor}").startswith("pipe:")
    return any(map(_is_given, _Ends.of(descriptor)[:2]))
