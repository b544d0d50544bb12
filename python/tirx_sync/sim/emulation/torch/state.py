"""What the parts of the emulation share: the runtime, and the call that is under way."""

from __future__ import annotations

import contextlib
import enum
import functools
import threading
from collections.abc import Iterator
from typing import Any, cast

import torch

from ..device import Runtime, Stream

runtime = cast(Runtime, None)  # Until the emulation is installed.
CPU = torch.device("cpu")


class Place(enum.Enum):
    """Where the tensors that a call makes belong."""

    CPU = enum.auto()  # The call asks for the CPU.
    GPU = enum.auto()  # The call asks for a GPU.
    LIKELY_CPU = enum.auto()  # With their operands. The call has no CUDA tensor.
    LIKELY_GPU = enum.auto()  # With their operands. The call has a CUDA tensor.


class _Call(threading.local):
    place = Place.LIKELY_CPU
    gpu = 0  # That the call asks for, or that its first CUDA tensor is on.
    inside_torch = False
    cached = True  # Whether new tensors come from the caching allocator.


call = _Call()


@contextlib.contextmanager
def calling(place: Place, gpu: int | None = None, *, inside_torch: bool = True) -> Iterator[None]:
    previous = call.place, call.gpu, call.inside_torch
    call.place, call.gpu, call.inside_torch = place, call.gpu if gpu is None else gpu, inside_torch
    try:
        yield
    finally:
        call.place, call.gpu, call.inside_torch = previous


@contextlib.contextmanager
def underneath() -> Iterator[None]:
    """Within this, tensors are the CPU tensors that they really are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def is_tracing() -> bool:
    """Whether ops go to fake tensors, which have no memory on any device."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@functools.cache
def device(gpu: int | None) -> torch.device:
    """torch's name for a GPU, or for the CPU."""
    with torch._C.DisableTorchFunction():
        return CPU if gpu is None else torch.device("cuda", gpu)


def gpu_named(name: Any) -> int | None:
    """The GPU that a ``device`` argument names, or None for any other kind of device."""
    if isinstance(name, int):
        return runtime.check_ordinal(name)
    with torch._C.DisableTorchFunction():
        parsed = torch.device(name)
    if parsed.type != "cuda":
        return None
    return runtime.thread.gpu if parsed.index is None else runtime.check_ordinal(parsed.index)


def require_gpu(name: Any = None) -> int:
    """The same for the functions of ``torch.cuda``, which default to the current device."""
    if (gpu := runtime.thread.gpu if name in (None, -1) else gpu_named(name)) is None:
        raise ValueError(f"Expected a cuda device, but got: {name}")
    return gpu


def stream(gpu: int) -> Stream:
    """The calling thread's current stream on a GPU."""
    return runtime.devices[gpu].current


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def note(text: str) -> None:
    if runtime.log is not None:
        runtime.log.note(text)


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"{what} is not emulated by `tirx-sync run`")
