"""Which global memory a function may write. What it does not write is an input of its kernels."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi

from .syntax import Expr, identity, space_of


class Writes:
    """The writes of a whole function, on the host and in every launch.

    Their order does not count, because another thread or CTA may be further on in the text. They
    are recorded as expressions, and traced to their buffers only when a rule asks.
    """

    def __init__(self) -> None:
        self._sources: dict[int, list[Expr]] = {}
        self._targets: list[Expr] = []
        self._lent: list[Expr] = []
        self._stores: list[Any] = []
        self._anywhere = False
        self._whole: set[int] = set()
        self._elements: dict[int, list[Any]] = {}

    def derive(self, name: Expr, source: Expr) -> None:
        """``name``, a view, a variable or a tensor map, points where ``source`` does."""
        self._sources.setdefault(identity(name), []).append(source)

    def through(self, pointer: Expr) -> None:
        """Any part of the buffer that ``pointer`` leads to may be written."""
        self._targets.append(pointer)

    def lend(self, pointer: Expr) -> None:
        """Unseen code gets ``pointer``. In global memory it may find pointers to all the rest."""
        self._lent.append(pointer)

    def store(self, stmt: Any) -> None:
        self._stores.append(stmt)

    def anywhere(self) -> None:
        self._anywhere = True

    def stores_to(self, root: int) -> list[Any] | None:
        """The stores to constant indices of a buffer, if nothing else may write it."""
        while self._stores:
            stmt = self._stores.pop()
            constant = all(type(index).__name__ == "IntImm" for index in stmt.indices)
            if constant and identity(stmt.buffer) not in self._sources:
                self._elements.setdefault(identity(stmt.buffer), []).append(stmt)
            else:
                self._targets.append(stmt.buffer)
        while self._lent and not self._anywhere:
            self._anywhere = self._roots(self._lent.pop()) != set()
        while self._targets and not self._anywhere:
            roots = self._roots(self._targets.pop())
            self._anywhere = roots is None
            self._whole |= roots or set()
        return None if self._anywhere or root in self._whole else self._elements.get(root, [])

    def _roots(self, pointer: Expr, seen: frozenset[int] = frozenset()) -> set[int] | None:
        """The global buffers that ``pointer`` may lead to. None if that may be any."""
        if not isinstance(pointer, tvm.ir.Var):
            parts = _bases(pointer)
        elif (key := identity(pointer)) in seen:
            return set()
        elif hasattr(pointer.ty, "shape") and space_of(pointer) in ("shared", "tmem"):
            return set()
        elif key in self._sources:
            parts, seen = self._sources[key], seen | {key}
        elif hasattr(pointer.ty, "shape"):
            return {key} if space_of(pointer) == "global" else set()
        else:
            return None
        found = [self._roots(part, seen) for part in parts]
        return None if None in found or not found else set().union(*filter(None, found))


def _bases(pointer: Expr) -> list[Expr]:
    """The buffers and pointer variables whose addresses go into ``pointer``."""
    if type(pointer).__name__ == "TensorRegion":
        return [pointer.source]
    if type(pointer).__name__ == "TensorLoad":
        return []
    bases: list[Expr] = []

    def visit(node: Expr) -> Any:
        if isinstance(node, tvm.ir.Var):
            if isinstance(node.ty, tvm.ir.PointerType):
                bases.append(node)
        elif getattr(node.op, "name", "") in ("tirx.address_of", "tirx.buffer_data"):
            bases.append(getattr(node.args[0], "source", node.args[0]))

    tvm_ffi.structural_walk(pointer, ((tvm.ir.Var, tvm.ir.Call), visit))
    return bases
