"""mbarriers at work: in the simulator, and on a GPU where there is one."""

import numpy as np
import pytest
from tvm.script import tirx as T

from tirx_sync import sim

pytestmark = pytest.mark.device_arch("sm_90")


def ring(ctas, rounds):
    """Warp 0 feeds warp 1 through two slots, mirrored. Warp 1 folds what it gets."""

    @T.prim_func
    def kernel(out: T.Buffer((ctas, 32), "uint32")):
        T.device_entry()
        cta = T.cta_id([ctas])
        warp = T.warp_id([2])
        lane = T.lane_id([32])
        full = T.alloc_shared((2,), "uint64")
        empty = T.alloc_shared((2,), "uint64")
        slots = T.alloc_shared((2, 32), "uint32")
        if warp == 0 and lane < 2:
            T.ptx.mbarrier.init(full.ptr_to([lane]), 32)
            T.ptx.mbarrier.init(empty.ptr_to([lane]), 32)
        T.cuda.cta_sync()
        total: T.uint32 = 0
        for r in range(rounds):
            if warp == 0:
                T.ptx.mbarrier.wait(empty.ptr_to([r % 2]), 1 - r // 2 % 2, pred=r >= 2)
                slots[r % 2, 31 - lane] = T.cast(r * lane + cta, "uint32")
                T.ptx.mbarrier.arrive(full.ptr_to([r % 2]))
            else:
                T.ptx.mbarrier.wait(full.ptr_to([r % 2]), r // 2 % 2)
                total = total * T.uint32(3) + slots[r % 2, lane]
                T.ptx.mbarrier.arrive(empty.ptr_to([r % 2]))
        if warp == 1:
            out[cta, lane] = total

    expected = np.zeros((ctas, 32), "uint32")
    for r in range(rounds):
        expected = 3 * expected + np.add.outer(np.arange(ctas), r * np.arange(32)[::-1]).astype(
            "u4"
        )
    return kernel, np.zeros_like(expected), expected


def test_a_ring_delivers_every_slot_in_order(device):
    kernel, out, expected = ring(*((2, 9) if device.simulated else (528, 2000)))
    device.run(kernel, out)
    np.testing.assert_array_equal(out, expected)


def test_wait_works_on_a_target_that_lacks_try_wait():
    kernel, out, expected = ring(1, 9)
    sim.run(kernel, out, arch="sm_80")
    np.testing.assert_array_equal(out, expected)


def test_a_phase_ends_when_both_arrivals_and_bytes_are_in(device):
    @T.prim_func
    def kernel(done: T.Buffer((7,), "uint32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        pool = T.alloc_shared((64,), "uint8", align=8)
        bar = T.decl_buffer((1,), "uint64", pool.data, scope="shared", elem_offset=3)
        ready = T.local_scalar("uint32")
        pool[0] = T.uint8(42)
        T.ptx.mbarrier.init(bar.data, 6)
        done[0] = T.ptx.mbarrier.try_wait_once(bar.data, 1, 0)
        T.ptx.mbarrier.arrive.no_complete(bar.data, 2)
        T.ptx.mbarrier.arrive(bar.data, count=3)
        T.ptx.mbarrier.arrive(bar.data, pred=False)
        done[1] = T.ptx.mbarrier.try_wait_once(bar.data, 0, 0)
        T.ptx.mbarrier.expect_tx(bar.data, 16)
        T.ptx.mbarrier.arrive.expect_tx(bar.data, 32)
        for i in range(3):
            T.ptx.mbarrier.complete_tx(bar.data, 16)
            if i == 2:
                T.ptx.mbarrier.try_wait(bar.data, 0)
            T.ptx.mbarrier.test_wait(ready, bar.data, 0)
            done[2 + i] = ready
        T.ptx.mbarrier.inval(bar.data)
        T.ptx.mbarrier.init(bar.data, 1)
        done[5] = T.ptx.mbarrier.try_wait_once(bar.data, 0, 0)
        done[6] = T.cast(pool[0], "uint32")

    done = np.full(7, 9, "uint32")
    device.run(kernel, done)
    assert done.tolist() == [1, 0, 0, 0, 1, 0, 42]


def test_a_remote_arrival_publishes_to_the_next_cta(device):
    clusters = 1 if device.simulated else 64

    @T.prim_func
    def kernel(out: T.Buffer((clusters, 4, 32), "uint32")):
        T.device_entry()
        cluster = T.cluster_id([clusters])
        rank = T.cta_id_in_cluster([4])
        tid = T.thread_id([32])
        bar = T.alloc_shared((1,), "uint64")
        inbox = T.alloc_shared((32,), "uint32")
        if T.ptx.elect_sync():
            T.ptx.mbarrier.init(bar.data, 32)
            T.ptx.fence.mbarrier_init()
        T.ptx.barrier.cluster.arrive("release")
        T.ptx.barrier.cluster.wait(acquire=True)
        theirs: T.let = T.ptx.map_shared_rank(inbox.ptr_to([31 - tid]), (rank + 1) % 4)
        T.ptx["st.b32"](theirs, rank * 100 + tid)
        T.ptx.mbarrier.arrive(bar.data, remote=(rank + 1) % 4, sem="release", scope="cluster")
        T.ptx.mbarrier.try_wait_acquire_cluster(bar.data, 0)
        out[cluster, rank, tid] = inbox[tid]

    out = np.zeros((clusters, 4, 32), "uint32")
    device.run(kernel, out)
    assert (out == np.add.outer([300, 0, 100, 200], np.arange(32)[::-1])).all()
