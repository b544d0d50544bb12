"""Integers that a launch does not change, and division by them."""

from __future__ import annotations

from tvm.script import tirx as T

from ..compiler import operands, tracing
from ..compiler.expansion import Expr


def fixed(value: Expr) -> Expr:
    """``value``, which is not negative, computed once: by the host, ahead of ``T.device_entry``."""
    if operands.constant(value) is not None:
        return value
    if tracing.place().is_in_kernel():
        return T.Bind(value)
    # TVM would put a pure expression in place of its name, and so move it into the kernel.
    name, dtype = ("abs", "int32") if operands.dtype_of(value) == "int32" else ("llabs", "int64")
    return T.Bind(T.call_extern(dtype, name, value.astype(dtype)).astype(value.ty.dtype))


class Divisor:
    """A positive int32, which divides those that are not negative.

    A GPU takes some twenty instructions to divide by a variable. So the host, if it makes this
    object, works out a reciprocal, and the kernel multiplies.
    """

    def __init__(self, value: Expr) -> None:
        self.value = fixed(value)
        self._reciprocal: list[Expr] = []
        if operands.constant(value) is None and not tracing.place().is_in_kernel():
            # Its error times 2**31 is less than 1 / value, so every quotient is exact.
            scaled = T.uint64(T.truncdiv(T.int64(2**63 - 1), T.int64(self.value))) + T.uint64(1)
            self._reciprocal = [fixed(T.uint32(scaled >> T.uint64(bits))) for bits in (32, 0)]

    def into(self, total: Expr) -> Expr:
        """``total // value``."""
        if not self._reciprocal:
            return T.int32(T.uint32(total) // T.uint32(self.value))
        twice, word = T.uint64(T.uint32(total) * T.uint32(2)), T.uint64(32)
        high, low = (twice * T.uint64(half) for half in self._reciprocal)
        return T.int32((high + (low >> word)) >> word)
