"""Write the declarations of the intrinsics as ``tirx_sync/ptx.pyi``, for tools that run no code."""

from __future__ import annotations

import inspect
import sys
import textwrap
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .registry import INTRINSICS, Intrinsic

PATH = Path(__file__).parents[1] / "ptx.pyi"

_HEAD = '''\
# Generated from the intrinsics' declarations by: python -m tirx_sync.compiler.stub
"""The intrinsics of ``T.ptx``: ``ptx.semaphore.wait`` is ``T.ptx.semaphore.wait``.

Each class is a namespace. One that has a signature is an intrinsic too.
"""

from typing import Any, Literal, TypeAlias

Expr: TypeAlias = Any
"""A TVM expression or buffer, or a Python number that stands for one."""
'''


def text() -> str:
    public = {each.path: each for each in INTRINSICS.values() if not each.path.startswith("_")}
    return "\n".join([_HEAD, *_members("", public)]).rstrip() + "\n"


def _members(prefix: str, intrinsics: dict[str, Intrinsic]) -> Iterator[str]:
    below = [path.removeprefix(prefix) for path in intrinsics if path.startswith(prefix)]
    for name in sorted({path.partition(".")[0] for path in below}):
        own = intrinsics.get(prefix + name)
        if members := list(_members(f"{prefix}{name}.", intrinsics)):
            head = (
                [_docstring(own), "", _signature("__init__", own, "None") + " ...", ""]
                if own
                else []
            )
            yield f"class {name}:"
            yield from (textwrap.indent(part, "    ") for part in (*head, *members))
        elif own:
            yield "@staticmethod\n" * bool(prefix) + _signature(name, own, "Expr")
            yield textwrap.indent(_docstring(own), "    ") + "\n"


def _docstring(intrinsic: Intrinsic) -> str:
    summary, _, rest = (inspect.getdoc(intrinsic.rule) or "").partition("\n\n")
    needs = f"It needs {intrinsic.needs}." if intrinsic.needs else ""
    return '"""' + "\n\n".join(filter(None, (summary, needs, rest))).replace("\\", "\\\\") + '\n"""'


def _signature(name: str, intrinsic: Intrinsic, returns: str) -> str:
    parts = ["self"] if name == "__init__" else []
    names = vars(sys.modules[intrinsic.rule.__module__])
    for parameter in inspect.signature(intrinsic.rule).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and not any(p[0] == "*" for p in parts):
            parts.append("*")
        star = "*" * (parameter.kind == parameter.VAR_POSITIONAL)
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        parts.append(f"{star}{parameter.name}: {_type(eval(parameter.annotation, names))}{default}")
    return f"def {name}({', '.join(parts)}) -> {returns}:"


def _type(annotation: Any) -> str:
    """An annotation with its aliases written out, so that an editor shows the choices."""
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return f"Literal[{', '.join(map(repr, args))}]"
    if origin in (typing.Union, types.UnionType):
        literals = [arg for arg in args if typing.get_origin(arg) is typing.Literal]
        choices = ", ".join(repr(value) for arg in literals for value in typing.get_args(arg))
        others = [_type(arg) for arg in args if arg not in literals]
        return " | ".join([f"Literal[{choices}]"] * bool(literals) + others)
    if origin is tuple:
        return f"tuple[{', '.join(map(_type, args))}]"
    return {Any: "Expr", types.NoneType: "None"}.get(annotation) or annotation.__name__


if __name__ == "__main__":
    PATH.write_text(text(), "utf-8")
