import numpy as np
import pytest
from tvm.script import tirx as T

from support.racing import assert_switch

LOAD = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
STORE = "cp.async.bulk.global.shared::cta.bulk_group"
HALVES = {"d_dtype": "float32", "a_dtype": "float16", "b_dtype": "float16"}
FRESH_PRODUCT = {"use_a_tmem": False, "cta_group": 1, "enable_input_d": 0, **HALVES}


def floats(*shape):
    return np.ones(shape, "float32")


@pytest.mark.parametrize(
    "fault, rule, text, on",
    [
        (1, "proxy-fence", "no fence.proxy.async", "STORE"),
        (2, "proxy-fence", "no fence.proxy.async", "STORE"),
        (3, "data-race", "not known to be complete", "tile[tx] = "),
    ],
    ids=["no fence", "a fence for global memory", "no wait before the next write"],
)
def test_tma_reads_shared_memory_that_was_fenced_and_stays_put(fault, rule, text, on):
    @T.prim_func
    def kernel(out: T.Buffer((2, 64), "float32"), broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([64])
        tile = T.alloc_buffer((64,), "float32", scope="shared", align=16)
        for k in range(2):
            tile[tx] = T.float32(k)
            if broken == 2:
                T.ptx.fence.proxy_async("global")
            elif broken != 1:
                T.ptx.fence.proxy_async("shared::cta")
            T.cuda.cta_sync()
            if tx == 0:
                T.ptx[STORE](out.ptr_to([k, 0]), tile.ptr_to([0]), T.uint32(256))
                T.ptx["cp.async.bulk.commit_group"]()
                if broken != 3:
                    T.ptx["cp.async.bulk.wait_group.read"](0)
            T.cuda.cta_sync()

    assert_switch(kernel, floats(2, 64), fault=fault, rule=rule, text=text, on=on)


@pytest.mark.parametrize(
    "fault, rule, severity, on",
    [
        (1, "proxy-fence", "warning", "LOAD"),
        (2, "proxy-fence", "error", "LOAD"),
        (3, "data-race", "error", "= tile[tx]"),
    ],
    ids=["after reads", "after writes", "no wait for the load"],
)
def test_tma_overwrites_shared_memory_that_was_fenced(fault, rule, severity, on):
    @T.prim_func
    def kernel(A: T.Buffer((2, 64), "float32"), B: T.Buffer((2, 64), "float32"), broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([64])
        tile = T.alloc_buffer((64,), "float32", scope="shared", align=16)
        bar = T.alloc_buffer((1,), "uint64", scope="shared")
        if tx == 0:
            T.ptx.mbarrier.init(bar.ptr_to([0]), 1)
        if broken == 2:
            tile[tx] = 0.0
        for k in range(2):
            T.cuda.cta_sync()
            if tx == 0:
                T.ptx.mbarrier.arrive.expect_tx(bar.ptr_to([0]), 256)
                T.ptx[LOAD](tile.ptr_to([0]), A.ptr_to([k, 0]), T.uint32(256), bar.ptr_to([0]))
            if broken != 3 or tx < 32:
                T.ptx.mbarrier.wait(bar.ptr_to([0]), k)
            B[k, tx] = tile[tx]
            if broken != 1:
                T.ptx.fence.proxy_async("shared::cta")

    arrays = floats(2, 64), floats(2, 64)
    assert_switch(kernel, *arrays, fault=fault, rule=rule, severity=severity, on=on)


@pytest.mark.parametrize("fault", [1, 2], ids=["one group too few", "no barrier after the wait"])
def test_cp_async_is_waited_for_and_then_shared(fault):
    @T.prim_func
    def kernel(A: T.Buffer((2, 64), "float32"), B: T.Buffer((64,), "float32"), broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([64])
        tiles = T.alloc_buffer((2, 64), "float32", scope="shared")
        for k in range(2):
            T.ptx["cp.async.ca.shared.global"](tiles.ptr_to([k, tx]), A.ptr_to([k, tx]), 4)
            T.ptx["cp.async.commit_group"]()
        if broken == 1:
            T.ptx["cp.async.wait_group"](2)
        else:
            T.ptx["cp.async.wait_group"](1)
        if broken != 2:
            T.cuda.cta_sync()
        B[tx] = tiles[0, 63 - tx]

    assert_switch(kernel, floats(2, 64), floats(64), fault=fault, rule="data-race", text="cp.async")


@T.prim_func
def two_mmas(out: T.Buffer((2, 128), "float32"), broken: T.int32):
    """Warp 4 multiplies twice into one accumulator, and warps 0 to 3 read each product."""
    T.device_entry()
    T.cta_id([1])
    tx = T.thread_id([160])
    tile = T.alloc_buffer((2048,), "float16", scope="shared", align=128)
    bars = T.alloc_buffer((2,), "uint64", scope="shared")
    base = T.shared_scalar("uint32")
    matrix = T.alloc_buffer((1,), "uint64", scope="local")
    shape = T.alloc_buffer((1,), "uint32", scope="local")
    value = T.local_scalar("float32")
    if tx < 32:
        T.ptx.tcgen05.alloc(T.address_of(base), n_cols=32)
    if tx == 0:
        T.ptx.mbarrier.init(bars.ptr_to([0]), 1)
        T.ptx.mbarrier.init(bars.ptr_to([1]), 128)
    for i in range(T.Select(tx < 128, 16, 0)):
        tile[i * 128 + tx] = T.float16(1)
    if broken != 1:
        T.ptx.fence.proxy_async("shared::cta")
    T.cuda.cta_sync()
    for k in range(2):
        if tx == 128:
            T.ptx.mbarrier.wait(bars.ptr_to([1]), 1 - k)
            T.ptx.tcgen05.fence.after_thread_sync()
            T.ptx.tcgen05.encode_matrix_descriptor(
                matrix.data, tile.data, ldo=128, sdo=8, swizzle=0
            )
            T.ptx.tcgen05.encode_instr_descriptor(
                shape.data, M=128, N=16, K=16, trans_a=False, trans_b=False, **HALVES
            )
            T.ptx.tcgen05.mma(base, matrix[0], matrix[0], shape[0], **FRESH_PRODUCT)
            if broken == 3:
                T.ptx.mbarrier.arrive(bars.ptr_to([0]))
            else:
                T.ptx.tcgen05.commit(bars.ptr_to([0]))
        elif tx < 128:
            T.ptx.mbarrier.wait(bars.ptr_to([0]), k)
            if broken != 4:
                T.ptx.tcgen05.fence.after_thread_sync()
            T.ptx.tcgen05.ld(base, value, shape="32x32b", num=1, row=tx // 32 * 32)
            if broken != 2:
                T.ptx.tcgen05.wait.ld()
            if broken != 5:
                T.ptx.tcgen05.fence.before_thread_sync()
            T.ptx.mbarrier.arrive(bars.ptr_to([1]))
            T.ptx.tcgen05.wait.ld()
            out[k, tx] = value
    if broken != 6:
        T.cuda.cta_sync()
    if tx < 32:
        T.ptx.tcgen05.dealloc(base, n_cols=32)


@pytest.mark.parametrize(
    "fault, rule, severity, text, on",
    [
        (1, "proxy-fence", "error", "reads shared tile", "tcgen05.mma"),
        (2, "tcgen05-wait", "error", "no tcgen05.wait::ld", "tcgen05.mma"),
        (3, "tcgen05-wait", "error", "tcgen05.commit", "tcgen05.ld"),
        (4, "tcgen05-fence", "warning", "after_thread_sync", "tcgen05.ld"),
        (5, "tcgen05-fence", "warning", "before_thread_sync", "tcgen05.mma"),
        (6, "tmem-free-under-access", "error", "tcgen05.ld", "dealloc"),
    ],
)
def test_each_edge_of_an_mma_pipeline_is_needed(fault, rule, severity, text, on):
    expected = {"rule": rule, "severity": severity, "text": text, "on": on}
    assert_switch(two_mmas, floats(2, 128), fault=fault, **expected)


def test_a_load_whose_result_is_used_before_the_barrier_earns_only_a_warning():
    @T.prim_func
    def kernel(A: T.Buffer((64,), "float32"), broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([64])
        base = T.shared_scalar("uint32")
        value = T.local_scalar("float32")
        if tx < 32:
            T.ptx.tcgen05.alloc(T.address_of(base), n_cols=32)
        T.cuda.cta_sync()
        value = A[tx]
        T.ptx.tcgen05.st(base, value, shape="32x32b", num=1, row=tx // 32 * 32)
        T.ptx.tcgen05.wait.st()
        T.ptx.tcgen05.ld(base, value, shape="32x32b", num=1, row=tx // 32 * 32)
        if broken == 0:
            T.ptx.tcgen05.wait.ld()
        A[tx] = value
        T.cuda.cta_sync()
        if tx < 32:
            T.ptx.tcgen05.dealloc(base, n_cols=32)

    assert_switch(kernel, floats(64), rule="tcgen05-wait", severity="warning", on="dealloc")


def test_a_cta_outlives_its_tma_stores():
    @T.prim_func
    def kernel(out: T.Buffer((4,), "float32"), broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        tile = T.alloc_buffer((4,), "float32", scope="shared", align=16)
        for i in range(4):
            tile[i] = 2.0
        T.ptx.fence.proxy_async("shared::cta")
        T.ptx[STORE](out.ptr_to([0]), tile.ptr_to([0]), T.uint32(16))
        T.ptx["cp.async.bulk.commit_group"]()
        if broken == 0:
            T.ptx["cp.async.bulk.wait_group.read"](0)

    assert_switch(kernel, floats(4), rule="exited-cta", severity="warning", on="STORE")


def test_a_tensor_store_is_waited_for_before_the_load():
    @T.prim_func
    def kernel(A: T.Buffer((32,), "float32"), broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([32])
        base = T.shared_scalar("uint32")
        value = T.local_scalar("float32")
        T.ptx.tcgen05.alloc(T.address_of(base), n_cols=32)
        value = A[tx]
        T.ptx.tcgen05.st(base, value, shape="32x32b", num=1)
        if broken == 0:
            T.ptx.tcgen05.wait.st()
        T.ptx.tcgen05.ld(base, value, shape="32x32b", num=1)
        T.ptx.tcgen05.wait.ld()
        T.ptx.tcgen05.wait.st()
        A[tx] = value
        T.ptx.tcgen05.dealloc(base, n_cols=32)

    assert_switch(kernel, floats(32), rule="tcgen05-wait", text="wait::st", on="tcgen05.ld")


def test_the_tmem_address_is_read_after_a_barrier():
    @T.prim_func
    def kernel(out: T.Buffer((64,), "uint32"), broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([64])
        base = T.shared_scalar("uint32")
        if tx < 32:
            T.ptx.tcgen05.alloc(T.address_of(base), n_cols=32)
        if broken == 0:
            T.cuda.cta_sync()
        out[tx] = base
        if tx < 32:
            T.ptx.tcgen05.dealloc(base, n_cols=32)

    assert_switch(kernel, np.zeros(64, "uint32"), rule="tmem-address-race", on="= base")


def test_a_pair_frees_after_both_have_allocated():
    @T.prim_func
    def kernel(broken: T.int32):
        T.device_entry()
        T.cta_id([2])
        T.cta_id_in_cluster([2])
        T.thread_id([32])
        base = T.shared_scalar("uint32")
        T.cuda.cluster_sync()
        T.ptx.tcgen05.alloc(T.address_of(base), n_cols=32, cta_group=2)
        if broken == 0:
            T.cuda.cluster_sync()
        T.ptx.tcgen05.dealloc(base, n_cols=32, cta_group=2)

    assert_switch(kernel, rule="tmem-free-before-peer", text="in no order", on="dealloc")
