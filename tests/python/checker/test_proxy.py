import pytest
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from support.checking import arrive, expect, init

STORE = "cp.async.bulk.global.shared::cta.bulk_group"


@T.inline
def drain():
    T.ptx.cp_async.bulk.commit_group()
    T.ptx.cp_async.bulk.wait_group(0)


@pytest.mark.parametrize("fence", ["by the writers", "by the reader", "global only", "late", None])
def test_a_tma_store_reads_what_was_fenced(fence):
    @T.prim_func
    def kernel(A: T.Buffer((64, 64), "float16"), B: T.Buffer((64, 64), "float16")):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([128])
        tile = T.alloc_buffer((64, 64), "float16", scope="shared")
        Tx.cta.copy(tile[:, :], A[:, :])
        if fence == "by the writers":
            T.ptx["fence.proxy.async"]()
        if fence == "global only":
            T.ptx["fence.proxy.async.global"]()
        T.cuda.cta_sync()
        if tx == 0:
            if fence == "by the reader":
                T.ptx["fence.proxy.async.shared::cta"]()
            Tx.copy_async(B[:, :], tile[:, :], dispatch="tma")
            drain()
        if fence == "late":
            T.ptx["fence.proxy.async"]()

    sound = fence in ("by the writers", "by the reader")
    expect(kernel, None if sound else "proxy-fence", on="copy_async")


@pytest.mark.parametrize("half, rule", [(0, "proxy-fence"), (1, None)])
def test_a_store_to_another_stage_needs_no_fence_yet(half, rule):
    @T.prim_func
    def kernel(out: T.Buffer((32,), "float32")):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([32])
        stages = T.alloc_buffer((2, 32), "float32", scope="shared")
        stages[0, tx] = 1.0
        T.ptx["fence.proxy.async"]()
        stages[half, tx] = 2.0
        T.cuda.cta_sync()
        T.ptx[STORE](out.ptr_to([0]), stages.ptr_to([0, 0]), T.uint32(128), pred=tx == 0)
        drain()

    expect(kernel, rule)


@pytest.mark.parametrize("fenced", [True, False])
def test_a_producer_role_fences_for_an_earlier_consumer_role(fenced):
    @T.prim_func
    def kernel(out: T.Buffer((1024, 32), "float32"), n: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([64])
        ring = T.alloc_buffer((4, 32), "float32", scope="shared")
        full = T.alloc_buffer((4,), "uint64", scope="shared")
        if tx < 4:
            T.evaluate(init(full.ptr_to([tx]), 32))
        T.cuda.cta_sync()
        if tx == 0:
            for k in range(n):
                T.cuda.mbarrier_wait(full.ptr_to([k]), 0)
                T.ptx[STORE](out.ptr_to([k, 0]), ring.ptr_to([k, 0]), T.uint32(128))
                drain()
        elif tx >= 32:
            for k in range(n):
                ring[k, tx - 32] = 1.0
                if fenced:
                    T.ptx["fence.proxy.async"]()
                T.evaluate(arrive(full.ptr_to([k])))

    expect(kernel, None if fenced else "proxy-fence", on="STORE")


@pytest.mark.parametrize("fenced", [True, False])
def test_a_descriptor_built_by_hand_is_traced_to_its_buffer(fenced):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([128])
        tile = T.alloc_buffer((128, 16), "float16", scope="shared")
        acc = T.alloc_local((4,), "float32")
        for k in range(16):
            tile[tx, k] = T.float16(1)
        if fenced:
            T.ptx["fence.proxy.async"]()
        T.cuda.cta_sync()
        start: T.uint32 = T.cuda.cvta_generic_to_shared(tile.ptr_to([0, 0])) >> 4
        matrix: T.uint64 = T.Cast("uint64", start & 0x3FFF) | T.uint64(8 << 32)
        T.ptx["wgmma.fence.sync.aligned"]()
        T.ptx["wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16"](
            acc[0], acc[1], acc[2], acc[3], matrix, matrix, False, 1, 1, 0, 0
        )
        T.ptx["wgmma.commit_group.sync.aligned"]()
        T.ptx["wgmma.wait_group.sync.aligned"](0)

    expect(kernel, None if fenced else "proxy-fence", "wgmma reads")
