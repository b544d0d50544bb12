"""Where in a kernel the tracer is, and state that lasts as long as that kernel's trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import tvm_ffi
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder.frame import ForFrame, IfFrame, PrimFuncFrame, WhileFrame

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

    def is_in_kernel(self) -> bool:
        """Whether it follows ``T.device_entry()``."""
        return any(getattr(frame, "attr_key", "") == "tirx.device_entry" for frame in self.frames)

    def is_loop(self) -> bool:
        return isinstance(self.frames[-1], ForFrame | WhileFrame)

    def is_passed_before(self, later: Place) -> bool:
        """Whether no branch leads to ``later`` around this block. Loops are taken to run."""
        return not any(isinstance(frame, IfFrame) for frame in self._beyond(later))

    def may_skip_a_trip(self, start: Place) -> bool:
        """Whether this block is under a branch, within a loop that begins after ``start``."""
        loops = [isinstance(frame, ForFrame | WhileFrame) for frame in self._beyond(start)]
        inside = self._beyond(start)[loops.index(True) :] if any(loops) else ()
        return any(isinstance(frame, IfFrame) for frame in inside)

    def may_follow_on_a_later_trip(self, other: Place) -> bool:
        """Whether this block shares a loop with ``other``, and a branch picks its trips."""
        shared = (frame for frame in self.frames if frame in other.frames)
        looped = any(isinstance(frame, ForFrame | WhileFrame) for frame in shared)
        return looped and (self.excludes(other) or not self.is_passed_before(other))

    def _beyond(self, other: Place) -> tuple[Any, ...]:
        """The frames that enclose this block and not ``other``."""
        return tuple(frame for frame in self.frames if frame not in other.frames)


def place() -> Place:
    """The block that is being traced."""
    if not IRBuilder.is_in_scope() or not (frames := IRBuilder.current().frames):
        raise BrokenRule("it must be used inside a prim_func")
    return Place(tuple(frames))


def kernel_state(key: Hashable, make: Callable[[], _T]) -> _T:
    """The object under ``key`` of the prim_func that is being traced. ``make`` makes the first."""
    return _state_of(_function()).setdefault(key, make())


def check_at_end(check: Callable[[], Exception | None]) -> None:
    """Once the whole prim_func is traced, raise the error that ``check`` then returns, if any."""

    def run() -> None:
        if (error := check()) is not None:
            _raised.clear()
            _raised[str(id(error))] = error
            raise _DeferredError(id(error))

    _function().add_callback(run)


_raised: dict[str, Exception] = {}


@tvm_ffi.register_error
class _DeferredError(Exception):
    """Carries the key of an error in ``_raised`` through TVM's C++, which keeps only a text.

    tvm-ffi makes the exception anew from that text, and so gets the error itself. It does so once
    for each frame that is still open, such as a pool's, so the error stays until the next.
    """

    def __new__(cls, key: str | int) -> Any:
        return _raised[key] if isinstance(key, str) else super().__new__(cls, key)


def _function() -> PrimFuncFrame:
    return next(frame for frame in place().frames if isinstance(frame, PrimFuncFrame))


@functools.lru_cache(maxsize=16)  # Traces may nest, and TVM gives no word when one has ended.
def _state_of(func: PrimFuncFrame) -> dict[Hashable, Any]:
    return {}
