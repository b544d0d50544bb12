"""Tell a loop that waits from one that works, and say what it waits for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, StringImm, TensorLoad

from .expansion import own_helper

# These match the words of a call: its op, its modifiers and, for a user's helper, its source.
_READS_SIGNAL = r"\bld .*\b(acquire|relaxed|cv)\b|(?<!asm )volatile|\batom|(try|test) wait"
_WORKS = (
    r"\b(st|red|cp|mma|wgmma|tcgen05|stmatrix|clusterlaunchcontrol|arrive)\b"
    r"|(expect|complete) tx"
)
_TAKES_TICKET = r"\batom .*\b(add|inc|dec)\b|atomic ?(add|inc|dec)"
_TESTS_PHASE = r"(try|test) wait parity"

_OPERATORS = {
    tirx.EQ: "==", tirx.NE: "!=", tirx.LT: "<", tirx.LE: "<=", tirx.GT: ">", tirx.GE: ">=",
    tirx.And: "and", tirx.Or: "or", tirx.Add: "+", tirx.Sub: "-", tirx.Mul: "*",
    tirx.FloorDiv: "//", tirx.FloorMod: "%%", tirx.LShift: "<<", tirx.RShift: ">>",
    tirx.BitwiseAnd: "&", tirx.BitwiseOr: "|", tirx.BitwiseXor: "^",
}  # fmt: skip
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_MAX_VALUES = 20  # CUDA's printf takes 32 arguments.


@dataclass(frozen=True)
class Text:
    """Text in which each ``{}`` stands for the next of ``values``, known at run time."""

    template: str
    values: tuple[Any, ...] = ()

    @staticmethod
    def join(*parts: Text | str) -> Text:
        texts = [Text(part) if isinstance(part, str) else part for part in parts]
        return Text(
            "".join(text.template for text in texts),
            tuple(value for text in texts for value in text.values),
        )


def find(root: Any, types: type | tuple[type, ...]) -> list[Any]:
    nodes: list[Any] = []
    tvm_ffi.structural_walk(root, (types, nodes.append))
    return nodes


def is_poll(loop: tirx.While) -> bool:
    """Whether ``loop`` reads what other threads write, and changes nothing outside its CTA.

    A loop that also works may rightly run for longer than any wait.
    """
    stores = find(loop, tirx.BufferStore)
    if find(loop, tirx.TilePrimitiveCall) or any(map(_works, find(loop, Call))):
        return False
    if any(store.buffer.scope() == "global" for store in stores):
        return False
    written = _written(loop)
    if _is_counted(loop, written) or any(map(is_poll, find(loop.body, tirx.While))):
        return False
    if _has(loop, _READS_SIGNAL):
        return True
    # Plain loads count only if the loop does nothing but repeat them.
    return (
        written <= {store.buffer for store in stores}
        and all(_is_shared_load(s.value) and not _mentions(s.value, written) for s in stores)
        and any(map(_is_shared_load, find(loop, TensorLoad)))
    )


def _is_counted(loop: tirx.While, written: set[tirx.Var]) -> bool:
    """Whether each pass adds a fixed step to something that the condition tests."""
    return any(
        isinstance(stmt, tirx.BufferStore)
        and isinstance(stmt.value, tirx.Add | tirx.Sub)
        and _mentions(stmt.value.a, {stmt.buffer})
        and not _mentions(stmt.value.b, written)
        and _mentions(exit_test(loop)[1], {stmt.buffer})
        for stmt in statements(loop)
    )


def statements(loop: tirx.While) -> list[tirx.Stmt]:
    return list(loop.body.seq) if isinstance(loop.body, tirx.SeqStmt) else [loop.body]


def exit_test(loop: tirx.While) -> tuple[int, Any]:
    """The position in its body at which ``loop`` has chosen to go on, and what is true there."""
    if isinstance(loop.condition, tirx.IntImm):  # In `while True`, an `if` holds the condition.
        for index, stmt in enumerate(statements(loop)):
            if isinstance(stmt, tirx.IfThenElse) and _has(
                stmt.then_case, "^(tirx )?(break|(thread )?return)"
            ):
                return index + 1, tirx.Not(stmt.condition)
    return 0, loop.condition


def ends_in_flight(loop: tirx.While) -> bool:
    """Whether code at the end of the body always runs, and need not wait for the poll's result."""
    return _has(loop.body, "relaxed|volatile") and not _has(loop, "acq|wait|continue")


