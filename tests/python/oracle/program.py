"""Small concurrent programs, which the reference interprets and the simulator runs as PTX."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

SCOPES = ("cta", "cluster", "gpu", "sys")
CTA_BARRIERS = ("barrier.sync", "barrier.arrive")
CLUSTER_BARRIERS = ("barrier.cluster.arrive", "barrier.cluster.wait")
ARRIVALS = ("mbarrier.arrive", "cp.async.mbarrier.arrive", "tcgen05.commit")
GRID_WAIT, TRIGGER = "griddepcontrol.wait", "griddepcontrol.launch_dependents"
MULTICAST = "multicast"
MEMORY_BYTES = 1024  # Of global memory, of each GPU's replica, and of each CTA's shared memory.
TILE_BYTES = 128  # What an MMA or a tcgen05.cp reads of shared memory.
TENSOR_COLUMNS = 32
TINT = 0x4040_4040_4040_4040
FLAGS, MBARRIERS = 640, 896  # Where random programs keep these in each memory, after the data.


class Launch(NamedTuple):
    """The launches of one stream of one GPU run in order, unless the later is ``dependent``.

    It waits for the events that follow the launches in ``after``, or with ``host_waits`` the host
    does. With ``after_all``, the host first waits for every GPU.
    """

    gpu: int = 0
    ctas: int = 1
    warps: int = 1
    cluster: int = 1
    after_all: bool = False
    stream: int = 0
    dependent: bool = False
    after: tuple[int, ...] = ()
    host_waits: bool = False


class Thread(NamedTuple):
    gpu: int
    launch: int
    cluster: int
    cta: int
    warp: int
    lane: int

    def distance(self, other: Thread) -> int:
        """The index in ``SCOPES`` of the narrowest scope that holds both (8.5)."""
        if self.launch != other.launch:
            return 2 if self.gpu == other.gpu else 3
        return 0 if self.cta == other.cta else 1 if self.cluster == other.cluster else 2

    def __str__(self) -> str:
        return name_threads([self])


class Address(NamedTuple):
    """A byte of global memory, or of the shared memory of ``cta`` in the thread's launch.

    Addresses that differ only in ``alias`` are virtual aliases (8.2.2). Each GPU's replica lies
    beyond the ordinary global memory, and the alias ``MULTICAST`` reaches them all.
    """

    offset: int
    cta: int | None = None
    alias: str = ""

    def on(self, gpu: int) -> Address:
        """The ordinary address of that GPU's replica."""
        return Address(MEMORY_BYTES * (1 + gpu) + self.offset % MEMORY_BYTES)

    @property
    def word(self) -> tuple[int, int | None]:
        """Equal for the replicas of one byte."""
        return self.offset % MEMORY_BYTES, self.cta

    @property
    def is_flag(self) -> bool:
        return self.offset % MEMORY_BYTES >= FLAGS

    def __str__(self) -> str:
        space = "global" if self.cta is None else f"shared of C{self.cta}"
        return f"[{self.alias or space} + {self.offset}]"


class Instruction(NamedTuple):
    """What ``threads``, all of one launch, each execute.

    ===========================  ==============================================================
    ``ld``, ``st``               ``vector`` elements of ``size`` bytes, ``stride`` apart by lane
    ``atom.OP``, ``red.OP``      add, exch, or cas against ``other``
    ``poll``                     ``ld`` until ``loaded & other >= value``
    ``fence``                    ``fence.proxy`` has its kind in ``proxy``, its space in ``scope``
    ``barrier.sync``, ``arrive`` number ``value``: 0 is for the CTA, others for the warps using it
    ``bar.warp.sync``            among the lanes in ``threads``
    ``barrier.cluster.*``        arrive, wait
    ``mbarrier.*``               arrive, wait: on phase ``value`` of ``mbarrier``
    ``mbarrier.init``            on ``address``, and then ``inval``
    ``cp.async``, ``.bulk``      ``size`` bytes from ``source``; a bulk copy may name an mbarrier,
                                 and then in ``other`` the ranks to multicast to
    ``cp.reduce.async.bulk``     adds ``size`` bytes of shared memory to global memory
    ``griddepcontrol.*``         wait, launch_dependents
    ``wgmma``                    reads ``source``
    ``tcgen05.ld``, ``.st``      on column ``value``; ``.cp`` and ``.mma`` also read ``source``
    ``tcgen05.*``                commit to ``mbarrier``, wait::*, fence::*, dealloc
    ``*.commit_group``           and ``wait_group`` or ``wait_group.read``, leaving ``value``
    ``add``, ``beq``, ``bne``    on ``value`` and ``other``; a branch goes to its ``label``
    ===========================  ==============================================================

    ``value`` and ``other`` are numbers or the names of registers. With ``by_lane``, ``value`` is
    shifted left by the lane. What is read goes to ``register``, or else to the thread's log.
    Consecutive instructions with several ``rounds`` are the body of a loop.
    """

    op: str
    threads: tuple[Thread, ...]
    address: Address | None = None
    sem: str = ""
    scope: str = ""
    value: int | str = 0
    other: int | str = 0
    size: int = 4
    vector: int = 1
    stride: int = 0
    by_lane: bool = False
    source: Address | None = None
    mbarrier: Address | None = None
    proxy: str = "generic"
    register: str = ""
    label: str = ""
    rounds: int = 1

    def in_round(self, number: int) -> Instruction:
        """Each round has its own phase of an mbarrier, byte of a flag, and values of data."""
        if number and self.mbarrier:
            return self._replace(value=self.value + number)
        if number and self.address and self.address.is_flag:
            return self._replace(value=self.value << 8 * number, other=self.other << 8 * number)
        if number and self.op in ("st", "atom.exch"):
            return self._replace(value=self.value ^ number * TINT % 256**self.size)
        return self

    def destinations(self, cluster: int) -> list[Instruction]:
        """A copy for each CTA that this one writes to, where clusters have this many."""
        if not self.other:
            return [self]
        first = self.address.cta - self.address.cta % cluster
        ctas = [first + rank for rank in range(cluster) if self.other >> rank & 1]
        return [
            self._replace(
                address=self.address._replace(cta=cta), mbarrier=self.mbarrier._replace(cta=cta)
            )
            for cta in ctas
        ]

    def __str__(self) -> str:
        proxy = self.proxy if self.proxy != "generic" else ""
        vector = f"v{self.vector}" if self.vector > 1 else ""
        size = f"b{8 * self.size}" if self.address else ""
        opcode = ".".join(filter(None, [self.op, proxy, self.sem, self.scope, vector, size]))
        operands = [self.register, self.address, self.source]
        operands.append(self.mbarrier and f"mbarrier {self.mbarrier}")
        value = hex(self.value) if self.address and isinstance(self.value, int) else self.value
        if self.op == "poll":
            operands.append(f"until & {self.other:#x} >= {value}")
        elif self.value or self.mbarrier or self.op in CTA_BARRIERS or "wait_group" in self.op:
            operands += [f"{value}{' << lane' * self.by_lane}", self.other]
        operands += [self.stride and f"{self.stride} bytes a lane", self.label]
        operands.append(self.rounds > 1 and f"in {self.rounds} rounds")
        return f"{opcode} {', '.join(str(operand) for operand in operands if operand)}".strip()


