"""Where a protocol's state lives: shared memory, global memory, and other GPUs'."""

from __future__ import annotations

import math
from typing import Any

import tvm
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder

from ..compiler import operands
from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics import kernel
from . import _args
from ._build import emit

_LINE_BYTES = 128


def whole_lines(nbytes: Expr) -> Expr:
    """``nbytes`` rounded up to cache lines, so that neighbours do not contend."""
    return (nbytes + _LINE_BYTES - 1) // _LINE_BYTES * _LINE_BYTES


def shared(name: str, given: Any, pool: Any, dtype: str, size: int) -> Any:
    """A buffer of at least ``size`` words: the one ``given``, or a new one."""
    if given is None and pool is None:
        emit(kernel.align_dynamic_shared())
        return T.alloc_buffer((size,), dtype, scope="shared", align=8)
    if given is None:
        if not hasattr(pool, "alloc"):
            raise BrokenRule(f"pool must be an SMEMPool, got {operands.show(pool)}")
        return pool.alloc((size,), dtype, align=8)
    buffer = given = operands.plain(given)
    if isinstance(given, tvm.ir.TensorLoad) and _elements(given.source) == 1:
        buffer = given.source
    if not (
        tvm.tirx.is_buffer_var(buffer)
        and buffer.scope().startswith("shared")
        and str(buffer.dtype).removeprefix("u") == dtype.removeprefix("u")
        and len(buffer.shape) == 1
        and (_elements(buffer) or 0) >= size
    ):
        raise BrokenRule(
            f"{name} must be a scalar or a one-dimensional buffer in shared memory, of at least "
            f"{size} x {dtype}, got {operands.show(given)}"
        )
    return buffer


def base(name: str, value: Any, *, size: int, align: int) -> Expr:
    """A global buffer, pointer or 64-bit address for :func:`view`, with room for ``size`` bytes."""
    value = operands.plain(value)
    if operands.dtype_of(value) in ("int64", "uint64"):
        return value.astype("uint64")
    found = operands.address(name, value, "global").expr
    if isinstance(found, tvm.ir.Call) and isinstance(first := found.args[0], tvm.ir.TensorLoad):
        _check_room(name, first, size, align)
    return found


def address(name: str, value: Any) -> Expr:
    """A 64-bit integer that holds an address, as a ``uint64``."""
    value = operands.plain(value)
    if not isinstance(value, int) and operands.dtype_of(value) not in ("int64", "uint64"):
        raise BrokenRule(f"{name} must be an int64 address, got {operands.show(value)}")
    return operands.integer(name, value, "uint64")


def _check_room(name: str, first: Any, size: int, align: int) -> None:
    """Refuse the memory from the element ``first`` on, if it is certainly short or misaligned."""
    buffer, skipped = first.source, 0
    if (elements := _elements(buffer)) is None or buffer.strides:
        return
    for index, length in zip(first.indices, buffer.shape, strict=True):
        skipped = skipped * int(length) + (operands.constant(index) or 0)
    unit = buffer.dtype.bits * buffer.dtype.lanes // 8
    if (room := (elements - skipped) * unit) < size:
        raise BrokenRule(f"{name} needs {size} bytes, and {operands.show(buffer)} has {room} there")
    if skipped * unit % align and all(operands.constant(i) is not None for i in first.indices):
        raise BrokenRule(
            f"{name} must be aligned to {align} bytes, got byte {skipped * unit} of {buffer.name}",
            "misaligned-access",
        )


def offset(value: Expr, align: int) -> Expr:
    """A count of bytes as a ``uint64``."""
    return operands.integer("offset", operands.plain(value), "uint64", range(0, 2**62, align))


def view(start: Expr, dtype: str, *shape: Expr, skip: int = 0, name: str = "state") -> Any:
    """A global buffer at ``skip`` bytes past a pointer or a ``uint64`` address."""
    if operands.dtype_of(start):
        pointer = tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global")
        data = T.Bind(T.reinterpret(pointer, start + T.uint64(skip)))
    else:  # TVM cannot reinterpret a pointer for a target that lacks fp8.
        data = T.Bind(T.handle_add_byte_offset(start, skip))
    return IRBuilder.name(name, T.decl_buffer(shape, dtype, data=data, scope="global"))


def local_elements(name: str, value: Any, dtype: str, count: int) -> list[Expr]:
    """The elements of a local buffer, slice or scalar, which must be ``count`` of ``dtype``."""
    found = operands.registers(name, operands.plain(value))
    if (str(found.buffer.dtype), found.count) != (dtype, count):
        raise BrokenRule(f"{name} must be {count} x {dtype}, got {found}")
    shape = [int(length) for length in found.buffer.shape]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [
        found.buffer[tuple((found.start + i) // s % n for s, n in zip(strides, shape, strict=True))]
        for i in range(count)
    ]


class PeerTable:
    """The address of each rank's symmetric allocation."""

    def __init__(self, peers: Any) -> None:
        if not (
            tvm.tirx.is_buffer_var(peers)
            and len(peers.shape) == 1
            and str(peers.dtype) in ("int64", "uint64")
        ):
            raise BrokenRule(
                f"peers must be a one-dimensional int64 buffer, got {operands.show(peers)}"
            )
        self._peers = peers
        self.world: Expr = _elements(peers) or peers.shape[0].astype("int32")

    def __getitem__(self, rank: Expr) -> Expr:
        return self._peers[rank].astype("uint64")

    def rank(self, name: str, value: Any) -> Expr:
        return _args.index(name, value, range(operands.constant(self.world) or 2**31))


def _elements(buffer: Any) -> int | None:
    lengths = [n for n in map(operands.constant, buffer.shape) if n is not None]
    return math.prod(lengths) if len(lengths) == len(buffer.shape) else None
