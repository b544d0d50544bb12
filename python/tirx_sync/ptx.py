"""``T.ptx`` under a name that editors and type checkers can read, from ptx.pyi."""

from __future__ import annotations

from typing import Any

from tvm.script import tirx as _T

from ._plugin import load as _load

_load()


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_T.ptx, name)


def __dir__() -> list[str]:
    return dir(_T.ptx)
