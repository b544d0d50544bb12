"""splitk_gemv beside torch.mv, on a GPU.

Each is captured in a CUDA graph of back-to-back calls that rotate through 240 MiB of matrices or
more, far more than L2 holds. The figure is the median replay over the number of calls. "Apart" puts
a small torch kernel after each call, in both graphs, so that no call starts under the one before.
"""

import torch
from cuda_graphs import microseconds

from tirx_sync.kernels import splitk_gemv

SHAPES = [
    *((256, 65536), (1024, 32768), (4096, 14336)),
    *((16384, 128), (2048, 2048), (4096, 2880), (4096, 4099)),
]
ROTATED_BYTES = 512 << 20


def compare(n: int, k: int) -> None:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    matrices = [random(n, k) for _ in range(-(-ROTATED_BYTES // (2 * n * k)))]
    x, y = random(k), random(n)
    exact = matrices[0].double() @ x.double()
    torch.testing.assert_close(splitk_gemv(matrices[0], x).double(), exact, rtol=2**-8, atol=1e-2)
    ours, peer, ours_apart, peer_apart = (
        microseconds(call, matrices)
        for call in (
            lambda W: splitk_gemv(W, x, out=y),
            lambda W: torch.mv(W, x, out=y),
            lambda W: splitk_gemv(W, x, out=y).neg_(),
            lambda W: torch.mv(W, x, out=y).neg_(),
        )
    )
    print(
        f"| {n} x {k} | {ours:.1f} | {peer:.1f} | {ours / peer:.2f} "
        f"| {2e-6 * n * k / ours:.2f} | {ours_apart / peer_apart:.2f} |"
    )


def main() -> None:
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    print("| N x K | splitk_gemv, us | torch.mv, us | Ratio | TB/s | Ratio apart |")
    print("|---|---|---|---|---|---|")
    for n, k in SHAPES:
        compare(n, k)


if __name__ == "__main__":
    main()
