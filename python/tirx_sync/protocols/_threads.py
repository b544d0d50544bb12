"""Who is running: a thread's place in its group, and a CTA's in its cluster and grid."""

from __future__ import annotations

from tvm.script import tirx as T

from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics import group as groups
from ._build import emit


def _special(name: str) -> Expr:
    return T.cuda.mov_sreg(32, name)


def thread_index() -> Expr:
    return groups.thread_index().astype("int32")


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
