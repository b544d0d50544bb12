"""Let TVM compile and launch from NVIDIA's wheels, whichever toolkit the system has or lacks."""

from __future__ import annotations

import contextlib
import ctypes
import os
from pathlib import Path

import tvm_ffi
from tvm.base import _LOADED_LIBS
from tvm.support import nvcc

from ..diagnostics import SyncError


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


def uses_nvrtc() -> bool:
    return os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc").lower() == "nvrtc"


def _compile(cuda: str) -> bytes | bytearray:
    """The binary for a GPU. TVM would take the headers of any toolkit, even one for CUDA 12."""
    if not uses_nvrtc() or "#include <nvshmem" in cuda:  # TVM alone links NVSHMEM.
        return nvcc.tvm_callback_cuda_compile(cuda)
    from ..toolchain import nvidia

    arch = "sm_" + nvcc.get_target_compute_version().replace(".", "")
    try:
        return nvidia.compile_cubin(cuda, arch)[0]
    except (RuntimeError, SyncError) as error:
        # A toolkit may have what the wheels lack, such as cuRAND's headers.
        missing = isinstance(error, RuntimeError) or "open source file" in str(error)
        if not (missing and toolkit()):
            raise
    return nvcc.tvm_callback_cuda_compile(cuda)


def toolkit() -> Path | None:
    """The system's CUDA toolkit, as TVM finds it."""
    with contextlib.suppress(RuntimeError, OSError):
        root = Path(nvcc.find_cuda_path())
        if any(root.glob("targets/*/include/cuda_runtime.h")) or any(root.glob("include/cuda/std")):
            return root
    return None
