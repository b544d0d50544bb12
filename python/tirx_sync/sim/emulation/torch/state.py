"""What the parts of the emulation share: the device, and the call that is under way."""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Iterator
from typing import Any, cast

import torch

from ..device import Device

device = cast(Device, None)  # Until the emulation is installed.
CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")


class Place(enum.Enum):
    """Where the tensors that a call makes belong."""

    CPU = enum.auto()  # The call asks for the CPU.
    GPU = enum.auto()  # The call asks for the GPU.
    LIKELY_CPU = enum.auto()  # With their operands. The call has no CUDA tensor.
    LIKELY_GPU = enum.auto()  # With their operands. The call has a CUDA tensor.


class _Call(threading.local):
    place = Place.LIKELY_CPU
    inside_torch = False


call = _Call()


@contextlib.contextmanager
def calling(place: Place, *, inside_torch: bool = True) -> Iterator[None]:
    previous = call.place, call.inside_torch
    call.place, call.inside_torch = place, inside_torch
    try:
        yield
    finally:
        call.place, call.inside_torch = previous


@contextlib.contextmanager
def underneath() -> Iterator[None]:
    """Within this, tensors are the CPU tensors that they really are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def is_tracing() -> bool:
    """Whether ops go to fake tensors, which have no memory on any device."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def names_gpu(name: Any) -> bool:
    """Whether a ``device`` argument is the GPU."""
    if isinstance(name, int):
        kind, index = "cuda", name
    else:
        with torch._C.DisableTorchFunction():
            parsed = torch.device(name)
        kind, index = parsed.type, parsed.index
    if kind == "cuda" and index not in (None, 0):
        raise RuntimeError(f"CUDA error: invalid device ordinal {index}; only cuda:0 is simulated")
    return kind == "cuda"


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def note(text: str) -> None:
    if device.log is not None:
        device.log.note(text)


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"{what} is not emulated by `tirx-sync run`")
