"""A ring of stages that threads fill and TMA stores to global memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tvm.script import tirx as T

from ..compiler import operands
from ..compiler.expansion import Expr
from ..intrinsics.group import GroupLike
from . import _args, _threads, _tiles
from ._build import emit, register, when
from ._turns import Turns
from .pipeline import Cursor


@T.meta_class
class StoreRing:
    """Stages in shared memory, which a group of threads fills and sends off by TMA, in turn.

    It needs no barrier in memory and no ``init``. Every thread of the group makes each call, and
    its leader starts the copies.

    Parameters
    ----------
    stages
        How many stages. Their memory is the kernel's.
    group
        ``"cta"``, a ``NamedBarrier``, or one ``"warp"`` or ``"thread"``.

    Examples
    --------
    >>> stores = StoreRing(2)
    >>> for row in range(rows):
    ...     with stores.produce() as stage:
    ...         tiles[stage, tid] = value
    ...         stores.copy(C[row, :], tiles[stage, :])
    >>> stores.tail()
    """

    @_args.checked
    def __init__(self, stages: int, *, group: GroupLike = "cta") -> None:
        self.stages = _args.static("stages", stages, range(1, 64))
        self._group = _threads.Group(group)
        leader = self._group.leader()
        self._is_leader = register("bool", T.bool(True) if leader is None else leader)
        self._leads = self._is_leader[0]  # TVM would work a bound name out again at each use.
        self._cursor = Cursor(self.stages, 0, 0)
        self._turns = Turns("StoreRing", "acquire", "commit")

    @contextlib.contextmanager
    def produce(self) -> Iterator[Expr]:
        """``with stores.produce() as stage`` lies between :meth:`acquire` and :meth:`commit`."""
        yield self.acquire()
        self.commit()

    @_args.checked
    def acquire(self) -> Expr:
        """Wait until the copies out of the next stage have read it, and return its index."""
        self._turns.take()
        with when(self._leads):
            emit(T.ptx.cp_async.bulk.wait_group(self.stages - 1))
        self._group.sync()
        return T.Bind(self._cursor.stage)

    @_args.checked
    def copy(self, dst: Any, src: Any, **options: Any) -> None:
        """Store what the group has written to the slice ``src``, clipped to ``dst``'s buffer.

        ``options`` go to ``Tx.copy_async``, such as ``use_tma_reduce="add"``.
        """
        ends = _tiles.matching(dst, "global", src, "shared")
        self._turns.within("copy")
        emit(T.ptx.fence.proxy_async("shared::cta"))
        self._group.sync()
        with when(self._leads):
            _tiles.tma(*ends, **options)

    @_args.checked
    def commit(self) -> None:
        """End the stage's copies."""
        self._turns.give()
        with when(self._leads):
            emit(T.ptx.cp_async.bulk.commit_group())
        self._cursor.advance()
        self._turns.owe("tail", "the CTA can exit while TMA reads its shared memory")

    @_args.checked
    def tail(self, *, read: bool = False) -> None:
        """Wait until the stores are complete, and visible to the group.

        With ``read``, the leader alone waits, until they have read their stages. That is enough to
        exit.
        """
        self._turns.settle("tail")
        with when(self._leads):
            emit(T.ptx.cp_async.bulk.wait_group(0, read=operands.flag("read", read)))
        if not read:
            self._group.sync()
