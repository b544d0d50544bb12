"""What in a file would make kernels, but gave none when the file was imported.

Each place that defines a kernel, in the file or in what its functions refer to, must have given a
kernel that is checked. If it has not, the file's function that leads there is named. So is each
function, partial or iterator that would only call a factory with other arguments.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import tvm
from tvm.script import tirx as T

from ..compiler.device_code import nodes_in
from ..compiler.source_lines import location
from .discovery import OWN_PACKAGES, Kernel, functions_of, walk

# The names of TVM's functions that make a kernel. `T.jit` shares its name with other libraries'.
_MAKERS = {"prim_func", "ir_module", "specialize", "from_source", "create_prim_func"}
_TYPES = ("PrimFunc", "IRModule")
_Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
_Extent: TypeAlias = tuple[str, int, int]  # A file, a first line and a last.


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

    words = _MAKERS | {name for name, value in names.items() if _name_of(value) in _MAKERS}
    definitions = list(_definitions(tree))
    factories = {name for name, value in names.items() if _is_factory(value)}
    uses: dict[str, str | None] = {}
    for name, node in definitions:
        is_kernel = bool(words & _names(node.decorator_list))
        if is_kernel or words & _names(node.body) or "PrimFunc" in _called(node.body):
            factories.add(name)
            # A factory may choose among several kernels, and each must have been made.
            inner = [each for each in ast.walk(node) if isinstance(each, _Function)]
            sites = [each for each in inner if words & _names(each.decorator_list)] or [node]
            if not all(gave_one(names["__file__"], s.lineno, s.end_lineno or 0) for s in sites):
                uses[name] = None if is_kernel else f"{name}(...)"
    run = [s for s in tree.body if not isinstance(s, _Function | ast.ClassDef | ast.If)]
    for name, node in definitions:
        annotated = node.returns and any(kind in ast.unparse(node.returns) for kind in _TYPES)
        if name not in factories and (annotated or _gives_result_of(node, factories, names)):
            factories.add(name)
            if name not in _called(run):
                uses[name] = f"{name}(...)"
    symbols = {str(func.attrs.get("global_symbol", "")) for func in functions}
    for name, value in walk(names, names["__name__"]):
        if hasattr(type(value), "specialize") and not isinstance(value, Kernel):  # T.jit
            if name.rpartition(".")[2] not in symbols:
                uses[name] = f"{name}.specialize(...)"
        elif _defers(value, factories):
            name = name.partition(".<")[0]
            uses.setdefault(name, f"{name}(...)" if callable(value) else f"list({name})")
        elif name.endswith("]") and ".<" not in name and _is_factory(value):  # In a table.
            if _name_of(value) not in uses and not gave_one(
                *_extent(inspect.unwrap(value).__code__)
            ):
                uses[name] = f"{name}(...)"
    for name, value in walk(names, names["__name__"]):
        if isinstance(value, FunctionType) and value.__module__ == names["__name__"]:
            makers = (  # Another maker of this file is named by itself.
                code
                for code in _makers_behind(value)
                if code is value.__code__ or code.co_filename != names["__file__"]
            )
            if not all(gave_one(*_extent(code)) for code in makers):
                is_local = "<" in value.__qualname__  # A lambda, or one that a function made.
                name = name.partition(".<")[0] if is_local else value.__qualname__
                uses.setdefault(name, f"{name}(...)")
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
    return isinstance(code, CodeType) and not _MAKERS.isdisjoint(code.co_names)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


def _extent(code: CodeType) -> _Extent:
    lines = [line for each in _nested(code) for *_, line in each.co_lines() if line]
    return code.co_filename, code.co_firstlineno, max(lines)


def _makers_behind(start: FunctionType) -> Iterator[CodeType]:
    """The functions that make a kernel, among all that ``start`` can reach by name."""
    seen: dict[int, Any] = {}  # It keeps them alive, so that no id is used again.
    pending = [start]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        with contextlib.suppress(Exception):  # Any library's lazy object may refuse.
            if not isinstance(value, FunctionType):
                pending += _held_by(value)
            elif _may_make_kernels(value.__module__):
                words, named = _referents(value)
                if words & _MAKERS or any(
                    each is T.jit or _name_of(each) in _MAKERS for each in named
                ):
                    yield value.__code__
                pending += named


def _referents(function: FunctionType) -> tuple[set[str], list[Any]]:
    """The names that a function uses, and the values that they may stand for."""
    codes = list(_nested(function.__code__))
    words = {word for code in codes for word in code.co_names}
    named = [function.__globals__.get(word, sys.modules.get(word)) for word in words]
    named += [cell.cell_contents for cell in function.__closure__ or ()]
    named += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    modules = set()
    for each in named:  # It grows, so that `package.module.make` is found.
        if isinstance(each, ModuleType) and each not in modules:
            modules.add(each)
            named += [vars(each)[word] for word in words & vars(each).keys()]
    return words, named


def _held_by(value: Any) -> list[Any]:
    """What calling, indexing or iterating over ``value`` may lead to."""
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return (
            [*vars(value).values(), *value.__bases__] if _may_make_kernels(value.__module__) else []
        )
    if isinstance(value, ModuleType):
        return []
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__]
    return [type(value), inspect.getattr_static(value, "__wrapped__", None)]


def _may_make_kernels(name: str) -> bool:
    """Whether a module is the user's own, or is an installed one that imports TVM."""
    package, names = name.partition(".")[0], vars(sys.modules[name])
    if package in OWN_PACKAGES or package in sys.stdlib_module_names:
        return False
    modules = (each.__name__ for each in names.values() if type(each) is ModuleType)
    return "-packages" not in names["__file__"] or any(m.split(".")[0] == "tvm" for m in modules)
