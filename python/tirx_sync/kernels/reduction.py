"""Summing a tensor across the GPUs of one host: which kernel, and on which bytes."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from ..arch import FP8, MULTIMEM_FP8, Arch
from . import _checks, reduction_kernels
from .symmetric import SymmetricMemory

Algorithm = Literal["one_shot", "two_shot", "multimem"]

WORLDS = range(2, 9)
_WIDE = ("float32", "float16", "bfloat16")
_NARROW = ("float8_e4m3fn", "float8_e5m2")
_MOST_BYTES_PER_LAUNCH = 1 << 30  # The kernels index with 32 bits.


def all_reduce_bytes(world: int, chunk: int = 32 << 20) -> int:
    """The symmetric memory that :func:`all_reduce` needs, to move ``chunk`` bytes per launch."""
    return reduction_kernels.staging_offset(world) + -(-chunk // 16) * 16


def check_request(dtype: str, algorithm: str | None, arch: str) -> None:
    """Refuse what no group of GPUs of this architecture could do."""
    allowed = _WIDE + _NARROW if FP8.on(Arch.parse(arch)) else _WIDE
    if dtype not in allowed:
        raise ValueError(f"on {arch}, tensor must be one of {', '.join(allowed)}, got {dtype}")
    if algorithm not in (None, "one_shot", "two_shot", "multimem"):
        raise ValueError(
            f"algorithm must be 'one_shot', 'two_shot', 'multimem' or None, got {algorithm!r}"
        )


def _against_multimem(dtype: str, memory: SymmetricMemory) -> str | None:
    if not memory.multicast:
        return "a multicast address, and these GPUs have none"
    if dtype in _NARROW and not MULTIMEM_FP8.on(Arch.parse(memory.arch)):
        return f"{MULTIMEM_FP8} for {dtype}, and the target is {memory.arch}"
    return None


def choose(nbytes: int, dtype: str, memory: SymmetricMemory) -> Algorithm:
    """The algorithm for a message. docs/kernels.md derives the thresholds."""
    if nbytes <= (256 if memory.world <= 4 else 128) << 10:
        return "one_shot"
    return "two_shot" if memory.world == 2 or _against_multimem(dtype, memory) else "multimem"


def _bytes_of(tensor: Any, memory: SymmetricMemory) -> tuple[Any, int]:
    """``tensor`` as a flat view of bytes, and its address."""
    if isinstance(tensor, np.ndarray) and memory.simulated:
        if tensor.flags.c_contiguous:
            return tensor.reshape(-1).view("uint8"), tensor.ctypes.data
        strides = tensor.strides
    else:
        import torch

        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"tensor must be a torch tensor, got {type(tensor).__name__}")
        if not memory.simulated:
            _checks.common_gpu(tensor=tensor, memory=memory.local)
        if tensor.is_contiguous():
            return tensor.detach().reshape(-1).view(torch.uint8), tensor.data_ptr()
        strides = tensor.stride()
    raise ValueError(f"tensor must be contiguous, got the strides {strides}")


def all_reduce(tensor: Any, memory: SymmetricMemory, *, algorithm: Algorithm | None = None) -> None:
    """Start replacing ``tensor`` with its sum over the ranks of ``memory``.

    Every rank makes the same calls in the same order, with tensors of one size and dtype, and gets
    the same bits. ``tirx_sync.distributed.all_reduce`` does this for a process group.

    Parameters
    ----------
    tensor
        Contiguous, in float32, float16, bfloat16 or, from sm_89, fp8. On the GPU of ``memory``; for
        simulated memory, a NumPy array or a CPU tensor.
    memory
        Of :func:`all_reduce_bytes`, on 2 to 8 ranks, and used for nothing else.
    algorithm
        By default, chosen by the size and the hardware.

    Examples
    --------
    >>> machine = sim.Machine(gpus=4)
    >>> ranks = SymmetricMemory.simulate(machine, all_reduce_bytes(4))
    >>> for array, memory in zip(arrays, ranks):
    ...     all_reduce(array, memory)
    >>> machine.synchronize()
    """
    data, address = _bytes_of(tensor, memory)
    dtype, world = _checks.dtype_name(tensor.dtype), memory.world
    check_request(dtype, algorithm, memory.arch)
    if world not in WORLDS:
        raise ValueError(f"all_reduce takes 2 to 8 ranks on a host, got {world}")
    room = (len(memory.local) - all_reduce_bytes(world, 0)) // 16 * 16
    if room <= 0:
        raise ValueError(
            f"memory must have at least {all_reduce_bytes(world, 1)} bytes, got {len(memory.local)}"
        )
    algorithm = algorithm or choose(len(data), dtype, memory)
    if algorithm == "multimem" and (lack := _against_multimem(dtype, memory)):
        raise ValueError(f"algorithm='multimem' needs {lack}")

    if algorithm == "one_shot":
        kernel, chunk = reduction_kernels.one_shot(dtype, world), _MOST_BYTES_PER_LAUNCH
    else:
        in_switch = algorithm == "multimem"
        kernel = reduction_kernels.two_shot(dtype, world, bool(memory.multicast), in_switch)
        chunk = min(room, _MOST_BYTES_PER_LAUNCH)
    for start in range(0, len(data), chunk):
        part = data[start : start + chunk]
        memory.launch(kernel, part, 0 if address % 16 else len(part) // 16)
