"""Compute an op on the CPU as CUDA's kernel would, where the two differ by design."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..device import Device
from . import block_scaled, state
from .traits import Call

_HALF = (torch.float16, torch.bfloat16)
_MMA_DEPTH = 16
_RANKS = {"mm": 2, "addmm": 2, "addmm_": 2, "bmm": 3, "baddbmm": 3, "baddbmm_": 3}
# On 16-bit floats, CUDA accumulates these in float32. The CPU does not, or is very slow.
_WIDENED = frozenset(
    "sum nansum mean prod var std var_mean std_mean norm linalg_vector_norm logsumexp trace cumsum "
    "cumprod logcumsumexp _softmax _safe_softmax _log_softmax _softmax_backward_data "
    "_log_softmax_backward_data nll_loss_forward nll_loss2d_forward embedding_dense_backward "
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d mv addmv dot vdot convolution "
    "convolution_backward native_layer_norm native_layer_norm_backward native_group_norm "
    "native_group_norm_backward".split()
)
_FLOAT32_RESULTS = {"native_layer_norm": (1, 2)}
_FLOAT32_OPERANDS = ("mean", "rstd")
_Generator: Any = torch.Generator


class GeneratorType(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Generator)


class Generator(_Generator, metaclass=GeneratorType):
    """A CUDA generator draws the CPU's numbers for its seed, which are not a GPU's."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _Generator(device) if state.gpu_named(device) is None else super().__new__(cls)

    def __init__(self, device: Any = "cpu") -> None:
        self._gpu = state.gpu_named(device)

    @property
    def device(self) -> torch.device:
        return state.device(self._gpu)


_generators: weakref.WeakKeyDictionary[Device, Generator] = weakref.WeakKeyDictionary()


def generator_of(device: Device) -> Generator:
    """A GPU's default generator, which is apart from the CPU's."""
    if device not in _generators:
        _generators[device] = Generator(device.index)
    return _generators[device]


def run(call: Call, device: Device) -> Any:
    if call.name in _RANKS and _uses_tensor_cores(call):
        return _multiply(call)
    if block_scaled.applies(call):
        return block_scaled.multiply(call)
    if call.name in _WIDENED and _is_all_half(call):
        return _run_widened(call)
    if torch.Tag.nondeterministic_seeded not in call.op.tags:
        return call.op(*call.args, **call.kwargs)
    # Not every random op takes a generator, so the CPU's default one stands in for a moment.
    saved, generator = torch.default_generator.get_state(), generator_of(device)
    torch.default_generator.set_state(generator.get_state())
    try:
        return call.op(*call.args, **call.kwargs)
    finally:
        generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(saved)


def _inputs(call: Call) -> dict[str, Tensor]:
    named = call.named.items()
    return {k: v for k, v in named if isinstance(v, Tensor) and k not in call.traits.outs}


def _is_all_half(call: Call) -> bool:
    """If the dtypes are mixed, torch's own op computes, or raises the error."""
    floats = (t for k, t in _inputs(call).items() if k not in _FLOAT32_OPERANDS)
    dtypes = {t.dtype for t in (*floats, *call.targets) if t.is_floating_point()}
    plain = call["dtype"] in (None, *dtypes) and not call["half_to_float"]
    return plain and len(dtypes) == 1 and call.operands[0].dtype in _HALF


def _run_widened(call: Call) -> Any:
    dtype = call.operands[0].dtype

    def widen(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.float() if value.dtype is dtype else value
        return torch.float32 if value is dtype else value

    args, kwargs = tree_map(widen, (call.args, call.kwargs))
    results = call.op(*args, **kwargs)
    wide = [results] if isinstance(results, Tensor) else list(results)
    if call.targets:
        pairs = zip(call.targets, wide, strict=True)
        narrow = [out.resize_(result.shape).copy_(result) for out, result in pairs]
    else:
        kept = _FLOAT32_RESULTS.get(call.name, ())
        narrow = [t if t is None or i in kept else t.to(dtype) for i, t in enumerate(wide)]
    return narrow[0] if isinstance(results, Tensor) else tuple(narrow)


def _uses_tensor_cores(call: Call) -> bool:
    """Whether a product is of 16-bit floats, or has ``out_dtype``, and is well formed."""
    *addend, a, b = _inputs(call).values()
    wanted = call["out_dtype"]
    if wanted is not None:  # The CPU has no such kernel to raise these.
        if wanted is not a.dtype and not (wanted is torch.float32 and a.dtype in _HALF):
            raise RuntimeError(
                "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs"
            )
        if a.dtype is not b.dtype or any(t.dtype not in (a.dtype, wanted) for t in addend):
            raise RuntimeError(f"the operands of {call.name} must have the same dtype")
        if any(out.dtype is not wanted for out in call.targets):
            raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
        return True
    fit = a.ndim == b.ndim == _RANKS[call.name] and a.shape[-1] == b.shape[-2]
    return fit and a.dtype in _HALF and all(t.dtype is a.dtype for t in call.operands)


def _multiply(call: Call) -> Tensor:
    """Add up a product in the steps of a tensor core.

    On a GPU, a kernel that walks K in order gives the same bits as cuBLAS, and tests rely on that.
    """
    inputs = _inputs(call).values()
    *addend, a, b = (t.float() if t.dtype in _HALF else t for t in inputs)
    product = torch.mm if _RANKS[call.name] == 2 else torch.bmm
    steps = map(product, a.split(_MMA_DEPTH, -1), b.split(_MMA_DEPTH, -2))
    total = functools.reduce(Tensor.add_, steps).mul_(call.named.get("alpha", 1))
    if addend and (beta := call.named.get("beta", 1)):
        total.add_(addend[0], alpha=beta)
    for out in call.targets:
        return out.resize_(total.shape).copy_(total)
    return total.to(call["out_dtype"] or call.operands[0].dtype)
