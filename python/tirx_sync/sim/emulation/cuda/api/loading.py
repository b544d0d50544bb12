"""Modules and libraries, and the calls by which nvcc's generated code registers its own."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import TYPE_CHECKING

from .. import images
from ..errors import CudaError, require
from ..modules import Kernel, Module
from ..session import Session
from ..signatures import function

if TYPE_CHECKING:
    from ..libraries import Client

_OPTIONS = "jit_options, jit_values, int jit_count, options, values, int count"


@function(
    "cuModuleLoadData(out CUmodule, image)",
    "cuModuleLoadDataEx(out CUmodule, image, int count, options, values)",
    "cuModuleLoadFatBinary(out CUmodule, image)",
    f"cuLibraryLoadData(out CUlibrary, image, {_OPTIONS})",
    f"cudaLibraryLoadData(out cudaLibrary_t, image, {_OPTIONS})",
    "__cudaRegisterFatBinary(image) -> pointer",
)
def load(cuda: Session, image: int, client: Client | None = None) -> int:
    require(image, "the image is a null pointer")
    codes = images.read(image)
    return cuda.add(client.new_module(codes) if client else Module(codes, cuda.runtime.arch))


@function(
    "cuModuleLoad(out CUmodule, str path)",
    f"cuLibraryLoadFromFile(out CUlibrary, str path, {_OPTIONS})",
)
def load_file(cuda: Session, path: str, client: Client | None = None) -> int:
    try:
        image = ctypes.create_string_buffer(Path(os.fsdecode(path)).read_bytes())
    except OSError as error:
        raise CudaError("FileNotFound", str(error)) from None
    return load(cuda, ctypes.addressof(image), client)


@function("cuModuleUnload(module)", "cuLibraryUnload(module)", "cudaLibraryUnload(module)")
def unload(cuda: Session, module: int) -> None:
    for kernel in cuda.get(module, Module).handles.values():
        cuda.remove(kernel, Kernel)
    cuda.remove(module, Module)


@function(
    "cuModuleGetFunction(out CUfunction, module, str name)",
    "cuLibraryGetKernel(out CUkernel, module, str name)",
    "cudaLibraryGetKernel(out cudaKernel_t, module, str name)",
)
def get_kernel(cuda: Session, module: int, name: str) -> int:
    loaded = cuda.get(module, Module)
    if name not in loaded.handles:
        require(name in loaded.kernels, f"the module has no kernel {name}", "SymbolNotFound")
        loaded.handles[name] = cuda.add(Kernel(loaded, name))
    return loaded.handles[name]


@function("cuLibraryGetKernelCount(out int, module)", "cudaLibraryGetKernelCount(out int, module)")
def count_kernels(cuda: Session, module: int) -> int:
    return len(cuda.get(module, Module).kernels)


@function("cuLibraryEnumerateKernels(kernels, int count, module)")
def list_kernels(cuda: Session, kernels: int, count: int, module: int) -> None:
    for index, name in enumerate(cuda.get(module, Module).kernels[:count]):
        ctypes.c_uint64.from_address(kernels + 8 * index).value = get_kernel(cuda, module, name)


def find_kernel(cuda: Session, kernel: int) -> Kernel:
    """``kernel`` is a handle, or the address of a registered function on the host."""
    return cuda.kernels.get(kernel) or cuda.get(kernel, Kernel)


@function(
    "cuKernelGetFunction(out CUfunction, kernel)",
    "cudaGetKernel(out cudaKernel_t, kernel)",
    "cudaGetFuncBySymbol(out cudaFunction_t, kernel)",
    "__cudaGetKernel(out cudaKernel_t, kernel)",
)
def convert_kernel(cuda: Session, kernel: int) -> int:
    """One handle serves as every kind."""
    find_kernel(cuda, kernel)
    return kernel


@function("cuLibraryGetModule(out CUmodule, module)")
def convert_module(cuda: Session, module: int) -> int:
    cuda.get(module, Module)
    return module


def _find_variable(cuda: Session, module: Module, name: str) -> tuple[int, int]:
    found = cuda.runtime.system.find_variable(module.program, name, cuda.runtime.device.index)
    if found is None:
        raise CudaError("SymbolNotFound", f"the module has no variable {name}")
    return found


@function(
    "cuModuleGetGlobal(out CUdeviceptr, out size_t, module, str name)",
    "cuLibraryGetGlobal(out CUdeviceptr, out size_t, module, str name)",
    "cudaLibraryGetGlobal(out pointer, out size_t, module, str name)",
)
def get_global(cuda: Session, module: int, name: str) -> tuple[int, int]:
    return _find_variable(cuda, cuda.get(module, Module), name)


def find_symbol(cuda: Session, symbol: int) -> tuple[int, int]:
    """The address and size on the current GPU of the variable that the host has at ``symbol``."""
    require(symbol in cuda.variables, f"{symbol:#x} is not a device variable", "InvalidSymbol")
    return _find_variable(cuda, *cuda.variables[symbol])


@function("cudaGetSymbolAddress(out pointer, symbol)")
def get_symbol_address(cuda: Session, symbol: int) -> int:
    return find_symbol(cuda, symbol)[0]


@function("cudaGetSymbolSize(out size_t, symbol)")
def get_symbol_size(cuda: Session, symbol: int) -> int:
    return find_symbol(cuda, symbol)[1]


@function("__cudaRegisterFunction(module, host, device, str name)")
def register_kernel(cuda: Session, module: int, host: int, name: str) -> None:
    cuda.kernels[host] = Kernel(cuda.get(module, Module), name)


@function("__cudaRegisterVar(module, host, device, str name)")
def register_variable(cuda: Session, module: int, host: int, name: str) -> None:
    cuda.variables[host] = cuda.get(module, Module), name


@function("__cudaRegisterManagedVar(module, pointer, device, str name)")
def register_managed_variable(cuda: Session, module: int, pointer: int, name: str) -> None:
    """Host code reaches the variable through ``pointer``."""
    address, size = get_global(cuda, module, name)
    cuda.cpu.watch(address, size)
    ctypes.c_uint64.from_address(pointer).value = address
    register_variable(cuda, module, address, name)


@function(
    "__cudaRegisterFatBinaryEnd(module) -> int",
    "__cudaUnregisterFatBinary(module) -> int",
    "__cudaInitModule(module) -> int",
)
def is_loaded(cuda: Session) -> int:
    """A program's modules are ready once they are registered, and last as long as it does."""
    return 1
