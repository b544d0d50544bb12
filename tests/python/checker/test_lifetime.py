import pytest
from tvm.script import tirx as T

from support.checking import alloc, dealloc, expect, relinquish


@pytest.mark.parametrize(
    "free, text",
    [
        ("always", None),
        ("on both sides", None),
        ("under tests that cover every n", None),
        ("on the last of 4 trips", None),
        ("in a loop of at least one trip", None),
        ("under a test that cannot be read", None),
        ("never", "64 TMEM columns are not freed before the kernel's end"),
        ("if n > 5", "when n is 0"),
        ("unless n is 77", "when n is 77"),
        ("if a flag is set", "when an element of flags is 0"),
        ("in a for loop", "when n is 0"),
        ("in a while loop", "when n is 0"),
        ("after a return", "before the return on line"),
        ("after a return of its warp", "before the return on line"),
        ("after a return of another warp", None),
        ("by a warp that is not there", "not freed"),
    ],
)
def test_a_block_is_freed_on_every_path(free, text):
    @T.prim_func
    def kernel(flags: T.Buffer((4,), "int32"), n: T.int32):
        T.device_entry()
        T.cta_id([1])
        warp = T.warp_id([4])
        T.lane_id([32])
        slot = T.shared_scalar("uint32")
        if warp == 0:
            T.evaluate(alloc(slot))
        T.cuda.cta_sync()
        if free == "after a return" and n == 3:
            return 0
        if free.startswith("after a return of") and n == 3:
            if warp == int("another" in free):
                return 0
        if warp == (4 if free == "by a warp that is not there" else 0):
            if free in ["always", "by a warp that is not there"] or "return" in free:
                T.evaluate(dealloc(slot))
            if free == "on both sides":
                if n > 5:
                    T.evaluate(dealloc(slot))
                else:
                    T.evaluate(dealloc(slot))
            if free in ["if n > 5", "under tests that cover every n"] and n > 5:
                T.evaluate(dealloc(slot))
            if free == "under tests that cover every n" and 2 * n < 12:
                T.evaluate(dealloc(slot))
            if free == "unless n is 77" and n != 77:
                T.evaluate(dealloc(slot))
            if free == "if a flag is set" and flags[1] != 0:
                T.evaluate(dealloc(slot))
            if free == "under a test that cannot be read" and T.cuda.clock64() > 0:
                T.evaluate(dealloc(slot))
            if free == "on the last of 4 trips":
                for i in range(4):
                    if i == 3:
                        T.evaluate(dealloc(slot))
            if free in ["in a for loop", "in a loop of at least one trip"]:
                for _ in range(T.min(n + (0 if free == "in a for loop" else 1), 1)):
                    T.evaluate(dealloc(slot))
            if free == "in a while loop":
                left: T.int32 = n
                while left > 0:
                    T.evaluate(dealloc(slot))
                    left = 0

    expect(kernel, text and "tmem-leak", text, on="alloc(slot)")


@pytest.mark.parametrize("second, rule", [(1, None), (2, "tmem-leak"), (0, "tmem-double-free")])
def test_conditions_on_alloc_and_free_are_compared_by_meaning(second, rule):
    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([128])
        slot = T.shared_scalar("uint32")
        if tx < 32 and n > 0:
            T.evaluate(alloc(slot))
        T.cuda.cta_sync()
        if n >= second:
            if tx // 32 == 0:
                T.evaluate(dealloc(slot))

    expect(kernel, rule, f"when n is {second // 2}")


def script(*steps):
    """A kernel whose first warp takes these steps: a slot and a count to allocate or to free."""

    def emit(slots):
        for step in steps:
            if step == "relinquish":
                T.evaluate(relinquish())
            else:
                action, slot, columns = step
                T.evaluate(action(slots[slot], columns))

    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([128])
        slots = T.alloc_buffer((4,), "uint32", scope="shared")
        if tx < 32:
            emit(slots)

    return kernel


