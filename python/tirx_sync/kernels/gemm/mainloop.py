"""The main loop of a persistent, warp-specialized GEMM on Blackwell, for any epilogue.

Three roles walk the same sequence of tiles, joined by two rings of mbarriers::

    load --TMA--> shared stages --multiply--> two accumulators in tensor memory --> epilogue

A CTA computes 128 rows of a tile. The two CTAs of a pair each load half of the tile of B, and the
even one issues the MMAs of both.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import tvm
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx
from tvm.tirx.lang.pipeline import PipelineState
from tvm.tirx.lang.tile_scheduler import GroupMajor3D
from tvm.tirx.layout import S, TileLayout
from tvm.tirx.script.builder import frame

from ...compiler import operands, tracing
from ...compiler.expansion import BrokenRule, Expr
from ...protocols import MBarriers, NamedBarrier, TmemAllocator
from ...protocols._args import checked, index, static
from ...protocols._build import emit

INPUTS = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
TILE_WIDTHS = (256, 128, 64)
ROWS = 128  # For each CTA: one for each lane of tensor memory, and for each epilogue thread.
SPAN = 128  # Bytes in a row of every shared tile, which is the widest swizzle.
_SHARED_ROOM = 226 * 1024  # What the barriers leave.
_MOST_STAGES = 9
_BAND = 2048  # Rows of C that are finished together, so that their operands stay in L2.
_MULTIPLY_WARP, _LOAD_WARP = 4, 5  # Warps 0 to 3 run the epilogue.

tma = functools.partial(Tx.copy_async, dispatch="tma_explicit", prefetch_tensormap=True)


def span_of(dtype: str) -> int:
    """The elements in a row of a shared tile."""
    return 8 * SPAN // int(tvm.DataType(dtype).bits)


def match_matrix(handle: Any, rows: Any, columns: Any, dtype: str) -> Any:
    """A matrix whose rows are any multiple of 16 bytes apart."""
    shape, strides = (rows, columns), (T.int64(), T.int64(1))
    # DLPack leaves the stride of a single row arbitrary, and TMA checks it all the same.
    pitch = T.Select(rows == 1, T.ceildiv(columns, 16) * 16, strides[0])
    layout = TileLayout(S[shape : (pitch, 1)])
    return T.match_buffer(handle, shape, dtype, strides=strides, layout=layout, align=16)


@T.meta_class
class GemmMainloop:
    """Computes ``A @ B.T`` tile by tile, and hands each finished tile to an epilogue.

    Make it right after ``T.device_entry()``: it declares the grid and the CTA's six warps. While
    the epilogue works on one tile, the MMAs of the next fill a second accumulator.

    Parameters
    ----------
    A, B
        Kernel arguments of shapes ``(M, K)`` and ``(N, K)``, with rows aligned to 16 bytes. Both
        are float16, bfloat16, float8_e4m3fn or float8_e5m2.
    clusters
        How many CTAs, or CTA pairs, share the tiles. Each CTA takes a whole SM.
    cta_group, tile_n
        A tile has ``128 * cta_group`` rows, and 64, 128 or 256 columns.
    splits
        How many shares to cut K into. Each share of a tile reaches the epilogue by itself.

    Attributes
    ----------
    pool
        The kernel's ``SMEMPool``. What the epilogue leaves of it becomes the stages of A and B.
    threads
        The ``NamedBarrier`` of the epilogue's 128 threads, to use as a protocol's ``group``.
    thread
        This thread's index among them, and its row of each tile.
    cta
        This CTA's index in the grid.

    Examples
    --------
    >>> gemm = GemmMainloop(A, B, clusters=148, tile_n=64)
    >>> @T.inline
    ... def relu(tile):
    ...     values = T.alloc_local((64,), "float32")
    ...     tile.read(values)
    ...     for i in range(64):
    ...         C[tile.row + gemm.thread, tile.col + i] = T.max(values[i], 0.0)
    >>> gemm.run(relu)
    """

    @checked
    def __init__(
        self,
        A: Any,
        B: Any,
        *,
        clusters: Expr,
        cta_group: Literal[1, 2] = 1,
        tile_n: int = 256,
        splits: Expr = 1,
    ) -> None:
        _check_operands(A, B)
        self._A, self._B = A, B
        self.cta_group: Literal[1, 2] = operands.choice("cta_group", cta_group, (1, 2))
        self.tile_n = static("tile_n", tile_n, TILE_WIDTHS)
        self.splits = index("splits", splits, range(1, 2**31))
        self._clusters = index("clusters", clusters, range(1, 2**30))
        self.m, self.n, self._k = (T.cast(x, "int32") for x in (A.shape[0], *B.shape))
        self._rank = T.cta_id_in_cluster([self.cta_group])
        self.cta = T.cta_id([self._clusters * self.cta_group])
        self.warp = T.warp_id([6])
        self.lane = T.lane_id([32])
        self.thread = self.warp * 32 + self.lane
        self.threads = NamedBarrier(ROWS)
        self.pool = T.SMEMPool()

    @checked
    def run(
        self,
        epilogue: Callable[["GemmTile"], object],
        *,
        before: Callable[[], object] = lambda: None,
        after: Callable[[], object] = lambda: None,
    ) -> None:
        """Commit the pool, and run every role to its end.

        The epilogue's threads call ``before()``, then ``epilogue(tile)`` for each
        :class:`GemmTile` of this CTA, then ``after()``. Each is a ``T.inline`` function. All three
        run after ``griddepcontrol.wait``, so the kernel may be a dependent launch.
        """
        _Roles(self).run(epilogue, before, after)


def _check_operands(A: Any, B: Any) -> None:
    for name, matrix in ("A", A), ("B", B):
        if not tvm.tirx.is_buffer_var(matrix) or len(matrix.shape) != 2:
            raise BrokenRule(f"{name} must be a matrix, got {operands.show(matrix)}")
    operands.choice("the dtype of A", str(A.dtype), INPUTS)
    operands.choice("the dtype of B", str(B.dtype), (str(A.dtype),))
    lengths = [operands.constant(matrix.shape[1]) for matrix in (A, B)]
    if None not in lengths and lengths[0] != lengths[1]:
        raise BrokenRule(f"the rows of A and B must be of one length, got {lengths}")


def _nesting() -> int:
    """How many branches and loops enclose the line that is being traced."""
    kinds = frame.IfFrame, frame.ForFrame, frame.WhileFrame
    return sum(isinstance(each, kinds) for each in tracing.place().frames)


class GemmTile:
    """This CTA's 128 rows of a finished tile, in float32. It may reach beyond M and N.

    Attributes
    ----------
    row, col
        Its first element in the product.
    index
        Its number among the product's blocks of 128 by ``tile_n``, in row-major order.
    share
        Which share of K it sums, from 0.
    """

    def __init__(self, roles: "_Roles", address: Expr, drained: MBarriers) -> None:
        self.row, self.col, self.share = roles.row, roles.col, roles.work.k_idx
        self.index = self.row // ROWS * roles.n_tiles + roles.work.n_idx
        self._gemm, self._address, self._drained = roles.gemm, address, drained
        self._nesting = _nesting()
        self._released = False

    @checked
    def read(self, dst: Any, col: Expr = 0) -> None:
        """Fill the local ``dst``, of up to 128 floats, from this thread's row at column ``col``.

        Every lane of a warp makes the call, with the same ``col``.
        """
        if self._released:
            raise BrokenRule("the tile has been released", "tmem-use-after-free")
        found = operands.registers("dst", dst)
        operands.same_dtype("dst", found, "float32")
        count = static("the length of dst", found.count, range(1, self._gemm.tile_n + 1))
        col = index("col", col, range(self._gemm.tile_n - count + 1))
        address, row = self._address + T.uint32(col), self._gemm.warp * 32
        emit(T.ptx.tcgen05.ld(address, dst, shape="32x32b", num=count, row=row))
        emit(T.ptx.tcgen05.wait.ld())

    @checked
    def release(self) -> None:
        """Give the accumulator back to the MMAs. The end of the epilogue does so otherwise."""
        if self._released or _nesting() != self._nesting:
            raise BrokenRule("call it once for a tile, outside the epilogue's branches and loops")
        self._released = True
        emit(T.ptx.tcgen05.fence.before_thread_sync(), T.cuda.warp_sync())
        self._drained.arrive(pred=self._gemm.lane == 0, sem="relaxed")


class _Roles:
    """What the roles share, and one method for each."""

    def __init__(self, gemm: GemmMainloop) -> None:
        self.gemm, self.ctas = gemm, gemm.cta_group
        self.A, self.B = gemm._A, gemm._B
        self.tile_k, self.b_rows = span_of(str(self.A.dtype)), gemm.tile_n // self.ctas
        self.stage_bytes = (ROWS + self.b_rows) * SPAN
        self._allocate(gemm.pool)
        self._schedule(gemm)

    def _allocate(self, pool: Any) -> None:
        room = _SHARED_ROOM - -(-pool.offset // 1024) * 1024
        stages = self.stages = min(room // self.stage_bytes, _MOST_STAGES)
        if stages < 2:
            raise BrokenRule(
                f"the epilogue takes {pool.offset} bytes of shared memory, which leaves no room "
                f"for two stages of {self.stage_bytes}"
            )
        self.a_tiles, self.b_tiles = (
            pool.alloc_tcgen05_mma_AB((stages, rows, self.tile_k), str(self.A.dtype))
            for rows in (ROWS, self.b_rows)
        )
        to_even: Literal["pair", "cta"] = "pair" if self.ctas == 2 else "cta"
        to_both: Literal["cluster", "cta"] = "cluster" if self.ctas == 2 else "cta"
        # A stage is loaded and then consumed. An accumulator is computed and then drained.
        self.loaded = MBarriers(stages, scope=to_even, pool=pool)
        self.consumed = MBarriers(stages, scope=to_both, pool=pool)
        self.computed = MBarriers(2, scope=to_both, pool=pool)
        self.drained = MBarriers(2, count=4 * self.ctas, scope=to_even, pool=pool)
        self.tmem = TmemAllocator(pool, cta_group=self.ctas)
        pool.commit()
        MBarriers.init(self.loaded, self.consumed, self.computed, self.drained)

    def _schedule(self, gemm: GemmMainloop) -> None:
        tile_m, splits = ROWS * self.ctas, gemm.splits
        self.n_tiles = T.Bind(T.ceildiv(gemm.n, gemm.tile_n))
        extents = T.ceildiv(gemm.m, tile_m), self.n_tiles, splits
        work = self.work = GroupMajor3D("work", *extents, _BAND // tile_m, gemm._clusters)
        work.init(gemm.cta // self.ctas)
        self.row, self.col = work.m_idx * tile_m + gemm._rank * ROWS, work.n_idx * gemm.tile_n
        # The first `extra` shares take one more step along K than the others.
        steps = T.ceildiv(gemm._k, self.tile_k)
        fewest, extra = T.Bind(steps // splits), T.Bind(steps % splits)
        self.first_step = work.k_idx * fewest + T.min(work.k_idx, extra)
        self.steps = fewest + T.cast(work.k_idx < extra, "int32")

    @T.inline
    def run(self, epilogue: Any, before: Any, after: Any) -> None:
        T.ptx["griddepcontrol.wait"]()  # All before may run while the previous kernel drains.
        if self.gemm.warp == _LOAD_WARP:
            if T.cuda.elect_sync():
                self._load()
        else:
            block = self.tmem.allocate(2 * self.gemm.tile_n, group=NamedBarrier(ROWS + 32))
            self.tmem.relinquish()
            T.ptx["griddepcontrol.launch_dependents"]()  # Any sooner, they could take the columns.
            if self.gemm.warp < _MULTIPLY_WARP:
                before()
                self._drain(block, epilogue)
                after()
            elif self.gemm._rank == 0:
                if T.cuda.elect_sync():
                    self._multiply(block)
        T.cuda.warp_sync()
        self.tmem.free()

    @T.inline
    def _load(self) -> None:
        ring, rank = T.meta_var((PipelineState(self.stages, phase=1), self.gemm._rank))
        while self.work.valid():
            for step in T.serial(self.steps):
                at: T.let = (self.first_step + step) * self.tile_k
                self.consumed[ring.stage].wait(ring.phase)
                nbytes = T.meta_var(self.ctas * self.stage_bytes)
                self.loaded[ring.stage].expect(nbytes, pred=rank == 0, sem="relaxed")
                self._fetch(self.a_tiles, ring.stage, self.A, self.row, at)
                self._fetch(self.b_tiles, ring.stage, self.B, self.col + rank * self.b_rows, at)
                ring.advance()
            self.work.next_tile()
        for _ in T.serial(self.stages):  # No commit may arrive after this CTA has exited.
            self.consumed[ring.stage].wait(ring.phase)
            ring.advance()

    @T.inline
    def _fetch(self, tiles: Any, stage: Any, matrix: Any, top: Any, left: Any) -> None:
        box = T.meta_var(matrix[top : top + tiles.shape[1], left : left + self.tile_k])
        tma(tiles[stage, :, :], box, mbar=self.loaded[stage].ptr, cta_group=self.ctas)

    @T.inline
    def _multiply(self, block: Any) -> None:
        ring, acc = T.meta_var((PipelineState(self.stages, phase=0), PipelineState(2, phase=1)))
        both = block.buffer((ROWS, 2 * self.gemm.tile_n))
        while self.work.valid():
            self.drained[acc.stage].wait(acc.phase)
            base: T.let = acc.stage * self.gemm.tile_n
            for step in T.serial(self.steps):
                self.loaded[ring.stage].wait(ring.phase)
                T.ptx.tcgen05.fence.after_thread_sync()
                Tx.gemm_async(
                    both[:, base : base + self.gemm.tile_n],
                    self.a_tiles[ring.stage, :, :],
                    self.b_tiles[ring.stage, :, :],
                    accum=step > 0,
                    cta_group=self.ctas,
                )
                self._commit(self.consumed[ring.stage])
                ring.advance()
            self._commit(self.computed[acc.stage])
            acc.advance()
            self.work.next_tile()

    def _commit(self, barrier: MBarriers) -> None:
        mask = 0b11 * (self.ctas - 1)
        emit(T.ptx.tcgen05.commit(barrier.ptr, cta_group=self.ctas, cta_mask=mask))

    @T.inline
    def _drain(self, block: Any, epilogue: Any) -> None:
        acc = PipelineState(2, phase=0)
        while self.work.valid():
            self.computed[acc.stage].wait(acc.phase)
            T.ptx.tcgen05.fence.after_thread_sync()
            self._hand_to(epilogue, block, acc.stage)
            acc.advance()
            self.work.next_tile()

    def _hand_to(self, epilogue: Any, block: Any, stage: Expr) -> None:
        address = block.addr + T.uint32(stage * self.gemm.tile_n)
        epilogue(tile := GemmTile(self, address, self.drained[stage]))
        if not tile._released:
            tile.release()
