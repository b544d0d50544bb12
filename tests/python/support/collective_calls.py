"""One call of each collective, as every rank's arguments and a comparison with torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass
class Call:
    """``kernels.<name>(*arguments[rank], memory, **options[rank])``, and then ``check(rank)``."""

    name: str
    arguments: list[tuple]
    check: Callable[[int], None]
    options: list[dict]


def tensors(world, shape, dtype, device="cpu"):
    """A random tensor for each rank. Those of odd ranks start off a 16-byte boundary."""
    count = math.prod(shape)
    values = [torch.randn(count + rank % 2).to(dtype).to(device) for rank in range(world)]
    return [value[rank % 2 :].view(shape) for rank, value in enumerate(values)]


def in_order(parts):
    """Their sum in float32 in the order of the ranks, rounded once."""
    return sum((part.float() for part in parts[1:]), parts[0].float()).to(parts[0].dtype)


def assert_close(actual, expected, ulps=0, atol=0):
    eps = ulps * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(
        actual.double().cpu(), expected.double().cpu(), rtol=eps, atol=eps + atol
    )


def all_reduce(world, dtype, length, ulps=0, device="cpu", **options):
    xs = tensors(world, (length,), dtype, device)
    total = in_order(xs)
    return Call(
        "all_reduce",
        [(x,) for x in xs],
        lambda rank: assert_close(xs[rank], total, ulps),
        [options] * world,
    )


def all_gather(world, dtype, length, ulps=0, device="cpu"):
    xs, outs = (tensors(world, shape, dtype, device) for shape in ((length,), (world, length)))
    whole = torch.stack([x.float() for x in xs])
    xs[-1] = outs[-1][-1].copy_(xs[-1])  # The last rank gathers in place.
    arguments = list(zip(outs, xs, strict=True))
    return Call("all_gather", arguments, lambda rank: assert_close(outs[rank], whole), [{}] * world)


def reduce_scatter(world, dtype, length, ulps=0, device="cpu"):
    outs, xs = (tensors(world, shape, dtype, device) for shape in ((length,), (world, length)))
    total = in_order(xs)
    outs[-1] = xs[-1][-1]  # The last rank scatters in place.
    return Call(
        "reduce_scatter",
        list(zip(outs, xs, strict=True)),
        lambda rank: assert_close(outs[rank], total[rank], ulps),
        [{}] * world,
    )


def all_reduce_rms_norm(world, dtype, shape, ulps=0, device="cpu"):
    xs, residuals, weights = (tensors(world, s, dtype, device) for s in (shape, shape, shape[-1:]))
    updated = [residual + in_order(xs) for residual in residuals]

    def check(rank):
        assert_close(residuals[rank], updated[rank], 2 * ulps)
        normal = torch.rms_norm(residuals[rank].double(), shape[-1:], weights[rank].double(), 0.25)
        assert_close(xs[rank], normal, 0.5, atol=1e-5)

    arguments = list(zip(xs, residuals, weights, strict=True))
    return Call("all_reduce_rms_norm", arguments, check, [{"eps": 0.25}] * world)


def gemm_all_reduce(world, dtype, shape, ulps=0, device="cpu", out_dtype=None):
    """Small integers make each rank's product exact before it is rounded. K grows with the rank."""
    m, n, k = shape
    inputs = torch.float16 if dtype == torch.float32 else dtype
    As, Bs = (
        [torch.randint(-4, 5, (rows, k + 16 * r)).to(inputs).to(device) for r in range(world)]
        for rows in (m, n)
    )
    outs = tensors(world, (m, n), out_dtype or dtype, device)
    products = [(A.float() @ B.float().T).to(outs[0].dtype) for A, B in zip(As, Bs, strict=True)]
    return Call(
        "gemm_all_reduce",
        list(zip(As, Bs, strict=True)),
        lambda rank: assert_close(outs[rank], in_order(products), ulps),
        [{"out": out} for out in outs],
    )
