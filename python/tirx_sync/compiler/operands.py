"""Reading an intrinsic's arguments: each function checks one and returns what the rule needs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import tvm
from tvm import tirx
from tvm.backend.cuda import op as cuda

from .expansion import BrokenRule, Expr, assign, before, scratch

_T = TypeVar("_T")
Space = Literal["global", "shared"]


def plain(value: Any) -> Any:
    """``value`` without the wrappers that NumPy and TVM's parser put around it."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    value = getattr(value, "scalar", value)
    return value.asobject() if hasattr(value, "asobject") else value


def show(value: Any) -> str:
    """An argument as a message names it."""
    if tirx.is_buffer_var(value):
        return f"the {value.scope()} {value.dtype} buffer {value.name}"
    if isinstance(value, tvm.ir.TensorLoad | tvm.ir.TensorRegion):
        part = "an element" if isinstance(value, tvm.ir.TensorLoad) else "a slice"
        return f"{part} of {show(value.source)}"
    if isinstance(value, tvm.ir.Expr) and not isinstance(value, tirx.IntImm):
        return f"an expression of type {dtype_of(value) or 'pointer'}"
    return repr(constant(value) if isinstance(value, tirx.IntImm) else value)


def listed(choices: Collection[Any]) -> str:
    *others, last = map(repr, choices)
    return f"{', '.join(others)} or {last}" if others else last


def dtype_of(value: Any) -> str | None:
    """The dtype of a scalar or vector expression. Literals and pointers have none."""
    ty = getattr(value, "ty", None)
    return str(ty.dtype) if isinstance(ty, tvm.ir.PrimType) else None


def bits_of(dtype: str) -> int:
    return tvm.DataType(dtype).bits


def is_integer(dtype: str | None) -> bool:
    return dtype is not None and dtype.startswith(("int", "uint")) and "x" not in dtype


def constant(value: Any) -> int | None:
    """The value of an integer that is known while tracing."""
    if isinstance(value, tirx.IntImm):
        return value.value
    return value if isinstance(value, int) and not isinstance(value, bool) else None


def choice(name: str, value: Any, allowed: Collection[_T], rule: str = "bad-argument") -> _T:
    known: Any = value if constant(value) is None else constant(value)
    if isinstance(known, tvm.ir.Expr | tuple | float) or known not in allowed:
        raise BrokenRule(f"{name} must be {listed(allowed)}, got {show(value)}", rule)
    return known


def flag(name: str, value: Any) -> bool:
    """An option that is on or off at compile time."""
    return bool(choice(name, value, (False, True)))


def integer(
    name: str,
    value: Any,
    dtype: str = "uint32",
    allowed: Collection[int] | None = None,
    rule: str = "bad-argument",
) -> Expr:
    """An integer operand as ``dtype``. A constant must be among ``allowed``."""
    if (known := constant(value)) is None:
        if not is_integer(dtype_of(value)):
            raise BrokenRule(f"{name} must be an integer, got {show(value)}")
        return value.astype(dtype)
    bits = bits_of(dtype)
    if allowed is None:  # Either sign is a bit pattern.
        allowed = range(-(2 ** (bits - 1)), 2**bits)
    if not isinstance(allowed, range):
        choice(name, known, allowed, rule)
    elif known not in allowed:
        kind = f"a multiple of {allowed.step} " if allowed.step > 1 else ""
        raise BrokenRule(
            f"{name} must be {kind}from {allowed[0]} to {allowed[-1]}, got {known}", rule
        )
    bias = 0 if dtype.startswith("u") else 2 ** (bits - 1)
    return tirx.const((known + bias) % 2**bits - bias, dtype)


def condition(name: str, value: Any) -> Expr:
    """A boolean or an integer, as a boolean."""
    if isinstance(value, int):
        return tirx.const(bool(value), "bool")
    if (dtype := dtype_of(value)) == "bool":
        return value
    if not is_integer(dtype):
        raise BrokenRule(f"{name} must be a boolean or an integer, got {show(value)}")
    return tirx.NE(value, tirx.const(0, dtype))


def guard(value: Any) -> Expr:
    """A ``pred`` argument, or ``None`` if the instruction always runs."""
    return None if value is None or value is True else condition("pred", value)


@dataclass(frozen=True)
class Address:
    """A pointer or a 32-bit shared address, with what is known of its target."""

    expr: Expr
    space: str | None
    dtype: str | None

    @property
    def is_pointer(self) -> bool:
        return isinstance(self.expr.ty, tvm.ir.PointerType)

    @property
    def shared(self) -> Expr:
        """As a 32-bit shared address."""
        return cuda.cuda_cvta_generic_to_shared(self.expr) if self.is_pointer else self.expr


def _op_name(value: Any) -> str:
    return getattr(value.op, "name", "") if isinstance(value, tvm.ir.Call) else ""


