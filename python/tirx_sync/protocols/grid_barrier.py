"""A barrier for every CTA of a grid."""

from __future__ import annotations

from typing import Any

from tvm.script import tirx as T

from ..compiler import tracing
from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics import kernel
from ..intrinsics.group import GroupLike
from . import _args, _memory, _threads
from ._build import emit, register, when

_PHASE_BIT = 1 << 31
# An H100 takes about a cycle for each arrival. Up to this many CTAs, all have arrived before an
# atomic's result comes back, so the first poll does not wait for that result.
_SMALL_GRID = 192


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
    # Each CTA arrives for itself: meeting in clusters first would add two device-wide fences.

    @_args.checked
    def __init__(self, state: Any, *, group: GroupLike = "cta") -> None:
        self._group = _threads.Group(group)
        self._counter = _memory.view(_memory.base("state", state, size=4, align=4), "uint32", 1)
        self._ctas = register("uint32", T.uint32(_threads.cta_count()))
        others = self._ctas[0] - T.uint32(1)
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
        self._wait(paced=True)

    @_args.checked
    def arrive(self) -> None:
        """Publish this CTA's earlier writes, and go on. ``wait`` before arriving again."""
        self._alternate("arrive")
        self._group.sync()
        with when(self._group.leader()):
            emit(T.ptx.atom(self._before[0], self._word(), self._share[0], sem="release"))

    @_args.checked
    def wait(self) -> None:
        """Wait until every CTA has arrived. What they wrote before arriving is then visible."""
        self._wait(paced=False)

    def _wait(self, *, paced: bool) -> None:
        self._alternate("wait")
        # The leader's whole warp polls, in one request. Reconverging after a lone lane is slower.
        with when(self._rank[0] < 32):
            now = register("uint32")
            if paced:
                self._delay_first_poll(now)
            else:
                self._take_own_count(now)
            with T.While((now[0] ^ self._before[0]) < T.uint32(_PHASE_BIT)):
                self._poll(now)
            emit(T.ptx.semaphore.acquire(now[0], self._counter, group="thread"))
        self._group.sync()

    def _delay_first_poll(self, now: Any) -> None:
        """Time the first poll to land just after the last arrival, as polls delay arrivals."""
        ctas = self._ctas[0]
        with T.If(ctas <= T.uint32(_SMALL_GRID)):
            with T.Then():
                _pause(ctas)
                self._poll(now)
                self._share_with_warp(self._before)
            with T.Else():
                self._take_own_count(now)
                # One of these is the number of CTAs yet to arrive, and the other is far larger.
                with_first, without = (
                    (total - now[0]) % T.uint32(_PHASE_BIT) for total in (T.uint32(0), ctas)
                )
                _pause(T.min(with_first, without))

    def _take_own_count(self, now: Any) -> None:
        """The counter as this CTA left it, which spares the last to arrive any poll."""
        self._share_with_warp(self._before)
        T.buffer_store(now, self._before[0] + self._share[0], [0])

    def _share_with_warp(self, word: Any) -> None:
        if self._group.leader() is not None:  # A group of one has no one to tell.
            emit(T.ptx["shfl_sync.idx.b32"](word[0], word[0], 0, 31, 0xFFFFFFFF))

    def _word(self) -> Expr:
        # The leader's rank is 0. Given a uniform address, ptxas would wrap the atomic in a
        # warp-wide aggregation, which is slower and makes ``arrive`` wait for the result.
        return self._counter.ptr_to([self._rank[0]])

    def _poll(self, now: Any) -> None:
        emit(T.ptx["ld.relaxed.gpu.global.u32"](now[0], self._counter.ptr_to([0])))

    def _alternate(self, call: str) -> None:
        """Refuse a call that certainly follows the wrong one."""
        place = tracing.place()
        if self._last_call == (call, place) or (call == "wait" and self._last_call is None):
            raise BrokenRule(
                f"GridBarrier.{call}() is out of turn: arrive() and wait() must alternate",
                "grid-barrier-order",
            )
        self._last_call = (call, place)


def _pause(cycles: Expr) -> None:
    """Idle for less time than ``nanosleep`` can."""

    def clock() -> Expr:
        return T.uint32(T.cuda.mov_sreg(32, "clock"))

    start = register("uint32", clock())
    elapsed = register("uint32", T.uint32(0))
    with T.While(elapsed[0] < cycles):
        T.buffer_store(elapsed, clock() - start[0], [0])
