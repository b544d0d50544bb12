import pytest
from tvm.script import tirx as T

from support.checking import expect


@pytest.mark.parametrize(
    "test, text",
    [
        (lambda bx, tx, n, data: tx < 128, None),
        (lambda bx, tx, n, data: bx < n, None),
        (lambda bx, tx, n, data: data[bx] > 0, None),
        (lambda bx, tx, n, data: bx * 128 + tx < n * 128, None),
        (lambda bx, tx, n, data: T.cuda.clock64() > 0, None),
        (lambda bx, tx, n, data: tx < 64, "by warps 0-1 but not warps 2-3"),
        (lambda bx, tx, n, data: tx % 2 == 0, "needs whole warps"),
        (lambda bx, tx, n, data: (tx < 64) & (n > 0), "by warps 0-1"),
        (lambda bx, tx, n, data: bx * 128 + tx < n, "when n is 1"),
        (lambda bx, tx, n, data: data[tx] > 0, "an element of data differs"),
    ],
)
def test_all_threads_agree_on_the_condition_around_a_cta_barrier(test, text):
    @T.prim_func
    def kernel(data: T.Buffer((128,), "int32"), n: T.int32):
        T.device_entry()
        bx = T.cta_id([8])
        tx = T.thread_id([128])
        if test(bx, tx, n, data):
            T.cuda.cta_sync()

    expect(kernel, text and "divergent-barrier", text, on="cta_sync")


@pytest.mark.parametrize(
    "shape, text",
    [
        ("one in each role", None),
        ("one on each side of a runtime test", None),
        ("after a return", None),
        ("after a runtime return", None),
        ("after a return in some CTAs", None),
        ("a loop of n trips", None),
        ("two in one role", "warp 0 pass 2 CTA barriers"),
        ("a loop of tx trips", "needs whole warps"),
        ("a strided loop", "when n is 1"),
        ("a strided while loop", "when n is 1"),
        ("after a continue", "but not warp 0"),
    ],
)
def test_all_threads_pass_as_many_cta_barriers(shape, text):
    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([128])
        if shape in ["one in each role", "two in one role"]:
            if tx < 32:
                T.cuda.cta_sync()
                if shape == "two in one role":
                    T.ptx.bar.sync(0)
            else:
                T.ptx.bar.sync(0)
        if shape == "one on each side of a runtime test":
            if tx // 32 < n:
                T.cuda.cta_sync()
            else:
                T.cuda.cta_sync()
        if (shape == "after a return" and tx >= 64) or (
            shape == "after a runtime return" and tx >= n
        ):
            return 0
        for _ in range({"a loop of n trips": n, "a loop of tx trips": tx}.get(shape, 1)):
            if shape == "after a continue" and tx < 32:
                continue
            T.cuda.cta_sync()
        if shape == "after a return in some CTAs" and n > 0:
            if tx >= 64:
                return 0
            T.cuda.cta_sync()
        if shape == "a strided loop":
            for _ in range(tx, n, 128):
                T.cuda.cta_sync()
        if shape == "a strided while loop":
            i: T.int32 = tx
            while i < n:
                T.cuda.cta_sync()
                i = i + 128

    expect(kernel, text and "divergent-barrier", text)


@pytest.mark.parametrize(
    "barrier, count, arrivers, rule, text",
    [
        (1, 128, 0, None, ""),
        (1, 192, 64, None, ""),
        (1, 100, 0, "named-barrier-count", "100 threads, which is not a number of warps"),
        (1, 0, 0, "named-barrier-count", "0 threads"),
        (1, 192, 32, "named-barrier-count", "waits for 192 threads, but only 160"),
        (1, 288, 0, "named-barrier-count", "but only 128 reach it"),
        (1, 96, 0, "named-barrier-count", "counts 96 threads, but 128 run it"),
        (16, 128, 0, "named-barrier-id", "id 16"),
    ],
)
def test_a_named_barrier_counts_the_warps_that_reach_it(barrier, count, arrivers, rule, text):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([256])
        if tx < 128:
            T.ptx["bar.sync"](T.uint32(barrier), T.uint32(count))
        elif tx < 128 + arrivers:
            T.ptx["bar.arrive"](T.uint32(barrier), T.uint32(count))

    expect(kernel, rule, text, on="bar.sync")


@pytest.mark.parametrize("count, rule", [(128, None), (256, "named-barrier-count")])
def test_each_id_counts_its_own_threads(count, rule):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        group = T.warpgroup_id([2])
        T.thread_id_in_wg([128])
        T.ptx["bar.sync"](T.uint32(group + 1), T.uint32(count))

    expect(kernel, rule, "only 128 reach it")


@pytest.mark.parametrize("arrives, rule", [(True, None), (False, "named-barrier-count")])
def test_a_warp_that_arrives_and_then_syncs_counts_twice(arrives, rule):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([128])
        if arrives and tx < 32:
            T.ptx.bar.arrive(1, 160)
        T.ptx.bar.sync(1, 160)

    expect(kernel, rule)
