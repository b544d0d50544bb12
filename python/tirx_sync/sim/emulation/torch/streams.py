"""torch's classes for streams, events and graphs."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from .. import device as simulated
from . import backward, state
from .state import require_gpu

_CUDA = 1  # torch's DeviceType.
_AnyStream: Any = torch.Stream
# torch hands out this many streams in turn. Here only those that the program has dropped come back.
_POOL_SIZE = 32
_dropped: dict[simulated.Device, deque[simulated.Stream]] = defaultdict(deque)


class Stream(_AnyStream):
    """Its ``stream_id`` is the simulated stream's handle."""

    _stream: simulated.Stream
    _on_drop: Callable[..., object] = lambda _self: None

    def __new__(cls, device: Any = None, priority: int = 0, **ids: int) -> Stream:
        if "stream_id" in ids:
            return cls._wrap(state.runtime.stream(ids["stream_id"], ids["device_index"]))
        on = state.runtime.devices[require_gpu(device)]
        dropped = _dropped[on]
        reusable = len(dropped) > _POOL_SIZE and dropped[0].capture is None
        made = cls._wrap(dropped.popleft() if reusable else on.new_stream(), priority)
        made._on_drop = functools.partial(dropped.append, made._stream)
        return made

    def __del__(self) -> None:
        self._on_drop()

    @classmethod
    def _wrap(cls, stream: simulated.Stream, priority: int = 0) -> Stream:
        ids = {"stream_id": stream.handle, "device_index": stream.device.index}
        wrapper = _AnyStream.__new__(cls, **ids, device_type=_CUDA)
        wrapper.priority, wrapper._stream = priority, stream
        wrapper._context = StreamContext(stream)
        return wrapper

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    @property
    def cuda_stream(self) -> int:
        return self._stream.handle

    native_handle = cuda_stream

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self._stream.wait(simulated_stream(stream).record())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        self._stream.synchronize()

    def query(self) -> bool:
        return self._stream.query()

    def is_capturing(self) -> bool:
        return self._stream.capture is not None

    def __enter__(self) -> Stream:
        self._context.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.cuda_stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class ExternalStream(Stream):
    def __new__(cls, stream_ptr: int, device: Any = None) -> Any:
        return cls._wrap(state.runtime.stream(int(stream_ptr), require_gpu(device)))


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

    @property
    def device(self) -> torch.device | None:
        return self._event and state.device(self._event.stream.device.index)

    def record(self, stream: Stream | None = None) -> None:
        on = simulated_stream(stream or current_stream())
        if self._event is not None and self._event.stream.device.index != on.device.index:
            raise RuntimeError(
                f"Event device {self._event.stream.device.index} does not match recording stream's "
                f"device {on.device.index}."
            )
        self._event = on.record()

    def wait(self, stream: Stream | None = None) -> None:
        if self._event is not None:
            simulated_stream(stream or current_stream()).wait(self._event)

    def synchronize(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def query(self) -> bool:
        return self._event is None or self._event.query()

    def elapsed_time(self, end_event: Event) -> float:
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._event is None or end_event._event is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self._event.awaited and end_event._event.awaited):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return self._event.milliseconds_to(end_event._event)


