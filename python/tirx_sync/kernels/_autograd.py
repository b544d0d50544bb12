"""What autograd must know of a kernel: its gradient or that it has none, and what it writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

Gradient = Callable[..., Sequence[torch.Tensor]]
"""Takes the result's gradient and the input tensors, and gives the gradient of each input."""


def is_recording(*arguments: Any) -> bool:
    if torch.is_grad_enabled():
        for value in arguments:
            if isinstance(value, torch.Tensor) and value.requires_grad:
                return True
    return forward_ad._current_level >= 0


def record(
    name: str,
    run: Callable[[], Any],
    tensors: Sequence[torch.Tensor],
    written: Sequence[torch.Tensor],
    gradient: Gradient | None,
) -> Any:
    """``run()``, as a node of the autograd graph.

    Backward raises if it reaches a tensor that was written in place, or if there is no
    ``gradient``. So a program that only runs forward needs no ``no_grad``.
    """
    if not written:
        return _Node.apply(name, run, gradient, *tensors)
    for tensor in written:  # A copy to itself moves no data, and gives the tensor this history.
        tensor.copy_(_Node.apply(name, tensor.detach, None, *tensors))
    with torch.no_grad():
        return run()


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Any], gradient: Any, *tensors: Any) -> Any:
        ctx.op_name, ctx.gradient = name, gradient
        if gradient is None:
            ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in tensors]
        else:
            ctx.save_for_backward(*tensors)
        return run()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        if ctx.gradient is not None:
            return None, None, None, *ctx.gradient(grad, *ctx.saved_tensors)
        return None, None, None, *(_refuse(grad, ctx.op_name, *each) for each in ctx.inputs)


def _raise(_grad: torch.Tensor, name: str, *_: Any) -> torch.Tensor:
    kernel = name.removesuffix("_out")
    raise RuntimeError(
        f"derivative for tirx_sync's {kernel}{' with out=' * (kernel != name)} is not implemented. "
        "Call it under torch.no_grad(), or on detached tensors"
    )


# The refusal is an op, because torch.compile traces a backward pass that may never run.
_LIBRARY = torch.library.Library("tirx_sync", "FRAGMENT")
_LIBRARY.define("no_gradient(Tensor grad, str name, SymInt[] shape, ScalarType dtype) -> Tensor")
_LIBRARY.impl("no_gradient", _raise, "CompositeExplicitAutograd")
torch.library.register_fake(
    "tirx_sync::no_gradient",
    lambda grad, _name, shape, dtype: grad.new_empty(shape, dtype=dtype),
    lib=_LIBRARY,
)
_refuse = torch.ops.tirx_sync.no_gradient.default
