"""``tvm.cuda(i)``: TVM's own CUDA runtime, on the simulated GPUs.

Only the module that holds the kernels is ours, since it must compile them to PTX with their lines.
"""

from __future__ import annotations

import re
from collections import deque
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from ....arch import Arch
from ....compiler import cuda_source
from ....diagnostics import SyncError
from ... import tensor_map
from ...core.native import callback, entry_point, shim
from ...host import cuda_module
from ..cuda import elf
from ..cuda.errors import CudaError
from ..cuda.libraries import Client
from ..cuda.session import Session
from ..cuda.signatures import Function
from ..device import Runtime

_LIBRARY = "libtvm_runtime_cuda.so"


class _Client(Client):
    """TVM's runtime is C++, so an exception passes through it to the Python caller."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._dropped: deque[int] = deque()

    def address_of(self, symbol: str) -> int | None:
        if symbol == "cudaFree":
            return entry_point(self._drop)
        return super().address_of(symbol)

    def _drop(self, words: Any) -> int:
        """A tensor's destructor may run at any moment, and must not raise. So it does not wait."""
        self._dropped.append(words[0])
        return 0

    def call(self, served: Function, per_thread: bool, words: Any) -> int:
        while self._dropped and served.name == "cudaMalloc":
            self.session.allocations.pop(address := self._dropped.popleft(), None)
            self.session.runtime.system.free(address)
        return super().call(served, per_thread, words)

    def refused(self, served: Function, error: CudaError) -> int:
        if error.finding:
            raise SyncError(error.finding) from None
        return super().refused(served, error)

    def failed(self, served: Function, error: Exception) -> int:
        raise error


def load_runtime(runtime: Runtime) -> None:
    """Load a copy of TVM's library, in place of the one that a real GPU may have let TVM load."""
    path = Path(tvm.__file__).with_name("lib") / _LIBRARY
    if not path.is_file():
        raise RuntimeError(f"tvm.cuda(0) cannot be simulated: this TVM has no {path}")
    image = bytearray(path.read_bytes())
    # Any library that is loaded already will do. The first must not have versioned symbols.
    elf.replace_dependency(image, "libcudart.so.13", "libtvm_ffi.so")
    elf.replace_dependency(image, "libcuda.so.1", "libc.so.6")
    # The library cannot register a function that exists, and its strings name those it has.
    strings = {match.decode() for match in re.findall(rb"[\w.]+\.[\w.]+(?=\0)", image)}
    names = strings.intersection(tvm_ffi.registry.list_global_func_names())
    earlier = {name: tvm_ffi.get_global_func(name) for name in names}
    for name in earlier:
        tvm_ffi.remove_global_func(name)
    _Client(Session.of(runtime)).load(image)
    for name, function in earlier.items():
        if tvm_ffi.get_global_func(name, allow_missing=True) is None:
            tvm_ffi.register_global_func(name, function)
    if not tvm.cuda(0).exist or tvm.cuda(0).device_name != runtime.name:
        raise RuntimeError("tvm.cuda(0) cannot be simulated: TVM has already opened the real one")


def install(runtime: Runtime) -> None:
    """Give TVM the simulated GPUs for the rest of the process."""
    load_runtime(runtime)
    arch = runtime.arch
    stock_build = tvm_ffi.get_global_func("target.build.cuda")
    stock_encoder = tvm_ffi.get_global_func(tensor_map.TVM_ENCODER)

    def build(module: tvm.IRModule, target: tvm.target.Target) -> tvm_ffi.Module:
        if cuda_source.wants_source_only():
            return stock_build(module, target)
        with cuda_source.source_only():
            stock = stock_build(module, target)
        return load(shim().serialize(stock), Arch.parse(str(target.attrs["arch"])))

    def load(serialized: bytes, wanted: Arch = arch) -> tvm_ffi.Module:
        def launch(*launch: Any) -> None:
            if not arch.includes(wanted):
                raise RuntimeError(f"a kernel for {wanted} cannot run on the simulated {arch}")
            runtime.stream(tvm_ffi.get_raw_stream(tvm.cuda(runtime.device.index))).launch(*launch)

        logged = runtime.logging_refusals()
        return cuda_module.simulate(bytes(serialized), str(wanted), launch, {}, logged)

    def encode(*args: Any) -> None:
        try:
            stock_encoder(*args)
        except SyncError as error:
            raise tensor_map.tvm_error()(*error.findings) from None
        except tvm.error.InternalError as error:
            raise tensor_map.tvm_error()(*tensor_map.invalid(str(error)).findings) from None

    tvm_ffi.register_global_func("target.build.cuda", callback(build), override=True)
    tvm_ffi.register_global_func("ffi.Module.load_from_bytes.cuda", callback(load), override=True)
    tvm_ffi.register_global_func(tensor_map.TVM_ENCODER, callback(encode), override=True)
