"""all_reduce on simulated GPUs."""

import os

import ml_dtypes
import numpy as np
import pytest
import torch

import tirx_sync
from tirx_sync import sim
from tirx_sync.kernels import (
    SymmetricMemory,
    all_reduce,
    all_reduce_bytes,
    reduction,
    reduction_kernels,
)

pytestmark = pytest.mark.filterwarnings("error::tirx_sync.SyncWarning")

ALGORITHMS = ("one_shot", "two_shot", "multimem")
SCHEDULES = 200 if os.environ.get("TIRX_SYNC_EXHAUSTIVE") else 6


def reduce_back_to_back(machine, dtype, calls, multicast=True):
    """Queue every call on every rank before any runs, then compare each with NumPy."""
    world, rng = machine.gpus, np.random.default_rng(0)
    ranks = SymmetricMemory.simulate(machine, all_reduce_bytes(world, 40000), multicast=multicast)
    checks = []
    for algorithm, length in calls:
        inputs = rng.standard_normal((world, length)).astype(dtype)
        # Odd ranks hold a view that starts off a 16-byte boundary.
        arrays = [np.insert(x, 0, x[: rank % 2])[rank % 2 :] for rank, x in enumerate(inputs)]
        for array, memory in zip(arrays, ranks, strict=True):
            all_reduce(array, memory, algorithm=algorithm)
        checks.append((algorithm, inputs, arrays))
    machine.synchronize()
    for algorithm, inputs, arrays in checks:
        assert len({array.tobytes() for array in arrays}) == 1
        in_order = sum(inputs[1:].astype("f"), inputs[0].astype("f")).astype(dtype)
        # The switch adds in an order and a precision of its own.
        eps = float(ml_dtypes.finfo(dtype).eps) if algorithm == "multimem" else 0
        np.testing.assert_allclose(
            arrays[0].astype("d"), in_order.astype("d"), rtol=eps, atol=world * eps
        )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("world", "dtype"), [(2, "float32"), (4, "float16"), (8, "bfloat16")])
def test_back_to_back_calls_are_right_however_the_ranks_are_skewed(world, dtype, algorithm):
    calls = [(algorithm, length) for length in (2311, 1, 40, 700)]

    def workload(machine):
        reduce_back_to_back(machine, dtype, calls, multicast=algorithm == "multimem")

    report = sim.explore(workload, gpus=world, schedules=SCHEDULES, progress=False)
    assert not report.findings, report


@pytest.mark.parametrize(("world", "dtype"), [(3, "float8_e4m3fn"), (2, "float8_e5m2")])
def test_algorithms_share_one_memory_and_take_any_length(world, dtype):
    calls = [(algorithm, length) for length in (70001, 0, 17) for algorithm in ALGORITHMS]
    reduce_back_to_back(sim.Machine(world), dtype, calls)


def test_a_cta_takes_several_tiles_of_a_large_torch_tensor():
    machine = sim.Machine(2, detect=False)
    ranks = SymmetricMemory.simulate(machine, all_reduce_bytes(2, 4 << 20), multicast=False)
    tensors = [torch.randn(3, 200_003) for _ in ranks]
    expected = tensors[0] + tensors[1]
    for tensor, memory in zip(tensors, ranks, strict=True):
        all_reduce(tensor, memory)
    machine.synchronize()
    assert all(torch.equal(tensor, expected) for tensor in tensors)


@pytest.mark.parametrize(
    ("world", "arch", "multicast", "dtype", "nbytes", "expected"),
    [
        (8, "sm_90a", True, "float16", 128 << 10, "one_shot"),
        (8, "sm_90a", True, "float16", 256 << 10, "multimem"),
        (4, "sm_90a", True, "float16", 256 << 10, "one_shot"),
        (8, "sm_90a", False, "float16", 1 << 20, "two_shot"),
        (2, "sm_90a", True, "float16", 1 << 20, "two_shot"),
        (8, "sm_90a", True, "float8_e5m2", 1 << 20, "two_shot"),
        (8, "sm_100a", True, "float8_e5m2", 1 << 20, "multimem"),
    ],
)
def test_the_choice_follows_size_and_hardware(world, arch, multicast, dtype, nbytes, expected):
    memory = SymmetricMemory.simulate(sim.Machine(world, arch=arch), 16, multicast=multicast)[0]
    assert reduction.choose(nbytes, dtype, memory) == expected


def test_bad_requests_are_refused():
    def memory(world=2, nbytes=1 << 20):
        return SymmetricMemory.simulate(sim.Machine(world, arch="sm_80"), nbytes, multicast=False)[
            0
        ]

    x = np.zeros(8, "float32")
    for arguments, options, message in [
        ((x.astype("int32"), memory()), {}, "bfloat16, got int32"),
        ((x.astype("float8_e5m2"), memory()), {}, "on sm_80.*got float8_e5m2"),
        ((x[::2], memory()), {}, r"contiguous, got the strides \(8,\)"),
        ((x, memory(world=9)), {}, "2 to 8 ranks on a host, got 9"),
        ((x, memory(nbytes=64)), {}, r"at least \d+ bytes, got 64"),
        ((x, memory()), {"algorithm": "ring"}, "or None, got 'ring'"),
        ((x, memory()), {"algorithm": "multimem"}, "needs a multicast address"),
    ]:
        with pytest.raises(ValueError, match=message):
            all_reduce(*arguments, **options)


@pytest.mark.parametrize(
    ("arch", "make"),
    [
        ("sm_80", lambda: reduction_kernels.one_shot("bfloat16", 8)),
        ("sm_80", lambda: reduction_kernels.two_shot("bfloat16", 8, False, False)),
        ("sm_90a", lambda: reduction_kernels.two_shot("bfloat16", 8, True, True)),
    ],
)
def test_the_kernels_are_clean_under_check_and_stay_in_registers(arch, make):
    assert tirx_sync.check(make(), arch) == []
    assert tirx_sync.emit(make(), arch).resources.stack_bytes == 0
