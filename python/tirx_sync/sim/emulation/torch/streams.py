"""torch's classes for streams, events and graphs."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any, ClassVar

from .. import device as simulated
from . import state

# What elapsed_time counts for each launch or op. It is long, so that a benchmark that repeats its
# work to fill a given time stops soon.
_MILLISECONDS_PER_OP = 100.0


class Stream:
    device = state.CUDA
    device_index = 0

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        check_device(device)
        self.priority = priority
        self._stream = state.device.new_stream()

    @classmethod
    def _wrap(cls, stream: simulated.Stream) -> Stream:
        wrapper = cls.__new__(cls)
        wrapper.priority, wrapper._stream = 0, stream
        return wrapper

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    @property
    def cuda_stream(self) -> int:
        return self._stream.handle

    stream_id = native_handle = cuda_stream

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self._stream.wait(stream._stream.record())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        self._stream.synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True

    def is_capturing(self) -> bool:
        return self._stream.capture is not None

    def __enter__(self) -> Stream:
        self._context = stream(self)
        self._context.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.cuda_stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other._stream is self._stream

    def __hash__(self) -> int:
        return hash(self._stream)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device=cuda:0 cuda_stream={self.cuda_stream:#x}>"


class ExternalStream(Stream):
    def __init__(self, stream_ptr: int, device: Any = None) -> None:
        check_device(device)
        self.priority = 0
        self._stream = state.device.stream(int(stream_ptr))


class Event:
    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        if interprocess or external:
            raise state.refusal("an interprocess or external event")
        self._timed = enable_timing
        self._event: simulated.Event | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._event = (stream or current_stream())._stream.record()

    def wait(self, stream: Stream | None = None) -> None:
        if self._event is not None:
            (stream or current_stream())._stream.wait(self._event)

    def synchronize(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: Event) -> float:
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._event is None or end_event._event is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        state.note(
            f"the simulator has no clock; events count {_MILLISECONDS_PER_OP:g} ms for each launch "
            "or torch op"
        )
        return _MILLISECONDS_PER_OP * max(end_event._event.position - self._event.position, 1)


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._graph: simulated.Graph | None = None

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        if self._graph is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self._graph = simulated.Graph(state.device.current)

    def capture_end(self) -> None:
        if self._graph is None or not self._graph.capturing:
            raise RuntimeError("capture_end() was called with no capture under way")
        self._graph.end()

    def replay(self) -> None:
        if self._graph is None or self._graph.capturing:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        self._graph.replay(state.device.current)

    def reset(self) -> None:
        self._graph = None

    def pool(self) -> tuple[int, int]:
        return graph_pool_handle()

    def instantiate(self) -> None:
        """A captured graph is ready as it is."""

    def register_generator_state(self, _generator: object) -> None:
        """Every generator advances at each replay."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise state.refusal(f"CUDAGraph.{name}")


class graph:
    default_capture_stream: ClassVar[Stream | None] = None

    def __init__(
        self,
        cuda_graph: CUDAGraph,
        pool: object = None,
        stream: Stream | None = None,
        capture_error_mode: str = "global",
    ) -> None:
        graph.default_capture_stream = graph.default_capture_stream or Stream()
        self.cuda_graph = cuda_graph
        self.capture_stream = stream or graph.default_capture_stream

    def __enter__(self) -> None:
        state.device.synchronize()
        with contextlib.ExitStack() as stack:
            stack.enter_context(stream(self.capture_stream))
            self.cuda_graph.capture_begin()
            stack.callback(self.cuda_graph.capture_end)
            self._exit = stack.pop_all()

    def __exit__(self, *_error: object) -> None:
        self._exit.close()


def graph_pool_handle() -> tuple[int, int]:
    """Graphs never share memory here, so one pool is like another."""
    return 0, 1


def check_device(device: Any) -> None:
    if device not in (None, -1) and not state.names_gpu(device):
        raise ValueError(f"Expected a cuda device, but got: {device}")


def current_stream(device: Any = None) -> Stream:
    check_device(device)
    return Stream._wrap(state.device.current)


def default_stream(device: Any = None) -> Stream:
    check_device(device)
    return Stream._wrap(state.device.default_stream)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        state.device.current = stream._stream


class stream:
    """``with torch.cuda.stream(s):``, which may be entered more than once."""

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream
        self._previous: list[simulated.Stream] = []

    def __enter__(self) -> None:
        self._previous.append(state.device.current)
        set_stream(self.stream)

    def __exit__(self, *_error: object) -> None:
        state.device.current = self._previous.pop()


def is_current_stream_capturing() -> bool:
    return state.device.current.capture is not None
