"""gemm_sm90 or gemm_sm100, whichever this GPU runs, beside torch.mm.

Each is captured in a CUDA graph of back-to-back calls that rotate through more weights than L2
holds. The two graphs take turns, each for long enough to reach the clock that its power allows.
The figure is the median turn over the number of calls. "Apart" puts a small torch kernel after each
call, in both graphs, so that no call starts under the one before. For fp8, which torch.mm lacks,
the peer is torch._scaled_mm with scales of one.
"""

import argparse
import statistics
import sys
from collections.abc import Callable

import torch

from tirx_sync import kernels

TUNED = [
    *((4096, 4096, 4096), (8192, 8192, 8192), (2048, 2048, 2048), (8192, 8192, 512)),
    *((4096, 14336, 4096), (2304, 2048, 8192), (1024, 1024, 16384), (256, 4096, 14336)),
    *((128, 6144, 4096), (16, 4096, 14336), (1000, 3000, 5000), (512, 512, 512)),
]
# None of these went into the model of time that picks the tiles.
OTHERS = [
    *((1, 12288, 3072), (8, 3584, 18944), (32, 10240, 8192), (48, 3072, 3072)),
    *((64, 4608, 3584), (210, 5120, 8192), (384, 8192, 3584), (600, 2048, 7168)),
    *((1024, 5120, 5120), (1800, 2304, 768), (3500, 5120, 2048), (6144, 6144, 6144)),
]
# Long products of few tiles, where adding the shares of K takes much of the time.
SLOWEST = [(330, 8192, 8192), (4096, 128, 4096), (256, 256, 32768)]
ROTATED_BYTES = 256 << 20
LEAST_CALLS, MOST_CALLS = 8, 512
TURNS, TURN_MS = 7, 20

Call = Callable[[torch.Tensor], object]


def replay(graph: torch.cuda.CUDAGraph, times: int) -> float:
    """The milliseconds of one replay."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(times):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / times


def microseconds(calls: list[Call], weights: list[torch.Tensor]) -> list[float]:
    graphs = []
    for call in calls:
        call(weights[0])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for B in weights:
                call(B)
        graphs.append(graph)
    times = max(1, round(TURN_MS / min(replay(graph, 1) for graph in graphs * 2)))
    turns = [[replay(graph, times) for graph in graphs] for _ in range(TURNS)]
    return [1000 * statistics.median(each) / len(weights) for each in zip(*turns, strict=True)]


def operands(m: int, n: int, k: int, dtype: torch.dtype) -> tuple[torch.Tensor, list[torch.Tensor]]:
    count = min(max(-(-ROTATED_BYTES // (n * k * dtype.itemsize)), LEAST_CALLS), MOST_CALLS)
    A, *weights = (torch.randn(rows, k, device="cuda").to(dtype) for rows in (m, *[n] * count))
    return A, weights


def compare(gemm: Callable[..., torch.Tensor], m: int, n: int, k: int, dtype: torch.dtype) -> list:
    A, weights = operands(m, n, k, dtype)
    C, one = gemm(A, weights[0]), torch.ones((), device="cuda")
    exact = A.double() @ weights[0].double().T
    assert (C - exact).norm() < 2**-8 * exact.norm()
    small = torch.zeros(8, device="cuda")

    def ours(B: torch.Tensor) -> object:
        return gemm(A, B, C)

    def peer(B: torch.Tensor) -> object:
        if dtype.itemsize == 1:
            return torch._scaled_mm(A, B.T, one, one, out_dtype=C.dtype, out=C)
        return torch.mm(A, B.T, out=C)

    mine, theirs = microseconds([ours, peer], weights)
    apart = microseconds([lambda B, f=f: (f(B), small.neg_()) for f in (ours, peer)], weights)
    ratios = [mine / theirs, apart[0] / apart[1]]
    print(f"| {m} x {n} x {k} | {mine:.1f} | {theirs:.1f} | {ratios[0]:.2f} | {ratios[1]:.2f} |")
    return ratios


def gemm_of_this_gpu() -> Callable[..., torch.Tensor]:
    major = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 0
    if (gemm := {9: kernels.gemm_sm90, 10: kernels.gemm_sm100}.get(major)) is None:
        sys.exit("needs a Hopper or Blackwell GPU")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    return gemm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="MxNxK", help="instead of the usual ones")
    parser.add_argument(
        "--dtype", default="bfloat16", choices=["bfloat16", "float16", "float8_e4m3fn"]
    )
    arguments, gemm = parser.parse_args(), gemm_of_this_gpu()
    given = [tuple(map(int, shape.split("x"))) for shape in arguments.shapes]
    for shapes in [given] if given else [TUNED, OTHERS, SLOWEST]:
        print(f"| M x N x K | {gemm.__name__}, us | torch, us | Ratio | Apart |\n{'|---' * 5}|")
        ratios = [compare(gemm, *shape, getattr(torch, arguments.dtype)) for shape in shapes]
        together, apart = map(statistics.geometric_mean, zip(*ratios, strict=True))
        print(f"| Geometric mean | | | {together:.3f} | {apart:.3f} |")


if __name__ == "__main__":
    main()
