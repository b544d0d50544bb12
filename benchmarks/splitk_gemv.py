"""splitk_gemv beside torch.mv, on a GPU.

Each is captured in a CUDA graph of back-to-back calls, each on a matrix of its own until those
come to 512 MiB. The figure is the median replay over the number of calls. "Apart" puts a small
torch kernel after each call, in both graphs, so that no call starts under the one before.
"""

import argparse
import statistics

import torch
from cuda_graphs import CALLS, microseconds

from tirx_sync.kernels import splitk_gemv

SHAPES = [
    *((256, 65536), (1024, 32768), (4096, 14336), (16384, 128), (2048, 2048), (4096, 2880)),
    *((4096, 4099), (151936, 896), (4864, 896), (896, 4864), (262144, 64)),
]
# The hidden size, the MLP's width and the vocabulary of public models.
MODELS = {
    "GPT-2": (768, 3072, 50257),
    "SmolLM2 135M": (576, 1536, 49152),
    "SmolLM2 360M": (960, 2560, 49152),
    "Gemma 3 1B": (1152, 6912, 262144),
    "TinyLlama": (2048, 5632, 32000),
    "Phi-3 mini": (3072, 8192, 32064),
    "Qwen3 4B": (2560, 9728, 151936),
    "Qwen2.5 7B": (3584, 18944, 152064),
    "Falcon 7B": (4544, 18176, 65024),
    "Llama 2 13B": (5120, 13824, 32000),
    "Llama 3 70B": (8192, 28672, 128256),
}
ROTATED_BYTES = 512 << 20


def compare(n: int, k: int, dtype: torch.dtype) -> tuple[float, float, float]:
    """Our microseconds, and our ratios to torch.mv, back to back and apart."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=dtype)

    matrices = [random(n, k) for _ in range(min(-(-ROTATED_BYTES // (2 * n * k)), CALLS))]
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
    return ours, ours / peer, ours_apart / peer_apart


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--models", action="store_true", help="the layers of public models")
    args = parser.parse_args()
    layers = [
        shape
        for hidden, mlp, words in MODELS.values()
        for shape in ((hidden, hidden), (mlp, hidden), (hidden, mlp), (words, hidden))
    ]
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    print("| N x K | us | TB/s | Ratio to torch.mv | Ratio apart |\n|---|--:|--:|--:|--:|")
    apart = []
    for n, k in layers if args.models else SHAPES:
        ours, ratio, ratio_apart = compare(n, k, getattr(torch, args.dtype))
        apart.append(ratio_apart)
        rate = 2e-6 * n * k / ours
        print(f"| {n} x {k} | {ours:.1f} | {rate:.2f} | {ratio:.2f} | {ratio_apart:.2f} |")
    mean = statistics.geometric_mean(apart)
    print(f"Apart: {min(apart):.2f} to {max(apart):.2f}, and a geometric mean of {mean:.2f}")


if __name__ == "__main__":
    main()
