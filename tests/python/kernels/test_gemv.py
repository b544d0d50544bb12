import itertools

import numpy as np
import pytest
import torch

import tirx_sync
from tirx_sync import sim
from tirx_sync.arch import Arch
from tirx_sync.kernels import splitk_gemv
from tirx_sync.kernels.gemv import kernel as gemv
from tirx_sync.kernels.gemv import tiling

on_gpu = pytest.mark.requires_gpu("sm_80")


def problem(n, k, dtype="bfloat16", *, like=None):
    """``like`` is another number of rows, whose kernel is taken."""
    rng = np.random.default_rng(n * k)
    W, x = (rng.standard_normal(shape).astype(dtype) for shape in ((n, k), k))
    state = np.zeros(gemv.STATE_WORDS, "int32")
    func, splits = gemv.plan(like or n, k, k % 8 == 0, Arch.parse("sm_90a"), dtype)
    return func, (W, x, np.full(n, np.nan, W.dtype), state, splits)


@pytest.mark.parametrize(
    ("n", "k", "dtype", "like"),
    [
        *((1, 1, "bfloat16", None), (70, 72, "float16", None), (17, 512, "bfloat16", None)),
        *((9, 1001, "float16", None), (13, 8200, "float16", None), (3, 5001, "bfloat16", None)),
        *((8, 70000, "float16", None), (37, 896, "bfloat16", 151936), (5, 4099, "float16", 4096)),
        *((3, 2048, "bfloat16", 2048), (70, 64, "bfloat16", None), (40, 40960, "float16", None)),
    ],
)
def test_it_matches_numpy_in_the_simulator(n, k, dtype, like):
    func, (W, x, y, state, splits) = problem(n, k, dtype, like=like)
    sim.run(func, W, x, y, state, splits, arch="sm_90a")
    np.testing.assert_allclose(y.astype("d"), W.astype("d") @ x.astype("d"), rtol=2**-8, atol=1e-3)


def test_every_split_fits_the_state():
    sizes = sorted({max(2**e + d, 1) for e in range(21) for d in (-8, -1, 0, 1, 8)})
    for n, k, aligned in itertools.product(sizes, sizes, (False, True)):
        chosen, splits = tiling.choose(n, k, aligned)
        assert 1 <= splits <= (tiling.MAX_SPLITS if chosen.split else 1)
        if chosen.split:
            assert chosen.lanes >= 32
            assert chosen.tile_rows <= tiling.MAX_SPLIT_ROWS
            assert -(-n // chosen.tile_rows) * splits <= tiling.CTAS


def test_a_load_past_a_rows_end_adds_nothing_even_to_an_infinity():
    func, (W, x, y, state, splits) = problem(2, 40)
    W[0, 0], x[0] = np.inf, 1
    sim.run(func, W, x, y, state, splits, arch="sm_90a")
    assert y[0] == np.inf
    assert np.isfinite(y[1])


def test_the_bits_depend_on_no_schedule_and_no_reset_even_with_one_cta_resident():
    func, (W, x, y, state, splits) = problem(11, 33000)
    assert splits > 2
    results = set()
    for seed in range(8):
        y[:] = np.nan
        sim.run(func, W, x, y, state, splits, arch="sm_90a", seed=seed, resident_ctas=1 + seed % 3)
        results.add(y.tobytes())
    assert len(results) == 1
    assert not np.isnan(y).any()


def test_it_is_clean_under_check_and_explore():
    func, arguments = problem(2, 16387)
    assert tirx_sync.check(func, "sm_90a") == []
    assert sim.explore(func, *arguments, arch="sm_90a", schedules=200).findings == []


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a"])
def test_it_assembles_with_no_spills(arch):
    for n, k in (4096, 4096), (8, 65536), (4096, 4099):
        func, _ = gemv.plan(n, k, k % 8 == 0, Arch.parse(arch))
        assert tirx_sync.emit(func, arch).resources.stack_bytes == 0


def test_bad_tensors_are_refused():
    W, x = torch.ones(4, 8, dtype=torch.bfloat16), torch.ones(8, dtype=torch.bfloat16)
    for arguments, message in [
        ((W.float(), x), "W must be float16 or bfloat16, got torch.float32"),
        ((W.half(), x), "x must be float16, got torch.bfloat16"),
        ((W[0], x), "W must be 2-dimensional"),
        ((W, x[:7]), "W's 8 columns, got 7"),
        ((W, x, x), r"of shape \(4,\), got shape \(8,\)"),
        ((W, x, x[2:6]), "must not overlap"),
        ((W, x), "one CUDA device, got W on cpu"),
    ]:
        with pytest.raises(ValueError, match=message):
            splitk_gemv(*arguments)


def operands(n, k, dtype=torch.bfloat16):
    return (torch.randn(shape, device="cuda", dtype=dtype) for shape in ((n, k), k))


def assert_product(y, W, x):
    torch.testing.assert_close(y.double(), W.double() @ x.double(), rtol=2**-8, atol=1e-2)


@on_gpu
@pytest.mark.parametrize(
    ("n", "k"),
    [
        *((256, 65536), (4096, 14336), (1, 1), (7, 100003), (1001, 8200), (0, 8), (8, 0)),
        *((16385, 128), (999, 264), (4096, 2880), (100, 1001), (20001, 896), (2001, 4099)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_matches_torch_with_the_same_bits_every_time(n, k, dtype):
    W, x = operands(n, k, dtype)
    first = splitk_gemv(W, x)
    assert_product(first, W, x)
    assert all(torch.equal(splitk_gemv(W, x), first) for _ in range(200))


@on_gpu
def test_it_takes_views_and_parameters():
    W, x = operands(64, 16385)
    unaligned = W.view(-1)[1 : 1 + 63 * 16384].view(63, 16384)
    for matrix, vector in [(W[:, 1:], x[1:]), (unaligned, x[:-1]), (W.T, x[:64]), (W[::2], x)]:
        assert_product(splitk_gemv(torch.nn.Parameter(matrix), vector), matrix, vector)


@on_gpu
def test_it_indexes_more_than_two_billion_elements():
    W, x = operands(2**15 + 8, 2**16)
    assert_product(splitk_gemv(W, x)[-16:], W[-16:], x)


@on_gpu
def test_each_call_sees_what_the_one_before_wrote():
    W, x = operands(8192, 8192)
    W /= 90
    chain = [x]
    for _ in range(20):
        chain.append(splitk_gemv(W, chain[-1]))
    for before, after in itertools.pairwise(chain):
        assert_product(after, W, before)


@on_gpu
def test_graphs_replay_side_by_side_on_their_own_streams():
    runs = []
    for _ in range(2):
        W, x = operands(64, 65536)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ys = [splitk_gemv(W, x) for _ in range(10)]
        runs.append((graph, torch.cuda.Stream(), W, x, ys))
    for _ in range(20):
        torch.cuda.synchronize()
        for graph, stream, _, x, _ in runs:
            with torch.cuda.stream(stream):
                x.normal_()
                graph.replay()
        torch.cuda.synchronize()
        for _, _, W, x, ys in runs:
            assert_product(ys[0], W, x)
            assert all(torch.equal(y, ys[0]) for y in ys)


@on_gpu
def test_it_runs_on_the_current_stream():
    W, x = operands(64, 65536)
    splitk_gemv(W, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.normal_()
        assert_product(splitk_gemv(W, x), W, x)
