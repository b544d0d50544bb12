"""What is known of an integer or an address before the kernel runs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

# One number for the whole CTA, or an array with one for each thread.
Number = Any
Role = Literal["input", "counter", "buffer", "mapped", "load", "apply", "unknown"]
_NO_SYMBOLS: frozenset[Symbol] = frozenset()
WRITTEN = "written"
"""The key of a ``load`` of shared memory, or of global memory that the function may write."""


class Symbol:
    """A quantity with no known number.

    Attributes
    ----------
    role
        ``input`` is chosen at launch; ``counter`` counts the trips of a loop from zero; ``buffer``
        is the address of the :class:`Buffer` in ``key``; ``mapped`` moves an address to the CTA of
        rank ``args[0]``; ``load`` is read from the address ``args[0]``; ``apply`` is the operator
        ``key`` on ``args``.
    limit
        An input or a counter is below this, if it is known.
    loop
        Where the innermost loop that changes the symbol starts, or 0.
    leaves
        The symbols it is computed from, looking through operators.
    decidable
        Whether the launch's inputs settle it.
    uniform, varies
        Whether it is known to be the same in all threads, and whether it is computed from a thread
        index. Both may be false.
    """

    def __init__(
        self,
        role: Role,
        key: Any,
        args: tuple[Value, ...] = (),
        *,
        name: str = "",
        limit: int | None = None,
        loop: int = 0,
    ) -> None:
        self.role, self.key, self.args = role, key, args
        self.name, self.limit, self.loop = name, limit, loop
        self._identity = (role, key, args, loop)
        self._hash = hash(self._identity)
        self.leaves: frozenset[Symbol] = _NO_SYMBOLS if role == "apply" else frozenset([self])
        self.varies, self.uniform = False, role != "unknown"
        self.decidable = role in ("input", "apply")
        for arg in args:
            self.varies = self.varies or type(arg.known) is not int
            for symbol in arg.terms:
                self.varies = self.varies or symbol.varies
                self.uniform = self.uniform and symbol.uniform
                if role == "apply":
                    self.leaves |= symbol.leaves
                    self.decidable = self.decidable and symbol.decidable
        self.uniform = self.uniform and not self.varies

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Symbol)
            and self._hash == other._hash
            and self._identity == other._identity
        )


class Value:
    """A sum of a known number and of symbols with integer factors. It is never changed."""

    __slots__ = ("_hash", "known", "terms")

    def __init__(self, known: Number = 0, terms: Mapping[Symbol, int] | None = None) -> None:
        self.known = known
        self.terms = terms or {}
        self._hash = 0

    @staticmethod
    def of(symbol: Symbol) -> Value:
        return Value(0, {symbol: 1})

    def __hash__(self) -> int:
        self._hash = self._hash or hash((self._bytes(), frozenset(self.terms.items())))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Value)
            and self.terms == other.terms
            and self._bytes() == other._bytes()
        )

    def _bytes(self) -> Hashable:
        return self.known if type(self.known) is int else self.known.tobytes()

    def __add__(self, other: Value) -> Value:
        terms = self.terms or other.terms
        if self.terms and other.terms:
            summed = dict(self.terms)
            for symbol, factor in other.terms.items():
                summed[symbol] = summed.get(symbol, 0) + factor
            terms = {symbol: factor for symbol, factor in summed.items() if factor}
        return Value(_sum(self.known, other.known), terms)

    def __sub__(self, other: Value) -> Value:
        return self + other * -1

    def __mul__(self, factor: int) -> Value:
        if factor in (0, 1):
            return self if factor else Value()
        terms = {symbol: own * factor for symbol, own in self.terms.items()}
        return Value(self.known * _fit(factor, self.known), terms)

    @property
    def constant(self) -> int | None:
        """The number, if it is known and the same in every thread."""
        return self.known if not self.terms and type(self.known) is int else None

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if the value is one and no more."""
        if len(self.terms) != 1 or type(self.known) is not int or self.known:
            return None
        ((symbol, factor),) = self.terms.items()
        return symbol if factor == 1 else None

    @property
    def leaves(self) -> frozenset[Symbol]:
        leaves = _NO_SYMBOLS
        for symbol in self.terms:
            leaves = leaves | symbol.leaves if leaves else symbol.leaves
        return leaves

    @property
    def decidable(self) -> bool:
        return all(symbol.decidable for symbol in self.terms)

    @property
    def reads_written(self) -> bool:
        return any(leaf.key is WRITTEN for leaf in self.leaves)

    @property
    def uniform(self) -> bool:
        return type(self.known) is int and all(symbol.uniform for symbol in self.terms)

    @property
    def varies(self) -> bool:
        return type(self.known) is not int or any(symbol.varies for symbol in self.terms)

    def evaluate(self, numbers: dict[Symbol, Number]) -> Number:
        """The number, given one for each leaf. Operators' results are added to ``numbers``."""
        total = self.known
        for symbol, factor in self.terms.items():
            if symbol not in numbers:
                name, dtype = symbol.key
                args = [arg.evaluate(numbers) for arg in symbol.args]
                numbers[symbol] = _compute(name, dtype, args)
            term = numbers[symbol] * _fit(factor, numbers[symbol])
            total = _sum(total, term)
        return total

    def substitute(self, replace: Callable[[Symbol], Value | None]) -> Value:
        """The value with each leaf replaced by what ``replace`` gives, unless that is None."""

        @functools.cache
        def term(symbol: Symbol) -> Value:
            if symbol.role != "apply":
                return replace(symbol) or Value.of(symbol)
            name, dtype = symbol.key
            return apply(name, *map(whole, symbol.args), dtype=dtype)

        def whole(value: Value) -> Value:
            terms = (term(symbol) * factor for symbol, factor in value.terms.items())
            return sum(terms, Value(value.known))

        return whole(self)


