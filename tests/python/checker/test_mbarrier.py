import pytest
from tvm.backend.cuda.lang.pipeline import Pipeline, PipelineState
from tvm.script import tirx as T

from support.checking import arrive, expect, init


@pytest.mark.parametrize(
    "arrivals, byte_count, text",
    [
        (1, 0, None),
        (2**20 - 1, 2**20 - 1, None),
        (0, 16, "0 arrivals"),
        (2**20, 16, "1048576 arrivals"),
        (1, 2**20, "1048576 bytes"),
    ],
)
def test_counts_fit_in_20_bits(arrivals, byte_count, text):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        bar = T.alloc_buffer((1,), "uint64", scope="shared")
        T.evaluate(init(bar.ptr_to([0]), arrivals))
        T.ptx["mbarrier.arrive.expect_tx.shared.b64"](bar.ptr_to([0]), T.uint32(byte_count))

    expect(kernel, text and "mbarrier-count", text)


@pytest.mark.parametrize("space", ["shared", "local", "global"])
def test_an_mbarrier_lives_in_shared_memory(space):
    @T.prim_func
    def kernel(words: T.Buffer((1,), "uint64")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        own = T.alloc_buffer((1,), "uint64", scope="local" if space == "local" else "shared")
        T.evaluate(init(words.ptr_to([0]) if space == "global" else own.ptr_to([0])))

    expect(kernel, None if space == "shared" else "mbarrier-space", f"in {space} memory")


@pytest.mark.parametrize(
    "setup, rule, text",
    [
        ("all", None, ""),
        ("one per thread", None, ""),
        ("by inline CUDA", None, ""),
        ("none", "mbarrier-uninitialized", "bars[0] is used but never"),
        ("all but the last", "mbarrier-uninitialized", "bars[3] is used but never"),
        ("the other array", "mbarrier-uninitialized", "bars[0] is used but never"),
        ("the first n", "mbarrier-uninitialized", "when n is 0"),
        ("all, then inval", "mbarrier-uninitialized", "comes after the mbarrier.inval"),
        ("afterwards", "mbarrier-uninitialized", "comes before the mbarrier.init"),
    ],
)
def test_every_mbarrier_is_initialized_before_its_use(setup, rule, text):
    source = '__device__ void f(void* p) { asm volatile("mbarrier.init.b64 [%0], 1;" :: "l"(p)); }'

    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([64])
        pool = T.SMEMPool()
        other = pool.alloc((4,), "uint64", align=8)
        bars = pool.alloc((4,), "uint64", align=8)
        pool.commit()
        if tx == 0:
            for i in range(
                {"all": 4, "all, then inval": 4, "all but the last": 3, "the first n": n}.get(
                    setup, 0
                )
            ):
                T.evaluate(init(bars.ptr_to([i])))
        if setup == "one per thread" and tx < 4:
            T.evaluate(init(bars.ptr_to([tx])))
        if setup == "the other array" and tx < 4:
            T.evaluate(init(other.ptr_to([tx])))
        if setup == "by inline CUDA" and tx < 4:
            T.cuda.func_call("f", bars.ptr_to([tx]), source_code=source)
        T.cuda.cta_sync()
        for k in range(8):
            T.ptx.mbarrier.wait(bars.ptr_to([k % 4]), 1)
        if setup == "all, then inval":
            T.cuda.cta_sync()
            if tx == 0:
                T.ptx.mbarrier.inval(bars.ptr_to([1]))
            T.cuda.cta_sync()
            T.ptx.mbarrier.wait(bars.ptr_to([1]), 1)
        if setup == "afterwards" and tx < 4:
            T.evaluate(init(bars.ptr_to([tx])))

    expect(kernel, rule, text, on="mbarrier.wait")


@pytest.mark.parametrize(
    "barrier, users, text",
    [
        ("cta", 64, None),
        ("none", 1, None),
        ("warp", 32, None),
        ("none", 64, "by threads 1-63"),
        ("fence", 64, "by threads 1-63"),
        ("warp", 64, "by warp 1"),
        ("if n > 0", 64, "when n is 0"),
    ],
)
def test_other_threads_pass_a_barrier_after_init(barrier, users, text):
    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([64])
        bar = T.shared_scalar("uint64")
        if tx == 0:
            T.ptx.mbarrier.init(T.address_of(bar), users)
        if barrier == "cta" or (barrier == "if n > 0" and n > 0):
            T.cuda.cta_sync()
        if barrier == "warp":
            T.cuda.warp_sync()
        if barrier == "fence":
            T.ptx.fence.mbarrier_init()
        T.ptx.mbarrier.arrive(T.address_of(bar), pred=tx < users)

    expect(kernel, text and "mbarrier-init-race", text, on="mbarrier.arrive")


@pytest.mark.parametrize("synced", [True, False])
def test_tvms_pipeline_needs_a_barrier_after_it_is_made(synced):
    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([64])
        pool = T.SMEMPool()
        ring = Pipeline(pool, 3, full="mbar", empty="mbar", init_full=32, init_empty=32)
        pool.commit()
        if synced:
            T.cuda.cta_sync()
        if tx < 32:
            head = PipelineState(3, 1)
            for _ in range(n):
                ring.empty.wait(head.stage, head.phase)
                ring.full.arrive(head.stage)
                head.advance()
        else:
            tail = PipelineState(3, 0)
            for _ in range(n):
                ring.full.wait(tail.stage, tail.phase)
                ring.empty.arrive(tail.stage)
                tail.advance()

    expect(kernel, None if synced else "mbarrier-init-race", on="ring.empty.wait")


@pytest.mark.parametrize(
    "fault, rule",
    [
        (None, None),
        ("waits on its own, mapped", None),
        ("only the leader waits on the leader's", None),
        ("all wait on the leader's", "mbarrier-remote-wait"),
        ("waits on the peer's", "mbarrier-remote-wait"),
        ("local arrive", "mbarrier-remote-arrive"),
        ("cta barrier", "mbarrier-init-race"),
    ],
)
def test_a_remote_mbarrier_takes_only_cluster_arrivals(fault, rule):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([4])
        rank = T.cta_id_in_cluster([2])
        tx = T.thread_id([32])
        bar = T.alloc_buffer((1,), "uint64", scope="shared")
        peer = T.local_scalar("uint32")
        if tx == 0:
            T.evaluate(init(bar.ptr_to([0]), 32))
        T.ptx.fence.mbarrier_init()
        if fault == "cta barrier":
            T.cuda.cta_sync()
        else:
            T.cuda.cluster_sync()
        own = T.cuda.cvta_generic_to_shared(bar.ptr_to([0]))
        T.ptx["mapa.shared::cluster.u32"](peer, own, T.uint32(rank ^ 1))
        T.evaluate(arrive(peer, "shared" if fault == "local arrive" else "shared::cluster"))
        if fault == "waits on the peer's":
            T.cuda.mbarrier_wait(peer, 0)
        elif fault == "waits on its own, mapped":
            T.ptx.mbarrier.wait(T.ptx.map_shared_rank(bar.ptr_to([0]), rank), 0)
        elif fault == "all wait on the leader's":
            T.ptx.mbarrier.wait(T.ptx.map_shared_rank(bar.ptr_to([0]), 0), 0)
        elif fault == "only the leader waits on the leader's" and rank == 0:
            T.cuda.mbarrier_wait(T.cuda.sm100_2sm_leader_smem_addr(bar.ptr_to([0])), 0)
        T.cuda.cluster_sync()

    expect(kernel, rule, "another CTA")
