"""Findings name the user's buffers, and hold each index to its buffer's extent."""

import numpy as np
import pytest
from tvm.script import tirx as T

import tirx_sync
from support.small_kernels import errors, ints, launch
from tirx_sync import PeerGroup, sim

ARCH = "sm_90a"


def messages(func, *args, arch=ARCH):
    machine = sim.Machine(arch=arch)
    machine.launch(func, *args)
    return [error.message for error in errors(machine)]


@pytest.mark.parametrize(
    "array, index, text",
    [
        (ints(4, 32), 3 * 32 + 16, "collide_param_0[3, 16]"),
        (np.zeros(8, "int64"), 3, "collide_param_0[1] + 0x4"),
        (ints(4, 32), 4 * 32 + 1, "collide_param_0[4, 1] are outside"),
        (ints(4), -1, "collide_param_0[-1] are outside"),
    ],
)
def test_raw_ptx_has_its_parameters_name_and_the_arrays_index(array, index, text):
    launch(machine := sim.Machine(), "collide", array, index, grid=2)
    assert text in errors(machine)[0].message


def test_each_launch_has_its_own_name_for_an_array():
    machine, data = sim.Machine(), ints(4)
    launch(machine, "bump", data)
    launch(machine, "collide", data, 2, grid=2)
    launch(machine, "copy", data, ints(1))
    (error,) = errors(machine)
    assert "collide_param_0[2]" in error.message


def test_a_part_of_a_placed_array_can_be_given_a_name():
    machine, memory = sim.Machine(2), np.zeros(256, "uint8")
    machine.address(memory, 1, name="symmetric memory")
    machine.address(memory[128:].view("int32").reshape(4, 8), 1, name="inbox")
    launch(machine, "collide", memory, 32 + 9, grid=2)
    (error,) = errors(machine)
    assert "GPU 1's inbox[1, 1]" in error.message and "symmetric" not in error.message


def two_buffers(pooled):
    """``keys`` has the indices of a store, of a load, and of a load beside the neighbour's."""

    @T.prim_func
    def kernel(keys: T.Buffer((3, 32), "int32")):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        pool = T.SMEMPool()
        make = T.meta_var(pool.alloc if pooled else T.alloc_shared)
        part = make((4, 32), "int32")
        rest = make((4, 32), "int32")
        pool.commit()
        for row in range(4):
            part[row, tid] = tid
            rest[row, tid] = row
        T.cuda.cta_sync()
        part[3, keys[0, tid]] = tid
        T.cuda.cta_sync()
        keys[1, tid] = part[3, keys[1, tid]]
        keys[2, tid] = part[3, keys[2, tid]] * rest[keys[0, tid] % 4, tid]

    return kernel


@pytest.fixture(scope="module", params=[False, True], ids=["static", "pooled"])
def indexing(request):
    return two_buffers(request.param)


def in_range():
    return np.tile(np.arange(32, dtype="int32"), (3, 1))


def test_a_race_in_shared_memory_names_the_element(indexing):
    keys = in_range()
    assert messages(indexing, keys.copy()) == []
    keys[0, 5] = 16
    assert "shared part[3, 16] of block" in messages(indexing, keys)[0]


@pytest.mark.parametrize("use, lane", [(0, 5), (1, 5), (2, 5), (2, 0)])
def test_an_index_past_a_shared_buffer_is_an_error_even_in_a_neighbour(indexing, use, lane):
    keys = in_range()
    keys[use, lane] = 34
    (message,) = messages(indexing, keys)
    assert "part[4, 2] are outside part, which has 4 x 32 elements" in message
    assert "shared rest[0, 2]" in message


def test_the_check_does_not_change_what_runs(indexing):
    ptx = tirx_sync.emit(indexing, ARCH).ptx
    plain = sim.run_ptx(ptx, in_range(), grid=1, block=32, smem=1024)
    assert sim.run(indexing, in_range(), arch=ARCH).steps == plain.steps


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_views_aliases_and_what_the_compiler_moves_are_in_bounds(arch):
    @T.prim_func
    def kernel(data: T.Buffer((32,), "float32"), n: T.int32):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        pool = T.SMEMPool()
        a = pool.alloc((2, 32), "float32")
        b = pool.alloc((32,), "float32")
        low = pool.alloc((1,), "float32", align=8)
        high = pool.alloc((1,), "float32")
        pool.move_base_to(0)
        both = pool.alloc((96,), "uint32")
        pool.commit()
        flat = a.view(64)
        row = a.sub[n % 2]
        both[tid + 64] = 0
        flat[tid] = data[tid]
        a[1, tid] = 2
        if tid == 0:
            low[0] = 1  # These two become one vector.
            high[0] = 2
        T.cuda.cta_sync()
        total: T.float32 = a[0, 31 - tid] * 3
        for _ in T.serial(100, unroll=False):
            total = total * total + b[tid]  # This load moves up to the line before the loop.
        total = total + T.if_then_else(tid < n, a[1, tid], b[31 - tid])
        if tid < 2:
            total = total + a[tid, 1]
        else:
            total = total + b[tid - 2]
        data[tid] = total + row[tid] + low[0] + high[0]

    assert messages(kernel, np.zeros(32, "float32"), 7, arch=arch) == []


@pytest.mark.parametrize("shift, stage", [(0, 1), (32, 1), (0, 2)])
def test_a_constant_index_and_a_barriers_stage_are_checked(shift, stage):
    @T.prim_func
    def kernel(data: T.Buffer((32,), "int32")):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        pool = T.SMEMPool()
        full = pool.alloc((2,), "uint64")
        pool.alloc((2,), "uint64")
        first = pool.alloc((32,), "int32")
        second = pool.alloc((32,), "int32")
        pool.commit()
        if tid == 0:
            T.ptx.mbarrier.init(full.ptr_to([data[0] + stage]), 1)
        first[tid] = tid
        second[tid] = tid
        T.cuda.cta_sync()
        data[tid] = first[31 - tid + shift]

    found = [message.partition(" bytes at ")[2][:9] for message in messages(kernel, ints(32))]
    assert found == ["first[63]"] * (shift > 0) + ["full[2] a"] * (stage > 1)


@T.prim_func
def send(peers: T.Buffer((2,), "int64"), rank: T.int32, to: T.int32, index: T.int32):
    T.device_entry()
    T.cta_id([1])
    T.thread_id([1])
    team = PeerGroup(peers, rank)
    inbox = team.buffer(to, (2, 8), "int32", offset=256)
    inbox[1, index] = rank
    team.barrier()


@pytest.mark.parametrize(
    "to, index, text",
    [
        ((1, 0), 7, None),
        ((1, 1), 7, "GPU 1's inbox[1, 7]"),
        ((1, 0), 8, "inbox[2, 0] are outside GPU"),
    ],
)
def test_a_buffer_of_a_peer_group_has_its_name_and_extent(to, index, text):
    machine, memory = sim.Machine(2, arch=ARCH), np.zeros((2, 1024), "uint8")
    peers = np.array([machine.address(memory[gpu], gpu) for gpu in range(2)], "int64")
    for gpu in range(2):
        machine.launch(send, peers, gpu, to[gpu], index, gpu=gpu)
    assert [text in error.message for error in errors(machine)] == ([True] if text else [])
