"""Both GEMMs at full size, each on the GPU that it is for."""

import gc
import itertools
import weakref

import pytest
import torch

from support.products import assert_product, operands
from tirx_sync import kernels

pytestmark = pytest.mark.timeout(120, method="thread")


@pytest.fixture(
    params=[
        pytest.param("gemm_sm90", marks=pytest.mark.requires_gpu("sm_90a")),
        pytest.param("gemm_sm100", marks=pytest.mark.requires_gpu("sm_100f")),
    ]
)
def gemm(request):
    return getattr(kernels, request.param)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (4099, 5001, 1003), (16, 512, 65536)])
def test_large_products_have_the_same_bits_every_time(gemm, dtype, shape):
    A, B = operands(*shape, getattr(torch, dtype), "cuda")
    first = gemm(A, B)
    assert_product(first, A, B)
    assert all(torch.equal(gemm(A, B), first) for _ in range(100))


@pytest.mark.parametrize("seed", range(16))
def test_any_shape_is_right(gemm, seed):
    torch.manual_seed(seed)
    shape = (2 ** (torch.rand(3) * torch.tensor([12, 13, 14]))).int().tolist()
    A, B = operands(*shape, on="cuda")
    out_dtype = (torch.bfloat16, torch.float16, torch.float32)[seed % 3]
    assert_product(gemm(A, B, out_dtype=out_dtype), A, B)


def test_it_writes_more_than_two_billion_elements(gemm):
    A, B = operands(2**15 + 8, 2**16, 64, on="cuda")
    assert_product(gemm(A, B)[-16:], A[-16:], B)


@pytest.mark.parametrize("split_k", [None, 2])
def test_each_call_in_a_graph_sees_what_the_one_before_wrote(gemm, split_k):
    A, B = operands(256, 2048, 2048, on="cuda")
    B /= 45
    chain = [A]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(10):
            chain.append(gemm(chain[-1], B, split_k=split_k))
    for _ in range(3):
        A.normal_()
        graph.replay()
        for before, after in itertools.pairwise(chain):
            assert_product(after, before, B)


def test_a_call_that_compiles_in_a_capture_leaves_its_callers_graph_to_no_collector(gemm):
    def capture(tile_n):
        A, B = operands(128, 128, 64, torch.float16, on="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            gemm(A, B, out_dtype=torch.float32, tile_n=tile_n, cta_group=2)
        return graph

    gc.disable()
    try:
        dropped = weakref.ref(capture(64))
        assert dropped() is None
        cycle = [capture(64)]
        cycle.append(cycle)
        del cycle
        capture(128).replay()
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{"split_k": 8}, {"cta_group": 2, "tile_n": 256}], ids=str)
def test_cuts_of_k_on_several_streams_at_once_do_not_hang(gemm, options):
    A, B = operands(2304, 2560, 8192, on="cuda")
    expected, results = gemm(A, B, **options), []
    assert_product(expected, A, B)
    for stream in [torch.cuda.Stream() for _ in range(4)] * 10:
        with torch.cuda.stream(stream):
            results.append(gemm(A, B, **options))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)