def _has(root: Any, pattern: str) -> bool:
    """Whether the words of a call, or the name of a jump, in ``root`` match ``pattern``."""
    jumps = find(root, (tirx.Break, tirx.Continue, tirx.Return))
    words = [*map(_words, find(root, Call)), *(type(jump).__name__.lower() for jump in jumps)]
    return any(re.search(pattern, text) for text in words)


def _is_op(call: Call) -> bool:
    return isinstance(call.op, tvm.ir.Op)


def _words(call: Call) -> str:
    if not _is_op(call) or call.op.name == "tirx.cuda.printf":
        return ""
    own = own_helper(call.args)
    strings = own.opcodes if own else (a.value for a in call.args if isinstance(a, StringImm))
    return re.sub(r"[\W_]+", " ", " ".join([call.op.name, *strings])).lower()


def _works(call: Call) -> bool:
    if not _is_op(call):
        return True
    words = _words(call)
    if re.search(_TAKES_TICKET, words):  # Adding zero is a way to read.
        return not any(isinstance(arg, tirx.IntImm) and arg.value == 0 for arg in call.args)
    return bool(re.search(_WORKS, words))


def _is_shared_load(expr: Any) -> bool:
    """Whether ``expr`` loads from memory that other threads can write."""
    return isinstance(expr, TensorLoad) and expr.source.scope().startswith(("global", "shared"))


def _written(loop: tirx.While) -> set[tirx.Var]:
    """The buffers that ``loop`` stores to or names as the destination of an instruction."""
    buffers = {store.buffer for store in find(loop, tirx.BufferStore)}
    for statement in find(loop, tirx.Evaluate):
        if isinstance(statement.value, Call):
            operands = (arg for arg in statement.value.args if not isinstance(arg, StringImm))
            if isinstance(first := next(operands, None), TensorLoad):
                buffers.add(first.source)
    return buffers


def _mentions(expr: Any, variables: set[tirx.Var]) -> bool:
    return not variables.isdisjoint(find(expr, tirx.Var))


def describe(loop: tirx.While, waiting: Any) -> Text:
    """What ``loop`` expects and what it last saw, given that it goes on while ``waiting``."""
    inner = {stmt.var for stmt in find(loop, tirx.Bind)}
    inner |= {stmt.loop_var for stmt in find(loop, tirx.For)}
    inner |= {stmt.buffer for stmt in find(loop, (tirx.AllocBuffer, tirx.DeclBuffer))}
    for call in find(loop, Call):
        if re.search(_TESTS_PHASE, _words(call)):
            return _describe_phase(call, inner)
    changing = _written(loop) | inner
    clauses = list(_clauses(waiting))
    texts = [_describe_clause(clause, changing) for clause in clauses]
    text = texts[-1]
    for clause, other in zip(clauses[-2::-1], texts[-2::-1], strict=True):
        text = _either(clause, other, text) or _describe_clause(waiting, changing)
    return text


def _describe_phase(call: Call, inner: set[tirx.Var]) -> Text:
    operands = [arg for arg in call.args if not isinstance(arg, StringImm)]
    unknown = Text("expected an mbarrier's phase to complete, saw it pending")
    if call.op.name != "tirx.cuda.func_call":
        address, phase = operands[1:3]
    elif own_helper(call.args):
        address, phase = operands[:2]
    else:  # The parameters of a user's helper could mean anything.
        return unknown
    if _mentions([address, phase], inner):
        return unknown
    return Text(
        "expected phase {} of the mbarrier at shared address {} to complete, "
        "saw it still in phase {}",
        (phase, address, phase),
    )


