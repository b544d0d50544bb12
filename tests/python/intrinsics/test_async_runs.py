"""Copies and typed accesses against NumPy: in the simulator, and on a GPU where there is one."""

import ml_dtypes  # noqa: F401  (it gives NumPy bfloat16)
import numpy as np
import pytest
from tvm.script import tirx as T

import tirx_sync
from tirx_sync import sim

pytestmark = pytest.mark.device_arch("sm_90a")
P, BULK = T.ptx, T.ptx.cp_async.bulk


def numbers(*shape, dtype="float32"):
    return np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)


@pytest.mark.parametrize("fill", ["", "zero"])
def test_cp_async_skips_or_zeroes_where_its_predicate_is_false(device, fill):
    @T.prim_func
    def kernel(A: T.Buffer((2, 32, 4)), B: T.Buffer((2, 32, 4))):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        tile = T.alloc_shared((2, 32, 4))
        bar = T.alloc_shared((1,), "uint64")
        for i in range(4):
            tile[0, tid, i] = -1.0
        if tid == 0:
            P.mbarrier.init(bar, 32)
        T.cuda.cta_sync()
        P.cp_async(
            *(tile.ptr_to([0, tid, 0]), A.ptr_to([0, tid, 0]), 16),
            cache_hint="evict_first",
            predicate=tid < 20,
            fill_mode=fill,
        )
        P.cp_async.legacy("float32", tile.data, 128 + tid * 4, A.data, 128 + tid * 4, 16)
        P.cp_async.mbarrier.arrive.noinc(bar)
        while P.mbarrier_test_wait_parity(bar, 0) == 0:
            pass
        for half, i in T.grid(2, 4):
            B[half, tid, i] = tile[half, 31 - tid, i]

    a, b = numbers(2, 32, 4), np.zeros((2, 32, 4), "f")
    device.run(kernel, a, b)
    a[0, 20:] = 0 if fill else -1
    np.testing.assert_array_equal(b, a[:, ::-1])


def test_bulk_copies_carry_rows_in_across_the_cluster_and_out(device):
    @T.prim_func
    def kernel(A: T.Buffer((2, 64)), B: T.Buffer((2, 3, 64))):
        T.device_entry()
        rank = T.cta_id_in_cluster([2])
        T.cta_id([2])
        T.thread_id([1])
        rows = T.alloc_shared((3, 64), align=128)
        bars = T.alloc_shared((2,), "uint64")
        for i in range(2):
            P.mbarrier.init(bars.ptr_to([i]), 1)
            P.mbarrier.arrive.expect_tx(bars.ptr_to([i]), 512 - 256 * i)
        P.fence.mbarrier_init()
        T.cuda.cluster_sync()
        P.cp_async_bulk_g2s_cta(rows, A.ptr_to([rank, 0]), 256, bars, cache_hint="evict_last")
        P.cp_async_bulk_g2s_cluster(
            rows.ptr_to([1, 0]), A, 256, bars, multicast=True, cta_mask=3, pred=rank == 1
        )
        P.mbarrier.wait(bars, 0)
        there = P.map_shared_rank(rows.ptr_to([2, 0]), 1 - rank)
        BULK.s2c(there, rows, 256, P.map_shared_rank(bars.ptr_to([1]), 1 - rank))
        P.mbarrier.wait(bars.ptr_to([1]), 0, scope="cluster")
        P.cp_async_bulk_s2g(B.ptr_to([rank, 0, 0]), rows, 768)
        BULK.commit_group()
        BULK.wait_group(0)
        T.cuda.cluster_sync()

    a, b = numbers(2, 64), np.zeros((2, 3, 64), "f")
    device.run(kernel, a, b)
    np.testing.assert_array_equal(b, a[[[0, 0, 1], [1, 0, 0]]])


def test_tensor_copies_take_their_coordinates_innermost_first(device):
    layout = (32, 16, 128, 8, 4, 1, 1, 0, 0, 0, 0)  # A box of 4 rows by 8, in 16 by 32.

    @T.prim_func
    def kernel(A: T.Buffer((16, 32)), B: T.Buffer((16, 32))):
        a: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        b: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        T.call_packed("runtime.cuTensorMapEncodeTiled", a, "float32", 2, A.data, *layout)
        T.call_packed("runtime.cuTensorMapEncodeTiled", b, "float32", 2, B.data, *layout)
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        tiles = T.alloc_shared((2, 32), align=128)
        bar = T.alloc_shared((1,), "uint64")
        P.prefetch_tensormap(T.address_of(a))
        BULK.tensor.prefetch(2, T.address_of(a), "", 8, 4)
        P.mbarrier.init(bar, 1)
        P.mbarrier.arrive.expect_tx(bar, 256)
        BULK.tensor.g2s_cta(2, tiles, bar, T.address_of(a), 1, "evict_first", 8, 4)
        BULK.tensor.g2s_cluster(2, tiles.ptr_to([1, 0]), bar, T.address_of(a), 0, 1, "", 24, 0)
        P.mbarrier.wait(bar, 0)
        BULK.tensor.s2g(2, tiles, T.address_of(b), "", 16, 12)
        BULK.tensor.s2g_reduce(2, tiles.ptr_to([1, 0]), T.address_of(b), "", "add", 0, 8)
        BULK.commit_group()
        BULK.wait_group(0, read=False)

    a, b, expected = numbers(16, 32), np.ones((16, 32), "f"), np.ones((16, 32), "f")
    expected[12:, 16:24] = a[4:8, 8:16]
    expected[8:12, :8] += a[:4, 24:]
    device.run(kernel, a, b)
    np.testing.assert_array_equal(b, expected)


