"""``TIRX_SYNC_EXHAUSTIVE=1`` tests every variant, and explores 200 schedules of the main ones."""

import itertools
import os

import pytest
import torch

import tirx_sync
from support.products import assert_product, operands
from tirx_sync import sim
from tirx_sync.kernels import gemm_sm100, gemm_sm100_plan
from tirx_sync.testing import assert_sass

EXHAUSTIVE = bool(os.environ.get("TIRX_SYNC_EXHAUSTIVE"))
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

# Each is a kernel to compile: dtype, out_dtype, cta_group and tile_n.
PAIR, SINGLE = (BF16, BF16, 2, 256), (F16, F32, 1, 64)
SAMPLE = [PAIR, SINGLE, (E4M3, F16, 2, 64), (E5M2, BF16, 1, 256)]
EVERY = list(itertools.product((F16, BF16, E4M3, E5M2), (F16, BF16, F32), (1, 2), (64, 128, 256)))
MAIN = [
    (*types, ctas, 256) for types in ((F16, F16), (BF16, BF16), (E4M3, BF16)) for ctas in (1, 2)
]


def variants(usual, exhaustive=None):
    chosen = dict.fromkeys(usual + exhaustive if EXHAUSTIVE and exhaustive else usual)
    names = ["-".join(map(str, variant)).replace("torch.", "") for variant in chosen]
    return pytest.mark.parametrize("variant", chosen, ids=names)


def options(variant, **more):
    return dict(zip(("out_dtype", "cta_group", "tile_n"), variant[1:], strict=True), **more)


@pytest.fixture
def on(device):
    return "cpu" if device.simulated else "cuda"


@pytest.fixture
def gemm(device):
    def run(*tensors, **keywords):
        if device.simulated:
            return gemm_sm100(*tensors, machine=sim.Machine(seed=device.seed), **keywords)
        with tirx_sync.options(watchdog_ms=5000):
            return gemm_sm100(*tensors, **keywords)

    return run


@variants(SAMPLE, EVERY)
@pytest.mark.parametrize("split_k", [1, 3])
def test_it_matches_torch_over_many_ragged_tiles_for_each_cta(gemm, on, variant, split_k):
    A, B = operands(300, 600, 1000 // variant[0].itemsize + 16, variant[0], on)
    C = gemm(A, B, **options(variant, split_k=split_k, sm_count=2 * variant[2]))
    assert C.dtype == variant[1]
    assert_product(C, A, B)


@variants([PAIR, SINGLE])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 70, 9), (129, 1, 65), (256, 256, 64), (257, 263, 130), (5, 9, 1500)]
)
def test_any_shape_gives_a_contiguous_product(gemm, on, variant, shape):
    A, B = operands(*shape, variant[0], on)
    for split_k in (1, 64):
        C = gemm(A, B, **options(variant, split_k=split_k))
        assert C.is_contiguous()
        assert_product(C, A, B)


@variants([PAIR, SINGLE])
def test_the_last_waves_are_cut_along_k_by_default(gemm, on, variant):
    A, B = operands(8, 3 * variant[3], 4096, variant[0], on)
    chosen = options(variant, sm_count=2 * variant[2])
    cutting, _ = gemm_sm100_plan(A, B, **chosen, split_k=2)
    assert gemm_sm100_plan(A, B, **chosen)[0].same_as(cutting)
    assert_product(gemm(A, B, **chosen), A, B)


def test_every_band_of_rows_is_covered(gemm, on):
    A, B = operands(2048 + 300, 72, 8, F16, on)
    assert_product(gemm(A, B, **options(SINGLE, sm_count=5)), A, B)


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_an_empty_product_is_zero(gemm, on, shape):
    out = torch.ones(shape[:2], device=on)
    assert gemm(*operands(*shape, on=on), out, split_k=2) is out
    assert not out.any()


def test_it_takes_views_and_parameters(gemm, on):
    A, B = operands(72, 72, 144, F16, on)
    for a, b in [
        (A[:, :40], B[::2, 8:48]),
        (A[:, 1:41], B[:, 3:43]),
        (A.T, B[:, ::2]),
        (A[:1].expand(5, 144), torch.nn.Parameter(B)),
    ]:
        assert_product(gemm(a, b, **options(SINGLE)), a, b.detach())


def test_aligned_rows_are_not_copied():
    A, B = operands(64, 64, 128, F16)
    views = A[:, :40], B[::2, 8:48]
    _, args = gemm_sm100_plan(*views, **options(SINGLE))
    assert [arg.data_ptr() for arg in args[:2]] == [view.data_ptr() for view in views]


@pytest.mark.parametrize(("start", "n"), [(4, 20), (5, 20), (4, 21)])
def test_nothing_around_out_is_written(gemm, on, start, n):
    A, B = operands(3, n, 64, F16, on)
    memory = torch.full((1024,), 7.0, device=on)
    out = memory[start : start + 3 * n].view(3, n)
    assert gemm(A, B, out, cta_group=1, tile_n=64) is out
    assert_product(out, A, B)
    out.fill_(7)
    assert (memory == 7).all()


def test_infinities_and_subnormals_stay_in_their_own_elements(gemm, on):
    A, B = (torch.zeros(8, 128, dtype=BF16, device=on) for _ in range(2))
    A[0, 0], A[1, 100], B[:, 0], B[:, 100] = torch.inf, 2.0**-100, 1, 2.0**-30
    C = gemm(A, B, **options(PAIR, split_k=2))
    assert C[:3].tolist() == [[torch.inf] * 8, [2.0**-130] * 8, [0] * 8]