def _clauses(waiting: Any) -> Iterator[Any]:
    if isinstance(waiting, tirx.Or):
        yield from _clauses(waiting.a)
        yield from _clauses(waiting.b)
    else:
        yield waiting


def _either(condition: Any, first: Text, second: Text) -> Text | None:
    """``first`` if ``condition`` holds and else ``second``, where they differ in values alone."""
    types = ([str(value.ty) for value in text.values] for text in (first, second))
    if first.template != second.template or next(types) != next(types):
        return None
    pairs = zip(first.values, second.values, strict=True)
    return Text(first.template, tuple(tirx.Select(condition, a, b) for a, b in pairs))


def _describe_clause(waiting: Any, changing: set[tirx.Var]) -> Text:
    printer = _Printer(changing)
    expected = printer.show(waiting, negate=True)
    seen = [Text(f"{_name(i)} = {{}}", (value,)) for i, value in enumerate(printer.seen)]
    if not seen or len(expected.values) + len(seen) > _MAX_VALUES:
        return Text("its condition never held")
    return Text.join("expected ", expected, ", saw ", *_separated(seen, ", "))


def _name(index: int) -> str:
    return f"value{index + 1}" if index else "value"


def _separated(parts: Sequence[Text], separator: str) -> list[Text | str]:
    return [piece for part in parts for piece in (separator, part)][1:]


class _Printer:
    """Prints a condition with a name for each polled value, and a number for all that is fixed."""

    def __init__(self, changing: set[tirx.Var]) -> None:
        self.changing = changing
        self.seen: list[Any] = []

    def show(self, expr: Any, *, negate: bool = False, nested: bool = False) -> Text:
        if isinstance(expr, tirx.Not):
            return self.show(expr.a, negate=not negate, nested=nested)
        if isinstance(expr, tirx.Cast) and self._varies(expr) and not self._is_field(expr):
            return self.show(expr.value, negate=negate, nested=nested)
        operator = _OPERATORS.get(type(expr))
        if operator is None or not self._varies(expr) or self._is_field(expr):
            return Text.join("not " * negate, self._leaf(expr))
        a, b = expr.a, expr.b
        logical = operator in ("and", "or")
        if operator in _OPPOSITES and isinstance(b, tirx.IntImm) and b.value == 0:
            difference = _without_casts(a)  # The wrap-safe way to compare counters.
            if isinstance(difference, tirx.Sub):
                a, b = difference.a, difference.b
        if negate:
            operator = {**_OPPOSITES, "and": "or", "or": "and"}.get(operator, operator)
        left, right = (self.show(x, negate=negate and logical, nested=True) for x in (a, b))
        text = Text.join(left, f" {operator} ", right)
        return Text.join("(", text, ")") if nested else text

    def _varies(self, expr: Any) -> bool:
        return (
            _mentions(expr, self.changing)
            or any(map(_is_shared_load, find(expr, TensorLoad)))
            or _has(expr, _READS_SIGNAL)
        )

    def _is_field(self, expr: Any) -> bool:
        """Whether ``expr`` is the upper bits of a value, such as a tag above its payload."""
        expr = _without_casts(expr)
        return isinstance(expr, tirx.RShift) and isinstance(expr.b, tirx.IntImm)

    def _leaf(self, expr: Any) -> Text:
        if not self._varies(expr):
            return Text("{}", (expr,))
        for index, value in enumerate(self.seen):
            if tvm_ffi.structural_equal(value, expr):
                return Text(_name(index))
        self.seen.append(expr)
        return Text(_name(len(self.seen) - 1))


def _without_casts(expr: Any) -> Any:
    if isinstance(expr, tirx.Cast):
        return _without_casts(expr.value)
    if isinstance(expr, Call) and _is_op(expr) and expr.op.name == "tirx.reinterpret":
        return _without_casts(expr.args[0])
    return expr
