"""The global memory that host code allocates between its kernels, for a :class:`Machine`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

import tvm_ffi

from ..core.native import entry_point
from .cuda_module import current_call

_CUDA = 2  # kDLCUDA
_Stock = Callable[..., int]


def _allocate(stock: _Stock, kind: int, device: int, nbytes: int, *hints: int) -> int:
    if kind & 0xFF != _CUDA:
        return stock(kind, device, nbytes, *hints)
    stream, _ = current_call.get()
    return stream._system.allocate("workspace", stream.gpu, nbytes)


def _free(stock: _Stock, kind: int, device: int, address: int, *_: int) -> int:
    if kind & 0xFF != _CUDA:
        return stock(kind, device, address, 0, 0)
    current_call.get()[0]._system.free(address)
    return 0


@functools.cache
def _functions() -> list[tuple[bytes, int, int]]:
    """For each of the two: the name by which host code finds it, TVM's address and ours."""
    runtime = ctypes.CDLL("libtvm_runtime.so")  # It is loaded, and is found by its soname.
    kind = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_uint64] * 5)

    def replace(name: str, body: Callable[..., int]) -> tuple[bytes, int, int]:
        stock = kind((name, runtime))
        ours = entry_point(lambda words: body(stock, *words[:5]))
        return f"__{name}".encode(), ctypes.cast(stock, ctypes.c_void_p).value or 0, ours

    return [
        replace("TVMBackendAllocWorkspace", _allocate),
        replace("TVMBackendFreeWorkspace", _free),
    ]


@contextlib.contextmanager
def simulated() -> Iterator[None]:
    """Host code that is first looked up within this allocates on the current stream's GPU."""
    register = ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi()).TVMFFIEnvModRegisterContextSymbol
    for name, _, ours in _functions():
        register(name, ctypes.c_void_p(ours))
    try:
        yield
    finally:
        for name, stock, _ in _functions():
            register(name, ctypes.c_void_p(stock))
