"""Copies between devices, which torch would skip as being from the CPU to itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import pinned, state
from .state import CPU, Place, tensors_in
from .storage import allocation_of, gpu_of

_parse_to = torch._C._nn._parse_to


class ToCopy(torch.autograd.Function):
    """Named so that its ``grad_fn`` reads like torch's own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, gpu: int | None, options: dict[str, Any]) -> Tensor:
        with state.calling(Place.CPU if gpu is None else Place.GPU, gpu):
            return tensor.to(copy=True, **options)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
        tensor, context.gpu, context.options = inputs
        context.source = state.device(gpu_of(tensor)), tensor.dtype

    @staticmethod
    def jvp(context: Any, tangent: Tensor, *_others: None) -> Tensor:
        return move(tangent, context.gpu, **context.options)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        state.call.place = Place.LIKELY_GPU  # The rest of the pass has CUDA tensors.
        state.call.gpu = context.source[0].index or 0
        return gradient.to(*context.source), None, None


def move(tensor: Tensor, gpu: int | None, **options: Any) -> Tensor:
    """A copy of ``tensor`` on another GPU, or on the CPU. ``options`` are those of ``to``."""
    if tensor.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if (allocation := allocation_of(tensor)) is not None:
        allocation.tentative = False
    return ToCopy.apply(tensor, gpu, options)


def parse_to(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The device, dtype, ``non_blocking`` and memory format that ``to``'s arguments ask for."""
    if args and isinstance(args[0], int):
        args = torch.device("cuda", args[0]), *args[1:]
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = torch.device("cuda", kwargs["device"])
    device, *rest = _parse_to(*args, **kwargs)
    like = [gpu for gpu in map(gpu_of, tensors_in((*args, *kwargs.values()))) if gpu is not None]
    return state.device(like[0]) if like else device, *rest


def to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if len(flags := [arg for arg in args if isinstance(arg, bool)]) == 2:
        args, copy = args[:-1], flags[1]
    device, dtype, non_blocking, memory_format = parse_to(*args, **kwargs)
    options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": memory_format}
    if device is not None and device.type not in ("cpu", "cuda"):
        return tensor.to(device, copy=copy, **options)
    if device is None or state.gpu_named(device) == gpu_of(tensor):
        return tensor.to(copy=copy, **options)
    return move(tensor, state.gpu_named(device), **options)


def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    if (gpu := state.gpu_named("cuda" if device is None else device)) is None:
        raise RuntimeError("Invalid device, must be cuda device")
    return to(tensor, state.device(gpu), non_blocking=non_blocking, **options)


def cpu(tensor: Tensor, **options: Any) -> Tensor:
    return to(tensor, CPU, **options)


def copy_(tensor: Tensor, other: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A gradient must go back to the device that the data came from."""
    if isinstance(other, Tensor) and other.requires_grad and torch.is_grad_enabled():
        other = to(other, state.device(gpu_of(tensor)) if allocation_of(tensor) else tensor.device)
    return tensor.copy_(other, *args, **kwargs)


def grad(tensor: Tensor) -> Tensor | None:
    """A CPU scalar may be an operand on the GPU, where its gradient then stays."""
    if tensor.grad is not None and allocation_of(tensor.grad) and not allocation_of(tensor):
        tensor.grad = move(tensor.grad, None)
    return tensor.grad


def type_(tensor: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    if dtype is None:
        return tensor.type().replace("torch.", "torch.cuda." if allocation_of(tensor) else "torch.")
    if isinstance(dtype, torch.dtype):
        return tensor.to(dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    converted = tensor.type(name.replace(".cuda", ""))
    if ".cuda" in name and allocation_of(tensor):
        return converted
    return to(converted, "cuda" if ".cuda" in name else CPU, non_blocking=non_blocking)


def tolist(tensor: Tensor) -> Any:
    if allocation_of(tensor) is not None:
        return move(tensor.detach(), None).tolist()
    pinned.on_cpu("tolist", [tensor])
    return tensor.tolist()


def as_number(convert: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """torch turns modes off as it reads a list, whose CUDA tensors would then be read too early."""

    @functools.wraps(convert)
    def in_stream_order(tensor: Tensor) -> Any:
        if allocation_of(tensor) is None and not pinned.is_pinned(tensor):
            return convert(tensor)
        keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        with exclude(keys.Python, False), exclude(keys.PythonTLSSnapshot, False):
            return convert(tensor)

    return in_stream_order


def from_data(func: Any, gpu: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """``torch.tensor`` and its like, which fill their result behind the dispatcher's back."""
    requires_grad = kwargs.pop("requires_grad", None)
    with state.calling(Place.LIKELY_CPU):
        result = func(*args, **kwargs)
        if not result.is_meta:
            result = to(result, state.device(gpu))
    return result.requires_grad_() if requires_grad else result
