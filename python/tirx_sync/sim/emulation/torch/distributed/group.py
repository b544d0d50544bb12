"""Process groups: the "nccl" backend, and among simulated ranks "gloo" as well."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from ...device import Event, Stream
from ...ranks import Job
from .. import state, storage
from .exchange import Call, Meeting

_OPERATIONS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_NOT_IN = {"nccl": ("BAND", "BOR", "BXOR"), "gloo": ()}
_ON_GPUS, _ON_HOSTS = "collective", "CPU collective"
_NCCL_VERSION = 2, 28, 0  # Nominal.
_NCCL_TIMEOUT = datetime.timedelta(minutes=10)


class Work(dist.Work):
    """``complete`` does the caller's waiting, as often as it is called."""

    def __init__(self, complete: Callable[[], object], is_done: Callable[[], bool], result: Any):
        super().__init__()
        self._complete, self._is_done, self._result = complete, is_done, result

    def wait(self, timeout: object = None) -> bool:
        self._complete()
        return True

    synchronize = block_current_stream = wait

    def is_completed(self) -> bool:
        return self._is_done()

    def result(self) -> Any:
        return self._result

    def get_future(self) -> torch.futures.Future[Any]:
        """Whatever the future leads to follows the collective."""
        self.wait()
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._result)
        return future


