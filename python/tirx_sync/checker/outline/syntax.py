"""Small questions about TVM's nodes that need no values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...compiler.source_lines import location
from ...diagnostics import Location

Expr = Any
Stmt = Any

# Loops of at most this many trips are unrolled if they allocate or free TMEM.
_UNROLL = 32
_ADDRESS_CALLS = ("tirx.address_of", "tirx.buffer_data", "tirx.tvm_access_ptr", "tirx.reinterpret")

# Indexing an array checks its length each time, which is most of the cost of reading a call.
item: Callable[[Any, int], Any] = tvm_ffi.get_global_func("ffi.ArrayGetItem")


def items(array: Any) -> list[Any]:
    return [item(array, position) for position in range(len(array))]


def identity(var: Expr) -> int:
    """A key for a variable or a buffer. Comparing the objects would build an expression."""
    return int(var.__chandle__())


def space_of(buffer: Expr) -> str:
    """``"global"``, ``"shared"``, ``"local"``, ``"tmem"`` or another of TVM's scopes."""
    return str(buffer.ty.storage_scope).partition(".")[0] or "global"


def may_be_address(expr: Expr) -> bool:
    ty = getattr(expr, "ty", None)
    if isinstance(ty, tvm.ir.PrimType):
        return str(ty.dtype) in ("int64", "uint64", "handle") and type(expr).__name__ != "IntImm"
    return isinstance(ty, tvm.ir.PointerType) or hasattr(ty, "shape")


def bits_of(ty: Any) -> int:
    dtype = tvm.DataType(str(getattr(ty.dtype, "dtype", ty.dtype)))
    return int(dtype.bits * dtype.lanes)


def pointee(pointer: Expr) -> Expr | None:
    """The buffer that an expression plainly points into."""
    while type(pointer).__name__ == "Call" and getattr(pointer.op, "name", "") in _ADDRESS_CALLS:
        name = pointer.op.name
        pointer = pointer.args[1 if name == "tirx.tvm_access_ptr" else 0]
        if name in _ADDRESS_CALLS[:2]:
            return getattr(pointer, "source", pointer)
    return None


def takes_references(source: str) -> bool:
    return "&" in source or "#define" in source


def few_trips(loop: Stmt) -> int | None:
    plain = loop.step is None and isinstance(loop.extent, tirx.IntImm)
    return loop.extent.value if plain and loop.extent.value <= _UNROLL else None


def locate(stmt: Stmt) -> Location | None:
    """A statement's line. Those built by hand may have one on their call only."""
    call = stmt.value if isinstance(stmt, tirx.Evaluate) else None
    return location(stmt.span) or (None if call is None else location(call.span))
