"""multimem across four simulated GPUs."""

import ml_dtypes  # noqa: F401  (it gives NumPy its narrow floats)
import numpy as np
import pytest
from tvm.script import tirx as T

from tirx_sync import sim

GPUS = 4


@pytest.mark.parametrize(
    ("dtype", "width", "op"),
    [
        ("float16", 8, "add"),
        ("bfloat16", 8, "add"),
        ("bfloat16", 2, "max"),
        ("float32", 4, "add"),
        ("float8_e4m3fn", 16, "add"),
        ("float8_e5m2", 16, "add"),
        ("int64", 1, "min"),
    ],
)
def test_each_gpu_reduces_its_share_for_all_and_raises_a_flag(dtype, width, op):
    @T.prim_func
    def kernel(
        data: T.Buffer((GPUS, 32, width), dtype),
        all_flags: T.Buffer((1,), "uint32"),
        flag: T.Buffer((1,), "uint32"),
        rank: T.int32,
    ):
        T.device_entry()
        T.cta_id([1])
        tid = T.thread_id([32])
        total = T.alloc_local((width,), dtype)
        T.ptx.multimem.ld_reduce(total, data.ptr_to([rank, tid, 0]), op=op)
        T.ptx.multimem.st(data.ptr_to([rank, tid, 0]), total)
        T.cuda.cta_sync()
        T.ptx.multimem.st(all_flags.ptr_to([0]), 99, pred=tid == 32)
        T.ptx.multimem.red(all_flags.ptr_to([0]), 1, sem="release", pred=tid == 0)
        T.ptx.semaphore.wait(flag.ptr_to([0]), GPUS, scope="sys")

    inputs = np.random.default_rng(0).integers(-8, 9, (GPUS, GPUS, 32, width))
    expected = {"add": np.sum, "max": np.max, "min": np.min}[op](inputs, axis=0).astype(dtype)
    copies, flags = [x.astype(dtype) for x in inputs], [np.zeros(1, "uint32") for _ in inputs]
    machine = sim.Machine(gpus=GPUS, arch="sm_100a")
    multicast = machine.multicast(copies), machine.multicast(flags)
    for rank in range(GPUS):
        machine.launch(kernel, *multicast, flags[rank], rank, gpu=rank)
    machine.synchronize()
    assert [flag[0] for flag in flags] == [GPUS] * GPUS
    for copy in copies:
        np.testing.assert_array_equal(copy.astype("d"), expected.astype("d"))
