"""torch's symmetric memory: buffers that every rank reaches, signal pads and multicast."""

from __future__ import annotations

import array
import ctypes
import functools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from unittest import mock

import torch
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from ...ranks import Job
from .. import state, storage
from . import signals
from .group import Group

_MARK = "_tirx_sync_symmetric"
_OWNER = "_tirx_sync_owner"
_SIGNAL_PAD_BYTES = 9216
_freed_outside_ranks: dict[int, list[int]] = {}


@dataclass(eq=False)
class _Block:
    """One rank's allocation. Its handles last as long as it does, by the name of their group."""

    data: Tensor
    pad: Tensor
    group_name: str | None
    handles: dict[str, SymmetricMemory] = field(default_factory=dict)


class SymmetricMemory:
    """Stands for torch's ``_SymmetricMemory``: one rank's view of a block on each of a group."""

    signal_pad_size = _SIGNAL_PAD_BYTES
    offset = 0
    _is_pooled = False

    def __init__(self, copies: Sequence[tuple[Tensor, Tensor]], rank: int, multicast: int) -> None:
        self._data, self._pads = zip(*copies, strict=True)
        self.rank, self.world_size, self.multicast_ptr = rank, len(copies), multicast
        self.device = self._data[rank].device
        self.buffer_size, self.signal_pad_size = len(self._data[rank]), len(self._pads[rank])
        self.buffer_ptrs = [tensor.data_ptr() for tensor in self._data]
        self.signal_pad_ptrs = [tensor.data_ptr() for tensor in self._pads]
        self._tables = [
            _filled(self.device.index, array.array("Q", addresses).tobytes(), "pointers in {}")
            for addresses in (self.buffer_ptrs, self.signal_pad_ptrs)
        ]
        self.buffer_ptrs_dev, self.signal_pad_ptrs_dev = (row.data_ptr() for row in self._tables)

    @staticmethod
    def empty_strided_p2p(
        size: Sequence[int],
        stride: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        group_name: str | None = None,
        alloc_id: int | None = None,
    ) -> Tensor:
        if torch.device(device).type != "cuda":
            raise RuntimeError(f"SymmetricMemory does not support device type {device}")
        span = 1 + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
        gpu = state.require_gpu(device)
        nbytes, freed = max(span, 1) * dtype.itemsize, _freed_sizes(gpu)
        # torch zeroes each new block. Its pool hands out a freed one as it is.
        if fitting := [each for each in freed if each >= nbytes]:
            freed.remove(capacity := min(fitting))
            data = _allocate(gpu, nbytes, "{}")
        else:
            capacity, data = nbytes, _filled(gpu, bytes(nbytes), "{}")
        pad = _filled(gpu, bytes(SymmetricMemory.signal_pad_size), "signal pad of {}")
        tensor = _view(data, [len(data) // dtype.itemsize], dtype, 0, gpu).as_strided(size, stride)
        setattr(storage.storage_of(tensor), _MARK, block := _Block(data, pad, group_name))
        if SymmetricMemory._is_pooled:
            weakref.finalize(block, freed.append, capacity)
        return tensor

    @staticmethod
    def rendezvous(tensor: Tensor, group_name: str | None = None) -> SymmetricMemory | None:
        """The first call on a block and a group is a collective of the hosts."""
        if (block := getattr(storage.storage_of(tensor), _MARK, None)) is None:
            return None
        if (name := group_name or block.group_name) is None:
            raise RuntimeError("rendezvous needs a group_name")
        if name not in block.handles:
            group = c10d._resolve_process_group(name)
            if not isinstance(group, Group):
                raise state.refusal(
                    "symmetric memory between separate processes (--nproc-per-node starts ranks "
                    "that have it)"
                )
            block.handles[name] = _meet(block, group)
            # As torch does to upload the pointers. It is after the meeting, so no peer knows of it.
            state.stream(block.data.device.index).synchronize()
        return block.handles[name]

    @staticmethod
    def has_multicast_support(*_device: object) -> bool:
        return state.runtime.multicast

    @staticmethod
    def is_symm_mem_tensor(tensor: Tensor) -> bool:
        return hasattr(storage.storage_of(tensor), _MARK)

    @staticmethod
    def set_group_info(*_args: object) -> None:
        """A group is found by its name when it is needed."""

    @staticmethod
    def get_backend(_device: object) -> str:
        return "CUDA"

    @staticmethod
    def set_backend(name: str) -> None:
        if name != "CUDA":
            raise state.refusal(f"symmetric memory's {name} backend")

    @staticmethod
    def get_mempool_allocator(_device: object) -> None:
        raise state.refusal("a memory pool of symmetric memory")

    @staticmethod
    def memset32(tensor: Tensor, offset: int, val: int, count: int = 1) -> Tensor:
        tensor[offset : offset + count].fill_(val)
        return tensor

    @staticmethod
    def stream_write_value32(tensor: Tensor, offset: int, val: int) -> Tensor:
        word, stream = tensor[offset].data_ptr(), state.stream(tensor.device.index)
        signals.launch(stream, "stream_write_value32", signals.WRITE, 1, word, 0, val)
        return tensor

    def get_buffer(
        self, rank: int, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0
    ) -> Tensor:
        data = self._data[self._check_rank(rank)]
        return _view(data, sizes, dtype, storage_offset, self.device.index)

    get_remote_tensor = get_buffer

    def get_signal_pad(
        self,
        rank: int,
        sizes: Sequence[int] = (),
        dtype: torch.dtype | None = None,
        storage_offset: int = 0,
    ) -> Tensor:
        pad, dtype = self._pads[self._check_rank(rank)], dtype or torch.uint32
        sizes = sizes or [len(pad) // dtype.itemsize]
        return _view(pad, sizes, dtype, storage_offset, self.device.index)

    def barrier(self, channel: int = 0, timeout_ms: int = 0) -> None:
        others = (1 << self.world_size) - 1 - (1 << self.rank)
        self._signal("barrier", signals.PUT + signals.TAKE, channel, others)

    def put_signal(self, dst_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        self._signal("put_signal", signals.PUT, channel, 1 << self._check_rank(dst_rank))

    def wait_signal(self, src_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        self._signal("wait_signal", signals.TAKE, channel, 1 << self._check_rank(src_rank))

    def _signal(self, name: str, steps: str, channel: int, peers: int) -> None:
        if not 0 <= channel < (channels := self.signal_pad_size // (4 * self.world_size)):
            raise RuntimeError(f"channel must be in 0..{channels - 1}, got {channel}")
        words = self.signal_pad_ptrs_dev, self.rank, 4 * self.world_size * channel, peers
        stream = state.stream(self.device.index)
        signals.launch(stream, f"symm_mem {name}", signals.PEERS + steps, self.world_size, *words)

    def _check_rank(self, rank: int) -> int:
        if not 0 <= rank < self.world_size:
            raise RuntimeError(f"rank must be in 0..{self.world_size - 1}, got {rank}")
        return rank


def _meet(block: _Block, group: Group) -> SymmetricMemory:
    offers = group.share(f"rendezvous of {len(block.data)} bytes", [block.data, block.pad, None])
    copies = [(data, pad) for data, pad, _ in offers]
    if len({data.device for data, _ in copies}) < len(copies):
        raise RuntimeError(
            "rendezvous: detected allocations from overlapping devices from different ranks"
        )
    if offers[0][2] is None and state.runtime.multicast and len(copies) > 1:
        replicas = [data.data_ptr() for data, _ in copies]
        offers[0][2] = state.runtime.system.map_multicast("multicast", len(block.data), replicas)
    return SymmetricMemory(copies, group.rank(), offers[0][2] or 0)


def _freed_sizes(gpu: int) -> list[int]:
    """Of the blocks that the calling rank has dropped."""
    if (job := Job.running) is None:
        return _freed_outside_ranks.setdefault(gpu, [])
    return job.shared.setdefault(("freed symmetric memory", job.rank, gpu), [])


def _allocate(gpu: int, nbytes: int, name: str) -> Tensor:
    """In ``name``, braces stand for what the program's line calls the tensor."""
    with mock.patch.object(state.call, "cached", False):
        tensor = torch.empty(nbytes, dtype=torch.uint8, device=state.device(gpu))
    block, variable = storage.allocation_of(tensor).block, storage.name_here()  # type: ignore[union-attr]
    block.name = lambda: f"GPU {gpu}'s {name.format(variable())}"  # type: ignore[union-attr]
    return tensor


def _filled(gpu: int, data: bytes, name: str) -> Tensor:
    """Memory that has always held ``data``. A copy would order the rank's work, and hide races."""
    tensor = _allocate(gpu, len(data), name)
    ctypes.memmove(storage.host_pointer(storage.storage_of(tensor)), data, len(data))
    state.runtime.memory.mark_written([storage.access_of(tensor, write=True)])
    return tensor


def _view(data: Tensor, sizes: Sequence[int], dtype: torch.dtype, offset: int, gpu: int) -> Tensor:
    """Elements of a block, as a tensor of ``gpu``, which need not be the block's."""
    start, end = offset * dtype.itemsize, (offset + math.prod(sizes)) * dtype.itemsize
    if end > len(data):
        raise RuntimeError(
            f"the requested size ({end} bytes) exceeds the allocated size ({len(data)} bytes)"
        )
    alias = storage.wrap(data.data_ptr(), len(data), gpu)
    setattr(storage.storage_of(alias), _OWNER, data)
    return alias[start:end].view(dtype).view(tuple(sizes))


# The ops of torch.ops.symm_mem. Barriers and torch's ops stand for their kernels.


def _handle_of(tensor: Tensor, group_name: str) -> SymmetricMemory:
    if (handle := SymmetricMemory.rendezvous(tensor, group_name)) is None:
        raise RuntimeError("the tensor must be allocated with empty_strided_p2p()")
    return handle


def _sum(tensor: Tensor, reduce_op: str, group_name: str) -> Tensor:
    if reduce_op != "sum":
        raise RuntimeError(f"only sum is supported, got {reduce_op}")
    handle = _handle_of(tensor, group_name)
    layout = tensor.shape, tensor.dtype, tensor.storage_offset()
    handle.barrier()
    parts = [handle.get_buffer(rank, *layout).float() for rank in range(handle.world_size)]
    total = functools.reduce(torch.add, parts).to(tensor.dtype, copy=True)
    handle.barrier()
    return total


def _sum_in_place(tensor: Tensor, reduce_op: str, group_name: str) -> Tensor:
    tensor.copy_(_sum(tensor, reduce_op, group_name))
    _handle_of(tensor, group_name).barrier()
    return tensor


def _sum_into(tensor: Tensor, reduce_op: str, group_name: str, out: Tensor) -> Tensor:
    return out.copy_(_sum(tensor, reduce_op, group_name))


def _reduce(tensor: Tensor, reduce_op: str, root: int, group_name: str, out: Tensor) -> Tensor:
    total = _sum(tensor, reduce_op, group_name)
    return out.copy_(total) if _handle_of(tensor, group_name).rank == root else out


def _reduce_scatter(tensor: Tensor, group_name: str, split_last_dim: bool, out: Tensor) -> Tensor:
    handle, total = _handle_of(tensor, group_name), _sum(tensor, "sum", group_name)
    parts = (total if split_last_dim else total.flatten()).chunk(handle.world_size, -1)
    return out.copy_(parts[handle.rank].reshape(out.shape))


def _all_gather(tensor: Tensor, group_name: str, out: Tensor) -> Tensor:
    handle = _handle_of(out, group_name)
    offset = out.storage_offset() + handle.rank * tensor.numel()
    handle.barrier()
    for rank in range(handle.world_size):
        handle.get_buffer(rank, tensor.shape, tensor.dtype, offset).copy_(tensor)
    handle.barrier()
    return out


_OPS = {
    **dict.fromkeys(("one_shot_all_reduce", "multimem_one_shot_all_reduce"), _sum),
    **dict.fromkeys(("two_shot_all_reduce_", "multimem_all_reduce_"), _sum_in_place),
    **dict.fromkeys(
        ("one_shot_all_reduce_out", "two_shot_all_reduce_out", "multimem_one_shot_all_reduce_out"),
        _sum_into,
    ),
    "one_shot_all_reduce_copy": lambda buffer, local, *rest: _sum(buffer.copy_(local), *rest),
    "one_shot_all_reduce_copy_out": lambda buffer, local, *rest: _sum_into(
        buffer.copy_(local), *rest
    ),
    "multimem_one_shot_reduce_out": _reduce,
    "reduce_scatter_out": _reduce_scatter,
    "multimem_all_gather_out": _all_gather,
    "stream_write_value32_": SymmetricMemory.stream_write_value32,
    "memset32_": SymmetricMemory.memset32,
}
_library = torch.library.Library("symm_mem", "IMPL")


def install(module: ModuleType) -> None:
    torch._C._distributed_c10d._SymmetricMemory = SymmetricMemory
    SymmetricMemory._is_pooled = getattr(module, "_should_use_implicit_mempool", bool)()
    vars(module).update(_SymmetricMemory=SymmetricMemory, _use_implicit_mempool=False)
    for name, function in _OPS.items():
        if hasattr(torch.ops.symm_mem, name):
            _library.impl(name, function, "CUDA", allow_override=True)
