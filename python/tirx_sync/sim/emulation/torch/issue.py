"""Put an op on its stream. It is computed at once if it can be, or else in its turn."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..device import Access, Origin, Stream, user_location
from . import accesses, capacity, compute, pinned, state, storage, waits_for_gpu
from .copies import Copy, copy_of
from .frozen import Frozen
from .state import Place, tensors_in
from .storage import Allocation, allocation_of
from .traits import UNINITIALIZED, Call


def issue(call: Call, gpu: int) -> Any:
    """The caller holds the runtime's lock."""
    copy = copy_of(call, gpu)
    home = copy.target if copy else None if state.call.place is Place.CPU else gpu
    with capacity.guard(call, home):
        if call.name not in UNINITIALIZED:
            return _enqueue(call, state.stream(gpu), copy, home)
        result = call.op(*call.args, **call.kwargs)
    _poison(_place(call, result, home))
    return result


def resize(call: Call) -> Any:
    """``resize_`` and its like touch no data, unless the storage must grow and so moves."""
    tensor = call["self"]
    if (allocation := allocation_of(tensor)) is None:
        return call.op(*call.args, **call.kwargs)
    shape = call["size"] if call.name == "resize_" else call["the_template"].shape
    nbytes = (tensor.storage_offset() + math.prod(shape)) * tensor.element_size()
    with state.runtime.lock:
        if math.prod(shape) and nbytes > tensor.untyped_storage().nbytes():
            allocation.resize(nbytes)
        return call.op(*call.args, **call.kwargs)


def _enqueue(call: Call, stream: Stream, copy: Copy | None, home: int | None) -> Any:
    origin, runtime = Origin(f"aten::{call.name}", user_location()), stream.runtime
    uploads = waits_for_gpu.uploads(call)
    waits = uploads or (copy.host_waits if copy else waits_for_gpu.downloads(call))
    if stream.capture is not None and (uploads or (copy and copy.is_pageable)):
        raise RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU "
            "tensor is pinned. Please use tensor.pin_memory() or allocate the tensor with "
            "pin_memory=True."
        )
    if copy:
        copy.before(stream)
    else:
        pinned.on_cpu(origin.name, call.operands)
    if waits:
        stream.refuse_in_capture()
    ready = stream.capture is None and stream.advance()
    if waits and not ready:
        runtime.run(stream.queued_work(), order=False)
    result = (_compute_now if ready or waits else _defer)(call, origin, stream, copy, home)
    if copy:
        copy.after(stream, call, result)
    if waits:
        stream.synchronize()
    return result


def _compute_now(
    call: Call, origin: Origin, stream: Stream, copy: Copy | None, home: int | None
) -> Any:
    result = None

    def perform() -> list[Access]:
        nonlocal result
        read = _checked_reads(call, origin)
        result = copy.run(call, origin) if copy else compute.run(call, stream.device)
        return _touched(call, read, _place(call, result, home), copy, result)

    stream.submit(origin, (), perform)
    return result


def _defer(call: Call, origin: Origin, stream: Stream, copy: Copy | None, home: int | None) -> Any:
    """Allocate the results, and leave the rest for later."""
    result = _allocate_results(call)
    made = _place(call, result, home)
    if copy and home is None:
        pinned.pin(result)
    if stream.capture is not None:
        _poison(made)
    frozen = tree_map_only(Tensor, Frozen, (call.args, call.kwargs, result))
    outline = accesses.reads(call, exact=False) + accesses.writes(call, exact=False)
    later = functools.partial(_compute_later, call.op, origin, stream, copy, frozen)
    stream.submit(origin, outline + accesses.whole(made, write=True), later)
    return result


def _compute_later(
    op: Any, origin: Origin, stream: Stream, copy: Copy | None, frozen: Any
) -> list[Access]:
    with state.underneath(), torch.inference_mode(), torch._C._DisableAutocast():
        args, kwargs, result = tree_map_only(Frozen, Frozen.thaw, frozen)
        call = Call(op, args, kwargs)
        read = _checked_reads(call, origin)
        made = [] if call.traits.written else list(tensors_in([result]))
        if copy:
            copy.run(call, origin, result)
        else:
            computed = tensors_in([compute.run(call, stream.device)])
            for kept, new in zip(made, computed, strict=False):
                kept.copy_(new)
        return _touched(call, read, made, copy, result)


def _checked_reads(call: Call, origin: Origin) -> list[Access]:
    read, runtime = accesses.reads(call), state.runtime
    for access in accesses.needs_written(call, read):
        if finding := runtime.memory.check_written(origin, access):
            runtime.report(finding)
    return read


def _touched(
    call: Call, read: list[Access], made: list[Tensor], copy: Copy | None, result: Any
) -> list[Access]:
    """A write stands for a read of the same bytes."""
    written = accesses.writes(call) + accesses.whole(made, write=True)
    covered = set(written)
    only_read = [access for access in read if access._replace(write=True) not in covered]
    return only_read + written + (copy.host_accesses(call, result) if copy else [])


def _place(call: Call, result: Any, gpu: int | None) -> list[Tensor]:
    """Mark the results that have a new storage, and return them."""
    if gpu is None:
        return []
    old = {id(known): known for known in map(storage.storage_of, call.operands)}
    marks = map(allocation_of, call.operands)
    tentative = state.call.place is not Place.GPU and all(m and m.tentative for m in marks)
    made = []
    for tensor in tensors_in([result]):
        if (new := storage.storage_of(tensor)) is None:
            raise state.refusal(f"a CUDA tensor of layout {tensor.layout}")
        if id(new) not in old:
            Allocation(new, gpu).tentative = tentative
            old[id(new)] = new
            made.append(tensor)
    return made


def _poison(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        allocation_of(tensor).block.poison()  # type: ignore[union-attr]


def _allocate_results(call: Call) -> Any:
    """What an op returns, without running it."""
    try:
        results, originals = call.on_twins("meta")
    except NotImplementedError:  # It has no meta kernel. Only ops that wait are shaped by values.
        results, originals = call.on_twins("cpu")

    def allocate(twin: Tensor) -> Tensor:
        if (original := originals.get(id(twin))) is None:
            return torch.empty_strided(
                twin.shape, twin.stride(), dtype=twin.dtype, device=state.CPU
            )
        if original.shape == twin.shape:
            return original
        return resize(Call(torch.ops.aten.resize_.default, (original, twin.shape), {}))

    return tree_map_only(Tensor, allocate, results)
