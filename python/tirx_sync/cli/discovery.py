"""What a file holds: its kernels, wherever it keeps them, and what would only make kernels."""

from __future__ import annotations

import ast
import collections
import dataclasses
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping, ValuesView
from types import CodeType, SimpleNamespace
from typing import Any, TypeAlias

import tvm

from ..compiler.source_lines import location

Kernel: TypeAlias = tvm.tirx.PrimFunc | tvm.IRModule

_DECORATORS = {"prim_func", "ir_module", "specialize"}
_TYPES = ("PrimFunc", "IRModule")


def functions_of(kernel: Kernel) -> list[tvm.tirx.PrimFunc]:
    every = kernel.functions.values() if isinstance(kernel, tvm.IRModule) else [kernel]
    return [func for func in every if isinstance(func, tvm.tirx.PrimFunc)]


def kernels_in(names: Mapping[str, Any], module: str) -> dict[str, Kernel]:
    """Each kernel under ``names``, by the expression that gives it, such as ``CONFIGS[0]``."""
    return {name: value for name, value in _walk(names, module) if isinstance(value, Kernel)}


def _walk(names: Mapping[str, Any], module: str) -> Iterator[tuple[str, Any]]:
    """Every value, within containers and within the objects of the classes of ``module`` too."""
    opened: set[int] = set()
    pending = [(name, value) for name, value in names.items() if not name.startswith("__")][::-1]
    while pending:
        name, value = pending.pop()
        yield name, value
        if id(value) not in opened and not isinstance(value, Kernel):
            opened.add(id(value))
            pending += reversed(_parts(name, value, module))


def _parts(name: str, value: Any, module: str) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        keys = [
            (f"list({name})[{i}]", key) for i, key in enumerate(value) if isinstance(key, Kernel)
        ]
        return keys + [(f"{name}[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, set | frozenset | ValuesView):
        return [(f"list({name})[{index}]", item) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        attributes = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    elif isinstance(value, SimpleNamespace) or (
        (value if isinstance(value, type) else type(value)).__module__ == module
    ):
        attributes = getattr(value, "__dict__", {})
    else:
        return []
    return [(f"{name}.{key}", item) for key, item in attributes.items() if key[:2] != "__"]


def unused_factories(
    tree: ast.Module, names: Mapping[str, Any], kernels: Collection[Kernel]
) -> dict[str, str]:
    """What would give kernels if it were called or iterated, and gave none: name and use."""
    functions = [func for kernel in kernels for func in functions_of(kernel)]
    places = filter(None, (location(func.body.span) for func in functions))
    lines = {place.line for place in places if place.file == names["__file__"]}
    definitions = dict(_definitions(tree.body))
    makers = {name for name, node in definitions.items() if _defines_kernel(node)}
    unused = [
        name
        for name, node in definitions.items()
        if name in makers and not any(node.lineno <= n <= (node.end_lineno or 0) for n in lines)
    ]
    factories = makers | {name for name, value in names.items() if _is_factory(value)}
    run = [s for s in tree.body if not isinstance(s, ast.FunctionDef | ast.ClassDef | ast.If)]
    for name, node in definitions.items():
        returned = [each for each in ast.walk(node) if isinstance(each, ast.Return | ast.Yield)]
        annotated = node.returns and any(kind in ast.unparse(node.returns) for kind in _TYPES)
        if name not in makers and (annotated or factories & _results(returned)):
            factories.add(name)
            unused += [name] if name not in _called(run) else []
    uses = {name: f"{name}(...)" for name in unused}
    symbols = {str(func.attrs.get("global_symbol", "")) for func in functions}
    for name, value in _walk(names, names["__name__"]):
        if hasattr(type(value), "specialize") and not isinstance(value, Kernel):  # T.jit
            if name.rpartition(".")[2] not in symbols:
                uses[name] = f"{name}.specialize(...)"
        elif _defers(value, factories):
            uses[name] = f"{name}(...)" if callable(value) else f"list({name})"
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


def _definitions(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    for node in body:
        if isinstance(node, ast.FunctionDef) and not _DECORATORS & _names(node.decorator_list):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _definitions(node.body, f"{prefix}{node.name}.")


def _names(nodes: list[Any]) -> set[str]:
    every = (each for node in nodes for each in ast.walk(node))
    return {getattr(each, "attr", "") or getattr(each, "id", "") for each in every}


def _called(nodes: list[Any]) -> set[str]:
    calls = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call))
    return _names([call.func for call in calls])


def _results(returns: list[Any]) -> set[str]:
    """The functions whose results these statements give, and do not pass to another."""
    found, pending = set(), list(returns)
    while pending:
        if isinstance(node := pending.pop(), ast.Call):
            found.add(getattr(node.func, "id", ""))
        else:
            pending += ast.iter_child_nodes(node)
    return found


def _defines_kernel(node: ast.FunctionDef) -> bool:
    gives = any(isinstance(each, ast.Return | ast.Yield) and each.value for each in ast.walk(node))
    return gives and bool(_DECORATORS & _names(node.body))


def _is_factory(value: Any) -> bool:
    code = getattr(inspect.unwrap(value), "__code__", None) if inspect.isroutine(value) else None
    return isinstance(code, CodeType) and not _DECORATORS.isdisjoint(code.co_names)
