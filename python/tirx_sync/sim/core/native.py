"""The compiled parts: the core, and the shim that faces TVM's runtime."""

from __future__ import annotations

import ctypes
import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm_ffi

from ...diagnostics import SyncError
from ..findings.wording import Fact

_ENTRY_WORDS = 14  # See src/bindings/ffi/entry_points.cc.


def _load(name: str) -> Any:
    # An editable install keeps the libraries apart from the sources, in a second folder.
    package = importlib.import_module(__name__.partition(".")[0])
    for folder in package.__path__:
        if (path := Path(folder, "sim", "lib", f"lib{name}.so")).is_file():
            return tvm_ffi.load_module(path)
    raise RuntimeError(f"lib{name}.so was not built; reinstall tirx-sync with a C++20 compiler")


@functools.cache
def core() -> Any:
    return _load("tirx_sync_sim")


@functools.cache
def shim() -> Any:
    return _load("tirx_sync_shim")


def unwrap(attempt: Sequence[Any]) -> Any:
    """The result of a core function that returns either that or a fault."""
    result, fault = attempt
    if fault is not None:
        raise SyncError(Fact.unpack(fault, {}).finding())
    return result


def decode(text: Any) -> str:
    return bytes(text).decode(errors="backslashreplace")


@tvm_ffi.register_error("tirx_sync.sim.Carried")
class _Carried(Exception):
    """Crosses C++ in place of an exception, of which tvm-ffi would keep only the text."""

    held = threading.local()

    def __new__(cls, *args: Any) -> Any:
        # tvm-ffi builds the exception anew on the far side, and so gets the original.
        return vars(cls.held).pop("error", None) or super().__new__(cls, *args)


def entry_point(handler: Callable[[Any], int]) -> int:
    """The address of a new C function. ``handler`` gets its arguments, as an array of words."""
    is_running = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value
    read = (ctypes.c_uint64 * _ENTRY_WORDS).from_address
    return core().new_entry_point(callback(lambda words: handler(read(words))), is_running)


def callback(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, for C++ to call. What it raises reaches the Python caller unchanged."""

    def call(*args: Any) -> Any:
        try:
            return function(*args)
        except BaseException as error:
            vars(_Carried.held).clear()
            carrier = _Carried(f"{type(error).__name__}: {error}")
            _Carried.held.error = error
            raise carrier from None

    return call
