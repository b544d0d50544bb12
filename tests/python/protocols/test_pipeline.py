import numpy as np
import pytest
from tvm.backend.cuda.tile_primitive.tma_utils import mma_shared_layout
from tvm.script import tirx as T

import tirx_sync
from support import pipeline_kinds
from tirx_sync import NamedBarrier, Pipeline, StoreRing, SyncError, sim


def assert_silent(func, *args, arch="sm_90a"):
    assert tirx_sync.check(func, arch) == []
    report = sim.run(func, *args, arch=arch, seed=1)
    assert (report.findings, list(report.notes)) == ([], [])


@pytest.mark.parametrize("kinds", pipeline_kinds.EVERY, ids=str)
def test_each_pair_of_kinds_is_silent_and_proved_over_two_laps(kinds):
    X, out, rounds, _ = args = pipeline_kinds.arguments(kinds)
    assert_silent(func := pipeline_kinds.kernel(kinds), *args, arch=kinds.arch)
    np.testing.assert_array_equal(out, pipeline_kinds.expected(kinds, X, rounds))
    report = sim.verify(func, *args, arch=kinds.arch, deterministic=True, progress=False)
    assert (report.verdict, report.findings) == ("proved", []), report


def test_a_cluster_multicasts_along_each_axis_and_counts_the_copies_that_run():
    @T.prim_func
    def kernel(X: T.Buffer((2, 5, 2, 64), "int32"), out: T.Buffer((4, 64), "int32")):
        T.device_entry()
        rank = T.cta_id_in_cluster([4])
        T.cta_id([4])
        tid = T.thread_id([160])
        pool = T.SMEMPool()
        tiles = pool.alloc((2, 2, 64), "int32", align=128)
        sums = pool.alloc((2, 2, 32), "int32", align=128)
        ring = Pipeline(
            2, producer="tma", consumer="threads", consumers=64, cluster=(2, 2), pool=pool
        )
        stores = StoreRing(2, group=NamedBarrier(32, groups=2, index=tid // 32))
        pool.commit()
        ring.init()
        if tid == 128:
            for step in range(5):
                with ring.produce() as s:
                    ring.copy(tiles[s, 0, :], X[0, step, rank // 2, :], multicast="x")
                    if step != 3:
                        ring.bulk_copy(tiles[s, 1, :], X[1, step, rank % 2, :], multicast="y")
            ring.tail()
        elif tid < 64:
            for step in range(5):
                left = T.meta_var(tid // 32 * 32)
                with ring.consume() as s, stores.produce() as slot:
                    second = T.meta_var(T.if_then_else(step != 3, tiles[s, 1, tid], 0))
                    sums[tid // 32, slot, tid % 32] = tiles[s, 0, tid] + second
                    stores.copy(
                        out[rank, left : left + 32], sums[tid // 32, slot, :], use_tma_reduce="add"
                    )
            stores.tail()

    X = np.random.default_rng(0).integers(100, size=(2, 5, 2, 64), dtype="int32")
    assert_silent(kernel, X, out := np.zeros((4, 64), "int32"))
    along_x, along_y = X[0].sum(0), X[1, [0, 1, 2, 4]].sum(0)
    np.testing.assert_array_equal(out, (along_x[:, None] + along_y).reshape(4, 64))


def test_every_group_of_a_named_barrier_counts_and_in_flight_holds_the_producer_back():
    @T.prim_func
    def kernel(X: T.Buffer((7, 64), "int32"), out: T.Buffer((65,), "int32")):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([96])
        rows = T.alloc_shared((3, 64), "int32", align=128)
        teams = NamedBarrier(32, groups=2, index=tid // 32)
        ring = Pipeline(3, producer="tma", consumer="threads", consumers=teams, in_flight=1)
        ring.init()
        for step in range(7):
            if tid == 64:
                with ring.produce() as s:
                    if step > 0:  # It races unless the last copy has landed.
                        out[64] += rows[(s + 2) % 3, 0]
                        T.ptx.fence.proxy_async("shared::cta")
                    ring.bulk_copy(rows[s, :], X[step, :])
            elif tid < 64:
                with ring.consume() as s:
                    out[tid] += rows[s, tid]

    X = np.random.default_rng(0).integers(100, size=(7, 64), dtype="int32")
    assert_silent(kernel, X, out := np.zeros(65, "int32"))
    assert out.tolist() == [*X.sum(0), X[:6, 0].sum()]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("swizzle", range(4))
def test_a_descriptor_follows_its_buffers_swizzle(swizzle, transposed):
    mma = pipeline_kinds.WGMMA | {"N": 128, "transA": transposed, "transB": transposed}

    @T.prim_func
    def kernel(X: T.Buffer((128, 128), "float16"), out: T.Buffer((128, 64))):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        layout = T.meta_var(mma_shared_layout("float16", swizzle, (128, 128)))
        tile = T.alloc_shared((128, 128), "float16", layout=layout, align=1024)
        desc, acc = T.alloc_local((1,), "uint64"), T.alloc_local((64,), "float32")
        for i in range(128):
            tile[tid, i] = X[tid, i]
        T.ptx.fence.proxy_async("shared::cta")
        T.cuda.cta_sync()
        T.ptx.wgmma.fence()
        for k in T.unroll(8):
            at = T.meta_var([16 * k, 0] if transposed else [0, 16 * k])
            T.ptx.wgmma.encode_matrix_descriptor(desc, tile.ptr_to(at), trans=transposed)
            T.ptx.wgmma.mma_async.ss(desc[0], desc[0], acc, scaleD=k > 0, **mma)
        T.ptx.wgmma.commit_group()
        T.ptx.wgmma.wait_group(0)
        for i in T.unroll(64):
            out[tid, i] = acc[i]

    X = np.random.default_rng(0).integers(-3, 4, (128, 128)).astype("float16")
    assert_silent(kernel, X, out := np.zeros((128, 64), "float32"))
    t, i = np.ogrid[:128, :64]
    rows, columns = t // 32 * 16 + t % 32 // 4 + i // 2 % 2 * 8, i // 4 * 8 + t % 4 * 2 + i % 2
    np.testing.assert_array_equal(out, (X.T @ X if transposed else X @ X.T)[rows, columns])


def traced(body, init=True, **options):
    options = {"producer": "tma", "consumer": "wgmma", "consumers": 128} | options

    @T.prim_func
    def kernel(X: T.Buffer((64, 64), "float16"), flag: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([128])
        tiles = T.alloc_shared((2, 64, 64), "float16")
        pool = T.SMEMPool()  # Its frames are still open when the trace's last checks run.
        ring = Pipeline(2, **options, pool=pool)
        pool.commit()
        if init:
            ring.init()
        run(body, ring, tiles, X, flag)

    return kernel


def run(body, ring, tiles, X, flag):
    """``body`` has the ring's calls, by name or as functions. A list is a loop, a set a branch."""
    for item in body:
        if isinstance(item, list):
            with T.serial(4):
                run(item, ring, tiles, X, flag)
        elif isinstance(item, set):
            with T.If(flag > 0), T.Then():
                run(item, ring, tiles, X, flag)
        elif callable(item):
            item(ring, tiles, X)
        else:
            getattr(ring, item)()


def copy(ring, tiles, X):
    ring.copy(tiles[0, :, :], X)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (["commit"], r"commit\(\) must follow acquire"),
        ([copy], r"copy\(\) must follow acquire"),
        ([["acquire", "commit", copy]], r"copy\(\) must follow acquire"),
        (["acquire", ["acquire", "commit"]], r"commit\(\) must come between"),
        ([["acquire"], "tail"], r"between acquire\(\) and tail"),
        ([["release", "wait"]], r"release\(\) must follow wait"),
        ([["wait"]], r"wait: no release\(\) follows"),
        ([["wait"], "release", "drain"], r"wait: no release\(\) follows"),
        (["acquire", ["commit"], "tail"], r"commit: no acquire\(\) comes before"),
        ([[{"commit"}]], r"commit: no acquire\(\) comes before"),
        ([["wait", "release"]], r"no drain\(\) follows"),
        ([["acquire", copy, "commit"]], r"no tail\(\) follows"),
        ([["drain", "wait", "release"]], r"no drain\(\) follows"),
    ],
)
def test_calls_out_of_turn_are_refused_at_their_line(body, words):
    with pytest.raises(SyncError, match=words) as refusal:
        traced(body, cluster=2)
    (finding,) = refusal.value.findings
    assert (finding.rule, finding.location.file) == ("pipeline-order", __file__)


@pytest.mark.parametrize(
    "body",
    [
        ["wait", ["release", "wait"], "release", "drain"],
        [[{"release"}, "wait"], "release", "drain"],
        [{"acquire"}, {"commit"}],
        [[{"drain"}, "wait", "release"]],
        ["acquire", "commit", ["wait", "acquire", "commit", "release"], "drain"],
    ],
)
def test_rotated_loops_and_conditional_turns_are_accepted(body):
    assert "mbarrier" in traced(body).script()


def test_a_store_ring_needs_its_tail():
    def store(ring, tiles, X):
        with (stores := StoreRing(2)).produce() as stage:
            stores.copy(X, tiles[stage, :, :])

    with pytest.raises(SyncError, match=r"StoreRing: no tail\(\) follows"):
        traced([store])


def descriptor(ring, tiles, X):
    T.ptx.wgmma.encode_matrix_descriptor(T.alloc_local((1,), "uint64"), tiles)


def swizzled_descriptor(column):
    def encode(ring, tiles, X):
        tile = T.alloc_shared((64, 64), "float16", layout=mma_shared_layout("float16", 3, (64, 64)))
        T.ptx.wgmma.encode_matrix_descriptor(
            T.alloc_local((1,), "uint64"), tile.ptr_to([0, column])
        )

    return encode


def narrow_multicast(ring, tiles, X):
    ring.copy(tiles[0, 0, :], X[0, :], multicast=True)


@pytest.mark.parametrize(
    ("body", "options", "words"),
    [
        ([], {"consumers": 96}, "consumers must be a multiple of 128"),
        ([], {"producer": "threads"}, "producers= must say how many"),
        ([], {"lag": 2}, "lag must be from 0 to 1, got 2"),
        ([], {"in_flight": 3}, "in_flight must be from 1 to 2, got 3"),
        (["acquire", narrow_multicast], {"cluster": 2}, "a multiple of 128 bytes, .* has 128"),
        ([swizzled_descriptor(4)], {}, "start at a multiple of 16 bytes, .* got byte 8"),
        ([swizzled_descriptor(56)], {}, "in one swizzle span, got byte 112"),
        ([], {"producer": "tcgen05"}, "only threads and tcgen05 reach tensor memory"),
        ([], {"producer": "cp.async", "cluster": 2}, "cluster= needs the producer 'tma'"),
        ([], {"cta_group": 2}, "a pair needs a 'tcgen05' role"),
        (["wait"], {"init": False}, r"init\(\) must come first"),
        (["acquire", lambda r, t, X: r.copy(t[0, :, :], X[:8, :])], {}, "of one shape and dtype"),
        (["acquire", lambda r, t, X: r.bulk_copy(t[0, :, :8], X[:, :8])], {}, "contiguous"),
        ([descriptor], {}, "with no swizzle, an MMA needs rows 16 bytes apart, .* has 128"),
    ],
)
def test_bad_arguments_are_refused(body, options, words):
    with pytest.raises(SyncError, match=words):
        traced(body, **options)
