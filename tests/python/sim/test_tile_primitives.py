"""Kernels built from TVM's own tile primitives give NumPy's answer."""

import ml_dtypes  # noqa: F401  (It gives NumPy the names of the narrow types.)
import numpy as np
import pytest
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx
from tvm.tirx.cuda.tile_primitive.tma_utils import mma_shared_layout
from tvm.tirx.layout import S, TCol, TileLayout, TLane, tid_in_wg

from tirx_sync import sim


def tma_round_trip(dtype, shape, swizzle):
    """Loads one half of A, adds to each element its column, and stores the other half of B."""
    rows, columns = shape
    layout = mma_shared_layout(dtype, swizzle, shape)
    size = rows * columns * np.dtype(dtype).itemsize

    @T.prim_func
    def kernel(A: T.Buffer((2 * rows, columns), dtype), B: T.Buffer((2 * rows, columns), dtype)):
        T.device_entry()
        T.cta_id([1])
        thread = T.thread_id([rows])
        tile = T.alloc_buffer(shape, dtype, scope="shared", layout=layout, align=1024)
        loaded = T.alloc_shared([1], "uint64")
        if thread == 0:
            T.ptx.mbarrier.init.shared.b64(loaded.ptr_to([0]), T.uint32(1))
            T.ptx.fence.proxy.async_.shared__cta()
            T.ptx.mbarrier.arrive.expect_tx.shared.b64(loaded.ptr_to([0]), T.uint32(size))
            Tx.copy_async(tile[:, :], A[rows:, :], dispatch="tma_auto", mbar=loaded.ptr_to([0]))
        T.cuda.cta_sync()
        T.cuda.mbarrier_wait(loaded.ptr_to([0]), 0)
        for column in range(columns):
            tile[thread, column] = tile[thread, column] + T.cast(column, dtype)
        T.ptx.fence.proxy.async_.shared__cta()
        T.cuda.cta_sync()
        if thread == 0:
            Tx.copy_async(B[:rows, :], tile[:, :], dispatch="tma_auto")
            T.ptx.cp.async_.bulk.commit_group()
            T.ptx.cp.async_.bulk.wait_group(0)

    return kernel


@pytest.mark.parametrize(
    ("dtype", "swizzle"), [("float32", 0), ("uint8", 1), ("float16", 2), ("float32", 3)]
)
def test_tma_puts_each_element_where_tvms_layout_says(dtype, swizzle):
    a = np.random.default_rng(0).integers(0, 100, (64, 64)).astype(dtype)
    b, expected = np.zeros_like(a), np.zeros_like(a)
    expected[:32] = a[32:] + np.arange(64)
    sim.run(tma_round_trip(dtype, (32, 64), swizzle), a, b)
    np.testing.assert_array_equal(b, expected)


