"""Pinned memory, which a ``non_blocking`` copy may use until the host has waited for it.

The race detector sees torch's own accesses on the CPU. It cannot see NumPy's, so a copy's result
arrives only when the host waits, and a copy's source is then compared with what was sent.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .... import rules
from ..device import Access, Block, Origin, user_location
from . import state
from .storage import name_here, pattern_of, storage_of

_MARK = "_tirx_sync_pinned"


class _Pinned:
    """The copies under way in one storage, by their patterns, in the order of their starts."""

    def __init__(self, nbytes: int) -> None:
        self.block = Block(state.runtime.memory, 0, 0, nbytes, name_here())
        self.arriving: dict[object, tuple[Tensor, Tensor]] = {}  # The target and its new bytes.
        self.leaving: dict[object, tuple[Tensor, Tensor, Origin]] = {}  # The source and a snapshot.

    def deliver(self, last: object = None) -> None:
        """Write out the results up to the pattern ``last``, or all of them."""
        while self.arriving and (last is None or last in self.arriving):
            target, data = self.arriving.pop(next(iter(self.arriving)))
            target.copy_(data)

    def compare(self, pattern: object) -> None:
        if pattern in self.leaving:
            source, sent, origin = self.leaving.pop(pattern)
            if not torch.equal(source, sent):
                message = (
                    f"the CPU changed {self.block.name()} while the non_blocking copy "
                    f"{origin.name} may still have been reading it"
                )
                fix = "Synchronize the copy's stream, or an event recorded after the copy, first."
                state.runtime.report(rules.finding("data-race", message, origin.location, fix=fix))

    def complete(self, pattern: object) -> None:
        with state.underneath(), torch.inference_mode():
            self.compare(pattern)
            self.deliver(pattern)


def pin(tensor: Tensor) -> Tensor:
    storage: Any = storage_of(tensor)
    if not hasattr(storage, _MARK):
        setattr(storage, _MARK, _Pinned(storage.nbytes()))
    return tensor


def is_pinned(tensor: Tensor) -> bool:
    return hasattr(storage_of(tensor), _MARK)


def access_of(tensor: Tensor, *, write: bool) -> Access:
    return Access(_pinned(tensor).block, *pattern_of(tensor), write)


def on_cpu(name: str, reads: Iterable[Tensor], writes: Iterable[Tensor] = ()) -> None:
    """The CPU is about to access these tensors, of which some may be pinned."""
    accesses = []
    with torch._C.DisableTorchFunction():
        for tensors, write in (reads, False), (writes, True):
            for tensor in filter(is_pinned, tensors):
                accesses.append(access_of(tensor, write=write))
                if write:  # The detector reports it, at the better line.
                    _pinned(tensor).leaving.clear()
    if accesses:
        state.runtime.host.access(Origin(name, user_location()), accesses)


def before_copy(tensor: Tensor) -> None:
    """A GPU, unlike the host, finds what the earlier copies of its stream have written."""
    _pinned(tensor).deliver()


def sent(source: Tensor, origin: Origin) -> None:
    """A ``non_blocking`` copy has read ``source``."""
    pinned, data = _pinned(source), _bytes(source)
    pinned.compare(pattern := pattern_of(source))
    pinned.leaving[pattern] = data, data.clone(), origin


def overwriting(target: Tensor) -> None:
    _pinned(target).leaving.clear()


def receive(target: Tensor, result: Tensor) -> None:
    """A ``non_blocking`` copy has made ``result``, which reaches ``target`` when the host waits."""
    arriving, pattern = _pinned(target).arriving, pattern_of(target)
    arriving.pop(pattern, None)
    arriving[pattern] = _bytes(target), _bytes(result)


def completion(tensor: Tensor) -> Callable[[], None]:
    """What to call when the host has waited for a ``non_blocking`` copy of ``tensor``."""
    return functools.partial(_pinned(tensor).complete, pattern_of(tensor))


def _pinned(tensor: Tensor) -> _Pinned:
    return getattr(storage_of(tensor), _MARK)


def _bytes(tensor: Tensor) -> Tensor:
    offset, item, shape, strides = pattern_of(tensor)
    data = torch.empty(0, dtype=torch.uint8)
    return data.set_(tensor.untyped_storage(), offset, (*shape, item), (*strides, 1))
