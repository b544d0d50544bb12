"""The edges of the check of extents. What it cannot decide gets a note, and never an error."""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

from support.small_kernels import ints
from tirx_sync import PeerGroup, SyncError, sim

ARCH = "sm_90a"
WORDS = tvm.ir.PointerType(tvm.ir.PrimType("int32"), "global")


@T.prim_func
def blurred(data: T.Buffer((32,), "int32"), loaded: T.int32, copied: T.int32):
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([32])
    pool = T.SMEMPool()
    first = pool.alloc((32,), "int32")
    second = pool.alloc((32,), "int32")
    pool.commit()
    second[tid] = tid
    T.ptx["cp.async.ca.shared.global"](first.ptr_to([tid + copied]), data.ptr_to([tid]), 4)
    T.ptx["cp.async.wait_all"]()
    T.cuda.cta_sync()
    value: T.int32 = first[tid + loaded]
    data[tid] = T.Select(tid < 7, value, tid)


@pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")
def test_an_overrun_that_may_be_no_fault_gets_a_note():
    assert str(sim.run(blurred, ints(32), 0, 0, arch=ARCH)) == "no findings"
    report = sim.run(blurred, ints(32), 0, 32, arch=ARCH, strict=False)
    (note,) = [note for note in report.notes if "extent of first" in note]
    assert "asynchronous copy" in note and "test_extents.py" in note
    assert "out-of-bounds" not in [finding.rule for finding in report.findings]


def test_a_load_overruns_only_in_the_lanes_that_keep_its_value():
    assert str(sim.run(blurred, ints(32), 25, 0, arch=ARCH)) == "no findings"
    with pytest.raises(SyncError, match=r"first\[32\] are outside first"):
        sim.run(blurred, ints(32), 26, 0, arch=ARCH)


@T.prim_func
def sized_at_launch(peers: T.Buffer((1,), "int64"), rank: T.int32, n: T.int32):
    T.device_entry()
    T.cta_id([1])
    T.thread_id([1])
    team = PeerGroup(peers, rank)
    inbox = team.buffer(rank, (n,), "int32", offset=256)
    inbox[0] = rank
    team.barrier()


def test_a_buffer_of_unknown_size_gets_one_note_and_a_protocols_state_none():
    machine = sim.Machine(arch=ARCH)
    peers = np.array([machine.address(ints(256))], "int64")
    for _ in range(2):
        machine.launch(sized_at_launch, peers, 0, 8)
    (note,) = machine.synchronize().notes
    assert "indices into inbox were not checked" in note


@T.prim_func
def nameless(data: T.Buffer((32,), "int32"), n: T.int32):
    T.device_entry()
    T.cta_id([1])
    T.thread_id([1])
    views = T.meta_var([T.decl_buffer((n,), "int32", data=data.data)])
    views[0][0] = 1


def test_the_note_speaks_of_a_buffer_that_has_no_name():
    (note,) = sim.run(nameless, ints(32), 8, arch=ARCH).notes
    assert "indices into an unnamed buffer were" in note


@T.prim_func
def repoint(table: T.Buffer((1,), "uint64"), index: T.int32):
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([2])
    if tid == 0:
        T.ptx["red.global.add.u64"](table.ptr_to([0]), T.uint64(64))
    T.ptx["fence.sc.gpu"]()
    T.cuda.cta_sync()
    row = T.decl_buffer((4,), "int32", data=T.Bind(T.reinterpret(WORDS, table[0])))
    row[index + tid] = 7


def test_a_view_follows_a_table_of_addresses_that_changes_during_the_launch():
    def run(index):
        machine, data = sim.Machine(arch=ARCH), ints(64)
        table = np.array([machine.address(data)], "uint64")
        machine.launch(repoint, table, index)
        machine.synchronize()
        return data

    assert run(2)[18] == 7
    with pytest.raises(SyncError, match=r"row\[4\] are outside"):
        run(3)


@T.prim_func
def by_vectors(data: T.Buffer((32,), "int32"), threads: T.int32):
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([8])
    pool = T.SMEMPool()
    first = pool.alloc((30,), "int32", align=16)
    second = pool.alloc((32,), "int32")
    pool.commit()
    second[tid] = 1
    T.cuda.cta_sync()
    if tid < threads:
        for i in T.vectorized(4):
            first[tid * 4 + i] = data[tid * 4 + i]
    T.cuda.cta_sync()
    data[tid] = second[7 - tid] + first[tid]


def test_a_vector_store_that_runs_off_a_buffers_end_is_an_error():
    assert str(sim.run(by_vectors, ints(32), 7, arch=ARCH)) == "no findings"
    with pytest.raises(SyncError, match=r"8 bytes at first\[30\] are outside first"):
        sim.run(by_vectors, ints(32), 8, arch=ARCH)
