"""gemm_sm100 beside torch.matmul, on an SM100. It has not been timed: we have no such GPU.

Each is captured in a CUDA graph of back-to-back calls that rotate through more operands than L2
holds. The two graphs are replayed in turn, so that both meet the same clocks and temperature. The
figure is the median replay over the number of calls. For fp8, which torch.matmul lacks, the peer
is torch._scaled_mm with scales of one. ``--sweep`` also reports the best tile and split.
"""

import argparse
import functools
import itertools
import statistics
import sys
from collections.abc import Callable

import torch

from tirx_sync.arch import TCGEN05
from tirx_sync.kernels import gemm_sm100
from tirx_sync.toolchain import gpu

# M, N, K and split_k.
PROBLEMS = [
    (1024, 1024, 1024, 1),
    (4096, 4096, 4096, 1),
    (8192, 8192, 8192, 1),
    (4096, 14336, 4096, 1),
    (4000, 5008, 3008, 1),
    (128, 4096, 14336, 2),
    (256, 512, 65536, 8),
]
DTYPES = (torch.float16, torch.bfloat16, torch.float8_e4m3fn)
ROTATED_BYTES = 512 << 20
LEAST_CALLS = 20
REPLAYS = 15

Call = Callable[..., object]


def microseconds(calls: list[Call], inputs: list[tuple[torch.Tensor, ...]]) -> list[float]:
    count = max(LEAST_CALLS, len(inputs))
    graphs: dict[torch.cuda.CUDAGraph, list[float]] = {}
    for call in calls:
        call(*inputs[0])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for A, B in itertools.islice(itertools.cycle(inputs), count):
                call(A, B)
        graphs[graph] = []
    for graph in list(graphs) * REPLAYS:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        graphs[graph].append(1000 * start.elapsed_time(end) / count)
    return [statistics.median(times) for times in graphs.values()]


def compare(m: int, n: int, k: int, split_k: int, dtype: torch.dtype, sweep: bool) -> None:
    inputs = [
        tuple(torch.randn(rows, k, device="cuda").to(dtype) for rows in (m, n))
        for _ in range(-(-ROTATED_BYTES // ((m + n) * k * dtype.itemsize)))
    ]
    A, B = inputs[0]
    C, one = gemm_sm100(A, B, split_k=split_k), torch.ones((), device="cuda")
    torch.testing.assert_close(C.double(), A.double() @ B.double().T, rtol=2**-8, atol=2e-5 * k)

    def peer(A: torch.Tensor, B: torch.Tensor) -> object:
        if dtype.itemsize == 1:
            return torch._scaled_mm(A, B.T, one, one, out_dtype=C.dtype, out=C)
        return torch.matmul(A, B.T, out=C)

    settings = [{"split_k": split_k}] + [
        {"cta_group": cta_group, "tile_n": tile_n, "split_k": splits}
        for cta_group, tile_n in itertools.product((1, 2), (64, 128, 256))
        for splits in sorted({1, split_k, 2 * split_k})
        if sweep
    ]
    calls = [functools.partial(gemm_sm100, out=C, **setting) for setting in settings]
    theirs, *ours = microseconds([peer, *calls], inputs)
    best = f" {min(ours) / theirs:.2f} with {settings[ours.index(min(ours))]} |" * sweep
    print(
        f"| {m} x {n} x {k} | {dtype} | {split_k} | {ours[0]:.1f} | {theirs:.1f} "
        f"| {ours[0] / theirs:.2f} | {2e-6 * m * n * k / ours[0]:.0f} |{best}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="also time every tile and more splits")
    sweep = parser.parse_args().sweep
    if not gpu.visible() or not TCGEN05.on(gpu.visible()[0].arch):
        sys.exit(f"needs a GPU for {TCGEN05}")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    columns = ["M x N x K", "dtype", "split_k", "gemm_sm100, us", "torch, us", "Ratio", "TFLOP/s"]
    columns += ["Best ratio"] * sweep
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for dtype, problem in itertools.product(DTYPES, PROBLEMS):
        compare(*problem, dtype, sweep)


if __name__ == "__main__":
    main()
