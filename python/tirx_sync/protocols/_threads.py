"""Who is running: a thread's place in its group, and a CTA's in its cluster and grid."""

from __future__ import annotations

from typing import Any

from tvm.script import tirx as T

from ..arch import BARRIER_IDS
from ..compiler import barrier_ids, operands
from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics import group as groups
from . import _memory
from ._build import emit, when


def _special(name: str) -> Expr:
    return T.cuda.mov_sreg(32, name)


def thread_index() -> Expr:
    return groups.thread_index().astype("int32")


def lane() -> Expr:
    return _special("laneid")


def cluster_rank() -> Expr:
    return _special("cluster_ctarank")


def cta_index() -> Expr:
    row = _special("ctaid.z") * _special("nctaid.y") + _special("ctaid.y")
    return row * _special("nctaid.x") + _special("ctaid.x")


def cta_count() -> Expr:
    return _special("nctaid.x") * _special("nctaid.y") * _special("nctaid.z")


class Group:
    """The threads that call a protocol together, named as for a semaphore."""

    def __init__(self, group: groups.GroupLike, *, whole_warps: bool = False) -> None:
        self._group = groups.Group.parse(group)
        if whole_warps and self._group.kind == "thread":
            raise BrokenRule("group must be whole warps, got 'thread'", "tmem-partial-warp")

    def sync(self) -> None:
        if (barrier := self._group.sync()) is not None:
            emit(barrier)

    def leader(self) -> Expr:
        return self._group.leader()

    def size(self) -> Expr:
        if self._group.kind == "cta":
            return _special("ntid.x") * _special("ntid.y") * _special("ntid.z")
        if self._group.kind == "named":
            return self._group.threads.astype("int32")
        return 32 if self._group.kind == "warp" else 1

    def rank(self) -> Expr:
        """From 0, in the leader, to ``size() - 1``."""
        return thread_index() if self._group.kind == "cta" else thread_index() % self.size()


@T.meta_class
class Broadcast:
    """Gives a group its leader's uint32 register, behind one barrier.

    The group must synchronize again between two calls, or a slow thread may miss a value.
    """

    def __init__(self, group: Group, pool: Any) -> None:
        self._group, self._kind = group, group._group.kind
        if self._kind in ("cta", "named"):
            # Groups that compute their barrier's id may run this same code side by side.
            barrier = group._group.barrier
            fixed = operands.constant(barrier) is not None or barrier_ids.is_placeholder(barrier)
            self._index = 0 if fixed else barrier.astype("int32")
            size = 1 if fixed else len(BARRIER_IDS)
            self._slots = _memory.shared("storage", None, pool, "uint32", size)

    def __call__(self, word: Any) -> None:
        if self._kind == "warp":
            emit(T.ptx["shfl_sync.idx.b32"](word[0], word[0], 0, 31, 0xFFFFFFFF))
        elif self._kind != "thread":
            with when(self._group.leader()):
                T.buffer_store(self._slots, word[0], [self._index])
            self._group.sync()
            T.buffer_store(word, self._slots[self._index], [0])
