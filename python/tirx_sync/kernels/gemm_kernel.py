"""The device side of ``gemm_sm100``: C = A B^T, persistent and warp-specialized.

Three roles walk the same sequence of tiles, joined by two rings of mbarriers::

    load --TMA--> shared stages --multiply--> two accumulators --store--> shared --TMA--> C

A CTA computes 128 rows of a tile. The two CTAs of a pair each load half of the tile of B, and the
even one issues the MMAs of both.

With split-K, each share of K draws a ticket once its product is complete. The holder of the last
ticket adds all the shares, in the order of K. It waits only for shares that have nothing left to
do but store, so no order of starting and no limit on residency can hang it. Both the ticket and
the semaphore return to zero by themselves.
"""

import functools
from typing import Any, Literal

import tvm
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx
from tvm.tirx.lang.pipeline import PipelineState
from tvm.tirx.lang.tile_scheduler import GroupMajor3D
from tvm.tirx.layout import S, TileLayout

from ..protocols import MBarriers, NamedBarrier, TmemAllocator

ROWS = 128  # For each CTA: one for each lane of tensor memory, and for each storing thread.
SPAN = 128  # Bytes in a row of every shared tile, which is the widest swizzle.
STAGE_ROOM = 226 * 1024 - 2 * ROWS * SPAN  # What the barriers and the two tiles of C leave.
BAND = 2048  # Rows of C that are finished together, so that their operands stay in L2.
MULTIPLY_WARP, LOAD_WARP = 4, 5  # Warps 0 to 3 store.

tma = functools.partial(Tx.copy_async, dispatch="tma_explicit", prefetch_tensormap=True)


def span_of(dtype: str) -> int:
    """The elements in a row of a shared tile."""
    return 8 * SPAN // int(tvm.DataType(dtype).bits)


def _matrix(handle: Any, rows: Any, columns: Any, dtype: str) -> Any:
    """A matrix whose rows are any multiple of 16 bytes apart."""
    shape, strides = (rows, columns), (T.int64(), T.int64(1))
    # DLPack leaves the stride of a single row arbitrary, and TMA checks it all the same.
    pitch = T.Select(rows == 1, T.ceildiv(columns, 16) * 16, strides[0])
    layout = TileLayout(S[shape : (pitch, 1)])
    return T.match_buffer(handle, shape, dtype, strides=strides, layout=layout, align=16)


