"""CuTe DSL on the simulated GPUs.

Its compiled host code calls CUDA through a library of its own, by either of its launch routes.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ...core.program import Program, target_of
from ..cuda import images
from ..cuda.api import devices, launches, loading
from ..cuda.libraries import Client
from ..cuda.modules import Module
from ..cuda.session import Session
from ..cuda.signatures import FUNCTIONS, function
from ..device import Runtime

_LIBRARY = "libcute_dsl_runtime.so"
_LOWERING = "cute-to-nvvm{"
_KEPT_PTX = re.compile(r"dump-ptx-path='(.*?)'")
_FATBIN = b"\x50\xed\x55\xba"
# The symbols of the library that are not CUDA's own with an underscore in front.
_RENAMED = {
    "_cudaLaunchKernelEx": "cudaLaunchKernelExC",
    "_cudaLaunchKernel": "cuda_dialect_launch_kernel",
    "cuda_dialect_get_error_name": "cudaGetErrorName",
}


def install(runtime: Runtime, dsl: ModuleType) -> None:
    """``dsl`` is ``cutlass.base_dsl.dsl``, from which no compiler has yet been made."""
    from cutlass.base_dsl.compiler import Compiler

    for prefix in ("CUTE_DSL", "CUTE_EXPERIMENTAL_DSL"):
        os.environ[f"{prefix}_LINEINFO"] = "1"
        os.environ[f"{prefix}_DISABLE_FILE_CACHING"] = "1"  # A cached binary has no PTX.
    session = Session.of(runtime)
    client, find_libraries = _Client(session), dsl.BaseDSL.get_shared_libs
    stand_in = functools.cache(lambda path: client.load(bytearray(Path(path).read_bytes()))[1])

    def get_shared_libs(*args: Any, **keywords: Any) -> list[str]:
        paths = find_libraries(*args, **keywords)
        return [stand_in(path) if os.path.basename(path) == _LIBRARY else path for path in paths]

    dsl.BaseDSL.get_shared_libs = get_shared_libs
    Compiler.compile = _keeping_ptx(Compiler.compile)


class _Client(Client):
    def address_of(self, symbol: str) -> int | None:
        name = _RENAMED.get(symbol, symbol.removeprefix("_"))
        if name.startswith("cuda_dialect") and name in FUNCTIONS:
            return self.entry_point(FUNCTIONS[name])
        return super().address_of(name)

    def new_module(self, codes: list[images.Code]) -> Module:
        return Module(codes, self.session.runtime.arch, functools.partial(Program, language="cute"))


def _keeping_ptx(compile: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler embeds machine code alone. This adds the PTX from which that was made."""

    @functools.wraps(compile)
    def compile_with_ptx(self: Any, module: Any, pipeline: str, *args: Any, **keywords: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            if not _KEPT_PTX.search(pipeline):
                pipeline = pipeline.replace(
                    _LOWERING, f"{_LOWERING}dump-ptx-path='{folder}/module' "
                )
            compiled = compile(self, module, pipeline, *args, **keywords)
            kept, chip = _KEPT_PTX.search(pipeline), re.findall(r"cubin-chip=(\w+)", pipeline)
            if kept and chip and (path := Path(f"{kept[1]}.{chip[-1]}.ptx")).exists():
                _embed(compiled, path.read_bytes().rstrip(b"\0"))
        return compiled

    return compile_with_ptx


def _embed(module: Any, ptx: bytes) -> None:
    from cutlass._mlir import ir

    target = target_of(ptx.decode(errors="replace"))
    for operation in module.body.operations:
        attributes = operation.attributes
        if operation.operation.name != "llvm.mlir.global" or "value" not in attributes:
            continue
        value = attributes["value"]
        if target and isinstance(value, ir.StringAttr) and value.value_bytes.startswith(_FATBIN):
            image = images.with_ptx(value.value_bytes, ptx, target)
            kind = ir.Type.parse(f"!llvm.array<{len(image)} x i8>", module.context)
            attributes["value"] = ir.StringAttr.get(image, module.context)
            attributes["global_type"] = ir.TypeAttr.get(kind, module.context)


function("cuda_dialect_launch_kernel(kernel, int[3] grid, int[3] block, pointers, smem, stream)")(
    launches.launch
)


@function("cuda_dialect_init_library_once(state, initialize, load, set_error) -> int")
def _initialize_once(cuda: Session, state: int, initialize: int, load: int, set_error: int) -> int:
    """The tvm-ffi route's first call loads the module on each GPU, and keeps it in ``state``."""
    library, pointer = ctypes.c_uint64.from_address(state), ctypes.c_void_p
    if library.value:
        return 0
    status = ctypes.CFUNCTYPE(ctypes.c_int, pointer)(initialize)(state)
    for device in range(devices.count_devices(cuda) if load else 0):
        status = status or ctypes.CFUNCTYPE(ctypes.c_int, pointer, ctypes.c_int)(load)(
            state, device
        )
    if not status:
        return 0
    library.value = 0
    text = ctypes.c_char_p
    ctypes.CFUNCTYPE(None, text, text)(set_error)(
        b"CUDADialectError", b"CUDA Error Code: %d" % status
    )
    return -1


@function("cuda_dialect_unload_library_once(state)")
def _unload_once(cuda: Session, state: int) -> None:
    if library := ctypes.c_uint64.from_address(state).value:
        loading.unload(cuda, library)
        ctypes.c_uint64.from_address(state).value = 0
