"""Stands in for TVM's CUDA device API, through which host code allocates its workspaces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi

from ..core.native import callback, shim
from ..core.system import System
from .cuda_module import current_stream

_DEVICE_API = "device_api.cuda"


class _DeviceApi:
    """What the shim's ``DeviceAPI`` calls. It serves workspaces, and leaves the rest to ``gpu``."""

    def __init__(self) -> None:
        self.gpu: Any = None

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if self.gpu is None:
            raise RuntimeError("there is no CUDA device; `tirx-sync run` simulates one")
        return getattr(self.gpu, method)

    def attribute(self, index: int, kind: int) -> Any:
        if kind == 0:  # Whether it exists.
            return int(index == 0 and self.gpu is not None)
        return None if self.gpu is None else self.gpu.attributes.get(kind)

    def allocate_workspace(self, nbytes: int) -> int:
        system, gpu = self._workspace_owner()
        return system.allocate("workspace", gpu, nbytes)

    def free_workspace(self, address: int) -> None:
        self._workspace_owner()[0].free(address)

    def _workspace_owner(self) -> tuple[System, int]:
        stream = current_stream.get(None)
        return (stream.system, stream.gpu) if stream else (self.gpu.device.system, 0)


@functools.cache
def device_api() -> _DeviceApi:
    """Become TVM's CUDA device API. TVM asks for that once, and keeps it."""
    device = _DeviceApi()
    api = shim().make_device_api(callback(lambda method, *args: getattr(device, method)(*args)))
    stock = tvm_ffi.get_global_func(_DEVICE_API, allow_missing=True)
    asked = []

    def answer() -> object:
        asked.append(True)
        return api

    tvm_ffi.register_global_func(_DEVICE_API, answer, override=True)
    tvm.cuda(0).exist  # noqa: B018
    if not asked:
        tvm_ffi.register_global_func(_DEVICE_API, stock, override=True)
        raise RuntimeError("tvm.cuda(0) cannot be simulated: TVM has already opened the real one")
    return device


def serve_workspaces() -> None:
    """Let host code allocate its temporary buffers on the current stream's simulated GPU."""
    if device_api.cache_info().currsize:
        return
    if tvm_ffi.get_global_func(_DEVICE_API, allow_missing=True):
        raise RuntimeError(
            "this function allocates global memory on the host, which TVM would take from the real "
            "GPU; pass the buffer as an argument, or run under pytest --tirx-sim"
        )
    device_api()
    tvm_ffi.remove_global_func(_DEVICE_API)  # So that tvm.runtime.enabled("cuda") stays false.
