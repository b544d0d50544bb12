"""The boundary between the program, which sees a GPU, and torch, which sees only the CPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device

from . import autocast, backward, dlpack, pinned, state, streams, transfer
from .state import CPU, Place, tensors_in
from .storage import allocation_of, gpu_of
from .traits import is_custom

_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_PRINTING = (Tensor.__repr__, Tensor.__format__)  # They turn the dispatcher's modes off.
# These give the same answer on any device.
_LAYOUT = {getattr(Tensor, name).__get__ for name in ("dtype", "shape", "ndim")} | {
    getattr(Tensor, name)
    for name in ("size", "stride", "dim", "numel", "element_size", "storage_offset")
}


class Mode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        backward.follow()
        if func in _LAYOUT:
            return func(*args, **kwargs or {})
        if func is Tensor.data_ptr and allocation_of(args[0]):  # Each launch asks for several.
            return _data_ptr(args[0])
        first = backward.next_number()
        result = self._call(func, args, dict(kwargs or {}))
        backward.claim(tensors_in([result]), first)
        return result

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _ANY_TENSOR:
            with state.calling(Place.LIKELY_CPU):
                return _ANY_TENSOR[func](*args, **kwargs)
        if func in _CUDA_TENSOR and (gpu := gpu_of(args[0])) is not None:
            with state.calling(Place.LIKELY_GPU, gpu):
                return _CUDA_TENSOR[func](*args, **kwargs)
        if (op := _custom_op(func, args, kwargs)) is not None:
            with as_program(), autocast.scope(any(map(allocation_of, tensors_in(args)))):
                return torch._C._dispatch_call_boxed(op._handle, *args, **kwargs)
        if func in _PRINTING:
            pinned.on_cpu("printing", args[:1])
        (place, gpu), pins = _take_place(func, args, kwargs), kwargs.pop("pin_memory", False)
        on_gpu = gpu is not None
        if (generator := kwargs.get("generator")) is not None:
            _check_generator(generator, on_gpu)
        if func in _FROM_DATA or func is Tensor.new_tensor:
            result = transfer.from_data(func, gpu, args, kwargs)
        else:
            with state.calling(place, gpu), autocast.scope(on_gpu):
                result = (_CUDA_VERSIONS.get(func, func) if on_gpu else func)(*args, **kwargs)
        for tensor in tensors_in([result]):
            if (allocation := allocation_of(tensor)) is not None:
                allocation.tentative = allocation.from_list = False
        return pinned.pin(result) if pins else result


@contextlib.contextmanager
def as_program(place: Place = Place.LIKELY_CPU) -> Iterator[None]:
    """For where torch calls back into the program, which must see the GPU again."""
    stack = torch.overrides._get_current_function_mode_stack()
    entered = any(isinstance(mode, Mode) for mode in stack)
    with (
        state.calling(place, inside_torch=False),
        torch._C._EnableTorchFunction(),
        contextlib.nullcontext() if entered else Mode(),
    ):
        yield


def install() -> None:
    """Cover the calls that come while torch has turned the modes off."""
    for name in "__bool__", "__complex__", "__float__", "__index__", "__int__":
        setattr(Tensor, name, transfer.as_number(getattr(Tensor, name)))

    group = torch._C._group_tensors_by_device_and_dtype
    torch._C._group_tensors_by_device_and_dtype = functools.partial(_group_by_device, group)

    # Autograd calls the program's backward methods, and its hooks for saved tensors.
    def program_code(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with as_program(state.call.place):
                return function(*args, **kwargs)

        return call

    run_engine = program_code(torch.autograd._engine_run_backward)

    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        with backward.on_forward_streams(outputs):
            return run_engine(outputs, *args, **kwargs)

    torch.autograd._engine_run_backward = run_backward
    push_hooks = torch._C._autograd._push_saved_tensors_default_hooks
    torch._C._autograd._push_saved_tensors_default_hooks = lambda *hooks: push_hooks(
        *map(program_code, hooks)
    )


def _group_by_device(group: Any, lists: Any, with_indices: bool = False) -> dict[Any, Any]:
    """Optimizers and gradient clipping move tensors to the devices that this names."""
    groups: dict[Any, Any] = {}
    for (device, dtype), (columns, indices) in group(lists, True).items():
        for row, index in enumerate(indices):
            gpu = gpu_of(columns[0][row])
            key = device if gpu is None else state.device(gpu), dtype
            kept, kept_indices = groups.setdefault(key, ([[] for _ in columns], []))
            for to, column in zip(kept, columns, strict=True):
                to += column[row : row + 1]
            kept_indices += [index] * with_indices
    return groups


def _take_place(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Place, int | None]:
    """Where the call's results belong, and on which GPU. Then ``kwargs`` no longer names one."""
    device = kwargs.get("device")
    if device is None and func in default_device._device_constructors() and "out" not in kwargs:
        inherits = func in _FROM_DATA and args and isinstance(args[0], Tensor)
        device = default_device.CURRENT_DEVICE or (None if inherits else CPU)
    if device is None:
        first = next(filter(None, map(allocation_of, tensors_in((*args, *kwargs.values())))), None)
        return (Place.LIKELY_GPU, first.gpu) if first else (Place.LIKELY_CPU, None)
    if (gpu := state.gpu_named(device)) is None:
        return Place.CPU, None
    kwargs["device"] = CPU
    return Place.GPU, gpu