def gemm(dtype, n, k, swizzle, ctas):
    """``C = A @ B.T``. Each CTA loads 128 rows of A and its share of B."""
    share = n // ctas
    a_layout, b_layout = (mma_shared_layout(dtype, swizzle, (rows, k)) for rows in (128, share))
    size = (128 + share) * k * np.dtype(dtype).itemsize
    group = f"cta_group::{ctas}"
    commit = f"tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"

    @T.inline
    def meet():
        T.ptx.tcgen05.fence__before_thread_sync()
        T.cuda.cluster_sync()
        T.ptx.tcgen05.fence__after_thread_sync()

    @T.prim_func
    def kernel(
        A: T.Buffer((128 * ctas, k), dtype),
        B: T.Buffer((n, k), dtype),
        C: T.Buffer((128 * ctas, n), "float32"),
    ):
        T.device_entry()
        rank = T.cta_id_in_cluster([ctas])
        T.cta_id([ctas])
        T.warpgroup_id([1])
        warp = T.warp_id([4])
        thread = T.thread_id_in_wg([128])
        a = T.alloc_buffer((128, k), dtype, scope="shared", layout=a_layout, align=1024)
        b = T.alloc_buffer((share, k), dtype, scope="shared", layout=b_layout, align=1024)
        barriers = T.alloc_shared([2], "uint64")
        slot = T.alloc_shared([1], "uint32")
        loaded, multiplied = T.meta_var((barriers.ptr_to([0]), barriers.ptr_to([1])))
        if warp == 0:
            T.ptx[f"tcgen05.alloc.{group}.sync.aligned.shared::cta.b32"](
                slot.ptr_to([0]), T.uint32(n)
            )
        if thread == 0:
            T.ptx.mbarrier.init.shared.b64(loaded, T.uint32(1))
            T.ptx.mbarrier.init.shared.b64(multiplied, T.uint32(1))
            T.ptx.fence.mbarrier_init.release.cluster()
            T.ptx.fence.proxy.async_.shared__cta()
            T.ptx.mbarrier.arrive.expect_tx.shared.b64(loaded, T.uint32(size))
            Tx.copy_async(
                a[:, :], A[128 * rank : 128 * rank + 128, :], dispatch="tma_auto", mbar=loaded
            )
            Tx.copy_async(
                b[:, :], B[share * rank : share * rank + share, :], dispatch="tma_auto", mbar=loaded
            )
            T.cuda.mbarrier_wait(loaded, 0)
        meet()
        address: T.let = slot[0]
        total = T.decl_buffer(
            (128, n),
            "float32",
            scope="tmem",
            allocated_addr=address,
            layout=TileLayout(S[(128, n) : (1 @ TLane, 1 @ TCol)]),
        )
        if rank == 0:
            if thread == 0:
                Tx.gemm_async(total[:, :], a[:, :], b[:, :], dispatch="tcgen05", cta_group=ctas)
                T.ptx[commit](multiplied, T.uint16(2**ctas - 1))
        T.cuda.mbarrier_wait(multiplied, 0)
        T.ptx.tcgen05.fence__after_thread_sync()
        row = T.alloc_local(n, dtype="float32")
        rows = row.view(128, n, layout=TileLayout(S[(128, n) : (1 @ tid_in_wg, 1)]))
        Tx.wg.copy_async(rows[:, :], total[:, :])
        T.ptx.tcgen05.wait__ld.sync.aligned()
        Tx.copy(C[128 * rank + thread, :], row[:])
        meet()
        if warp == 0:
            T.ptx[f"tcgen05.dealloc.{group}.sync.aligned.b32"](slot[0], T.uint32(n))

    return kernel


@pytest.mark.parametrize(
    ("dtype", "n", "k", "swizzle", "ctas"),
    [
        ("float16", 128, 64, 3, 1),
        ("bfloat16", 32, 64, 1, 1),
        ("float8_e4m3fn", 64, 128, 2, 1),
        ("float16", 128, 128, 3, 2),
        ("float8_e5m2", 64, 64, 2, 2),
    ],
)
def test_gemm_async_gives_numpys_answer(dtype, n, k, swizzle, ctas):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, k)).astype(dtype) for rows in (128 * ctas, n))
    c = np.zeros((128 * ctas, n), np.float32)
    sim.run(gemm(dtype, n, k, swizzle, ctas), a, b, c)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64).T, atol=1e-4)


def test_a_tensor_map_is_an_argument_of_run():
    load = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

    @T.prim_func
    def kernel(source: T.TensorMap(), B: T.Buffer((32,), "float32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        tile = T.alloc_buffer((32,), "float32", scope="shared", align=128)
        barriers = T.alloc_shared([1], "uint64")
        loaded = T.meta_var(barriers.ptr_to([0]))
        T.ptx.mbarrier.init.shared.b64(loaded, T.uint32(1))
        T.ptx.fence.proxy.async_.shared__cta()
        T.ptx.mbarrier.arrive.expect_tx.shared.b64(loaded, T.uint32(128))
        T.ptx[load](tile.ptr_to([0]), T.address_of(source), 4, 1, loaded)
        T.cuda.mbarrier_wait(loaded, 0)
        for i in range(32):
            B[i] = tile[i]

    a, b = np.arange(256, dtype=np.float32).reshape(8, 32), np.zeros(32, np.float32)
    sim.run(kernel, sim.TensorMap(a[::2, :16], (4, 8)), b)
    np.testing.assert_array_equal(b.reshape(4, 8), [*a[2::2, 4:12], np.zeros(8)])