def _describe(value: Any) -> Address | None:
    op = _op_name(value)
    if op == "tirx.buffer_data":  # TVM would ignore a view's offset.
        value = value.args[0]
    if tirx.is_buffer_var(value):
        return _describe(value.ptr_to([0] * len(value.shape)))
    if op == "tirx.handle_add_byte_offset" and (base := _describe(value.args[0])):
        return Address(tirx.handle_add_byte_offset(base.expr, value.args[1]), base.space, None)
    if op == "tirx.tvm_access_ptr" and (base := _describe(value.args[1])):
        # TVM cannot lower this for a view of storage of another dtype.
        element = value.args[0].ty.dtype
        offset = value.args[2] * (element.bits * element.lanes) // 8
        return Address(tirx.handle_add_byte_offset(value.args[1], offset), base.space, base.dtype)
    if dtype_of(value) == "uint32":
        return Address(value, "shared", None)
    if dtype_of(value) in ("uint64", "int64"):
        return Address(tirx.reinterpret("handle", value), None, None)
    if not isinstance(ty := getattr(value, "ty", None), tvm.ir.PointerType):
        return None
    pointee = str(getattr(ty.element_type, "dtype", "")).partition("x")[0]
    if pointee in ("", "void"):  # An untyped handle calls itself global, wherever it points.
        return Address(value, None, None)
    return Address(value, ty.storage_scope.partition(".")[0] or "global", pointee)


def address(name: str, value: Any, *spaces: Space, rule: str = "bad-argument") -> Address:
    """A pointer into one of ``spaces``. A buffer stands for its first element."""
    found = _describe(value)
    stored = isinstance(value, tvm.ir.TensorLoad) and value.source.scope() != "local"
    if found is None or (stored and (spaces == ("shared",) or not found.is_pointer)):
        fix = "pass its address: buffer.ptr_to([i]) or T.address_of(x)" if stored else ""
        raise BrokenRule(f"{name} must be a pointer, got {show(value)}", fix=fix)
    if found.space not in (None, *spaces):
        raise BrokenRule(
            f"{name} must point to {' or '.join(spaces)} memory, got {found.space} memory", rule
        )
    return found


def element_at(name: str, value: Any, dtype: str) -> tvm.ir.TensorLoad:
    """The element of ``dtype`` that a pointer, a buffer or the element itself names."""
    element = value
    if not isinstance(value, tvm.ir.TensorLoad) and (found := _describe(value)):
        element = found.expr.args[0] if _op_name(found.expr) == "tirx.address_of" else None
    if not isinstance(element, tvm.ir.TensorLoad) or dtype_of(element) != dtype:
        given = element if isinstance(element, tvm.ir.TensorLoad) else value
        raise BrokenRule(f"{name} must be the address of a {dtype} element, got {show(given)}")
    return element


