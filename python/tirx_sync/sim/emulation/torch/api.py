"""The functions of ``torch.cuda``. Those that are not here refuse by name."""

from __future__ import annotations

import functools
import inspect
import sys
import uuid
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import wrapt

from ..device import Device, Origin
from . import compute, state, streams
from .state import require_gpu
from .storage import gpu_of

# torch's own, which need only the functions below.
_KEPT = frozenset(
    "check_error is_bf16_supported is_tf32_supported get_rng_state_all set_rng_state_all "
    "make_graphed_callables".split()
)
_REFUSED_CLASSES = ("MemPool", "GreenContext", "CUDAPluggableAllocator")


def _properties(device: Any = None) -> SimpleNamespace:
    index, gpu = require_gpu(device), state.runtime
    major, minor = divmod(gpu.arch.sm, 10)
    return SimpleNamespace(
        name=gpu.name,
        uuid=uuid.UUID(int=index),
        major=major,
        minor=minor,
        total_memory=gpu.model.memory,
        multi_processor_count=gpu.model.sm_count,
        max_threads_per_multi_processor=gpu.model.threads_per_sm,
        max_threads_per_block=gpu.model.threads_per_block,
        regs_per_multiprocessor=gpu.model.registers,
        warp_size=32,
        shared_memory_per_block=gpu.model.static_shared,
        shared_memory_per_block_optin=gpu.model.shared_per_block,
        shared_memory_per_multiprocessor=gpu.model.shared_per_sm,
        L2_cache_size=gpu.model.l2_cache,
        clock_rate=gpu.model.clock_khz,
        memory_clock_rate=gpu.model.clock_khz,
        memory_bus_width=gpu.model.bus_bits,
        gcnArchName=gpu.name,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


def _on_device(answer: Callable[[Device], Any]) -> Callable[..., Any]:
    def call(device: Any = None) -> Any:
        return answer(state.runtime.devices[require_gpu(device)])

    return call


def _set_device(device: Any) -> None:
    if not (isinstance(device, int) and device < 0):
        state.runtime.select(require_gpu(device))


class _Select:
    """``with torch.cuda.device(1):``. A negative index leaves the current device."""

    def __init__(self, device: Any) -> None:
        self.idx = device if isinstance(device, int) else require_gpu(device)
        self._previous: list[int] = []

    def __enter__(self) -> None:
        previous = state.runtime.thread.gpu
        _set_device(self.idx)
        self._previous.append(previous)

    def __exit__(self, *_error: object) -> None:
        state.runtime.select(self._previous.pop())


class _DefaultGenerators(Sequence[Any]):
    """``torch.cuda.default_generators``. Each rank has its own."""

    def __len__(self) -> int:
        return len(state.runtime.devices)

    def __getitem__(self, index: Any) -> Any:
        return tuple(map(compute.generator_of, state.runtime.devices))[index]


def _device_of(tensor: Any) -> _Select:
    gpu = gpu_of(tensor) if isinstance(tensor, torch.Tensor) else None
    return _Select(-1 if gpu is None else gpu)


def _reset_peak(device: Device) -> None:
    device.peak = device.allocated


def _memory_stats(device: Device) -> dict[str, int]:
    """The counts of bytes. No memory is reserved beyond what is allocated."""
    return {
        f"{kind}_bytes.all.{when}": count
        for kind in ("active", "allocated", "reserved")
        for when, count in (("current", device.allocated), ("peak", device.peak))
    }


def _profile_cpu_only(start: Any, _profile: object, args: Any, kwargs: Any) -> None:
    if kwargs.pop("use_cuda", False) or kwargs.get("use_device") == "cuda":
        state.note("the simulator has no clock, so torch's profiler records only the CPU")
        kwargs.update(use_device=None, use_cpu=True)
    start(*args, **kwargs)


def _empty_cache() -> None:
    """The allocator returns its free memory to CUDA, which waits for the work that uses it."""
    runtime = state.runtime
    with runtime.lock:
        runtime.memory.sweep()
        for stream in *runtime.streams.values(), *(d.default_stream for d in runtime.devices):
            if stream.device.host is runtime.host:
                stream.pool.clear()


def _sleep(_cycles: int) -> None:
    """Work that touches nothing, and that the host has yet to wait for."""
    nothing = state.runtime.memory.access(0, 0, write=False)
    state.runtime.current.submit(Origin("_sleep", None), [nothing])


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


def _generator(device: Any = None) -> torch.Generator:
    return compute.generator_of(state.runtime.devices[require_gpu(device)])


def _seed_all(seed: int) -> None:
    for generator in _DefaultGenerators():
        generator.manual_seed(int(seed))


def _set_rng_state(new_state: torch.Tensor, device: Any = "cuda") -> None:
    _generator(device).set_state(new_state)


def _refusing(name: str, original: Any) -> Callable[..., None]:
    @functools.wraps(original, updated=())  # torch's compiler looks inside some as it is imported.
    def refuse(*_args: Any, **_kwargs: Any) -> None:
        raise state.refusal(name)

    return refuse


def _emulated() -> dict[str, Any]:
    runtime = state.runtime
    total = runtime.model.memory
    allocated = _on_device(lambda device: device.allocated)
    peak = _on_device(lambda device: device.peak)
    reset = _on_device(_reset_peak)
    from_streams = (
        "Stream ExternalStream Event CUDAGraph graph graph_pool_handle current_stream "
        "default_stream set_stream StreamContext is_current_stream_capturing"
    )
    return {
        **{name: getattr(streams, name) for name in from_streams.split()},
        "stream": streams.StreamContext,
        "get_stream_from_external": streams.ExternalStream,
        "synchronize": _on_device(Device.synchronize),
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: len(runtime.devices),
        "current_device": lambda: runtime.thread.gpu,
        "set_device": _set_device,
        "device": _Select,
        "device_of": _device_of,
        "can_device_access_peer": lambda device, peer_device: (
            require_gpu(device) != require_gpu(peer_device)
        ),
        "get_device_properties": _properties,
        "get_device_name": _on_device(lambda _: runtime.name),
        "get_device_capability": _on_device(lambda _: divmod(runtime.arch.sm, 10)),
        "get_arch_list": lambda: [f"sm_{runtime.arch.sm}"],
        "mem_get_info": _on_device(lambda device: (total - device.allocated, total)),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), allocated),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), peak),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), reset),
        "memory_stats": _on_device(_memory_stats),
        "get_allocator_backend": lambda: "native",
        "empty_cache": _empty_cache,
        "manual_seed": lambda seed: _nothing(_generator().manual_seed(int(seed))),
        "manual_seed_all": _seed_all,
        "seed": lambda: _nothing(_generator().seed()),
        "seed_all": lambda: _seed_all(_generator().seed()),
        "initial_seed": lambda: _generator().initial_seed(),
        "get_rng_state": lambda device="cuda": _generator(device).get_state(),
        "set_rng_state": _set_rng_state,
        **dict.fromkeys(("init", "ipc_collect", "reset_accumulated_memory_stats"), _nothing),
        "_sleep": _sleep,
        # torch calls this before it really uses CUDA, by whatever way the emulation has missed.
        "_lazy_init": _refusing("this use of CUDA", torch.cuda._lazy_init),
    }


