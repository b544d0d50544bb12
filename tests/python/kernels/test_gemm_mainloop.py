"""The main loop under a user's epilogue. docs/kernels.md has one that is compared with torch."""

import runpy
from pathlib import Path

import pytest
import torch
from tvm.script import tirx as T

import tirx_sync
from tirx_sync import SyncError, sim
from tirx_sync.kernels import GemmMainloop, SymmetricMemory

EXAMPLE = Path(__file__).parents[3] / "examples" / "gemm_reduce_scatter.py"


def traced(epilogue=lambda tile: None, dtype="float16", k=64, shared=16, **options):
    @T.prim_func
    def kernel(A: T.Buffer((128, 64), "float16"), B: T.Buffer((64, k), dtype)):
        T.device_entry()
        gemm = GemmMainloop(A, B, clusters=1, **options)
        gemm.pool.alloc((shared,), "uint8")
        gemm.run(epilogue)

    return kernel


def read(tile, count, col=0):
    tile.read(T.alloc_local((count,), "float32"), col)


def release_in_a_branch(tile):
    with T.If(tile.row == 0), T.Then():
        tile.release()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "bfloat16"}, "dtype of B must be 'float16', got 'bfloat16'"),
        ({"k": 32}, r"of one length, got \[64, 32\]"),
        ({"tile_n": 96}, "tile_n must be 256, 128 or 64, got 96"),
        ({"shared": 140_000}, "leaves no room for two stages"),
        ({"epilogue": lambda tile: read(tile, 64, 200)}, "col must be from 0 to 192, got 200"),
        ({"epilogue": lambda tile: (tile.release(), read(tile, 8))}, "has been released"),
        ({"epilogue": release_in_a_branch}, "outside the epilogue's branches"),
    ],
)
def test_misuse_is_refused_while_tracing(options, words):
    with pytest.raises(SyncError, match=words):
        traced(**options)


@pytest.mark.parametrize("multicast", [False, True])
def test_the_fused_example_is_clean_and_right_from_launch_to_launch(multicast):
    example = runpy.run_path(str(EXAMPLE))
    kernel, world, n, k = (example[name] for name in ("gemm_reduce_scatter", "WORLD", "N", "K"))
    As, Bs = (torch.randint(-1, 2, (2, world, rows, k)).bfloat16() for rows in (example["M"], n))
    expected = (As.float() @ Bs.float().mT).sum(1).view(2, world, -1, n).bfloat16()

    def twice(machine):
        outs = torch.zeros_like(expected)
        for memory in SymmetricMemory.simulate(machine, example["LAYOUT"], multicast=multicast):
            for launch in range(2):
                memory.launch(kernel, *(x[launch, memory.rank] for x in (As, Bs, outs)))
        machine.synchronize()
        assert torch.equal(outs, expected)

    assert tirx_sync.check(kernel, "sm_100a") == []
    assert sim.explore(twice, gpus=world, schedules=2, progress=False).findings == []
