"""Batches of mbarriers, for a CTA, a cluster or a CTA pair."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, Literal

from tvm.script import tirx as T

from ..arch import ARRIVAL_COUNTS
from ..compiler import operands
from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics import kernel
from . import _args, _memory, _threads
from ._build import emit, when

Scope = Literal["cta", "cluster", "pair"]
Sem = Literal["release", "relaxed"]


@T.meta_class
class MBarriers:
    """One mbarrier or a batch of them, in shared memory. ``bars[i]`` is one of the batch.

    Parameters
    ----------
    size
        How many barriers.
    count
        The arrivals that complete a phase. For a pair, those of both CTAs together.
    scope
        Who arrives. ``"cta"``: this CTA alone. ``"cluster"``: each CTA has its own barriers, and
        any CTA of the cluster may arrive on them. ``"pair"``: the even rank of each CTA pair holds
        the barriers, and both arrive on them.
    pool
        TVM's ``SMEMPool`` to allocate from. By default, static shared memory.
    storage
        A ``uint64`` buffer or scalar in shared memory to use instead of allocating.

    Examples
    --------
    >>> full, empty = MBarriers(4, pool=pool), MBarriers(4, count=128, pool=pool)
    >>> MBarriers.init(full, empty)
    >>> full[stage].expect(16384, pred=tid == 0)
    >>> full[stage].wait(phase)
    >>> empty[stage].arrive()
    """

    @_args.checked
    def __init__(
        self,
        size: int = 1,
        *,
        count: Expr = 1,
        scope: Scope = "cta",
        pool: Any = None,
        storage: Any = None,
    ) -> None:
        self._size = _args.static("size", size, range(1, 1 << 15), "mbarrier-count")
        self._count = _args.index("count", count, ARRIVAL_COUNTS, "mbarrier-count")
        self._scope = operands.choice("scope", scope, ("cta", "cluster", "pair"))
        self._words = _memory.shared("storage", storage, pool, "uint64", self._size)
        self._first: Expr = 0
        emit(kernel.no_restrict())  # Or the compiler may move a global load across a wait.

    @_args.checked
    def __getitem__(self, index: Expr) -> MBarriers:
        one = copy.copy(self)
        one._first = self._first + _args.index("index", index, range(self._size), "mbarrier-index")
        one._size = 1
        return one

    @property
    @_args.checked
    def ptr(self) -> Expr:
        """The barrier's address, for TMA and ``tcgen05.commit``. For a pair, the even rank's."""
        if self._scope == "pair":
            local = self._local()
            return T.reinterpret(local.ty, T.ptx.map_shared_rank(local, _even_rank()))
        return self._local()

    @_args.checked
    def init(self, *others: MBarriers) -> None:
        """Initialize these barriers and ``others``, and make them visible to all who may arrive.

        Every thread of the CTA calls it: of the cluster, unless every scope is ``"cta"``.
        """
        batches = (self, *others)
        across_ctas = _across_ctas(batches)
        for batch in batches:
            with batch._each_in_one_thread() as barrier:
                emit(T.ptx.mbarrier.init(barrier, batch._count))
        if across_ctas:
            # The fence releases the inits alone, which is far cheaper than a releasing arrival.
            emit(T.ptx.fence.mbarrier_init())
            emit(T.ptx.barrier.cluster.arrive("relaxed"), T.ptx.barrier.cluster.wait())
        else:
            emit(T.cuda.cta_sync())

    @_args.checked
    def invalidate(self, *others: MBarriers) -> None:
        """Wait until every thread is done with these barriers and ``others``, and end them.

        The threads that called ``init`` call it. Afterwards the memory is free for any use, and no
        thread's arrival can target a CTA that has exited.
        """
        batches = (self, *others)
        if _across_ctas(batches):
            emit(T.ptx.barrier.cluster.arrive(), T.ptx.barrier.cluster.wait())
        else:
            emit(T.cuda.cta_sync())
        for batch in batches:
            with batch._each_in_one_thread() as barrier:
                emit(T.ptx.mbarrier.inval(barrier))
        emit(T.cuda.cta_sync())

    @_args.checked
    def wait(self, phase: Expr, *, pred: Expr = True) -> None:
        """Wait until the phase of parity ``phase`` completes, and see what its arrivals released.

        A CTA can wait only on its own barriers, so the odd rank of a pair goes straight on.
        """
        with when(pred), when(self._held_here()):
            scope = "cta" if self._scope == "cta" else "cluster"
            emit(T.ptx.mbarrier.wait(self._local(), phase, scope=scope))

    @_args.checked
    def arrive(
        self, count: Expr = None, *, rank: Expr = None, pred: Expr = True, sem: Sem = "release"
    ) -> None:
        """Arrive once, or ``count`` times, from each thread that calls it.

        ``rank`` names another CTA's barrier, where the scope is ``"cluster"``. ``sem="relaxed"``
        publishes no memory access, which saves a remote arrival a device-wide fence.
        """
        with when(pred):
            emit(T.ptx.mbarrier.arrive(self._local(), count=count, **self._route(rank, sem)))

    @_args.checked
    def expect(
        self, nbytes: Expr, *, rank: Expr = None, pred: Expr = True, sem: Sem = "release"
    ) -> None:
        """Arrive once, and make the phase also wait for ``nbytes`` of asynchronous copies."""
        with when(pred):
            emit(T.ptx.mbarrier.arrive.expect_tx(self._local(), nbytes, **self._route(rank, sem)))

    def _local(self) -> Expr:
        if self._size != 1:
            raise BrokenRule(
                f"choose one of these {self._size} barriers: bars[i]", "mbarrier-index"
            )
        return self._words.ptr_to([self._first])

    @contextlib.contextmanager
    def _each_in_one_thread(self) -> Iterator[Expr]:
        with when(_threads.Group("cta").leader()), when(self._held_here()):
            with T.unroll(self._size) as i:
                yield self[i]._local()

    def _held_here(self) -> Expr:
        return _threads.cluster_rank() % 2 == 0 if self._scope == "pair" else True

    def _route(self, rank: Expr, sem: Sem) -> dict[str, Any]:
        """The qualifiers of an arrival."""
        operands.choice("sem", sem, ("release", "relaxed"))
        if rank is not None and self._scope != "cluster":
            raise BrokenRule(
                f"rank= needs barriers of scope 'cluster', and these have scope {self._scope!r}",
                "mbarrier-remote-arrive",
            )
        if self._scope == "pair":
            rank = _even_rank()
        if rank is not None:
            return {"remote": rank, "sem": sem, "scope": "cluster"}
        return {"sem": sem, "scope": "cta"} if sem == "relaxed" else {}


def _even_rank() -> Expr:
    return _threads.cluster_rank() & -2


def _across_ctas(batches: tuple[MBarriers, ...]) -> bool:
    for batch in batches:
        if not isinstance(batch, MBarriers):
            raise BrokenRule(
                f"expected other MBarriers, got {batch!r}",
                fix="give the arrival count to the constructor: MBarriers(count=...)",
            )
    return any(batch._scope != "cta" for batch in batches)
