"""Copies between the CPU and the GPU, which torch would skip as being from the CPU to itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import pinned, state, storage
from .state import CPU, CUDA, Place, tensors_in
from .storage import allocation_of

_parse_to = torch._C._nn._parse_to


class ToCopy(torch.autograd.Function):
    """Named so that its ``grad_fn`` reads like torch's own."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, to_gpu: bool, options: dict[str, Any]) -> Tensor:
        context.source = CPU if to_gpu else CUDA, tensor.dtype
        with state.calling(Place.GPU if to_gpu else Place.CPU):
            return tensor.to(copy=True, **options)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        state.call.place = Place.LIKELY_GPU  # The rest of the pass has CUDA tensors.
        return gradient.to(*context.source), None, None


def move(tensor: Tensor, *, to_gpu: bool, **options: Any) -> Tensor:
    """A copy of ``tensor`` on the other device. ``options`` are those of ``Tensor.to``."""
    if tensor.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if (allocation := allocation_of(tensor)) is not None:
        allocation.tentative = False
    result = ToCopy.apply(tensor, to_gpu, options)
    return storage.pin(result) if options.get("non_blocking") and not to_gpu else result


def parse_to(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The device, dtype, ``non_blocking`` and memory format that ``to``'s arguments ask for."""
    if args and isinstance(args[0], int):
        args = torch.device("cuda", args[0]), *args[1:]
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = torch.device("cuda", kwargs["device"])
    device, *rest = _parse_to(*args, **kwargs)
    like_cuda_tensor = any(map(allocation_of, tensors_in((*args, *kwargs.values()))))
    return CUDA if like_cuda_tensor else device, *rest


def to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if len(flags := [arg for arg in args if isinstance(arg, bool)]) == 2:
        args, copy = args[:-1], flags[1]
    device, dtype, non_blocking, memory_format = parse_to(*args, **kwargs)
    options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": memory_format}
    on_gpu = allocation_of(tensor) is not None
    if device is not None and device.type not in ("cpu", "cuda"):
        return tensor.to(device, copy=copy, **options)
    if device is None or state.names_gpu(device) == on_gpu:
        return tensor.to(copy=copy, **options)
    return move(tensor, to_gpu=not on_gpu, **options)


def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    if device is not None and not state.names_gpu(device):
        raise RuntimeError("Invalid device, must be cuda device")
    return to(tensor, CUDA, non_blocking=non_blocking, **options)


def cpu(tensor: Tensor, **options: Any) -> Tensor:
    return to(tensor, CPU, **options)


def copy_(tensor: Tensor, other: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A gradient must go back to the device that the data came from."""
    if isinstance(other, Tensor) and other.requires_grad and torch.is_grad_enabled():
        other = to(other, CUDA if allocation_of(tensor) else tensor.device)
    return tensor.copy_(other, *args, **kwargs)


def grad(tensor: Tensor) -> Tensor | None:
    """A CPU scalar may be an operand on the GPU, where its gradient then stays."""
    if tensor.grad is not None and allocation_of(tensor.grad) and not allocation_of(tensor):
        tensor.grad = move(tensor.grad, to_gpu=False)
    return tensor.grad


def type_(tensor: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    if dtype is None:
        return tensor.type().replace("torch.", "torch.cuda." if allocation_of(tensor) else "torch.")
    if isinstance(dtype, torch.dtype):
        return tensor.to(dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    converted = tensor.type(name.replace(".cuda", ""))
    return to(converted, CUDA if ".cuda" in name else CPU, non_blocking=non_blocking)


def tolist(tensor: Tensor) -> Any:
    if allocation_of(tensor) is not None:
        return move(tensor.detach(), to_gpu=False).tolist()
    pinned.check("tolist", [tensor], write=False)
    return tensor.tolist()


def as_number(convert: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """torch turns modes off as it reads a list, whose CUDA tensors would then be read too early."""

    @functools.wraps(convert)
    def in_stream_order(tensor: Tensor) -> Any:
        if allocation_of(tensor) is None:
            return convert(tensor)
        keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        with exclude(keys.Python, False), exclude(keys.PythonTLSSnapshot, False):
            return convert(tensor)

    return in_stream_order


def from_data(func: Any, place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """``torch.tensor`` and its like, which fill their result behind the dispatcher's back."""
    requires_grad = kwargs.pop("requires_grad", None)
    with state.calling(Place.LIKELY_CPU):
        result = func(*args, **kwargs)
        if not result.is_meta:
            result = to(result, CUDA if place in (Place.GPU, Place.LIKELY_GPU) else CPU)
    return result.requires_grad_() if requires_grad else result
