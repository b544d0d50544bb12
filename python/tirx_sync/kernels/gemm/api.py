"""``gemm_sm100`` on torch tensors: checking them, choosing tiles, and meeting TMA's alignment."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...arch import TCGEN05, Arch
from .. import _checks, _ops, _torch
from .kernel import gemm_kernel
from .mainloop import INPUTS, ROWS, TILE_WIDTHS, span_of

if TYPE_CHECKING:
    import torch
    import tvm

    from ...sim import Machine

_OUTPUTS = ("float16", "bfloat16", "float32")
_LARGEST_EXTENT = 2**30  # TMA's coordinates are int32.
B200_SMS = 148


def gemm_sm100(
    A: torch.Tensor,
    B: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    split_k: int = 1,
    cta_group: int | None = None,
    tile_n: int | None = None,
    sm_count: int | None = None,
    machine: Machine | None = None,
) -> torch.Tensor:
    """``A @ B.T`` on Blackwell, accumulated in float32, with the same bits on every run.

    It runs on the current stream and can be captured in a CUDA graph. Its backward pass is
    made of torch's products.

    Parameters
    ----------
    A, B
        Tensors of shapes ``(M, K)`` and ``(N, K)``, both float16, bfloat16, float8_e4m3fn or
        float8_e5m2. One whose rows are not dense and 16-byte aligned is copied.
    out
        Where to put the result: contiguous, of shape ``(M, N)``, and apart from the inputs.
    out_dtype
        float16, bfloat16 or float32. By default that of ``out``, or else that of 16-bit inputs,
        and bfloat16 for fp8.
    split_k
        How many shares to cut K into, for a product with too few tiles to fill the GPU. They are
        added in order. K gives at most one share for each 128 bytes of a row.
    cta_group, tile_n
        A tile has ``128 * cta_group`` rows, for one CTA or a pair, and 64, 128 or 256 columns. By
        default they follow from the shape.
    sm_count
        The most SMs to occupy. By default all, and 148 for CPU tensors.
    machine
        A ``sim.Machine`` to run on, with CPU tensors. It is synchronized before the call returns.

    Examples
    --------
    >>> C = tirx_sync.kernels.gemm_sm100(A, B)
    >>> C = tirx_sync.kernels.gemm_sm100(A.cpu(), B.cpu(), machine=tirx_sync.sim.Machine())
    """
    options: dict[str, Any] = {
        "out_dtype": out_dtype,
        "split_k": split_k,
        "cta_group": cta_group,
        "tile_n": tile_n,
        "sm_count": sm_count,
    }
    if machine is None and _ops.traced(A, B, out):
        return _ops.call_with_out("gemm_sm100", (A, B), out, **options)
    run = functools.partial(_run, A, B, out, machine=machine, **options)
    if out is None:
        return _ops.differentiate("gemm_sm100", run, (A, B))
    return _ops.differentiate("gemm_sm100_out", run, (A, B, out), out)


def _run(
    A: torch.Tensor,
    B: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    split_k: int = 1,
    cta_group: int | None = None,
    tile_n: int | None = None,
    sm_count: int | None = None,
    machine: Machine | None = None,
) -> torch.Tensor:
    _check_options(split_k, cta_group, tile_n, sm_count)
    C = checked_result(A, B, out, out_dtype)
    if out is not None:
        _checks.check_apart(out, A, B)
    if machine is not None:
        _check_simulated(machine, C.device)
    elif C.device.type != "cuda":
        raise ValueError(
            f"the tensors must be on a CUDA device, got {C.device}. "
            "To simulate CPU tensors, pass machine=tirx_sync.sim.Machine()"
        )
    elif not TCGEN05.on(Arch.parse(arch := _torch.arch_of(C.device))):
        raise ValueError(f"gemm_sm100 needs {TCGEN05}, and {C.device} is {arch}")
    if 0 in (*A.shape, *B.shape):
        return C.zero_()
    _ops.wrote(out)
    func, args = _plan(A, B, C, split_k, cta_group, tile_n, sm_count)
    if machine is not None:
        machine.launch(func, *args)
        machine.synchronize()
    else:
        _torch.launcher(func, arch)(*args)
    return C if args[2].data_ptr() == C.data_ptr() else C.copy_(args[2][:, : len(B)])


def gemm_sm100_plan(
    A: torch.Tensor,
    B: torch.Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    split_k: int = 1,
    cta_group: int | None = None,
    tile_n: int | None = None,
    sm_count: int | None = None,
) -> tuple[tvm.tirx.PrimFunc, tuple[Any, ...]]:
    """The kernel that :func:`gemm_sm100` would launch, and its arguments. It launches nothing.

    The arguments start with A, B and a matrix whose first N columns receive the result. The others
    are opaque, and serve any number of launches, one after another. The tensors may be on the CPU.

    Examples
    --------
    >>> func, args = tirx_sync.kernels.gemm_sm100_plan(A, B, split_k=2)
    >>> tirx_sync.check(func, "sm_100a")
    []
    >>> tirx_sync.sim.explore(func, *args, schedules=20).findings
    []
    """
    _check_options(split_k, cta_group, tile_n, sm_count)
    C = checked_result(A, B, None, out_dtype)
    if 0 in (*A.shape, *B.shape):
        raise ValueError(f"an empty product has no launch, got {tuple(A.shape)}, {tuple(B.shape)}")
    return _plan(A, B, C, split_k, cta_group, tile_n, sm_count)


def checked_result(
    A: Any, B: Any, out: Any = None, out_dtype: Any = None, **_: Any
) -> torch.Tensor:
    """Check the tensors, and return ``out`` or a new one."""
    import torch

    _checks.check_tensor("A", A, INPUTS, 2)
    _checks.check_tensor("B", B, (_checks.dtype_name(A.dtype),), 2)
    (m, k), n = A.shape, B.shape[0]
    if B.shape[1] != k:
        raise ValueError(f"B must be of shape (N, {k}) for A @ B.T, got {tuple(B.shape)}")
    if any(extent > _LARGEST_EXTENT for extent in (m, n, k)):
        raise ValueError(f"M, N and K must be at most 2**30, got {m}, {n} and {k}")
    if out_dtype not in (None, *(getattr(torch, name) for name in _OUTPUTS)):
        raise ValueError(f"out_dtype must be torch.{', torch.'.join(_OUTPUTS)}, got {out_dtype!r}")
    if out is not None:
        dtypes = _OUTPUTS if out_dtype is None else (_checks.dtype_name(out_dtype),)
        _checks.check_output(out, dtypes, (m, n))
    _checks.common_device(A=A, B=B, out=out)
    if out is not None:
        return out
    return A.new_empty((m, n), dtype=out_dtype or (A.dtype if A.itemsize == 2 else torch.bfloat16))


def _check_options(split_k: Any, cta_group: Any, tile_n: Any, sm_count: Any) -> None:
    for name, value, allowed in ("cta_group", cta_group, (1, 2)), ("tile_n", tile_n, TILE_WIDTHS):
        if value is not None and (not _is_integer(value) or value not in allowed):
            raise ValueError(f"{name} must be one of {sorted(allowed)}, got {value!r}")
    _check_count("split_k", split_k, 1)
    if sm_count is not None:
        _check_count("sm_count", sm_count, cta_group or 1)


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _check_count(name: str, value: Any, least: int) -> None:
    if not _is_integer(value) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def _check_simulated(machine: Any, device: torch.device) -> None:
    from ...sim import Machine

    if not isinstance(machine, Machine):
        raise TypeError(f"machine must be a sim.Machine, got {type(machine).__name__}")
    if device.type != "cpu":
        raise ValueError(f"a machine takes CPU tensors, got tensors on {device}")


def _plan(
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    split_k: int,
    ctas: int | None,
    tile_n: int | None,
    sms: int | None,
) -> tuple[tvm.tirx.PrimFunc, tuple[Any, ...]]:
    import torch

    (m, k), n, device = A.shape, len(B), C.device
    dtype, out_dtype = _checks.dtype_name(A.dtype), _checks.dtype_name(C.dtype)
    count = int(sms or sm_count_of(device))
    splits = min(int(split_k), _ceil(k, span_of(dtype)))
    ctas, tile_n, clusters = choose_tiles(m, n, lambda _: count, splits, ctas, tile_n)
    slots = _ceil(m, ROWS * ctas) * _ceil(n, tile_n) * ctas if splits > 1 else 1
    shares = C.new_empty((slots, splits, tile_n // 4, ROWS, 4), dtype=torch.float32)
    words = 2 * max(1024, 1 << (slots - 1).bit_length())
    counters = _torch.launch_state("gemm_sm100", words, device).view(torch.uint32).view(-1, 2)
    matrices = aligned_for_tma(A, B, C, lambda dst, src: dst.copy_(src))
    return gemm_kernel(dtype, out_dtype, ctas, tile_n), (*matrices, shares, counters, clusters)


def sm_count_of(device: torch.device) -> int:
    import torch

    if device.type != "cuda":
        return B200_SMS
    return torch.cuda.get_device_properties(device).multi_processor_count


def choose_tiles(
    m: int,
    n: int,
    sms_for: Callable[[int], int],
    splits: int = 1,
    ctas: int | None = None,
    tile_n: int | None = None,
) -> tuple[int, int, int]:
    """``cta_group``, ``tile_n`` and ``clusters``, if tiles of each width may take so many SMs."""
    group = int(ctas or (2 if m > ROWS and sms_for(min(TILE_WIDTHS)) > 1 else 1))

    def work(width: int) -> int:
        return _ceil(m, ROWS * group) * _ceil(n, width) * splits

    def rows_loaded(width: int) -> int:
        """By the busiest SM, for each step along K. Loads take at least as long as the MMAs."""
        return _ceil(work(width), sms_for(width) // group) * (ROWS + width // group)

    width = int(tile_n or min((w for w in TILE_WIDTHS if sms_for(w) >= group), key=rows_loaded))
    return group, width, min(work(width), sms_for(width) // group)


def aligned_for_tma(
    A: torch.Tensor, B: torch.Tensor, C: torch.Tensor, copy: Callable[..., torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The three matrices, or padded ones in their place. ``copy(dst, src)`` fills A's and B's."""
    A, B, C = A.detach(), B.detach(), C.detach()
    A, B = (x if _suits_tma(x) else copy(_padded_like(x)[:, : x.shape[1]], x) for x in (A, B))
    if C.shape[1] * C.itemsize % 16 or not _suits_tma(C):  # TMA stores whole units of 16 bytes.
        C = _padded_like(C)
    return A, B, C


def _suits_tma(matrix: torch.Tensor) -> bool:
    pitch, step = matrix.stride()
    aligned = (matrix.data_ptr() | pitch * matrix.itemsize) % 16 == 0
    return aligned and step == 1 and pitch >= matrix.shape[1]


def _padded_like(matrix: torch.Tensor) -> torch.Tensor:
    """An uninitialized matrix with rows of whole 32-byte sectors."""
    rows, columns = matrix.shape
    return matrix.new_empty((rows, _ceil(columns, 32) * 32))


def _ceil(total: int, size: int) -> int:
    return -(-total // size)


def _gradient(grad: torch.Tensor, A: torch.Tensor, B: torch.Tensor) -> list[torch.Tensor]:
    if grad.dtype != A.dtype:
        return [each.to(A.dtype) for each in _gradient(grad.float(), A.float(), B.float())]
    return [grad @ B, grad.T @ A]


_ops.define_with_out(
    "gemm_sm100",
    "Tensor A, Tensor B",
    _run,
    checked_result,
    "ScalarType? out_dtype=None, int split_k=1, int? cta_group=None, int? tile_n=None, "
    "int? sm_count=None",
    gradient=_gradient,
)
