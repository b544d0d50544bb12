"""The collectives on simulated GPUs.

``TIRX_SYNC_EXHAUSTIVE=1`` runs 2, 3, 4 and 8 GPUs, with and without multicast, on more schedules.
"""

import dataclasses
import itertools
import os
import random

import ml_dtypes
import numpy as np
import pytest
import torch

import tirx_sync
from support import collective_calls as calls
from tirx_sync import SyncError, kernels, sim
from tirx_sync.kernels import SymmetricMemory, all_reduce_bytes
from tirx_sync.kernels.collectives import calls as _collective
from tirx_sync.kernels.collectives.flat_kernel import flat_kernel
from tirx_sync.kernels.collectives.gemm_all_reduce_kernel import gemm_all_reduce_kernel
from tirx_sync.kernels.collectives.rms_norm_kernel import rms_norm_kernel

pytestmark = pytest.mark.filterwarnings("error::tirx_sync.SyncWarning")

EXHAUSTIVE = bool(os.environ.get("TIRX_SYNC_EXHAUSTIVE"))
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
DTYPES = {2: F32, 3: BF16, 4: F16, 8: BF16}
groups = pytest.mark.parametrize(
    ("world", "multicast"),
    list(itertools.product(DTYPES, (False, True))) if EXHAUSTIVE else [(2, False), (3, True)],
)


@pytest.fixture
def early_staging(monkeypatch):
    """Lets small messages, which simulate quickly, take the route of large ones."""
    monkeypatch.setattr(_collective, "one_shot_limit", lambda world: 1000)


def memories(machine, chunk=0, multicast=True):
    nbytes = all_reduce_bytes(machine.gpus, chunk)
    return SymmetricMemory.simulate(machine, nbytes, multicast=multicast)


def run(machine, sequence, **options):
    """Queue every call on every rank before any runs, then compare each with torch."""
    for memory in memories(machine, **options):
        for call in sequence:
            arguments, keywords = call.arguments[memory.rank], call.options[memory.rank]
            getattr(kernels, call.name)(*arguments, memory, **keywords)
    machine.synchronize()
    for call, rank in itertools.product(sequence, range(machine.gpus)):
        call.check(rank)


@groups
def test_any_order_on_one_memory_is_right_however_ranks_are_skewed(world, multicast, early_staging):
    first, schedules = (0, 8) if EXHAUSTIVE else (1, 2)  # Seed 0 skews nothing.
    orders = itertools.count(first)

    def workload(machine):
        torch.manual_seed(order := next(orders))
        sequence = [
            make(world, DTYPES[world], size, ulps=multicast)
            for make, sizes in {
                calls.all_reduce: (0, 1, 200, 2311),
                calls.all_gather: (0, 77, 2311),
                calls.reduce_scatter: (77, 2311),
                calls.all_reduce_rms_norm: ((0, 8), (2, 100), (3, 1, 777)),
                calls.gemm_all_reduce: ((0, 8, 8), (5, 390, 16)),
            }.items()
            for size in sizes
        ]
        random.Random(order).shuffle(sequence)
        run(machine, sequence, multicast=multicast)

    report = sim.explore(workload, gpus=world, seed=first, schedules=schedules, progress=False)
    assert not report.findings, report


@groups
def test_messages_larger_than_the_staging_area_take_several_passes(world, multicast, early_staging):
    group = world, DTYPES[world]
    sequence = [
        calls.all_reduce(*group, 70_001, multicast),
        calls.all_gather(*group, 33_001),
        calls.reduce_scatter(*group, 17_001, multicast),
        calls.all_reduce_rms_norm(*group, (67, 520), multicast),
        calls.all_reduce_rms_norm(*group, (1, 33_001), multicast),  # Not even a row fits.
    ]
    run(sim.Machine(world), sequence, multicast=multicast)


def test_a_thread_takes_several_batches_of_a_large_message():
    sequence = [
        calls.all_reduce(2, F32, 600_003),
        calls.all_reduce(2, F32, 40_001, algorithm="one_shot"),
        calls.all_gather(2, F32, 540_000),
        calls.reduce_scatter(2, F32, 270_000),
        calls.all_reduce_rms_norm(2, F32, (17, 2100)),
        calls.all_reduce_rms_norm(2, F32, (65, 2100)),
    ]
    run(sim.Machine(2, detect=False), sequence, chunk=4 << 20)


@pytest.mark.parametrize("world", [4, 8])
def test_every_algorithm_gives_every_rank_the_same_bits(world):
    algorithms = ("one_shot", "two_shot", "multimem") if EXHAUSTIVE else ("multimem",)
    sequence = [calls.all_reduce(world, BF16, 2311, 1, algorithm=name) for name in algorithms]
    run(sim.Machine(world), sequence)
    for call in sequence:
        assert all(torch.equal(x, call.arguments[0][0]) for (x,) in call.arguments)


