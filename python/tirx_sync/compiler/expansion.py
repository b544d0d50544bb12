"""What an intrinsic's rule builds with: TVM's own instructions, scratch storage and control flow.

A rule runs twice. While tracing, its code is thrown away and only its checks count. In lowering,
the target is known and its code replaces the call.
"""

from __future__ import annotations

import contextvars
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import tvm
from tvm import tirx
from tvm.backend.cuda import op as cuda
from tvm.backend.cuda.ptx import PTXNamespace

from ..arch import Arch, Feature

Expr: TypeAlias = Any
"""A TVM expression, or a Python number that stands for one."""
Code: TypeAlias = Any
"""A statement, a call, ``None``, or a list of these. Or one expression, the call's value."""
Request = Literal["cooperative", "no_restrict", "setmaxnreg", "shared_scratch", "strict_tmem"]
"""What a rule may ask of the kernel as a whole."""

STOCK_PTX = PTXNamespace()


class BrokenRule(ValueError):
    """A bad argument or target. The registry adds the intrinsic's name and the user's line."""

    def __init__(self, message: str, rule: str = "bad-argument", fix: str = "") -> None:
        super().__init__(message)
        self.rule = rule
        self.fix = fix


@dataclass
class Expansion:
    """The surroundings of one run of one rule."""

    arch: Arch | None = None
    span: tvm.ir.Span | None = None
    requests: set[Request] = field(default_factory=set)
    prologue: list[tirx.Stmt] = field(default_factory=list)

    def run(self, rule: Callable[[], Code]) -> Any:
        """The expression or the statement that ``rule`` makes."""
        token = _current.set(self)
        try:
            code = rule()
            return code if is_value(code) else _block([self.prologue, code])
        finally:
            _current.reset(token)


_current: contextvars.ContextVar[Expansion] = contextvars.ContextVar("tirx_sync.expansion")


def is_value(code: Code) -> bool:
    """Whether ``code`` is an expression that gives something, and no statement or void call."""
    return isinstance(code, tvm.ir.Expr) and str(getattr(code.ty, "dtype", "")) not in ("", "void")


def target() -> Arch | None:
    """The kernel's target, or ``None`` while it is not known."""
    return _current.get().arch


def require(feature: Feature, what: str = "it") -> None:
    if (arch := target()) is not None and not feature.on(arch):
        raise BrokenRule(
            f"{what} needs {feature}, but the target is {arch}",
            "unsupported-target",
            f'compile for Target({{"kind": "cuda", "arch": "{feature.targets[0]}"}})',
        )


def request(what: Request) -> None:
    _current.get().requests.add(what)


def with_span(call: tvm.ir.Call, span: tvm.ir.Span | None) -> tvm.ir.Call:
    return tvm.ir.Call(call.op, call.args, call.attrs, call.ty_args, span, call.ty)


def _statements(code: Code) -> Iterator[tirx.Stmt]:
    if isinstance(code, list):
        for part in code:
            yield from _statements(part)
    elif isinstance(code, tvm.ir.Call):
        span = _current.get().span
        yield tirx.Evaluate(with_span(code, span), span)
    elif code is not None:
        yield code


def _block(code: Code) -> tirx.Stmt:
    statements = list(_statements(code)) or [tirx.Evaluate(0)]
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)


def dotted(*parts: str | bool | None) -> str:
    """An opcode from its parts, leaving out the absent ones."""
    return ".".join(part for part in parts if isinstance(part, str) and part)


def ptx(opcode: str, *operands: Expr, pred: Expr = None) -> tvm.ir.Call:
    """An instruction that TVM has."""
    return STOCK_PTX[opcode](*operands, pred=pred)


C_OPERANDS = {
    "int32": ("int32_t", "r"),
    "int64": ("int64_t", "l"),
    "uint32": ("uint32_t", "r"),
    "uint64": ("uint64_t", "l"),
    "float32": ("float", "f"),
    "float64": ("double", "d"),
}
"""The C type of a register of each dtype, and its constraint in inline PTX."""


def _c_operand(operand: Expr) -> tuple[str, str]:
    if isinstance(operand.ty, tvm.ir.PointerType):
        return "const void*", "l"
    dtype = operand.ty.dtype
    return C_OPERANDS.get(str(dtype)) or C_OPERANDS["uint64" if dtype.bits == 64 else "uint32"]


class Helper(NamedTuple):
    """What one of the intrinsics' CUDA functions does, so that no pass has to read its source.

    ``opcodes`` are its instructions, in order. One that has none only keeps the compiler from
    moving a register. It writes its first ``outputs`` arguments.
    """

    opcodes: tuple[str, ...]
    outputs: int = 0