def install() -> None:
    cuda = torch.cuda
    replacements = _emulated()
    for name in cuda.__all__:
        if name in _REFUSED_CLASSES or (
            inspect.isfunction(vars(cuda).get(name)) and name not in _KEPT
        ):
            replacements.setdefault(name, _refusing(f"torch.cuda.{name}", vars(cuda).get(name)))
    modules = [module for name, module in sys.modules.items() if name.startswith("torch.cuda.")]
    for name, replacement in replacements.items():
        original = vars(cuda).get(name, replacement)
        for module in cuda, *(m for m in modules if vars(m).get(name) is original):
            setattr(module, name, replacement)
    for name in "range_push", "range_pop", "range_start", "range_end", "mark":
        setattr(cuda.nvtx, name, _nothing)
    cuda.profiler.start = cuda.profiler.stop = _nothing
    wrapt.wrap_function_wrapper(torch.autograd.profiler.profile, "__init__", _profile_cpu_only)
    cuda._initialized = True
    torch.backends.cudnn.enabled = False

    for name in replacements.keys() & torch.accelerator.__all__:
        setattr(torch.accelerator, name, replacements[name])
    torch.accelerator.device_index = _Select
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.accelerator.current_device_index = replacements["current_device"]
    torch.accelerator.set_device_index = _set_device
    torch._C._get_accelerator = lambda *_check: torch.device("cuda")
    torch._C._cuda_getCurrentRawStream = lambda index: streams.current_stream(index).cuda_stream
    torch.version.cuda = torch.version.cuda or "13.0"

    torch.Generator = compute.Generator
    torch.Event = streams.for_any_device(torch.Event, streams.Event)
    torch.Stream = streams.for_any_device(torch.Stream, streams.Stream)
    cuda.default_generators = _DefaultGenerators()