@functools.cache
def gemm_kernel(dtype: str, out_dtype: str, ctas: Literal[1, 2], tile_n: int) -> tvm.tirx.PrimFunc:
    """The kernel for tiles of ``128 * ctas`` by ``tile_n``, for any size and any split of K."""
    tile_m, tile_k, chunk, b_rows = ROWS * ctas, span_of(dtype), span_of(out_dtype), tile_n // ctas
    stage_bytes = (ROWS + b_rows) * SPAN
    stages = STAGE_ROOM // stage_bytes
    to_even: Literal["pair", "cta"] = "pair" if ctas == 2 else "cta"
    to_both: Literal["cluster", "cta"] = "cluster" if ctas == 2 else "cta"
    commit = functools.partial(T.ptx.tcgen05.commit, cta_group=ctas, cta_mask=0b11 * (ctas - 1))

    @T.prim_func
    def gemm_sm100(
        a: T.handle, b: T.handle, c: T.handle, sums: T.handle, state: T.handle, clusters: T.int32
    ) -> None:
        T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        M, N, K, SPLITS = T.int64(), T.int64(), T.int64(), T.int64()
        A = _matrix(a, M, K, dtype)
        B = _matrix(b, N, K, dtype)
        C = _matrix(c, M, T.int64(), out_dtype)  # N columns, and any padding.
        # For each CTA's tile and share of K. A warp's vectors of four columns lie side by side.
        shares = T.match_buffer(sums, (T.int64(), SPLITS, tile_n // 4, ROWS, 4), align=16)
        counters = T.match_buffer(state, (T.int32(), 2), "uint32", align=4)
        T.device_entry()
        rank = T.cta_id_in_cluster([ctas])
        cta = T.cta_id([clusters * ctas])
        warp = T.warp_id([6])
        lane = T.lane_id([32])

        pool = T.SMEMPool()
        a_tiles = pool.alloc_tcgen05_mma_AB((stages, ROWS, tile_k), dtype)
        b_tiles = pool.alloc_tcgen05_mma_AB((stages, b_rows, tile_k), dtype)
        c_tiles = pool.alloc_tcgen05_mma_AB((2, ROWS, chunk), out_dtype)
        ticket = pool.alloc((1,), "uint32")
        # A stage is loaded and then consumed. An accumulator is computed and then drained.
        loaded = MBarriers(stages, scope=to_even, pool=pool)
        consumed = MBarriers(stages, scope=to_both, pool=pool)
        computed = MBarriers(2, scope=to_both, pool=pool)
        drained = MBarriers(2, count=4 * ctas, scope=to_even, pool=pool)
        storers, tmem_users = T.meta_var((NamedBarrier(ROWS), NamedBarrier(ROWS + 32)))
        tmem = TmemAllocator(pool, cta_group=ctas)
        pool.commit()
        MBarriers.init(loaded, consumed, computed, drained)

        m, n, k, splits = T.meta_var([T.cast(extent, "int32") for extent in (M, N, K, SPLITS)])
        n_tiles: T.let = T.ceildiv(n, tile_n)
        work = GroupMajor3D("work", T.ceildiv(m, tile_m), n_tiles, splits, BAND // tile_m, clusters)
        work.init(cta // ctas)
        row, col = T.meta_var((work.m_idx * tile_m + rank * ROWS, work.n_idx * tile_n))
        # The first `extra` shares take one more step along K than the others.
        fewest: T.let = T.ceildiv(k, tile_k) // splits
        extra: T.let = T.ceildiv(k, tile_k) % splits
        first_step = T.meta_var(work.k_idx * fewest + T.min(work.k_idx, extra))
        steps = T.meta_var(fewest + T.cast(work.k_idx < extra, "int32"))
        tile, thread = T.meta_var((row // ROWS * n_tiles + work.n_idx, warp * 32 + lane))
        semaphore = T.meta_var(counters.ptr_to([tile, 1]))
        part = T.alloc_local((chunk,), "float32")

        @T.inline
        def fetch(tiles: Any, stage: Any, matrix: Any, top: Any, left: Any) -> None:
            box = T.meta_var(matrix[top : top + tiles.shape[1], left : left + tile_k])
            tma(tiles[stage, :, :], box, mbar=loaded[stage].ptr, cta_group=ctas)

        @T.inline
        def load() -> None:
            ring = PipelineState(stages, phase=1)
            while work.valid():
                for step in T.serial(steps):
                    at: T.let = (first_step + step) * tile_k
                    consumed[ring.stage].wait(ring.phase)
                    loaded[ring.stage].expect(ctas * stage_bytes, pred=rank == 0, sem="relaxed")
                    fetch(a_tiles, ring.stage, A, row, at)
                    fetch(b_tiles, ring.stage, B, col + rank * b_rows, at)
                    ring.advance()
                work.next_tile()
            for _ in T.serial(stages):  # No commit may arrive after this CTA has exited.
                consumed[ring.stage].wait(ring.phase)
                ring.advance()

        @T.inline
        def multiply(block: Any) -> None:
            ring, acc = T.meta_var((PipelineState(stages, phase=0), PipelineState(2, phase=1)))
            both = block.buffer((ROWS, 2 * tile_n))
            while work.valid():
                drained[acc.stage].wait(acc.phase)
                base: T.let = acc.stage * tile_n
                for step in T.serial(steps):
                    loaded[ring.stage].wait(ring.phase)
                    T.ptx.tcgen05.fence.after_thread_sync()
                    Tx.gemm_async(
                        both[:, base : base + tile_n],
                        a_tiles[ring.stage, :, :],
                        b_tiles[ring.stage, :, :],
                        accum=step > 0,
                        cta_group=ctas,
                    )
                    commit(consumed[ring.stage].ptr)
                    ring.advance()
                commit(computed[acc.stage].ptr)
                acc.advance()
                work.next_tile()

        @T.inline
        def store(block: Any) -> None:
            acc, staging = T.meta_var((PipelineState(2, phase=0), PipelineState(2, phase=0)))
            while work.valid():
                computed[acc.stage].wait(acc.phase)
                T.ptx.tcgen05.fence.after_thread_sync()
                drawn: T.uint32 = 0
                if splits > 1:
                    if thread == 0:
                        T.ptx.atom(drawn, counters.ptr_to([tile, 0]), splits - 1, op="inc")
                        ticket[0] = drawn
                    storers.sync()
                    drawn = ticket[0]
                last: T.let = T.cast(drawn, "int32") == splits - 1
                if last and splits > 1:
                    T.ptx.semaphore.wait_and_reset(semaphore, splits - 1, group=storers)
                for i in T.serial(T.ceildiv(T.min(tile_n, n - col), chunk)):
                    taddr: T.let = block.addr + T.uint32(acc.stage * tile_n + i * chunk)
                    if last:
                        finish(taddr, i * chunk, staging.stage)
                        staging.advance()
                    else:
                        hand_over(taddr, i * chunk)
                T.ptx.tcgen05.fence.before_thread_sync()
                T.cuda.warp_sync()
                drained[acc.stage].arrive(pred=lane == 0, sem="relaxed")
                if not last:
                    T.ptx.semaphore.signal(semaphore, group=storers)
                acc.advance()
                work.next_tile()
            T.ptx["cp.async.bulk.wait_group"](0)

        @T.inline
        def read(taddr: Any) -> None:
            T.ptx.tcgen05.ld(taddr, part, shape="32x32b", num=chunk, row=warp * 32)
            T.ptx.tcgen05.wait.ld()

        @T.inline
        def hand_over(taddr: Any, at: Any) -> None:
            """Leave this share's chunk at column ``at`` for the holder of the last ticket."""
            read(taddr)
            if row + thread < m:
                for i in T.unroll(chunk // 4):
                    for j in T.vectorized(4):
                        shares[tile, work.k_idx, at // 4 + i, thread, j] = part[4 * i + j]

        @T.inline
        def finish(taddr: Any, at: Any, stage: Any) -> None:
            """Add up every share's chunk at column ``at``, round it, and send it to C."""
            total, rounded = T.alloc_local((chunk,), "float32"), T.alloc_local((chunk,), out_dtype)
            Tx.fill(total[:], 0.0)
            for share in T.serial(splits, unroll=False):
                if share == work.k_idx:
                    read(taddr)
                elif row + thread < m:
                    for i in T.unroll(chunk // 4):
                        for j in T.vectorized(4):
                            part[4 * i + j] = shares[tile, share, at // 4 + i, thread, j]
                for i in T.unroll(chunk):  # TVM's own additions flush subnormals.
                    T.ptx["add.rn.f32"](total[i], total[i], part[i])
            Tx.cast(rounded[:], total[:])
            Tx.copy(c_tiles[stage, thread, :], rounded[:])
            T.ptx.fence.proxy_async("shared::cta")
            T.ptx["cp.async.bulk.wait_group.read"](0)  # With the barrier, frees the other stage.
            storers.sync()
            if warp == 0:
                if T.cuda.elect_sync():
                    tma(C[row : row + ROWS, col + at : col + at + chunk], c_tiles[stage, :, :])
                    T.ptx["cp.async.bulk.commit_group"]()

        T.ptx["griddepcontrol.wait"]()  # All above may run while the previous kernel drains.
        if warp == LOAD_WARP:
            if T.cuda.elect_sync():
                load()
        else:
            block = tmem.allocate(2 * tile_n, group=tmem_users)
            tmem.relinquish()
            T.ptx["griddepcontrol.launch_dependents"]()  # Any sooner, they could take the columns.
            if warp < MULTIPLY_WARP:
                store(block)
            elif rank == 0:
                if T.cuda.elect_sync():
                    multiply(block)
        T.cuda.warp_sync()
        tmem.free()

    return gemm_sm100
