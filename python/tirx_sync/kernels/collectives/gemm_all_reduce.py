"""``gemm_all_reduce`` on torch tensors: fitting its tiles to the GPU and the staging area."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ...arch import TCGEN05, Arch
from .. import _checks, _ops
from ..gemm import api as gemm
from ..gemm.plans import blackwell_tiles
from ..gemm.tiling import BLACKWELL
from . import calls
from .flat_kernel import flat_kernel
from .gemm_all_reduce_kernel import copy_kernel, gemm_all_reduce_kernel, staged_bytes
from .parts import MOST_CTAS
from .symmetric import SymmetricMemory

if TYPE_CHECKING:
    import torch


def gemm_all_reduce(
    A: torch.Tensor, B: torch.Tensor, memory: SymmetricMemory, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Start the sum over ranks of ``A @ B.T`` on Blackwell, and return the tensor that receives it.

    It gives what :func:`gemm_sm100` and then :func:`all_reduce` would, under their rules, and sums
    each tile while the MMAs of the next run. K may differ between the ranks.

    Parameters
    ----------
    A, B
        Of shapes ``(M, K)`` and ``(N, K)``, as for :func:`gemm_sm100`. For simulated memory, CPU
        tensors or NumPy arrays.
    memory
        As for :func:`all_reduce`. A small staging area leaves some SMs idle.
    out
        Where to put the result: contiguous, of shape ``(M, N)``, and apart from the inputs. Each
        rank's product is rounded to its dtype, which is by default that of 16-bit inputs, and
        bfloat16 for fp8.

    Examples
    --------
    >>> y = gemm_all_reduce(activations, weight_shard, memory)
    """
    if _ops.traced(A, B, out):
        return _ops.call_with_out("gemm_all_reduce", (A, B, memory.name), out)
    if not (isinstance(A, np.ndarray) and getattr(memory, "simulated", False)):
        return _run(A, B, memory, out)
    C = _run(_as_tensor(A), _as_tensor(B), memory, _as_tensor(out))
    return _bits(C).numpy().view(_checks.dtype_name(C.dtype)) if out is None else out


def _run(A: Any, B: Any, memory: SymmetricMemory, out: Any = None) -> torch.Tensor:
    C = gemm.checked_result(A, B, out)
    call = calls.Call("gemm_all_reduce", memory, _checks.dtype_name(C.dtype))
    call.need_room(calls.LEAST_CHUNK)
    result = call.bytes_of("out", C)
    _checks.check_apart(C, A, B)
    if not TCGEN05.on(Arch.parse(memory.arch)):
        raise ValueError(f"gemm_all_reduce needs {TCGEN05}, and the GPUs are {memory.arch}")
    _ops.wrote(out)
    m, n = C.shape
    if m == 0 or n == 0:  # The ranks still compare their calls.
        kernel = flat_kernel("all_reduce", call.dtype, memory.world, "one_shot")
        call.launch(kernel, "one_shot", (m, n), result.view, result.view, 0)
        return C
    if A.shape[1] == 0:
        A, B = A.new_zeros(m, 16), B.new_zeros(n, 16)

    def copy(dst: torch.Tensor, src: torch.Tensor) -> torch.Tensor:
        if not memory.simulated:
            return dst.copy_(src)
        # The launches before this one are still queued, so the copy must be queued too.
        memory.launch(copy_kernel(f"int{8 * dst.itemsize}"), _bits(dst), _bits(src))
        return dst

    def sms_for(tile_n: int) -> int:
        return min(sms, 16 * call.room // staged_bytes(tile_n, C.itemsize))

    sms, algorithm = min(_resident_ctas(memory), MOST_CTAS), call.choose_staged()
    ctas, tile_n, clusters = blackwell_tiles(m, n, sms_for)
    A, B, padded = gemm.aligned_for_tma(A, B, C, copy)
    kernel = gemm_all_reduce_kernel(
        _checks.dtype_name(A.dtype), call.dtype, ctas, tile_n, memory.world, algorithm
    )
    call.launch(kernel, algorithm, (m, n), A, B, padded, clusters, sms=sms)
    if padded.data_ptr() != C.data_ptr():
        copy(C.detach(), padded[:, :n])
    return C


def _resident_ctas(memory: SymmetricMemory) -> int:
    if not memory.simulated:
        return gemm.sm_count_of(memory.local.device)
    sms = memory._owner.sm_count or BLACKWELL.sms
    return min(sms, memory._owner.resident_ctas or sms)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    import torch

    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))


def _as_tensor(value: Any) -> Any:
    import torch

    if not isinstance(value, np.ndarray):
        return value
    bits = torch.from_numpy(value.view(f"int{8 * value.itemsize}"))
    return bits.view(getattr(torch, value.dtype.name))


_INPUTS = "Tensor A, Tensor B, str group"
calls.define("gemm_all_reduce", f"({_INPUTS}) -> Tensor", _run, gemm.checked_result)
calls.define("gemm_all_reduce_out", f"({_INPUTS}, Tensor(a!) out) -> ()", _run, gemm.checked_result)
