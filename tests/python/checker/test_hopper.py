"""The rules on wgmma, bulk stores, expected bytes and dependent launches."""

import pytest
from tvm.script import tirx as T

import tirx_sync
from support.checking import expect

P, BULK, WG = T.ptx, T.ptx.cp_async.bulk, T.ptx.wgmma
SHAPE = {"M": 64, "N": 8, "K": 16, "in_dtype": "float16", "out_dtype": "float32"}
SHAPE |= {"transA": False, "transB": False, "scaleA": 1, "scaleB": 1, "scaleD": True}


def hopper(kernel, *args, **options):
    expect(kernel, *args, arch="sm_90a", **options)


@pytest.mark.parametrize(
    ("change", "rule", "text"),
    [
        (None, None, ""),
        ("no fence", "wgmma-fence", "before the first wgmma"),
        ("zeroed after the fence", "wgmma-fence", "the write to its registers on line"),
        ("A loaded after the fence", "wgmma-fence", "the write to its registers on line"),
        ("no commit", "wgmma-wait", "no wgmma.commit_group comes between wgmma and the read"),
        ("no wait", "wgmma-wait", "no wgmma.wait_group that covers it"),
        ("the last wait leaves one", "wgmma-wait", "no wgmma.wait_group that covers it"),
        ("A loaded in flight", "wgmma-wait", "the write to its registers on line"),
        ("other registers in flight", None, ""),
        ("one warp", "partial-warp", "only warp 0 run"),
    ],
)
def test_wgmma_needs_its_fence_commit_and_wait(change, rule, text):
    @T.prim_func
    def kernel(A: T.Buffer((128, 4), "uint32"), C: T.Buffer((128, 8)), n: T.int32):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        tile = T.alloc_shared((8, 16), "float16")
        b = T.local_scalar("uint64")
        a = T.alloc_local((4,), "uint32")
        acc = T.alloc_local((8,))
        WG.encode_matrix_descriptor(b, tile, 8, 8, 0)
        if change != "one warp" or tid < 32:
            for i in range(4):
                a[i] = A[tid, i]
                acc[i] = 0.0
            for k in range(n):
                if change == "A loaded in flight":
                    a[1] = A[k, 1]
                if change != "no fence":
                    WG.fence()
                if change == "zeroed after the fence":
                    acc[3] = 0.0
                if change == "A loaded after the fence":
                    WG.wait_group(0)
                    a[0] = A[k, 0]
                WG.mma_async.rs(b, a, acc[0:4], **SHAPE)
                if change != "no commit":
                    WG.commit_group()
                if change == "other registers in flight":
                    acc[4] = acc[5] + T.Cast("float32", a[0])
                WG.wait_group(0 if change == "zeroed after the fence" else 1)
            if change != "no wait":
                WG.wait_group(1 if change == "the last wait leaves one" else 0)
            WG.noop_barrier(acc)
            for i in range(8):
                C[tid, i] = acc[i]

    hopper(kernel, rule, text)


@pytest.mark.parametrize(("read", "rule"), [(0, None), (1, "wgmma-wait")])
def test_a_wait_that_leaves_one_group_covers_the_group_before(read, rule):
    @T.prim_func
    def kernel(C: T.Buffer((128,)), b: T.uint64):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        acc = T.alloc_local((2, 4))
        WG.fence()
        WG.mma_async.ss(b, b, acc[0, 0:4], **SHAPE)
        WG.commit_group()
        WG.mma_async.ss(b, b, acc[1, 0:4], **SHAPE)
        WG.commit_group()
        WG.wait_group(1)
        C[tid] = acc[read, 2]
        WG.wait_group(0)

    hopper(kernel, rule)


@pytest.mark.parametrize(
    ("stages", "trips", "left", "last", "rule"),
    [
        (1, 4, 0, True, None),
        (1, 4, None, True, "data-race"),
        (1, 4, 1, True, "data-race"),
        (1, 1, None, True, None),
        (2, 4, 1, True, None),
        (2, 4, None, True, "data-race"),
        (2, 2, None, True, None),
        (2, 4, 1, False, "exited-cta"),
    ],
)
def test_a_bulk_store_is_waited_for_before_its_source_goes(stages, trips, left, last, rule):
    @T.prim_func
    def kernel(C: T.Buffer((4, 128))):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        ring = T.alloc_shared((stages, 128))
        for i in range(trips):
            ring[i % stages, tid] = 1.0
            P.fence.proxy_async()
            T.cuda.cta_sync()
            if tid == 0:
                P.cp_async_bulk_s2g(C.ptr_to([i, 0]), ring.ptr_to([i % stages, 0]), 512)
                BULK.commit_group()
                if left is not None:
                    BULK.wait_group(left)
            T.cuda.cta_sync()
        if last and tid == 0:
            BULK.wait_group(0)

    severity = "warning" if rule == "exited-cta" else "error"
    hopper(kernel, rule, "no cp.async.bulk.wait_group", severity=severity)


