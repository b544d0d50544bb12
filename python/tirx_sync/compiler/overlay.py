"""``T.ptx`` with our intrinsics laid over TVM's instruction chains."""

from __future__ import annotations

import functools
import re
from typing import Any

import tvm
from tvm.backend.cuda.ptx import table
from tvm.backend.cuda.ptx.engine import AddrArg
from tvm.tirx.script.builder.ir import register_script_namespace

from .expansion import STOCK_PTX
from .operands import dtype_of
from .registry import INTRINSICS, RENAMED, Intrinsic, trace_error

# The last argument of a printed stock call. Stock drops any other string in that place.
_MARKER = re.compile(r"((pred|keep|[ps]\d+),?)*")
_STOCK_KEYWORDS = {"pred", "preserve_dst"}


def _is_stock_call(chain: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether TVM's table has this call, under a name that an intrinsic has too."""
    if not _STOCK_KEYWORDS.issuperset(kwargs):
        return False
    if args and isinstance(args[-1], str):
        return bool(_MARKER.fullmatch(args[-1]))
    for entry, tokens in chain._cands:
        if all(token or slot.optional for slot, token in zip(entry.slots, tokens, strict=True)):
            mods = table.mods(entry, tokens)
            if entry.check is None or not entry.check(mods):
                layout = table.operand_layout(entry, mods)
                slots = [slot for slot, _, lanes in layout for _ in range(lanes)]
                if len(slots) == len(args) and all(
                    map(functools.partial(_fits, mods), slots, args)
                ):
                    return True
    return False


def _fits(mods: dict[str, str], slot: Any, value: Any) -> bool:
    """Whether TVM takes ``value`` for an operand as it is. The intrinsics convert others."""
    value = getattr(value, "scalar", value)
    if slot.rw != "r":
        return True  # No intrinsic under such a name has a destination.
    if slot.kind == "addr":
        is_pointer = isinstance(getattr(value, "ty", None), tvm.ir.PointerType)
        is_shared = is_pointer and value.ty.storage_scope.startswith("shared")
        is_offset = isinstance(value, AddrArg)
        return is_offset or dtype_of(value) == "uint64" or (is_pointer and not is_shared)
    return isinstance(value, int) or dtype_of(value) in table.operand_dtypes(slot, mods)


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
        is_ours = self._intrinsic is not None or self._spelling
        if self._stock is not None and (not is_ours or _is_stock_call(self._stock, args, kwargs)):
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
