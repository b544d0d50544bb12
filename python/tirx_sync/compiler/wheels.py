"""Let TVM compile and launch from NVIDIA's wheels, on a machine with no usable system toolkit.

Where TVM finds what it needs by itself, nothing here takes effect.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from pathlib import Path

import tvm_ffi
from tvm.base import _LOADED_LIBS
from tvm.support import nvcc


def install() -> None:
    tvm_ffi.register_global_func("tvm_callback_cuda_compile", _compile, override=True)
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


def _compile(cuda: str) -> bytes | bytearray:
    if os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc").lower() != "nvrtc" or _tvm_finds_headers():
        return nvcc.tvm_callback_cuda_compile(cuda)
    from ..toolchain import nvidia

    return nvidia.compile_cubin(cuda, "sm_" + nvcc.get_target_compute_version().replace(".", ""))[0]


def _tvm_finds_headers() -> bool:
    try:
        root = Path(nvcc.find_cuda_path())
    except RuntimeError:
        return False
    return any(root.glob("targets/*/include/cuda_runtime.h")) or any(root.glob("include/cuda/std"))
