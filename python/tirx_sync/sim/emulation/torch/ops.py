"""Each ATen op: on which device it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import backward, issue, pinned, state, storage
from .calls import as_program
from .state import Place, tensors_in
from .storage import Allocation, allocation_of
from .traits import INDEXING, READ_NO_DATA, RESIZING, Call, traits_of

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ONE_BY_ONE = torch._C.DispatchKey.CompositeExplicitAutograd  # Of a foreach op.
_ZEROS_WITHOUT_MEMORY = torch.ops.aten._efficientzerotensor.default  # A constant's tangent.
_NO_DISPATCH = torch._C._disabled_torch_dispatch_impl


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
        backward.follow()
        if op is _ZEROS_WITHOUT_MEMORY and state.call.place in (Place.GPU, Place.LIKELY_GPU):
            op = torch.ops.aten.zeros.default
        kwargs, traits = kwargs or {}, traits_of(op)
        if traits.custom:
            return self._call_custom(Call(op, args, kwargs))
        with torch._C.DisableTorchFunction():
            if traits.composite:
                with self:
                    return op._op_dk(_COMPOSITE, *args, **kwargs)
            if op is torch.ops.aten.lift_fresh.default:  # torch has just made it from a list.
                if state.call.place is Place.LIKELY_GPU and allocation_of(args[0]) is None:
                    made = Allocation(args[0].untyped_storage(), state.call.gpu)
                    made.tentative = made.from_list = True
            elif traits.name in RESIZING:
                return issue.resize(Call(op, args, kwargs))
            elif not traits.metadata and not _copies_to_itself(op, args):
                call = Call(op, args, kwargs)
                if traits.name.startswith("_foreach_") and _spans_devices(call):
                    with self:
                        return op._op_dk(_ONE_BY_ONE, *args, **kwargs)
                if (gpu := _choose_gpu(call)) is not None:
                    with state.runtime.lock:
                        return issue.issue(call, gpu)
                if traits.name not in READ_NO_DATA:
                    pinned.on_cpu(f"aten::{traits.name}", call.operands, call.targets)
            return op(*args, **kwargs)

    def _call_custom(self, call: Call) -> Any:
        """Call the op's implementation for its device as the program's own code."""
        devices = [arg for arg in call.named.values() if isinstance(arg, torch.device)]
        if any(map(allocation_of, call.operands)) or any(d.type == "cuda" for d in devices):
            key = torch._C.DispatchKey.CUDA
        elif any(tensor.is_meta for tensor in call.operands):
            key = torch._C.DispatchKey.Meta
        else:
            key = torch._C.DispatchKey.CPU
        scope = as_program()
        if key == torch._C.DispatchKey.CUDA and call.op.namespace.startswith("_c10d_functional"):
            scope = _as_torch(storage.gpu_of(call.operands[0]))
        with self, scope:
            return call.op.redispatch(torch._C.DispatchKeySet(key), *call.args, **call.kwargs)


def _spans_devices(call: Call) -> bool:
    return len(set(map(storage.gpu_of, call.operands))) > 1


def _copies_to_itself(op: Any, args: tuple[Any, ...]) -> bool:
    """torch returns from such a copy at once, and launches nothing."""
    if op is not torch.ops.aten.copy_.default or not isinstance(args[1], torch.Tensor):
        return False
    first, second = args[:2]
    if allocation_of(first) is None or allocation_of(first) is not allocation_of(second):
        return False
    kinds = {(t.dtype, t.layout, t.is_conj(), t.is_neg()) for t in (first, second)}
    return len(kinds) == 1 and first.layout == torch.strided and first.is_set_to(second)


@contextlib.contextmanager
def _as_torch(gpu: int | None) -> Iterator[None]:
    """For ops in torch's own C++, whose new tensors belong with their operands."""
    with torch._C.DisableTorchFunction(), state.calling(Place.LIKELY_GPU, gpu):
        yield


def _choose_gpu(call: Call) -> int | None:
    """Where the op runs. Settles the tentative operands, and refuses operands on two devices."""
    place = state.call.place
    if place is Place.GPU and call.name in READ_NO_DATA:
        return state.call.gpu  # Even with a meta tensor for a pattern, as in Module.to_empty.
    if any(t.is_meta for t in call.operands) or call["device"] not in (state.CPU, None):
        return None
    marked = [(tensor, allocation_of(tensor)) for tensor in call.operands]
    certain = [mark.gpu for _, mark in marked if mark and not mark.tentative]
    if not certain:
        if place is not Place.GPU and not all(mark for _, mark in marked):
            for tensor in call.operands:
                storage.disown(tensor)
            return None
        return state.call.gpu if place in (Place.GPU, Place.LIKELY_GPU) or marked else None
    gpu = certain[0]
    for _, mark in marked:
        if mark is not None:
            mark.settle(gpu)
    if call.name == "copy_":
        return certain[-1]  # A copy between GPUs runs on its source's.
    indices = list(tensors_in(call["indices"])) if call.name in INDEXING else []
    for tensor, mark in marked:
        if mark is None:
            scalar = tensor.ndim == 0 and not any(tensor is target for target in call.targets)
            if scalar or any(tensor is index for index in indices):
                continue
        if mark is None or mark.gpu != gpu:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:{gpu} and {state.device(mark and mark.gpu)}! (in aten::{call.name})"
            )
    return gpu
