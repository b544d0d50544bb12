"""The operations that a program performs, and the edges that do not depend on what it reads.

Section numbers are those of the PTX ISA 9.1. A comment that starts with "Reading" decides
something that the text leaves open.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from .program import SCOPES, Address, Instruction, Program, Thread

RELEASES = ("release", "acq_rel", "sc")
ACQUIRES = ("acquire", "acq_rel", "sc")


@dataclass(eq=False, slots=True)
class Event:
    """One operation (8.4). An atomic one both reads and writes.

    ``location`` is (memory, first byte, size), where memory is None or a (launch, CTA). An
    operation on a barrier has ``barrier`` instead. ``scope`` is -1 for a weak operation.
    """

    kind: str
    thread: Thread | None = None
    line: int = -1
    sem: str = ""
    scope: int = -1
    location: tuple[Hashable, int, int] | None = None
    reads: bool = False
    writes: bool = False
    loaded: int | None = None
    stored: int | None = None
    proxy: str = "generic"
    alias: str = ""
    space: str = ""  # What a proxy fence is limited to.
    barrier: Hashable = None
    phase: int = 0
    asynchronous: bool = False  # And so outside program order (8.9.1.1).
    after: list[Event] = field(default_factory=list)  # Program order, barriers and launches.
    completes: Sequence[Event] = ()  # The asynchronous accesses that it waits for or signals.
    depends: frozenset[Event] = frozenset()  # The reads that its value or its execution needs.
    index: int = -1


class Trace:
    """The events of one thread, where ``read(event)`` gives the value that each read returns.

    It stops, not ``finished``, rather than loop back more than ``repeats`` times.
    """

    def __init__(
        self, program: Program, thread: Thread, read: Callable[[Event], int], repeats: int = 10**6
    ) -> None:
        self.thread, self.events = thread, []
        self.registers: dict[str, int] = defaultdict(int)
        self.log: list[int] = []
        self._read, self._repeats = read, repeats
        self._cluster_size = program.launches[thread.launch].cluster
        self._last: Event | None = None
        self._sources: dict[str | int, frozenset[Event]] = defaultdict(frozenset)
        self._control: frozenset[Event] = frozenset()
        self._rounds: Counter[Hashable] = Counter()
        self._groups: dict[str, list[list[Event]]] = defaultdict(lambda: [[]])
        lines, at = program.lines[thread], 0
        while at < len(lines) and self._repeats >= 0:
            self._line = lines[at]
            instruction = program.code[self._line]
            at += 1
            if _STEPS[instruction.op](self, instruction):
                target = lines.index(program.code.index(_label(instruction)))
                self._repeats -= target < at
                at = target
        self.finished = self._repeats >= 0

    def _add(self, kind: str, sem: str = "", scope: str = "") -> Event:
        if sem == "volatile":  # 8.4.2
            sem, scope = "relaxed", "sys"
        event = Event(kind, self.thread, self._line, sem, SCOPES.index(scope) if scope else -1)
        event.depends = self._control
        if self._last:
            event.after.append(self._last)
        self._last = event
        self.events.append(event)
        return event

    def _add_asynchronous(self, kind: str, **fields: object) -> Event:
        event = Event(kind, self.thread, self._line, asynchronous=True, **fields)
        self.events.append(event)
        return event

    def _locate(self, address: Address, skip: int, size: int) -> tuple[Hashable, int, int]:
        memory = None if address.cta is None else (self.thread.launch, address.cta)
        return memory, address.offset + skip, size

    def _value(self, operand: int | str) -> int:
        return self.registers[operand] if isinstance(operand, str) else operand

    def _access(self, each: Instruction) -> None:
        # 8.2.4: a vector is one operation for each element. Nothing reads the order among them.
        value = self._value(each.value) << (self.thread.lane if each.by_lane else 0)
        kind, _, operation = each.op.partition(".")
        for element in range(each.vector):
            event = self._add("ld" if kind == "poll" else kind, each.sem, each.scope)
            skip = each.stride * self.thread.lane + element * each.size
            event.location = self._locate(each.address, skip, each.size)
            event.proxy, event.alias = each.proxy, each.address.alias
            event.reads = kind in ("ld", "poll", "atom", "red")
            if event.reads:
                event.loaded = self._read(event)
            event.writes = event.kind != "ld"
            if operation == "cas":
                event.writes = event.loaded == self._value(each.other)
            if event.writes:
                # A run does not tell what a reduction read. ``stored`` is then its operand.
                base = event.loaded or 0 if operation == "add" else 0
                event.stored = (base + value) % (1 << 8 * each.size)
                if operation in ("add", "cas"):
                    event.depends |= {event}
                if isinstance(each.value, str):
                    event.depends |= self._sources[each.value]
            if each.register:
                self.registers[each.register] = event.loaded
                self._sources[each.register] = frozenset([event])
            elif event.reads and kind != "red":
                self.log.append(event.loaded)

    def _poll(self, each: Instruction) -> None:
        self._access(each)
        while self._last.loaded & each.other < each.value:
            self._repeats -= 1
            if self._repeats < 0:
                break
            self._access(each)
        self._control |= {self._last}

    def _compute(self, each: Instruction) -> bool:
        a, b = self._value(each.value), self._value(each.other)
        sources = self._sources[each.value] | self._sources[each.other]
        if each.op == "add":
            self.registers[each.register], self._sources[each.register] = (a + b) % 2**32, sources
            return False
        self._control |= sources
        return each.op != "label" and (a == b) == (each.op == "beq")

    def _fence(self, each: Instruction) -> None:
        if each.op == "fence":
            self._add("fence", each.sem, each.scope)
        else:
            event = self._add("fence.proxy")
            event.proxy, event.space = each.proxy, each.scope

    def _barrier(self, each: Instruction) -> None:
        if each.op == "bar.warp.sync":
            barrier = (self.thread[:5], each.threads)
        else:
            barrier = (self.thread[:4], self._value(each.value))
        self._rounds[barrier] += 1
        for kind in ["bar.arrive"] if each.op == "barrier.arrive" else ["bar.arrive", "bar.leave"]:
            event = self._add(kind)
            event.barrier, event.phase = barrier, self._rounds[barrier]

    def _cluster_barrier(self, each: Instruction) -> None:
        # Reading: it is a strong write or read at cluster scope. That gives item 3 of 8.9.4, and
        # the fence before a relaxed arrival that 9.7.13.3 shows.
        barrier = self.thread[:3]
        if each.op == "barrier.cluster.arrive":
            self._rounds[barrier] += 1
            event = self._add("arrive", each.sem, "cluster")
        else:
            event = self._add("wait", "acquire", "cluster")
        event.barrier, event.phase = barrier, self._rounds[barrier]

    def _mbarrier(self, each: Instruction) -> None:
        # Only the wait that succeeds is an event: no other forms a pattern (9.7.13.15).
        event = self._add(each.op.removeprefix("mbarrier."), each.sem, each.scope)
        event.barrier, event.phase = (self.thread.launch, each.mbarrier), each.value

    def _copy(self, each: Instruction) -> None:
        # 8.9.1.1: weak accesses that follow the thread's past, and are not in its program order.
        proxy = "async" if each.op == "cp.async.bulk" else "generic"
        skip, issue = each.stride * self.thread.lane, self._add("issue")
        load = self._add_asynchronous("copy", reads=True, proxy=proxy, after=[issue])
        load.location = self._locate(each.source, skip, each.size)
        for part in each.destinations(self._cluster_size):
            store = self._add_asynchronous("copy", writes=True, proxy=proxy, after=[load])
            store.location = self._locate(part.address, skip, each.size)
            if each.mbarrier:
                self._signal(part, [load, store])
            else:
                self._groups[each.op][-1] += [load, store]

    def _signal(self, each: Instruction, copies: Sequence[Event] | None = None) -> None:
        # 8.9.1.1: it releases the copies, and nothing else that the thread did.
        if copies is None:
            copies = [copy for group in self._groups["cp.async"] for copy in group]
        event = self._add_asynchronous("arrive", sem="release", scope=1, completes=copies)
        event.barrier, event.phase = (self.thread.launch, each.mbarrier), each.value
        # Reading: it happens in the mbarrier's CTA, so a wait of any scope acquires it. The result
        # is visible "as soon as its completion is observed" (9.7.9.25.2).
        event.thread = self.thread._replace(cta=each.mbarrier.cta)

    def _commit(self, each: Instruction) -> None:
        self._groups[each.op.removesuffix(".commit_group")].append([])

    def _wait_group(self, each: Instruction) -> None:
        family, _, reads_only = each.op.partition(".wait_group")
        groups = self._groups[family][: -1 - each.value]
        copies = [copy for group in groups for copy in group if copy.reads or not reads_only]
        self._add("wait_group").completes = copies


_STEPS = {
    op: step
    for step, ops in {
        Trace._access: "ld st atom.add atom.exch atom.cas red.add mbarrier.init",
        Trace._poll: "poll",
        Trace._compute: "add beq bne label",
        Trace._fence: "fence fence.proxy",
        Trace._barrier: "barrier.sync barrier.arrive bar.warp.sync",
        Trace._cluster_barrier: "barrier.cluster.arrive barrier.cluster.wait",
        Trace._mbarrier: "mbarrier.arrive mbarrier.wait",
        Trace._copy: "cp.async cp.async.bulk",
        Trace._signal: "cp.async.mbarrier.arrive",
        Trace._commit: "cp.async.commit_group cp.async.bulk.commit_group",
        Trace._wait_group: "cp.async.wait_group cp.async.bulk.wait_group"
        " cp.async.bulk.wait_group.read",
    }.items()
    for op in ops.split()
}


def _label(branch: Instruction) -> Instruction:
    return Instruction("label", branch.threads, label=branch.label)


class Graph:
    """The events of all threads, with the synchronization of CTA barriers and launches.

    ``after`` lists what directly precedes each event, by its ``index`` in ``events``. Where many
    events synchronize with many, one event with no thread stands between them.
    """

    def __init__(self, program: Program, traces: Iterable[Trace]) -> None:
        self.traces = list(traces)
        self.events = [event for trace in self.traces for event in trace.events]
        self.after = {event: event.after for event in self.events}
        self.arrivals: dict[Hashable, list[Event]] = defaultdict(list)
        self._join_barriers()
        self._join_launches(program)
        for index, event in enumerate(self.events):
            event.index = index

    def _join(self, kind: str, earlier: list[Event]) -> Event:
        event = Event(kind)
        self.events.append(event)
        self.after[event] = earlier
        return event

    def _join_barriers(self) -> None:
        # 8.9.4, item 2, and 9.7.13.2. Reading: an exit releases a barrier (9.7.12.7), but it is no
        # operation on the barrier, and so orders nothing.
        rounds: dict[Hashable, Event] = {}
        for event in [event for event in self.events if event.barrier]:
            if event.kind == "arrive":
                self.arrivals[event.barrier].append(event)
            elif event.kind != "wait":
                if (key := (event.barrier, event.phase)) not in rounds:
                    rounds[key] = self._join("bar.complete", [])
                if event.kind == "bar.arrive":
                    self.after[rounds[key]].append(event)
                else:
                    self.after[event] = [*event.after, rounds[key]]

    def _join_launches(self, program: Program) -> None:
        # 8.9.4, API synchronization. Reading: a kernel's end includes its asynchronous work.
        if len(program.launches) == 1:
            return
        ends: list[tuple[int, Event]] = []
        everything: list[Event] = []
        for index, launch in enumerate(program.launches):
            if launch.after_all:
                everything = [end for _, end in ends]
            start = self._join("launch", everything + [e for gpu, e in ends if gpu == launch.gpu])
            traces = [t.events for t in self.traces if t.thread.launch == index and t.events]
            for first in (next((e for e in each if not e.asynchronous), None) for each in traces):
                if first:
                    self.after[first] = [*self.after[first], start]
            inside = [event for events in traces for event in events]
            ends.append((launch.gpu, self._join("launch", [start, *inside])))
