"""CUDA graphs: work that is captured from streams, and replayed."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from ...core.host_work import Access, Origin
from .allocator import Pool
from .memory import user_location

if TYPE_CHECKING:
    from .memory import Block
    from .stream import Event, Stream

_UNSUPPORTED = "cudaErrorStreamCaptureUnsupported"
_INVALIDATED = "cudaErrorStreamCaptureInvalidated"
_MESSAGES = {
    _UNSUPPORTED: "operation not permitted when stream is capturing",
    _INVALIDATED: "operation failed due to a previous error during capture",
    "cudaErrorCapturedEvent": "operation not permitted on an event last recorded in a capturing "
    "stream",
    "cudaErrorIllegalState": "the stream is already capturing",
    "cudaErrorInvalidValue": "the event was recorded in a capture that has ended",
    "cudaErrorStreamCaptureImplicit": "operation would make the legacy stream depend on a "
    "capturing blocking stream",
    "cudaErrorStreamCaptureIsolation": "dependency created on uncaptured work in another stream",
    "cudaErrorStreamCaptureMerge": "operation would result in a merge of separate capture "
    "sequences",
    "cudaErrorStreamCaptureUnjoined": "capturing stream has unjoined work",
}
_ids = itertools.count(1)


class CaptureError(RuntimeError):
    """What CUDA refuses around a capture. ``code`` names the ``cudaError_t``."""

    def __init__(self, code: str) -> None:
        super().__init__(f"CUDA error: {_MESSAGES[code]}")
        self.code = code


class CapturedEvent(NamedTuple):
    """``clock`` says how many nodes of each captured stream the event follows."""

    graph: Graph
    node: int
    clock: Counter[Stream]


class Graph:
    """Captures the work of ``origin``, and of each stream that waits for it, until :meth:`end`.

    ``mode`` is ``"global"``, ``"thread_local"`` or ``"relaxed"``. Memory that is allocated during
    the capture lasts as long as the graph, and is reused only through ``pools``, which several
    graphs may share.

    Attributes
    ----------
    streams
        The captured streams, each with its vector clock.
    reuse_nodes
        The nodes of the replay under way that overwrite freed memory. Only its end follows them.
    overlaid
        The blocks of later graphs that lie in memory which this one uses, and then frees.
    """

    def __init__(
        self, origin: Stream, mode: str = "global", pools: dict[Stream, Pool] | None = None
    ) -> None:
        if origin is origin.device.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        if origin.capture is not None:
            raise CaptureError("cudaErrorIllegalState")
        self.id = next(_ids)
        self.device = origin.device
        self.invalidated = False
        self.pools: dict[Stream, Pool] = {} if pools is None else pools
        self.streams: dict[Stream, Counter[Stream]] = {}
        self.reuse_nodes: list[int] = []
        self.overlaid: weakref.WeakKeyDictionary[Block, None] = weakref.WeakKeyDictionary()
        self._origin, self._mode, self._thread = origin, mode, threading.current_thread()
        self._nodes: list[tuple[Stream, Callable[[Stream], object]]] = []
        self._events: dict[int, Event] = {}  # Of the replay under way, by the node that records.
        self._branches: dict[Stream, Stream] = {}  # The stream that replays each captured one.
        self._last_replay: Event | None = None
        self._kept: list[Block] = []
        weakref.finalize(self, origin.runtime.memory.dropped.extend, self._kept).atexit = False
        self.device.host.captures.add(self)
        self._join(origin)

    @property
    def capturing(self) -> bool:
        return self._origin.capture is self

    @property
    def node_count(self) -> int:
        return sum(clock[stream] for stream, clock in self.streams.items())

    def restricts_this_thread(self) -> bool:
        own = self._thread is threading.current_thread()
        return self._mode == "global" or (self._mode == "thread_local" and own)

    def refuse(self, code: str = _UNSUPPORTED) -> NoReturn:
        """As in CUDA, a refusal invalidates the capture, even if the program catches it."""
        self.invalidated |= self.capturing
        raise CaptureError(code)

    def keep(self, block: Block) -> None:
        self._kept.append(block)

    def add(self, stream: Stream, work: Callable[[Stream], object]) -> None:
        self._append(stream, work)
        self.streams[stream][stream] += 1

    def record(self, stream: Stream) -> CapturedEvent:
        node, events = len(self._nodes), self._events
        self._append(stream, lambda on: events.update({node: on.record()}))
        return CapturedEvent(self, node, self.streams[stream].copy())

    def wait(self, stream: Stream, event: CapturedEvent) -> None:
        if not self.capturing:
            raise CaptureError("cudaErrorInvalidValue")
        if stream is stream.device.default_stream:
            self.refuse("cudaErrorStreamCaptureImplicit")
        if stream.capture is None:
            self._join(stream)
        elif stream.capture is not self:
            self.refuse("cudaErrorStreamCaptureMerge")
        node, events = event.node, self._events
        self._append(stream, lambda on: on.wait(events[node]))
        self.streams[stream] |= event.clock

    def end(self) -> None:
        for stream in self.streams:
            stream.capture = None
        self.device.host.captures.discard(self)
        if self.invalidated:
            raise CaptureError(_INVALIDATED)
        joined = self.streams[self._origin]
        if any(joined[stream] < clock[stream] for stream, clock in self.streams.items()):
            self.invalidated = True
            raise CaptureError("cudaErrorStreamCaptureUnjoined")

    def replay(self, stream: Stream) -> None:
        """Each replay follows the one before, on whichever stream that was."""
        if stream.capture is not None:
            stream.capture.refuse()
        if self._last_replay is not None and self._last_replay.stream is not stream:
            stream.wait(self._last_replay)
        self._branches[self._origin] = stream
        for captured, work in self._nodes:
            if captured not in self._branches:
                name = f"a graph's branch from {captured.name}"
                self._branches[captured] = captured.device.new_stream(name=name)
            work(self._branches[captured])
        stream.runtime.system.wait(stream.id, tuple(self.reuse_nodes))
        self.reuse_nodes.clear()
        self._spoil_overlaid(stream)
        self._last_replay = stream.record()

    def _spoil_overlaid(self, stream: Stream) -> None:
        """A replay leaves its temporaries in the later graphs' tensors that share their memory."""
        if not (blocks := [block for block in self.overlaid if not block.freed_at]):
            return
        origin = Origin("the replay of an earlier graph of the same pool", user_location())

        def spoil() -> None:
            for block in blocks:
                block.spoil(origin)

        stream.submit(origin, [Access(block, 0, block.nbytes, write=True) for block in blocks])
        stream.submit(origin, (), spoil)

    def _append(self, stream: Stream, work: Callable[[Stream], object]) -> None:
        if self.invalidated:
            raise CaptureError(_INVALIDATED)
        self._nodes.append((stream, work))

    def _join(self, stream: Stream) -> None:
        stream.capture = self
        self.streams[stream] = Counter()