def test_shares_are_added_in_the_order_of_k(gemm, on):
    A, B = torch.zeros(6, 192, dtype=F16, device=on), torch.zeros(1, 192, dtype=F16, device=on)
    A[:, ::64] = torch.tensor(list(itertools.permutations((2.0**15, -(2.0**15), 2.0**-14))))
    B[:, ::64] = 1
    shares = A[:, ::64].float()
    expected = shares[:, 0] + shares[:, 1] + shares[:, 2]
    assert len(expected.unique()) > 1
    assert torch.equal(gemm(A, B, **options(SINGLE, split_k=3))[:, 0], expected)


@variants([PAIR, SINGLE])
def test_split_k_needs_no_reset_no_residency_and_no_order_of_starting(variant):
    A, B = operands(130, 72, 640, variant[0])
    func, args = gemm_sm100_plan(A, B, **options(variant, split_k=5, sm_count=6))
    results = []
    for seed in range(6):
        args[2].fill_(torch.nan)
        sim.run(func, *args, seed=seed, resident_ctas=variant[2] * (1 + seed % 3))
        results.append(args[2][:, :72].clone())
    assert_product(results[0], A, B)
    assert all(torch.equal(result, results[0]) for result in results)


@variants([PAIR, SINGLE], MAIN)
@pytest.mark.parametrize("split_k", [1, 3])
def test_two_launches_are_clean_and_right_under_explore(variant, split_k):
    dtype, _, ctas, tile_n = variant
    # Each CTA has five tiles or more, and goes round both of its rings.
    A, B = operands(128 * ctas - 90, 5 * tile_n - 40, 380 // dtype.itemsize, dtype)

    def launch(machine):
        sms = ctas * (2 if split_k > 1 else 1)
        func, args = gemm_sm100_plan(A, B, **options(variant, split_k=split_k, sm_count=sms))
        machine.launch(func, *args)
        machine.launch(func, *args)
        machine.synchronize()
        assert_product(args[2][:, : len(B)], A, B)

    assert sim.explore(launch, schedules=200 if EXHAUSTIVE else 6).findings == []


@variants(SAMPLE, EVERY)
@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
def test_it_is_clean_under_check_and_assembles_with_no_spills(variant, arch):
    func, _ = gemm_sm100_plan(*operands(1, 1, 256, variant[0]), **options(variant, split_k=2))
    assert tirx_sync.check(func, arch) == []
    resources = tirx_sync.emit(func, arch).resources
    assert resources.spill_store_bytes == resources.spill_load_bytes == resources.stack_bytes == 0


def test_a_large_product_gets_paired_mmas_and_vector_accesses():
    A = torch.empty(8192, 8192, dtype=BF16, device="meta")
    func, _ = gemm_sm100_plan(A, A)
    assert func.same_as(gemm_sm100_plan(A, A, **options(PAIR))[0])
    counts = {"UTMALDG.2D.2CTA": 2, "UTCHMMA.2CTA": 4, "STS.128": 8, "UTMASTG.2D": 1}
    assert_sass(func, "sm_100a", count=counts)


def test_bad_arguments_are_refused():
    A, B = operands(8, 16, 32)
    wide = torch.zeros(8, 64, dtype=BF16)
    huge = torch.empty(2**30 + 1, 32, dtype=BF16, device="meta")
    for tensors, keywords, message in [
        ((A.float(), B), {}, "A must be float16 or .*, got torch.float32"),
        ((A, B.half()), {}, "B must be bfloat16, got torch.float16"),
        ((A[0], B), {}, "A must be 2-dimensional"),
        ((A, B.T), {}, r"B must be of shape \(N, 32\) for A @ B.T, got \(32, 16\)"),
        ((huge, huge), {}, r"at most 2\*\*30, got 1073741825"),
        ((A, B.to("meta")), {}, "one device, got A on cpu, B on meta"),
        ((A, B, A), {}, r"of shape \(8, 16\), got shape \(8, 32\)"),
        ((wide[:, :32], B, wide[4:6].view(8, 16)), {}, "must not overlap"),
        ((A, B, torch.empty(8, 16)), {"out_dtype": F16}, "out must be float16"),
        ((A, B), {"out_dtype": E4M3}, "out_dtype must be .*, got torch.float8_e4m3fn"),
        ((A, B), {"split_k": 0}, "split_k must be an integer of at least 1, got 0"),
        ((A, B), {"cta_group": 4}, r"cta_group must be one of \[1, 2\], got 4"),
        ((A, B), {"tile_n": 96}, r"tile_n must be one of \[64, 128, 256\], got 96"),
        ((A, B), {"cta_group": 2, "sm_count": 1}, "sm_count must be .* at least 2, got 1"),
        ((A, B), {"machine": None}, "got cpu. To simulate CPU tensors, pass machine="),
    ]:
        with pytest.raises(ValueError, match=message):
            gemm_sm100(*tensors, **{"machine": sim.Machine(), **keywords})
    with pytest.raises(ValueError, match="an empty product has no launch"):
        gemm_sm100_plan(A[:0], B)


@pytest.mark.requires_gpu("sm_90a")
def test_an_older_gpu_is_refused():
    with pytest.raises(ValueError, match=r"needs sm_100a .* cuda:0 is sm_90a"):
        gemm_sm100(*operands(8, 8, 8, on="cuda"))
