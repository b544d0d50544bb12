"""A driver for Triton and Gluon, so that ``kernel[grid](...)`` runs on a simulated GPU."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
from triton._C.libtriton import nvidia
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.backends.nvidia.driver import ty_to_cpp

from ...core import arrays
from ..device import Runtime
from .launcher import Launcher


@dataclass(frozen=True)
class Array:
    """A NumPy array on the simulated GPU, with what Triton asks of a tensor."""

    dtype: np.dtype
    shape: tuple[int, ...]
    _strides: tuple[int, ...]
    _address: int

    def data_ptr(self) -> int:
        return self._address

    def stride(self) -> tuple[int, ...]:
        return self._strides


class Driver(DriverBase):
    """Triton's driver interface. Triton keeps compiled kernels by device: ``ordinal``, if given."""

    launcher_cls = Launcher

    def __init__(self, device: Runtime, ordinal: int | None = None) -> None:
        self.device = device
        self.utils = _Utils(device)
        self._ordinal = ordinal

    def place(self, array: np.ndarray, name: str = "array") -> Array:
        """``array`` as an argument, or as the base of a tensor descriptor. It changes in place."""
        view = arrays.view(array, name)
        return Array(array.dtype, view.shape, view.strides, self.device.system.map(view, name, 0))

    @classmethod
    def is_active(cls) -> bool:
        return True

    def map_python_to_cpp_type(self, ty: str) -> str:
        return ty_to_cpp(ty)

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.device.arch.sm, 32)

    def get_current_device(self) -> int:
        return self.device.thread.gpu if self._ordinal is None else self._ordinal

    def set_current_device(self, index: int) -> None:
        if index != self._ordinal:
            self.device.select(index)

    def get_device_capability(self, _index: object = None) -> tuple[int, int]:
        return divmod(self.device.arch.sm, 10)

    def get_current_stream(self, index: int | None = None) -> int:
        gpu = self.device.thread.gpu if index is None or index == self._ordinal else index
        return self.device.devices[gpu].current.handle

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", self.device.thread.gpu)

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda

    def get_benchmarker(self) -> Callable[..., Sequence[float]]:
        return self._count_instructions

    def get_empty_cache_for_benchmark(self) -> None:
        """The simulated GPU has no cache to flush."""

    def clear_cache(self, _cache: None) -> None:
        pass

    def _count_instructions(
        self, launch: Callable[[], object], *, quantiles: Sequence[float], **_: object
    ) -> list[float]:
        """The autotuner runs each configuration once, and keeps the one of fewest instructions."""
        self.device.synchronize()
        before = self.device.steps
        launch()
        self.device.synchronize()
        return [float(self.device.steps - before)] * len(quantiles)


class _Utils:
    def __init__(self, device: Runtime) -> None:
        self._model = device.model

    def get_device_properties(self, _index: int) -> dict[str, int]:
        return {
            "max_shared_mem": self._model.shared_per_block,
            "max_num_regs": self._model.registers,
            "multiprocessor_count": self._model.sm_count,
            "warpSize": 32,
            "sm_clock_rate": self._model.clock_khz,
            "mem_clock_rate": self._model.clock_khz,
            "mem_bus_width": self._model.bus_bits,
        }

    def load_binary(self, name: str, cubin: bytes, _shared: int, _index: int) -> tuple[Any, ...]:
        """A module, a function, its registers and spilled words, and the most threads of a CTA.

        There is no module, or Triton would unload it through whichever driver is active by then.
        """
        return None, name, *_resources(cubin), self._model.threads_per_block

    def set_printf_fifo_size(self, _size: int) -> None:
        pass


class _CublasLt:
    """Triton's binding to cuBLAS, with which its tutorials compare. torch computes it."""

    def __init__(self, _workspace: object) -> None:
        pass

    def matmul(self, a: Any, b: Any, out: Any) -> None:
        out.copy_(a.float() @ b.float().T)

    def gemm(self, a: Any, b: Any, c: Any, out: Any, alpha: float, beta: float) -> None:
        out.copy_(c.float().addmm(a.float(), b.float().T, alpha=alpha, beta=beta))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotImplementedError(f"CublasLt.{name} is not emulated by `tirx-sync run`")


@functools.lru_cache(maxsize=256)
def _resources(cubin: bytes) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    return int(registers), int(stack) // 4


def install(device: Runtime) -> None:
    """Make ``device`` Triton's GPU for the rest of the process."""
    config = triton.runtime.driver
    config._default = Driver(device)
    config.reset_active()
    nvidia.cublas.CublasLt = _CublasLt
