"""Kernels across a ``torch.distributed`` process group.

torch's symmetric memory does the allocation, the rendezvous and the multicast mapping.
"""

from __future__ import annotations

import dataclasses
import os
import socket
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from .kernels import _checks, _torch, reduction
from .kernels.symmetric import SymmetricMemory

__all__ = ["all_reduce", "symmetric_memory"]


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

    local = symm_mem.empty(nbytes, dtype=torch.uint8, device=device)
    handle = symm_mem.rendezvous(local, group)
    if handle.buffer_ptrs[handle.rank] != local.data_ptr():
        raise RuntimeError("torch placed the symmetric tensor inside a larger allocation")
    peers = torch.tensor(handle.buffer_ptrs, dtype=torch.int64, device=device)
    local.zero_()
    torch.cuda.synchronize(device)
    dist.barrier(group)  # No rank may signal a peer that has yet to zero its copy.
    arch = _torch.arch_of(device)
    return SymmetricMemory(local, peers, handle.rank, handle.multicast_ptr, arch, handle)


def symmetric_memory(nbytes: int, group: dist.ProcessGroup | None = None) -> SymmetricMemory:
    """Zeroed memory on the current GPU of each rank, with all that a ``PeerGroup`` needs.

    Every rank of ``group``, which must lie on one host, makes the same call.

    Examples
    --------
    >>> @T.prim_func
    ... def kernel(peers: T.Buffer((8,), "int64"), rank: T.int32, multicast: T.int64):
    ...     ...
    ...     PeerGroup(peers, rank, multicast=multicast).barrier()
    >>> memory = tirx_sync.distributed.symmetric_memory(PeerGroup.state_bytes(8))
    >>> memory.launch(kernel)
    """
    if isinstance(nbytes, bool) or not isinstance(nbytes, int) or nbytes < 1:
        raise ValueError(f"nbytes must be a positive integer, got {nbytes!r}")
    group = _resolve(group)
    if len(hosts := _ranks_by_host(group)) > 1:
        raise ValueError(f"symmetric memory needs a group on one host, got the ranks {hosts}")
    if not torch.cuda.is_available():
        raise RuntimeError("symmetric memory needs a CUDA device, and torch finds none")
    return _allocate(nbytes, group, torch.device("cuda", torch.cuda.current_device()))


@dataclasses.dataclass(frozen=True)
class _Hosts:
    """How one rank takes part in a group that spans hosts.

    The tensor is cut into as many shards as the smallest host has ranks. On each host, the i-th
    rank carries the i-th shard between hosts.
    """

    near: dist.ProcessGroup
    far: dist.ProcessGroup | None
    shards: int

    @staticmethod
    def connect(group: dist.ProcessGroup, hosts: list[list[int]]) -> _Hosts:
        def join(teams: list[list[int]]) -> dist.ProcessGroup | None:
            """Make a group of each team, and return the one that this rank is in."""
            options = {
                "backend": dist.get_backend(group),
                "use_local_synchronization": group.size() < dist.get_world_size(),
            }
            made = [dist.new_group(team, **options) for team in teams]
            return next((one for one in made if isinstance(one, dist.ProcessGroup)), None)

        carriers = [list(team) for team in zip(*map(sorted, hosts), strict=False)]
        return _Hosts(join(hosts), join(carriers), len(carriers))

    def all_reduce(self, flat: torch.Tensor, on_host: Callable[[torch.Tensor], None]) -> None:
        on_host(flat)
        shards = flat.tensor_split(self.shards)
        for index, shard in enumerate(shards):
            if index != self.near.rank():
                shard.fill_(-0.0)  # It adds nothing to any value, so the next sum is a gather.
            elif shard.element_size() == 1:  # Not every backend adds fp8.
                dist.all_reduce(wide := shard.float(), group=self.far)
                shard.copy_(wide.clamp_(torch.finfo(flat.dtype).min, torch.finfo(flat.dtype).max))
            else:
                dist.all_reduce(shard, group=self.far)
        on_host(flat)


class _Reducer:
    """What a group keeps between calls of :func:`all_reduce`."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        ranks = _ranks_by_host(group)
        if (most := max(map(len, ranks))) > reduction.WORLDS[-1]:
            raise ValueError(f"all_reduce takes up to 8 ranks on a host, got {most}")
        self.hosts = _Hosts.connect(group, ranks) if len(ranks) > 1 else None
        near = self.hosts.near if self.hosts else group
        self.memory = None
        if near.size() > 1:
            self.memory = _allocate(reduction.all_reduce_bytes(near.size()), near, device)
        self.stream = torch.cuda.current_stream(device)

    def all_reduce(self, flat: torch.Tensor, algorithm: reduction.Algorithm | None) -> None:
        def on_host(tensor: torch.Tensor) -> None:
            if self.memory is not None:
                reduction.all_reduce(tensor, self.memory, algorithm=algorithm)

        stream = torch.cuda.current_stream(flat.device)
        if stream != self.stream and not torch.cuda.is_current_stream_capturing():
            stream.wait_stream(self.stream)  # Calls share the memory, so they must not overlap.
            self.stream = stream
        if self.hosts is None:
            on_host(flat)
        else:
            self.hosts.all_reduce(flat, on_host)


_reducers: weakref.WeakKeyDictionary[dist.ProcessGroup, _Reducer] = weakref.WeakKeyDictionary()


def all_reduce(
    tensor: torch.Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    algorithm: reduction.Algorithm | None = None,
) -> torch.Tensor:
    """Replace ``tensor`` with its sum over ``group``, on the current stream, and return it.

    Every rank makes the same calls in the same order, with tensors of one size and dtype, and gets
    the same bits. A group's first call allocates its memory; later ones can be captured in a CUDA
    graph. No gradient is recorded.

    Parameters
    ----------
    tensor
        A CUDA tensor of float32, float16, bfloat16 or, from sm_89, fp8.
    group
        By default, all ranks. Each host may hold up to 8 of them. Between hosts, the group's own
        backend does the work.
    algorithm
        ``"one_shot"``, ``"two_shot"`` or ``"multimem"``. By default, chosen by size and hardware.

    Examples
    --------
    >>> torch.distributed.init_process_group()
    >>> tirx_sync.distributed.all_reduce(gradients)
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"tensor must be a torch tensor, got {type(tensor).__name__}")
    if not tensor.is_cuda or tensor.layout != torch.strided:
        raise ValueError(
            f"tensor must be a dense CUDA tensor, got a {tensor.layout} one on {tensor.device}; "
            "use torch.distributed.all_reduce for it"
        )
    dtype = _checks.dtype_name(tensor.dtype)
    reduction.check_request(dtype, algorithm, _torch.arch_of(tensor.device))
    if (group := _resolve(group)) not in _reducers:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("call all_reduce once on this group before capturing a CUDA graph")
        with torch.cuda.device(tensor.device):
            _reducers[group] = _Reducer(group, tensor.device)
    dense = tensor.detach().contiguous()
    _reducers[group].all_reduce(dense.view(-1), algorithm)
    if not tensor.is_contiguous():
        tensor.detach().copy_(dense)
    return tensor