@dataclass(frozen=True)
class Program:
    """Each thread runs the instructions that name it, in order, and then exits.

    Memory starts as zero but for the 32-bit words of global memory in ``initial``. ``layout`` is
    how the lanes of a warp share code: under "branches" or "predicates", or on separate "paths".
    With "warps", only lane 0 is named, and it stands for its warp where an instruction needs all.
    ``resident`` is how many CTAs a GPU holds.
    """

    launches: tuple[Launch, ...]
    code: tuple[Instruction, ...]
    initial: tuple[tuple[int, int], ...] = ()
    layout: str = "paths"
    resident: int | None = None

    @property
    def gpus(self) -> int:
        return 1 + max(launch.gpu for launch in self.launches)

    @functools.cached_property
    def replicated(self) -> bool:
        addresses = (each.address for each in self.code if each.address)
        return any(a.alias == MULTICAST or a.offset >= MEMORY_BYTES for a in addresses)

    def predecessors(self, index: int) -> tuple[set[int], int | None]:
        """The launches whose end this one waits for, and its primary if it is dependent."""
        launch, ended, previous = self.launches[index], set(self.launches[index].after), None
        for at, other in enumerate(self.launches[: index + 1]):
            ended.update(range(at) if other.after_all else other.after * other.host_waits)
            if at < index and (other.gpu, other.stream) == (launch.gpu, launch.stream):
                previous = at
        if launch.dependent or previous is None:
            return ended, previous
        return ended | {previous}, None

    @functools.cached_property
    def unrolled(self) -> list[tuple[int, Instruction]]:
        """Each index in ``code`` with its instruction, once for each round."""
        steps = []
        for rounds, run in itertools.groupby(enumerate(self.code), lambda item: item[1].rounds):
            body = list(run)
            steps += [(line, each.in_round(n)) for n in range(rounds) for line, each in body]
        return steps

    @functools.cached_property
    def positions(self) -> dict[Thread, list[int]]:
        """The indices in ``unrolled`` that each thread runs."""
        positions = defaultdict(list)
        for position, (_, instruction) in enumerate(self.unrolled):
            for thread in instruction.threads:
                positions[thread].append(position)
        return dict(positions)

    @functools.cached_property
    def arrivals(self) -> Counter[tuple[int, Address, int]]:
        """How many arrive on each launch's mbarriers, in each phase."""
        counts = Counter()
        for _, each in self.unrolled:
            if each.op in ARRIVALS:
                counts[each.threads[0].launch, each.mbarrier, each.value] += len(each.threads)
        return counts

    def __str__(self) -> str:
        names = [name_threads(instruction.threads) for instruction in self.code]
        width = max(map(len, names), default=0)
        text = [f"L{index} = {launch}" for index, launch in enumerate(self.launches)]
        text.append(f"on {self.layout}" + f", with room for {self.resident}" * bool(self.resident))
        text += [f"{n + 1:3} {names[n]:{width}}  {each}" for n, each in enumerate(self.code)]
        return "\n".join(text)


def lanes_by_warp(threads: Iterable[Thread]) -> dict[Thread, int]:
    """A mask of lanes for each warp, which lane 0 stands for."""
    masks = defaultdict(int)
    for thread in threads:
        masks[thread[:5]] |= 1 << thread.lane
    return {Thread(*warp, 0): mask for warp, mask in masks.items()}


def name_threads(threads: Iterable[Thread]) -> str:
    """Such as ``L0.C1.W0.3,5``: the launch, CTA, warp and lanes."""
    names = []
    for warp, mask in lanes_by_warp(threads).items():
        lanes = ",".join(str(lane) for lane in range(32) if mask >> lane & 1)
        names.append(f"L{warp.launch}.C{warp.cta}.W{warp.warp}.{lanes if ~mask % 2**32 else '*'}")
    return " ".join(names if len(names) <= 6 else [*names[:3], f"and {len(names) - 3} more warps"])
