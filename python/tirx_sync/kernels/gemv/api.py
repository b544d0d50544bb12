"""``splitk_gemv`` on torch tensors.

A small product takes less time on the GPU than its launch takes on the host. So the first call
with each shape makes the checks and picks the kernel, and later ones look that up.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...arch import Arch
from ...compiler import options
from .. import _checks, _ops, _torch
from . import kernel as gemv_kernel

if TYPE_CHECKING:
    import torch

_MOST_PLANS = 4096
_plans: dict[tuple[Any, ...], tuple[Callable[..., None], int]] = {}


def splitk_gemv(W: torch.Tensor, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """``W @ x`` in float16 or bfloat16, accumulated in float32, with the same bits on every run.

    It runs on the current stream and can be captured in a CUDA graph.

    Parameters
    ----------
    W, x
        CUDA tensors of shapes ``(N, K)`` and ``(K,)``. One that is not contiguous is copied.
    out
        Where to put the result: contiguous, of shape ``(N,)``, and apart from the inputs.

    Examples
    --------
    >>> y = tirx_sync.kernels.splitk_gemv(W, x)
    """
    if _ops.traced(W, x, out):
        return _ops.call_with_out("splitk_gemv", (W, x), out)
    return _run(W, x, out)


def _run(W: torch.Tensor, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    try:
        device, shape = W.device, W.shape
        dense_W, dense_x = W.contiguous(), x.contiguous()
        addresses = (dense_W.data_ptr() | dense_x.data_ptr()) % 16
        key = shape, W.dtype, device, x.shape, x.dtype, x.device, addresses, options.current()
        if out is not None:
            key += out.shape, out.dtype, out.device, out.is_contiguous()  # type: ignore[assignment]
    except AttributeError:
        _check(W, x, out)
        raise
    if (plan := _plans.get(key)) is None:
        _check(W, x, out)
        if out is not None:
            _checks.check_apart(out, W, x)
        _checks.common_gpu(W=W, x=x, out=out)
        if 0 in shape:
            return W.new_zeros(shape[0]) if out is None else out.zero_()
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _plan(W, addresses)
    if out is None:
        out = W.new_empty(shape[0])
    else:
        _checks.check_apart(out, W, x)
        _ops.wrote(out)
    launch, splits = plan
    state = _torch.launch_state("gemv", gemv_kernel.STATE_WORDS, device) if splits > 1 else None
    launch(dense_W, dense_x, out, state, splits)
    return out


def _plan(W: torch.Tensor, addresses: int) -> tuple[Callable[..., None], int]:
    (n, k), arch, dtype = W.shape, _torch.arch_of(W.device), _checks.dtype_name(W.dtype)
    func, splits = gemv_kernel.plan(n, k, (2 * k | addresses) % 16 == 0, Arch.parse(arch), dtype)
    return _torch.launcher(func, arch), splits


def _check(W: Any, x: Any, out: Any) -> None:
    _checks.check_tensor("W", W, ("float16", "bfloat16"), 2)
    dtype = (_checks.dtype_name(W.dtype),)
    _checks.check_tensor("x", x, dtype, 1)
    (n, k), length = W.shape, x.shape[0]
    if length != k:
        raise ValueError(f"x must have one element for each of W's {k} columns, got {length}")
    if out is not None:
        _checks.check_output(out, dtype, (n,))
    _checks.common_device(W=W, x=x, out=out)


def _fake(W: torch.Tensor, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    _check(W, x, out)
    return W.new_empty(W.shape[0])


def _gradient(grad: torch.Tensor, W: torch.Tensor, x: torch.Tensor) -> list[torch.Tensor]:
    return [grad.outer(x), grad @ W]


_ops.define_with_out("splitk_gemv", "Tensor W, Tensor x", _run, _fake, gradient=_gradient)
