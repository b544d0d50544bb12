"""The main loop under a user's epilogue. docs/kernels.md has one that is compared with torch."""

import runpy
from pathlib import Path

import pytest
import torch
import tvm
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
        ({"arch": "sm_80"}, "arch must be sm_90a or sm_100a"),
        ({"arch": "sm_90a", "tile_n": 72}, "tile_n must be a multiple of 16"),
        ({"shared": 140_000}, "leaves no room for two stages"),
        ({"epilogue": lambda tile: read(tile, 64, 200)}, "col must be from 0 to 192, got 200"),
        ({"epilogue": lambda tile: (tile.release(), read(tile, 8))}, "has been released"),
        ({"epilogue": release_in_a_branch}, "outside the epilogue's branches"),
    ],
)
def test_misuse_is_refused_while_tracing(options, words):
    with pytest.raises(SyncError, match=words):
        traced(**options)


def linear_relu(arch, by_rows):
    """Three tiles for two CTAs, so that stream-K cuts one of them."""
    state_bytes, scratch_bytes = GemmMainloop.workspace_bytes(3 * 2, tile_n=64)

    @T.prim_func
    def kernel(
        A: T.Buffer((100, 320), "bfloat16"),
        B: T.Buffer((152, 320), "bfloat16"),
        bias: T.Buffer((152,), "float32"),
        C: T.Buffer((100, 152), "float32"),
        state: T.Buffer((state_bytes,), "uint8"),
        scratch: T.Buffer((scratch_bytes,), "uint8"),
    ):
        T.device_entry()
        gemm = GemmMainloop(A, B, clusters=2, arch=arch, tile_n=64, workspace=(state, scratch))

        @T.inline
        def epilogue(tile):
            values = T.alloc_local((64,), "float32")
            tile.read(values)
            for i in T.unroll(64):
                if gemm.thread < 100 and tile.col + i < 152:
                    C[gemm.thread, tile.col + i] = T.max(
                        values[i] + bias[tile.col + i], gemm.thread
                    )

        if by_rows:
            gemm.run(epilogue)
        else:
            gemm.store(C, lambda value, row, col: T.max(value + bias[col], row))

    workspace = (torch.zeros(size, dtype=torch.uint8) for size in (state_bytes, scratch_bytes))
    return kernel, *workspace


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize(
    "on_gpu", [False, pytest.param(True, marks=pytest.mark.requires_gpu("sm_90"))]
)
def test_one_epilogue_serves_both_chips_and_sees_whole_sums(arch, by_rows, on_gpu):
    A, B = (torch.randint(-3, 4, (rows, 320)).bfloat16() for rows in (100, 152))
    bias, C = torch.randint(-9, 9, (152,)).float(), torch.empty(100, 152)
    kernel, *workspace = linear_relu(arch, by_rows)
    if on_gpu:
        if torch.cuda.get_device_capability() != {"sm_90a": (9, 0), "sm_100a": (10, 0)}[arch]:
            pytest.skip(f"needs {arch}")
        tensors = [each.cuda() for each in (A, B, bias, C, *workspace)]
        tvm.compile(kernel, {"kind": "cuda", "arch": arch}, tir_pipeline="tirx")(*tensors)
        C = tensors[3].cpu()
    else:
        assert tirx_sync.check(kernel, arch) == []
        report = sim.run(kernel, A, B, bias, C, *workspace, arch=arch, seed=1)
        assert not report.findings and not report.notes
    assert torch.equal(C, (A.float() @ B.float().T + bias).clamp(torch.arange(100.0)[:, None]))


@pytest.mark.parametrize(("arch", "cta_group"), [("sm_90a", 1), ("sm_100a", 2)])
def test_an_epilogue_may_add_to_the_matrix_that_it_stores(arch, cta_group):
    @T.prim_func
    def kernel(
        A: T.Buffer((40, 64), "float16"), B: T.Buffer((200, 64), "float16"), C: T.Buffer((40, 200))
    ):
        T.device_entry()
        gemm = GemmMainloop(A, B, clusters=2, arch=arch, cta_group=cta_group, tile_n=128)
        gemm.store(C, lambda value, row, col: value + C[row, col])

    A, B = (torch.randint(-3, 4, (rows, 64)).half() for rows in (40, 200))
    C = torch.ones(40, 200)
    with pytest.warns(tirx_sync.SyncWarning, match="proxy-fence"):  # Between its loads and TMA.
        sim.run(kernel, A, B, C, arch=arch, seed=1)
    assert torch.equal(C, A.float() @ B.float().T + 1)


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
