"""The kernels that a file holds, wherever it keeps them."""

from __future__ import annotations

import collections
import contextlib
import gc
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, ValuesView
from types import CodeType, FrameType, ModuleType, TracebackType
from typing import Any, TypeAlias

import numpy as np
import tvm
import tvm_ffi

Kernel: TypeAlias = tvm.tirx.PrimFunc | tvm.IRModule

_ATOMS = (int, float, str, bytes, type(None), *weakref.ProxyTypes)
OWN_PACKAGES = ("tvm", "tirx_sync")  # Their objects hold kernels that are already lowered.
_NOT_OPENED = (tvm.tirx.PrimFunc, tvm.IRModule, ModuleType, CodeType, FrameType, TracebackType)


def functions_of(kernel: Kernel) -> list[tvm.tirx.PrimFunc]:
    every = kernel.functions.values() if isinstance(kernel, tvm.IRModule) else [kernel]
    return [func for func in every if isinstance(func, tvm.tirx.PrimFunc)]


def kernels_in(names: Mapping[str, Any], module: str) -> dict[str, Kernel]:
    """Each kernel under ``names``, by the expression that gives it, such as ``CONFIGS[0]``."""
    found = [(name, value) for name, value in walk(names, module) if isinstance(value, Kernel)]
    first = {id(value): name for name, value in reversed(found)}
    first |= {id(value): name for name, value in found if name in names}
    return {name: value for name, value in found if name in names or first[id(value)] == name}


def walk(names: Mapping[str, Any], module: str) -> Iterator[tuple[str, Any]]:
    """Every value that ``names`` hold, short of other modules and their classes and functions."""
    opened: dict[int, Any] = {}  # It keeps them alive, so that no id is used again.
    pending = [(name, value) for name, value in names.items() if not name.startswith("__")][::-1]
    while pending:
        name, value = pending.pop()
        yield name, value
        if id(value) not in opened and not isinstance(value, _NOT_OPENED):
            opened[id(value)] = value
            parts = []
            with contextlib.suppress(Exception):  # Any library's lazy object may refuse.
                for form, key, part in _parts(value, module):
                    if type(part) not in _ATOMS:
                        parts.append((form(name, key), part))
            pending += reversed(parts)


def _parts(value: Any, module: str) -> Iterator[tuple[Callable[..., str], Any, Any]]:
    """What ``value`` holds, each after the form of its name and its key in that form."""
    item, listed, attribute = "{}[{!r}]".format, "list({})[{}]".format, "{}.{}".format
    is_code = isinstance(value, type) or inspect.isfunction(value)
    package = type(value).__module__.partition(".")[0]
    if isinstance(value, Mapping):
        if not (type(value) is dict and "__builtins__" in value):  # Those are a module's names.
            yield from ((listed, index, key) for index, key in enumerate(value))
            yield from ((item, key, each) for key, each in value.items())
    elif isinstance(value, list | tuple | collections.deque | tvm_ffi.Array):
        yield from ((item, key, each) for key, each in enumerate(value))
    elif isinstance(value, set | frozenset | ValuesView):
        yield from ((listed, key, each) for key, each in enumerate(value))
    elif isinstance(value, np.ndarray):
        if value.dtype == object:
            yield from ((item, index, each) for index, each in np.ndenumerate(value))
    elif (value.__module__ == module) if is_code else (package not in OWN_PACKAGES):
        attributes = getattr(value, "__dict__", {})
        yield from ((attribute, key, each) for key, each in attributes.items() if key[:2] != "__")
        if not isinstance(value, type):  # Slots, closures, and what a partial or an iterator holds.
            named = {id(attributes), *map(id, attributes.values())}
            unnamed = (each for each in gc.get_referents(value) if id(each) not in named)
            yield from (("{}.<{}>".format, key, each) for key, each in enumerate(unnamed))