@dataclass(frozen=True)
class Registers:
    """Consecutive elements of a thread's local buffer."""

    buffer: tirx.Buffer
    start: Expr
    count: int

    @property
    def dtype(self) -> str:
        return str(self.buffer.dtype).partition("x")[0]

    @property
    def bits(self) -> int:
        return self.count * bits_of(self.dtype)

    def __str__(self) -> str:
        return f"{self.count} x {self.dtype}"

    def words(self, dtype: str) -> list[tvm.ir.TensorLoad]:
        """The same storage, as elements of ``dtype``."""
        buffer, width = self.buffer, bits_of(dtype)
        if str(buffer.dtype) == dtype and len(buffer.shape) == 1:
            return [buffer[self.start + i] for i in range(self.count)]
        unit = buffer.dtype.bits * buffer.dtype.lanes
        first = buffer.elem_offset + self.start
        if unit < width:
            analyzer, ratio = tvm.sym.Analyzer(), width // unit
            if not analyzer.can_prove(first % ratio == 0):
                raise BrokenRule(
                    f"{self} must start at a multiple of {ratio} elements, so that it fills whole "
                    f"registers, got {buffer.name}[{self.start}]"
                )
            first = analyzer.simplify(first // ratio)
        else:
            first *= unit // width
        size = math.prod(buffer.shape) * unit // width
        view = tirx.decl_buffer(
            (size,), dtype, f"{buffer.name}_words", elem_offset=0, scope="local", layout=None
        )
        before(tirx.DeclBuffer(view, data=buffer.data))
        return [view[first + i] for i in range(self.bits // width)]


def registers(name: str, value: Any) -> Registers:
    """A local buffer, a contiguous slice of one, or one element."""
    if tirx.is_buffer_var(value):
        buffer, starts, extents = value, [0] * len(value.shape), list(value.shape)
    elif isinstance(value, tvm.ir.TensorRegion):
        buffer = value.source
        starts, extents = [a.min for a in value.region], [a.extent for a in value.region]
    elif isinstance(value, tvm.ir.TensorLoad) and value.ty.dtype == value.source.dtype:
        buffer, starts, extents = value.source, list(value.indices), [1] * len(value.indices)
    else:
        buffer = None
    if buffer is None or buffer.scope() != "local":
        raise BrokenRule(f"{name} must be a local buffer, slice or scalar, got {show(value)}")
    analyzer = tvm.sym.Analyzer()
    sizes = [constant(analyzer.simplify(tirx.convert(extent))) or 0 for extent in extents]
    leading = next((axis for axis, size in enumerate(sizes) if size != 1), len(sizes))
    contiguous = sizes[leading + 1 :] == [constant(n) for n in buffer.shape[leading + 1 :]]
    plain = not buffer.strides and (buffer.layout is None or buffer.layout.is_trivial())
    if min(sizes, default=1) < 1 or not contiguous or not plain:
        raise BrokenRule(f"{name} must be contiguous and of constant size, got {show(value)}")
    start: Expr = 0
    for index, size, length in zip(starts, sizes, buffer.shape, strict=True):
        if constant(index) is not None and analyzer.can_prove(index + size > length):
            raise BrokenRule(f"{name} runs past the end of {show(buffer)}, of length {length}")
        start = start * length + index
    return Registers(buffer, start, math.prod(sizes) * buffer.dtype.lanes)


def registers_at(name: str, pointer: Any, bits: int) -> Registers:
    """The ``bits`` of a local buffer that start at ``pointer``, or at an element or a slice."""
    start = pointer
    if not isinstance(pointer, tvm.ir.TensorLoad | tvm.ir.TensorRegion):
        found = _describe(pointer)
        if found and _op_name(found.expr) == "tirx.address_of":
            start = found.expr.args[0]
    first = registers(name, start)
    unit, room = bits_of(first.dtype), math.prod(first.buffer.shape) - first.start
    if bits % unit:
        raise BrokenRule(f"{name} gets {bits} bits, which is no whole number of {first.dtype}")
    if isinstance(pointer, tvm.ir.TensorRegion) and first.bits != bits:
        raise BrokenRule(f"{name} must be {bits} bits, got {first}")
    if tvm.sym.Analyzer().can_prove(room * unit * first.buffer.dtype.lanes < bits):
        raise BrokenRule(f"{bits} bits at {name} run past the end of {show(first.buffer)}")
    return Registers(first.buffer, first.start, bits // unit)


def _scalar(name: str, value: Any, dtype: str) -> Expr:
    """``value`` as ``dtype``. Literals adapt; integers may change sign or widen."""
    given = dtype_of(value)
    if is_integer(dtype) and (
        given is None or (is_integer(given) and bits_of(given) <= bits_of(dtype))
    ):
        return integer(name, value, dtype)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return tirx.const(float(value), dtype)
    if given != dtype:
        raise BrokenRule(f"{name} must be {dtype}, like the memory, got {show(value)}")
    return value


@dataclass(frozen=True)
class Scalar:
    """One value, which reads like :class:`Registers`."""

    expr: Expr
    dtype: str
    count: int = 1

    @property
    def bits(self) -> int:
        return bits_of(self.dtype)

    def __str__(self) -> str:
        return f"1 x {self.dtype}"

    def words(self, dtype: str) -> list[Expr]:
        if is_integer(dtype) and is_integer(self.dtype):
            return [integer("value", self.expr, dtype)]
        return [self.expr if dtype == self.dtype else tirx.reinterpret(dtype, self.expr)]


Data = Registers | Scalar


def values(name: str, value: Any, dtype: str | None) -> Data:
    """Data to send: a local buffer or slice, or expressions, which are taken as ``dtype``."""
    if tirx.is_buffer_var(value) or isinstance(value, tvm.ir.TensorRegion):
        return registers(name, value)
    items = value if isinstance(value, tuple) else (value,)
    given = next(filter(None, map(dtype_of, items)), None)
    if given and "x" in given:
        packed = scratch(given)
        before(assign(packed[0], value))
        return registers(name, packed)
    dtype = dtype or given or ("float32" if isinstance(items[0], float) else "uint32")
    # On an unknown target TVM computes narrow floats as float32, so only storage has their bits.
    if len(items) == 1 and bits_of(dtype) >= 32:
        return Scalar(_scalar(name, items[0], dtype), dtype)
    staged = scratch(dtype, len(items))
    for i, item in enumerate(items):
        before(assign(staged[i], _scalar(name, item, dtype)))
    return registers(name, staged)


def element_dtype(pointer: Address) -> str | None:
    """The dtype that ``pointer`` insists on. A pointer to bytes is raw storage, and takes any."""
    return None if pointer.dtype in ("uint8", "int8") else pointer.dtype


def same_dtype(name: str, data: Data, dtype: str | None) -> None:
    """Refuse ``data`` unless it holds ``dtype``, or an integer of the same width."""
    if dtype and data.dtype.removeprefix("u") != dtype.removeprefix("u"):
        raise BrokenRule(f"{name} must be {dtype}, like the memory, got {data}")
