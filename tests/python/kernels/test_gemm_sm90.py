"""What is particular to Hopper. test_gemm.py covers the host side that the two GEMMs share."""

import os

import pytest
import torch

import tirx_sync
from support.products import assert_product, operands
from tirx_sync import sim
from tirx_sync.kernels import gemm_sm90, gemm_sm90_plan
from tirx_sync.kernels.gemm import plans
from tirx_sync.kernels.gemm.tiling import HOPPER, Tiling
from tirx_sync.testing import assert_sass

EXHAUSTIVE = bool(os.environ.get("TIRX_SYNC_EXHAUSTIVE"))
F16, BF16, F32, E4M3 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn


def plan(
    rows,
    columns,
    cluster=(1, 1),
    depth=1,
    most_m=0,
    swapped=False,
    *,
    clusters,
    whole,
    splits=0,
    slots=0,
):
    tiling = Tiling(HOPPER, rows, columns, cluster, depth, most_m, swapped)
    return plans.Plan(tiling, clusters, whole, splits, slots)


# Each has ragged edges, and goes round its ring.
LAUNCHES = {
    "stream-k": ((150, 520, 200), BF16, BF16, plan(128, 256, (2, 1), clusters=2, whole=0, slots=4)),
    "few-rows": (
        (9, 72, 3000), F16, F32, plan(64, 64, (1, 2), 2, 16, clusters=2, whole=0, splits=7, slots=7)
    ),
    "swapped": ((100, 210, 200), F16, F16, plan(192, 80, swapped=True, clusters=1, whole=4)),
    "fp8": ((70, 40, 1500), E4M3, BF16, plan(128, 32, most_m=96, clusters=1, whole=2)),
}  # fmt: skip


@pytest.mark.parametrize("name", LAUNCHES)
def test_two_launches_are_right_and_silent_at_any_residency(name, monkeypatch):
    shape, dtype, out_dtype, chosen = LAUNCHES[name]
    monkeypatch.setattr(plans, "choose", lambda *_: chosen)
    A, B = operands(*shape, dtype)
    func, args = gemm_sm90_plan(A, B, out_dtype=out_dtype)
    results = []
    for seed in range(100 if EXHAUSTIVE else 2):
        args[2].fill_(torch.nan)
        machine = sim.Machine(arch="sm_90a", seed=seed, resident_ctas=2 * (1 + seed))
        machine.launch(func, *args)
        machine.launch(func, *args)
        report = machine.synchronize()
        assert not report.findings and not report.notes
        results.append(args[2][:, : len(B)].clone())
    assert_product(results[0], A, B, on_hopper=True)
    assert all(torch.equal(result, results[0]) for result in results)


def test_the_largest_tile_is_clean_and_keeps_its_mmas_in_flight():
    A = torch.empty(4096, 4096, dtype=BF16, device="meta")
    func, _ = gemm_sm90_plan(A, A, cta_group=2, tile_n=256, split_k=2)
    assert tirx_sync.check(func, "sm_90a") == tirx_sync.emit(func, "sm_90a").findings == []
    counts = {"HGMMA.64x256x16": 4, "WARPGROUP.DEPBAR": 1, "R2UR": 0}
    assert_sass(func, "sm_90a", within="HGMMA", count=counts)


@pytest.mark.parametrize(
    ("shape", "is_cut", "least_ctas"),
    [
        ((8192, 8192, 512), False, 132),
        ((1024, 1024, 16384), True, 128),
        ((8, 512, 65536), True, 64),
        ((128, 14336, 4096), False, 112),
    ],
)
def test_a_plan_fills_the_gpu_and_cuts_k_only_if_it_must(shape, is_cut, least_ctas):
    chosen = plans.choose(HOPPER, plans.Product(*shape, 2), plans.Options())
    assert bool(chosen.slots) == is_cut
    assert least_ctas <= chosen.clusters * chosen.tiling.ctas <= 132


def test_a_plan_keeps_to_the_options():
    options = plans.Options(split_k=3, cta_group=2, tile_n=48, sm_count=9)
    chosen = plans.choose(HOPPER, plans.Product(300, 100, 640, 2), options)
    assert chosen == plan(128, 48, (2, 1), clusters=4, whole=0, splits=3, slots=18)
    with pytest.raises(ValueError, match=r"tile_n must be one of \[16, .*192\], got 256"):
        gemm_sm90(*operands(8, 8, 16, E4M3), tile_n=256, machine=sim.Machine(arch="sm_90a"))
    with pytest.raises(ValueError, match="needs sm_90a, and the machine is sm_100a"):
        gemm_sm90(*operands(8, 8, 16), machine=sim.Machine())


def test_it_picks_its_own_plan_and_has_torchs_gradient():
    A, B = (each.requires_grad_() for each in operands(3, 5, 9))
    C = gemm_sm90(A, B, machine=sim.Machine(arch="sm_90a"))
    assert_product(C.detach(), A.detach(), B.detach())
    C.sum().backward()
    torch.testing.assert_close(A.grad, torch.ones_like(C) @ B)
