"""The outline's nodes. A set of threads is an integer, with bit ``t`` for thread ``t``."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...arch import Arch
from ...diagnostics import Location
from .values import Number, Place, Value, operands

WARP = (1 << 32) - 1
# The modifiers of an access that may cover several elements.
VECTORS = frozenset({"v2", "v4", "v8", "b64", "b128"})


class Kind(enum.Enum):
    """What an operation does. The value is how a message names it."""

    ALLOC = "tcgen05.alloc"  # address, columns
    DEALLOC = "tcgen05.dealloc"  # tmem, columns
    RELINQUISH = "tcgen05.relinquish_alloc_permit"
    TMEM_LOAD = "tcgen05.ld"  # tmem
    TMEM_STORE = "tcgen05.st"  # tmem
    TMEM_COPY = "tcgen05.cp"  # tmem, source
    TMEM_SHIFT = "tcgen05.shift"  # tmem
    MMA = "tcgen05.mma"  # tmem, source, source_b, tmem_a
    COMMIT = "tcgen05.commit"  # mbarrier
    WAIT_LOAD = "tcgen05.wait::ld"
    WAIT_STORE = "tcgen05.wait::st"
    FENCE_BEFORE = "tcgen05.fence::before_thread_sync"
    FENCE_AFTER = "tcgen05.fence::after_thread_sync"
    WGMMA = "wgmma"  # source, source_b, and the address of each register: d0, d1, ..., a0, ...
    WGMMA_FENCE = "wgmma.fence"
    COMMIT_GROUP = "commit_group"
    WAIT_GROUP = "wait_group"  # pending
    GRID_WAIT = "griddepcontrol.wait"
    ASYNC_COPY = "an asynchronous copy"  # address, source, mbarrier, size, copied
    PROXY_FENCE = "fence.proxy.async"
    FENCE = "fence"
    MBARRIER_INIT = "mbarrier.init"  # mbarrier, count
    MBARRIER_INVAL = "mbarrier.inval"  # mbarrier
    MBARRIER_ARRIVE = "an mbarrier arrival"  # mbarrier, count, bytes
    MBARRIER_TX = "an mbarrier transaction count"  # mbarrier, bytes
    MBARRIER_WAIT = "an mbarrier wait"  # mbarrier
    BARRIER = "a barrier"  # id, count
    CLUSTER_BARRIER = "a cluster barrier"
    WARP_BARRIER = "a warp barrier"
    SET_REGISTERS = "setmaxnreg"  # registers
    LOAD = "a load"  # address; only vectors are listed
    STORE = "a store"  # address, size
    STRONG = "an atomic or strong access"  # address
    REGISTER_READ = "a read of its registers"  # address; only those of a wgmma are listed
    REGISTER_WRITE = "a write to its registers"  # address; likewise
    GLOBAL_ACCESS = "an access to global memory"  # only those of a dependent launch are listed
    FOREIGN = "a call"  # code that may synchronize in any way
    BREAK = "break"
    CONTINUE = "continue"
    EXIT = "return"
    TRAP = "trap"

    __hash__ = object.__hash__


JUMPS = frozenset({Kind.BREAK, Kind.CONTINUE, Kind.EXIT, Kind.TRAP})
WATCHED = frozenset({Kind.REGISTER_READ, Kind.REGISTER_WRITE, Kind.GLOBAL_ACCESS})


class Guard(NamedTuple):
    """A condition that is not known, and which way it went."""

    test: Value
    holds: bool

    @staticmethod
    def of(test: Value, holds: bool = True) -> Guard:
        while inner := operands(test, "not"):
            test, holds = inner[0], not holds
        return Guard(test, holds)

    @property
    def opposite(self) -> Guard:
        return Guard(self.test, not self.holds)

    @property
    def decidable(self) -> bool:
        """Whether the launch's inputs send the whole CTA one way."""
        return self.test.decidable and self.test.uniform


