"""Which line of the user's Python a piece of IR came from."""

from __future__ import annotations

import contextlib
import contextvars
import os
import re
from collections.abc import Iterator

import tvm
import tvm_ffi
from tvm import tirx

from .. import rules
from ..diagnostics import Location, SyncError
from ..toolchain.line_info import mark_for
from . import buffer_marks, device_code

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = tuple(
    folder + os.sep
    for folder in (
        os.path.dirname(tvm.__file__),
        *(os.path.join(_PACKAGE, name) for name in ("compiler", "intrinsics", "protocols")),
    )
)
_MARKED = (
    tirx.Bind,
    tirx.BufferStore,
    tirx.Evaluate,
    tirx.For,
    tirx.IfThenElse,
    tirx.TilePrimitiveCall,
    tirx.While,
)

_COMMENT_OR_LITERAL = re.compile(r"""//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""")

_marking: contextvars.ContextVar[bool] = contextvars.ContextVar("marking")
_marking_by_default = False


def is_library(file: str) -> bool:
    """Whether ``file`` is part of TVM, or of this package's intrinsics and protocols."""
    return file.startswith(_LIBRARIES)


def location(span: tvm.ir.Span | tvm.ir.SequentialSpan | None) -> Location | None:
    """The user's line for a span, if it has one.

    Code from a macro has one span for each call that led to it. The user's is the innermost that
    lies neither in TVM nor in this package's intrinsics and protocols.
    """
    if isinstance(span, tvm.ir.SequentialSpan):
        return next(filter(None, map(location, reversed(span.spans))), None)
    if span is None or span.source_name is None or is_library(span.source_name.name):
        return None
    return Location(str(span.source_name.name), span.line)


@contextlib.contextmanager
def marked(on: bool = True) -> Iterator[None]:
    """Within this, the CUDA that TVM generates has the user's lines in comments."""
    token = _marking.set(on)
    try:
        yield
    finally:
        _marking.reset(token)


def mark_by_default() -> None:
    """From now on, every thread starts as if within :func:`marked`."""
    global _marking_by_default
    _marking_by_default = True


def add_marks(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Under :func:`marked`, put a mark before each statement of the kernels in ``func``.

    A mark is a statement because TVM's passes drop spans, most of all from tile primitives.
    """
    if not _marking.get(_marking_by_default):
        return func
    return buffer_marks.add_notes(device_code.rewrite(func, _MARKED, _mark))


def _mark(stmt: tirx.Stmt, mutator: tvm_ffi.StructuralMutator) -> tirx.Stmt:
    where = None if device_code.starts_kernel(stmt) else location(stmt.span)
    # A call in its body would keep TVM from vectorizing a loop.
    if not (isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.VECTORIZED):
        stmt = mutator.default_mutate(stmt)
    if where is None:
        return stmt
    return tirx.SeqStmt([tirx.Evaluate(tirx.call_extern("void", mark_for(where))), stmt])


def refuse_non_ascii_names(source: tirx.PrimFunc | tvm.IRModule, cuda: str) -> None:
    """Raise for each such name that reached ``cuda``.

    NVRTC would refuse it in a signature or a declaration, and those carry no mark.
    """
    if cuda.isascii():
        return
    code = _COMMENT_OR_LITERAL.sub(" ", cuda)
    names: dict[str, Location | None] = {}
    for func in source.functions.values() if isinstance(source, tvm.IRModule) else [source]:
        if isinstance(func, tirx.PrimFunc):
            names.setdefault(str(func.attrs.get("global_symbol", "")), location(func.body.span))
            variables: list[tirx.Var] = []
            tvm_ffi.structural_walk(func, ((tirx.Var,), variables.append))
            for variable in variables:
                names.setdefault(str(variable.name), location(variable.span))
    findings = [
        rules.finding(
            "nvrtc", f"NVRTC takes only ASCII names, got {name!r}", where, fix="rename it"
        )
        for name, where in names.items()
        # TVM adds suffixes such as _ptr, _kernel and _1.
        if not name.isascii() and re.search(rf"\b{re.escape(name)}(\b|_)", code)
    ]
    if findings:
        raise SyncError(*findings)
