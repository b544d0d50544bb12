"""Ordinary accesses that only some kernels have rules for, and that are too many to list in all."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import tirx

from ...compiler.expansion import own_helper
from .instructions import Effect, Instruction, own_kind
from .model import Kind
from .syntax import Expr, identity, items, pointee, space_of

_GLOBAL = Effect(Kind.GLOBAL_ACCESS, {})
_ACCESSING_CALLS = ("tirx.cuda.atomic_", "tirx.atomic_", "tirx.cuda.ldg", "tirx.cuda.wait_until")


@dataclass(frozen=True)
class Watch:
    """Finds accesses to the local buffers ``registers``, and if ``memory``, to global memory.

    ``root`` gives the buffer that a view is of.
    """

    registers: frozenset[int]
    memory: bool
    root: Callable[[Expr], Expr]

    def element(self, buffer: Expr, address: Expr, kind: Kind) -> list[Effect]:
        if identity(self.root(buffer)) in self.registers:
            return [Effect(kind, {"address": address})]
        return [_GLOBAL] if self.memory and self._is_global(buffer) else []

    def reads(self, exprs: Iterable[Expr]) -> list[Effect]:
        nodes: list[Expr] = []
        tvm_ffi.structural_walk(list(exprs), ((tvm.ir.TensorLoad, tvm.ir.Call), nodes.append))
        effects: list[Effect] = []
        unread: set[int] = set()
        for call in (node for node in nodes if isinstance(node, tvm.ir.Call)):
            name, args = getattr(call.op, "name", ""), items(call.args)
            if name == "tirx.address_of" or ((own := own_helper(args)) and not own.opcodes):
                unread.update(map(identity, args))
            elif name.startswith(_ACCESSING_CALLS) or own_kind(args) in (Kind.LOAD, Kind.STRONG):
                effects += self._through(args)
        for load in nodes:
            if isinstance(load, tvm.ir.TensorLoad) and identity(load) not in unread:
                effects += self.element(load.source, tirx.address_of(load), Kind.REGISTER_READ)
        return effects

    def instruction(self, instruction: Instruction) -> list[Effect]:
        if instruction.kind is Kind.WGMMA:
            return []
        effects = self.reads(instruction.inputs) + self._through(instruction.accesses)
        for output in instruction.outputs:
            effects += self.element(output.source, tirx.address_of(output), Kind.REGISTER_WRITE)
        return effects

    def regions(self, regions: Iterable[Expr]) -> list[Effect]:
        """The operands of a tile primitive. Which registers a region stands for is not known."""
        return [_GLOBAL] if self.memory and any(self._is_global(r.source) for r in regions) else []

    def _through(self, pointers: Iterable[Expr]) -> list[Effect]:
        buffers = (buffer for buffer in map(pointee, pointers) if buffer is not None)
        return [_GLOBAL] if self.memory and any(map(self._is_global, buffers)) else []

    def _is_global(self, buffer: Expr) -> bool:
        root = self.root(buffer)
        return not hasattr(root.ty, "shape") or space_of(root) == "global"  # Or a tensor map.
