"""Barriers for part of a CTA, with ids that do not collide."""

from __future__ import annotations

from tvm.script import tirx as T

from ..compiler import tracing
from ..compiler.expansion import BrokenRule
from ..intrinsics import kernel
from ..intrinsics.group import BARRIER_THREADS
from . import _args
from ._build import emit

# 0 is the CTA's barrier and 8 is that of TVM's tile primitives. The ids that kernels habitually
# write by hand come last, and high ones late because they cost occupancy.
_AUTOMATIC_IDS = (7, 6, 5, 4, *range(9, 16), 3, 2, 1)


@T.meta_class
class NamedBarrier(tuple):
    """A hardware barrier for some of a CTA's warps.

    It is also the pair ``(id, threads)``, so it serves as the ``group`` of a semaphore or of
    another protocol. Such a group's warps must be consecutive.

    Parameters
    ----------
    threads
        How many threads take part, those that only ``arrive`` included: a multiple of 32.
    id
        An id from 1 to 15 to reserve, for one that the kernel also writes by hand. By default, one
        that no other ``NamedBarrier`` of this kernel has.

    Examples
    --------
    >>> epilogue = NamedBarrier(128)
    >>> if warp >= 4:
    ...     epilogue.sync()
    """

    @_args.checked
    def __new__(cls, threads: int, *, id: int | None = None) -> NamedBarrier:
        threads = _args.static("threads", threads, BARRIER_THREADS, "named-barrier-count")
        taken: set[int] = tracing.kernel_state(cls, set)
        if id is None:
            id = next((free for free in _AUTOMATIC_IDS if free not in taken), None)
            if id is None:
                raise BrokenRule(
                    f"this kernel already has {len(taken)} named barriers, and no id is left",
                    "named-barrier-id",
                    fix="let warps that never meet at the same time share a NamedBarrier",
                )
        id = _args.static("id", id, range(1, 16), "named-barrier-id")
        if id in taken:
            raise BrokenRule(
                f"id {id} belongs to another NamedBarrier of this kernel",
                "named-barrier-id",
                fix="make the barriers with a chosen id first",
            )
        taken.add(id)
        return super().__new__(cls, (id, threads))

    def __init__(self, threads: int, *, id: int | None = None) -> None:
        self.id, self.threads = self
        emit(kernel.no_restrict())  # Or the compiler may move a global load across the barrier.

    def sync(self) -> None:
        """Arrive, and wait for the others. Their earlier writes are then visible."""
        emit(T.ptx.bar.sync(*self))

    def arrive(self) -> None:
        """Arrive and go on. Threads that ``sync`` see this warp's earlier writes."""
        emit(T.ptx.bar.arrive(*self))
