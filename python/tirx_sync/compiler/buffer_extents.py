"""Where a kernel's buffers lie, as far as that is known before it is launched."""

from __future__ import annotations

import collections
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

_UNBOUNDED = 1 << 35
_SWIZZLE_BYTES = 128  # A swizzle moves an element within this much.


@dataclass(frozen=True)
class Extent:
    """``size`` bytes at ``start`` from ``base``, a shared variable or a parameter in the CUDA.

    With a ``table_size``, it is from any of that many addresses in the parameter's array.
    ``shape`` and ``strides`` are empty if they do not give an element's place.
    """

    base: str
    shared: bool = False
    table_size: int = 0
    start: int = 0
    size: int = _UNBOUNDED
    name: str = ""
    bits: int = 8
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    is_view: bool = False


def op_name(expr: Any) -> str:
    return str(getattr(expr.op, "name", "")) if isinstance(expr, tvm.ir.Call) else ""


def _constants(values: Any) -> tuple[int, ...] | None:
    known = [int(value) for value in values if isinstance(value, int | tirx.IntImm)]
    return tuple(known) if len(known) == len(values) and min(known, default=0) >= 0 else None


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


class Extents:
    """Reads the declarations of ``func``. Dictionaries go by ``hash``, which is identity."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        self._parameters = {hash(parameter) for parameter in func.params}
        self._sources: dict[int, Any] = {}  # A view's pointer, or a variable's value.
        self._allocated: dict[int, Any] = {}
        self._written: set[int] = set()
        self._found: dict[int, Extent | None] = {}
        callbacks = [
            (
                tirx.AllocBuffer,
                lambda stmt: self._allocated.update({hash(stmt.buffer): stmt.buffer}),
            ),
            (tirx.DeclBuffer, lambda stmt: self._sources.update({hash(stmt.buffer): stmt.data})),
            (tirx.Bind, lambda stmt: self._sources.update({hash(stmt.var): stmt.value})),
            (tirx.BufferStore, lambda stmt: self._written.add(hash(stmt.buffer))),
        ]
        tvm_ffi.structural_walk(func.body, callbacks)
        # TVM renumbers a name that is used twice, and then the CUDA's cannot be told.
        self._names = collections.Counter(
            buffer.name for buffer in (*func.params, *self._allocated.values())
        )

    def of(self, buffer: Any) -> Extent | None:
        if hash(buffer) not in self._found:
            self._found[hash(buffer)] = self._find(buffer)
        return self._found[hash(buffer)]

    def _find(self, buffer: Any) -> Extent | None:
        if (base := self._pointer_of(buffer)) is None:
            return None
        if hash(buffer) in self._parameters:
            return base
        extent = _lay_out(buffer, base)
        if hash(buffer) in self._allocated and buffer.scope() == "shared.dyn":
            # The launch sets its size.
            extent = extent or dataclasses.replace(base, name=buffer.name)
            return dataclasses.replace(extent, size=_UNBOUNDED, is_view=False)
        return extent or self._parent_of_slice(buffer)

    def _parent_of_slice(self, buffer: Any) -> Extent | None:
        """``parent.sub[i]`` has its offset in its layout, and stays within ``parent``."""
        data: Any = self._sources.get(hash(buffer))
        if op_name(data) != "tirx.buffer_data" or _constants(buffer.shape) is None:
            return None
        parent = data.args[0]
        offsets = _constants([buffer.elem_offset, parent.elem_offset])
        alike = offsets and offsets[0] == offsets[1] and buffer.dtype == parent.dtype
        return self.of(parent) if alike else None

    def _pointer_of(self, buffer: Any) -> Extent | None:
        """What ``buffer.data`` points to."""
        key = hash(buffer)
        if key in self._sources:
            return self._address(self._sources[key])
        if self._names[buffer.name] != 1:
            return None
        if key in self._parameters:
            return Extent(f"{buffer.name}_ptr")
        shared = key in self._allocated and buffer.scope().startswith("shared")
        return Extent(f"{buffer.name}_ptr", shared=True) if shared else None

    def _address(self, expr: Any) -> Extent | None:
        """A pointer or an integer that is one base plus a constant."""
        name = op_name(expr)
        if name == "tirx.buffer_data":
            return self._pointer_of(expr.args[0])
        if name == "tirx.reinterpret":
            return self._address(expr.args[0])
        if name == "tirx.handle_add_byte_offset":
            return self._sum(*expr.args)
        if name == "tirx.address_of" and isinstance(element := expr.args[0], tvm.ir.TensorLoad):
            base, index = self._pointer_of(element.source), _constants(element.indices)
            whole = base and _lay_out(element.source, base)
            if not (base and whole and whole.shape and index is not None):
                return None
            skipped = sum(i * stride for i, stride in zip(index, whole.strides, strict=True))
            return dataclasses.replace(base, start=whole.start + skipped * whole.bits // 8)
        if isinstance(expr, tirx.Add):
            return self._sum(expr.a, expr.b) or self._sum(expr.b, expr.a)
        if isinstance(expr, tirx.Cast):
            return self._address(expr.value)
        if isinstance(expr, tvm.ir.TensorLoad):
            return self._table(expr.source)
        if isinstance(expr, tvm.ir.Var):
            if hash(expr) in self._parameters:
                return Extent(expr.name)
            return self._address(self._sources.get(hash(expr)))
        return None

    def _sum(self, pointer: Any, offset: Any) -> Extent | None:
        base, constant = self._address(pointer), _constants([offset])
        if base is None or constant is None:
            return None
        return dataclasses.replace(base, start=base.start + constant[0])

    def _table(self, table: Any) -> Extent | None:
        if hash(table) not in self._parameters or hash(table) in self._written:
            return None
        if table.dtype.bits != 64 or table.strides:
            return None
        size = math.prod(_constants(table.shape) or [2**31])
        return Extent(f"{table.name}_ptr", table_size=size)


def _lay_out(buffer: Any, base: Extent) -> Extent | None:
    """The bytes of ``buffer``, whose data pointer is ``base``."""
    shape, given = _constants(buffer.shape), _constants(buffer.strides)
    offset, layout = _constants([buffer.elem_offset]), buffer.layout
    if not shape or 0 in shape or given is None or offset is None:
        return None
    bits = max(buffer.dtype.bits * buffer.dtype.lanes, 1 if "bool" not in str(buffer.dtype) else 8)
    start = base.start + offset[0] * bits // 8
    strides = given or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    elements, slack = _span(shape, strides), 1
    if layout is not None and not (layout.is_trivial() and not given):
        if (span := _constants([layout.span()])) is None:
            return None
        elements = max(elements, span[0]) if given else span[0]
        slack = 1 if isinstance(layout, tirx.layout.TileLayout) else _SWIZZLE_BYTES
        shape, strides = _grid(layout, shape) if slack == 1 and not given else ((), ())
    end = start + (elements * bits + 7) // 8
    start, end = start // slack * slack, -(-end // slack) * slack
    if end > _UNBOUNDED:
        return None
    return Extent(
        base.base, base.shared, base.table_size, start, end - start, buffer.name, bits, shape,
        strides, is_view=True,
    )  # fmt: skip


def _grid(layout: Any, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """``shape`` and its strides, if the layout has one for each axis and nothing else."""
    strides = _constants([axis.stride for axis in layout.shard])
    plain = _constants([axis.extent for axis in layout.shard]) == shape
    plain &= not layout.offset and all(axis.axis.name == "m" for axis in layout.shard)
    return (shape, strides) if plain and strides else ((), ())
