"""Kernels launched by TVM's host code, on one simulated GPU and on several."""

import inspect

import ml_dtypes
import numpy as np
import pytest
import torch
import tvm
from tvm.script import tirx as T

import tirx_sync
from support.snippet import SEEDS, only, source
from support.stock_kernels import calling, reverse
from tirx_sync import SyncError, sim

COOPERATIVE = ["blockIdx.x", "threadIdx.x", "tirx.use_cooperative_launch"]


@T.prim_func
def scale(a: T.handle, factor: T.float32, shift: T.int64):
    n = T.int32()
    A = T.match_buffer(a, (n,), "bfloat16")
    T.device_entry()
    bx = T.cta_id([T.ceildiv(n, 64)])
    tx = T.thread_id([64])
    if bx * 64 + tx < n:
        A[bx * 64 + tx] = T.Cast("bfloat16", T.Cast("float32", A[bx * 64 + tx]) * factor + shift)


@pytest.mark.device_arch("sm_90")
def test_the_host_code_sizes_the_grid_and_passes_numbers(device):
    for n in 1, 200:
        a = np.arange(n).astype(ml_dtypes.bfloat16)
        device.run(scale, a, 0.5, -3)
        np.testing.assert_array_equal(a.astype(np.float32), np.arange(n) / 2 - 3)


def test_a_number_that_tvm_could_not_pass_on_a_gpu_is_warned_of():
    @T.prim_func
    def store(A: T.Buffer((1,), "uint64"), value: T.uint64):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        A[0] = value

    a = np.zeros(1, "uint64")
    with pytest.warns(tirx_sync.SyncWarning, match="cannot pass this kernel's 64-bit argument 1"):
        sim.run(store, a, 2**40)
    assert a[0] == 2**40


def test_torch_tensors_and_their_views_change_in_place():
    whole = torch.ones(2, 16, dtype=torch.bfloat16, requires_grad=True)
    sim.run(scale, whole[1], np.float32(4), np.int8(1), arch="sm_90")
    assert whole.tolist() == [[1] * 16, [5] * 16]


