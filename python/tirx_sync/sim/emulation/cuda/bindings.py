"""``cuda.bindings.driver`` and ``cuda.bindings.runtime`` on the simulated GPUs.

Their functions take C's parameters less the results, and return a status and then the results.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from cuda.bindings import driver

from ..device import Runtime
from . import api  # noqa: F401  (importing it registers the functions)
from .errors import CudaError, NotEmulated
from .session import Session
from .signatures import FUNCTIONS, Function

_ARRAYS = {"u64[]": np.uint64, "u32[]": np.uint32, "i32[]": np.int32}


def install(runtime: Runtime, module: ModuleType) -> None:
    """Replace the functions of one of the two modules, for the rest of the process."""
    session = Session.of(runtime)
    for name, original in list(vars(module).items()):
        if not name.startswith("cu") or isinstance(original, type) or not callable(original):
            continue
        if name not in FUNCTIONS:
            setattr(module, name, functools.partial(_refuse, f"{module.__name__}.{name}"))
            continue
        call = functools.partial(_call, session, module, FUNCTIONS[name])
        if name in _IRREGULAR:
            call = functools.partial(_IRREGULAR[name], call, module)
        setattr(module, name, _with_signature_of(original, call))


def _refuse(name: str, *_args: Any, **_keywords: Any) -> None:
    raise NotEmulated(name)


def _with_signature_of(original: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    signature = functools.cache(lambda: inspect.signature(original))

    @functools.wraps(original)
    def bind(*args: Any, **keywords: Any) -> Any:
        bound = signature().bind(*args, **keywords)
        bound.apply_defaults()
        return call(*bound.args)

    return bind


def _call(session: Session, module: ModuleType, function: Function, *args: Any) -> tuple[Any, ...]:
    given = iter(args)
    held: list[Any] = []  # It keeps alive what the arguments point to.
    arguments: dict[str, Any] = {}
    structs = {}
    for parameter in function.parameters:
        if parameter.out and parameter.name:
            structs[parameter.name] = getattr(module, parameter.type)()
            arguments[parameter.name] = structs[parameter.name].getPtr()
        elif parameter.type == "int[3]":
            arguments[parameter.name] = [int(next(given)) for _ in "xyz"]
        elif not parameter.out:
            value = next(given)
            if parameter.name in function.takes:
                arguments[parameter.name] = _to_c(parameter.type, value, held)
    statuses = driver.CUresult if function.is_driver else module.cudaError_t
    outs = [parameter for parameter in function.parameters if parameter.out]
    try:
        result = session.call(function, arguments)
    except CudaError as error:
        session.explain(function, error)
        return statuses(int(error.status)), *[None] * len(outs)
    if function.returns:
        return (statuses(result),) if function.returns == "status" else (statuses(0), result)
    results = iter(result if isinstance(result, tuple) else [result])
    return statuses(0), *(
        structs[out.name] if out.name else _from_c(module, out.type, next(results)) for out in outs
    )


def _to_c(kind: str, value: Any, held: list[Any]) -> Any:
    if kind == "str":
        return value.decode() if isinstance(value, bytes) else value
    if kind in _ARRAYS and value is not None:  # The room for five spares a check of the length.
        value = np.array([*map(int, value), *[0] * 5], _ARRAYS[kind]) if len(value) else None
    elif kind == "args" and isinstance(value, tuple):
        values = [
            each if type_ is None else type_(each.value if isinstance(each, type_) else each)
            for each, type_ in zip(*value, strict=True)
        ]
        held.append(values)
        pointers = [v.getPtr() if hasattr(v, "getPtr") else ctypes.addressof(v) for v in values]
        value = np.array(pointers, np.uint64)
    if value is None:
        return 0
    if isinstance(value, ctypes.c_void_p):
        return value.value or 0
    if hasattr(value, "__int__") and not isinstance(value, np.ndarray):
        return int(value)
    if hasattr(value, "getPtr"):
        return value.getPtr()
    # Text, such as PTX, needs the zero that a C string ends with.
    array = np.frombuffer(value + b"\0" if isinstance(value, bytes) else value, np.uint8)
    held.append(array)
    return array.ctypes.data


def _from_c(module: ModuleType, kind: str, value: Any) -> Any:
    return (
        [] if kind == "list" else getattr(module, kind)(value) if hasattr(module, kind) else value
    )


def _get_name(call: Any, module: ModuleType, length: int, device: Any) -> tuple[Any, ...]:
    name = bytearray(length)
    (status,) = call(name, length, device)
    return status, None if status else bytes(name)


def _list_kernels(call: Any, module: ModuleType, count: int, library: Any) -> tuple[Any, ...]:
    handles = np.zeros(count, np.uint64)
    (status,) = call(handles, count, library)
    return status, None if status else [module.CUkernel(int(handle)) for handle in handles]


def _exchange_mode(call: Any, module: ModuleType, mode: Any) -> tuple[Any, ...]:
    held = np.array([int(mode)], np.int32)
    return *call(held), type(mode)(int(held[0]))


def _count_nodes(call: Any, module: ModuleType, graph: Any, wanted: int) -> tuple[Any, ...]:
    status, count = call(graph, wanted)
    return status, [], count


def _set_pool_attribute(
    call: Any, module: ModuleType, pool: Any, attribute: Any, value: Any
) -> tuple[Any, ...]:
    return call(pool, attribute, np.array([int(value)], np.uint64))


def _get_pool_attribute(
    call: Any, module: ModuleType, pool: Any, attribute: Any
) -> tuple[Any, ...]:
    held = np.zeros(1, np.uint64)
    return *call(pool, attribute, held), driver.cuuint64_t(int(held[0]))


# Those whose results are not one value for each pointer.
_IRREGULAR: dict[str, Callable[..., tuple[Any, ...]]] = {
    "cuDeviceGetName": _get_name,
    "cuLibraryEnumerateKernels": _list_kernels,
    "cuThreadExchangeStreamCaptureMode": _exchange_mode,
    "cudaThreadExchangeStreamCaptureMode": _exchange_mode,
    "cudaMemPoolSetAttribute": _set_pool_attribute,
    "cudaMemPoolGetAttribute": _get_pool_attribute,
    "cudaGraphGetNodes": _count_nodes,
}
