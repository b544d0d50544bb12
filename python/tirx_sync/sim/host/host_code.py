"""Run the host code that TVM generates for a kernel, with a simulated GPU behind it."""

from __future__ import annotations

import functools
import numbers
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from ...compiler import cuda_source, options
from .. import tensor_map
from ..core.arrays import HostArray, Region
from ..core.native import shim
from ..core.program import Program
from ..core.system import LaunchShape
from ..streams import Stream
from . import cuda_module, workspaces
from .cuda_module import current_call

_compiling = threading.RLock()
# A Machine leaves TVM's CUDA runtime to the real GPU, if there is one. Host code needs these of it.
_RUNTIME: dict[str, Callable[..., Any]] = {
    "__tvm_set_device": lambda _type, _index: None,
    tensor_map.TVM_ENCODER: tensor_map.encode_for_tvm,
}


@dataclass(frozen=True)
class Compiled:
    """A host module that launches on the current stream. ``names`` are its entry's parameters."""

    module: tvm.runtime.Module
    entry: str
    names: list[str]
    dtypes: list[str]  # Of those that are scalars.

    def call(self, stream: Stream, names: list[Region], args: list[Any]) -> None:
        token = current_call.set((stream, names))
        try:
            self.module[self.entry](*args)
        finally:
            current_call.reset(token)


def compile_for(func: tvm.tirx.PrimFunc | tvm.IRModule, arch: str) -> Compiled:
    if isinstance(func, tvm.tirx.PrimFunc):
        func = tvm.IRModule.from_expr(func)
    if not isinstance(func, tvm.IRModule):
        raise TypeError(f"func must be a PrimFunc or an IRModule, got {type(func).__name__}")
    functions = {var.name_hint: body for var, body in func.functions.items()}
    if len(functions) != 1 and "main" not in functions:
        raise ValueError(f"a module must have one function or a 'main', got {sorted(functions)}")
    entry = functions["main"] if "main" in functions else next(iter(functions.values()))
    settings = (options.current(), tvm.transform.PassContext.current())
    with _compiling:  # So that the threads of several ranks compile a kernel once.
        return _compile(_Source(func, entry, (*functions.values(), *settings)), arch)


@dataclass(frozen=True)
class _Source:
    """Compares by the identity of a module's functions, and by the settings in force."""

    module: tvm.IRModule = field(compare=False)
    entry: tvm.tirx.PrimFunc = field(compare=False)
    key: tuple[object, ...]


@functools.lru_cache(maxsize=32)
def _compile(source: _Source, arch: str) -> Compiled:
    # The run reports what the checker would warn of. A caller who wants its errors gets them.
    with options.options(check="error" if options.current().check == "error" else "off"):
        host, _ = cuda_source.build(source.module, arch, line_info=True)
    imports = list(host.imports)
    host.clear_imports()
    for module in imports:
        if module.kind == "cuda":
            module = cuda_module.simulate(bytes(shim().serialize(module)), arch, _launch, _RUNTIME)
        host.import_module(module)
    entry = str(source.entry.attrs.get("global_symbol", "main"))
    if "TVMBackendAllocWorkspace" in host.inspect_source():
        with workspaces.simulated():
            host.get_function(entry)
    names = [parameter.name for parameter in source.entry.params]
    dtypes = [str(getattr(parameter.ty, "dtype", "")) for parameter in source.entry.params]
    return Compiled(host, entry, names, dtypes)


def _launch(code: Program, kernel: str, shape: LaunchShape, args: Sequence[bytes]) -> None:
    stream, names = current_call.get()
    stream._enqueue(code, kernel, shape, args, names)


def device_tensor(array: HostArray, address: int, name: str, gpu: int) -> tvm_ffi.Tensor:
    """A tensor shaped like ``array``, at ``address`` on a simulated GPU."""
    try:
        dtype = tvm_ffi.dtype(array.dtype)
    except ValueError:
        dtype = None
    if dtype is None or dtype.bits * dtype.lanes != array.item_bits:
        raise TypeError(f"{name} holds {array.dtype}, which TVM does not store as NumPy does")
    return shim().make_tensor(address, dtype, array.shape, array.strides, gpu)


def _integer(value: int, name: str, dtype: str) -> int:
    """TVM passes 64 signed bits, and would cut them to the parameter's width in silence."""
    if dtype.removeprefix("u") in ("int8", "int16", "int32", "int64"):
        limits = np.iinfo(dtype)
        if not limits.min <= value <= limits.max:
            raise ValueError(f"{name} has the type {dtype}, which cannot hold {value}")
    return value - 2**64 if 2**63 <= value < 2**64 and not dtype.startswith("float") else value


def scalar(value: object, name: str, dtype: str) -> bool | int | float:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return _integer(int(value), name, dtype)
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(
        f"{name} must be an array, a CPU tensor or a number, got {type(value).__name__}"
    )
