"""Compiling for the GPU that holds a torch tensor, and state that outlasts a launch."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import tvm

from ..compiler import options
from ..toolchain import gpu

if TYPE_CHECKING:
    import torch

_T = TypeVar("_T")


def arch_of(device: torch.device) -> str:
    return str(gpu.visible()[device.index].arch)


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor as bytes. A dimension of one element may have any stride."""
    import torch

    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@functools.cache  # For good: a CUDA graph may outlive any other reference to the kernel.
def _compiled(func: tvm.tirx.PrimFunc, arch: str, _options: options.Options) -> Any:
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    with target:
        executable = tvm.compile(func, target=target, tir_pipeline="tirx")
    # TVM's parser leaves cycles that hold every calling frame, with its tensors and CUDA graphs.
    # Left to the collector, a graph could be destroyed during a later capture, which ruins that.
    with _outside_capture():
        gc.collect()
    return executable.jit()[str(func.attrs["global_symbol"])]


def launcher(func: tvm.tirx.PrimFunc, arch: str) -> Callable[..., None]:
    """What starts ``func`` on torch's current stream. It is compiled for the options in force."""
    import torch

    compiled = _compiled(func, arch, options.current())
    if len(gpu.visible()) == 1:
        return compiled

    def launch(*args: Any) -> None:
        current = torch.cuda.current_device()
        compiled(*args)
        if torch.cuda.current_device() != current:  # TVM leaves the tensors' device selected.
            torch.cuda.set_device(current)

    return launch


_states: dict[tuple[Any, ...], torch.Tensor] = {}


def launch_state(owner: str, words: int, device: torch.device) -> torch.Tensor:
    """Int32 words that start at zero and last for the process, for ``owner``'s semaphores.

    Launches that can overlap must not share them, so each stream has its own, and so has each
    CUDA graph, which may be replayed on any stream. Off the GPU, each caller has its own.
    """
    import torch

    if (index := device.index) is None:
        return torch.zeros(words, dtype=torch.int32, device=device)
    stream = torch._C._cuda_getCurrentRawStream(index)  # A Stream object takes microseconds.
    key = owner, words, index, stream, stream and _capture_id(stream)  # 0 cannot be captured.
    if (state := _states.get(key)) is None:
        state = _states[key] = lasting(lambda: _zeros(words, device), device)
    return state


def lasting(allocate: Callable[[], _T], device: torch.device) -> _T:
    """``allocate()``, for GPU memory that outlives the call.

    torch.compile claims the calling thread's allocations for its CUDA graphs and lets none of them
    last, so another thread makes it.
    """
    import torch

    def on_the_device() -> _T:
        with torch.cuda.device(device):
            return allocate()

    if "torch._inductor.cudagraph_trees" not in sys.modules or device.type != "cuda":
        return allocate()
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(on_the_device).result()


def _zeros(words: int, device: torch.device) -> torch.Tensor:
    import torch

    with _outside_capture(), torch.cuda.stream(side := torch.cuda.Stream(device, priority=-1)):
        state = torch.zeros(words, dtype=torch.int32, device=device)
        side.synchronize()
    return state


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
