"""The rows of docs/porting.md that no protocol's own tests cover."""

import re
from pathlib import Path

import ml_dtypes  # noqa: F401  Gives NumPy the names of bfloat16 and the fp8 types.
import numpy as np
import pytest
from tvm.script import tirx as T

from tirx_sync import MBarriers, sim
from tirx_sync.testing import assert_ptx

pytestmark = pytest.mark.device_arch("sm_90")

ROOT = Path(__file__).parents[3]


def test_every_section_names_tests_that_exist():
    _, *sections = (ROOT / "docs" / "porting.md").read_text().split("\n## ")
    assert sections
    for section in sections:
        names = re.findall(r"`(test_\w+\.py)`", section)
        assert names and all(Path(__file__).with_name(name).exists() for name in names), section


def test_atomic_add_hands_out_each_ticket_once(device):
    @T.prim_func
    def kernel(counter: T.Buffer((1,), "int32"), tickets: T.Buffer((3, 32), "int32")):
        T.device_entry()
        cta = T.cta_id([3])
        tid = T.thread_id([32])
        old = T.local_scalar("int32")
        T.ptx.atom(old, counter.ptr_to([0]), 1, scope="sys")
        tickets[cta, tid] = old

    tickets = np.zeros((3, 32), np.int32)
    device.run(kernel, np.zeros(1, np.int32), tickets)
    assert sorted(tickets.ravel()) == list(range(96))
    assert_ptx(kernel, device.arch, in_order=["atom.relaxed.sys.global.add"])


def test_a_flag_guards_a_bypassing_load(device):
    @T.prim_func
    def kernel(flag: T.Buffer((1,), "int32"), data: T.Buffer((2, 4), "float32")):
        T.device_entry()
        cta = T.cta_id([2])
        T.thread_id([1])
        if cta == 0:
            for i in range(4):
                data[0, i] = T.float32(i + 1)
            T.ptx.red(flag.ptr_to([0]), 1, sem="release", scope="sys")
        else:
            T.ptx.semaphore.wait_and_reset(flag, 1, 7, sem="relaxed", scope="sys", group="thread")
            T.ptx.fence("acq_rel", "sys")
            fragment = T.alloc_local([4], "float32")
            T.ptx.ld_bypass(fragment, data.ptr_to([0, 0]))
            for i in T.unroll(4):
                data[1, i] = fragment[i]

    flag, data = np.zeros(1, np.int32), np.zeros((2, 4), np.float32)
    device.run(kernel, flag, data)
    assert (flag[0], data[1].tolist()) == (7, [1, 2, 3, 4])
    expected = [
        "red.release.sys.global.add",
        "atom.relaxed.sys.global.cas",
        "ld.volatile.global.v4",
    ]
    assert_ptx(kernel, device.arch, count=dict.fromkeys(expected[::2], 1), in_order=expected[1:])


@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        ("float16", "add.acc::f32.v4.f16x2"),
        ("bfloat16", "add.acc::f32.v4.bf16x2"),
        ("float32", "add.v4.f32"),
        ("float8_e4m3fn", "add.acc::f16.v4.e4m3x4"),
        ("float8_e5m2", "add.acc::f16.v4.e5m2x4"),
    ],
)
def test_multimem_reaches_every_gpu(dtype, form):
    count = 16 // np.dtype(dtype).itemsize

    @T.prim_func
    def kernel(data: T.Buffer((2, count), dtype), flag: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        fragment = T.alloc_local([count], dtype)
        T.ptx.multimem.ld_reduce(fragment, data.ptr_to([0, 0]), sem="weak")
        T.ptx.multimem.st(data.ptr_to([1, 0]), fragment, sem="weak")
        T.ptx.multimem.red(flag.ptr_to([0]), 1, sem="release", scope="sys")

    parts = np.random.default_rng(0).integers(-2, 3, (3, 2, count))
    data, flags = list(parts.astype(dtype)), list(np.zeros((3, 1), np.int32))
    machine = sim.Machine(gpus=3)
    machine.launch(kernel, machine.multicast(data), machine.multicast(flags))
    machine.synchronize()
    for gpu in range(3):
        assert data[gpu][1].astype(int).tolist() == parts[:, 0].sum(0).tolist()
        assert flags[gpu][0] == 1
    expected = [f"ld_reduce.weak.global.{form}", "multimem.st.weak", "multimem.red.release.sys"]
    assert_ptx(kernel, "sm_100a", in_order=expected)


def test_one_thread_arrives_for_the_cluster(device):
    @T.prim_func
    def kernel(data: T.Buffer((5, 64), "int32")):
        T.device_entry()
        rank = T.cta_id_in_cluster([4])
        T.cta_id([4])
        tid = T.thread_id([64])
        bar = MBarriers(count=2, scope="cluster")
        bar.init()
        if rank == 0:
            data[4, tid] = tid
        T.cuda.cta_sync()
        for target in range(4):
            bar.arrive(2, rank=target, pred=rank == 0 and tid == 0)
        bar.wait(0)
        data[rank, tid] = data[4, 63 - tid]

    data = np.zeros((5, 64), np.int32)
    device.run(kernel, data)
    np.testing.assert_array_equal(data[:4], np.tile(np.arange(64)[::-1], (4, 1)))


def test_ctas_take_turns_on_a_semaphore(device):
    @T.prim_func
    def kernel(lock: T.Buffer((1,), "int32"), row: T.Buffer((64,), "int32")):
        T.device_entry()
        cta = T.cta_id([4])
        tid = T.thread_id([64])
        state = T.local_scalar("int32")
        T.ptx.semaphore.acquire(state, lock)
        if state != cta:
            T.ptx.semaphore.wait(lock, cta)
        row[(tid + 32 * cta) % 64] = row[(tid + 32 * cta) % 64] * 10 + cta + 1
        T.ptx.semaphore.release(lock, (cta + 1) % 4)

    lock, row = np.zeros(1, np.int32), np.zeros(64, np.int32)
    device.run(kernel, lock, row)
    assert (lock[0], row.tolist()) == (0, [1234] * 64)


def test_ctas_count_arrivals_on_flags(device):
    @T.prim_func
    def kernel(flags: T.Buffer((65,), "int32"), data: T.Buffer((6, 64), "int32")):
        T.device_entry()
        cta = T.cta_id([6])
        tid = T.thread_id([64])
        if cta < 3:
            data[cta, tid] = cta * 100 + tid
            T.ptx.semaphore.signal(flags.ptr_to([0]), 2)
            T.cuda.cta_sync()
            T.ptx.red(flags.ptr_to([1 + tid]), 1, sem="release", pred=tid < 2)
        else:
            if cta == 3:
                T.ptx.semaphore.wait(flags.ptr_to([0]), 5, cmp="ge")
            elif cta == 4:
                T.ptx.semaphore.wait(flags.ptr_to([1]), 3)
            else:
                T.ptx.semaphore.wait_and_reset(flags.ptr_to([2]), 3)
            data[cta, tid] = data[0, 63 - tid] + data[1, 63 - tid] + data[2, 63 - tid]

    flags, data = np.zeros(65, np.int32), np.zeros((6, 64), np.int32)
    device.run(kernel, flags, data)
    assert flags[:4].tolist() == [6, 3, 0, 0]
    np.testing.assert_array_equal(data[3:], np.tile(300 + 3 * np.arange(64)[::-1], (3, 1)))
