"""Collectives across a ``torch.distributed`` process group.

On one host they are this package's kernels, over torch's symmetric memory. A group that spans hosts
goes through its own backend. Either way no process group is created, so that ranks outside a group
never have to take part.

Every rank makes the same calls in the same order. A call runs on the current stream, and a
backward pass through it raises. A group's first call allocates its memory; later ones can be
captured in a CUDA graph.
"""

from __future__ import annotations

import math
import os
import socket
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist

from . import kernels
from .kernels import _checks, _ops, _torch
from .kernels.collectives import api as collectives
from .kernels.collectives import calls, signatures, symmetric
from .kernels.collectives.symmetric import SymmetricMemory
from .kernels.gemm import api as gemm
from .protocols import SymmetricLayout

__all__ = [
    "all_gather_into_tensor",
    "all_reduce",
    "all_reduce_rms_norm",
    "gemm_all_reduce",
    "reduce_scatter_tensor",
    "symmetric_memory",
]


def all_reduce(
    tensor: torch.Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    algorithm: calls.Algorithm | None = None,
) -> torch.Tensor:
    """Replace ``tensor`` with its sum over ``group``, and return it. All get the same bits.

    Parameters
    ----------
    tensor
        A CUDA tensor of float32, float16, bfloat16 or, from sm_89, fp8. One that is not contiguous
        is copied.
    group
        By default, all ranks. Up to 8 on one host, or any number on several.
    algorithm
        On one host, ``"one_shot"``, ``"two_shot"`` or ``"multimem"``. By default, chosen by size
        and hardware.

    Examples
    --------
    >>> torch.distributed.init_process_group()
    >>> tirx_sync.distributed.all_reduce(gradients)
    """
    _call("all_reduce", group, tensor, algorithm=algorithm)
    return tensor


