"""CUDA graphs: work that is captured from streams, and replayed."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .stream import Event, Stream

_ids = itertools.count(1)


class Graph:
    """Captures the work of ``origin``, and of each stream that waits for it, until :meth:`end`.

    ``pool`` keeps what was allocated during the capture.
    """

    def __init__(self, origin: Stream) -> None:
        if origin is origin.device.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        if origin.capture is not None:
            raise RuntimeError("CUDA error: the stream is already capturing")
        self.id = next(_ids)
        self.pool: list[object] = []
        self._origin = origin
        self._nodes: list[tuple[Stream, Callable[[Stream], object]]] = []
        self._events: dict[int, Event] = {}  # Of the replay under way, by the node that records.
        self._branches: dict[Stream, Stream] = {}  # The stream that replays each captured one.
        # For each captured stream, how many pieces of each stream's work it follows.
        self._clocks: dict[Stream, Counter[Stream]] = {}
        self._join(origin)

    def add(self, stream: Stream, work: Callable[[Stream], object]) -> None:
        self._clocks[stream][stream] += 1
        self._nodes.append((stream, work))

    def record(self, stream: Stream) -> Callable[[Stream], None]:
        """Capture an event. Returns the function by which a stream waits for it."""
        node, clock = len(self._nodes), self._clocks[stream].copy()
        self._nodes.append((stream, lambda on: self._events.update({node: on.record()})))

        def wait(waiter: Stream) -> None:
            if not self.capturing or waiter.capture not in (None, self):
                raise RuntimeError("CUDA error: the event was recorded in another capture")
            if waiter.capture is None:
                self._join(waiter)
            self._clocks[waiter] |= clock
            self._nodes.append((waiter, lambda on: on.wait(self._events[node])))

        return wait

    def end(self) -> None:
        for stream in self._clocks:
            stream.capture = None
        joined = self._clocks[self._origin]
        if any(joined[stream] < clock[stream] for stream, clock in self._clocks.items()):
            raise RuntimeError("CUDA error: capturing stream has unjoined work")

    @property
    def capturing(self) -> bool:
        return self._origin.capture is self

    def replay(self, stream: Stream) -> None:
        if stream.capture is not None:
            raise NotImplementedError("replaying a CUDA graph during a capture is not emulated")
        self._branches[self._origin] = stream
        for captured, work in self._nodes:
            if captured not in self._branches:
                self._branches[captured] = stream.device.new_stream()
            work(self._branches[captured])

    def _join(self, stream: Stream) -> None:
        stream.capture = self
        self._clocks[stream] = Counter()