def test_a_cta_pair_sums_many_ragged_tiles_in_a_small_staging_area():
    sequence = [calls.gemm_all_reduce(2, BF16, (300, 300, 70), out_dtype=F16) for _ in range(2)]
    run(sim.Machine(2), sequence, chunk=128 << 10, multicast=False)


@pytest.mark.parametrize("limit", ["sm_count", "resident_ctas"])
def test_the_gemm_launches_no_more_ctas_than_can_be_resident(limit):
    run(sim.Machine(2, **{limit: 1}), [calls.gemm_all_reduce(2, F32, (300, 64, 16))], chunk=1 << 20)


def test_a_product_that_tma_cannot_reach_waits_for_the_call_before_it():
    ranks = memories(machine := sim.Machine(3))
    As = [np.full((5, 3), rank, ml_dtypes.bfloat16) for rank in range(3)]
    products = []
    for A, memory in zip(As, ranks, strict=True):
        kernels.all_reduce(A, memory)
        B = np.ones((7, 3 * bool(memory.rank)), A.dtype)  # Rank 0 has no part of K.
        products.append(kernels.gemm_all_reduce(A[:, : B.shape[1]], B, memory))
    machine.synchronize()
    assert [product.tolist() for product in products] == [[[2 * 3 * 3] * 7] * 5] * 3


def summed(values, dtype, length, **options):
    """The first element of ``all_reduce``, where each rank's elements are one of ``values``."""
    ranks = memories(machine := sim.Machine(len(values)))
    arrays = [np.full(length, value, dtype) for value in values]
    for array, memory in zip(arrays, ranks, strict=True):
        kernels.all_reduce(array, memory, **options)
    machine.synchronize()
    return float(arrays[-1][0])


@pytest.mark.parametrize("length", [16, 1001])
def test_fp8_is_rounded_once_and_saturates_at_any_size(length, early_staging):
    most = 57344
    assert summed([most, most, -most], ml_dtypes.float8_e5m2, length) == most
    assert summed([-most, -most, -most], ml_dtypes.float8_e5m2, length) == -most


@pytest.mark.parametrize("algorithm", ["one_shot", "two_shot"])
def test_subnormals_are_added(algorithm):
    assert summed([2.0**-140, 2.0**-141], "float32", 4, algorithm=algorithm) == 1.5 * 2.0**-140


def ones(*shape, dtype=F32):
    return torch.ones(shape, dtype=dtype)


def reduce(length, dtype=F32, **options):
    return lambda memory: kernels.all_reduce(ones(length, dtype=dtype), memory, **options)


def gather(dtype):
    return lambda m: kernels.all_gather(ones(2, 8, dtype=dtype), ones(8, dtype=dtype), m)


def norm(*shape):
    return lambda m: kernels.all_reduce_rms_norm(ones(*shape), ones(*shape), ones(shape[1]), m)


def multiply(m):
    return lambda memory: kernels.gemm_all_reduce(
        ones(m, 16, dtype=F16), ones(8, 16, dtype=F16), memory, out=ones(m, 8)
    )


DISAGREEMENTS = {
    "one element": (reduce(1024), reduce(1023), "on 1024 float32", "on 1023 float32"),
    "nothing": (reduce(0), reduce(8), "on 0 float32", "on 8 float32"),
    "a later pass": (reduce(100_000), reduce(99_000), "on 100000 float32", "on 99000 float32"),
    "algorithm": (reduce(8), reduce(8, algorithm="two_shot"), "(one_shot)", "(two_shot)"),
    "dtype": (gather(torch.int32), gather(F32), "on 8 int32", "on 8 float32"),
    "call": (gather(F32), reduce(8), "all_gather on 8", "all_reduce on 8"),
    "shape": (norm(2, 8), norm(4, 4), "on 2 x 8 float32", "on 4 x 4 float32"),
    "product": (multiply(5), multiply(6), "gemm_all_reduce on 5 x 8", "gemm_all_reduce on 6 x 8"),
}


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_ranks_that_disagree_trap_with_both_sides(name):
    *sides, first, second = DISAGREEMENTS[name]
    machine = sim.Machine(2, seed=1)
    for side, memory in zip(sides, memories(machine), strict=True):
        reduce(8)(memory)
        side(memory)
    with pytest.raises(SyncError) as caught:
        machine.synchronize()
    (trap,) = caught.value.findings
    for rank, words in enumerate((first, second)):
        assert any(f"rank {rank} " in line and words in line for line in trap.message.split("\n"))


