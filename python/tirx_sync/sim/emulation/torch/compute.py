"""Compute an op on the CPU as CUDA's kernel would, where the two differ by design."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

_HALF = (torch.float16, torch.bfloat16)
_MMA_DEPTH = 16
_PRODUCTS = {aten.mm: aten.mm, aten.addmm: aten.mm, aten.bmm: aten.bmm, aten.baddbmm: aten.bmm}
# On 16-bit floats, CUDA accumulates these in float32. The CPU does not, or is very slow.
# With each op stand the results that stay in float32.
_WIDENED = {
    aten.mv.default: (),
    aten.addmv.default: (),
    aten.dot.default: (),
    aten.convolution.default: (),
    aten.convolution_backward.default: (),
    aten.native_layer_norm.default: (1, 2),
    aten.native_layer_norm_backward.default: (),
}

generator = torch.Generator()
"""The GPU's default generator, which is apart from the CPU's."""


def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op.overloadpacket in _PRODUCTS and args[0].dtype in _HALF and _is_well_formed(op, args):
        return _multiply(op, *args, **kwargs)
    if op in _WIDENED and (dtype := args[0].dtype) in _HALF:
        return _run_widened(op, dtype, args, kwargs)
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op(*args, **kwargs)
    # Not every random op takes a generator, so the CPU's default one stands in for a moment.
    saved = torch.default_generator.get_state()
    torch.default_generator.set_state(generator.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(saved)


def _run_widened(op: Any, dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if op is not aten.native_layer_norm_backward.default and any(t.dtype != dtype for t in tensors):
        return op(*args, **kwargs)  # For torch's own error.
    results = op(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
    if isinstance(results, torch.Tensor):
        return results.to(dtype)
    return tuple(
        result if result is None or index in _WIDENED[op] else result.to(dtype)
        for index, result in enumerate(results)
    )


def _is_well_formed(op: Any, args: tuple[Any, ...]) -> bool:
    """If a product is not, torch's own op raises the error."""
    *_, a, b = tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    rank = 2 if _PRODUCTS[op.overloadpacket] is aten.mm else 3
    fit = a.ndim == b.ndim == rank and a.shape[-1] == b.shape[-2]
    return fit and all(tensor.dtype == a.dtype for tensor in tensors)


def _multiply(
    op: Any, *args: Any, alpha: float = 1, beta: float = 1, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Add up a product of 16-bit floats in the steps of a tensor core.

    On a GPU, a kernel that walks K in order gives the same bits as cuBLAS, and tests rely on that.
    """
    *addend, a, b = (arg.float() for arg in args if isinstance(arg, torch.Tensor))
    steps = map(_PRODUCTS[op.overloadpacket], a.split(_MMA_DEPTH, -1), b.split(_MMA_DEPTH, -2))
    total = functools.reduce(torch.Tensor.add_, steps).mul_(alpha)
    if addend and beta:
        total.add_(addend[0], alpha=beta)
    if out is not None:
        return out.resize_(total.shape).copy_(total)
    return total.to(args[-1] if isinstance(args[-1], torch.dtype) else args[0].dtype)
