"""Compute an op on the CPU as CUDA's kernel would, where the two differ by design."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

_HALF = (torch.float16, torch.bfloat16)
# On 16-bit floats, CUDA accumulates these in float32. The CPU does not, or is very slow. With each
# stand the results that stay in float32.
_WIDENED = {
    aten.mm.default: (),
    aten.bmm.default: (),
    aten.addmm.default: (),
    aten.baddbmm.default: (),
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
