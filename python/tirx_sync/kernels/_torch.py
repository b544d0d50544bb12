"""Compiling for the GPU that holds a torch tensor, and state that outlasts a launch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import tvm

from ..compiler import options
from ..toolchain import gpu

if TYPE_CHECKING:
    import torch


def arch_of(device: torch.device) -> str:
    return str(gpu.visible()[device.index].arch)


@functools.cache  # For good: a CUDA graph may outlive any other reference to the kernel.
def _compiled(func: tvm.tirx.PrimFunc, arch: str, _options: options.Options) -> Any:
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    with target:
        executable = tvm.compile(func, target=target, tir_pipeline="tirx")
    return executable.jit()[str(func.attrs["global_symbol"])]


def launch(func: tvm.tirx.PrimFunc, arch: str, *args: Any) -> None:
    """Start a kernel on torch's current stream. It is compiled once for the options in force."""
    import torch

    current = torch.cuda.current_device()
    _compiled(func, arch, options.current())(*args)
    if torch.cuda.current_device() != current:  # TVM leaves the tensors' device selected.
        torch.cuda.set_device(current)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_tensor(name: str, value: Any, dtypes: tuple[str, ...], ndim: int) -> None:
    import torch

    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(value).__name__}")
    if dtype_name(value.dtype) not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(dtypes)}, got {value.dtype}")
    if value.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-dimensional, got shape {tuple(value.shape)}")


def check_output(
    out: Any, dtypes: tuple[str, ...], shape: tuple[int, ...], *inputs: torch.Tensor
) -> None:
    check_tensor("out", out, dtypes, len(shape))
    if out.shape != shape or not out.is_contiguous():
        raise ValueError(
            f"out must be contiguous and of shape {shape}, "
            f"got shape {tuple(out.shape)} with strides {out.stride()}"
        )
    for tensor in inputs:
        if tensor.numel() and out.numel():
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            if -out.nbytes < out.data_ptr() - tensor.data_ptr() < (last + 1) * tensor.itemsize:
                raise ValueError("out must not overlap an input")


def common_device(**tensors: torch.Tensor | None) -> torch.device:
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        found = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise ValueError(f"the tensors must be on one device, got {found}")
    return next(iter(devices.values()))


def common_gpu(**tensors: torch.Tensor | None) -> torch.device:
    if (device := common_device(**tensors)).type != "cuda":
        first = next(iter(tensors))
        raise ValueError(f"the tensors must be on one CUDA device, got {first} on {device}")
    return device


_states: dict[tuple[Any, ...], torch.Tensor] = {}


def launch_state(owner: str, words: int, device: torch.device) -> torch.Tensor:
    """Int32 words that start at zero and last for the process, for ``owner``'s semaphores.

    Launches that can overlap must not share them, so each stream has its own, and so has each
    CUDA graph, which may be replayed on any stream. Off the GPU, each caller has its own.
    """
    import torch

    if device.type != "cuda":
        return torch.zeros(words, dtype=torch.int32, device=device)
    stream = torch.cuda.current_stream(device).cuda_stream
    key = owner, words, device.index, stream, _capture_id(stream)
    if key not in _states:
        with _outside_capture(), torch.cuda.stream(side := torch.cuda.Stream(device, priority=-1)):
            _states[key] = torch.zeros(words, dtype=torch.int32, device=device)
            side.synchronize()
    return _states[key]


def _capture_id(stream: int) -> int | None:
    import torch

    if not torch.cuda.is_current_stream_capturing():
        return None
    from cuda.bindings import driver

    return int(driver.cuStreamGetCaptureInfo(stream)[2])


@contextlib.contextmanager
def _outside_capture() -> Iterator[None]:
    """Allow real work on other streams while this thread captures a graph."""
    from cuda.bindings import driver

    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    _, previous = driver.cuThreadExchangeStreamCaptureMode(relaxed)
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(previous)
