import numpy as np
import pytest
import tvm
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx
from tvm.tirx.lang.alloc_pool import SMEMPool
from tvm.tirx.layout import S, TileLayout, tid_in_wg

import tirx_sync
from support import protocol_workloads as workloads
from support.protocol_errors import refused, traced
from tirx_sync import MBarriers, NamedBarrier, SyncError, SyncWarning, TmemAllocator, sim
from tirx_sync.testing import assert_ptx


def store(block, value, warp):
    T.evaluate(T.ptx.tcgen05.st(block.addr, value, shape="32x32b", num=1, row=warp % 4 * 32))
    T.evaluate(T.ptx.tcgen05.wait.st())


def load(block, value, warp):
    T.evaluate(T.ptx.tcgen05.ld(block.addr, value, shape="32x32b", num=1, row=warp % 4 * 32))
    T.evaluate(T.ptx.tcgen05.wait.ld())


def compile_for_sm100(func):
    return tirx_sync.emit(func, "sm_100a").cuda


@pytest.mark.parametrize("cta_group", [1, 2])
def test_blocks_are_allocated_afresh_in_a_loop(device, cta_group):
    workloads.tmem_rounds(cta_group).run(device, rounds=5)


def reallocating_pair(allocator):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id_in_cluster([2])
        T.cta_id([2])
        tid = T.thread_id([128])
        tmem = allocator(cta_group=2)
        for _ in range(3):
            block = tmem.allocate(32)
            store(block, T.uint32(1), tid // 32)
            tmem.free()

    return kernel


def test_a_pairs_next_alloc_follows_the_odd_ctas_reads_of_the_address():
    class Unordered(TmemAllocator):
        def _take_addresses(self, blocks):
            return [self._slots[block._slot] for block in blocks]

    faulty = sim.explore(reallocating_pair(Unordered), schedules=8)
    assert "tmem-address-race" in [finding.rule for finding in faulty.findings]
    assert sim.explore(reallocating_pair(TmemAllocator), schedules=8).findings == []


def test_live_blocks_keep_their_own_address_and_size(device):
    counts = []

    @T.prim_func
    def kernel(data: T.Buffer((3, 128), "uint32")):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        tmem = TmemAllocator(warp=3)
        big, middle = tmem.allocate(256), tmem.allocate(128)
        store(big, data[0, tid], tid // 32)
        store(middle, data[1, tid], tid // 32)
        small = tmem.allocate(32)
        store(small, data[2, tid], tid // 32)
        tmem.relinquish()
        counts.append(tmem.columns)
        value = T.uint32(0)
        load(middle, value, tid // 32)
        data[0, tid] = value
        tmem.free(middle)
        counts.append(tmem.columns)
        load(small, value, tid // 32)
        data[1, tid] = value
        load(big, value, tid // 32)
        data[2, tid] = value
        tmem.free()
        counts.append(tmem.columns)

    data = np.arange(3 * 128, dtype=np.uint32).reshape(3, 128)
    expected = np.roll(data, -1, axis=0)
    device.run(kernel, data)
    np.testing.assert_array_equal(data, expected)
    assert counts == [416, 288, 0]


def test_roles_wait_apart_on_a_named_barrier(device):
    @T.prim_func
    def kernel(data: T.Buffer((2, 32), "uint32")):
        T.device_entry()
        T.cta_id_in_cluster([2])
        cta = T.cta_id([2])
        tid = T.thread_id([96])
        slot, barrier = T.shared_scalar("uint32"), T.shared_scalar("uint64")
        tmem = TmemAllocator(cta_group=2, warp=1, slot=slot, barrier=barrier)
        users = NamedBarrier(64)
        block = tmem.allocate(64, wait=False)
        if tid < 32:
            tmem.wait(users)
            value = data[cta, tid] + T.uint32(1)
            store(block, value, 0)
            value = T.uint32(0)
            load(block, value, 0)
            data[cta, tid] = value
        elif tid < 64:
            tmem.wait(users)
        if tid < 64:
            tmem.free(group=users)

    data = np.arange(64, dtype=np.uint32).reshape(2, 32)
    device.run(kernel, data)
    np.testing.assert_array_equal(data.ravel(), np.arange(64) + 1)


@pytest.mark.parametrize("ctas", [1, 2])
def test_a_typed_buffer_serves_tile_primitives(device, ctas):
    m, n, k = 128, 64, 64

    @T.prim_func
    def kernel(
        a: T.Buffer((ctas * m, k), "float16"),
        b: T.Buffer((n, k), "float16"),
        c: T.Buffer((ctas * m, n), "float32"),
    ):
        T.device_entry()
        rank = T.cta_id_in_cluster([ctas])
        T.cta_id([ctas])
        T.warpgroup_id([1])
        tid = T.thread_id_in_wg([128])
        pool = SMEMPool()
        a_tile = pool.alloc_tcgen05_mma_AB((m, k), "float16")
        b_tile = pool.alloc_tcgen05_mma_AB((n // ctas, k), "float16")
        ready = MBarriers(count=128 * ctas, scope="pair" if ctas == 2 else "cta", pool=pool)
        done = MBarriers(scope="cluster", pool=pool)
        tmem = TmemAllocator(pool, cta_group=ctas)
        pool.commit()
        MBarriers.init(ready, done)
        tmem.allocate(256)  # So that the next block does not start at column 0.
        acc = tmem.allocate(128).buffer((m, n), "float32", col=64)
        Tx.cta.copy(a_tile[:, :], a[rank * m : rank * m + m, :])
        Tx.cta.copy(b_tile[:, :], b[rank * (n // ctas) : (rank + 1) * (n // ctas), :])
        T.ptx.fence.proxy_async("shared::cta")
        ready.arrive()
        if tid == 0 and rank == 0:
            ready.wait(0)
            T.ptx.tcgen05.fence.after_thread_sync()
            Tx.gemm_async(acc[:, :], a_tile[:, :], b_tile[:, :], dispatch="tcgen05", cta_group=ctas)
            T.ptx.tcgen05.commit(done.ptr, ctas, cta_mask=2**ctas - 1)
        done.wait(0)
        T.ptx.tcgen05.fence.after_thread_sync()
        row = T.alloc_local(n, "float32")
        rows = row.view(m, n, layout=TileLayout(S[(m, n) : (1 @ tid_in_wg, 1)]))
        Tx.wg.copy_async(rows[:, :], acc[:, :])
        tmem.free()
        for j in range(n):
            c[rank * m + tid, j] = row[j]

    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, (rows, k)).astype(np.float16) for rows in (ctas * m, n))
    c = np.zeros((ctas * m, n), np.float32)
    device.run(kernel, a, b, c)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.T)


def test_a_pairs_round_trip_takes_four_lines_and_emits_the_whole_protocol():
    def body(_):
        tmem = TmemAllocator(cta_group=2)
        tmem.allocate(128)
        tmem.relinquish()
        tmem.free()

    handshake = ["mbarrier.arrive.relaxed.cluster", "mbarrier.try_wait.parity.acquire.cluster"]
    assert_ptx(
        traced(body, cluster=2),
        "sm_100a",
        in_order=[
            *("mbarrier.init", "fence.mbarrier_init", "barrier.cluster.wait"),
            *("tcgen05.alloc.cta_group::2", *handshake, "bar.sync", "after_thread_sync"),
            "tcgen05.relinquish_alloc_permit.cta_group::2",
            *("tcgen05.wait::ld", "tcgen05.wait::st", "before_thread_sync", "bar.sync"),
            *(
                "fence.release.sync_restrict::shared::cta",
                *handshake,
                "tcgen05.dealloc.cta_group::2",
            ),
        ],
    )


@pytest.mark.parametrize("columns", [0, 16, 48, 96, 1024, -32])
def test_a_bad_column_count_is_refused_while_tracing(columns):
    refused(lambda _: TmemAllocator().allocate(columns), "tmem-columns", f"512, got {columns}")


def read_early(_):
    return TmemAllocator().allocate(32, wait=False).addr


def read_late(_):
    tmem = TmemAllocator()
    block = tmem.allocate(32)
    tmem.free()
    return block.addr


def outgrow_the_slot(_):
    tmem = TmemAllocator(slot=T.alloc_buffer((1,), "uint32", scope="shared"))
    tmem.allocate(32)
    tmem.allocate(32)


@pytest.mark.parametrize(
    ("body", "rule", "words"),
    [
        (read_early, "tmem-address-race", "before the allocator's wait"),
        (read_late, "tmem-use-after-free", "32 columns have been freed"),
        (outgrow_the_slot, "tmem-overflow", "1 address slots"),
        (lambda k: TmemAllocator().allocate(k.tid), "tmem-columns", "known while tracing"),
        (lambda _: TmemAllocator().free(), "tmem-double-free", "no live block"),
        (lambda _: TmemAllocator().free(64), "tmem-free-size", "got 64"),
        (lambda _: TmemAllocator().allocate(32, group="thread"), "tmem-partial-warp", "thread"),
        (lambda _: TmemAllocator().allocate(32).buffer((128, 32), col=1), "tmem-columns", "has 32"),
        (lambda _: TmemAllocator().allocate(32).buffer((256, 8)), "bad-argument", "(256, 8)"),
        (lambda _: TmemAllocator(cta_group=4), "bad-argument", "1 or 2, got 4"),
        (lambda k: TmemAllocator(slot=k.words), "bad-argument", "in shared memory"),
        (lambda k: TmemAllocator(barrier=k.words), "bad-argument", "for a pair"),
    ],
)
def test_misuse_is_refused_while_tracing(body, rule, words):
    refused(body, rule, words)


def paths(fault):
    """A kernel with branches and a loop, which is sound unless given a fault."""

    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([128])
        tmem = TmemAllocator()
        first = tmem.allocate(256)
        if fault == "tmem-alloc-after-relinquish":
            tmem.relinquish()
        if fault == "tmem-overflow":
            tmem.allocate(256)
        for _ in range(n):
            tmem.free(tmem.allocate(128))
        if n > 4:
            tmem.free()
        elif fault != "tmem-leak":
            tmem.free()
        if fault == "tmem-double-free":
            tmem.free(first)

    return kernel


def test_a_block_may_be_freed_in_each_arm_of_a_branch(device):
    for n in (0, 2, 5):
        device.run(paths(None), n)
    assert tirx_sync.check(paths(None), "sm_100a") == []


@pytest.mark.parametrize(
    "fault", ["tmem-overflow", "tmem-alloc-after-relinquish", "tmem-double-free", "tmem-leak"]
)
def test_compiling_refuses_a_fault_on_any_path(fault):
    with pytest.raises(SyncError) as caught:
        tvm.compile(paths(fault), target={"kind": "cuda", "arch": "sm_100a"}, tir_pipeline="tirx")
    assert fault in [finding.rule for finding in caught.value.findings]
    assert {finding.location.file for finding in caught.value.findings} == {__file__}


def test_compiling_warns_of_a_growing_size():
    def body(_):
        tmem = TmemAllocator()
        tmem.allocate(32)
        tmem.allocate(64)
        tmem.free()

    with pytest.warns(SyncWarning, match="tmem-growing-size"):
        compile_for_sm100(traced(body))
