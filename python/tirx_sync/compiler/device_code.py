"""The statements of a function that run on the GPU: finding them, and rewriting only them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

Rule = Callable[[tirx.Stmt, tvm_ffi.StructuralMutator], tirx.Stmt]
"""Gives a statement's replacement. It reaches the children through ``mutator.default_mutate``."""

_KERNEL_ATTRIBUTES = ("tirx.device_entry", "thread_extent")
_SKIP_EXPRESSIONS = (tvm.ir.Expr, lambda expr, _mutator: expr)


def starts_kernel(stmt: tirx.Stmt) -> bool:
    """Whether the body of ``stmt`` is on the device even if ``stmt`` is on the host."""
    if isinstance(stmt, tirx.For):
        return stmt.kind == tirx.ForKind.THREAD_BINDING
    return isinstance(stmt, tirx.AttrStmt) and stmt.attr_key in _KERNEL_ATTRIBUTES


def has_kernel(func: tirx.PrimFunc) -> bool:
    statements: list[tirx.Stmt] = []
    tvm_ffi.structural_walk(func.body, ((tirx.AttrStmt, tirx.For), statements.append))
    return any(map(starts_kernel, statements))


def calls_on_host(func: tirx.PrimFunc) -> list[tuple[tirx.Stmt, tvm.ir.Call]]:
    """The calls that lie outside every kernel of ``func``, each with its statement."""
    found: list[tuple[tirx.Stmt, tvm.ir.Call]] = []

    def record(stmt: tirx.Stmt, _: tvm_ffi.StructuralMutator) -> tirx.Stmt:
        found.extend((stmt, call) for call in nodes_in(stmt, tvm.ir.Call))
        return stmt

    def descend(stmt: tirx.Stmt, mutator: tvm_ffi.StructuralMutator) -> tirx.Stmt:
        return stmt if starts_kernel(stmt) else mutator.default_mutate(stmt)

    simple = (tirx.Bind, tirx.BufferStore, tirx.Evaluate)
    callbacks = [(simple, record), ((tirx.AttrStmt, tirx.For), descend), _SKIP_EXPRESSIONS]
    tvm_ffi.structural_mutate(func.body, callbacks)
    return found


def rewrite(func: tirx.PrimFunc, types: tuple[type, ...], rule: Rule) -> tirx.PrimFunc:
    """Apply ``rule`` to the device statements of ``types`` in a function bound to a target."""
    target = func.attrs.get("target")
    if target is None or target.kind.name != "cuda":
        return func

    def on_device(stmt: tirx.Stmt) -> tirx.Stmt:
        return tvm_ffi.structural_mutate(stmt, [(types, rule), _SKIP_EXPRESSIONS])

    def on_host(stmt: tirx.Stmt, mutator: tvm_ffi.StructuralMutator) -> tirx.Stmt:
        return on_device(stmt) if starts_kernel(stmt) else mutator.default_mutate(stmt)

    if target.host is None:  # A function that kernels call.
        return func.with_body(on_device(func.body), func.span)
    callbacks = [((tirx.AttrStmt, tirx.For), on_host), _SKIP_EXPRESSIONS]
    return func.with_body(tvm_ffi.structural_mutate(func.body, callbacks), func.span)


def nodes_in(root: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """Every node of that kind under ``root``."""
    nodes: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, nodes.append))
    return nodes
