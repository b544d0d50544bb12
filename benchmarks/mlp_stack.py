"""The one-launch MLP stack of examples/mlp_stack.py beside torch.compile, on sm_90 or later.

torch.compile has coordinate-descent tuning on, which makes it generate and tune its own kernels for
products with one row. Each side is captured in a CUDA graph of back-to-back calls, and checked
against torch in float32. The weights are far more than L2 holds.
"""

import sys
from pathlib import Path

import torch
import tvm
from cuda_graphs import microseconds

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples import mlp_stack as example

LAYERS, CTAS = 16, 128
SHAPES = [(1024, 3072), (2048, 8192)]


def compare(dim: int, hidden: int) -> None:
    inputs = example.random_inputs(LAYERS, dim, hidden, "cuda")
    x, *weights = inputs
    func = example.mlp_stack(LAYERS, dim, hidden, CTAS)
    kernel = tvm.compile(func, target="cuda", tir_pipeline="tirx")
    h = x.new_empty(hidden)
    state = x.new_zeros(example.state_bytes(LAYERS), dtype=torch.uint8)
    layers = [[layer.clone() for layer in weight] for weight in weights]
    compiled = torch.compile(
        example.reference,
        fullgraph=True,
        dynamic=False,
        options={"coordinate_descent_tuning": True},
    )

    def ours(x: torch.Tensor) -> torch.Tensor:
        kernel(x, *weights, h, state)
        return x

    def peer(x: torch.Tensor) -> torch.Tensor:
        return compiled(x[None], *layers)[0]

    first = ours(x.clone())
    errors = [example.relative_error(result, inputs) for result in (first, peer(x))]
    us, peer_us = (microseconds(call, [x.clone()]) / LAYERS for call in (ours, peer))
    if not (all(error < 0.02 for error in errors) and torch.equal(ours(x.clone()), first)):
        raise AssertionError(f"a result is wrong or has changed; the errors are {errors}")
    print(
        f"| {dim} x {hidden} | {us:.2f} | {peer_us:.2f} | {us / peer_us:.2f} "
        f"| {6e-6 * dim * hidden / us:.2f} | {errors[0]:.2%} | {errors[1]:.2%} |"
    )


def main() -> None:
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    print("| Layer | us a layer | torch.compile, us | Ratio | TB/s | Error | torch.compile's |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for dim, hidden in SHAPES:
        compare(dim, hidden)


if __name__ == "__main__":
    main()
