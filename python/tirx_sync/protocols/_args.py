"""Checks on a protocol's arguments, reported at the user's line."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ..compiler import operands
from ..compiler.expansion import BrokenRule, Expr
from ..compiler.registry import trace_error

_P = ParamSpec("_P")
_R = TypeVar("_R")

POSITIVE = range(1, 2**31)


def _python(value: Any) -> Any:
    """``value`` with Python's numbers in place of NumPy's."""
    if type(value) in (tuple, list):
        return type(value)(map(_python, value))
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value


def checked(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """Turn a ``BrokenRule`` from ``method`` into a ``SyncError`` that names it and the line."""
    name = method.__qualname__.partition(".__")[0]
    untyped: Callable[..., _R] = method

    @functools.wraps(method)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return untyped(*map(_python, args), **{key: _python(kwargs[key]) for key in kwargs})
        except BrokenRule as broken:
            raise trace_error(f"{name}: {broken}", broken.rule, broken.fix) from None

    return call


def index(
    name: str, value: Any, allowed: Collection[int] = range(2**31), rule: str = "bad-argument"
) -> Expr:
    """An ``int32`` that may be computed at run time. A constant must be among ``allowed``."""
    return operands.integer(name, operands.plain(value), "int32", allowed, rule)


def static(
    name: str, value: Any, allowed: Collection[int] = POSITIVE, rule: str = "bad-argument"
) -> int:
    """An integer among ``allowed`` that is known while tracing."""
    known = operands.constant(index(name, value, allowed, rule))
    if known is None:
        raise BrokenRule(
            f"{name} must be known while tracing, got {operands.show(value)}",
            rule,
            "use a Python number; inside a kernel, name one with T.meta_var",
        )
    return known
