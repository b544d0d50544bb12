"""Barriers for part of a CTA, with ids that do not collide."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder

from ..compiler import tracing
from ..compiler.barrier_ids import AUTOMATIC_IDS
from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics import kernel
from ..intrinsics.group import BARRIER_THREADS
from . import _args
from ._build import emit


def _as_number(operation: Callable[..., Any]) -> Any:
    return lambda self, *others: operation(int(self), *others)


def _reflected(operation: Callable[..., Any]) -> Any:
    return lambda self, other: operation(other, int(self))


class _AutomaticId:
    """An id that is chosen when the kernel is lowered, unless Python needs its number sooner.

    It is no ``Expr``, because TVMScript's parser would replace that with one of TVM's own class.
    """

    def __init__(self, preferred: int) -> None:
        self._preferred, self._fixed = preferred, False

    def __tvm_ffi_value__(self) -> Expr:
        return self._preferred if self._fixed else kernel.barrier_id(self._preferred)

    @property
    def scalar(self) -> Expr:
        """What an instruction takes of an operand that is a wrapper."""
        return kernel.barrier_id(self._preferred).astype("uint32")

    @property
    def dtype(self) -> str:
        """TVM asks for this to make a constant of a Python value, as in ``x = barrier.id``."""
        int(self)
        return "int32"

    def __index__(self) -> int:
        self._fixed = True
        if IRBuilder.is_in_scope():
            emit(kernel.barrier_id(self._preferred, fixed=True))
        return self._preferred

    __hash__, __repr__, __format__ = map(_as_number, (hash, repr, format))
    __eq__, __ne__, __lt__ = map(_as_number, (operator.eq, operator.ne, operator.lt))
    __le__, __gt__, __ge__ = map(_as_number, (operator.le, operator.gt, operator.ge))
    __add__, __sub__, __mul__ = map(_as_number, (operator.add, operator.sub, operator.mul))
    __floordiv__, __mod__ = map(_as_number, (operator.floordiv, operator.mod))
    __radd__, __rsub__, __rmul__ = map(_reflected, (operator.add, operator.sub, operator.mul))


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

    Attributes
    ----------
    id
        This thread's id, for an instruction's operand. Using an automatic one as a Python number,
        as in ``int(barrier.id)``, an f-string or ``x = barrier.id``, fixes that number, and
        compiling then refuses a kernel in which another barrier has it too.
        ``x: T.int32 = barrier.id`` and ``barrier[0]`` leave the id free to move.

    Examples
    --------
    >>> epilogue = NamedBarrier(128)
    >>> if warp >= 4:
    ...     epilogue.sync()
    >>> NamedBarrier(128, groups=2, index=warpgroup).sync()
    """

    id: Expr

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
        id = int(id) if isinstance(id, _AutomaticId) else id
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
        self.id = self[0]
        if automatic and groups == 1:
            self.id = _AutomaticId(id)
        return self

    def __init__(
        self, threads: int, *, id: int | None = None, groups: int = 1, index: Expr = None
    ) -> None:
        self.threads, self.groups = self[1], groups
        emit(kernel.no_restrict())  # Or the compiler may move a global load across the barrier.

    def sync(self) -> None:
        """Arrive, and wait for the others. Their earlier writes are then visible."""
        emit(T.ptx.bar.sync(*self))

    def arrive(self) -> None:
        """Arrive and go on. Threads that ``sync`` see this warp's earlier writes."""
        emit(T.ptx.bar.arrive(*self))
