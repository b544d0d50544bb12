"""``gemm_sm90`` and ``gemm_sm100`` on torch tensors: checking them, and meeting TMA's alignment."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...arch import Arch
from .. import _checks, _ops, _torch
from . import plans
from .kernel import gemm_kernel
from .tiling import BLACKWELL, HOPPER, INPUTS, OUTPUTS, Family

if TYPE_CHECKING:
    import torch
    import tvm

    from ...sim import Machine

_LARGEST_EXTENT = 2**30  # TMA's coordinates are int32.
_LEAST_STATE_WORDS = 2048  # So that most shapes share one state.


def gemm_sm90(
    A: torch.Tensor,
    B: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    split_k: int | None = None,
    cta_group: int | None = None,
    tile_n: int | None = None,
    sm_count: int | None = None,
    machine: Machine | None = None,
) -> torch.Tensor:
    """``A @ B.T`` on Hopper, accumulated in float32, with the same bits on every run.

    It runs on the current stream and can be captured in a CUDA graph. Its backward pass is
    made of torch's products. The options that are left out follow from the shape.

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
        How many shares to cut each tile's K into, at most one for each stage of the pipeline. They
        are added in order. By default only the last waves are cut, and only where that pays.
    cta_group, tile_n
        A tile has ``128 * cta_group`` rows, for one CTA or a cluster of two, and any multiple of
        16 columns up to 256: up to 192 for fp8.
    sm_count
        The most SMs to occupy. By default all, and 132 for CPU tensors.
    machine
        A ``sim.Machine`` to run on, with CPU tensors. It is synchronized before the call returns.

    Examples
    --------
    >>> C = tirx_sync.kernels.gemm_sm90(A, B)
    >>> C = tirx_sync.kernels.gemm_sm90(A.cpu(), B.cpu(), machine=sim.Machine(arch="sm_90a"))
    """
    options = {"split_k": split_k, "cta_group": cta_group, "tile_n": tile_n, "sm_count": sm_count}
    return _call(HOPPER, A, B, out, machine, out_dtype=out_dtype, **options)


def gemm_sm100(
    A: torch.Tensor,
    B: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    split_k: int | None = None,
    cta_group: int | None = None,
    tile_n: int | None = None,
    sm_count: int | None = None,
    machine: Machine | None = None,
) -> torch.Tensor:
    """As :func:`gemm_sm90`, on Blackwell.

    ``cta_group=2`` is a CTA pair, ``tile_n`` is 64, 128 or 256, and CPU tensors get 148 SMs.

    Examples
    --------
    >>> C = tirx_sync.kernels.gemm_sm100(A, B)
    """
    options = {"split_k": split_k, "cta_group": cta_group, "tile_n": tile_n, "sm_count": sm_count}
    return _call(BLACKWELL, A, B, out, machine, out_dtype=out_dtype, **options)


def gemm_sm90_plan(
    A: torch.Tensor, B: torch.Tensor, *, out_dtype: torch.dtype | None = None, **options: int | None
) -> tuple[tvm.tirx.PrimFunc, tuple[Any, ...]]:
    """The kernel that :func:`gemm_sm90` would launch, and its arguments. It launches nothing.

    ``options`` are ``split_k``, ``cta_group``, ``tile_n`` and ``sm_count``. The arguments start
    with A, B and a matrix whose first N columns receive the result. The others are opaque, and
    serve any number of launches, one after another. The tensors may be on the CPU.

    Examples
    --------
    >>> func, args = tirx_sync.kernels.gemm_sm90_plan(A, B, split_k=2)
    >>> tirx_sync.sim.explore(func, *args, arch="sm_90a", schedules=20).findings
    []
    """
    return _checked_launch(HOPPER, A, B, out_dtype, plans.Options(**options))


def gemm_sm100_plan(
    A: torch.Tensor, B: torch.Tensor, *, out_dtype: torch.dtype | None = None, **options: int | None
) -> tuple[tvm.tirx.PrimFunc, tuple[Any, ...]]:
    """As :func:`gemm_sm90_plan`, for :func:`gemm_sm100`.

    Examples
    --------
    >>> func, args = tirx_sync.kernels.gemm_sm100_plan(A, B, split_k=2)
    >>> tirx_sync.check(func, "sm_100a")
    []
    """
    return _checked_launch(BLACKWELL, A, B, out_dtype, plans.Options(**options))


def _call(family: Family, A: Any, B: Any, out: Any, machine: Any, **options: Any) -> torch.Tensor:
    if machine is None and _ops.traced(A, B, out):
        return _ops.call_with_out(family.name, (A, B), out, **options)
    run = functools.partial(_run, family, A, B, out, machine=machine, **options)
    if out is None:
        return _ops.differentiate(family.name, run, (A, B))
    return _ops.differentiate(f"{family.name}_out", run, (A, B, out), out)


def _run(
    family: Family,
    A: torch.Tensor,
    B: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    machine: Machine | None = None,
    **given: int | None,
) -> torch.Tensor:
    C = checked_result(A, B, out, out_dtype)
    _check_options(family, A, options := plans.Options(**given))
    if out is not None:
        _checks.check_apart(out, A, B)
    if machine is not None:
        _check_simulated(family, machine, C.device)
    elif C.device.type != "cuda":
        raise ValueError(
            f"the tensors must be on a CUDA device, got {C.device}. "
            f"To simulate CPU tensors, pass machine=sim.Machine(arch={family.feature.targets[0]!r})"
        )
    elif not _runs_on(family, arch := _torch.arch_of(C.device)):
        raise ValueError(f"{family.name} needs {family.feature}, and {C.device} is {arch}")
    _ops.wrote(out)
    if 0 in (*A.shape, *B.shape):
        return C.zero_()
    func, args = _launch(family, A, B, C, options)
    if machine is not None:
        machine.launch(func, *args)
        machine.synchronize()
    else:
        _torch.launcher(func, arch)(*args)
    return C if args[2].data_ptr() == C.data_ptr() else C.copy_(args[2][:, : len(B)])


@functools.cache
def _runs_on(family: Family, arch: str) -> bool:
    return family.feature.on(Arch.parse(arch))


def _checked_launch(
    family: Family, A: Any, B: Any, out_dtype: Any, options: plans.Options
) -> tuple[tvm.tirx.PrimFunc, tuple[Any, ...]]:
    C = checked_result(A, B, None, out_dtype)
    _check_options(family, A, options)
    if 0 in (*A.shape, *B.shape):
        raise ValueError(f"an empty product has no launch, got {tuple(A.shape)}, {tuple(B.shape)}")
    return _launch(family, A, B, C, options)


def _launch(
    family: Family, A: torch.Tensor, B: torch.Tensor, C: torch.Tensor, options: plans.Options
) -> tuple[tvm.tirx.PrimFunc, tuple[Any, ...]]:
    import torch

    (m, k), n = A.shape, B.shape[0]
    product = plans.Product(int(m), int(n), int(k), A.itemsize, C.itemsize == 2)
    sms = int(options.sm_count or sm_count_of(C.device, family))
    plan = plans.choose(family, product, options._replace(sm_count=sms))
    dtypes = _checks.dtype_name(A.dtype), _checks.dtype_name(C.dtype)
    args = *aligned_for_tma(A, B, C, lambda dst, src: dst.copy_(src)), plan.clusters
    if not plan.slots:
        return gemm_kernel(*dtypes, plan.tiling, cuts=False), args
    words, floats = plan.tiling.workspace(plan.slots)
    words = max(_LEAST_STATE_WORDS, 1 << (words - 1).bit_length())
    workspace = (
        _torch.launch_state("gemm", words, C.device),
        C.new_empty(floats, dtype=torch.float32),
    )
    return gemm_kernel(*dtypes, plan.tiling, cuts=True), (
        *args,
        *workspace,
        plan.splits,
        plan.whole,
    )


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
    if out_dtype not in (None, *(getattr(torch, name) for name in OUTPUTS)):
        raise ValueError(f"out_dtype must be torch.{', torch.'.join(OUTPUTS)}, got {out_dtype!r}")
    if out is not None:
        dtypes = OUTPUTS if out_dtype is None else (_checks.dtype_name(out_dtype),)
        _checks.check_output(out, dtypes, (m, n))
    _checks.common_device(A=A, B=B, out=out)
    if out is not None:
        return out
    return A.new_empty((m, n), dtype=out_dtype or (A.dtype if A.itemsize == 2 else torch.bfloat16))


def _check_options(family: Family, A: torch.Tensor, options: plans.Options) -> None:
    for name, allowed in ("cta_group", (1, 2)), ("tile_n", family.widths_for(A.itemsize)):
        value = getattr(options, name)
        if value is not None and (not _is_integer(value) or value not in allowed):
            raise ValueError(f"{name} must be one of {sorted(allowed)}, got {value!r}")
    for name, least in ("split_k", 1), ("sm_count", options.cta_group or 1):
        value = getattr(options, name)
        if value is not None and (not _is_integer(value) or value < least):
            raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _check_simulated(family: Family, machine: Any, device: torch.device) -> None:
    from ...sim import Machine

    if not isinstance(machine, Machine):
        raise TypeError(f"machine must be a sim.Machine, got {type(machine).__name__}")
    if not _runs_on(family, machine.arch):
        raise ValueError(f"{family.name} needs {family.feature}, and the machine is {machine.arch}")
    if device.type != "cpu":
        raise ValueError(f"a machine takes CPU tensors, got tensors on {device}")


def sm_count_of(device: torch.device, family: Family = BLACKWELL) -> int:
    import torch

    if device.type != "cuda":
        return family.sms
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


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
    return matrix.new_empty((rows, plans.ceil(columns, 32) * 32))


def _gradient(grad: torch.Tensor, A: torch.Tensor, B: torch.Tensor) -> list[torch.Tensor]:
    if grad.dtype != A.dtype:
        return [each.to(A.dtype) for each in _gradient(grad.float(), A.float(), B.float())]
    return [grad @ B, grad.T @ A]


for _family in HOPPER, BLACKWELL:
    _ops.define_with_out(
        _family.name,
        "Tensor A, Tensor B",
        functools.partial(_run, _family),
        checked_result,
        "ScalarType? out_dtype=None, int? split_k=None, int? cta_group=None, int? tile_n=None, "
        "int? sm_count=None",
        gradient=_gradient,
    )
