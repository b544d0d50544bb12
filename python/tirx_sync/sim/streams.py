"""Streams and events."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .core.arrays import Region
from .core.program import Program
from .core.system import LaunchShape, System
from .report import Report

if TYPE_CHECKING:
    from .machine import Machine


@dataclass(frozen=True)
class Event:
    """A point in a stream, from :meth:`Stream.record`. It happens when all before it has ended."""

    _machine: Machine = field(repr=False)
    _launches: tuple[int, ...] = field(repr=False)

    def synchronize(self) -> Report:
        """Run until the event has happened. See :meth:`Stream.synchronize`."""
        return self._machine._finish(self._launches)


@dataclass(frozen=True)
class Stream:
    """Launches that run in order, on one GPU. See :meth:`Machine.stream`.

    Attributes
    ----------
    gpu
        The GPU that runs them.

    Examples
    --------
    >>> first, second = machine.stream(), machine.stream()
    >>> machine.launch(produce, data, stream=first)
    >>> second.wait(first.record())
    >>> machine.launch(consume, data, out, stream=second)
    >>> second.synchronize().findings
    []
    """

    _machine: Machine = field(repr=False)
    _number: int = field(repr=False)
    gpu: int

    def record(self) -> Event:
        """An event that follows the stream's launches and waits so far."""
        return Event(self._machine, self._system.record(self._number))

    def wait(self, event: Event) -> None:
        """Make the stream's later launches follow ``event``, which may be of another GPU."""
        if not isinstance(event, Event):
            raise TypeError(f"event must come from Stream.record, got {type(event).__name__}")
        if event._machine is not self._machine:
            raise ValueError("the event is of another Machine")
        self._system.wait(self._number, event._launches)

    def synchronize(self) -> Report:
        """Run until the stream's launches have ended, and report on all that ran meanwhile.

        Other streams run too, and may be left unfinished. The host has not waited for them, so
        later launches still race with theirs.
        """
        return self.record().synchronize()

    @property
    def _system(self) -> System:
        return self._machine._system

    def _enqueue(
        self,
        code: Program,
        kernel: str,
        shape: LaunchShape,
        args: Sequence[bytes],
        names: Sequence[Region],
    ) -> None:
        self._system.enqueue(code, kernel, self.gpu, shape, args, self._number, names)
