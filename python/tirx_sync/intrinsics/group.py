"""A set of threads that act as one: how they meet, and which of them speaks for all."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tvm import tirx

from ..arch import BARRIER_IDS
from ..compiler import stock
from ..compiler.expansion import BrokenRule, Code, Expr, assign, ptx, scratch, when
from ..compiler.operands import bits_of, integer, show

GroupLike: TypeAlias = Literal["thread", "warp", "cta"] | tuple[Expr, Expr]

BARRIER_THREADS = range(32, 1024 + 1, 32)


def _register(name: str) -> Expr:
    return stock.mov_sreg(32, name).astype("uint32")


def thread_index() -> Expr:
    """The thread's linear index in a block of any shape, as uint32.

    ``T.cuda.thread_rank`` gives the same, but its header takes NVRTC seconds to parse.
    """
    row = _register("tid.z") * _register("ntid.y") + _register("tid.y")
    return row * _register("ntid.x") + _register("tid.x")


@dataclass(frozen=True)
class Group:
    kind: Literal["thread", "warp", "cta", "named"]
    barrier: Expr = 0
    threads: Expr = None

    @staticmethod
    def parse(group: Any) -> Group:
        if isinstance(group, str) and group in ("thread", "warp", "cta"):
            return Group(group)  # type: ignore[arg-type]
        if not isinstance(group, tuple) or len(group) != 2:
            raise BrokenRule(
                "group must be 'thread', 'warp', 'cta' or a named barrier as (id, threads), "
                f"got {show(group)}"
            )
        barrier, threads = group
        return Group(
            "named",
            integer("a named barrier's id", barrier, "uint32", BARRIER_IDS, "named-barrier-id"),
            integer(
                "a named barrier's thread count",
                threads,
                "uint32",
                BARRIER_THREADS,
                "named-barrier-count",
            ),
        )

    def leader(self) -> Expr:
        """True in exactly one thread of the group. ``None`` for a group of one."""
        if self.kind == "thread":
            return None
        if self.kind == "warp":
            index = _register("laneid")
        elif self.kind == "cta":
            index = _register("tid.x") | _register("tid.y") | _register("tid.z")
        else:  # Consecutive warps hold one multiple of their size, wherever they start.
            index = thread_index() % self.threads
        return tirx.EQ(index, tirx.const(0, "uint32"))

    def sync(self) -> Code:
        """Wait for the whole group, and order its memory accesses."""
        if self.kind == "named":
            return ptx("bar.sync", self.barrier, self.threads)
        if self.kind == "thread":
            return None
        return stock.cta_sync() if self.kind == "cta" else stock.warp_sync()

    def broadcast(self, word: Any) -> Code:
        """Give every thread the leader's ``word``, and order the leader's past before them."""
        if self.kind == "thread":
            return None
        if self.kind == "warp":
            halves = word.words("uint32" if bits_of(word.dtype) > 32 else word.dtype)
            shuffles = [ptx("shfl_sync.idx.b32", half, half, 0, 31, 0xFFFFFFFF) for half in halves]
            return [self.sync(), shuffles]
        (value,) = word.words(word.dtype)
        slots = len(BARRIER_IDS) if self.kind == "named" else 1
        slot = scratch(word.dtype, slots, "shared")[self.barrier]
        # The second barrier keeps the next call from overwriting the slot under a slow reader.
        return [
            when(self.leader(), assign(slot, value)),
            self.sync(),
            assign(value, slot),
            self.sync(),
        ]
