"""From one declaration to a TVM op, its traced call, its printed form and its codegen rule."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import tirx
from tvm.backend.cuda.codegen.registry import CODEGEN_REGISTRY, register_codegen
from tvm.script.ir_builder import IRBuilder

from .. import rules
from ..arch import Feature
from ..diagnostics import Finding, SyncError
from .expansion import BrokenRule, Code, Expansion, is_value, require
from .operands import plain
from .source_lines import location

INTRINSICS: dict[str, Intrinsic] = {}
"""Every intrinsic, by the name of its op."""
RENAMED: dict[str, str] = {}
"""For the path of each call of TVM 0.26 that is not an intrinsic, its spelling in TVM 0.27."""


class TraceError(SyncError, tvm.error.DiagnosticError):
    """A ``SyncError`` that TVM's parser lets through, because it is also one of its own."""


def traced_span() -> tvm.ir.Span | None:
    """Where the parser is, if it is running."""
    if not IRBuilder.is_in_scope():
        return None
    probe = tvm.ir.Call(tvm.ir.Op.get("tirx.undef"), [], ret_ty="int32")
    return IRBuilder.current()._set_current_source_span(probe).span


def trace_error(message: str, rule: str = "bad-argument", fix: str = "") -> TraceError:
    """An error at the line that is being traced."""
    return TraceError(rules.finding(rule, message, location(traced_span()), fix=fix))


def _literal_dtype(number: int) -> str:
    return "int32" if -(2**31) <= number < 2**31 else "int64" if number < 2**63 else "uint64"


def _encode(name: str, value: Any) -> Any:
    """A Python argument as IR. ``None`` is the empty tuple."""
    value = plain(value)
    if type(value).__module__ == "numpy" and value.shape == ():
        value = value.item()
    if value is None or isinstance(value, tuple | list):
        return tvm.ir.Tuple([_encode(name, item) for item in value or ()])
    if isinstance(value, str):
        return tvm.ir.StringImm(str(value))
    if isinstance(value, bool):
        return tirx.const(value, "bool")
    if isinstance(value, float):
        return tirx.FloatImm("float64", value)
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return tirx.const(value, _literal_dtype(value))
    if isinstance(value, tvm.ir.TensorRegion) and all(
        isinstance(axis.extent, tirx.IntImm) and axis.extent.value == 1 for axis in value.region
    ):  # It prints as an element, so it must be one.
        return value.source[tuple(axis.min for axis in value.region)]
    if isinstance(value, tvm.ir.Expr):
        return value
    raise BrokenRule(
        f"{name} must be a TVM expression or a literal of up to 64 bits, got {value!r}"
    )


def _decode(value: Any) -> Any:
    if isinstance(value, tvm.ir.Tuple):
        return tuple(map(_decode, value.fields)) or None
    if isinstance(value, tvm.ir.StringImm):
        return str(value.value)
    if isinstance(value, tirx.IntImm):
        if value.ty.dtype == "bool":
            return bool(value.value)
        if value.ty.dtype == _literal_dtype(value.value):
            return value.value
    if isinstance(value, tirx.FloatImm) and value.ty.dtype == "float64":
        return value.value
    return value


class Intrinsic:
    """``T.ptx.<path>``. Its op holds the rule's named arguments in order, then any others."""

    def __init__(
        self, path: str, rule: Callable[..., Code], needs: Feature | None, once: bool
    ) -> None:
        self.path = path
        self.rule = rule
        self.needs = needs
        self.once = once
        self.printed_name = "sync_" + path.replace(".", "_")
        self.op_name = f"tirx.ptx.{self.printed_name}"

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.rule)

    @functools.cached_property
    def _named(self) -> list[inspect.Parameter]:
        return [p for p in self._signature.parameters.values() if p.kind != p.VAR_POSITIONAL]

    def __call__(self, *args: Any, **kwargs: Any) -> tvm.ir.Call:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self._signature.parameters)
            raise trace_error(f"T.ptx.{self.path}: {error}; its arguments are {names}") from None
        bound.apply_defaults()
        named = [(p.name, bound.arguments.pop(p.name)) for p in self._named]
        rest = [(name, value) for name, values in bound.arguments.items() for value in values]
        return self._trace(named + rest)

    def parse(self, *args: Any) -> tvm.ir.Call:
        """The call that printed as ``T.ptx.sync_*(*args)``."""
        return self._trace([("an argument", value) for value in args])

    def _trace(self, arguments: list[tuple[str, Any]]) -> tvm.ir.Call:
        try:
            args = [_encode(name, value) for name, value in arguments]
            code = self.expand(args, Expansion())
        except ValueError as error:
            raise TraceError(self.finding(error, traced_span())) from None
        return tvm.ir.Call(
            tvm.ir.Op.get(self.op_name), args, ret_ty=code.ty if is_value(code) else ""
        )

    def expand(self, args: Sequence[Any], expansion: Expansion) -> Any:
        """Run the rule on a call's arguments. Raises ``ValueError`` if they break it."""
        values = list(map(_decode, args))
        named = list(zip(self._named, values, strict=False))
        positional = [value for p, value in named if p.kind != p.KEYWORD_ONLY]
        keywords = {p.name: value for p, value in named if p.kind == p.KEYWORD_ONLY}

        def run() -> Code:
            if self.needs is not None:
                require(self.needs)
            return self.rule(*positional, *values[len(named) :], **keywords)

        return expansion.run(run)

    def finding(self, error: ValueError, span: tvm.ir.Span | None) -> Finding:
        broken = error if isinstance(error, BrokenRule) else BrokenRule(str(error))
        message = f"T.ptx.{self.path}: {broken}"
        return rules.finding(broken.rule, message, location(span), fix=broken.fix)

    def _codegen(self, *args: Any) -> Any:
        """The CUDA of a call that no lowering saw. That works if it is a single instruction."""
        expansion = Expansion()
        code = self.expand(args, expansion)
        call = code.value if isinstance(code, tirx.Evaluate) else code
        if expansion.requests or not isinstance(call, tvm.ir.Call):
            raise ValueError(f'T.ptx.{self.path} needs tvm.compile(..., tir_pipeline="tirx")')
        rule = CODEGEN_REGISTRY.get(call.op.name)
        return rule(call.args) if rule else call

    def register(self) -> None:
        INTRINSICS[self.op_name] = self
        for key, value in (
            ("TCallEffectKind", tirx.CallEffectKind.Opaque.value),
            ("TScriptPrinterName", f"ptx.{self.printed_name}"),
            ("TIRxOpCategory", "device_intrin"),
            ("TDeviceIntrinsicNamespace", "ptx"),
        ):
            tvm.ir.register_op_attr(self.op_name, key, value)
        register_codegen(f"ptx.{self.printed_name}")(self._codegen)


def intrinsic(
    path: str, *, needs: Feature | None = None, once: bool = False
) -> Callable[[Callable[..., Code]], Intrinsic]:
    """Declare ``T.ptx.<path>``.

    The decorated rule has the intrinsic's signature and documentation. It checks its arguments
    and returns the code that stands for the call. ``once`` marks a call that gives a value and
    writes memory, so that TVM must not repeat it.
    """

    def declare(rule: Callable[..., Code]) -> Intrinsic:
        declared = Intrinsic(path, rule, needs, once)
        declared.register()
        return declared

    return declare