@pytest.mark.parametrize(
    "steps, rule, text",
    [
        ("+a256 +b128 -a256 -b128", None, ""),
        ("+a256 +b128 -a128 -b256", "tmem-free-size", "128 columns are freed, but"),
        ("+a256 +b256 -a256 +c256 -b256 -c256", None, ""),
        ("+a256 +b256 +c32 -a256 -b256 -c32", "tmem-overflow", "544 TMEM columns"),
        ("+a64 +b64 -a64 -a64 -b64", "tmem-double-free", "already freed"),
        ("+a64 ! -a64", None, ""),
        ("+a64 ! +b64 -a64 -b64", "tmem-alloc-after-relinquish", "comes after"),
        ("+a32 -a32 +a64 -a64", "tmem-growing-size", "64 columns are allocated after 32"),
    ],
)
def test_each_block_is_followed_by_its_slot(steps, rule, text):
    actions = {"+": alloc, "-": dealloc}
    parsed = [
        "relinquish" if step == "!" else (actions[step[0]], "abc".index(step[1]), int(step[2:]))
        for step in steps.split()
    ]
    severity = "warning" if rule == "tmem-growing-size" else "error"
    expect(script(*parsed), rule, text, severity=severity)


@pytest.mark.parametrize(
    "trips, rule", [(4, None), (5, "tmem-overflow"), (None, "tmem-overflow")], ids=str
)
def test_allocations_add_up_over_the_trips_of_a_loop(trips, rule):
    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        slots = T.alloc_buffer((16,), "uint32", scope="shared")
        for i in range(n if trips is None else trips):
            T.evaluate(alloc(slots[i], 128))
        for i in range(n if trips is None else trips):
            T.evaluate(dealloc(slots[i], 128))

    expect(kernel, rule, "640 TMEM columns")


@pytest.mark.parametrize("last_freed", [True, False])
def test_each_trip_may_free_the_block_of_the_trip_before(last_freed):
    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        slot = T.shared_scalar("uint32")
        for i in range(n):
            if i > 0:
                T.evaluate(dealloc(slot, 512))
            T.evaluate(alloc(slot, 512))
        if last_freed and n > 0:
            T.evaluate(dealloc(slot, 512))

    expect(kernel, None if last_freed else "tmem-leak")


@pytest.mark.parametrize("inside", [False, True])
def test_the_permit_is_kept_until_the_last_trip(inside):
    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        slot = T.shared_scalar("uint32")
        for _ in range(n):
            T.ptx.tcgen05.alloc(T.address_of(slot), n_cols=512)
            T.ptx.tcgen05.dealloc(slot, n_cols=512)
            if inside:
                T.ptx.tcgen05.relinquish_alloc_permit()
        T.ptx.tcgen05.relinquish_alloc_permit()

    expect(kernel, "tmem-alloc-after-relinquish" if inside else None, on="tcgen05.alloc")


@pytest.mark.parametrize("columns, rule", [(64, None), (32, "tmem-free-size")])
def test_a_role_may_free_what_a_later_role_allocates(columns, rule):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        warp = T.warp_id([4])
        T.lane_id([32])
        slot = T.shared_scalar("uint32")
        if warp == 0:
            T.ptx.bar.sync(1, 64)
            T.evaluate(relinquish())
            T.evaluate(dealloc(slot, columns))
        elif warp == 1:
            T.evaluate(alloc(slot))
            T.ptx.bar.sync(1, 64)

    expect(kernel, rule, on="dealloc")


@pytest.mark.parametrize("freed", [True, False])
def test_a_tmem_pool_is_followed_and_reported_on_the_users_line(freed):
    @T.prim_func
    def kernel():
        T.device_entry()
        T.cta_id([1])
        T.warp_id([4])
        T.lane_id([32])
        pool = T.SMEMPool()
        tmem = T.TMEMPool(pool, total_cols=128)
        pool.commit()
        tmem.commit()
        T.cuda.cta_sync()
        if freed:
            tmem.dealloc()

    expect(kernel, None if freed else "tmem-leak", "128 TMEM columns", on="tmem.commit()")


@pytest.mark.parametrize("grid, rule", [("n", None), ("n + 1", "tmem-leak")])
def test_a_launched_grid_is_not_empty(grid, rule):
    @T.prim_func
    def kernel(n: T.int32):
        T.device_entry()
        T.cta_id([n if grid == "n" else n + 1])
        T.thread_id([32])
        slot = T.shared_scalar("uint32")
        T.evaluate(alloc(slot))
        if n > 0:
            T.evaluate(dealloc(slot))

    expect(kernel, rule)
