"""The functions of ``torch.cuda``. Those that are not here refuse by name."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from . import compute, state, streams
from .storage import Allocation
from .streams import check_device

_Generator: Any = torch.Generator

# torch's own, which need only the functions below.
_KEPT = frozenset(
    "check_error is_bf16_supported is_tf32_supported get_rng_state_all set_rng_state_all".split()
)
_REFUSED_CLASSES = ("MemPool", "GreenContext", "CUDAPluggableAllocator")


class _GeneratorType(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Generator)


class Generator(_Generator, metaclass=_GeneratorType):
    """A CUDA generator draws the CPU's numbers for its seed, which are not a GPU's."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls) if state.names_gpu(device) else _Generator(device)

    def __init__(self, device: Any = "cpu") -> None:
        pass

    @property
    def device(self) -> torch.device:
        return state.CUDA


def _properties(device: Any = None) -> SimpleNamespace:
    check_device(device)
    gpu = state.device
    major, minor = divmod(gpu.arch.sm, 10)
    return SimpleNamespace(
        name=gpu.name,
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


def _on_device(answer: Callable[[], Any]) -> Callable[..., Any]:
    def call(device: Any = None) -> Any:
        check_device(device)
        return answer()

    return call


class _Select(contextlib.nullcontext):
    """``with torch.cuda.device(0):``. There is only one to select."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        check_device(device)
        self.idx = 0


def _allocated() -> int:
    state.device.run(None, order=False)  # Queued launches hold memory that the program has dropped.
    state.device.reclaim()
    return Allocation.live_bytes


def _reset_peak() -> None:
    Allocation.peak_bytes = _allocated()


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


def _seed(seed: int) -> None:
    compute.generator.manual_seed(int(seed))


def _set_rng_state(new_state: torch.Tensor, device: Any = "cuda") -> None:
    check_device(device)
    compute.generator.set_state(new_state)


def _refusing(name: str, original: Any) -> Callable[..., None]:
    @functools.wraps(original, updated=())  # torch's compiler looks inside some as it is imported.
    def refuse(*_args: Any, **_kwargs: Any) -> None:
        raise state.refusal(name)

    return refuse


def _emulated() -> dict[str, Any]:
    gpu = state.device
    allocated = _on_device(_allocated)
    peak = _on_device(lambda: Allocation.peak_bytes)
    reset = _on_device(_reset_peak)
    from_streams = (
        "Stream ExternalStream Event CUDAGraph graph graph_pool_handle current_stream "
        "default_stream set_stream stream is_current_stream_capturing"
    )
    return {
        **{name: getattr(streams, name) for name in from_streams.split()},
        "StreamContext": streams.stream,
        "get_stream_from_external": streams.ExternalStream,
        "synchronize": _on_device(gpu.synchronize),
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": check_device,
        "device": _Select,
        "device_of": lambda _tensor: _Select(0),
        "get_device_properties": _properties,
        "get_device_name": _on_device(lambda: gpu.name),
        "get_device_capability": _on_device(lambda: divmod(gpu.arch.sm, 10)),
        "get_arch_list": lambda: [f"sm_{gpu.arch.sm}"],
        "mem_get_info": _on_device(lambda: (gpu.model.memory - allocated(), gpu.model.memory)),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), allocated),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), peak),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), reset),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), _seed),
        **dict.fromkeys(("seed", "seed_all"), lambda: _seed(compute.generator.seed())),
        "initial_seed": lambda: compute.generator.initial_seed(),
        "get_rng_state": _on_device(lambda: compute.generator.get_state()),
        "set_rng_state": _set_rng_state,
        **dict.fromkeys(("init", "empty_cache", "ipc_collect", "_sleep"), _nothing),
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
    cuda._initialized = True
    torch.backends.cudnn.enabled = False

    for name in replacements.keys() & torch.accelerator.__all__:
        setattr(torch.accelerator, name, replacements[name])
    torch.accelerator.device_index = _Select
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.accelerator.current_device_index = replacements["current_device"]
    torch.accelerator.set_device_index = check_device
    torch._C._get_accelerator = lambda *_check: torch.device("cuda")
    torch._C._cuda_getCurrentRawStream = lambda _index: state.device.current.handle
    torch.version.cuda = torch.version.cuda or "13.0"

    torch.Generator = Generator
    compute.generator = Generator("cuda")
    cuda.default_generators = (compute.generator,)
