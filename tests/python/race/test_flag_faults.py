import numpy as np
import pytest
from tvm.script import tirx as T

from support.racing import assert_switch


def ints(*shape):
    return np.zeros(shape, "int32")


@T.inline
def poll(load, flag, value):
    seen = T.local_scalar("int32")
    seen = -1
    while seen < value:
        T.ptx[load](seen, flag)


@T.prim_func
def take_turns(total: T.Buffer((64,), "int32"), turn: T.Buffer((1,), "int32"), broken: T.int32):
    T.device_entry()
    cta = T.cta_id([4])
    tx = T.thread_id([64])
    if tx == 0:
        poll("ld.relaxed.gpu.global.s32", turn.ptr_to([0]), cta)
        if broken == 3:
            T.ptx.fence("acq_rel", "cta")
        elif broken != 2:
            T.ptx.fence("acq_rel", "gpu")
    T.cuda.cta_sync()
    total[tx] = total[tx] + cta
    if broken != 4:
        T.cuda.cta_sync()
    if tx == 0:
        if broken == 1:
            T.ptx["st.relaxed.gpu.global.s32"](turn.ptr_to([0]), cta + 1)
        else:
            T.ptx["st.release.gpu.global.s32"](turn.ptr_to([0]), cta + 1)


@pytest.mark.parametrize(
    "fault, text",
    [
        (1, "no release of scope .gpu"),
        (2, "no acquire of scope .gpu"),
        (3, "no acquire of scope .gpu"),
        (4, "total["),
    ],
    ids=["no release", "no acquire", "an acquire of CTA scope", "no barrier before the release"],
)
def test_a_turn_is_released_and_acquired(fault, text):
    expected = {"rule": "data-race", "text": text, "on": "total[tx]"}
    assert_switch(take_turns, ints(64), ints(1), fault=fault, **expected)