def all_gather_into_tensor(
    out: torch.Tensor, tensor: torch.Tensor, group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """Fill ``out`` with every rank's ``tensor``, and return it. See ``kernels.all_gather``.

    Examples
    --------
    >>> whole = all_gather_into_tensor(x.new_empty(world * len(x)), x)
    """
    _call("all_gather", group, out, tensor)
    return out


def reduce_scatter_tensor(
    out: torch.Tensor, tensor: torch.Tensor, group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """Fill ``out`` with this rank's part of the sum, and return it. See ``kernels.reduce_scatter``.

    Examples
    --------
    >>> part = reduce_scatter_tensor(x.new_empty(len(x) // world), x)
    """
    _call("reduce_scatter", group, out, tensor)
    return out


def all_reduce_rms_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    eps: float = 1e-6,
) -> torch.Tensor:
    """``residual += all_reduce(x)``, then ``x = rms_norm(residual) * weight``. It returns ``x``.

    See ``kernels.all_reduce_rms_norm``.

    Examples
    --------
    >>> all_reduce_rms_norm(hidden, residual, layer.norm.weight)
    """
    _call("all_reduce_rms_norm", group, x, residual, weight, eps=eps)
    return x


def gemm_all_reduce(
    A: torch.Tensor,
    B: torch.Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The sum over ``group`` of ``A @ B.T``, on Blackwell. See ``kernels.gemm_all_reduce``.

    Examples
    --------
    >>> y = gemm_all_reduce(activations, weight_shard)
    """
    if _ops.traced(A, B, out):
        return _ops.call_with_out("gemm_all_reduce", (A, B, _resolve(group).group_name), out)
    return _run("gemm_all_reduce", group, A, B, out)


def symmetric_memory(
    nbytes: int | SymmetricLayout, group: dist.ProcessGroup | None = None
) -> SymmetricMemory:
    """Zeroed memory on the current GPU of each rank: ``nbytes``, or room for a layout.

    Every rank of ``group``, which must lie on one host, makes the same call.

    Examples
    --------
    >>> @T.prim_func
    ... def kernel(peers: T.Buffer((8,), "int64"), rank: T.int32, multicast: T.int64):
    ...     ...
    ...     PeerGroup(peers, rank, multicast=multicast, layout=layout).barrier()
    >>> tirx_sync.distributed.symmetric_memory(layout).launch(kernel)
    """
    group = _resolve(group)
    size = symmetric.size_of(nbytes, group.size())
    if len(hosts := _ranks_by_host(group)) > 1:
        raise ValueError(f"symmetric memory needs a group on one host, got the ranks {hosts}")
    if not torch.cuda.is_available():
        raise RuntimeError("symmetric memory needs a CUDA device, and torch finds none")
    return _allocate(size, group, torch.device("cuda", torch.cuda.current_device()))


def _resolve(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group() first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group must be a process group that this rank is in, got {group!r}")
    return group


def _ranks_by_host(group: dist.ProcessGroup) -> list[list[int]]:
    """The group's global ranks, host by host. Each node of torchrun counts as a host."""
    names: list[object] = [None] * group.size()
    dist.all_gather_object(names, (socket.gethostname(), os.environ.get("GROUP_RANK")), group)
    hosts: dict[object, list[int]] = {}
    for name, rank in zip(names, dist.get_process_group_ranks(group), strict=True):
        hosts.setdefault(name, []).append(rank)
    return list(hosts.values())


def _allocate(nbytes: int, group: dist.ProcessGroup, device: torch.device) -> SymmetricMemory:
    import torch.distributed._symmetric_memory as symm_mem

    def all_idle() -> None:
        torch.cuda.synchronize(device)
        dist.barrier(group)

    local = symm_mem.empty(nbytes, dtype=torch.uint8, device=device)
    handle = symm_mem.rendezvous(local, group)
    if handle.buffer_ptrs[handle.rank] != local.data_ptr():
        raise RuntimeError("torch placed the symmetric tensor inside a larger allocation")
    peers = torch.tensor(handle.buffer_ptrs, dtype=torch.int64, device=device)
    all_idle()  # The memory may come from torch's pool, and a peer's last kernel still use it.
    local.zero_()
    all_idle()  # No rank may signal a peer that has yet to zero its copy.
    arch = _torch.arch_of(device)
    return SymmetricMemory(local, peers, handle.rank, handle.multicast_ptr, arch, handle)


class _OnOneHost:
    """The kernels, on a memory of the group's own."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        if group.size() not in calls.WORLDS:
            raise ValueError(f"a collective takes up to 8 ranks on one host, got {group.size()}")
        nbytes = kernels.all_reduce_bytes(group.size())
        self._memory = _torch.lasting(lambda: _allocate(nbytes, group, device), device)
        self._stream = torch.cuda.current_stream(device)

    def run(self, name: str, *tensors: torch.Tensor, **options: Any) -> Any:
        stream = torch.cuda.current_stream(self._memory.local.device)
        if stream != self._stream and not torch.cuda.is_current_stream_capturing():
            stream.wait_stream(self._stream)  # Calls share the memory, so they must not overlap.
            self._stream = stream
        return getattr(kernels, name)(*tensors, self._memory, **options)


class _ThroughBackend:
    """The same results from torch.distributed. Sums travel in float32, to be rounded only once."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._world = weakref.ref(group), group.size()

    def run(self, name: str, *tensors: torch.Tensor, **options: Any) -> Any:
        return getattr(self, name)(*tensors, **options)

    def all_reduce(self, tensor: torch.Tensor, *, algorithm: str | None = None) -> None:
        collectives.check_all_reduce(tensor, algorithm=algorithm)
        if algorithm is not None and self._world > 1:
            message = f"algorithm={algorithm!r} has no effect on a group that spans hosts"
            warnings.warn(message, stacklevel=6)
        self._compare("all_reduce", tensor, tensor.numel())
        self._add_up(tensor)

    def all_gather(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        collectives.check_all_gather(out, tensor, self._world)
        self._compare("all_gather", tensor, tensor.numel())
        whole, part = _torch.flat_bytes(out), _torch.flat_bytes(tensor).clone()
        dist.all_gather(list(whole.view(self._world, len(part))), part, self._group())

    def reduce_scatter(self, out: torch.Tensor, tensor: torch.Tensor) -> None:
        collectives.check_reduce_scatter(out, tensor, self._world)
        self._compare("reduce_scatter", tensor, tensor.numel())
        parts = tensor.float().view(self._world, *out.shape)
        dist.reduce_scatter(wide := torch.empty_like(parts[0]), list(parts), group=self._group())
        _round_into(out, wide)

    def all_reduce_rms_norm(
        self, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, *, eps: float = 1e-6
    ) -> None:
        collectives.check_all_reduce_rms_norm(x, residual, weight, eps=eps)
        self._compare("all_reduce_rms_norm", x, x.shape[-1], math.prod(x.shape[:-1]))
        self._add_up(x)
        residual += x
        x.copy_(torch.nn.functional.rms_norm(residual.float(), weight.shape, weight.float(), eps))

    def gemm_all_reduce(
        self, A: torch.Tensor, B: torch.Tensor, *, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        C = gemm.gemm_sm100(A, B, out)
        self._compare("gemm_all_reduce", C, C.shape[1], len(C))
        self._add_up(C)
        return C

    def _add_up(self, tensor: torch.Tensor) -> None:
        if self._world > 1:
            dist.all_reduce(wide := tensor.float(), group=self._group())
            _round_into(tensor, wide)

    def _compare(self, call: str, tensor: torch.Tensor, columns: int, rows: int = 1) -> None:
        """Stop ranks that disagree before the backend moves their data."""
        if self._world == 1:
            return
        group, dtype = self._group(), _checks.dtype_name(tensor.dtype)
        mine, gathered = (tensor.new_empty(s, dtype=torch.int64) for s in (3, (self._world, 3)))
        for i, word in enumerate(signatures.encode(call, dtype, "backend", rows, columns)):
            mine[i].fill_(word)  # A copy from the host would wait for the stream.
        dist.all_gather(list(gathered), mine, group)
        if "cuda:gloo" in dist.get_backend_config(group):  # Gloo has made the host wait anyway.
            signatures.raise_if_different(gathered.tolist(), dist.get_rank(group))
        else:
            compare = _torch.launcher(signatures.comparing_kernel(), _torch.arch_of(tensor.device))
            compare(mine, gathered, dist.get_rank(group))


def _round_into(tensor: torch.Tensor, wide: torch.Tensor) -> None:
    if tensor.itemsize == 1:  # The kernels saturate fp8.
        wide.clamp_(torch.finfo(tensor.dtype).min, torch.finfo(tensor.dtype).max)
    tensor.copy_(wide)


_routes: weakref.WeakKeyDictionary[dist.ProcessGroup, _OnOneHost | _ThroughBackend]
_routes = weakref.WeakKeyDictionary()


def _route(group: dist.ProcessGroup, device: torch.device) -> _OnOneHost | _ThroughBackend:
    if group not in _routes:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("call a collective on this group once before capturing a CUDA graph")
        with torch.cuda.device(device):
            on_one_host = group.size() > 1 and len(_ranks_by_host(group)) == 1
            _routes[group] = _OnOneHost(group, device) if on_one_host else _ThroughBackend(group)
    return _routes[group]


def _call(name: str, group: dist.ProcessGroup | None, *tensors: Any, **options: Any) -> None:
    if _ops.traced(*tensors):
        _ops.call(name, *tensors, _resolve(group).group_name, **options)
    else:
        _run(name, group, *tensors, **options)


def _run(name: str, group: dist.ProcessGroup | None, *tensors: Any, **options: Any) -> Any:
    is_gemm = name.startswith("gemm_all_reduce")
    for tensor in tensors[:2] if is_gemm else tensors:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"each tensor must be a torch tensor, got {type(tensor).__name__}")
        if not tensor.is_cuda or tensor.layout != torch.strided:
            raise ValueError(
                f"each tensor must be a dense CUDA tensor, got a {tensor.layout} one on "
                f"{tensor.device}; use torch.distributed for it"
            )
    route = _route(_resolve(group), tensors[0].device)
    if is_gemm:
        A, B, out = (*tensors, None)[:3]
        return route.run("gemm_all_reduce", A, B, out=out)
    dense = [tensor.detach().contiguous() for tensor in tensors]
    route.run(name, *dense, **options)
    written = 2 if name == "all_reduce_rms_norm" else 1
    _ops.wrote(*tensors[:written])
    for tensor, result in zip(tensors[:written], dense, strict=False):
        if not tensor.is_contiguous():
            tensor.detach().copy_(result)
    return None


def _run_op(name: str, group_name: str, *tensors: Any, **options: Any) -> Any:
    group = dist.distributed_c10d._resolve_process_group(group_name)
    return _run(name, group, *tensors, **options)


calls.on_process_group = _run_op
