"""Let TVM compile and launch from NVIDIA's wheels, whichever toolkit the system has or lacks."""

from __future__ import annotations

import contextlib
import ctypes
import os
from pathlib import Path

from tvm.base import _LOADED_LIBS
from tvm.support import nvcc


def install() -> None:
    if "tvm_runtime_cuda" not in _LOADED_LIBS:
        with contextlib.suppress(OSError):  # As in TVM: without a driver, CUDA is just absent.
            _load_cuda_runtime()


def _load_cuda_runtime() -> None:
    """TVM's CUDA runtime links to libcudart, and the loader does not search the wheels for it."""
    ctypes.CDLL("libcuda.so.1")
    from ..toolchain import nvidia

    for root in nvidia.wheel_roots():
        if (cudart := root / "lib" / "libcudart.so.13").is_file():
            ctypes.CDLL(str(cudart))
            runtime = Path(_LOADED_LIBS["tvm_runtime"]._name).with_name("libtvm_runtime_cuda.so")
            _LOADED_LIBS["tvm_runtime_cuda"] = ctypes.CDLL(str(runtime))
            return


def uses_nvrtc() -> bool:
    return os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc").lower() == "nvrtc"


def uses_nvshmem(cuda: str) -> bool:
    return "#include <nvshmem" in cuda


def system_options(cuda: str) -> list[str]:
    """What NVRTC needs to compile ``cuda`` as TVM does, with NVSHMEM and the system's headers."""
    root = toolkit()
    folders = [root / "include", *root.glob("targets/*/include")] if root else []
    options = [f"-I{folder}" for folder in folders]
    if uses_nvshmem(cuda):
        options += ["--relocatable-device-code=true", f"-I{nvcc.find_nvshmem_paths()[0]}"]
    return options


def toolkit() -> Path | None:
    """The system's CUDA toolkit, as TVM finds it."""
    with contextlib.suppress(RuntimeError, OSError):
        root = Path(nvcc.find_cuda_path())
        if any(root.glob("targets/*/include/cuda_runtime.h")) or any(root.glob("include/cuda/std")):
            return root
    return None
