"""``copy_`` and ``_to_copy`` from one device to another."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..device import Access, Origin, Stream
from . import pinned, state
from .state import Place
from .storage import gpu_of
from .traits import Call

_POISON = 0xFF


@dataclass(frozen=True)
class Copy:
    """``source`` and ``target`` are GPUs, or None for the CPU."""

    source: int | None
    target: int | None
    non_blocking: bool
    is_pinned: bool  # Its side on the CPU, if it has one.

    @property
    def between_gpus(self) -> bool:
        return self.source is not None and self.target is not None

    @property
    def is_pageable(self) -> bool:
        return not (self.between_gpus or self.is_pinned)

    @property
    def host_waits(self) -> bool:
        """CUDA stages a pageable source before it returns, and waits for a pageable target."""
        if self.between_gpus:
            return False
        return not self.non_blocking or (self.target is None and not self.is_pinned)

    @property
    def outlasts_call(self) -> bool:
        """Whether it uses the host's memory after the call has returned."""
        return self.non_blocking and self.is_pinned

    def before(self, stream: Stream) -> None:
        if self.target is not None and self.between_gpus:
            stream.wait(state.stream(self.target).record())

    def after(self, stream: Stream, call: Call, result: Tensor) -> None:
        if self.target is not None and self.between_gpus:
            state.stream(self.target).wait(stream.record())
        elif self.outlasts_call:
            stream.when_awaited(pinned.completion(self._on_host(call, result)))

    def run(self, call: Call, origin: Origin, target: Tensor | None = None) -> Tensor:
        """Move the bytes. ``target`` is the result of ``_to_copy``, if it is allocated."""
        source = _source(call)
        target = call["self"] if call.name == "copy_" else target
        if self.is_pinned and self.source is None:
            pinned.before_copy(source)
            if self.non_blocking:
                pinned.sent(source, origin)
        elif self.is_pinned:
            return self._run_into_pinned(call, source, target)
        return call.op(*call.args, **call.kwargs) if target is None else target.copy_(source)

    def host_accesses(self, call: Call, result: Tensor) -> list[Access]:
        if not self.is_pinned:
            return []
        return [pinned.access_of(self._on_host(call, result), write=self.target is None)]

    def _run_into_pinned(self, call: Call, source: Tensor, target: Tensor | None) -> Tensor:
        if target is None:
            target = pinned.pin(call.op(*call.args, **call.kwargs))
            _make_stale(target)
        pinned.overwriting(target)
        if self.non_blocking:
            pinned.receive(target, torch.empty_like(target).copy_(source))
            return target
        pinned.before_copy(target)
        return target.copy_(source)

    def _on_host(self, call: Call, result: Tensor) -> Tensor:
        return result if self.target is None else _source(call)


def copy_of(call: Call, gpu: int) -> Copy | None:
    """None unless the op, which runs on ``gpu``, is a copy from one device to another."""
    if call.name == "copy_":
        target = gpu_of(call["self"])
    elif call.name == "_to_copy":
        target = {Place.CPU: None, Place.GPU: state.call.gpu}.get(state.call.place, gpu)
    else:
        return None
    source, non_blocking = gpu_of(_source(call)), bool(call["non_blocking"])
    if source == target:
        return None
    if source is None:
        is_pinned = pinned.is_pinned(_source(call))
    elif target is None:  # torch pins the result of a non_blocking `to`.
        is_pinned = pinned.is_pinned(call["self"]) if call.name == "copy_" else non_blocking
    else:
        is_pinned = False
    return Copy(source, target, non_blocking, is_pinned)


def _make_stale(result: Tensor) -> None:
    """Until the host waits, no item has its value. Poison could pass for True, or for -1."""
    if result.is_floating_point() or result.is_complex():
        result.untyped_storage().fill_(_POISON)
    else:
        data = torch.empty(0, dtype=torch.uint8).set_(result.untyped_storage())
        (result if result.dtype is torch.bool else data).bitwise_not_()


def _source(call: Call) -> Tensor:
    return call["src" if call.name == "copy_" else "self"]
