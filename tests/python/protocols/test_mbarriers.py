import numpy as np
import pytest
from tvm.script import tirx as T
from tvm.tirx.lang.alloc_pool import SMEMPool
from tvm.tirx.lang.pipeline import Pipeline

from support import protocol_workloads as workloads
from support.protocol_errors import refused, traced
from tirx_sync import MBarriers
from tirx_sync.testing import assert_ptx, assert_sass

pytestmark = pytest.mark.device_arch("sm_90")

BULK_COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"


@pytest.mark.parametrize(("scope", "cluster"), [("cta", 1), ("cluster", 2), ("cluster", 8)])
def test_a_ring_of_stages_loses_nothing(device, scope, cluster):
    workloads.mbarrier_ring(8, scope, cluster).run(device, rounds=7)


@pytest.mark.parametrize("cluster", [2, 8])
def test_each_pair_shares_the_even_ranks_barrier(device, cluster):
    workloads.mbarrier_pairs(8, cluster).run(device, rounds=5)


@pytest.mark.parametrize(("scope", "ctas"), [("cta", 1), ("pair", 2)])
def test_a_phase_waits_for_the_bytes_that_each_cta_expects(device, scope, ctas):
    @T.prim_func
    def kernel(src: T.Buffer((ctas, 64), "int32"), dst: T.Buffer((ctas, 64), "int32")):
        T.device_entry()
        rank = T.cta_id_in_cluster([ctas])
        T.cta_id([ctas])
        tid = T.thread_id([64])
        tile = T.alloc_buffer((ctas, 64), "int32", scope="shared", align=128)
        full = MBarriers(3, count=ctas, scope=scope)
        full.init()
        full[2].expect(256, pred=tid == 0, sem="relaxed")
        if tid == 0:
            local = T.meta_var(tile.ptr_to([rank, 0]))
            target = T.reinterpret(local.ty, T.ptx.map_shared_rank(local, 0))
            T.ptx[BULK_COPY](target, src.ptr_to([rank, 0]), T.uint32(256), full[2].ptr)
        full[2].wait(0)
        if rank == 0:
            for i in range(ctas):
                dst[i, tid] = tile[i, tid]
        full.invalidate()

    src = np.arange(ctas * 64, dtype=np.int32).reshape(ctas, 64)
    dst = np.zeros_like(src)
    device.run(kernel, src, dst)
    np.testing.assert_array_equal(dst, src)


def test_init_also_publishes_tvms_pipeline_in_the_same_pool(device):
    @T.prim_func
    def kernel(data: T.Buffer((5, 32), "int32")):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([64])
        pool = SMEMPool()
        tiles = pool.alloc((2, 32), "int32")
        pipe = Pipeline(
            pool, 2, full="mbar", empty="mbar", init_full=32, init_empty=32, leader=tid == 0
        )
        done = MBarriers(count=32, pool=pool)
        pool.commit()
        done.init()
        if tid < 32:
            for step in range(4):
                pipe.empty.wait(step % 2, (step // 2 + 1) % 2)
                tiles[step % 2, tid] = data[step, tid]
                pipe.full.arrive(step % 2)
            done.wait(0)
            data[4, tid] = tiles[0, tid]
        else:
            total = 0
            for step in range(4):
                pipe.full.wait(step % 2, step // 2)
                total += tiles[step % 2, tid - 32]
                pipe.empty.arrive(step % 2)
            tiles[0, tid - 32] = total
            done.arrive()

    data = np.arange(5 * 32, dtype=np.int32).reshape(5, 32)
    device.run(kernel, data)
    np.testing.assert_array_equal(data[4], data[:4].sum(0))


def test_batches_share_one_barrier_and_a_ctas_own_need_only_ampere():
    def body(k):
        first, second = MBarriers(2), MBarriers(count=128)
        MBarriers.init(first, second)
        second.arrive()
        second.wait(0)

    assert_ptx(traced(body), "sm_80", count={"mbarrier.init": 3, "bar.sync": 1})


@pytest.mark.parametrize(("sem", "fences"), [("release", 1), ("relaxed", 0)])
def test_only_a_releasing_remote_arrival_pays_a_device_fence(sem, fences):
    def body(k):
        bar = MBarriers(count=256, scope="pair")
        bar.init()
        bar.arrive(sem=sem)
        bar.wait(0)

    assert_sass(traced(body, cluster=2), "sm_90a", count={"MEMBAR.ALL.GPU": fences})


@pytest.mark.parametrize(
    ("body", "rule", "words"),
    [
        (lambda _: MBarriers(count=0), "mbarrier-count", "got 0"),
        (lambda _: MBarriers(count=2**20), "mbarrier-count", "to 1048575"),
        (lambda _: MBarriers(scope="gpu"), "bad-argument", "'pair', got 'gpu'"),
        (lambda _: MBarriers(2)[2], "mbarrier-index", "from 0 to 1, got 2"),
        (lambda _: MBarriers(2).wait(0), "mbarrier-index", "one of these 2"),
        (lambda _: MBarriers().init(128), "bad-argument", "got 128"),
        (lambda _: MBarriers().arrive(rank=1), "mbarrier-remote-arrive", "scope 'cta'"),
        (lambda _: MBarriers().arrive(sem="acquire"), "bad-argument", "got 'acquire'"),
        (lambda _: MBarriers().expect(2**20), "mbarrier-count", "got 1048576"),
        (lambda k: MBarriers(storage=k.peers), "bad-argument", "in shared memory"),
        (lambda _: MBarriers(3, storage=T.alloc_shared((2,), "uint64")), "bad-argument", "3 x"),
        (lambda _: MBarriers(pool=4), "bad-argument", "SMEMPool, got 4"),
    ],
)
def test_misuse_is_refused_while_tracing(body, rule, words):
    refused(body, rule, words)
