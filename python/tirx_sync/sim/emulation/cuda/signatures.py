"""The C signatures of CUDA's functions, each bound to the Python function that serves it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

_Body = TypeVar("_Body", bound=Callable[..., Any])

_SIGNATURE = re.compile(r"(\w+)\((.*)\)(?: -> (\w+))?")
_VARIANT = re.compile(r"(_v\d)?(_ptsz|_ptds)?$")


@dataclass(frozen=True)
class Parameter:
    """One of these:

    - ``name``: a pointer, a handle or a size. ``int name``, ``str name`` and ``dim3 name`` are
      other types, and ``u64[] name``, ``u32[] name`` and ``i32[] name`` point to arrays.
      ``int[3] name`` is three parameters, and ``args name`` points to a kernel's arguments.
    - ``out TYPE``: a pointer through which the caller gets the body's next result.
    - ``out TYPE name``: the address of a struct that the body fills.
    """

    type: str
    name: str
    out: bool

    @staticmethod
    def parse(text: str) -> Parameter:
        words = text.split()
        if words[0] == "out":
            return Parameter(words[1], "".join(words[2:]), out=True)
        return Parameter("".join(words[:-1]), words[-1], out=False)


@dataclass(frozen=True)
class Function:
    """``body`` takes the session, then by name those of the parameters that it has a use for.

    A function returns a status, unless ``returns`` gives the type of its body's result.
    """

    name: str
    parameters: tuple[Parameter, ...]
    returns: str | None
    body: Callable[..., Any]
    takes: frozenset[str]

    @property
    def is_driver(self) -> bool:
        return not self.name.lstrip("_").startswith("cuda")


FUNCTIONS: dict[str, Function] = {}


def function(*signatures: str) -> Callable[[_Body], _Body]:
    """Make the decorated function the body of each of ``signatures``."""

    def register(body: _Body) -> _Body:
        takes = frozenset(list(inspect.signature(body).parameters)[1:])
        for signature in signatures:
            match = _SIGNATURE.fullmatch(signature)
            assert match, signature
            parameters = tuple(map(Parameter.parse, filter(None, match[2].split(","))))
            FUNCTIONS[match[1]] = Function(match[1], parameters, match[3], body, takes)
        return body

    return register


def find(symbol: str) -> tuple[Function | None, bool]:
    """The function behind a library's symbol, and whether its null stream is the thread's own."""
    name = _VARIANT.sub("", symbol, count=1)
    return FUNCTIONS.get(symbol) or FUNCTIONS.get(name), symbol.endswith(("_ptsz", "_ptds"))
