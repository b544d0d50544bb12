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


class _History:
    """From which of autograd's sequence numbers on each set of streams was current in a thread."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.streams: list[Streams] = []

    def at(self, number: int) -> Streams:
        if index := bisect.bisect_right(self.numbers, number):
            return self.streams[index - 1]
        return tuple(device.default_stream for device in state.runtime.devices)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.history = _History()
        self.passes: list[_Pass | None] = []


_thread = _Thread()
_MARK = "_tirx_sync_history"
next_number = torch._C._autograd._get_sequence_nr


def install() -> None:
    """The node of a custom function is its context, which no call of torch's returns."""
    torch.autograd.function.BackwardCFunction.__init__ = lambda node: setattr(
        node, _MARK, _thread.history
    )


def claim(results: Iterable[torch.Tensor], first: int) -> None:
    """Each thread numbers its own nodes, so mark those that this one has made from ``first`` on."""
    if next_number() > first:
        with torch._C.DisableTorchFunction():
            for node in filter(None, (result.grad_fn for result in results)):
                node.metadata.setdefault(_MARK, _thread.history)


def _current() -> Streams:
    return tuple(device.current for device in state.runtime.devices)


def note_switch() -> None:
    """The thread has changed a current stream."""
    history, number = _thread.history, next_number()
    if history.numbers[-1:] == [number]:
        del history.numbers[-1], history.streams[-1]
    history.streams.append(_current())
    history.numbers.append(number)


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
    streams = _forward_streams(roots) if state.runtime.system.has_side_streams else {}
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
    made = {root: _origin(root, _thread.history) for root in roots}
    pending = list(made)
    while pending:
        node = pending.pop()
        for successor in _successors(node):
            if successor not in made:
                made[successor] = _origin(successor, made[node][1])
                pending.append(successor)
            # A leaf's node is made at the leaf's first use.
            if hasattr(successor, "variable") and made[node][0] < made[successor][0]:
                made[successor] = made[node]
    return {node: history.at(number) for node, (number, history) in made.items()}


def _origin(node: Any, consumers: _History) -> tuple[int, _History]:
    """A node with no mark was made inside a call, by the thread that made its consumer."""
    return node._sequence_nr(), getattr(node, _MARK, None) or node.metadata.get(_MARK, consumers)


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
