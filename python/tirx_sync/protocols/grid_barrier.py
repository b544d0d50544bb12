"""A barrier for every CTA of a grid."""

from __future__ import annotations

from typing import Any

from tvm.script import tirx as T

from ..compiler import tracing
from ..compiler.expansion import BrokenRule
from ..intrinsics import kernel
from ..intrinsics.group import GroupLike
from . import _args, _memory, _threads
from ._build import emit, register, when

_PHASE_BIT = 1 << 31


@T.meta_class
class GridBarrier:
    """A barrier for the whole grid: writes before it are visible to every CTA after it.

    The kernel is launched cooperatively, so a grid too large to be resident is an error at launch.

    Parameters
    ----------
    state
        One 32-bit word of global memory, zeroed once. It then serves any number of barriers,
        launches and graph replays, with grids of any size, one launch at a time.
    group
        The threads of each CTA that call the barrier: ``"cta"``, a ``NamedBarrier``, or one
        ``"warp"`` or ``"thread"``.

    Examples
    --------
    >>> grid = GridBarrier(state)
    >>> partial[cta, tid] = x
    >>> grid.sync()
    >>> y = partial[other_cta, tid]
    """

    # The CTAs' shares add up to the top bit, so each barrier flips that bit and leaves the others
    # zero. The carry out of the word is the protocol's normal course, and no epoch is kept.

    @_args.checked
    def __init__(self, state: Any, *, group: GroupLike = "cta") -> None:
        self._group = _threads.Group(group)
        self._counter = _memory.view(_memory.base("state", state, size=4, align=4), "uint32", 1)
        others = T.uint32(_threads.cta_count() - 1)
        self._share = register(
            "uint32",
            T.Select(_threads.cta_index() == 0, T.uint32(_PHASE_BIT) - others, T.uint32(1)),
        )
        self._rank = register("int32", self._group.rank())
        self._before = register("uint32", T.uint32(0))
        self._last_call: tuple[str, tracing.Place] | None = None
        emit(kernel.require_cooperative_launch(), kernel.no_restrict())

    @_args.checked
    def sync(self) -> None:
        """Arrive, and wait for every CTA."""
        self.arrive()
        self.wait()

    @_args.checked
    def arrive(self) -> None:
        """Publish this CTA's earlier writes, and go on. ``wait`` before arriving again."""
        self._alternate("arrive")
        self._group.sync()
        with when(self._group.leader()):
            # The leader's rank is 0. Given a uniform address, ptxas would wrap the atomic in a
            # warp-wide aggregation, which is slower and waits here for the result.
            counter = self._counter.ptr_to([self._rank[0]])
            emit(T.ptx.atom(self._before[0], counter, self._share[0], sem="release"))

    @_args.checked
    def wait(self) -> None:
        """Wait until every CTA has arrived. What they wrote before arriving is then visible."""
        self._alternate("wait")
        with when(self._group.leader()):
            counter, before = self._counter.ptr_to([0]), self._before[0]
            now = register("uint32", before + self._share[0])
            pending = (now[0] ^ before) < T.uint32(_PHASE_BIT)
            with T.While(pending):  # The last CTA to arrive never polls.
                emit(T.ptx["ld.relaxed.gpu.global.u32"](now[0], counter))
            emit(T.ptx.semaphore.acquire(now[0], counter, group="thread"))
        self._group.sync()

    def _alternate(self, call: str) -> None:
        """Refuse a call that certainly follows the wrong one."""
        place = tracing.place()
        if self._last_call == (call, place) or (call == "wait" and self._last_call is None):
            raise BrokenRule(
                f"GridBarrier.{call}() is out of turn: arrive() and wait() must alternate",
                "grid-barrier-order",
            )
        self._last_call = (call, place)