def test_a_rank_that_agrees_with_some_does_not_finish():
    machine = sim.Machine(3)
    for length, memory in zip((8, 8, 9), memories(machine), strict=True):
        reduce(length, BF16)(memory)
    with pytest.raises(SyncError, match="rank 2 called all_reduce on 9 bfloat16"):
        machine.synchronize()


@pytest.mark.parametrize(
    ("world", "multicast", "dtype", "nbytes", "expected"),
    [
        (8, True, "float16", 128 << 10, "one_shot"),
        (8, True, "float16", 256 << 10, "multimem"),
        (4, True, "float16", 256 << 10, "one_shot"),
        (8, False, "float16", 1 << 20, "two_shot"),
        (2, True, "float16", 1 << 20, "two_shot"),
        (8, True, "float8_e5m2", 1 << 20, "two_shot"),
    ],
)
def test_the_choice_follows_size_and_hardware(world, multicast, dtype, nbytes, expected):
    memory = memories(sim.Machine(world), multicast=multicast)[0]
    assert _collective.Call("all_reduce", memory, dtype).choose(nbytes) == expected


def test_deterministic_mode_never_touches_the_multicast_address(monkeypatch, early_staging):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    machine, call = sim.Machine(3), calls.all_reduce(3, BF16, 2311)
    ranks = [dataclasses.replace(memory, multicast=256) for memory in memories(machine)]
    for (x,), memory in zip(call.arguments, ranks, strict=True):
        kernels.all_reduce(x, memory)
    machine.synchronize()
    call.check(0)
    with pytest.raises(RuntimeError, match="use_deterministic_algorithms"):
        kernels.all_reduce(x, memory, algorithm="multimem")


def test_bad_requests_are_refused():
    def memory(world=2, nbytes=1 << 20):
        machine = sim.Machine(world, arch="sm_80")
        return SymmetricMemory.simulate(machine, nbytes, multicast=False)[0]

    x, m, A = np.zeros(8, "float32"), memory(), ones(8, 8, dtype=BF16)
    for name, arguments, options, message in [
        ("all_reduce", (x.astype("int32"), m), {}, "float8_e5m2, got int32"),
        ("all_reduce", (x.astype("float8_e5m2"), m), {}, "on sm_80.*got float8_e5m2"),
        ("all_reduce", (x[::2], m), {}, r"contiguous, got the strides \(8,\)"),
        ("all_reduce", (x, memory(world=9)), {}, "2 to 8 ranks on a host, got 9"),
        ("all_reduce", (x, memory(nbytes=64)), {}, r"at least \d+ bytes, got 64"),
        ("all_reduce", (m.local[-64:].view("float32"), m), {}, "tensor must not lie in memory"),
        ("all_reduce", (x, m), {"algorithm": "ring"}, "or None, got 'ring'"),
        ("all_reduce", (x, m), {"algorithm": "multimem"}, "needs a multicast address"),
        ("all_gather", (x, x.copy(), m), {}, "out must have 2 times the 8 elements of tensor"),
        ("all_gather", (x, x[4:], m), {}, "tensor must be apart from out, or this rank's part"),
        ("reduce_scatter", (x[:4].astype("float16"), x, m), {}, "out must be one of float32,"),
        ("reduce_scatter", (x[1:5], x, m), {}, "out must be apart from tensor"),
        ("all_reduce_rms_norm", (x, x.copy(), x[:4], m), {}, r"got \(8,\), \(8,\), \(4,\)"),
        ("all_reduce_rms_norm", (x, x, x.copy(), m), {}, "must not overlap"),
        ("all_reduce_rms_norm", (x, x, x, m), {"eps": -1}, "eps must be finite"),
        ("gemm_all_reduce", (A, A, m), {}, "needs sm_100a .* are sm_80"),
        ("gemm_all_reduce", (A, A, m), {"out": A}, "must not overlap"),
    ]:
        with pytest.raises(ValueError, match=message):
            getattr(kernels, name)(*arguments, **options)


WIDEST = "bfloat16", "bfloat16", 2, 256, 8, "multimem"
NARROWEST = "float16", "float32", 1, 64, 2, "two_shot"


@pytest.mark.parametrize(
    ("arch", "make"),
    [
        ("sm_80", lambda: flat_kernel("reduce_scatter", "bfloat16", 8, "one_shot")),
        ("sm_90a", lambda: flat_kernel("all_reduce", "bfloat16", 8, "multimem")),
        ("sm_80", lambda: rms_norm_kernel("float32", 2, "two_shot")),
        ("sm_100a", lambda: gemm_all_reduce_kernel(*WIDEST if EXHAUSTIVE else NARROWEST)),
    ],
)
def test_the_kernels_are_clean_under_check_and_do_not_spill(arch, make):
    assert tirx_sync.check(make(), arch) == []
    assert tirx_sync.emit(make(), arch).resources.spill_store_bytes == 0
