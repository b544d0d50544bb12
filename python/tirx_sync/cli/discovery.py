"""What a file holds: its kernels, wherever it keeps them, and what would only make kernels."""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import gc
import inspect
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, ValuesView
from types import CodeType, FrameType, ModuleType, TracebackType
from typing import Any, TypeAlias

import numpy as np
import tvm
import tvm_ffi

from ..compiler.device_code import nodes_in
from ..compiler.source_lines import location

Kernel: TypeAlias = tvm.tirx.PrimFunc | tvm.IRModule

_DECORATORS = {"prim_func", "ir_module", "specialize", "from_source"}
_TYPES = ("PrimFunc", "IRModule")
_Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
_ATOMS = (int, float, str, bytes, type(None), *weakref.ProxyTypes)
_OWN_PACKAGES = ("tvm", "tirx_sync")  # Their objects hold kernels that are already lowered.
_NOT_OPENED = (tvm.tirx.PrimFunc, tvm.IRModule, ModuleType, CodeType, FrameType, TracebackType)


def functions_of(kernel: Kernel) -> list[tvm.tirx.PrimFunc]:
    every = kernel.functions.values() if isinstance(kernel, tvm.IRModule) else [kernel]
    return [func for func in every if isinstance(func, tvm.tirx.PrimFunc)]


def kernels_in(names: Mapping[str, Any], module: str) -> dict[str, Kernel]:
    """Each kernel under ``names``, by the expression that gives it, such as ``CONFIGS[0]``."""
    found = [(name, value) for name, value in _walk(names, module) if isinstance(value, Kernel)]
    first = {id(value): name for name, value in reversed(found)}
    first |= {id(value): name for name, value in found if name in names}
    return {name: value for name, value in found if name in names or first[id(value)] == name}


def _walk(names: Mapping[str, Any], module: str) -> Iterator[tuple[str, Any]]:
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
    elif (value.__module__ == module) if is_code else (package not in _OWN_PACKAGES):
        attributes = getattr(value, "__dict__", {})
        yield from ((attribute, key, each) for key, each in attributes.items() if key[:2] != "__")
        if not isinstance(value, type):  # Slots, closures, and what a partial or an iterator holds.
            named = {id(attributes), *map(id, attributes.values())}
            unnamed = (each for each in gc.get_referents(value) if id(each) not in named)
            yield from (("{}.<{}>".format, key, each) for key, each in enumerate(unnamed))


def skipped(
    tree: ast.Module, names: Mapping[str, Any], kernels: Collection[Kernel]
) -> dict[str, str | None]:
    """What stands for kernels and gave none: its name, and the expression that would give them.

    There is no expression for a kernel whose definition did not run, or was replaced.
    """
    functions = [func for kernel in kernels for func in functions_of(kernel)]
    spans = (stmt.span for func in functions for stmt in nodes_in(func.body, tvm.tirx.Stmt))
    places = set(filter(None, map(location, spans)))

    def gave_one(file: str, first: int, last: int) -> bool:
        return any(place.file == file and first <= place.line <= last for place in places)

    words = _DECORATORS | {name for name, value in names.items() if _name_of(value) in _DECORATORS}
    definitions = list(_definitions(tree))
    factories = {name for name, value in names.items() if _is_factory(value)}
    uses: dict[str, str | None] = {}
    for name, node in definitions:
        is_kernel = bool(words & _names(node.decorator_list))
        if is_kernel or words & _names(node.body):
            factories.add(name)
            if not gave_one(names["__file__"], node.lineno, node.end_lineno or 0):
                uses[name] = None if is_kernel else f"{name}(...)"
    run = [s for s in tree.body if not isinstance(s, _Function | ast.ClassDef | ast.If)]
    for name, node in definitions:
        annotated = node.returns and any(kind in ast.unparse(node.returns) for kind in _TYPES)
        if name not in factories and (annotated or _gives_result_of(node, factories, names)):
            factories.add(name)
            if name not in _called(run):
                uses[name] = f"{name}(...)"
    symbols = {str(func.attrs.get("global_symbol", "")) for func in functions}
    for name, value in _walk(names, names["__name__"]):
        if hasattr(type(value), "specialize") and not isinstance(value, Kernel):  # T.jit
            if name.rpartition(".")[2] not in symbols:
                uses[name] = f"{name}.specialize(...)"
        elif _defers(value, factories):
            name = name.partition(".<")[0]
            uses.setdefault(name, f"{name}(...)" if callable(value) else f"list({name})")
        elif name.endswith("]") and ".<" not in name and _is_factory(value):  # In a table.
            code = inspect.unwrap(value).__code__
            lines = [line for *_, line in code.co_lines() if line]
            inner = (each for each in code.co_consts if isinstance(each, CodeType))
            lines += [line for each in inner for *_, line in each.co_lines() if line]
            if _name_of(value) not in uses and not gave_one(
                code.co_filename, min(lines), max(lines)
            ):
                uses[name] = f"{name}(...)"
    return uses


def _defers(value: Any, factories: set[str]) -> bool:
    """Whether it is a partial, a lambda or an iterator that would call a factory."""
    if isinstance(value, functools.partial):
        return _is_factory(value.func)
    if isinstance(value, map):
        return _is_factory(value.__reduce__()[1][0])
    if inspect.isgenerator(value):
        return not factories.isdisjoint(value.gi_code.co_names)
    is_lambda = inspect.isfunction(value) and value.__name__ == "<lambda>"
    return is_lambda and not factories.isdisjoint(value.__code__.co_names)


def _definitions(parent: ast.AST, prefix: str = "") -> Iterator[tuple[str, _Function]]:
    """The functions and methods that lie in no function, under an ``if`` or a ``try`` too."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, _Function):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _definitions(node, f"{prefix}{node.name}.")
        elif not isinstance(node, ast.expr):
            yield from _definitions(node, prefix)


def _name_of(value: Any) -> str:
    return getattr(value, "__name__", "") if inspect.isroutine(value) else ""


def _names(nodes: list[Any]) -> set[str]:
    every = (each for node in nodes for each in ast.walk(node))
    return {getattr(each, "attr", "") or getattr(each, "id", "") for each in every}


def _called(nodes: list[Any]) -> set[str]:
    calls = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call))
    return _names([call.func for call in calls])


def _gives_result_of(node: _Function, factories: set[str], names: Mapping[str, Any]) -> bool:
    """Whether it returns or yields what a factory gave it, and does not just pass that on."""
    nodes = list(ast.walk(node))
    pending: list[ast.AST] = [each for each in nodes if isinstance(each, ast.Return | ast.Yield)]
    assigned = [each for each in nodes if isinstance(each, ast.Assign)]
    while pending:
        match each := pending.pop():
            case ast.Call(ast.Attribute(ast.Name(owner), attribute)):
                held = inspect.getattr_static(names.get(owner), attribute, None)
                if _is_factory(held):
                    return True
            case ast.Call(function):
                if getattr(function, "id", "") in factories:
                    return True
            case ast.Name(name):
                pending += [a.value for a in assigned if name in _names(a.targets)]
                assigned = [a for a in assigned if name not in _names(a.targets)]
            case _:
                pending += ast.iter_child_nodes(each)
    return False


def _is_factory(value: Any) -> bool:
    code = getattr(inspect.unwrap(value), "__code__", None) if inspect.isroutine(value) else None
    return isinstance(code, CodeType) and not _DECORATORS.isdisjoint(code.co_names)