@pytest.mark.parametrize(
    "args, error, text",
    [
        ((np.zeros(128, "int32"),), TypeError, r"takes 2 arguments \(A, flag\), got 1"),
        ((np.zeros(127, "int32"), np.zeros(1, "uint32")), ValueError, r"A\.shape\[0\]"),
        ((np.zeros(128, "int64"), np.zeros(1, "uint32")), TypeError, r"A\.dtype"),
        ((np.zeros(256, "int32")[::2], np.zeros(1, "uint32")), ValueError, r"A\.strides"),
        ((np.zeros(128, "U1"), np.zeros(1, "uint32")), TypeError, "A holds str"),
        (([0] * 128, np.zeros(1, "uint32")), TypeError, "A must be an array"),
        ((np.zeros(128, "int32"), 3), TypeError, "expected Tensor"),
        ((torch.zeros(128, device="meta"), np.zeros(1, "uint32")), ValueError, "A must be .* CPU"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(args, error, text):
    with pytest.raises(error, match=text):
        sim.run(reverse, *args)


def test_what_is_no_kernel_is_refused():
    with pytest.raises(TypeError, match="PrimFunc or an IRModule"):
        sim.run("kernel")
    with pytest.raises(ValueError, match="one function or a 'main'"):
        sim.run(tvm.IRModule({"a": reverse, "b": scale}))
    with pytest.raises(ValueError, match="sm_90a"):
        sim.run(reverse, arch="hopper")


def test_a_finding_names_the_python_line_the_buffer_and_the_seed():
    @T.prim_func
    def overrun(data: T.Buffer((32,), "int32")):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([32])
        data[tx + 1] = tx

    line = inspect.currentframe().f_lineno - 2
    with pytest.raises(SyncError) as raised:
        sim.run(overrun, np.zeros(32, "int32"), seed=5)
    (finding,) = raised.value.findings
    assert (finding.location.file, finding.location.line, finding.seed) == (__file__, line, 5)
    assert "thread (31, 0, 0)" in finding.message and "data[32]" in finding.message


@pytest.mark.parametrize(
    "statement, rule, text",
    [
        ("assert(*p == 7);", "assertion", "`*p == 7`"),
        ('asm volatile("istypep.texref %0, %1;" :: "r"(1), "l"(p));', "unsupported", "istypep"),
    ],
)
def test_a_fault_keeps_its_findings_through_the_host_code(statement, rule, text):
    with pytest.raises(SyncError) as raised:
        sim.run(calling(statement), np.zeros(1, "int32"), strict=False)
    assert raised.value.findings[0].rule == rule and text in raised.value.findings[0].message


def test_a_kernel_is_compiled_again_under_other_options():
    @T.prim_func
    def waiting(flag: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([32])
        T.ptx.semaphore.wait(flag.ptr_to([0]), 1)

    with pytest.raises(SyncError, match="spinning on flag, which stays at 0"):
        sim.run(waiting, np.zeros(1, "int32"))
    with tirx_sync.options(watchdog_ms=2000), pytest.raises(SyncError, match=r"\[trap\]"):
        sim.run(waiting, np.zeros(1, "int32"))


def test_kernels_run_in_order_around_a_workspace():
    @T.prim_func
    def two_steps(A: T.Buffer((4096,), "int32")):
        staged = T.alloc_buffer((4096,), "int32", scope="global")
        for block in T.thread_binding(128, "blockIdx.x"):
            for thread in T.thread_binding(32, "threadIdx.x"):
                staged[block * 32 + thread] = A[block * 32 + thread]
        for block in T.thread_binding(128, "blockIdx.x"):
            for thread in T.thread_binding(32, "threadIdx.x"):
                A[block * 32 + thread] = staged[4095 - block * 32 - thread]

    a = np.arange(4096, dtype="int32")
    sim.run(two_steps, a)
    np.testing.assert_array_equal(a, np.arange(4096)[::-1])


def test_a_required_block_size_launches_whole_clusters():
    @T.prim_func
    def ranks(A: T.Buffer((4,), "int32")):
        T.device_entry()
        T.attr({"tirx.required_block_size": 1})
        bx = T.cta_id([4])
        rank = T.cta_id_in_cluster([2])
        tx = T.thread_id([32])
        if tx == 0:
            A[bx] = rank + 1

    a = np.zeros(4, "int32")
    sim.run(ranks, a)
    assert ".blocksareclusters" in tirx_sync.emit(ranks, "sm_100a").ptx
    assert a.tolist() == [1, 2, 1, 2]


def test_cooperative_groups_find_their_grid_barrier():
    @T.prim_func
    def rotate(A: T.Buffer((8,), "int32"), B: T.Buffer((8,), "int32")):
        T.func_attr({"tirx.kernel_launch_params": COOPERATIVE})
        T.device_entry()
        bx = T.cta_id([8])
        tx = T.thread_id([64])
        if tx == 63:
            A[bx] = bx
        T.cuda.grid_sync()
        if tx == 0:
            B[bx] = A[(bx + 1) % 8]

    b = np.zeros(8, "int32")
    sim.run(rotate, np.zeros(8, "int32"), b)
    assert b.tolist() == [1, 2, 3, 4, 5, 6, 7, 0]
    with pytest.raises(SyncError, match="cooperative launch of 8 blocks is too large"):
        sim.run(rotate, np.zeros(8, "int32"), b, resident_ctas=4)


# Each GPU adds one to every GPU's counter, then waits for its own to reach the number of GPUs.
MEET = source(
    only(
        "eq %thread, 0",
        """ld.global.u64 %d0, [%memory]; ld.global.u64 %d1, [%memory+8];
        multimem.red.release.sys.global.add.u32 [%d0], 1; fence.proxy.alias;
        spin: ld.acquire.sys.u32 %result, [%d1]; setp.lt.u32 %p0, %result, 4; @%p0 bra spin;""",
    )
)


def meet(gpus, seed=0):
    machine = sim.Machine(4, seed=seed)
    counters, results = np.zeros((4, 4), "uint32"), np.zeros((4, 32), "uint32")
    everyone = machine.multicast(list(counters), name="counter")
    for rank in gpus:
        pointers = np.array([everyone.address, machine.address(counters[rank], rank)])
        machine.launch_ptx(MEET, results[rank], pointers, grid=1, block=32, gpu=rank)
    assert not results.any()
    machine.synchronize()
    return results[:, 0].tolist()


def test_gpus_run_at_the_same_time():
    for seed in SEEDS:
        assert meet(range(4), seed) == [4] * 4


def test_a_deadlock_across_gpus_names_each_one():
    with pytest.raises(SyncError) as raised:
        meet([0, 1, 3])
    for rank in 0, 1, 3:
        assert f"spinning on GPU {rank}'s counter[0], which stays at 3" in str(raised.value)


def test_a_multicast_address_is_a_buffer_only_for_multimem():
    @T.prim_func
    def total(parts: T.Buffer((32,), "int32"), out: T.Buffer((32,), "int32")):
        T.device_entry()
        T.cta_id([1])
        tx = T.thread_id([32])
        value = T.alloc_local((1,), "int32")
        T.ptx.multimem.ld_reduce(value, parts.ptr_to([tx]))
        out[tx] = value[0]

    parts = np.random.default_rng(0).integers(0, 99, (8, 32), "int32")
    sums, machine = np.zeros_like(parts), sim.Machine(8, arch="sm_90")
    everyone = machine.multicast(list(parts))
    for rank in range(8):
        machine.launch(total, everyone, sums[rank], gpu=rank)
    machine.synchronize()
    assert (sums == parts.sum(axis=0)).all()

    machine.launch_ptx(source(""), everyone, None, grid=1, block=1)
    with pytest.raises(SyncError, match="multicast array is a multicast address"):
        machine.synchronize()
    assert machine.synchronize().steps == 0


def test_replicas_must_be_alike_and_one_per_gpu():
    machine, array = sim.Machine(2), np.zeros(4)
    for replicas, text in [
        ([array], "expected 2 replicas"),
        ([array, np.zeros(5)], "alike"),
        ([array, array], "of its own"),
    ]:
        with pytest.raises(ValueError, match=text):
            machine.multicast(replicas)
    with pytest.raises(ValueError, match=r"gpu must be in 0\.\.1, got 2"):
        machine.address(array, 2)
