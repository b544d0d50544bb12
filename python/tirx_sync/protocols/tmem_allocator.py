"""Tensor memory allocation, with the barriers and fences that it needs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import tvm
from tvm.script import tirx as T
from tvm.tirx.layout import S, TCol, TileLayout, TLane, tmem_datapath_layout

from ..arch import TMEM_COLUMN_COUNTS
from ..compiler import tracing
from ..compiler.expansion import BrokenRule, Expr
from ..intrinsics import barrier as barriers
from ..intrinsics import kernel
from ..intrinsics.group import GroupLike
from . import _args, _memory, _threads
from ._build import emit, register, when
from .mbarriers import MBarriers

_LANES = 128
_MOST_BLOCKS = 16  # Of 32 columns each.


@T.meta_class
class TmemBlock:
    """The columns that one ``TmemAllocator.allocate`` returned.

    Attributes
    ----------
    columns
        How many columns it has.
    """

    # TVM's parser rejects a statement whose value is an object, unless it looks like a scope with
    # these two attributes. They let ``tmem.allocate(n)`` stand alone.
    frames = ()
    __enter__ = None

    def __init__(self, columns: int, slots: Any, slot: int) -> None:
        self.columns = columns
        self._slots = slots
        self._slot = slot
        self._allocated = tracing.place()
        self._freed: list[tracing.Place] = []
        self._published = False

    @property
    @_args.checked
    def addr(self) -> Expr:
        """The tensor memory address of lane 0 of its first column."""
        if not self._published:
            raise BrokenRule(
                "the address is read before the allocator's wait(), so it may not be written yet",
                "tmem-address-race",
            )
        if any(place.encloses(tracing.place()) for place in self._freed):
            raise BrokenRule(f"these {self.columns} columns have been freed", "tmem-use-after-free")
        return self._slots[self._slot].astype("uint32")

    @_args.checked
    def buffer(
        self, shape: Sequence[int], dtype: str = "float32", *, layout: Any = None, col: int = 0
    ) -> Any:
        """A buffer for TVM's tile primitives that starts at column ``col`` of this block.

        Without a ``layout`` the shape is ``(rows, elements)``, and row ``i`` is lane ``i``.
        """
        col = _args.static("col", col, range(self.columns), "tmem-columns")
        if layout is None:
            layout = _row_per_lane(shape)
        needed = math.ceil(int(layout.span("TCol")) * tvm.DataType(dtype).bits / 32)
        if col + needed > self.columns:
            raise BrokenRule(
                f"a {dtype} buffer of shape {tuple(shape)} needs {needed} columns from column "
                f"{col}, and the block has {self.columns}",
                "tmem-columns",
            )
        start = T.Bind(self.addr + T.uint32(col))
        return T.decl_buffer(shape, dtype, scope="tmem", allocated_addr=start, layout=layout)

    def _live_at(self, place: tracing.Place) -> bool:
        return not self._allocated.excludes(place) and all(
            freed.excludes(place) for freed in self._freed
        )


@T.meta_class
class TmemAllocator:
    """Allocates and frees tensor memory, for a CTA or a CTA pair.

    Call its methods from every thread that uses the memory: it picks the warp that issues each
    instruction. ``tvm.compile`` refuses a kernel that leaks a block, frees one twice, holds more
    than 512 columns or allocates after ``relinquish``. Allocating and freeing also order the
    group's completed accesses to tensor memory against its later ones.

    Parameters
    ----------
    pool
        TVM's ``SMEMPool``, for the allocator's few words. By default, static shared memory.
    cta_group
        2 for a CTA pair. Every thread of the cluster must then run this constructor, which waits
        until the peer has launched.
    warp
        The warp that allocates and frees. It must be in each ``group`` given to the methods.
    slot
        A ``uint32`` scalar or buffer in shared memory for the addresses, one for each live block.
    barrier
        A ``uint64`` scalar or buffer in shared memory for a pair's handshake.

    Examples
    --------
    >>> tmem = TmemAllocator(cta_group=2)
    >>> acc = tmem.allocate(128)
    >>> T.ptx.tcgen05.st(acc.addr, value, shape="32x32b", num=1, row=warp * 32)
    >>> tmem.free()
    """

    @_args.checked
    def __init__(
        self,
        pool: Any = None,
        *,
        cta_group: Literal[1, 2] = 1,
        warp: int = 0,
        slot: Any = None,
        barrier: Any = None,
    ) -> None:
        self._cta_group = _args.static("cta_group", cta_group, (1, 2))
        self._warp = _args.static("warp", warp, range(32))
        size = _MOST_BLOCKS if slot is None else 1
        self._slots = _memory.shared("slot", slot, pool, "uint32", size)
        self._blocks: list[TmemBlock] = []
        emit(kernel.strict_tmem())
        if self._cta_group == 2:
            self._peer = MBarriers(count=32, scope="cluster", pool=pool, storage=barrier)
            self._phase = register("int32", 0)
            self._peer.init()
        elif barrier is not None:
            raise BrokenRule("barrier= is for a pair, and cta_group is 1")

    @property
    def columns(self) -> int:
        """How many columns are allocated at this line of the kernel."""
        return sum(block.columns for block in self._live())

    @_args.checked
    def allocate(self, columns: int, *, group: GroupLike = "cta", wait: bool = True) -> TmemBlock:
        """Allocate 32, 64, 128, 256 or 512 columns, and :meth:`wait` for them with ``group``.

        With ``wait=False`` only the allocating warp need call it, and the block has no address
        until :meth:`wait`.
        """
        columns = _args.static("columns", columns, TMEM_COLUMN_COUNTS, "tmem-columns")
        if not wait and group != "cta":
            raise BrokenRule("with wait=False, give the group to wait()")
        block = TmemBlock(columns, self._slots, self._free_slot())
        self._blocks.append(block)
        with when(self._in_allocating_warp()):
            slot = self._slots.ptr_to([block._slot])
            emit(T.ptx.tcgen05.alloc(slot, n_cols=columns, cta_group=self._cta_group))
        self._meet_peer()
        if wait:
            self.wait(group)
        return block

    @_args.checked
    def wait(self, group: GroupLike = "cta") -> None:
        """Wait until the blocks allocated so far can be used: for a pair, in both CTAs."""
        with _fenced():
            _threads.Group(group, whole_warps=True).sync()
        for block in self._blocks:
            block._published = True

    def relinquish(self) -> None:
        """Promise to allocate no more, which lets other CTAs on this SM allocate."""
        with when(self._in_allocating_warp()):
            emit(T.ptx.tcgen05.relinquish_alloc_permit(cta_group=self._cta_group))

    @_args.checked
    def free(self, *blocks: TmemBlock, group: GroupLike = "cta") -> None:
        """Free ``blocks``, or every live block, once ``group`` is done with them.

        It completes the group's ``tcgen05.ld`` and ``st``, in both CTAs of a pair. An MMA or a copy
        must already have been waited for, through ``tcgen05.commit``.
        """
        for block in blocks:
            if not any(block is own for own in self._blocks):
                raise BrokenRule(
                    f"free() takes blocks that this allocator returned, got {block!r}",
                    "tmem-free-size",
                    fix="allocate the columns that are freed early as a block of their own",
                )
        blocks = blocks or tuple(reversed(self._live()))
        if not blocks:
            raise BrokenRule(
                "free() finds no live block",
                "tmem-double-free",
                fix="if the earlier free() is on another path, name the block: free(block)",
            )
        emit(T.ptx.tcgen05.wait.ld(), T.ptx.tcgen05.wait.st())
        with _fenced():
            _threads.Group(group, whole_warps=True).sync()
            addresses = self._take_addresses(blocks)
            self._meet_peer()
        with when(self._in_allocating_warp()):
            for block, addr in zip(blocks, addresses, strict=True):
                emit(T.ptx.tcgen05.dealloc(addr, n_cols=block.columns, cta_group=self._cta_group))
        for block in blocks:
            block._freed.append(tracing.place())

    def _live(self) -> list[TmemBlock]:
        place = tracing.place()
        return [block for block in self._blocks if block._live_at(place)]

    def _free_slot(self) -> int:
        """An unused slot if there is one, since a block freed on one path may live on another."""
        size = int(self._slots.shape[0])
        if len(self._blocks) < size:
            return len(self._blocks)
        free = set(range(size)) - {block._slot for block in self._live()}
        if not free:
            raise BrokenRule(
                f"all {size} address slots hold live blocks, of {self.columns} columns in all",
                "tmem-overflow",
                fix="free a block first, or give slot= a word for each live block",
            )
        return min(free)

    def _in_allocating_warp(self) -> Expr:
        return _threads.thread_index() // 32 == self._warp

    def _take_addresses(self, blocks: Sequence[TmemBlock]) -> list[Expr]:
        """The addresses, for the allocating warp. The slots may be overwritten afterwards.

        The even CTA's alloc writes the odd CTA's slot too, and may do so as soon as the two have
        met. So the odd CTA first finishes its reads, and releases them.
        """
        if self._cta_group == 1:
            return [self._slots[block._slot] for block in blocks]
        addresses = [register("uint32") for _ in blocks]
        with when(self._in_allocating_warp()):
            for address, block in zip(addresses, blocks, strict=True):
                T.buffer_store(address, self._slots[block._slot].astype("uint32"), [0])
            emit(barriers.release_shared())
        return [address[0] for address in addresses]

    def _meet_peer(self) -> None:
        """Meet the peer's allocating warp.

        The odd rank calls and the even rank answers. Were both to arrive at once, one could arrive
        again before the other had seen the phase. No global memory is handed over, so neither
        pays for a releasing arrival.
        """
        if self._cta_group == 1:
            return
        with when(self._in_allocating_warp()):
            rank = _threads.cluster_rank()
            self._peer.arrive(rank=rank ^ 1, pred=rank % 2 == 1, sem="relaxed")
            self._peer.wait(self._phase[0])
            self._peer.arrive(rank=rank ^ 1, pred=rank % 2 == 0, sem="relaxed")
            T.buffer_store(self._phase, self._phase[0] ^ 1, [0])


@contextlib.contextmanager
def _fenced() -> Iterator[None]:
    """Make the synchronization within order tensor memory accesses too."""
    emit(T.ptx.tcgen05.fence.before_thread_sync())
    yield
    emit(T.ptx.tcgen05.fence.after_thread_sync())


def _row_per_lane(shape: Sequence[int]) -> Any:
    if len(shape) != 2 or not 0 < shape[0] <= _LANES:
        raise BrokenRule(
            f"without a layout, shape must be (rows up to {_LANES}, elements), got {tuple(shape)}"
        )
    if shape[0] == _LANES:
        return tmem_datapath_layout("D", *shape)
    return TileLayout(S[tuple(shape) : (1 @ TLane, 1 @ TCol)])
