"""The one shape that every collective has: each rank sends tensors to some, and combines others.

On a GPU it is three steps of the stream: the host's read of the inputs, a kernel that waits for the
other ranks, and the host's write of the outputs.
"""

from __future__ import annotations

import functools
import os
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..... import rules
from .....diagnostics import Location
from ....core import arrays
from ....core.system import Launches
from ...device import Origin, Stream, user_location
from ...ranks import Job
from .. import state, storage
from ..frozen import Frozen
from . import signals

_COUNTERS_AT_ONCE = 1 << 12


@dataclass(frozen=True)
class Call:
    """One rank's part in a collective. Ranks are numbered within their group.

    Attributes
    ----------
    name
        With whatever else the ranks must agree on, such as ``"reduce(SUM, dst=0)"``.
    sends
        The tensor for each rank that gets one.
    receives
        Each output, with the ranks whose tensors ``combine`` turns into its value.
    offer
        Anything else that the other ranks may look at.
    """

    name: str
    sends: Mapping[int, Tensor]
    receives: Sequence[tuple[Tensor, Sequence[int]]]
    combine: Callable[[list[Tensor]], Tensor] = lambda tensors: tensors[0]
    offer: object = None


@dataclass(frozen=True)
class _Part:
    """What a rank has asked for. It describes the tensors, by the rank at their other end."""

    name: str
    location: Location | None
    sends: Mapping[int, str]
    expects: Mapping[int, str]
    gpu: int | None
    known: Launches  # What its host had waited for.
    offer: object

    def describe(self, rank: int, tensor: str | None) -> str:
        where = self.location
        at = f" at {os.path.basename(where.file)}:{where.line}" if where else ""
        return f"rank {rank} calls {self.name}{f' on {tensor}' if tensor else ''}{at}"


