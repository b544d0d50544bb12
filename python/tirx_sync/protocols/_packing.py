"""Messages of any element type, as 32-bit words."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import tvm
from tvm.script import tirx as T

from ..compiler.expansion import BrokenRule, Expr
from . import _memory
from ._build import register


class Format:
    """``count`` values of ``dtype``, packed into ``words`` words, bit for bit."""

    def __init__(self, dtype: str, count: int) -> None:
        self._dtype, self._count = str(dtype), count
        self._bits = scalar_bits(self._dtype)
        self.words = math.ceil(count * self._bits / 32)

    def pack(self, src: Any) -> list[Expr]:
        """The words of a value, or of a local buffer."""
        if isinstance(src, int | float):
            src = tvm.tirx.const(src, self._dtype)
        if tvm.ir.is_prim_expr(src):
            src = register(str(src.ty.dtype), src)
        elements = _memory.local_elements("src", src, self._dtype, self._count)
        raw = [T.reinterpret(f"uint{self._bits}", element) for element in elements]
        if self._bits == 64:
            return [T.uint32(value >> T.uint64(shift)) for value in raw for shift in (0, 32)]
        per_word = 32 // self._bits
        parts = [T.uint32(v) << T.uint32(i * self._bits % 32) for i, v in enumerate(raw)]
        return [
            functools.reduce(operator.or_, parts[i : i + per_word])
            for i in range(0, len(parts), per_word)
        ]

    def unpack(self, dst: Any, messages: Sequence[Sequence[Expr]]) -> None:
        """Store the values of ``messages``, one after another, in the local buffer ``dst``."""
        elements = _memory.local_elements("dst", dst, self._dtype, len(messages) * self._count)
        raw = [self._element(words, i) for words in messages for i in range(self._count)]
        for element, value in zip(elements, raw, strict=True):
            T.buffer_store(element.source, T.reinterpret(self._dtype, value), element.indices)

    def _element(self, words: Sequence[Expr], index: int) -> Expr:
        word, shift = divmod(index * self._bits, 32)
        if self._bits == 64:
            return T.uint64(words[word]) | T.uint64(words[word + 1]) << T.uint64(32)
        return T.Cast(f"uint{self._bits}", words[word] >> T.uint32(shift))


def scalar_bits(dtype: str) -> int:
    try:
        parsed = tvm.DataType(dtype)
    except ValueError:
        raise BrokenRule(f"dtype must name a type such as 'float32', got {dtype!r}") from None
    if parsed.lanes != 1 or parsed.bits not in (8, 16, 32, 64) or dtype in ("bool", "handle"):
        raise BrokenRule(f"dtype must be a number of 8 to 64 bits, got {dtype!r}")
    return parsed.bits
