"""Statements, added from plain Python to the kernel that is being traced.

Protocols are plain Python rather than ``T.inline`` macros, so that their errors and their
instructions carry the user's line, and so that they also serve kernels made with an IRBuilder.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tvm.script import tirx as T

from ..compiler import operands
from ..compiler.expansion import Expr


def emit(*calls: Expr) -> None:
    for call in calls:
        T.evaluate(call)


@contextlib.contextmanager
def when(condition: Expr) -> Iterator[None]:
    """What is emitted within runs only where ``condition`` is true, or not zero."""
    guard = operands.guard(operands.plain(condition))
    if guard is None:
        yield
        return
    with T.If(guard), T.Then():
        yield


def register(dtype: str, value: Expr = None) -> Any:
    """A local buffer of one element."""
    buffer = T.alloc_local([1], dtype)
    if value is not None:
        T.buffer_store(buffer, value, [0])
    return buffer


@contextlib.contextmanager
def either(condition: Expr) -> Iterator[tuple[Any, Any]]:
    """The two arms of an ``if``, to enter in turn."""
    with T.If(condition):
        yield T.Then(), T.Else()
