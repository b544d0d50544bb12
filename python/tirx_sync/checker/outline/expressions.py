"""TVM's expressions as values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import tvm
from tvm import tirx

from ...compiler.expansion import own_helper
from .definitions import Definitions, Point, Scope
from .launch import Launch
from .syntax import Expr, bits_of, identity, items, space_of
from .values import WRITTEN, Buffer, Place, Symbol, Value, apply, unknown
from .writes import Writes

_BINARY = {
    "Mul": "mul",
    "FloorDiv": "floordiv",
    "FloorMod": "floormod",
    "Div": "div",
    "Mod": "mod",
    "Min": "min",
    "Max": "max",
    "And": "and",
    "Or": "or",
    "BitwiseAnd": "bitand",
    "BitwiseOr": "bitor",
    "BitwiseXor": "bitxor",
    "LShift": "shl",
    "RShift": "shr",
}
# The operator, whether to swap the operands, and whether to negate the result.
_COMPARISONS = {
    "EQ": ("eq", False, False),
    "NE": ("eq", False, True),
    "LT": ("lt", False, False),
    "GE": ("lt", False, True),
    "GT": ("lt", True, False),
    "LE": ("lt", True, True),
}
# Calls that give one of their arguments back, as far as the rules can tell.
_TRANSPARENT = {
    "tirx.cuda.cvta_generic_to_shared": 0,
    "tirx.cuda.smem_addr_from_uint64": 0,
    "tirx.tvm_thread_invariant": 0,
    "prim.likely": 0,
    "tirx.filter": 1,
}
_PEER_BIT_CLEARED = 0xFEFFFFFF


def _dtype(expr: Expr) -> str:
    return str(getattr(expr.ty, "dtype", "handle"))


def _bytes(elements: Value, bits: int) -> Value:
    return elements * (bits // 8) if bits >= 8 else apply("floordiv", elements, Value(8 // bits))


class Expressions:
    """Reads the expressions of one function. ``launch`` is that of the kernel being read."""

    def __init__(self) -> None:
        self.definitions = Definitions()
        self.entry = Point(0, Scope(None, 0))
        self.launch = Launch()
        self.declarations: dict[int, tuple[Expr, Point]] = {}
        self.registers: set[int] = set()
        self.volatile: set[int] = set()
        self.writes = Writes()
        self._views: dict[tuple[int, Launch], tuple[Value, list[Value], int]] = {}

    def later(self, expr: Expr, point: Point) -> Callable[[], Value]:
        return lambda: self.value(expr, point)

    def value(self, expr: Expr, point: Point) -> Value:
        name = type(expr).__name__
        if name == "IntImm":
            return Value(expr.value)
        if name == "Var":
            return self._variable(expr, point)
        if name == "TensorLoad":
            return self._load(expr, point)
        if name == "Add":
            return self.value(expr.a, point) + self.value(expr.b, point)
        if name == "Sub":
            return self.value(expr.a, point) - self.value(expr.b, point)
        if name == "Call":
            return self._call(expr, point)
        if name in _BINARY:
            return self._binary(_BINARY[name], expr, point)
        if name in _COMPARISONS:
            return self._compare(*_COMPARISONS[name], expr, point)
        if name == "Cast":
            return self._cast(expr, point)
        if name == "Not":
            return apply("not", self.value(expr.a, point))
        if name == "BitwiseNot":
            return Value(-1) - self.value(expr.a, point)
        if name == "Select":
            cases = (expr.condition, expr.true_value, expr.false_value)
            return apply("select", *(self.value(case, point) for case in cases))
        if name == "TensorRegion":
            return self.address(expr.source, [axis.min for axis in expr.region], point)
        if name == "BufferStore":
            return self.address(expr.buffer, items(expr.indices), point)
        if name == "FloatImm" and float(expr.value).is_integer() and abs(expr.value) < 2**24:
            return Value(int(expr.value))
        if isinstance(expr, int):
            return Value(int(expr))
        return unknown(point.loop)

    def _variable(self, var: Expr, point: Point) -> Value:
        if (key := identity(var)) in self.definitions:
            return self.definitions.binding(key, point)
        if isinstance(var.ty, tvm.ir.PrimType):
            return Value.of(Symbol("input", key, name=var.name))
        return self._view(var)[0]

    def _binary(self, name: str, expr: Expr, point: Point) -> Value:
        a, b = self.value(expr.a, point), self.value(expr.b, point)
        if name == "bitand" and b.constant == _PEER_BIT_CLEARED:
            return self.mapped(a, apply("bitand", self.launch.rank, Value(-2)))
        dtype = _dtype(expr)
        if "float" in dtype:
            return unknown(point.loop)
        if dtype == "bool":
            name = {"bitand": "and", "bitor": "or"}.get(name, name)
        return apply(name, a, b, dtype=dtype)

    def _compare(self, name: str, swap: bool, negate: bool, expr: Expr, point: Point) -> Value:
        left = expr.a
        a, b = self.value(left, point), self.value(expr.b, point)
        if name == "eq" and b.constant == 0:
            test = apply("not", a)
        else:
            test = apply(name, *((b, a) if swap else (a, b)), dtype=_dtype(left))
        return apply("not", test) if negate else test

    def _cast(self, expr: Expr, point: Point) -> Value:
        value, dtype = self.value(expr.value, point), _dtype(expr)
        if dtype == "bool":
            return apply("not", apply("not", value))
        if value.terms and dtype.endswith(("32", "64")):
            return value
        return apply("cast", value, dtype=dtype)

    def _call(self, call: Expr, point: Point) -> Value:
        name, args = getattr(call.op, "name", ""), items(call.args)
        if name in _TRANSPARENT:
            return self.value(args[_TRANSPARENT[name]], point)
        if name == "tirx.address_of" and type(args[0]).__name__ == "TensorLoad":
            return self.address(args[0].source, items(args[0].indices), point)
        if name == "tirx.buffer_data":
            return self._data(args[0])
        if name in ("tirx.ptx.addr", "tirx.handle_add_byte_offset", "tirx.ptr_byte_offset"):
            return self.value(args[0], point) + self.value(args[1], point)
        if name == "tirx.tvm_access_ptr":
            offset = _bytes(self.value(args[2], point), bits_of(args[0].ty))
            return self.value(args[1], point) + offset
        if name == "tirx.reinterpret" and "float" not in _dtype(call) + _dtype(args[0]):
            return self.value(args[0], point)
        if name == "prim.if_then_else":
            return apply("select", *(self.value(arg, point) for arg in args))
        if name == "tirx.cuda.get_tmem_addr":
            base, row, column = (self.value(arg, point) for arg in args)
            return base + row * 65536 + column
        if name == "tirx.cuda.thread_rank":
            return self.launch.thread
        if name == "tirx.cuda.elect_sync":
            return self.launch.elected
        if name == "tirx.cuda.mov_sreg":
            return self.launch.register(str(args[1].value)) or unknown(point.loop)
        if name in ("tirx.tvm_warp_shuffle", "tirx.cuda.__shfl_sync"):
            return self.shuffled(self.value(args[1], point), point)
        if (own := own_helper(args)) and own.opcodes == ("mapa.u64",):
            return self.mapped(self.value(args[1], point), self.value(args[2], point))
        if name == "tirx.cuda.ldg":
            return self.loaded(self.value(args[0], point), point, bits_of(call.ty))
        return unknown(point.loop)

    def shuffled(self, value: Value, point: Point) -> Value:
        """What a lane gets from another: its own value, if all the lanes of a warp agree."""
        if all(symbol.uniform for symbol in value.terms):
            known = value.known
            if type(known) is int or (known == known[::32].repeat(32)[: len(known)]).all():
                return value
        return unknown(point.loop)

    def mapped(self, address: Value, rank: Value) -> Value:
        place = Place.of(address)
        return place._replace(rank=rank).address if place else unknown()

    def loaded(self, address: Value, point: Point, bits: int) -> Value:
        """The result of a weak load. Outside a while loop, unwritten global memory is an input."""
        place = Place.of(address)
        if place is None or place.buffer.volatile:
            return unknown(point.loop)
        loop = next((scope.start for scope in point.scope.loops if scope.is_while), 0)
        is_global = place.buffer.space == "global"
        if not is_global or place.offset.reads_written or self._may_be_written(place, bits):
            return Value.of(Symbol("load", WRITTEN, (address,), loop=loop))
        if not loop and place.offset.decidable:
            name = f"an element of {place.buffer.name}"
            return Value.of(Symbol("input", place.buffer.root, (place.offset,), name=name))
        return Value.of(Symbol("load", None, (address,), loop=loop))

    def _may_be_written(self, place: Place, bits: int) -> bool:
        stores = self.writes.stores_to(place.buffer.root)
        if stores is None or (stores and not place.buffer.row_major):
            return True
        for store in stores:
            written = Place.of(self.value(store, self.entry))
            if not (written and written.buffer.row_major):
                return True
            apart = (place.offset - written.offset).constant
            if apart is None or -bits < 8 * apart < bits_of(store.value.ty):
                return True
        return False

    def _load(self, load: Expr, point: Point) -> Value:
        buffer = load.source
        if (key := identity(buffer)) in self.registers:
            return self.definitions.element(key, self.index(load.indices, point), point)
        if space_of(buffer) in ("global", "shared"):
            return self.loaded(
                self.address(buffer, items(load.indices), point), point, bits_of(load.ty)
            )
        return unknown(point.loop)

    def index(self, indices: Sequence[Expr], point: Point) -> Value:
        """A number that tells the elements of a local buffer apart."""
        first, *rest = items(indices) or [0]
        index = self.value(first, point)
        for axis in rest:
            index = index * 65536 + self.value(axis, point)
        return index

    def address(self, buffer: Expr, indices: Sequence[Expr], point: Point) -> Value:
        """An element's address. Where the buffer has a layout, it is as if it had none."""
        start, strides, bits = self._view(buffer)
        element = Value()
        for index, stride in zip(indices, strides, strict=False):
            first = index.base if isinstance(index, tirx.Ramp) else index
            element = element + apply("mul", self.value(first, point), stride)
        return start + _bytes(element, bits)

    def _data(self, buffer: Expr) -> Value:
        """``buffer.data``, which leaves out the view's own offset."""
        start, _, bits = self._view(buffer)
        return start - _bytes(self.value(buffer.ty.elem_offset, self._declared_at(buffer)), bits)

    def data_of(self, buffer: Expr) -> Expr | None:
        """The pointer that a view was declared on."""
        return self.declarations.get(identity(buffer), (None,))[0]

    def _declared_at(self, buffer: Expr) -> Point:
        return self.declarations.get(identity(buffer), (None, self.entry))[1]

    def _view(self, buffer: Expr) -> tuple[Value, list[Value], int]:
        """The address of a buffer's first element, its strides and the bits of an element."""
        key = (identity(buffer), self.launch)
        if key not in self._views:
            self._views[key] = self._read_view(buffer)
        return self._views[key]

    def _read_view(self, buffer: Expr) -> tuple[Value, list[Value], int]:
        ty, point, root = buffer.ty, self._declared_at(buffer), identity(buffer)
        if not hasattr(ty, "shape"):
            return Place(Buffer(buffer.name, root, "global", Value()), Value()).address, [], 8
        bits, shape = bits_of(ty), [self.value(extent, point) for extent in items(ty.shape)]
        strides = [self.value(stride, point) for stride in ty.strides]
        dense = not strides
        if dense:
            strides = [Value(1)]
            for extent in shape[:0:-1]:
                strides.insert(0, apply("mul", strides[0], extent))
        offset = _bytes(self.value(ty.elem_offset, point), bits)
        space, rank, volatile = space_of(buffer), None, root in self.volatile
        if space != "tmem" and (data := self.data_of(buffer)) is not None:
            pointer = self.value(data, point)
            if (within := Place.of(pointer)) is None:
                return pointer + offset, strides, bits
            root, space, volatile = within.buffer.root, within.buffer.space, within.buffer.volatile
            offset, rank = offset + within.offset, within.rank
        count = math.prod(extent.constant or 0 for extent in shape) if dense else 0
        view = Buffer(
            buffer.name or f"a {space} buffer",
            root,
            space,
            offset,
            size=count * bits // 8 or None,
            row_major=ty.layout is None or ty.layout.is_trivial(),
            is_pool=bits == 8 and len(shape) == 1,
            volatile=volatile,
        )
        return Place(view, offset, rank).address, strides, bits