def test_a_released_flag_guards_data_of_every_width(device):
    @T.prim_func
    def kernel(
        wide: T.Buffer((4,)), narrow: T.Buffer((1,), "int8"), flag: T.Buffer((1,), "uint32"),
        out: T.Buffer((6,)),
    ):  # fmt: skip
        T.device_entry()
        cta = T.cta_id([2])
        T.thread_id([1])
        part = T.alloc_local((4,))
        if cta == 0:
            P.st(wide, 1.5, 2.5, 3.5, 4.5, vec="v4", ptx_type="f32", space="global")
            P.st_relaxed(narrow, -3, ptx_type="s8")
            P.st_release(flag, 1, ptx_type="u32")
        else:
            while P.ld_acquire(flag, "uint32", "u32") == 0:
                pass
            P.ld_volatile(wide, "float32", "f32", vec="v2", dst=[part.ptr_to([1]), part])
            P.ld(wide.ptr_to([2]), "uint32", "b32", vec="v2", dst=part.ptr_to([2]))
            P.st_volatile(out, src=part, vec="v4", ptx_type="b32")
            if P.ld_relaxed(narrow, "int8", "b8") < 0:
                out[4] = T.Cast("float32", P.ld_relaxed(narrow, "int32", "s8"))
            out[5] = P.ld_relaxed(wide.ptr_to([3]), "float32", "b32")

    out = np.zeros(6, "f")
    device.run(kernel, np.zeros(4, "f"), np.zeros(1, "int8"), np.zeros(1, "uint32"), out)
    assert out.tolist() == [2.5, 1.5, 3.5, 4.5, -3, 4.5]


