"""Where in a kernel the tracer is, and state that lasts as long as that kernel's trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder.frame import IfFrame, PrimFuncFrame

from .expansion import BrokenRule

_T = TypeVar("_T")


@dataclass(frozen=True)
class Place:
    """A block of statements, by the loops and branches that enclose it."""

    frames: tuple[Any, ...]

    def encloses(self, other: Place) -> bool:
        """Whether ``other`` is this block or lies within it."""
        return other.frames[: len(self.frames)] == self.frames

    def excludes(self, other: Place) -> bool:
        """Whether the two lie in opposite arms of one ``if``."""
        for depth, (mine, theirs) in enumerate(zip(self.frames, other.frames, strict=False)):
            if mine != theirs:
                return isinstance(self.frames[depth - 1], IfFrame)
        return False


def place() -> Place:
    """The block that is being traced."""
    if not IRBuilder.is_in_scope() or not (frames := IRBuilder.current().frames):
        raise BrokenRule("it must be used inside a prim_func")
    return Place(tuple(frames))


def kernel_state(key: Hashable, make: Callable[[], _T]) -> _T:
    """The object under ``key`` of the prim_func that is being traced. ``make`` makes the first."""
    func = next(frame for frame in place().frames if isinstance(frame, PrimFuncFrame))
    return _state_of(func).setdefault(key, make())


@functools.lru_cache(maxsize=16)  # Traces may nest, and TVM gives no word when one has ended.
def _state_of(func: PrimFuncFrame) -> dict[Hashable, Any]:
    return {}
