"""What a rule is, and what rules share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from ..diagnostics import Location
from .outline.model import WARP, Kernel, Kind, Op, warps, whole_warps
from .paths import Arrival


class Located(Protocol):
    """An operation, a loop or a declaration."""

    @property
    def locate(self) -> Callable[[], Location | None]: ...


class Fault(NamedTuple):
    """What a rule found. ``downgraded`` makes it a warning."""

    at: Located
    message: str
    downgraded: bool = False


Find = Callable[[Kernel], Iterable[Fault]]


CHECKS: dict[str, tuple[Find, str]] = {}
"""What finds each rule's faults, and a fix if it has a better one than the catalogue's."""


def rule(name: str, fix: str = "") -> Callable[[Find], Find]:
    def register(find: Find) -> Find:
        CHECKS[name] = find, fix
        return find

    return register


TMEM_WRITES = (Kind.MMA, Kind.TMEM_COPY, Kind.TMEM_SHIFT)
TMEM_ACCESSES = (Kind.TMEM_LOAD, Kind.TMEM_STORE, *TMEM_WRITES)
BARRIERS = (Kind.BARRIER, Kind.CLUSTER_BARRIER, Kind.FOREIGN)
# All by which a thread might let others know how far it is.
RELEASES = (*BARRIERS, Kind.MBARRIER_ARRIVE, Kind.COMMIT, Kind.STRONG)


class Pending(NamedTuple):
    """An operation that something has yet to follow, and the threads concerned.

    ``stage`` says how far it has come, and ``via`` by which synchronization.
    """

    op: Op
    threads: int
    stage: str = ""
    via: Op | None = None

    def without(self, threads: int) -> Pending | None:
        if not self.threads & threads:
            return self
        left = self.threads & ~threads
        return self._replace(threads=left) if left else None

    def at(self, stage: str) -> Pending:
        return self if stage == self.stage else self._replace(stage=stage)


def starting_at(*kinds: Kind) -> Callable[[Op], Pending | None]:
    return lambda op: Pending(op, op.threads) if op.kind in kinds else None


def is_closed(op: Op) -> bool:
    """Whether ``op`` is a barrier among its own threads and no others."""
    if op.kind is not Kind.BARRIER or "arrive" in op.modifiers:
        return False
    if "count" not in op.readers:
        return op.threads == op.alive
    return op.number("count") == whole_warps(op.threads).bit_count()


def hidden(kernel: Kernel, *words: str) -> bool:
    """Whether CUDA source that the kernel calls mentions one of these instructions."""
    return any(op.modifiers.intersection(words) for op in kernel.ops(Kind.FOREIGN))


def cta_group(op: Op) -> int | None:
    return next((group for group in (1, 2) if f"cta_group::{group}" in op.modifiers), None)


def named(op: Op) -> str:
    """An operation other than the one that a finding points at."""
    location = op.locate()
    name = op.kind.value.removeprefix("an ").removeprefix("a ")
    return f"the {name} on line {location.line}" if location else f"a {name} elsewhere"


def sink(arrival: Arrival) -> str:
    """Where a path has come to, in words."""
    return "the kernel's end" if arrival.is_end else named(arrival.op)


def who(threads: int) -> str:
    """Threads in words, such as ``warps 1-3`` or ``threads 0, 32``."""
    noun, numbers = "warp", warps(threads)
    if any(threads >> 32 * warp & WARP != WARP for warp in numbers):
        noun, numbers = "thread", [t for t in range(threads.bit_length()) if threads >> t & 1]
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    listed = ", ".join(parts if len(parts) <= 4 else [*parts[:3], "..."])
    return f"{noun}{'s' * (len(numbers) > 1)} {listed}"
