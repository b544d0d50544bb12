"""How a reduction's op, dtype and length are spelled in PTX. red, atom and multimem share this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..compiler.expansion import BrokenRule, Expr
from ..compiler.operands import Data, bits_of, listed

INTEGERS = ("int32", "uint32", "int64", "uint64")
HALVES = ("float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2")

PTX_TYPES = {
    "int32": "s32",
    "uint32": "u32",
    "int64": "s64",
    "uint64": "u64",
    "float32": "f32",
    "float64": "f64",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}

Table = Mapping[str, Mapping[str, tuple[int, ...]]]
"""For each op and each dtype, the lengths that an instruction takes."""


def lengths(dtypes: tuple[str, ...], *counts: int) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(dtypes, counts)


INTEGER_OPS: Table = {
    "add": lengths(("int32", "uint32", "uint64"), 1),
    **dict.fromkeys(("min", "max", "and", "or", "xor"), lengths(INTEGERS, 1)),
}


def merged(*tables: Table) -> Table:
    ops = dict.fromkeys(op for table in tables for op in table)
    return {op: {k: v for table in tables for k, v in table.get(op, {}).items()} for op in ops}


@dataclass(frozen=True)
class Form:
    """The ``.vec`` and ``.type`` of an instruction, and the dtype of each of its registers."""

    vector: str
    type: str
    carrier: str

    def operands(self, data: Data) -> list[Expr]:
        return data.words(self.carrier)


def vector_of(count: int) -> str:
    return f"v{count}" if count > 1 else ""


def form(table: Table, op: str, data: Data) -> Form:
    """The spelling of ``op`` on ``data``, which ``table`` must allow."""
    if data.dtype not in table[op]:
        fix = "use uint64, which adds to the same bits" if data.dtype == "int64" else ""
        raise BrokenRule(f"op={op!r} takes {listed(table[op])}, got {data.dtype!r}", fix=fix)
    if data.count not in (allowed := table[op][data.dtype]):
        raise BrokenRule(
            f"op={op!r} on {data.dtype} takes a vector width of {listed(allowed)}, got {data.count}"
        )
    width = bits_of(data.dtype)
    if op in ("and", "or", "xor"):
        return Form("", f"b{width}", data.dtype)
    name = PTX_TYPES[data.dtype]
    if width >= 32:
        return Form(vector_of(data.count), name, data.dtype)
    if data.bits < 32:
        return Form("", name, "uint16")
    return Form(vector_of(data.bits // 32), f"{name}x{32 // width}", "uint32")
