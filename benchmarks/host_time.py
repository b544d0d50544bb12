"""The host's time for one eager call of splitk_gemv, beside torch.mv, on a GPU.

The figure is the median of rounds of calls that the two take in turn. A round is too short to fill
the driver's queue, and the clock stops before the GPU is waited for.
"""

import statistics
import time
from collections.abc import Callable

import torch

from tirx_sync.kernels import splitk_gemv

SHAPES = [(64, 512), (256, 8192), (4096, 4096)]
CALLS = 200
ROUNDS = 31


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.perf_counter() - start) / CALLS


def compare(n: int, k: int) -> None:
    W, x, y = (torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in ((n, k), k, n))
    calls = [
        lambda: splitk_gemv(W, x),
        lambda: torch.mv(W, x),
        lambda: splitk_gemv(W, x, out=y),
        lambda: torch.mv(W, x, out=y),
    ]
    torch.testing.assert_close(calls[0]().double(), W.double() @ x.double(), rtol=2**-8, atol=1e-2)
    rounds = [list(map(microseconds, calls)) for _ in range(ROUNDS)]
    ours, peer, ours_out, peer_out = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"| {n} x {k} | {ours:.1f} | {peer:.1f} | {ours / peer:.2f} | {ours_out / peer_out:.2f} |"
    )


def main() -> None:
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    print("| N x K | splitk_gemv, us | torch.mv, us | Ratio | Ratio with out= |")
    print("|---|---|---|---|---|")
    for shape in SHAPES:
        compare(*shape)


if __name__ == "__main__":
    main()
