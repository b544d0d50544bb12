"""What every collective does on the host: check the memory, pick an algorithm, and launch."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import tvm

from ...arch import FP8, MULTIMEM_FP8, Arch
from .. import _checks, _ops, _torch
from . import signatures, symmetric
from .parts import layout
from .symmetric import SymmetricMemory

Algorithm = Literal["one_shot", "two_shot", "multimem"]

WORLDS = range(2, 9)
WIDE = ("float32", "float16", "bfloat16")
_NARROW = ("float8_e4m3fn", "float8_e5m2")
SUMMED = WIDE + _NARROW
LEAST_CHUNK = 64 << 10  # Two of a GEMM's narrowest tiles, in float32.
_MOST_CHUNK = 1 << 30  # The kernels index the staging area with 32 bits.


def all_reduce_bytes(world: int, chunk: int = 32 << 20) -> int:
    """The symmetric memory that the collectives need, to stage ``chunk`` bytes at a time.

    A larger message takes several passes. ``chunk`` is raised to 64 KiB.
    """
    return layout(world).nbytes + -(-max(chunk, LEAST_CHUNK) // 16) * 16


def one_shot_limit(world: int) -> int:
    """The most bytes to send each peer in one shot. docs/multi-gpu.md derives it."""
    return (256 if world <= 4 else 128) << 10


def common_dtype(allowed: tuple[str, ...], **tensors: Any) -> str:
    """The one dtype of these tensors or NumPy arrays, which must be ``allowed``."""
    torch = sys.modules.get("torch")
    for name, tensor in tensors.items():
        if not (isinstance(tensor, np.ndarray) or (torch and isinstance(tensor, torch.Tensor))):
            raise TypeError(f"{name} must be a torch tensor, got {type(tensor).__name__}")
        if (dtype := _checks.dtype_name(tensor.dtype)) not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(allowed)}, got {dtype}")
        allowed = (dtype,)
    return dtype


class Bytes(NamedTuple):
    """A tensor's memory. ``view`` is what a kernel takes, and is never empty."""

    view: Any
    address: int
    nbytes: int

    def overlaps(self, other: Bytes) -> bool:
        end = min(self.address + self.nbytes, other.address + other.nbytes)
        return max(self.address, other.address) < end


class Call:
    """One rank's call of the collective ``name``. ``room`` is the staging area, in vectors."""

    def __init__(self, name: str, memory: Any, dtype: str, *, adds: bool = True) -> None:
        if not isinstance(memory, SymmetricMemory):
            raise TypeError(f"memory must be a SymmetricMemory, got {type(memory).__name__}")
        self.name, self.memory, self.dtype, self._adds = name, memory, dtype, adds
        if (world := memory.world) not in WORLDS:
            raise ValueError(f"{name} takes 2 to 8 ranks on a host, got {world}")
        if adds and dtype in _NARROW and not FP8.on(Arch.parse(memory.arch)):
            raise ValueError(f"on {memory.arch}, {name} adds {', '.join(WIDE)}, got {dtype}")
        self.room = min(len(memory.local) - layout(world).nbytes, _MOST_CHUNK) // 16
        self.need_room(16 * world)

    def need_room(self, nbytes: int) -> None:
        if 16 * self.room < nbytes:
            least = all_reduce_bytes(self.memory.world, 0)
            raise ValueError(
                f"memory must have at least {least} bytes, got {len(self.memory.local)}"
            )

    def bytes_of(self, name: str, tensor: Any) -> Bytes:
        """Check that a tensor is contiguous, on the memory's GPU, and no part of the memory."""
        if isinstance(tensor, np.ndarray):
            if not self.memory.simulated:
                raise TypeError(f"{name} must be a torch tensor, got ndarray")
            dense, strides, address = tensor.flags.c_contiguous, tensor.strides, tensor.ctypes.data
        else:
            if not self.memory.simulated:
                _checks.common_gpu(**{name: tensor}, memory=self.memory.local)
            dense, strides, address = tensor.is_contiguous(), tensor.stride(), tensor.data_ptr()
        if not dense:
            raise ValueError(f"{name} must be contiguous, got the strides {strides}")
        if tensor.nbytes == 0:
            return Bytes(self.memory.local[:1], address, 0)
        local = self.memory.local
        start = local.ctypes.data if self.memory.simulated else local.data_ptr()
        if -tensor.nbytes < address - start < local.nbytes:
            raise ValueError(f"{name} must not lie in memory, which the collectives overwrite")
        if isinstance(tensor, np.ndarray):
            return Bytes(tensor.reshape(-1).view("uint8"), address, tensor.nbytes)
        return Bytes(_torch.flat_bytes(tensor), address, tensor.nbytes)

    def choose(self, nbytes: int, wanted: Algorithm | None = None) -> Algorithm:
        """The algorithm to send each peer ``nbytes``, or ``wanted`` if that can be had."""
        if wanted == "multimem":
            self._check_multimem()
        if wanted is None and nbytes <= one_shot_limit(self.memory.world):
            return "one_shot"
        return wanted or self.choose_staged()

    def choose_staged(self) -> Algorithm:
        """The switch adds in an order of its own, and adds fp8 in float16, which can overflow."""
        helps = self._adds and self.memory.multicast and self.memory.world > 2
        return "multimem" if helps and self.dtype in WIDE and not _deterministic() else "two_shot"

    def _check_multimem(self) -> None:
        needs = "algorithm='multimem' needs"
        if not self.memory.multicast:
            raise ValueError(f"{needs} a multicast address, and these GPUs have none")
        if self.dtype in _NARROW and not MULTIMEM_FP8.on(Arch.parse(arch := self.memory.arch)):
            raise ValueError(f"{needs} {MULTIMEM_FP8} for {self.dtype}, and the target is {arch}")
        if _deterministic():
            message = (
                "algorithm='multimem' adds in the switch's order, which may vary, and "
                "torch.use_deterministic_algorithms is on"
            )
            if not sys.modules["torch"].is_deterministic_algorithms_warn_only_enabled():
                raise RuntimeError(message)
            warnings.warn(message, stacklevel=5)

    def launch(
        self,
        kernel: tvm.tirx.PrimFunc,
        algorithm: str,
        shape: tuple[int, int],
        *args: Any,
        sms: int = 0,
    ) -> None:
        signature = signatures.encode(self.name, self.dtype, algorithm, *shape, sms)
        self.memory.launch(kernel, *signature, self.room, *args)


def _deterministic() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.are_deterministic_algorithms_enabled()


on_process_group: Callable[..., Any] | None = None
"""Set by ``tirx_sync.distributed``. It takes an op's name, a group's name and the arguments."""


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Register a collective as an op, whose ``str group`` names a memory or a process group.

    ``run`` takes the memory in that place, and ``fake`` takes nothing there.
    """

    def dispatch(*args: Any, **options: Any) -> Any:
        at = next(i for i, value in enumerate(args) if isinstance(value, str))
        if (memory := symmetric.by_name.get(args[at])) is not None:
            return run(*args[:at], memory, *args[at + 1 :], **options)
        if on_process_group is None:
            raise ValueError(
                f"no SymmetricMemory is named {args[at]!r}. "
                "For a process group, import tirx_sync.distributed first"
            )
        return on_process_group(name, args[at], *args[:at], *args[at + 1 :], **options)

    def without_group(*args: Any, **options: Any) -> Any:
        return fake(*(value for value in args if not isinstance(value, str)), **options)

    _ops.define(name, schema, dispatch, without_group)