def for_any_device(stock: type, ours: Callable[..., Any]) -> type:
    """A stand-in for ``torch.Stream`` or ``torch.Event``, which take a device of any kind."""

    class Type(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return cls.__subclasscheck__(type(value))

        def __subclasscheck__(cls, other: type) -> bool:
            return any(
                base in other.__mro__ for base in ((stock, ours) if cls is stand_in else [cls])
            )

    def make(device: Any = None, *args: Any, **kwargs: Any) -> Any:
        if device is not None and state.gpu_named(device) is None:
            return stock(device, *args, **kwargs)
        return ours(device, *args, **kwargs) if ours is Stream else ours(*args, **kwargs)

    stand_in = Type(stock.__name__, (stock,), {"__module__": "torch"})
    return stand_in


class _Pools(dict[simulated.Stream, Any]):
    """The free lists of the graphs that share a handle. They last as long as one of those."""


_pools: weakref.WeakValueDictionary[object, _Pools] = weakref.WeakValueDictionary()
_pool_numbers = itertools.count(1)


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._graph: simulated.Graph | None = None
        self._pool: Any = None

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        if self._graph is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self._pool = pool or graph_pool_handle()
        pools = _pools.setdefault(self._pool, _Pools())
        self._graph = simulated.Graph(state.runtime.current, capture_error_mode, pools)

    def capture_end(self) -> None:
        if self._graph is None or not self._graph.capturing:
            raise RuntimeError("capture_end() was called with no capture under way")
        self._graph.end()

    def replay(self) -> None:
        if self._graph is None or self._graph.capturing or self._graph.invalidated:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if is_current_stream_capturing():
            raise RuntimeError("Cannot prepare for replay during capturing stage.")
        self._graph.replay(state.stream(self._graph.device.index))

    def reset(self) -> None:
        self._graph = None

    def pool(self) -> tuple[int, int]:
        if self._graph is None:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool

    def instantiate(self) -> None:
        """A captured graph is ready as it is."""

    def register_generator_state(self, _generator: object) -> None:
        """Every generator advances at each replay."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise state.refusal(f"CUDAGraph.{name}")


_capture_streams: dict[simulated.Device, Stream] = {}


class graph:
    def __init__(
        self,
        cuda_graph: CUDAGraph,
        pool: object = None,
        stream: Stream | None = None,
        capture_error_mode: str = "global",
    ) -> None:
        device = state.runtime.device
        if stream is None and device not in _capture_streams:
            _capture_streams[device] = Stream._wrap(device.new_stream(name="the capture stream"))
        self.cuda_graph, self.pool = cuda_graph, pool
        self.capture_stream = stream or _capture_streams[device]
        self.capture_error_mode = capture_error_mode

    def __enter__(self) -> None:
        state.runtime.synchronize()
        with contextlib.ExitStack() as stack:
            stack.enter_context(StreamContext(self.capture_stream))
            self.cuda_graph.capture_begin(self.pool, self.capture_error_mode)
            stack.callback(self.cuda_graph.capture_end)
            self._exit = stack.pop_all()

    def __exit__(self, *_error: object) -> None:
        self._exit.close()


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pool_numbers)


def simulated_stream(stream: Any) -> simulated.Stream:
    """Also for a stream that has come back from torch's C++, as a plain ``torch.Stream``."""
    if isinstance(stream, Stream):
        return stream._stream
    return state.runtime.stream(stream.stream_id, stream.device_index)


def current_stream(device: Any = None) -> Stream:
    backward.follow()
    return Stream._wrap(state.stream(require_gpu(device)))


def default_stream(device: Any = None) -> Stream:
    return Stream._wrap(state.runtime.devices[require_gpu(device)].default_stream)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        _switch(simulated_stream(stream))


def _switch(stream: simulated.Stream) -> None:
    """A stream's device becomes current with it."""
    backward.follow()
    state.runtime.select(stream.device.index)
    stream.device.current = stream
    backward.note_switch()


class StreamContext:
    """``with torch.cuda.stream(s):``, which may be entered again from within itself."""

    def __init__(self, stream: Stream | simulated.Stream | None) -> None:
        self.stream = stream
        self._previous: list[tuple[simulated.Stream, int]] = []

    def __enter__(self) -> None:
        if (stream := self.stream) is not None:
            backward.follow()
            stream = stream if isinstance(stream, simulated.Stream) else simulated_stream(stream)
            self._previous.append((stream.device.current, state.runtime.thread.gpu))
            _switch(stream)

    def __exit__(self, *_error: object) -> None:
        if self.stream is not None:
            stream, gpu = self._previous.pop()
            _switch(stream)
            state.runtime.select(gpu)


def is_current_stream_capturing() -> bool:
    return state.runtime.current.capture is not None
