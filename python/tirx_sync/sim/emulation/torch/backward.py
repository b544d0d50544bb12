"""The streams of a backward pass: each node runs on those that were current in its forward.

As in torch's engine for CUDA, a node waits for the nodes that make its gradients, and the caller's
streams wait for the whole pass.
"""

from __future__ import annotations

import bisect
import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..device import Event, Stream
from . import state

Streams = tuple[Stream, ...]
"""The current stream of each GPU."""


class _Thread(threading.local):
    def __init__(self) -> None:
        # From which of autograd's sequence numbers on each set of streams was current.
        self.numbers: list[int] = []
        self.streams: list[Streams] = []
        self.passes: list[_Pass | None] = []


_thread = _Thread()


def _current() -> Streams:
    return tuple(device.current for device in state.runtime.devices)


def note_switch() -> None:
    """The thread has changed a current stream."""
    number = torch._C._autograd._get_sequence_nr()
    if _thread.numbers[-1:] == [number]:
        del _thread.numbers[-1], _thread.streams[-1]
    _thread.numbers.append(number)
    _thread.streams.append(_current())


def follow() -> None:
    """Call before anything uses a current stream. No hook of a node precedes its tensors' hooks."""
    if _thread.passes and (active := _thread.passes[-1]):
        active.enter(torch._C._current_autograd_node())


@contextlib.contextmanager
def on_forward_streams(outputs: Iterable[Any]) -> Iterator[None]:
    """Around the engine's run from ``outputs``, which are tensors or gradient edges."""
    follow()
    with torch._C.DisableTorchFunction():
        roots = [getattr(output, "node", None) or output.grad_fn for output in outputs]
    roots, caller = list(filter(None, roots)), _current()
    streams = _forward_streams(roots) if _thread.numbers else {}
    is_plain = all(each == caller for each in streams.values())
    active = None if is_plain else _Pass(streams, roots)
    cached = state.call.cached
    # The engine calls record_stream on the gradients that it hands from stream to stream.
    state.call.cached = cached and is_plain
    _thread.passes.append(active)
    try:
        yield
    finally:
        _thread.passes.pop()
        state.call.cached = cached
        if active:
            active.close()


def _forward_streams(roots: list[Any]) -> dict[Any, Streams]:
    numbers = {root: root._sequence_nr() for root in roots}
    pending = list(numbers)
    while pending:
        node = pending.pop()
        for successor in _successors(node):
            if successor not in numbers:
                numbers[successor] = successor._sequence_nr()
                pending.append(successor)
            if hasattr(successor, "variable"):  # A leaf's node is made at the leaf's first use.
                numbers[successor] = min(numbers[successor], numbers[node])
    history = [tuple(d.default_stream for d in state.runtime.devices), *_thread.streams]
    return {node: history[bisect.bisect_right(_thread.numbers, n)] for node, n in numbers.items()}


def _successors(node: Any) -> list[Any]:
    return [successor for successor, _ in node.next_functions if successor is not None]


class _Pass:
    """The node None stands for the caller."""

    def __init__(self, streams: dict[Any, Streams], roots: list[Any]) -> None:
        self._streams = {**streams, None: _current()}
        self._roots = roots
        per_gpu = zip(*self._streams.values(), strict=True)
        self._gpus = [gpu for gpu, used in enumerate(per_gpu) if len(set(used)) > 1]
        self._inputs: dict[Any, dict[Stream, Event]] = defaultdict(dict)  # What each node awaits.
        self._node: Any = None
        self._hooks = [node.register_prehook(lambda _: follow()) for node in streams]
        self._hooks += [
            node.register_hook(self._before_sums) for node in streams if _successors(node)
        ]

    def enter(self, node: Any) -> None:
        node = node if node in self._streams else None
        if node is self._node:
            return
        consumers = self._roots if self._node is None else [*_successors(self._node), None]
        for gpu in self._gpus:
            event = state.stream(gpu).record()
            for consumer in consumers:
                self._inputs[consumer][event.stream] = event
        self._node = node
        for stream in self._streams[node]:
            stream.device.current = stream
        note_switch()
        self._await_inputs(node)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.enter(None)

    def _before_sums(self, *_gradients: object) -> None:
        """The engine now adds this node's gradients to those that other nodes have made."""
        for successor in _successors(self._node):
            self._await_inputs(successor)

    def _await_inputs(self, node: Any) -> None:
        for producer, event in self._inputs[node].items():
            if producer.device.current is not producer:
                producer.device.current.wait(event)
