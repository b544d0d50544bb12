"""``torch.autocast("cuda")``. torch's own casts skip tensors that are on the CPU underneath."""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .state import tensors_in
from .storage import allocation_of

_KEY = torch._C.DispatchKey.AutocastCUDA
# Of the ops that torch autocasts on CUDA, these run in the lower precision, and these in that of
# their widest operand. The others run in float32.
_LOWERED = frozenset(
    "addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear "
    "matmul mm mv prelu _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d "
    "conv_transpose2d conv_transpose3d convolution cudnn_convolution cudnn_convolution_transpose "
    "gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell "
    "scaled_dot_product_attention _scaled_dot_product_flash_attention".split()
)
_PROMOTED = frozenset(
    "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add "
    "tensordot vdot".split()
)
# On a GPU these reach cuDNN's op, which autocast lowers.
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_UNSAFE = "binary_cross_entropy"  # torch's own kernel raises the error.


def scope(on_gpu: bool) -> contextlib.AbstractContextManager[Any]:
    """Around a call into torch. CUDA tensors follow CUDA's autocast, and not the CPU's."""
    stack = contextlib.ExitStack()
    if on_gpu and torch.is_autocast_enabled("cpu"):
        stack.enter_context(torch.autocast("cpu", enabled=False))
    if on_gpu and torch.is_autocast_enabled("cuda"):
        _register()
        stack.enter_context(torch._C._IncludeDispatchKeyGuard(_KEY))
    return stack


@functools.cache
def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        stock = torch._C._dispatch_get_registrations_for_dispatch_key(_KEY.name)
        for qualified in *stock, *(f"aten::{name}.input" for name in _RECURRENT):
            namespace, _, full_name = qualified.partition("::")
            name, _, overload = full_name.partition(".")
            if namespace == "aten" and name != _UNSAFE:
                op = getattr(getattr(torch.ops.aten, name), overload or "default")
                library.impl(op, functools.partial(_cast_and_call, op, name), _KEY.name)
    return library


def _is_eligible(tensor: Tensor) -> bool:
    narrow = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return narrow and allocation_of(tensor) is not None


def _cast_and_call(op: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
        eligible = filter(_is_eligible, tensors_in((*args, *kwargs.values())))
        narrowest = name in _PROMOTED and all(t.dtype is not torch.float32 for t in eligible)
        lowered = name in _LOWERED or name in _RECURRENT or narrowest
        dtype = torch.get_autocast_dtype("cuda") if lowered else torch.float32
        args, kwargs = tree_map_only(
            Tensor, lambda t: t.to(dtype) if _is_eligible(t) else t, (args, kwargs)
        )
        return op(*args, **kwargs)
