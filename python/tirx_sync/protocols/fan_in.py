"""Several CTAs hand their shares of a tile to one of them, as in split-K."""

from __future__ import annotations

from typing import Any

from tvm.script import tirx as T

from ..compiler import operands
from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics import kernel
from ..intrinsics.group import GroupLike
from . import _args, _memory, _threads
from ._build import emit, register, when

_TICKET, _FINISHED = range(2)


@T.meta_class
class FanIn:
    """Elects the last of a tile's ``parties`` to come, and shows it what the others wrote.

    Each party calls ``draw``, ``wait`` and ``signal``, in that order, once for a tile in a launch.
    The last waits only for parties that have drawn, and so are running. No order of starting and no
    limit on residency can hang it, provided that nothing else blocks a party between its ``draw``
    and its ``signal``.

    Parameters
    ----------
    state
        ``state_bytes(tiles)`` of global memory, zeroed once. Each use leaves it zero.
    parties
        How many groups share each tile. With one, the calls touch no memory.
    tiles
        How many tiles there are. This and ``parties`` may be computed at run time.
    group
        The threads of a party: ``"cta"``, a ``NamedBarrier``, or one ``"warp"`` or ``"thread"``.
    pool
        TVM's ``SMEMPool``, for the word that tells a group its ticket. By default it is static.

    Examples
    --------
    >>> fan = FanIn(state, splits, tiles=tiles)
    >>> fan.draw(tile)
    >>> partial[tile, split, tid] = x
    >>> fan.wait()
    >>> if fan.last:
    ...     y[tile, tid] = partial[tile, 0, tid] + partial[tile, 1, tid]
    >>> fan.signal()
    """

    @_args.checked
    def __init__(
        self,
        state: Any,
        parties: Expr,
        *,
        tiles: Expr = 1,
        group: GroupLike = "cta",
        pool: Any = None,
    ) -> None:
        self._group, self._members = _threads.Group(group), group
        parties = _args.index("parties", parties, _args.POSITIVE)
        self._may_be_alone = operands.constant(parties) in (None, 1)
        self._count = register("int32", parties - 1)
        self._others = self._count[0]
        tiles = _args.index("tiles", tiles, _args.POSITIVE)
        known = operands.constant(tiles)
        self._tiles = range(known or 2**31)
        start = _memory.base("state", state, size=self.state_bytes(known or 1), align=4)
        self._counters = _memory.view(start, "uint32", tiles, 2, name="fan_in_state")
        self._broadcast = _threads.Broadcast(self._group, pool)
        self._tile, self._ticket = register("int32", 0), register("uint32", T.uint32(0))
        self._next = "draw"
        emit(kernel.no_restrict())

    @staticmethod
    @_args.checked
    def state_bytes(tiles: int = 1) -> int:
        """The size of the state: a ticket counter and a semaphore for each tile."""
        return 8 * _args.static("tiles", tiles)

    @_args.checked
    def draw(self, tile: Expr = 0, *, parties: Expr = None) -> None:
        """Take a ticket for ``tile``, and go on.

        Drawn before the party's work, its latency is hidden. Drawn after, the wait is shortest.
        ``parties`` replaces the constructor's from here on, for tiles that differ in it.
        """
        if parties is not None:
            parties = _args.index("parties", parties, _args.POSITIVE)
            self._may_be_alone |= operands.constant(parties) in (None, 1)
            T.buffer_store(self._count, parties - 1, [0])
        T.buffer_store(self._tile, _args.index("tile", tile, self._tiles), [0])
        T.buffer_store(self._ticket, T.uint32(0), [0])
        with when(self._others > 0), when(self._group.leader()):
            emit(T.ptx.atom(self._ticket, self._word(_TICKET), self._others, op="inc"))
        self._next = "wait"

    @_args.checked
    def wait(self) -> None:
        """Settle ``last``. The last party then waits until every other has signalled."""
        self._follow("draw", "wait")
        self._next = "signal"
        with when(self._others > 0):
            self._broadcast(self._ticket)
            with when(self.last):
                finished = self._word(_FINISHED)
                emit(T.ptx.semaphore.wait_and_reset(finished, self._others, group=self._members))
        if self._may_be_alone:  # Its threads still read each other's shares.
            with when(T.EQ(self._others, 0)):
                self._group.sync()

    @property
    @_args.checked
    def last(self) -> Expr:
        """After ``wait``: whether this party holds the last ticket, and sees every share."""
        self._follow("wait", "last")
        return T.EQ(T.int32(self._ticket[0]), self._others)

    @_args.checked
    def signal(self) -> None:
        """Publish this party's writes to the last. In the last, it does nothing."""
        self._follow("wait", "signal")
        with when(T.Not(self.last)):
            emit(T.ptx.semaphore.signal(self._word(_FINISHED), group=self._members))

    def _word(self, which: int) -> Expr:
        return self._counters.ptr_to([self._tile[0], which])

    def _follow(self, before: str, call: str) -> None:
        """Refuse a call that certainly comes too early."""
        if self._next == "draw" or self._next == before:
            raise BrokenRule(
                f"{call} must follow {before}()", fix="call draw(), wait() and signal() in turn"
            )