@dataclass(eq=False)
class Op:
    """One operation. The comments in :class:`Kind` list its operands, which are read on demand.

    Attributes
    ----------
    threads
        The threads that pass every known condition around it.
    guards
        The other conditions around it.
    alive
        The threads that have not surely returned before it.
    order
        Its position in the kernel's text.
    takes_all
        For a jump, whether no thread stays behind in its loop, or for a return in its branch.
    passed_by
        If no thread enters the branch that holds it, those that come to that branch.
    is_read_before
        For a TMEM load, whether its result may be used before another operation, or for None, ever.
    """

    kind: Kind
    modifiers: frozenset[str]
    readers: Mapping[str, Callable[[], Value]]
    locate: Callable[[], Location | None]
    threads: int = 0
    is_read_before: Callable[[Op | None], bool] = lambda later: False
    guards: tuple[Guard, ...] = ()
    alive: int = 0
    order: int = 0
    takes_all: bool = True
    passed_by: int = 0
    _values: dict[str, Value] = field(default_factory=dict)
    _places: dict[str, Place | None] = field(default_factory=dict)

    def operand(self, name: str) -> Value | None:
        if name not in self._values and name in self.readers:
            self._values[name] = self.readers[name]()
        return self._values.get(name)

    def place(self, name: str) -> Place | None:
        if name not in self._places:
            address = self.operand(name)
            self._places[name] = None if address is None else Place.of(address)
        return self._places[name]

    def numbers(self, name: str) -> list[int]:
        """The numbers that the threads give an operand. Empty if they are not known."""
        value = self.operand(name)
        return [] if value is None or value.terms else distinct(value.known, self.threads)

    def number(self, name: str) -> int | None:
        numbers = self.numbers(name)
        return numbers[0] if len(numbers) == 1 else None

    @cached_property
    def exact(self) -> bool:
        """Whether all of ``threads`` run it when any does."""
        return all(guard.test.uniform for guard in self.guards)

    def surely_among(self, threads: int) -> int:
        """Those of ``threads`` that run it, or none if they all might be left out."""
        return self.threads & threads if self.exact or not self.threads & ~threads else 0


@dataclass(eq=False)
class Branch:
    """A choice that is not known. Known ones leave only their mark on each ``Op.threads``."""

    guard: Guard
    then: list[Node]
    otherwise: list[Node]


@dataclass(eq=False)
class Loop:
    """A loop.

    Attributes
    ----------
    runs
        Whether there is a trip after the given number of trips.
    span
        The values of ``Symbol.loop`` that lie within it.
    polls
        If it does nothing but read, the conditions that can end it.
    """

    body: list[Node]
    runs: Callable[[int], Value]
    locate: Callable[[], Location | None]
    span: range
    polls: Callable[[], list[Value]] | None


Node = Op | Branch | Loop


@dataclass
class SharedMemory:
    """The bytes that a block needs at least, and where the dynamic ones are declared."""

    static: dict[int, int] = field(default_factory=dict)  # For each buffer.
    dynamic: int = 0
    dynamic_alignment: int = 1
    locate: Callable[[], Location | None] = lambda: None


@dataclass(eq=False)
class Kernel:
    """One launch.

    Attributes
    ----------
    block, cluster
        The threads of a CTA and the CTAs of a cluster, if known.
    rank
        The CTA's rank in its cluster.
    given
        What holds in any launch.
    skipped
        The operations that are not in ``body``, since no thread enters their branch.
    arch
        The target, if known.
    """

    body: list[Node]
    threads: int
    block: int | None
    cluster: int | None
    rank: Value
    given: tuple[Guard, ...]
    skipped: list[Op]
    shared: SharedMemory
    arch: Arch | None

    @cached_property
    def _by_kind(self) -> dict[Kind, list[Op]]:
        found: dict[Kind, list[Op]] = {}
        for node in walk(self.body):
            if isinstance(node, Op):
                found.setdefault(node.kind, []).append(node)
        return found

    def ops(self, *kinds: Kind) -> list[Op]:
        """The operations of these kinds, in the order of the text."""
        found = [op for kind in kinds for op in self._by_kind.get(kind, ())]
        return sorted(found, key=lambda op: op.order) if len(kinds) > 1 else found


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, Branch):
            yield from walk(node.then)
            yield from walk(node.otherwise)
        elif isinstance(node, Loop):
            yield from walk(node.body)


def where(truth: Number) -> int:
    """The threads in which ``truth`` is not zero. For one number that is all (-1) or none."""
    if type(truth) is int:
        return -1 if truth else 0
    return int.from_bytes(np.packbits(truth != 0, bitorder="little").tobytes(), "little")


def distinct(number: Number, threads: int) -> list[int]:
    """The different numbers that ``threads`` hold, in ascending order."""
    if type(number) is int:
        return [number]
    packed = np.frombuffer(threads.to_bytes((len(number) + 7) // 8, "little"), np.uint8)
    chosen = np.unpackbits(packed, count=len(number), bitorder="little").view(bool)
    return sorted(set(number[chosen].tolist()))


def warps(threads: int) -> list[int]:
    """The warps that have one of ``threads``."""
    return [w for w in range((threads.bit_length() + 31) // 32) if threads >> 32 * w & WARP]


def whole_warps(threads: int) -> int:
    return sum(WARP << 32 * warp for warp in warps(threads))