def _check_generator(generator: torch.Generator, on_gpu: bool) -> None:
    wanted = "cuda" if on_gpu else "cpu"
    if (found := generator.device.type) != wanted:
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")


def _custom_op(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(func, torch._ops.OpOverloadPacket):
        if not is_custom(getattr(func, func.overloads()[0])):
            return None
        overload = torch._C._jit_resolve_packet(func._qualified_op_name, *args, **kwargs)
        return getattr(func, overload)
    return func if isinstance(func, torch._ops.OpOverload) and is_custom(func) else None


def _data_ptr(tensor: Tensor) -> int:
    allocation: Any = allocation_of(tensor)
    if not tensor.numel():
        return 0
    return allocation.address() + tensor.storage_offset() * tensor.element_size()


def _record_stream(tensor: Tensor, s: Any) -> None:
    """The allocator will not reuse the tensor's memory before the stream's work has ended."""
    allocation: Any = allocation_of(tensor)
    if (block := allocation.block) and (stream := streams.simulated_stream(s)) is not block.stream:
        block.users.add(stream)


def _repr(tensor: Tensor, *, tensor_contents: str | None = None) -> str:
    transfer.move(tensor.detach(), None)  # To wait for it, and to count as a read.
    with as_program():
        return torch._tensor_str._str(tensor, tensor_contents=tensor_contents)


def _format(tensor: Tensor, spec: str) -> str:
    if tensor.ndim == 0:
        return format(tensor.item(), spec)
    return _repr(tensor) if not spec else object.__format__(tensor, spec)


def _numpy(tensor: Tensor, *, force: bool = False) -> Any:
    if force:
        return transfer.move(tensor.detach(), None).numpy(force=True)
    raise TypeError(
        f"can't convert cuda:{gpu_of(tensor)} device type tensor to numpy. Use Tensor.cpu() to "
        "copy the tensor to host memory first."
    )


def _pin_memory(tensor: Tensor, device: object = None) -> Tensor:
    if allocation_of(tensor) is not None:
        raise RuntimeError("cannot pin a CUDA tensor; only dense CPU tensors can be pinned")
    return tensor if pinned.is_pinned(tensor) else pinned.pin(tensor.clone())


def _device(*args: Any, **kwargs: Any) -> torch.device:
    """A bare index means a GPU."""
    bare = len(args) == 1 and isinstance(args[0], int)
    return torch.device("cuda", args[0]) if bare else torch.device(*args, **kwargs)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """The CPU's version reads the indices to check them, which would wait for the stream."""
    if num_classes < 1 or tensor.dtype is not torch.int64:
        return functional.one_hot(tensor, num_classes)
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor.unsqueeze(-1), 1)


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    """The program may allow only backends that the CPU does not have."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return functional.scaled_dot_product_attention(*args, **kwargs)


def _refuse(name: str, *_args: Any, **_kwargs: Any) -> None:
    raise state.refusal(f"{name} of a CUDA tensor")


_ANY_TENSOR: dict[Any, Callable[..., Any]] = {
    Tensor.to: transfer.to,
    Tensor.cuda: transfer.cuda,
    Tensor.cpu: transfer.cpu,
    Tensor.copy_: transfer.copy_,
    Tensor.grad.__get__: transfer.grad,
    Tensor.tolist: transfer.tolist,
    Tensor.type: transfer.type_,
    Tensor.type_as: lambda tensor, other: transfer.to(tensor, other),
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: lambda tensor, device=None: pinned.is_pinned(tensor),
    torch._C._nn._parse_to: transfer.parse_to,
    torch.device: _device,
}
# These take the place of torch's own, once a call is known to be on the GPU.
_CUDA_VERSIONS: dict[Any, Callable[..., Any]] = {
    functional.one_hot: _one_hot,
    functional.scaled_dot_product_attention: _attention,
}
_CUDA_TENSOR: dict[Any, Callable[..., Any]] = {
    Tensor.device.__get__: lambda tensor: state.device(gpu_of(tensor)),
    Tensor.is_cuda.__get__: lambda _tensor: True,
    Tensor.is_cpu.__get__: lambda _tensor: False,
    Tensor.get_device: gpu_of,
    Tensor.data_ptr: _data_ptr,
    Tensor.record_stream: _record_stream,
    Tensor.numpy: _numpy,
    Tensor.__array__: lambda tensor, *_args, **_kwargs: _numpy(tensor),
    Tensor.__repr__: _repr,
    Tensor.__format__: _format,
    Tensor.__dlpack__: dlpack.export,
    Tensor.__dlpack_device__: dlpack.device_of,
    Tensor.share_memory_: lambda tensor: tensor,
    Tensor.__cuda_array_interface__.__get__: functools.partial(_refuse, "__cuda_array_interface__"),
}
if hasattr(Tensor, "const_data_ptr"):
    _CUDA_TENSOR[Tensor.const_data_ptr] = _data_ptr