@pytest.mark.parametrize("fault", [1, 2], ids=["the release", "the fence before a relaxed store"])
def test_gpus_synchronize_with_system_scope(fault):
    @T.prim_func
    def send(data: T.Buffer((1,), "int32"), flag: T.Buffer((1,), "int32"), broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        data[0] = 7
        if broken == 0:
            T.ptx["st.release.sys.global.s32"](flag.ptr_to([0]), 1)
        elif broken == 1:
            T.ptx["st.release.gpu.global.s32"](flag.ptr_to([0]), 1)
        else:
            T.ptx.fence("acq_rel", "gpu")
            T.ptx["st.relaxed.sys.global.s32"](flag.ptr_to([0]), 1)

    @T.prim_func
    def receive(data: T.Buffer((1,), "int32"), flag: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        poll("ld.acquire.sys.global.s32", flag.ptr_to([0]), 1)
        data[0] = data[0] + 1

    def program(machine, data, flag, broken):
        machine.launch(send, data, flag, broken, gpu=0)
        machine.launch(receive, data, flag, gpu=1)

    expected = {"rule": "narrow-scope", "text": ".sys"}
    assert_switch(program, ints(1), ints(1), gpus=2, fault=fault, **expected)


@T.prim_func
def count_rounds(count: T.Buffer((1,), "int32"), broken: T.int32):
    T.device_entry()
    T.cta_id([3])
    T.thread_id([32])
    for k in range(2):
        T.ptx.semaphore.signal(count.ptr_to([0]))
        if broken == 0:
            T.ptx.semaphore.wait(count.ptr_to([0]), 3 * k + 3, cmp="ge")
        else:
            T.ptx.semaphore.wait(count.ptr_to([0]), 3 * k + 3, cmp="eq")


def test_a_wait_for_equality_cannot_be_overtaken():
    assert_switch(count_rounds, ints(1), rule="deadlock", text="count, which stays at 4", on='"eq"')


def test_a_wait_that_could_have_been_overtaken_is_reported():
    @T.prim_func
    def kernel(stage: T.Buffer((2,), "int32"), broken: T.int32):
        T.device_entry()
        cta = T.cta_id([3])
        T.thread_id([32])
        if cta == 0:
            T.ptx.semaphore.release(stage.ptr_to([0]), 1)
            T.ptx.semaphore.wait(stage.ptr_to([1]), 2 - broken, cmp="ge")
            T.ptx.semaphore.release(stage.ptr_to([0]), 2)
        else:
            T.ptx.semaphore.wait(stage.ptr_to([0]), 1)
            if cta == 1 or broken == 0:
                T.ptx.semaphore.signal(stage.ptr_to([1]))

    assert_switch(kernel, ints(2), rule="overtaken-wait", severity="warning", on="[0]), 2)")


def test_a_flag_has_one_size():
    @T.prim_func
    def kernel(flags: T.Buffer((2,), "int32"), broken: T.int32):
        T.device_entry()
        cta = T.cta_id([3])
        T.thread_id([1])
        both = T.local_scalar("uint64")
        if cta < 2:
            T.ptx["st.release.gpu.global.s32"](flags.ptr_to([cta]), 1)
        elif broken == 0:
            poll("ld.acquire.gpu.global.s32", flags.ptr_to([0]), 1)
            poll("ld.acquire.gpu.global.s32", flags.ptr_to([1]), 1)
        else:
            both = T.uint64(0)
            while both != T.uint64(2**32 + 1):
                T.ptx["ld.acquire.gpu.global.u64"](both, flags.ptr_to([0]))

    assert_switch(kernel, ints(2), rule="mixed-size", text="8 and 4 bytes")


@pytest.mark.parametrize(
    "signal, clear, rule, severity",
    [
        ("red.release.sys.global.add.s32", "st.relaxed.sys.global.s32", "lost-signal", "error"),
        ("st.release.sys.global.s32", "st.relaxed.sys.global.s32", "lost-signal", "warning"),
        ("st.release.sys.global.s32", "st.global.s32", "data-race", "error"),
    ],
)
def test_a_flag_is_cleared_before_the_peer_can_signal(signal, clear, rule, severity):
    @T.prim_func
    def kernel(flags: T.Buffer((2, 2), "int32"), rank: T.int32, broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        T.ptx[clear](flags.ptr_to([rank, 0]), 0)
        if broken == 0:
            T.ptx["st.release.sys.global.s32"](flags.ptr_to([1 - rank, 1]), 1)
            poll("ld.acquire.sys.global.s32", flags.ptr_to([rank, 1]), 1)
        T.ptx[signal](flags.ptr_to([1 - rank, 0]), 1)
        poll("ld.acquire.sys.global.s32", flags.ptr_to([rank, 0]), 1)

    def program(machine, flags, broken):
        for rank in range(2):
            machine.launch(kernel, flags, rank, broken, gpu=rank)

    assert_switch(program, ints(2, 2), gpus=2, rule=rule, severity=severity, text="flags")


def test_a_non_coherent_load_reads_what_the_launch_does_not_write():
    @T.prim_func
    def kernel(data: T.Buffer((64,), "int32"), out: T.Buffer((64,), "int32"), broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([64])
        value = T.local_scalar("int32")
        data[tx] = tx
        T.cuda.cta_sync()
        if broken == 0:
            T.ptx["ld.global.s32"](value, data.ptr_to([63 - tx]))
        else:
            T.ptx["ld.global.nc.s32"](value, data.ptr_to([63 - tx]))
        out[tx] = value

    assert_switch(kernel, ints(64), ints(64), rule="non-coherent-load", text="data", on=".nc")


def test_shared_memory_is_written_before_it_is_read():
    @T.prim_func
    def kernel(out: T.Buffer((32,), "int32"), broken: T.int32):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([32])
        tile = T.alloc_buffer((32,), "int32", scope="shared")
        if tx < 32 - broken:
            tile[tx] = -1
        T.cuda.cta_sync()
        out[tx] = tile[31 - tx]

    assert_switch(kernel, ints(32), rule="poison-read", severity="warning", text="[31]")


def test_a_multicast_address_reads_what_an_alias_fence_covers():
    @T.prim_func
    def kernel(
        own: T.Buffer((2,), "int32"),
        every: T.Buffer((2,), "int32"),
        out: T.Buffer((1,), "int32"),
        broken: T.int32,
    ):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        total = T.alloc_buffer((1,), "int32", scope="local")
        own[0] = 5
        T.ptx.multimem.red(every.ptr_to([1]), 1, sem="release")
        poll("ld.acquire.sys.global.s32", own.ptr_to([1]), 2)
        if broken == 0:
            T.ptx["fence.proxy.alias"]()
        T.ptx.multimem.ld_reduce(total, every.ptr_to([0]))
        out[0] = total[0]

    def program(machine, broken):
        replicas = [ints(2), ints(2)]
        every = machine.multicast(replicas)
        for rank in range(2):
            machine.launch(kernel, replicas[rank], every, ints(1), broken, gpu=rank)

    assert_switch(program, gpus=2, rule="alias-fence", severity="warning", on="ld_reduce")
