"""``tvm.cuda(i)``: TVM's own CUDA runtime, on the simulated GPUs.

Its callback that compiles kernels is replaced by one that gives PTX, with the user's lines.
"""

from __future__ import annotations

import json
import re
from collections import deque
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from cuda.bindings.runtime import cudaError_t

from ....arch import Arch
from ....diagnostics import SyncError
from ....toolchain import nvidia
from ... import tensor_map
from ...core.native import callback, entry_point
from ...core.program import Program
from ...host import source_notes
from ..cuda import elf
from ..cuda.errors import CudaError
from ..cuda.images import Code
from ..cuda.libraries import Client
from ..cuda.modules import Module
from ..cuda.session import Session
from ..cuda.signatures import Function
from ..device import Runtime

_LIBRARY = "libtvm_runtime_cuda.so"
_COMPILER = "tvm_callback_cuda_compile"
_SOURCE = "\n// The CUDA source: "  # It has the notes on buffers, and so is saved with the PTX.


class _Module(Module):
    def __init__(self, codes: list[Code], arch: Arch) -> None:
        super().__init__(codes, arch, self._parse_with_notes)
        self._programs: dict[str, Program] = {}

    def program_for(self, kernel: str) -> Program:
        shared = self.program
        return self._programs.get(kernel, shared)

    def _parse_with_notes(self, text: str) -> Program:
        ptx, _, source = text.partition(_SOURCE)
        self._programs = source_notes.load(ptx, json.loads(source)) if source else {}
        for program in self._programs.values():
            program.run_on(self.arch)
        return next(iter(self._programs.values()), None) or Program(ptx)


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

    def new_module(self, codes: list[Code]) -> Module:
        return _Module(codes, self.session.runtime.arch)

    def refused(self, served: Function, error: CudaError) -> int:
        if error.status == cudaError_t.cudaErrorNoKernelImageForDevice:
            raise RuntimeError(str(error)) from None  # As TVM does on a GPU.
        if error.finding:
            raise SyncError(error.finding) from None
        return super().refused(served, error)

    def failed(self, served: Function, error: Exception) -> int:
        with self.session.runtime.logging_refusals():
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
    stock_encoder = tvm_ffi.get_global_func(tensor_map.TVM_ENCODER)

    def compile_to_ptx(cuda: str) -> bytes:
        target = tvm.target.Target.current(allow_none=True)  # None while TVM loads saved source.
        arch = target.attrs["arch"] if target and target.kind.name == "cuda" else runtime.arch
        ptx = nvidia.compile_ptx(str(cuda), str(arch), line_info=True)
        return f"{ptx}{_SOURCE}{json.dumps(str(cuda))}".encode(errors="backslashreplace")

    def encode(*args: Any) -> None:
        try:
            stock_encoder(*args)
        except SyncError as error:
            raise tensor_map.tvm_error()(*error.findings) from None
        except tvm.error.InternalError as error:
            raise tensor_map.tvm_error()(*tensor_map.invalid(str(error)).findings) from None

    for name, function in ((_COMPILER, compile_to_ptx), (tensor_map.TVM_ENCODER, encode)):
        tvm_ffi.register_global_func(name, callback(function), override=True)