@dataclass(eq=False)
class Meeting:
    """One collective. ``members`` gives the rank in the job of each rank that takes part."""

    job: Job
    title: str
    members: Mapping[int, int]
    parts: dict[int, _Part] = field(default_factory=dict)
    # What is on its way between two ranks. A CUDA graph sends again at each replay.
    mail: dict[tuple[int, int], deque[Any]] = field(default_factory=lambda: defaultdict(deque))

    @staticmethod
    def next(job: Job, series: Hashable, title: str, members: Mapping[int, int]) -> Meeting:
        """The calling rank's next meeting in a series, such as one group's collectives."""
        counts = job.shared.setdefault(("meetings", series), defaultdict(int))
        counts[job.rank] += 1
        key = "meeting", series, counts[job.rank]
        meeting = job.shared.setdefault(key, Meeting(job, title.format(key[2]), members))
        if len(meeting.parts) + 1 == len(members):
            del job.shared[key]
        return meeting

    def is_full(self) -> bool:
        return len(self.parts) == len(self.members)

    def join(self, rank: int, call: Call, gpu: int | None = None) -> None:
        """With a ``gpu``, no other rank may use the same."""
        expects = {source: _kind(out) for out, sources in call.receives for source in sources}
        sends = {target: _kind(tensor) for target, tensor in call.sends.items()}
        known = self.job.rank.host.known()
        self.parts[rank] = _Part(call.name, user_location(), sends, expects, gpu, known, call.offer)
        self.job.unjoined[self] = self._absentees
        if self.is_full():
            del self.job.unjoined[self]
        for other in self.parts:
            self._compare(other, rank)
            self._compare(rank, other)

    def on_gpu(self, rank: int, call: Call, stream: Stream, label: str) -> None:
        call, origin = _detached(call), Origin(label, user_location())
        reads = [storage.access_of(t, write=False) for t in _distinct(call.sends) if t.numel()]
        writes = [storage.access_of(t, write=True) for t, _ in call.receives if t.numel()]
        order = list(self.members)
        sources = sum(1 << order.index(source) for source in self.parts[rank].expects)
        frozen = _mapped(call, Frozen)
        stream.submit(origin, reads, lambda: self._send(rank, _mapped(frozen, Frozen.thaw)))
        signals.launch(
            stream, label, signals.MEET, len(order), self._counters, order.index(rank), sources
        )
        stream.submit(origin, writes, lambda: self._receive(rank, _mapped(frozen, Frozen.thaw)))

    def on_host(self, rank: int, call: Call) -> Callable[[], None]:
        """Returns the function that waits for the others, and then completes the call."""
        call = _detached(call)
        self._send(rank, call)

        def complete() -> None:
            self.job.wait(self.is_full, call.name)
            for source in self.parts[rank].expects:
                self.job.rank.host.learn(self.parts[source].known)
            self._receive(rank, call)

        return complete

    @functools.cached_property
    def _counters(self) -> int:
        """The address of a zeroed word for each member."""
        free, size = (
            self.job.shared.setdefault(("counters", len(self.members)), []),
            len(self.members),
        )
        if not free:
            words = np.zeros(_COUNTERS_AT_ONCE * size, "uint32")
            start = self.job.runtime.system.map(arrays.view(words, "words"), "NCCL's flags", 0)
            free += range(start, start + words.nbytes, 4 * size)
        return free.pop()

    def _send(self, rank: int, call: Call) -> None:
        with state.underneath(), torch.inference_mode():
            copies = {id(tensor): tensor.clone().reshape(-1) for tensor in _distinct(call.sends)}
        for target, tensor in call.sends.items():
            self.mail[rank, target].append(copies[id(tensor)])

    def _receive(self, rank: int, call: Call) -> None:
        with state.underneath(), torch.inference_mode():
            for out, sources in call.receives:
                value = call.combine([self.mail[source, rank].popleft() for source in sources])
                out.copy_(value.view(out.shape))

    def _compare(self, source: int, target: int) -> None:
        sender, receiver = self.parts[source], self.parts[target]
        sent, expected = sender.sends.get(target), receiver.expects.get(source)
        names = {sender.name, receiver.name}
        if sent != expected or (len(names) > 1 and names != {"send", "recv"}):
            sides = (
                sender.describe(self.members[source], sent),
                receiver.describe(self.members[target], expected),
            )
            message = "\n  ".join([f"the ranks disagree on {self.title}", *sides])
            fix = "Make the same call, with the same size and dtype, on every rank of the group."
            self.job.fail(rules.finding("deadlock", message, user_location(), fix=fix))
        if source != target and sender.gpu is not None and sender.gpu == receiver.gpu:
            raise torch.distributed.DistBackendError(
                f"Duplicate GPU detected: rank {self.members[source]} and rank "
                f"{self.members[target]} are both on cuda:{sender.gpu}; call torch.cuda.set_device"
            )

    def _absentees(self) -> tuple[str, Location | None]:
        present = [self.members[rank] for rank in sorted(self.parts)]
        absent = [rank for rank in self.members.values() if rank not in present]
        first = self.parts[min(self.parts)]
        joins = "joins" if len(absent) == 1 else "join"
        return (
            f"{_ranks(absent)} never {joins} {_ranks(present)} in {first.name}, {self.title}",
            first.location,
        )


def _ranks(ranks: Sequence[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)


def _kind(tensor: Tensor) -> str:
    return f"{tensor.numel()} {str(tensor.dtype).removeprefix('torch.')}" if tensor.numel() else ""


def _distinct(tensors: Mapping[int, Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors.values()}.values())


def _detached(call: Call) -> Call:
    """The same on the tensors' memory, as it is laid out now, and unseen by autograd."""
    return _mapped(call, lambda tensor: tensor.data)


def _mapped(call: Call, convert: Callable[[Any], Any]) -> Call:
    with state.underneath():
        converted = {id(tensor): convert(tensor) for tensor in _distinct(call.sends)}
        sends = {target: converted[id(tensor)] for target, tensor in call.sends.items()}
        receives = [(convert(out), sources) for out, sources in call.receives]
    return Call(call.name, sends, receives, call.combine)
