"""Each ATen op: where it runs, in stream order, and what it reads and writes."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..device import Origin, Stream, user_location
from . import compute, pinned, state, storage
from .state import Place, tensors_in
from .storage import Allocation, allocation_of

aten = torch.ops.aten

_UNINITIALIZED = frozenset(
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided".split()
)
_READ_NO_DATA = _UNINITIALIZED | frozenset(
    "full_like ones_like zeros_like rand_like randn_like randint_like new_full new_ones new_zeros"
    .split()
)  # fmt: skip
_METADATA = frozenset("_unsafe_view is_same_size is_set_to unsafe_split".split())
_INDEXING = frozenset("index index_put index_put_ _index_put_impl_".split())
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NO_DISPATCH = torch._C._disabled_torch_dispatch_impl
_RESIZING = frozenset(("resize_", "resize_as_"))


@dataclass(frozen=True)
class _Traits:
    name: str
    written: tuple[tuple[int, str], ...]  # The position and the name of each argument it changes.
    custom: bool
    composite: bool  # It is only other ops. Autograd takes it apart, except where that is off.
    metadata: bool  # It touches no data.
    synchronizes: bool  # The host needs its result to go on.

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        given = (args[i] if i < len(args) else kwargs.get(name) for i, name in self.written)
        # In training, batch norm updates its running statistics, though its schema does not say so.
        statistics = args[3:5] if self.name == "native_batch_norm" and args[5] else ()
        return list(tensors_in((*given, *statistics)))


@functools.cache
def _traits(op: Any) -> _Traits:
    name, tags = op._schema.name.partition("::")[2], op.tags
    written = tuple(
        (index, argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    reshapes = torch.Tag.inplace_view in tags and name not in _RESIZING
    dynamic = torch.Tag.dynamic_output_shape in tags and name not in _INDEXING
    has_kernel = functools.partial(_has_kernel, op)
    return _Traits(
        name=name,
        written=written,
        custom=is_custom(op),
        composite=has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"),
        metadata=op.is_view or reshapes or name in _METADATA or op.namespace == "prim",
        synchronizes=dynamic or torch.Tag.data_dependent_output in tags,
    )


def _has_kernel(op: Any, key: str) -> bool:
    known = torch._C._dispatch_has_kernel(op.name())
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def is_custom(op: Any) -> bool:
    """Whether a program or a library defined the op, whose code may then launch kernels."""
    return op.namespace not in ("aten", "prim", "prims", "profiler", "c10d", "quantized")


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first op would import torch's compiler, which takes seconds.

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if state.is_tracing():
            with torch._C.DisableTorchFunction():
                return op(*args, **(kwargs or {}))
        if any(kind.__torch_dispatch__ is not _NO_DISPATCH for kind in types):
            return NotImplemented  # A tensor subclass goes first, and its own ops come back here.
        kwargs, traits = kwargs or {}, _traits(op)
        operands = list(tensors_in((*args, *kwargs.values())))
        if traits.custom:
            return self._call_custom(op, args, kwargs, operands)
        with torch._C.DisableTorchFunction():
            if traits.composite:
                with self:
                    return op._op_dk(_COMPOSITE, *args, **kwargs)
            if op is aten.lift_fresh.default:  # A tensor that torch has just made from a list.
                if state.call.place is Place.LIKELY_GPU and allocation_of(args[0]) is None:
                    Allocation(args[0].untyped_storage()).tentative = True
            elif not traits.metadata and _involves_gpu(traits, args, kwargs, operands):
                with state.device.lock:
                    return _issue(op, args, kwargs, operands)
            elif not traits.metadata and traits.name not in _READ_NO_DATA:
                targets = traits.targets(args, kwargs)
                written = set(map(id, targets))
                sources = (tensor for tensor in operands if id(tensor) not in written)
                pinned.check(f"aten::{traits.name}", targets, write=True)
                pinned.check(f"aten::{traits.name}", sources, write=False)
            return op(*args, **kwargs)

    def _call_custom(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[torch.Tensor]
    ) -> Any:
        """Call the op's implementation for its device as the program's own code."""
        from .calls import as_program

        devices = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.device)]
        if any(map(allocation_of, operands)) or any(map(state.names_gpu, devices)):
            key = torch._C.DispatchKey.CUDA
        elif any(tensor.is_meta for tensor in operands):
            key = torch._C.DispatchKey.Meta
        else:
            key = torch._C.DispatchKey.CPU
        with self, as_program():
            return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def _involves_gpu(
    traits: _Traits, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[torch.Tensor]
) -> bool:
    """Settles where the tentative operands are, and refuses operands on two devices."""
    place = state.call.place
    if place is Place.GPU and traits.name in _READ_NO_DATA:
        return True  # Even with a meta tensor for a pattern, as in Module.to_empty.
    if any(t.is_meta for t in operands) or kwargs.get("device", state.CPU) not in (state.CPU, None):
        return False
    marked = [(tensor, allocation_of(tensor)) for tensor in operands]
    on_cpu = [tensor for tensor, allocation in marked if allocation is None]
    if not any(allocation and not allocation.tentative for _, allocation in marked):
        if on_cpu and place is not Place.GPU:
            for tensor in operands:
                storage.disown(tensor)
            return False
        return place in (Place.GPU, Place.LIKELY_GPU) or bool(operands)
    for _, allocation in marked:
        if allocation is not None:
            allocation.tentative = False
    if traits.name != "copy_":
        allowed = list(tensors_in(args[1])) if traits.name in _INDEXING else []
        targets = traits.targets(args, kwargs)
        for tensor in on_cpu:
            scalar = tensor.ndim == 0 and not any(tensor is target for target in targets)
            if not scalar and not any(tensor is index for index in allowed):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, cuda:0 and cpu! (in aten::{traits.name})"
                )
    return True


def _issue(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[torch.Tensor]
) -> Any:
    stream, traits, place = state.device.current, _traits(op), state.call.place
    allocations = list(map(allocation_of, operands))
    tentative = place is not Place.GPU and all(a and a.tentative for a in allocations)
    waits = _host_waits(traits, args, kwargs, allocations)
    if waits:
        stream.refuse_in_capture()
    if traits.name in _UNINITIALIZED:
        result = op(*args, **kwargs)
    elif stream.capture is None:
        stream.advance()
        result = compute.run(op, args, kwargs)
    else:
        result = _allocate_results(op, args, kwargs, operands)
    made = [] if place is Place.CPU else _place_on_gpu(result, operands, tentative)
    if traits.name in _UNINITIALIZED or stream.capture is not None:
        for tensor in made:
            allocation_of(tensor).poison()  # type: ignore[union-attr]
    if traits.name not in _UNINITIALIZED:
        origin = Origin(f"aten::{traits.name}", user_location())
        if stream.capture is None:
            _declare(stream, origin, traits, operands, traits.targets(args, kwargs) + made)
            _start_host_copy(stream, origin, traits, args, kwargs, result)
        else:
            frozen = tree_map_only(torch.Tensor, _freeze, (args, kwargs, result))
            stream.capture.add(stream, functools.partial(_replay, origin, op, *frozen))
    if waits:
        stream.synchronize()
    return result


def _host_waits(
    traits: _Traits, args: tuple[Any, ...], kwargs: dict[str, Any], allocations: list[Any]
) -> bool:
    """Whether the op ends in a ``cudaStreamSynchronize``."""
    if traits.name == "copy_":
        target, source = allocations
        if (target is None) == (source is None) or (source is None and args[1].ndim == 0):
            return False
        return not _is_non_blocking(args, kwargs) or (
            target is None and not storage.is_pinned(args[0])
        )
    if traits.name == "_to_copy":
        leaves = state.call.place is (Place.CPU if allocations[0] else Place.GPU)
        return leaves and not _is_non_blocking(args, kwargs)
    if traits.name == "index":
        return any(index.dtype is torch.bool for index in tensors_in(args[1]))
    return traits.synchronizes and kwargs.get("output_size") is None


def _is_non_blocking(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return args[2] if len(args) > 2 else kwargs.get("non_blocking", False)


def _start_host_copy(
    stream: Stream, origin: Origin, traits: _Traits, args: Any, kwargs: dict[str, Any], result: Any
) -> None:
    if traits.name not in ("copy_", "_to_copy") or not _is_non_blocking(args, kwargs):
        return
    source = args[traits.name == "copy_"]
    if source.dtype != result.dtype:  # torch may convert it on the CPU, in a temporary.
        return
    if storage.is_pinned(source):
        pinned.start_copy(stream, origin, source, write=False)
    elif allocation_of(result) is None and (traits.name == "_to_copy" or storage.is_pinned(result)):
        pinned.start_copy(stream, origin, result, write=True)


def _place_on_gpu(result: Any, operands: list[torch.Tensor], tentative: bool) -> list[torch.Tensor]:
    """Mark the results that have a new storage, and return them."""
    old = [storage.storage_of(tensor) for tensor in operands]
    made = []
    for tensor in tensors_in([result]):
        if (new := storage.storage_of(tensor)) is None:
            raise state.refusal(f"a CUDA tensor of layout {tensor.layout}")
        if not any(new is known for known in old):
            Allocation(new).tentative = tentative
            old.append(new)
            made.append(tensor)
    return made


def _declare(
    stream: Stream,
    origin: Origin,
    traits: _Traits,
    operands: Iterable[torch.Tensor],
    written: Iterable[torch.Tensor],
) -> None:
    accesses = []
    read = () if traits.name in _READ_NO_DATA else operands
    for tensors, write in (read, False), (written, True):
        for tensor in tensors:
            if (allocation := allocation_of(tensor)) is None or not tensor.numel():
                continue
            if write:
                allocation.written(tensor)
            accesses.append((allocation, storage.access_of(tensor, write=write)))
    stream.computed(origin, accesses)


def _allocate_results(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[torch.Tensor]
) -> Any:
    """What an op returns during a capture, in which it does not run."""
    twins = {id(tensor): _empty_like(tensor, "meta") for tensor in operands}
    originals = {id(twins[id(tensor)]): tensor for tensor in operands}
    meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda t: twins[id(t)], (args, kwargs))
    if any(argument.name == "device" for argument in op._schema.arguments):
        meta_kwargs["device"] = torch.device("meta")

    def allocate(twin: torch.Tensor) -> torch.Tensor:
        if (original := originals.get(id(twin))) is None:
            return _empty_like(twin, "cpu")
        return original if original.shape == twin.shape else original.resize_(twin.shape)

    return tree_map_only(torch.Tensor, allocate, op(*meta_args, **meta_kwargs))


def _empty_like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _freeze(tensor: torch.Tensor) -> torch.Tensor:
    """What a graph keeps: the memory of a tensor as it is laid out now, or a scalar's value."""
    if tensor.ndim == 0 and allocation_of(tensor) is None and not storage.is_pinned(tensor):
        return tensor.clone()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    frozen = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage(), *layout)
    torch._C._set_conj(frozen, tensor.is_conj())
    torch._C._set_neg(frozen, tensor.is_neg())
    return frozen


def _replay(
    origin: Origin, op: Any, args: Any, kwargs: dict[str, Any], result: Any, stream: Stream
) -> None:
    traits, results = _traits(op), list(tensors_in([result]))
    with state.device.lock, state.underneath(), torch.inference_mode():
        stream.advance()
        computed = tensors_in([compute.run(op, args, kwargs)])
        if not traits.written:
            for kept, new in zip(results, computed, strict=False):
                kept.copy_(new)
        operands = tensors_in((*args, *kwargs.values()))
        _declare(stream, origin, traits, operands, traits.targets(args, kwargs) + results)
        _start_host_copy(stream, origin, traits, args, kwargs, result)