def unknown(loop: int = 0) -> Value:
    """A value that equals no other."""
    return Value.of(Symbol("unknown", object(), loop=loop))


@dataclass(frozen=True, eq=False)
class Buffer:
    """An allocation or a view of one. Addresses count bytes from the start of ``root``."""

    name: str
    root: int
    space: str
    start: Value
    size: int | None = None
    row_major: bool = True
    is_pool: bool = False
    volatile: bool = False


class Place(NamedTuple):
    """An address taken apart. ``rank`` names the CTA that it was mapped to, if it was."""

    buffer: Buffer
    offset: Value
    rank: Value | None = None

    @staticmethod
    def of(address: Value) -> Place | None:
        buffers = [symbol for symbol in address.terms if symbol.role == "buffer"]
        if len(buffers) != 1 or address.terms[buffers[0]] != 1:
            return None
        rank, terms = None, {}
        for symbol, factor in address.terms.items():
            if symbol.role == "mapped":
                rank = symbol.args[0]
            elif symbol.role != "buffer":
                terms[symbol] = factor
        assert isinstance(buffers[0].key, Buffer)
        return Place(buffers[0].key, Value(address.known, terms), rank)

    @property
    def address(self) -> Value:
        address = Value.of(Symbol("buffer", self.buffer)) + self.offset
        if self.rank is None:
            return address
        return address + Value.of(Symbol("mapped", None, (self.rank,)))


def _fit(number: Number, beside: Number) -> Number:
    """NumPy refuses an integer beyond 64 bits beside an array."""
    if type(number) is int and type(beside) is not int:
        return _wrap(number, "int64")
    return number


def _sum(a: Number, b: Number) -> Number:
    if type(a) is type(b):
        return a + b
    array, number = (b, a) if type(a) is int else (a, b)
    return array + _fit(number, array) if number else array


def _wrap(number: Number, dtype: str) -> Number:
    bits = _BITS.get(dtype)
    if bits is None or (bits == 64 and type(number) is not int):
        return number
    if dtype[0] == "u":
        return number & ((1 << bits) - 1)
    half = 1 << (bits - 1)
    return ((number + half) & ((1 << bits) - 1)) - half


def _divide(a: Number, b: Number) -> Number:
    return a // (b + (b == 0))


def _truncate(a: Number, b: Number) -> Number:
    return _divide(abs(a), abs(b)) * (1 - 2 * ((a < 0) != (b < 0)))


_BITS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)}
_OPERATORS: dict[str, Callable[..., Number]] = {
    "cast": lambda a: a,
    "mul": operator.mul,
    "floordiv": _divide,
    "floormod": lambda a, b: a - b * _divide(a, b),
    "div": _truncate,
    "mod": lambda a, b: a - b * _truncate(a, b),
    "min": lambda a, b: b + (a - b) * (a < b),
    "max": lambda a, b: a + (b - a) * (a < b),
    "lt": operator.lt,
    "eq": operator.eq,
    "not": lambda a: a == 0,
    "and": lambda a, b: (a != 0) & (b != 0),
    "or": lambda a, b: (a != 0) | (b != 0),
    "select": lambda test, a, b: b + (a - b) * (test != 0),
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
    "shl": lambda a, b: a << (b & 63),
    "shr": lambda a, b: a >> (b & 63),
}


def _compute(name: str, dtype: str, args: list[Number]) -> Number:
    # A signed overflow is undefined, so only a cast or an unsigned operand needs to be wrapped.
    if name == "cast" or dtype.startswith("u"):
        args = [_wrap(arg, dtype) for arg in args]
    if all(type(arg) is int for arg in args):
        return int(_OPERATORS[name](*args))
    result = _OPERATORS[name](*(_wrap(arg, "int64") for arg in args)).astype(np.int64, copy=False)
    return int(result[0]) if result[0] == result[-1] and (result == result[0]).all() else result


def apply(name: str, *args: Value, dtype: str = "") -> Value:
    """An operator on operands of type ``dtype``, computed as far as they are known."""
    if not any(arg.terms for arg in args):
        return Value(_compute(name, dtype, [arg.known for arg in args]))
    first, last = args[0].constant, args[-1].constant
    if name == "select" and (first is not None or args[1] == args[2]):
        return args[2] if first == 0 else args[1]
    if name in ("mul", "and", "or") and first is not None:
        return apply(name, args[1], args[0], dtype=dtype)
    if last is not None:
        if name in ("mul", "shl"):
            return args[0] * (last if name == "mul" else 1 << (last & 63))
        if name in ("and", "or"):
            return args[0] if bool(last) == (name == "and") else Value(int(name == "or"))
        if last == 1 and name in ("floordiv", "floormod"):
            return args[0] if name == "floordiv" else Value()
    return Value.of(Symbol("apply", (name, dtype), args))


def operands(value: Value, name: str) -> tuple[Value, ...] | None:
    """The operands of ``value``, if it is the operator ``name``."""
    symbol = value.symbol
    if symbol is None or symbol.role != "apply" or symbol.key[0] != name:
        return None
    return symbol.args
