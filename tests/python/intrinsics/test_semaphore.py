"""The semaphore under contention: in the simulator, and on a GPU where there is one."""

import numpy as np
import pytest
from tvm.script import tirx as T

from tirx_sync import SyncError, sim

pytestmark = pytest.mark.device_arch("sm_90")

BLOCK = (8, 4, 4)
# Each group, with the range of the block's threads that make it up.
GROUPS = {
    "thread": ("thread", 77, 78),
    "warp": ("warp", 32, 64),
    "cta": ("cta", 0, 128),
    "named": ((5, 64), 32, 96),
}
every_group = pytest.mark.parametrize(("group", "first", "end"), GROUPS.values(), ids=GROUPS)


def size(device):
    """CTAs, all of which can be resident, and rounds."""
    return (3, 3) if device.simulated else (100, 200)


@every_group
@pytest.mark.parametrize(("cmp", "dtype"), [("eq", "int32"), ("ge", "uint32"), ("ge", "uint64")])
def test_a_turn_carries_the_groups_writes_across_a_wrap(device, group, first, end, cmp, dtype):
    ctas, rounds = size(device)

    @T.prim_func
    def kernel(sem: T.Buffer((2,), dtype), data: T.Buffer((2, end - first), "uint32")):
        T.device_entry()
        cta = T.cta_id([ctas])
        x, y, z = T.thread_id(BLOCK)
        i: T.let = (z * 4 + y) * 8 + x - first
        if i >= 0 and i < end - first:
            for r in range(rounds):
                step: T.let = r * ctas + cta
                turn: T.let = sem[1] + T.cast(step, dtype)
                T.ptx.semaphore.wait(sem.ptr_to([0]), turn, cmp=cmp, group=group)
                theirs: T.let = data[step % 2, (i + 33) % (end - first)]
                data[1 - step % 2, i] = theirs * T.uint32(3) + T.cast(step, "uint32")
                T.ptx.semaphore.release(sem.ptr_to([0]), turn + T.cast(1, dtype), group=group)

    sem = np.full(2, np.iinfo(dtype).max - 3, dtype)
    data = np.tile(np.arange(end - first, dtype="uint32"), (2, 1))
    expected = data[0].copy()
    for step in range(ctas * rounds):
        expected = np.roll(expected, -33) * np.uint32(3) + np.uint32(step)
    device.run(kernel, sem, data)
    np.testing.assert_array_equal(data[ctas * rounds % 2], expected)
    assert sem[0] == np.iinfo(dtype).min + ctas * rounds - 4


@pytest.mark.parametrize("name", ["warp", "cta", "named"])
@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
def test_a_wait_is_for_the_leaders_word_and_value(name, dtype):
    group, first, end = GROUPS[name]
    leader = -first % (end - first) + first

    @T.prim_func
    def ticket_lock(words: T.Buffer((3,), dtype), total: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([3])
        tid = T.thread_id([128])
        ticket = T.alloc_local((1,), dtype)
        ticket[0] = T.cast(0, dtype)
        if tid >= first and tid < end:
            if tid == leader:
                T.ptx.atom(ticket[0], words.ptr_to([0]), 1)
            turn = T.meta_var(words.ptr_to([T.Select(tid % 2 == 0, 1, 2)]))
            T.ptx.semaphore.wait(turn, ticket[0], group=group)
            if tid == first + 5:
                total[0] += 1
            T.ptx.semaphore.release(turn, ticket[0] + T.cast(1, dtype), group=group)

    words, total = np.array([0, 0, 9], dtype), np.zeros(1, "int32")
    sim.run(ticket_lock, words, total, arch="sm_90a")
    assert (total[0], *words) == (3, 3, 3, 9)


def fan_in(ctas, group="cta", first=0, end=128, sem="acquire"):
    @T.prim_func
    def kernel(count: T.Buffer((1,), "int32"), data: T.Buffer((ctas, 128), "int32")):
        T.device_entry()
        cta = T.cta_id([ctas])
        tid = T.thread_id([128])
        if tid >= first and tid < end:
            if cta > 0:
                data[cta, first + end - 1 - tid] = cta * tid
                T.ptx.semaphore.signal(count.ptr_to([0]), 2, group=group)
            else:
                T.ptx.semaphore.wait_and_reset(
                    count.ptr_to([0]), 2 * ctas - 2, sem=sem, group=group
                )
                for other in range(1, ctas):
                    data[0, tid] += data[other, tid]

    return kernel, np.zeros(1, "int32"), np.zeros((ctas, 128), "int32")


@every_group
def test_signals_add_up_and_the_reset_allows_a_relaunch(device, group, first, end):
    ctas, _ = size(device)
    kernel, count, data = fan_in(ctas, group, first, end)
    device.run(kernel, count, data)
    device.run(kernel, count, data)
    expected = np.arange(first, end)[::-1] * ctas * (ctas - 1)
    np.testing.assert_array_equal(data[0, first:end], expected)
    assert count[0] == 0


def test_a_relaxed_wait_guards_no_data():
    with pytest.raises(SyncError, match="data-race"):
        sim.run(*fan_in(2, sem="relaxed"), arch="sm_90a")


@every_group
@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_acquire_gives_the_whole_group_one_value(device, group, first, end, dtype):
    ctas, rounds = size(device)

    @T.prim_func
    def kernel(sem: T.Buffer((1,), dtype), seen: T.Buffer((ctas, rounds, end - first), dtype)):
        T.device_entry()
        cta = T.cta_id([ctas])
        x, y, z = T.thread_id(BLOCK)
        i: T.let = (z * 4 + y) * 8 + x - first
        value = T.local_scalar(dtype)
        if i >= 0 and i < end - first:
            for r in range(rounds):
                T.ptx.red(sem.ptr_to([0]), 1)
                T.ptx.semaphore.acquire(value, sem.ptr_to([0]), group=group)
                seen[cta, r, i] = value

    start = np.iinfo(dtype).max // 2
    sem, seen = np.full(1, start, dtype), np.zeros((ctas, rounds, end - first), dtype)
    device.run(kernel, sem, seen)
    assert (seen == seen[..., :1]).all()
    assert (seen[:, 1:] > seen[:, :-1]).all()
    assert start < seen.min() <= seen.max() <= sem[0]
