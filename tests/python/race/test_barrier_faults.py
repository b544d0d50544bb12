import numpy as np
import pytest
from tvm.script import tirx as T

from support.racing import assert_switch


def ints(*shape):
    return np.zeros(shape, "int32")


@pytest.mark.parametrize(
    "fault, text", [(1, "of the same instruction"), (2, "either can count toward either phase")]
)
def test_a_barrier_that_expects_one_gets_one_arrival(fault, text):
    @T.prim_func
    def kernel(broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([96])
        bar = T.alloc_buffer((1,), "uint64", scope="shared")
        if tx == 0:
            T.ptx.mbarrier.init(bar.ptr_to([0]), 1)
        T.cuda.cta_sync()
        if tx == 0 or (broken == 1 and tx < 32) or (broken == 2 and tx == 32):
            T.ptx.mbarrier.arrive(bar.ptr_to([0]))
        if tx >= 64:
            T.ptx.mbarrier.wait(bar.ptr_to([0]), 0)

    assert_switch(kernel, fault=fault, rule="mbarrier-surplus-arrival", text=text, on="arrive")


@pytest.mark.parametrize("readers", [32, 256])
def test_a_ring_slot_is_released_after_all_have_read_it(readers):
    @T.prim_func
    def kernel(out: T.Buffer((6, readers), "int32"), broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([readers + 32])
        ring = T.alloc_buffer((2,), "int32", scope="shared")
        full = T.alloc_buffer((2,), "uint64", scope="shared")
        empty = T.alloc_buffer((2,), "uint64", scope="shared")
        if tx < 2:
            T.ptx.mbarrier.init(full.ptr_to([tx]), 1)
            T.ptx.mbarrier.init(empty.ptr_to([tx]), readers // 32)
        T.cuda.cta_sync()
        for k in range(6):
            if tx == readers:
                T.ptx.mbarrier.wait(empty.ptr_to([k % 2]), (k // 2 + 1) % 2)
                ring[k % 2] = k
                T.ptx.mbarrier.arrive(full.ptr_to([k % 2]))
            elif tx < readers:
                T.ptx.mbarrier.wait(full.ptr_to([k % 2]), k // 2 % 2)
                out[k, tx] = ring[k % 2]
                if broken == 0 or tx >= 32:
                    T.cuda.warp_sync()
                if tx % 32 == 0:
                    T.ptx.mbarrier.arrive(empty.ptr_to([k % 2]))

    assert_switch(kernel, ints(6, readers), rule="data-race", text="ring", on="ring[k % 2] = k")


def test_a_producer_cannot_lap_its_consumer():
    @T.prim_func
    def kernel(broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([64])
        bars = T.alloc_buffer((2,), "uint64", scope="shared")
        if tx < 2:
            T.ptx.mbarrier.init(bars.ptr_to([tx]), 1)
        T.cuda.cta_sync()
        for k in range(3):
            if tx == 0:
                if broken == 0:
                    T.ptx.mbarrier.wait(bars.ptr_to([1]), (k + 1) % 2)
                T.ptx.mbarrier.arrive(bars.ptr_to([0]))
            if tx == 32:
                T.ptx.mbarrier.wait(bars.ptr_to([0]), k % 2)
                T.ptx.mbarrier.arrive(bars.ptr_to([1]))

    assert_switch(kernel, rule="mbarrier-missed-phase", text="can be lapped", on="k % 2")


def test_a_waiter_cannot_skip_a_phase():
    @T.prim_func
    def kernel(broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([64])
        bar = T.alloc_buffer((1,), "uint64", scope="shared")
        if tx == 0:
            T.ptx.mbarrier.init(bar.ptr_to([0]), 1)
        T.cuda.cta_sync()
        if tx == 0:
            T.ptx.mbarrier.arrive(bar.ptr_to([0]))
            T.ptx.mbarrier.wait(bar.ptr_to([0]), 0)
        if broken == 0:
            T.cuda.cta_sync()
        if tx == 0:
            T.ptx.mbarrier.arrive(bar.ptr_to([0]))
        if tx == 32:
            T.ptx.mbarrier.wait(bar.ptr_to([0]), 1)

    assert_switch(kernel, rule="mbarrier-missed-phase", text="never saw phase 0")


def test_a_warp_arrives_once_in_each_round_of_a_named_barrier():
    @T.prim_func
    def kernel(broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([64])
        for _ in range(2):
            if tx < 32:
                T.ptx.bar.arrive(1, 64)
                if broken == 0:
                    T.ptx.bar.sync(2, 64)
            else:
                T.ptx.bar.sync(1, 64)
                if broken == 0:
                    T.ptx.bar.arrive(2, 64)

    assert_switch(kernel, rule="named-barrier-double-arrival", text="in no order", on="arrive(1")


@pytest.mark.parametrize("longer", [0, 1])
def test_the_ctas_of_a_pair_loop_equally_often(longer):
    @T.prim_func
    def kernel(broken: T.int32):
        T.device_entry()
        T.cta_id([2])
        rank = T.cta_id_in_cluster([2])
        tx = T.thread_id([32])
        bars = T.alloc_buffer((2,), "uint64", scope="shared")
        if tx < 2:
            T.ptx.mbarrier.init(bars.ptr_to([tx]), 1)
        T.cuda.cluster_sync()
        for k in range(3 + T.Select(rank == longer, broken, 0)):
            if tx == 0:
                T.ptx.mbarrier.arrive(bars.ptr_to([k % 2]), remote=1 - rank)
                T.ptx.mbarrier.wait(bars.ptr_to([k % 2]), k // 2 % 2)
        T.cuda.cluster_sync()

    assert_switch(kernel, rule="deadlock", text=f"block ({longer}, 0, 0)")


@pytest.mark.parametrize("remote", ["arrival", "store"])
def test_a_cta_outlives_what_targets_it(remote):
    @T.prim_func
    def kernel(broken: T.int32):
        T.device_entry()
        T.cta_id([2])
        rank = T.cta_id_in_cluster([2])
        tx = T.thread_id([32])
        words = T.alloc_buffer((2,), "uint64", scope="shared")
        if tx == 0:
            T.ptx.mbarrier.init(words.ptr_to([0]), 1)
        T.cuda.cluster_sync()
        if tx == 0 and rank == 1:
            if remote == "arrival":
                T.ptx.mbarrier.arrive(words.ptr_to([0]), remote=0)
            else:
                T.ptx["st.b64"](T.ptx.map_shared_rank(words.ptr_to([1]), 0), T.uint64(1))
        if broken == 0:
            T.cuda.cluster_sync()

    assert_switch(kernel, rule="exited-cta", text="nothing keeps that CTA from exiting")


@pytest.mark.parametrize(
    "fault, rule, severity",
    [(1, "mbarrier-init-race", "error"), (2, "mbarrier-init-fence", "warning")],
)
def test_another_cta_uses_a_barrier_after_its_init(fault, rule, severity):
    @T.prim_func
    def kernel(broken: T.int32):
        T.device_entry()
        T.cta_id([2])
        rank = T.cta_id_in_cluster([2])
        tx = T.thread_id([32])
        bar = T.alloc_buffer((1,), "uint64", scope="shared")
        if tx == 0:
            T.ptx.mbarrier.init(bar.ptr_to([0]), 32)
        if broken != 2:
            T.ptx.fence.mbarrier_init()
        T.cuda.cta_sync()
        if broken != 1:
            T.ptx.barrier.cluster.arrive("relaxed")
            T.ptx.barrier.cluster.wait()
        T.ptx.mbarrier.arrive(bar.ptr_to([0]), remote=1 - rank)
        T.ptx.mbarrier.wait(bar.ptr_to([0]), 0)

    assert_switch(kernel, fault=fault, rule=rule, severity=severity, on="remote=")


@pytest.mark.parametrize("fault, text", [(1, "the signal at"), (2, "the wait at")])
def test_distributed_shared_memory_is_handed_over_with_cluster_scope(fault, text):
    @T.prim_func
    def kernel(out: T.Buffer((2,), "int32"), broken: T.int32):
        T.device_entry()
        T.cta_id([2])
        rank = T.cta_id_in_cluster([2])
        T.thread_id([1])
        bar = T.alloc_buffer((1,), "uint64", scope="shared")
        inbox = T.alloc_buffer((1,), "int32", scope="shared")
        T.ptx.mbarrier.init(bar.ptr_to([0]), 1)
        T.cuda.cluster_sync()
        T.ptx["st.b32"](T.ptx.map_shared_rank(inbox.ptr_to([0]), 1 - rank), rank)
        if broken == 1:
            T.ptx.mbarrier.arrive(bar.ptr_to([0]), remote=1 - rank, sem="release", scope="cta")
        else:
            T.ptx.mbarrier.arrive(bar.ptr_to([0]), remote=1 - rank, sem="release", scope="cluster")
        if broken == 2:
            T.ptx.mbarrier.wait(bar.ptr_to([0]), 0, scope="cta")
        else:
            T.ptx.mbarrier.wait(bar.ptr_to([0]), 0, scope="cluster")
        out[rank] = inbox[0]

    assert_switch(kernel, ints(2), fault=fault, rule="narrow-scope", text=text, on="inbox[0]")