_helpers: dict[str, Helper] = {}


def call_helper(
    name: str, does: Helper, *operands: Expr, source: str, returns: str = "void"
) -> tvm.ir.Call:
    """A call of the CUDA function ``name``, which ``source`` defines."""
    _helpers[name] = does
    return cuda.cuda_func_call(name, *operands, source_code=source, return_type=returns)


def own_helper(args: Sequence[Expr]) -> Helper | None:
    """What a call with these arguments does, if :func:`call_helper` made it."""
    is_named = len(args) > 0 and isinstance(args[0], tvm.ir.StringImm)
    return _helpers.get(args[0].value) if is_named else None


def asm(
    opcode: str,
    template: str,
    *inputs: Expr,
    outputs: Sequence[Expr] = (),
    flag: Expr = None,
    pred: Expr = None,
    returns: str = "",
) -> tvm.ir.Call:
    """An instruction that TVM lacks, or has only as a statement, as a CUDA helper.

    Each ``$`` in ``template`` is the next of ``outputs``, then of ``inputs``; ``?`` is ``flag``
    as a predicate. Operands are of 32 or 64 bits, or pointers. If it ``returns`` a dtype, the
    first ``$`` is the call's value. A ``"bool"`` is a predicate, and comes back as a uint32.
    """
    conditions = {
        name: value for name, value in (("flag", flag), ("run", pred)) if value is not None
    }
    operands = [*outputs, *inputs, *(tirx.Cast("uint32", c) for c in conditions.values())]
    result = "uint32" if returns == "bool" else returns
    result_type, letter = C_OPERANDS[result] if result else ("void", "")
    parameters, constraints = [], [f'"={letter}"(result)'] if result else []
    written = len(constraints) + len(outputs)
    for i, operand in enumerate(operands):
        (c_type, letter), is_output = _c_operand(operand), i < len(outputs)
        parameters.append(f"{c_type}{'&' * is_output} a{i}")
        constraints.append(f'"{"=" * is_output}{letter}"(a{i})')
    numbers = iter(range(len(constraints)))
    text = re.sub(r"\$", lambda _: f"%{next(numbers)}", template).replace("?", "flag")
    setup = "".join(f".reg .pred {c}; setp.ne.b32 {c}, %{next(numbers)}, 0;\\n" for c in conditions)
    line = f"{'@run ' if pred is not None else ''}{opcode} {text};"
    name = "tirx_sync_" + re.sub(r"\W+", "_", line.replace("[", "m")).strip("_")
    # TVM keeps one source for each name.
    types = [result, *(parameter.split()[-2] for parameter in parameters)]
    name += "_" + re.sub(r"\W", "", "_".join(filter(None, types)))
    if returns == "bool":
        line = f".reg .pred done; {line.replace('%0', 'done')} selp.u32 %0, 1, 0, done;"
    body = (
        f'  asm volatile("{{\\n{setup}{line}\\n}}"\n'
        f"    : {', '.join(constraints[:written])}\n"
        f'    : {", ".join(constraints[written:])} : "memory");\n'
    )
    if result:
        body = f"  {result_type} result;\n{body}  return result;\n"
    head = f"__forceinline__ __device__ {result_type} {name}"
    source = f"{head}({', '.join(parameters)}) {{\n{body}}}\n"
    does = Helper((opcode,), len(outputs))
    return call_helper(name, does, *operands, source=source, returns=result or "void")


def scratch(dtype: str, count: int = 1, scope: Literal["local", "shared"] = "local") -> tirx.Buffer:
    """Storage that lasts for this one call."""
    if scope == "shared":
        request("shared_scratch")
    buffer = tirx.decl_buffer((count,), dtype, "sync_tmp", scope=scope, data_alignment=16)
    before(tirx.AllocBuffer(buffer))
    return buffer


def before(statement: tirx.Stmt) -> None:
    """Put ``statement`` ahead of the code that the rule returns."""
    _current.get().prologue.append(statement)


def assign(element: tvm.ir.TensorLoad, value: Expr) -> tirx.Stmt:
    return tirx.BufferStore(element.source, value, element.indices, _current.get().span)


def when(condition: Expr, code: Code) -> Code:
    """``code`` under ``condition``. ``None`` means always."""
    if condition is None:
        return code
    return tirx.IfThenElse(condition, _block(code), None, _current.get().span)


def spin(attempt: Code, failed: Expr) -> Code:
    """Run ``attempt`` until it leaves ``failed`` false."""
    return [attempt, tirx.While(failed, _block(attempt), _current.get().span)]