class Group(dist.ProcessGroup):
    """One rank's end of a group. torch builds it in place of the backend's own class."""

    supports_splitting = supports_coalescing = False

    def __init__(self, store: dist.Store, rank: int, size: int, *_args: Any, **_kwargs: Any):
        super().__init__(rank, size)
        if Job.running is None and size > 1:
            raise state.refusal(
                "NCCL between separate processes (use --nproc-per-node, or --gpus with spawn)"
            )
        self.job = Job.running or Job(state.runtime, 1)
        self._owner = self.job.rank
        self.options = SimpleNamespace()
        self._store, self._name, self._description = store, "", ""
        self.identity: Hashable = None  # Equal in all of its ranks.
        self._last_gpu: int | None = None
        self._streams: dict[Hashable, Stream] = {}
        self._in_flight: dict[Meeting, tuple[Event, Call]] = {}  # Keeps the tensors alive.
        self._coalesced: list[Work] | None = None

    # What torch asks of a group.

    def _set_group_name(self, name: str) -> None:
        # Names start again after destroy_process_group.
        generations = self.job.shared.setdefault(("groups", self.job.rank), [])
        self._name, self.identity = name, (name, generations.count(name))
        generations.append(name)

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def getBackendName(self) -> str:
        return list(self._backends.values())[-1]

    group_name, group_desc = property(getGroupName), property(getGroupDesc)
    name = _get_backend_name = getBackendName

    @property
    def _device_types(self) -> list[torch.device]:
        return list(map(torch.device, self._backends))

    def _get_backend(self, _device: torch.device) -> Group:
        return self

    def get_group_store(self) -> dist.Store:
        return self._store

    def _set_sequence_number_for_group(self) -> None:
        """Meetings are counted where they take place."""

    def _start_coalescing(self, _device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, _device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return _together(works)

    @functools.cached_property
    def _backends(self) -> dict[str, str]:
        return dict(pair.split(":") for pair in dist.get_backend_config(self).split(","))

    @functools.cached_property
    def members(self) -> dict[int, int]:
        return dict(enumerate(dist.get_process_group_ranks(self)))

    @property
    def _everyone(self) -> range:
        return range(self.size())

    # The collectives.

    def allreduce(self, tensors: Tensor | list[Tensor], opts: Any = None) -> Work:
        (tensor,) = [tensors] if isinstance(tensors, Tensor) else tensors
        op, combine = self._reduction(opts, tensor)
        sends = dict.fromkeys(self._everyone, tensor)
        call = Call(f"all_reduce({op})", sends, [(tensor, self._everyone)], combine)
        return self._start(call, opts)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        (tensor,), root = tensors, opts.rootRank
        op, combine = self._reduction(opts, tensor)
        receives = [(tensor, self._everyone)] if self.rank() == root else []
        name = f"reduce({op}, dst={self.members[root]})"
        return self._start(Call(name, {root: tensor}, receives, combine), opts)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        (tensor,), root = tensors, opts.rootRank
        name = f"broadcast(src={self.members[root]})"
        if self.rank() != root:
            return self._start(Call(name, {}, [(tensor, [root])]), opts)
        others = [rank for rank in self._everyone if rank != root]
        return self._start(Call(name, dict.fromkeys(others, tensor), []), opts, like=tensor)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        sends = dict.fromkeys(self._everyone, inputs[0])
        return self._start(Call("all_gather", sends, self._from_each(outputs[0])), opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        if output.numel() != input.numel() * self.size():
            raise ValueError(
                "output tensor size must be equal to world_size times input tensor size"
            )
        sends = dict.fromkeys(self._everyone, input)
        call = Call("all_gather", sends, self._from_each(self._split(output)))
        return self._start(call, opts, result=[output])

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        receives = self._from_each(outputs[0]) if self.rank() == opts.rootRank else []
        name = f"gather(dst={self.members[opts.rootRank]})"
        return self._start(Call(name, {opts.rootRank: inputs[0]}, receives), opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        sends = self._to_each(inputs[0]) if self.rank() == opts.rootRank else {}
        name = f"scatter(src={self.members[opts.rootRank]})"
        return self._start(Call(name, sends, [(outputs[0], [opts.rootRank])]), opts)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work:
        op, combine = self._reduction(opts, outputs[0])
        receives = [(outputs[0], self._everyone)]
        call = Call(f"reduce_scatter({op})", self._to_each(inputs[0]), receives, combine)
        return self._start(call, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        if input.numel() != output.numel() * self.size():
            raise ValueError("input tensor must be the same size as output size times world size")
        return self.reduce_scatter([output], [self._split(input)], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._start(
            Call("all_to_all", self._to_each(inputs), self._from_each(outputs)), opts
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        out_rows: list[int],
        in_rows: list[int],
        opts: Any = None,
    ) -> Work:
        sends, parts = self._to_each(self._split(input, in_rows)), self._split(output, out_rows)
        return self._start(Call("all_to_all", sends, self._from_each(parts)), opts, result=[output])

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return _together([self.allreduce([tensor], opts) for tensor in tensors])

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return _together([self.all_gather_single(*pair, opts) for pair in pairs])

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return _together([self.reduce_scatter_single(*pair, opts) for pair in pairs])

    # The names that torch had for these before 2.13.
    _allgather_base, allgather_into_tensor_coalesced = (
        all_gather_single,
        all_gather_single_coalesced,
    )
    _reduce_scatter_base, alltoall_base = reduce_scatter_single, all_to_all_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def send(self, tensors: list[Tensor], target: int, tag: int) -> Work:
        return self._start(Call("send", {target: tensors[0]}, []), None, (self.rank(), target, tag))

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> Work:
        call = Call("recv", {}, [(tensors[0], [source])])
        return self._start(call, None, (source, self.rank(), tag))

    def recv_anysource(self, _tensors: list[Tensor], _tag: int) -> Work:
        raise state.refusal("recv with no src")

    def barrier(self, opts: Any = None) -> Work:
        """NCCL's waits for the current stream. Gloo's concerns the hosts alone."""
        device = opts.device if opts else self._device_types[0]
        if device.type == "cpu" or self._backends.get("cuda") != "nccl":
            return self._on_host(self._meeting(_ON_HOSTS), self._no_data("barrier"), [])
        gpu = device.index
        if gpu is None:  # As torch guesses, where the program has not chosen.
            gpu = self.members[self.rank()] if self._last_gpu is None else self._last_gpu
        stream = state.stream(gpu % state.runtime.system.gpus)
        meeting, call = self._meeting(_ON_GPUS), self._no_data("barrier")
        meeting.join(self.rank(), call)
        meeting.on_gpu(self.rank(), call, stream, "nccl barrier")
        event = stream.record()
        return Work(event.synchronize, lambda: self._poll(event), [])

    def monitored_barrier(self, _timeout: object = None, wait_all_ranks: bool = False) -> None:
        self.barrier().wait()

    def share(self, name: str, offer: object) -> list[Any]:
        """Wait for every rank's host, and return what each has offered."""
        meeting = self._meeting("rendezvous")
        self._on_host(meeting, self._no_data(name, offer), []).wait()
        return [meeting.parts[rank].offer for rank in self._everyone]

    def _no_data(self, name: str, offer: object = None) -> Call:
        with state.underneath():
            token = torch.empty(0)
        sends = dict.fromkeys(self._everyone, token)
        return Call(name, sends, [(token, self._everyone)], offer=offer)

    def _reduction(self, opts: Any, like: Tensor) -> tuple[str, Callable[[list[Tensor]], Tensor]]:
        op = getattr(opts, "reduceOp", opts) or dist.ReduceOp.SUM
        name, backend = getattr(op, "op", op).name, self._backend_of(like)
        if name in _NOT_IN[backend]:
            raise ValueError(f"Cannot use ReduceOp.{name} with {backend.upper()}")
        if name not in _OPERATIONS:
            raise state.refusal(f"ReduceOp.{name}")
        factor = op.__getstate__()[1] if name == "PREMUL_SUM" else None
        if isinstance(factor, Tensor):
            raise state.refusal("PREMUL_SUM with a tensor for its factor")

        def combine(tensors: list[Tensor]) -> Tensor:
            narrow = tensors[0].is_floating_point() and tensors[0].itemsize < 4
            total = functools.reduce(
                _OPERATIONS[name], [t.float() if narrow else t for t in tensors]
            )
            if factor is not None:
                return total * factor
            return total / len(tensors) if name == "AVG" else total

        return name if factor is None else f"{name} by {factor:g}", combine

    def _to_each(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        if len(tensors) != self.size():
            raise ValueError(
                f"expected {self.size()} tensors, one for each rank, got {len(tensors)}"
            )
        return dict(enumerate(tensors))

    def _from_each(self, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Sequence[int]]]:
        return [(tensor, [rank]) for rank, tensor in self._to_each(tensors).items()]

    def _split(self, tensor: Tensor, rows: Sequence[int] = ()) -> list[Tensor]:
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        if not rows and tensor.numel() % self.size():
            raise ValueError("Tensor's dim 0 does not divide equally across group size")
        with state.underneath():
            data = tensor.data
            return [*(data.split(list(rows)) if rows else data.view(-1).tensor_split(self.size()))]

    def _backend_of(self, tensor: Tensor) -> str:
        device = "cuda" if storage.allocation_of(tensor) else "cpu"
        # What torch's C++ means for a GPU may have stayed on the CPU. A program's call is at fault.
        if device not in self._backends and state.call.inside_torch:
            raise RuntimeError(f"No backend type associated with device type {device}")
        return self._backends.get(device, "gloo")

    def _meeting(self, series: Hashable, pair: Sequence[int] = ()) -> Meeting:
        if self.job.rank is not self._owner:
            raise state.refusal(
                f"rank {self.job.rank.index} has a process group of rank {self._owner.index}. "
                "Ranks share installed packages, so one that keeps a group in a global"
            )
        members: Mapping[int, int] = self.members
        key = self.identity, *members.values(), series
        group = "the default group" if self._description == "default_pg" else f"group {self._name}"
        title = f"{'message' if pair else series} {{}} of {group}"
        if pair:
            members = {rank: members[rank] for rank in sorted(pair)}
        return Meeting.next(self.job, key, title, members)

    def _start(
        self,
        call: Call,
        opts: Any,
        route: tuple[int, int, int] | None = None,
        *,
        like: Tensor | None = None,
        result: list[Tensor] | None = None,
    ) -> Work:
        """``route`` has the source, the target and the tag of a message between two ranks."""
        outputs = [out for out, _ in call.receives]
        tensors = [*call.sends.values(), *outputs] or [like]
        result = result or outputs or tensors[:1]
        backend = self._backend_of(tensors[0])
        places = set(map(storage.gpu_of, tensors))
        if len(places) > 1:
            raise ValueError(f"the tensors of {call.name} must be on one device")
        if backend == "nccl" and not all(map(_is_dense, call.sends.values() or tensors)):
            raise ValueError("Tensors must be contiguous")
        if route and route[0] == route[1]:
            raise state.refusal("a message from a rank to itself")
        (gpu,) = places
        # NCCL ignores tags.
        series = _ON_HOSTS if gpu is None else _ON_GPUS
        route = route and (*route[:2], route[2] if backend == "gloo" else 0)
        meeting = self._meeting((series, route), route[:2]) if route else self._meeting(series)
        if gpu is None:
            return self._on_host(meeting, call, result)
        self._last_gpu = gpu
        for tensor in tensors:
            storage.allocation_of(tensor).settle(gpu)  # type: ignore[union-attr]
        meeting.join(self.rank(), call, gpu if backend == "nccl" else None)
        device = state.runtime.devices[gpu]
        stream = device.current
        if getattr(opts, "asyncOp", True):
            if (gpu, route) not in self._streams:
                self._streams[gpu, route] = device.new_stream(name=f"{backend}'s stream")
            stream = self._streams[gpu, route]
            stream.wait(device.current.record())
        meeting.on_gpu(self.rank(), call, stream, f"{backend} {call.name.partition('(')[0]}")
        event = stream.record()
        self._in_flight = {m: held for m, held in self._in_flight.items() if not held[0].awaited}
        self._in_flight[meeting] = event, call

        def complete() -> None:
            self.job.give_way(meeting.is_full)
            if device.current is not stream:
                device.current.wait(event)
            if backend == "gloo":
                event.synchronize()
            self._in_flight.pop(meeting, None)

        work = Work(complete, lambda: self._poll(event), result)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _on_host(self, meeting: Meeting, call: Call, result: list[Tensor]) -> Work:
        meeting.join(self.rank(), call)
        complete = functools.cache(meeting.on_host(self.rank(), call))

        def is_done() -> bool:
            self.job.give_way(meeting.is_full)
            return meeting.is_full() and complete() is None

        return Work(complete, is_done, result)

    def _poll(self, event: Event) -> bool:
        self.job.pause()
        return event.query()


class Nccl(Group):
    class Options(SimpleNamespace):
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            super().__init__(_timeout=_NCCL_TIMEOUT, config=SimpleNamespace())


def _together(works: Sequence[Work]) -> Work:
    return Work(
        lambda: [work.wait() for work in works],
        lambda: all(work.is_completed() for work in works),
        [tensor for work in works for tensor in work.result()],
    )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or torch._prims_common.is_non_overlapping_and_dense_or_false(
        tensor
    )


def _split_group(
    parent_pg: Any = None, split_ranks: Any = None, *_options: Any, **options: Any
) -> dist.ProcessGroup | None:
    """Every rank of the parent joins the split, and then makes the part that it is in."""
    parent = parent_pg or dist.group.WORLD
    if not split_ranks:
        raise ValueError("split_ranks cannot be None or empty")
    identity, *_ = parent.share(f"split_group({split_ranks})", object())
    for ranks in split_ranks:
        if parent.rank() in ranks:
            part = dist.new_group(
                [parent.members[rank] for rank in ranks],
                backend=options.get("backend") or dist.get_backend(parent),
                use_local_synchronization=True,
                group_desc=options.get("group_desc"),
            )
            part.identity = identity  # Its name depends on how many groups each rank is in.
            return part
    return None


def install() -> None:
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = Nccl
    c10d._NCCL_AVAILABLE = True
    c10d.split_group = dist.split_group = _split_group
    torch.cuda.nccl.version = lambda: _NCCL_VERSION
    c10d.default_pg_nccl_timeout = _NCCL_TIMEOUT
