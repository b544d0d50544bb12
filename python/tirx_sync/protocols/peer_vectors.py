"""A thread's vectors in every rank's copy: by multimem if possible, or else by peer pointers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tvm.script import tirx as T

from ..compiler import operands
from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics.forms import FP8
from . import _args, _memory
from ._build import emit, register, when
from ._peer_signals import Team
from ._peer_views import Allocation

_INTEGERS = ("int32", "uint32")
_SUMMED = ("float32", "float16", "bfloat16", *FP8, *_INTEGERS)


def load_words(words: Any, row: Expr, pointer: Expr) -> None:
    """Load a row of a local ``uint32`` matrix, of 1, 2 or 4 words, in one access."""
    emit(T.ptx[f"ld.global{_form(words)}"](*_row(words, row), pointer))


def store_words(pointer: Expr, words: Any, row: Expr) -> None:
    emit(T.ptx[f"st.global{_form(words)}"](pointer, *_row(words, row)))


def _row(matrix: Any, row: Expr) -> list[Expr]:
    return [matrix[row, i] for i in range(int(matrix.shape[1]))]


def _form(words: Any) -> str:
    return {1: ".b32", 2: ".v2.b32", 4: ".v4.b32"}[int(words.shape[1])]


def add_rows(values: Any, first: Expr, rows: int) -> None:
    """Add ``rows`` rows of a local matrix in order, into the first. Floats are rounded once."""
    dtype = str(values.dtype)
    wide = dtype if dtype in _INTEGERS else "float32"
    with T.unroll(values.shape[1]) as i:
        total = register(wide, T.cast(values[first, i], wide))
        with T.unroll(1, rows) as row:
            term = T.cast(values[first + row, i], wide)
            if dtype in _INTEGERS:
                T.buffer_store(total, total[0] + term, [0])
            else:  # TVM's own additions flush subnormals.
                emit(T.ptx["add.rn.f32"](total[0], total[0], term))
        T.buffer_store(values, T.cast(total[0], dtype), [first, i])


class Vectors:
    """The local ``data``, cut into vectors, and their place in each rank's allocation."""

    def __init__(
        self,
        team: Team,
        allocation: Allocation,
        names: tuple[str, str],
        data: Any,
        place: Any,
        step: Expr,
        count: Expr,
    ) -> None:
        self._team, self._world = team, _args.static("the length of peers", team.peers.world)
        self._data = operands.registers(names[0], operands.plain(data))
        self._dtype, bits = self._data.dtype, self._data.bits
        if bits not in (32, 64) and bits % 128:
            raise BrokenRule(f"{names[0]} must be 4, 8 or a multiple of 16 bytes, got {self._data}")
        self._rows, self._words = max(bits // 128, 1), min(bits // 32, 4)
        self._width = self._data.count // self._rows
        element = operands.element_at(names[1], place, self._dtype)
        self._buffer, self._start = element.source, allocation.start_of(names[1], element)
        index = T.int64(0)
        for at, length in zip(element.indices, self._buffer.shape, strict=True):
            index = index * T.int64(length) + T.int64(at)
        self._step = T.int64(self._width if step is None else _args.index("step", step))
        itemsize = 4 * self._words // self._width
        offset = self._start + index * itemsize
        for name, nbytes in (names[1], offset), ("step", self._step * itemsize):
            if (known := operands.constant(nbytes) or 0) % (4 * self._words):
                raise BrokenRule(
                    f"{name} must be aligned to {4 * self._words} bytes, got byte {known}",
                    "misaligned-access",
                )
        self._indices = [T.Bind(T.int64(at)) for at in element.indices]
        self._count = None if count is None else T.Bind(_args.index("count", count))

    def load_reduce(self, multimem: bool | None, fence: bool) -> None:
        operands.choice("the dtype", self._dtype, _SUMMED)
        world, (words, values) = self._world, self._registers(self._rows * self._world)

        def in_switch(address: Expr) -> None:
            with self._each() as i:
                lanes = 1 if self._dtype in _INTEGERS else self._width  # It has no int vectors.
                for j in range(0, self._width, lanes):
                    total = values[i * world, j : j + lanes]
                    emit(T.ptx.multimem.ld_reduce(total, self._at(address, i, j), sem="weak"))

        def from_peers() -> None:
            with self._each() as i, T.unroll(world) as peer:
                load_words(words, i * world + peer, self._at(self._team.peers[peer], i))
            with self._each() as i:
                add_rows(values, i * world, world)

        # The switch adds fp8 in float16, which can overflow where the sum does not.
        wanted = self._dtype not in FP8 if multimem is None else multimem
        self._either(wanted, fence, in_switch, from_peers)
        with self._each() as i, T.unroll(self._width) as j:
            T.buffer_store(self._data.buffer, values[i * world, j], self._index(i, j))

    def store_broadcast(self, multimem: bool | None, fence: bool) -> None:
        words, values = self._registers(self._rows)
        with self._each() as i, T.unroll(self._width) as j:
            T.buffer_store(values, self._data.buffer[tuple(self._index(i, j))], [i, j])

        def in_switch(address: Expr) -> None:
            with self._each() as i:
                emit(T.ptx.multimem.st(self._at(address, i), values[i, :], sem="weak"))

        def to_peers() -> None:
            with self._each() as i, T.unroll(self._world) as peer:
                store_words(self._at(self._team.peers[peer], i), words, i)

        self._either(multimem is not False, fence, in_switch, to_peers)

    def _either(
        self,
        multimem: bool,
        fence: bool,
        in_switch: Callable[[Expr], None],
        by_pointers: Callable[[], None],
    ) -> None:
        if self._team.multicast is None or not multimem:
            by_pointers()
            return
        fences = [T.ptx.fence.proxy_alias] if operands.flag("fence", fence) else []
        with T.If(self._team.has_multicast()):
            with T.Then():
                emit(*(make() for make in fences))
                in_switch(self._team.multicast)
                emit(*(make() for make in fences))
            with T.Else():
                by_pointers()

    @contextlib.contextmanager
    def _each(self) -> Iterator[Expr]:
        with T.unroll(self._rows) as i, when(None if self._count is None else i < self._count):
            yield i

    def _registers(self, rows: int) -> tuple[Any, Any]:
        words = T.alloc_local((rows, self._words), "uint32")
        return words, words.view(self._dtype)

    def _at(self, base: Expr, i: Expr, j: int = 0) -> Expr:
        """Element ``j`` of vector ``i``, in a view whose extent the simulator can check."""
        buffer, (*outer, last) = self._buffer, self._indices
        copy = _memory.view(
            base + T.uint64(self._start), self._dtype, *buffer.shape, name=buffer.name
        )
        return copy.ptr_to([*outer, last + T.int64(i) * self._step + j])

    def _index(self, i: Expr, j: Expr) -> list[Expr]:
        """The indices in ``data`` of element ``j`` of vector ``i``."""
        flat, indices = self._data.start + i * self._width + j, []
        for length in reversed(self._data.buffer.shape):
            indices.append(flat % length)
            flat //= length
        return indices[::-1]
