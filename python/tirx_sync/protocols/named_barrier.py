"""Barriers for part of a CTA, with ids that do not collide."""

from __future__ import annotations

from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder

from ..compiler import tracing
from ..compiler.barrier_ids import AUTOMATIC_IDS
from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics import kernel
from ..intrinsics.group import BARRIER_THREADS
from . import _args
from ._build import emit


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
        An id from 1 to 15. By default, one that no other barrier of this kernel has, be it a
        ``NamedBarrier`` or written by hand.
    groups, index
        For several groups that run the same code, such as warpgroups: how many there are, and
        which this thread is in. Each gets an id of its own, from ``id`` up.

    Examples
    --------
    >>> epilogue = NamedBarrier(128)
    >>> if warp >= 4:
    ...     epilogue.sync()
    >>> NamedBarrier(128, groups=2, index=warpgroup).sync()
    """

    _number: Expr
    _settles: bool

    @_args.checked
    def __new__(
        cls, threads: int, *, id: int | None = None, groups: int = 1, index: Expr = None
    ) -> NamedBarrier:
        threads = _args.static("threads", threads, BARRIER_THREADS, "named-barrier-count")
        groups = _args.static("groups", groups, range(1, 16), "named-barrier-id")
        if index is None and groups > 1:
            raise BrokenRule(f"index= must say which of the {groups} groups this thread is in")
        index = _args.index("index", 0 if index is None else index, range(groups))
        taken: set[int] = tracing.kernel_state(cls, set)
        if automatic := id is None:
            free = set(AUTOMATIC_IDS) - taken
            id = next((i for i in AUTOMATIC_IDS if free.issuperset(range(i, i + groups))), None)
            if id is None:
                raise BrokenRule(
                    f"this kernel already has {len(taken)} named barriers, and no id is left"
                    + f" for {groups} in a row" * (groups > 1),
                    "named-barrier-id",
                    fix="let warps that never meet at the same time share a NamedBarrier",
                )
        id = _args.static("id", id, range(1, 17 - groups), "named-barrier-id")
        if clashes := taken.intersection(range(id, id + groups)):
            raise BrokenRule(
                f"id {min(clashes)} belongs to another NamedBarrier of this kernel",
                "named-barrier-id",
                fix="make the barriers with a chosen id first",
            )
        taken.update(range(id, id + groups))
        first = kernel.barrier_id(id, groups) if automatic else id
        self = super().__new__(cls, (first if groups == 1 else first + index, threads))
        self._number = id if groups == 1 else self[0]
        self._settles = automatic and groups == 1
        return self

    def __init__(
        self, threads: int, *, id: int | None = None, groups: int = 1, index: Expr = None
    ) -> None:
        self.threads, self.groups = self[1], groups
        emit(kernel.no_restrict())  # Or the compiler may move a global load across the barrier.

    @property
    def id(self) -> Expr:
        """The id. For one group it is a Python number, so reading it settles the choice."""
        if self._settles and IRBuilder.is_in_scope():
            emit(kernel.barrier_id(self._number, fixed=True))
        return self._number

    def sync(self) -> None:
        """Arrive, and wait for the others. Their earlier writes are then visible."""
        emit(T.ptx.bar.sync(*self))

    def arrive(self) -> None:
        """Arrive and go on. Threads that ``sync`` see this warp's earlier writes."""
        emit(T.ptx.bar.arrive(*self))
