import pytest
from tvm.script import tirx as T

from support.checking import expect


@pytest.mark.parametrize(
    "loop, rule",
    [
        ("in the condition", "plain-spin"),
        ("in shared memory", "plain-spin"),
        ("through a local", "plain-spin"),
        ("with a break", "plain-spin"),
        ("ld.global.b32", "plain-spin"),
        ("ld.volatile.global.b32", None),
        ("ld.acquire.gpu.global.b32", None),
        ("a search", None),
        ("a chase", None),
        ("its own counter", None),
        ("with a barrier", None),
        ("a semaphore", None),
    ],
)
def test_a_loop_does_not_wait_on_a_plain_load(loop, rule):
    @T.prim_func
    def kernel(flags: T.Buffer((64,), "int32")):
        T.device_entry()
        bx = T.cta_id([8])
        T.thread_id([32])
        near = T.shared_scalar("int32")
        seen: T.int32 = 0
        if loop == "in the condition":
            while flags[bx] == 0:
                T.cuda.nano_sleep(20)
        if loop == "in shared memory":
            while near != bx:
                pass
        if loop == "through a local":
            while seen == 0:
                seen = flags[0]
        if loop == "with a break":
            while True:
                if flags[0] > bx:
                    break
        if loop.startswith("ld."):
            while seen == 0:
                T.ptx[loop](seen, flags.ptr_to([0]))
        if loop == "a search":
            while flags[seen] == 0:
                seen = seen + 1
        if loop == "a chase":
            while seen >= 0:
                seen = flags[seen]
        if loop == "its own counter":
            while flags[bx] < 9:
                flags[bx] = flags[bx] + 1
        if loop == "with a barrier":
            while near == 0:
                T.cuda.cta_sync()
        if loop == "a semaphore":
            T.ptx.semaphore.wait(flags.ptr_to([0]), 1)

    expect(kernel, rule, "spins on a plain load of", on="while")


@pytest.mark.parametrize(
    "index, miss",
    [
        (lambda tx, i, n: 4 * tx + 128 * i, None),
        (lambda tx, i, n: n, None),
        (lambda tx, i, n: 4 * tx + n + 1, None),
        (lambda tx, i, n: 1, 4),
        (lambda tx, i, n: 2 * tx, 8),
        (lambda tx, i, n: 4 * n + 3, 12),
        (lambda tx, i, n: 4 * tx + 2 * i, 8),
    ],
)
def test_a_vector_is_aligned_to_its_size(index, miss):
    @T.prim_func
    def kernel(data: T.Buffer((4096,), "float32"), n: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([32])
        v = T.alloc_local((4,), "float32")
        for i in range(4):
            T.ptx["ld.global.v4.f32"](v[0], v[1], v[2], v[3], data.ptr_to([index(tx, i, n)]))

    expect(kernel, miss and "misaligned-access", f"16 bytes, but one in data is {miss} bytes past")


@pytest.mark.parametrize("align, rule", [(16, None), (4, "misaligned-access")])
def test_a_views_own_offset_counts(align, rule):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([32])
        pool = T.SMEMPool()
        pool.alloc((1,), "uint32")
        rows = pool.alloc((32, 8), "float16", align=align)
        pool.commit()
        v = T.alloc_local((8,), "float16")
        T.ptx.ld_bypass(v, rows.ptr_to([tx, 0]))

    expect(kernel, rule, "in rows is 4 bytes past", on="ld_bypass")


@pytest.mark.parametrize("spelling", ["loop", "vstore"])
@pytest.mark.parametrize("stride, rule", [(8, None), (6, "misaligned-access")])
def test_tvm_stores_a_vector_whole_wherever_it_lies(spelling, stride, rule):
    @T.prim_func
    def kernel(data: T.Buffer((4096,), "float32")):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([32])
        if spelling == "loop":
            for i in T.vectorized(4):
                data[stride * tx + i] = 0.0
        else:
            data.vstore([stride * tx], T.Broadcast(T.float32(0), 4))

    expect(kernel, rule, "16 bytes, but one in data is 8 bytes past")
