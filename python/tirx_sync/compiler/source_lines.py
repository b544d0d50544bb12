"""Which line of the user's Python a piece of IR came from."""

from __future__ import annotations

import os

import tvm

from ..diagnostics import Location

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = tuple(
    folder + os.sep
    for folder in (
        os.path.dirname(tvm.__file__),
        *(os.path.join(_PACKAGE, name) for name in ("compiler", "intrinsics", "protocols")),
    )
)


def location(span: tvm.ir.Span | tvm.ir.SequentialSpan | None) -> Location | None:
    """The user's line for a span, if it has one.

    Code from a macro has one span for each call that led to it. The user's is the innermost that
    lies neither in TVM nor in this package's intrinsics and protocols.
    """
    if isinstance(span, tvm.ir.SequentialSpan):
        return next(filter(None, map(location, reversed(span.spans))), None)
    if span is None or span.source_name is None or span.source_name.name.startswith(_LIBRARIES):
        return None
    return Location(str(span.source_name.name), span.line)
