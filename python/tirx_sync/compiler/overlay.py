"""``T.ptx`` with our intrinsics laid over TVM's instruction chains."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any

from tvm.tirx.script.builder.ir import register_script_namespace

from .expansion import STOCK_PTX
from .registry import INTRINSICS, RENAMED, Intrinsic, trace_error

# The last argument of a printed stock call. Stock drops any other string in that place.
_MARKER = re.compile(r"((pred|keep|[ps]\d+),?)*")


class _Name:
    """A dotted name that leads to an intrinsic. It may also be a stock chain, which goes first."""

    def __init__(self, path: str, stock: Any) -> None:
        self._path = path
        self._stock = stock
        self._intrinsic: Intrinsic | None = None
        self._spelling = ""

    def _child(self, name: str) -> _Name:
        if name not in vars(self):
            setattr(self, name, _Name(f"{self._path}.{name}", getattr(self._stock, name, None)))
        return vars(self)[name]

    def _ours(self) -> list[str]:
        return sorted(name for name, value in vars(self).items() if isinstance(value, _Name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_stock":
            raise AttributeError(name)
        if self._stock is not None:
            return getattr(self._stock, name)
        raise AttributeError(f"{self._path} has no {name!r}; it has {self._ours() or 'no parts'}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        last = args[-1] if args else None
        is_printed = isinstance(last, str) and _MARKER.fullmatch(last)
        if self._stock is not None:
            if not (self._intrinsic or self._spelling):
                return self._stock(*args, **kwargs)
            if is_printed or not isinstance(last, str):
                with contextlib.suppress(AttributeError, TypeError, ValueError):
                    return self._stock(*args, **kwargs)
        if self._intrinsic is not None:
            return self._intrinsic(*args, **kwargs)
        if self._spelling:
            message = f"{self._path}: TVM 0.27 has no such call; it spells it like {self._spelling}"
            raise trace_error(message)
        raise TypeError(f"{self._path} is not an instruction; it has {self._ours()}")

    def __dir__(self) -> list[str]:
        return sorted({*self._ours(), *(() if self._stock is None else dir(self._stock))})

    def __repr__(self) -> str:
        return f"<{self._path}>"


class _Root(_Name):
    def __getitem__(self, text: str) -> Any:
        return self._stock[text]


def install() -> None:
    root = _Root("T.ptx", None)
    # Registering walks every attribute, for names that TVM has already taken from its own object.
    register_script_namespace("ptx", root)
    root._stock = STOCK_PTX

    def at(path: str) -> _Name:
        name: _Name = root
        for part in path.split("."):
            name = name._child(part)
        return name

    for intrinsic in INTRINSICS.values():
        setattr(root, intrinsic.printed_name, intrinsic.parse)
        name = at(intrinsic.path)
        name._intrinsic = intrinsic
        functools.update_wrapper(name, intrinsic.rule)
    for path, spelling in RENAMED.items():
        at(path)._spelling = spelling