@pytest.mark.parametrize("change", ["no commit", "another thread waits", "only in the last trip"])
def test_only_a_wait_of_the_storing_thread_after_its_commit_counts(change):
    @T.prim_func
    def kernel(C: T.Buffer((128,))):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        tile = T.alloc_shared((128,))
        for i in range(4):
            tile[tid] = 1.0
            P.fence.proxy_async()
            T.cuda.cta_sync()
            if change == "only in the last trip":
                P.cp_async_bulk_s2g(C, tile, 512, pred=tid == 0 and i == 3)
            else:
                P.cp_async_bulk_s2g(C, tile, 512, pred=tid == 0)
                if change != "no commit":
                    BULK.commit_group()
                if tid == (1 if change == "another thread waits" else 0):
                    BULK.wait_group(0)
            T.cuda.cta_sync()
        BULK.commit_group()
        BULK.wait_group(0)

    hopper(kernel, None if change == "only in the last trip" else "data-race")


@pytest.mark.parametrize("copy", ["bulk", "tensor", "tile"])
@pytest.mark.parametrize("expected", [768, 512, 1536])
def test_a_phase_expects_the_bytes_of_the_copies_beside_it(copy, expected):
    @T.prim_func
    def kernel(A: T.Buffer((64, 64)), n: T.int32):
        rows: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        T.call_packed(
            *("runtime.cuTensorMapEncodeTiled", rows, "float32", 2, A.data),
            *(64, 64, 256, 64, 1, 1, 1, 0, 0, 0, 0),
        )
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        ring = T.alloc_shared((2, 3, 64), align=128)
        full = T.alloc_shared((2,), "uint64")
        if tid < 2:
            P.mbarrier.init(full.ptr_to([tid]), 1)
        T.cuda.cta_sync()
        for k in range(n):
            bar = T.meta_var(full.ptr_to([k % 2]))
            if P.elect_sync():
                P.mbarrier.arrive.expect_tx(bar, expected)
                for i in range(3):
                    row = T.meta_var(ring.ptr_to([k % 2, i, 0]))
                    if copy == "bulk":
                        P.cp_async_bulk_g2s_cta(row, A.ptr_to([i, 0]), 256, bar)
                    if copy == "tensor":
                        BULK.tensor.g2s_cta(2, row, bar, T.address_of(rows), 1, "", 0, i)
                    if copy == "tile":
                        T.tile.copy_async(ring[k % 2, i, :], A[i, :], dispatch="tma", mbar=bar)
            P.mbarrier.wait(bar, k // 2 % 2)

    text = f"{expected} bytes are expected, but the copies beside it bring 768"
    hopper(kernel, None if expected == 768 else "mbarrier-bytes", text, on="expect_tx")


@pytest.mark.parametrize(
    ("form", "expected", "rule"),
    [
        ("multicast", 512, None),
        ("multicast", 384, "mbarrier-bytes"),
        ("made ready ahead", 256, None),
        ("size is an argument", 384, None),
        ("every lane copies", 256, "mbarrier-bytes"),
        ("every lane copies", 32 * 256, None),
    ],
)
def test_bytes_are_compared_only_as_far_as_the_copies_are_known(form, expected, rule):
    @T.prim_func
    def kernel(A: T.Buffer((64,)), n: T.int32):
        T.device_entry()
        rank = T.cta_id_in_cluster([2])
        T.cta_id([2])
        tid = T.thread_id([32])
        tile = T.alloc_shared((2, 64))
        bar = T.alloc_shared((1,), "uint64")
        if tid == 0:
            P.mbarrier.init(bar, 1)
            P.mbarrier.arrive.expect_tx(bar, expected)
        T.cuda.cluster_sync()
        if form == "multicast" and tid == 0:
            half = T.meta_var(tile.ptr_to([rank, 0]))
            P.cp_async_bulk_g2s_cluster(half, A, 256, bar, multicast=True, cta_mask=3)
        if form == "size is an argument":
            P.cp_async_bulk_g2s_cta(tile, A, n, bar, pred=tid == 0)
        if form == "every lane copies":
            P.cp_async_bulk_g2s_cta(tile, A, 256, bar)
        if form == "made ready ahead":
            for k in range(4):
                P.cp_async_bulk_g2s_cta(tile, A, 256, bar, pred=tid == 0)
                P.mbarrier.wait(bar, k % 2)
                P.mbarrier.arrive.expect_tx(bar, expected, pred=tid == 0)
        else:
            P.mbarrier.wait(bar, 0)

    hopper(kernel, rule)


def dependent(early, *, attribute=True, waiters=64):
    @T.prim_func
    def kernel(A: T.Buffer((64,), "int32"), B: T.Buffer((64,), "int32")):
        if attribute:
            T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([64])
        tile = T.alloc_shared((64,), "int32")
        x: T.int32 = 0
        T.cuda.cta_sync()
        if early == "load":
            x = A[tid]
        if early == "twice":
            x = A[tid]
            B[tid] = x
        if early == "condition":
            if A[0] > 0:
                x = 1
        if early == "red":
            P.red(B, 1)
        if early == "acquire":
            x = P.ld_acquire(A, "int32", "s32")
        if early == "copy":
            P.cp_async(tile.ptr_to([tid]), A.ptr_to([tid]), 4)
        if early == "prefetch":
            P["prefetch.global.L2"](A.ptr_to([tid]))
        if tid < waiters:
            P.griddepcontrol.wait()
        if early != "no barrier":
            T.cuda.cta_sync()
        B[tid] = x + A[tid]

    return kernel


@pytest.mark.parametrize("early", ["load", "condition", "red", "acquire", "copy"])
def test_a_dependent_launch_waits_before_it_touches_global_memory(early):
    hopper(dependent(early), "dependent-launch-wait", severity="warning")
    hopper(dependent(early, attribute=False), None)


def test_a_prefetch_needs_no_wait_and_a_barrier_passes_one_on():
    hopper(dependent("prefetch"), None)
    hopper(dependent(None, waiters=1), None)
    hopper(dependent("no barrier", waiters=1), "dependent-launch-wait", severity="warning")


def test_a_kind_of_warning_is_given_once_for_a_kernel():
    (finding,) = tirx_sync.check(dependent("twice"), "sm_90a")
    assert finding.message.endswith("the same holds at 1 more line")


@pytest.mark.parametrize(
    ("by_warp", "threads", "rule"),
    [(True, 160, None), (True, 96, "partial-warp"), (False, 160, "partial-warp")],
)
def test_a_spare_warp_may_be_left_out_by_a_condition_that_is_not_known(by_warp, threads, rule):
    @T.prim_func
    def kernel(consumes: T.Buffer((5,), "int32"), b: T.uint64):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([threads])
        acc = T.alloc_local((4,))
        if consumes[tid // 32 if by_warp else 0] == 1:
            WG.fence()
            WG.mma_async.ss(b, b, acc, **SHAPE)
            WG.commit_group()
            WG.wait_group(0)

    hopper(kernel, rule)


@pytest.mark.parametrize("tiles", [1, 3])
@pytest.mark.parametrize(
    ("waits", "stage", "rule"),
    [
        ("each trip", 0, None),
        ("each trip", 1, "data-race"),
        ("afterwards", 0, None),
        ("afterwards", 1, "data-race"),
        ("never", 0, "data-race"),
    ],
)
def test_after_a_loop_of_stores_a_wait_leaves_only_the_last(waits, stage, rule, tiles):
    @T.prim_func
    def kernel(C: T.Buffer((3, 2, 128))):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        ring = T.alloc_shared((2, 128))
        for tile in range(tiles):
            if tid == 0:
                for i in range(2):
                    P.cp_async_bulk_s2g(C.ptr_to([tile, i, 0]), ring.ptr_to([i, 0]), 512)
                    BULK.commit_group()
                    if waits == "each trip":
                        BULK.wait_group(1)
                if waits == "afterwards":
                    BULK.wait_group(1)
            T.cuda.cta_sync()
            ring[stage, tid] = 1.0
            P.fence.proxy_async()
            T.cuda.cta_sync()
        BULK.wait_group(0)

    hopper(kernel, rule)


@pytest.mark.parametrize(("stage", "rule"), [(0, "data-race"), (1, None)])
def test_a_wait_in_a_loop_of_writes_protects_the_later_trips(stage, rule):
    @T.prim_func
    def kernel(C: T.Buffer((128,))):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        ring = T.alloc_shared((2, 128))
        P.cp_async_bulk_s2g(C, ring.ptr_to([stage, 0]), 512, pred=tid == 0)
        BULK.commit_group()
        for i in range(2):
            ring[i, tid] = 1.0
            BULK.wait_group(0)
            T.cuda.cta_sync()

    hopper(kernel, rule)


def test_a_store_of_one_trip_does_not_read_the_stages_of_the_others():
    @T.prim_func
    def kernel(C: T.Buffer((128,))):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([128])
        ring = T.alloc_shared((2, 128))
        for i in range(2):
            P.cp_async_bulk_s2g(C, ring.ptr_to([i, 0]), 512, pred=tid == 0 and i == 0)
            ring[1, tid] = 1.0
        BULK.commit_group()
        BULK.wait_group(0)

    hopper(kernel, None)


def test_bytes_may_be_expected_a_phase_ahead_of_their_copies():
    @T.prim_func
    def kernel(A: T.Buffer((64,)), n: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        tile = T.alloc_shared((64,))
        bar = T.alloc_shared((1,), "uint64")
        P.mbarrier.init(bar, 1)
        P.mbarrier.arrive.expect_tx(bar, 256)
        P.cp_async_bulk_g2s_cta(tile, A, 256, bar)
        P.mbarrier.wait(bar, 0)
        P.mbarrier.arrive.expect_tx(bar, 256)
        for k in range(n):
            P.cp_async_bulk_g2s_cta(tile, A, 256, bar)
            P.mbarrier.wait(bar, (k + 1) % 2)
            P.mbarrier.arrive.expect_tx(bar, 256)

    hopper(kernel, None)