def test_an_atomic_within_an_expression_runs_once_or_where_skipped_not_at_all(device):
    def ticket(counters, i):
        return P.atom_scalar(counters.ptr_to([i]), 1, op="add", ptx_type="s32")

    @T.prim_func
    def kernel(counters: T.Buffer((4,), "int32"), out: T.Buffer((32,), "int32"), n: T.int32):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        share: T.let = ticket(counters, 0) // n
        out[tid] = share
        if tid < 5 and ticket(counters, 1) >= 0:
            P.red_scalar(counters.ptr_to([2]), tid, op="max", ptx_type="s32")
        unused: T.int32 = ticket(counters, 3)  # noqa: F841

    counters, out = np.zeros(4, "int32"), np.zeros(32, "int32")
    device.run(kernel, counters, out, 3)
    assert counters.tolist() == [32, 5, 4, 32]
    assert sorted(out) == [ticket // 3 for ticket in range(32)]


def test_the_watchdog_bounds_a_loop_on_ld_acquire():
    @T.prim_func
    def kernel(flag: T.Buffer((1,), "uint32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        while P.ld_acquire(flag, "uint32", "u32") != 7:
            pass

    with tirx_sync.options(watchdog_ms=1), pytest.raises(tirx_sync.SyncError, match="value = 2"):
        sim.run(kernel, np.full(1, 2, "uint32"), arch="sm_90a")


def test_stmatrix_transposes_what_ldmatrix_loaded(device):
    @T.prim_func
    def kernel(A: T.Buffer((2, 8, 8), "float16"), B: T.Buffer((2, 8, 8), "float16")):
        T.device_entry()
        T.cta_id([1])
        lane = T.thread_id([32])
        tile = T.alloc_shared((2, 8, 8), "float16")
        held = T.alloc_local((8,), "float16")
        for i in range(4):
            tile[lane // 16, lane % 16 // 2, lane % 2 * 4 + i] = A[
                lane // 16, lane % 16 // 2, lane % 2 * 4 + i
            ]
        T.cuda.cta_sync()
        row = T.meta_var(tile.ptr_to([lane // 8 % 2, lane % 8, 0]))
        P.ldmatrix(False, 2, ".b16", row, held.ptr_to([0]), held.ptr_to([4]))
        T.cuda.cta_sync()
        P.stmatrix(True, 2, ".b16", row, held.ptr_to([4]), held.ptr_to([0]))
        T.cuda.cta_sync()
        if lane == 0:
            for m, i, j in T.grid(2, 8, 8):
                B[m, i, j] = tile[m, i, j]

    a, b = numbers(2, 8, 8, dtype="float16"), np.zeros((2, 8, 8), "float16")
    device.run(kernel, a, b)
    np.testing.assert_array_equal(b, a[::-1].transpose(0, 2, 1))


def test_clusters_that_take_over_others_do_each_tile_once():
    @T.prim_func
    def kernel(done: T.Buffer((12,), "int32")):
        T.device_entry()
        cta = T.cta_id([12])
        T.thread_id([1])
        answer = T.alloc_shared((4,), "uint32", align=16)
        bar = T.alloc_shared((1,), "uint64")
        P.mbarrier.init(bar, 1)
        tile: T.uint32 = T.Cast("uint32", cta)
        phase: T.int32 = 0
        while tile != T.uint32(0xFFFFFFFF):
            P.mbarrier.arrive.expect_tx(bar, 16)
            P.clc_try_cancel(answer, bar)
            P.red(done.ptr_to([tile]), 1)
            P.mbarrier.wait(bar, phase)
            phase = phase ^ 1
            tile = P.clc_query_cancel(answer)

    for seed in range(4):
        sim.run(kernel, done := np.zeros(12, "int32"), arch="sm_100a", seed=seed)
        assert done.tolist() == [1] * 12


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "in_registers"),
    [
        ("float16", "float32", False),
        ("float16", "float16", True),
        ("bfloat16", "float32", True),
        ("int8", "int32", False),
    ],
)
def test_wgmma_multiplies_accumulates_and_negates(device, dtype, out_dtype, in_registers):
    """Each operand is two tiles along K, each in core matrices of 8 rows by 16 bytes."""
    row = 16 // np.dtype(dtype).itemsize
    sign = 1 if dtype == "int8" else -1
    options = {"M": 64, "N": 16, "K": 2 * row, "in_dtype": dtype, "out_dtype": out_dtype}
    options |= {"transA": False, "transB": False, "scaleA": sign, "scaleB": 1}

    @T.prim_func
    def kernel(
        A: T.Buffer((4, 64, row), dtype), B: T.Buffer((4, 16, row), dtype),
        C: T.Buffer((64, 16), out_dtype),
    ):  # fmt: skip
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        a_tile = T.alloc_shared((4, 64, row), dtype, align=128)
        b_tile = T.alloc_shared((4, 16, row), dtype, align=128)
        bar = T.alloc_shared((1,), "uint64")
        a = T.local_scalar("uint64")
        b = T.local_scalar("uint64")
        fragment = T.alloc_local((2, 8), dtype)
        acc = T.alloc_local((8,), out_dtype)
        top = T.meta_var(tid // 32 * 16 + tid % 32 // 4)
        if tid == 0:
            P.mbarrier.init(bar, 1)
            P.mbarrier.arrive.expect_tx(bar, 4096 + 1024)
            P.cp_async_bulk_g2s_cta(a_tile, A, 4096, bar)
            P.cp_async_bulk_g2s_cta(b_tile, B, 1024, bar)
        T.cuda.cta_sync()
        P.mbarrier.wait(bar, 0)
        if in_registers:
            for k in T.unroll(2):
                for i in T.unroll(8):
                    fragment[k, i] = A[2 * k + i // 4, top + i // 2 % 2 * 8, tid % 4 * 2 + i % 2]
        P.wgmma.noop_barrier(acc)
        P.wgmma.fence()
        for k in T.unroll(2):
            P.wgmma.encode_matrix_descriptor(a, a_tile.ptr_to([2 * k, 0, 0]), 64, 8, 0)
            P.wgmma.encode_matrix_descriptor(b, b_tile.ptr_to([2 * k, 0, 0]), 16, 8, 0)
            if in_registers:
                P.wgmma.mma_async.rs(b, fragment[k, 0:8], acc, **options, scaleD=k > 0)
            else:
                P.wgmma.mma_async.ss(a, b, acc, **options, scaleD=k > 0)
        P.wgmma.commit_group()
        P.wgmma.wait_group(0)
        P.wgmma.noop_barrier(acc)
        for i in T.unroll(8):
            C[top + i // 2 % 2 * 8, i // 4 * 8 + tid % 4 * 2 + i % 2] = acc[i]

    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (4, rows, row)) for rows in (64, 16))
    c = np.zeros((64, 16), out_dtype)
    assert tirx_sync.check(kernel, "sm_90a") == []
    device.run(kernel, a.astype(dtype), b.astype(dtype), c)
    np.testing.assert_array_equal(c, sign * np.einsum("cmk,cnk->mn", a, b))
