import pytest
from tvm.script import tirx as T

from support.checking import alloc, arrive, dealloc, expect, init, relinquish


@pytest.mark.parametrize("columns", [32, 512, 16, 96, 1024])
def test_a_column_count_is_a_power_of_two_from_32_to_512(columns):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        slot = T.shared_scalar("uint32")
        half: T.int32 = columns // 2
        T.evaluate(alloc(slot, 2 * half))
        T.evaluate(dealloc(slot, 2 * half))

    expect(kernel, None if columns in (32, 512) else "tmem-columns", f"take {columns} columns")


@pytest.mark.parametrize(
    "guard, rule, text",
    [
        (lambda tx, warp, n: warp == 2, None, ""),
        (lambda tx, warp, n: tx >> 5 == 1, None, ""),
        (lambda tx, warp, n: T.cuda.thread_rank() < 32, None, ""),
        (lambda tx, warp, n: warp == n, None, ""),
        (lambda tx, warp, n: tx == 0, "tmem-partial-warp", "only thread 0"),
        (lambda tx, warp, n: tx < 16, "tmem-partial-warp", "only threads 0-15"),
        (lambda tx, warp, n: (warp == 0) & (T.cuda.elect_sync() != 0), "tmem-partial-warp", ""),
        (lambda tx, warp, n: tx >= 0, "tmem-every-warp", "warps 0-3 each"),
        (lambda tx, warp, n: warp % 2 == 0, "tmem-every-warp", "warps 0, 2 each"),
        (lambda tx, warp, n: n > 0, "tmem-every-warp", "warps 0-3 each"),
    ],
)
def test_one_whole_warp_allocates(guard, rule, text):
    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([1])
        warp = T.warp_id([4])
        tx = T.thread_id([128])
        slot = T.shared_scalar("uint32")
        chosen: T.bool = guard(tx, warp, n)
        if chosen:
            T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=64)
        T.cuda.cta_sync()
        if chosen:
            T.ptx.tcgen05.dealloc(slot, n_cols=64)

    expect(kernel, rule, text, on="tcgen05.alloc")


@pytest.mark.parametrize(
    "groups, cluster, rule",
    [
        ((1, 1), 1, None),
        ((2, 2), 2, None),
        ((2, 2), 4, None),
        ((2, 1), 2, "cta-group-mixed"),
        ((2, 2), 1, "cta-pair-cluster"),
        ((2, 2), 3, "cta-pair-cluster"),
    ],
)
def test_a_kernel_has_one_cta_group_and_a_cluster_to_match(groups, cluster, rule):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([12])
        T.cta_id_in_cluster([cluster])
        T.thread_id([32])
        slot = T.shared_scalar("uint32")
        T.evaluate(alloc(slot, group=groups[0]))
        T.evaluate(relinquish(groups[1]))
        T.evaluate(dealloc(slot, group=groups[0]))

    expect(kernel, rule)


@pytest.mark.parametrize(
    "barrier, rule",
    [
        ("cta", None),
        ("named, of all", None),
        ("mbarrier", None),
        ("none", "tmem-free-under-access"),
        ("fence", "tmem-free-under-access"),
        ("warp", "tmem-free-under-access"),
        ("named, of the others", "tmem-free-under-access"),
        ("before the wait", "tmem-free-under-access"),
        ("in a loop", "tmem-free-under-access"),
        ("none after alloc", "tmem-address-race"),
    ],
)
def test_barriers_stand_between_alloc_access_and_free(barrier, rule):
    @T.prim_func
    def kernel(out: T.Buffer((128,), "float32"), n: T.int32):
        T.device_entry()
        T.cta_id([1])
        warp = T.warp_id([4])
        tx = T.thread_id([128])
        slot = T.shared_scalar("uint32")
        done = T.alloc_buffer((1,), "uint64", scope="shared")
        value = T.local_scalar("float32")
        if tx == 0:
            T.evaluate(init(done.ptr_to([0]), 128))
        if warp == 0:
            T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=64)
        if barrier != "none after alloc":
            T.cuda.cta_sync()
        T.ptx.tcgen05.ld(slot, value, shape="32x32b", num=1, row=warp * 32, col=0)
        if barrier == "before the wait":
            T.cuda.cta_sync()
        T.ptx.tcgen05.wait.ld()
        out[tx] = value
        if barrier in ["cta", "none after alloc"]:
            T.cuda.cta_sync()
        if barrier == "named, of all":
            T.cuda.warpgroup_sync(1)
        if barrier == "named, of the others" and warp > 0:
            T.ptx.bar.sync(1, 96)
        if barrier == "fence":
            T.cuda.thread_fence()
        if barrier == "warp":
            T.cuda.warp_sync()
        if barrier == "mbarrier":
            T.evaluate(arrive(done.ptr_to([0])))
            T.cuda.mbarrier_wait(done.ptr_to([0]), 0)
        if barrier == "in a loop":
            for _ in range(n):
                T.cuda.cta_sync()
        if warp == 0:
            T.ptx.tcgen05.dealloc(slot, n_cols=64)

    expect(kernel, rule, "warps 1-3", on="dealloc" if rule != "tmem-address-race" else ".ld(")


@pytest.mark.parametrize("handshake", [True, False])
def test_a_role_that_frees_hears_from_a_later_role_that_reads(handshake):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        warp = T.warp_id([5])
        T.lane_id([32])
        slot = T.shared_scalar("uint32")
        value = T.local_scalar("float32")
        if warp == 4:
            T.evaluate(alloc(slot))
            T.cuda.cta_sync()
            if handshake:
                T.ptx.bar.sync(1, 160)
            T.evaluate(dealloc(slot))
        else:
            T.cuda.cta_sync()
            T.ptx.tcgen05.ld(slot, value, shape="32x32b", num=1, row=warp * 32, col=0)
            T.ptx.tcgen05.wait.ld()
            if handshake:
                T.ptx.bar.arrive(1, 160)

    expect(kernel, None if handshake else "tmem-free-under-access", "warps 0-3", on="dealloc")


@pytest.mark.parametrize("cluster_barrier", [True, False])
def test_a_pair_frees_after_both_have_read(cluster_barrier):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([2])
        T.cta_id_in_cluster([2])
        tx = T.thread_id([128])
        slot = T.shared_scalar("uint32")
        value = T.local_scalar("float32")
        if tx < 32:
            T.evaluate(alloc(slot, group=2))
        T.cuda.cluster_sync()
        T.ptx.tcgen05.ld(slot, value, shape="32x32b", num=1, row=tx // 32 * 32, col=0)
        T.ptx.tcgen05.wait.ld()
        T.cuda.cta_sync()
        if cluster_barrier:
            T.cuda.cluster_sync()
        if tx < 32:
            T.evaluate(dealloc(slot, group=2))

    rule = None if cluster_barrier else "tmem-free-under-access"
    expect(kernel, rule, "the other CTA", severity="warning")
