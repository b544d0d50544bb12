"""Checks on the tensors that the kernels take. All but ``check_apart`` suit fake tensors too."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_tensor(name: str, value: Any, dtypes: tuple[str, ...], ndim: int) -> None:
    import torch

    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(value).__name__}")
    if dtype_name(value.dtype) not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(dtypes)}, got {value.dtype}")
    if value.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-dimensional, got shape {tuple(value.shape)}")


def check_output(out: Any, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> None:
    check_tensor("out", out, dtypes, len(shape))
    if out.shape != shape or not out.is_contiguous():
        raise ValueError(
            f"out must be contiguous and of shape {shape}, "
            f"got shape {tuple(out.shape)} with strides {out.stride()}"
        )


def check_apart(out: torch.Tensor, *inputs: torch.Tensor) -> None:
    """Refuse a contiguous ``out`` that shares memory with an input."""
    start, size = out.data_ptr(), out.nbytes
    for tensor in inputs:
        span = tensor.nbytes
        if span and not tensor.is_contiguous():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            span = (1 + sum((n - 1) * step for n, step in steps)) * tensor.itemsize
        if span and size and -size < start - tensor.data_ptr() < span:
            raise ValueError("out must not overlap an input")


def common_device(**tensors: torch.Tensor | None) -> torch.device:
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        found = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise ValueError(f"the tensors must be on one device, got {found}")
    return next(iter(devices.values()))


def common_gpu(**tensors: torch.Tensor | None) -> torch.device:
    if (device := common_device(**tensors)).type != "cuda":
        first = next(iter(tensors))
        raise ValueError(f"the tensors must be on one CUDA device, got {first} on {device}")
    return device
