"""The operations that a program performs, and the edges that do not depend on what it reads.

Section numbers are those of the PTX ISA 9.1. A comment that starts with "Reading" decides
something that the text leaves open.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from .program import (
    GRID_WAIT,
    MULTICAST,
    SCOPES,
    TENSOR_COLUMNS,
    TRIGGER,
    Address,
    Instruction,
    Program,
    Thread,
)

RELEASES = ("release", "acq_rel", "sc")
ACQUIRES = ("acquire", "acq_rel", "sc")
_COLUMNS = {"tcgen05.cp": 4, "tcgen05.mma": 8, "tcgen05.dealloc": TENSOR_COLUMNS}


@dataclass(eq=False, slots=True)
class Event:
    """One operation (8.4). An atomic one both reads and writes.

    ``location`` is (memory, first byte, size), where memory is None or a (launch, CTA). An
    operation on a barrier has ``barrier`` instead. ``scope`` is -1 for a weak operation.
    Tensor memory has the ``proxy`` "tensor", and a byte for each quarter of a column.
    """

    kind: str
    thread: Thread | None = None
    line: int = -1
    position: int = -1  # In ``Program.unrolled``.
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
    issue: Event | None = None  # Of an asynchronous operation.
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
        self._gpus = program.gpus
        self._last: Event | None = None
        self._sources: dict[str | int, frozenset[Event]] = defaultdict(frozenset)
        self._control: frozenset[Event] = frozenset()
        self._rounds: Counter[Hashable] = Counter()
        self._groups: dict[str, list[list[Event]]] = defaultdict(lambda: [[]])
        steps, at = program.positions[thread], 0
        while at < len(steps) and self._repeats >= 0:
            self._position = steps[at]
            self._line, instruction = program.unrolled[self._position]
            at += 1
            if _STEPS[instruction.op](self, instruction):
                target = steps.index(program.code.index(_label(instruction)))
                self._repeats -= target < at
                at = target
        self.finished = self._repeats >= 0

    def _add(self, kind: str, sem: str = "", scope: str = "") -> Event:
        if sem == "volatile":  # 8.4.2
            sem, scope = "relaxed", "sys"
        reach = SCOPES.index(scope) if scope else -1
        event = Event(kind, self.thread, self._line, self._position, sem, reach)
        event.depends = self._control
        if self._last:
            event.after.append(self._last)
        self._last = event
        self.events.append(event)
        return event

    def _add_asynchronous(self, kind: str, **fields: object) -> Event:
        event = Event(kind, self.thread, self._line, self._position, asynchronous=True, **fields)
        event.issue = self._last
        self.events.append(event)
        return event

    def _locate(self, address: Address, skip: int, size: int) -> tuple[Hashable, int, int]:
        memory = None if address.cta is None else (self.thread.launch, address.cta)
        return memory, address.offset + skip, size

    def _value(self, operand: int | str) -> int:
        return self.registers[operand] if isinstance(operand, str) else operand

    def _access(self, each: Instruction) -> int:
        """Returns what it has read."""
        skip = each.stride * self.thread.lane
        if each.address.alias == MULTICAST:
            # Reading: multimem is one operation on each replica, and they are in no order.
            replicas = [(each.address.on(gpu), skip) for gpu in range(self._gpus)]
            results = [self._operate_in_no_order(each, replicas)]
        else:
            # 8.2.4: a vector is one operation for each element, in no order. Reading: it is written
            # whole, so that order shows only in what an element acquires for another.
            skips = range(skip, skip + each.vector * each.size, each.size)
            if each.sem == "acquire" and each.vector > 1:
                elements = self._operate_in_no_order(each, [(each.address, at) for at in skips])
            else:
                elements = [self._operate(each, each.address, at) for at in skips]
            results = [[element] for element in elements]
        for self._reads in results:
            loaded = sum(event.loaded or 0 for event in self._reads)
            if each.register:
                self.registers[each.register] = loaded
                self._sources[each.register] = frozenset(self._reads)
            elif each.op not in ("st", "red.add", "mbarrier.init"):
                self.log.append(loaded)
        return loaded

    def _operate_in_no_order(
        self, each: Instruction, places: Iterable[tuple[Address, int]]
    ) -> list[Event]:
        before, parts = self._add("issue"), []
        for address, skip in places:
            self._last = before
            parts.append(self._operate(each, address, skip))
        self._add("issue").after = parts
        return parts

    def _load_or_store(self, each: Instruction) -> None:
        self._access(each)

    def _operate(self, each: Instruction, address: Address, skip: int) -> Event:
        kind, _, operation = each.op.partition(".")
        event = self._add("ld" if kind == "poll" else kind, each.sem, each.scope)
        event.location = self._locate(address, skip, each.size)
        event.proxy, event.alias = each.proxy, each.address.alias
        event.reads = kind in ("ld", "poll", "atom", "red")
        if event.reads:
            event.loaded = self._read(event)
        event.writes = event.kind != "ld"
        if operation == "cas":
            event.writes = event.loaded == self._value(each.other)
        if event.writes:
            base = event.loaded if operation == "add" else 0
            value = self._value(each.value) << (self.thread.lane if each.by_lane else 0)
            event.stored = (base + value) % (1 << 8 * each.size)
            if operation in ("add", "cas"):
                event.depends |= {event}
            if isinstance(each.value, str):
                event.depends |= self._sources[each.value]
        return event

    def _poll(self, each: Instruction) -> None:
        while self._access(each) & each.other < each.value:
            self._repeats -= 1
            if self._repeats < 0:
                break
        self._control = self._control.union(self._reads)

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

    def _mark(self, each: Instruction) -> None:
        self._add(each.op)

    def _read_source(self, each: Instruction, proxy: str = "async") -> Event:
        # 8.9.1.1: weak accesses that follow the thread's past, and are not in its program order.
        load = self._add_asynchronous("copy", reads=True, proxy=proxy, after=[self._add("issue")])
        load.location = self._locate(each.source, each.stride * self.thread.lane, each.size)
        return load

    def _copy(self, each: Instruction) -> None:
        family = each.op.replace("cp.reduce", "cp")
        load = self._read_source(each, "generic" if family == "cp.async" else "async")
        for part in each.destinations(self._cluster_size):
            store = self._add_asynchronous("copy", writes=True, proxy=load.proxy, after=[load])
            store.location = self._locate(part.address, each.stride * self.thread.lane, each.size)
            if family != each.op:  # A bulk reduction is relaxed, at the scope of the GPU.
                store.sem, store.scope = "relaxed", SCOPES.index("gpu")
            if each.mbarrier:
                self._signal(part, [load, store])
            else:
                self._groups[family][-1] += [load, store]

    def _wgmma(self, each: Instruction) -> None:
        load = self._read_source(each)
        load.barrier, load.phase = self._warpgroup(), len(self._groups["wgmma"])

    def _wait_for_wgmma(self, each: Instruction) -> None:
        event = self._add(each.op)
        event.barrier, event.phase = self._warpgroup(), len(self._groups["wgmma"]) - each.value

    def _warpgroup(self) -> Hashable:
        return "wgmma", self.thread[:4], self.thread.warp // 4

    def _use_tensor_memory(self, each: Instruction) -> None:
        queue = self._groups["tcgen05.commit" if each.source else each.op][0]
        queue += [self._read_source(each)] if each.source else []
        if each.op == "tcgen05.dealloc":
            event = self._add(each.op)
            event.issue = event
        else:
            event = self._add_asynchronous(each.op, after=[self._add("issue")])
            queue.append(event)
        event.proxy, event.writes = "tensor", each.op != "tcgen05.ld"
        quarter = 0 if each.op in _COLUMNS else self.thread.warp % 4
        size = 4 * _COLUMNS.get(each.op, 0) or 1
        event.location = ("tensor", self.thread[:4]), 4 * each.value + quarter, size

    def _wait_for_tensor_memory(self, each: Instruction) -> None:
        self._add(each.op).completes = [*self._groups[each.op.replace("wait::", "")][0]]

    def _arrive_later(self, each: Instruction) -> None:
        issue = self._add("issue")
        groups = self._groups[each.op.removesuffix(".mbarrier.arrive")]
        event = self._signal(each, [work for group in groups for work in group])
        if each.op == "tcgen05.commit":  # Reading: it releases as the thread's own arrival would.
            event.after.append(issue)

    def _signal(self, each: Instruction, copies: Sequence[Event]) -> Event:
        # 8.9.1.1: it releases the copies, and nothing else that the thread did.
        event = self._add_asynchronous("arrive", sem="release", scope=1, completes=copies)
        event.barrier, event.phase = (self.thread.launch, each.mbarrier), each.value
        # Reading: it happens in the mbarrier's CTA, so a wait of any scope acquires it. The result
        # is visible "as soon as its completion is observed" (9.7.9.25.2).
        event.thread = self.thread._replace(cta=each.mbarrier.cta)
        return event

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
        Trace._load_or_store: "ld st atom.add atom.exch atom.cas red.add mbarrier.init",
        Trace._poll: "poll",
        Trace._compute: "add beq bne label",
        Trace._fence: "fence fence.proxy",
        Trace._barrier: "barrier.sync barrier.arrive bar.warp.sync",
        Trace._cluster_barrier: "barrier.cluster.arrive barrier.cluster.wait",
        Trace._mbarrier: "mbarrier.arrive mbarrier.wait",
        Trace._copy: "cp.async cp.async.bulk cp.reduce.async.bulk",
        Trace._arrive_later: "cp.async.mbarrier.arrive tcgen05.commit",
        Trace._mark: f"{GRID_WAIT} {TRIGGER} tcgen05.fence::before_thread_sync"
        " tcgen05.fence::after_thread_sync",
        Trace._wgmma: "wgmma",
        Trace._wait_for_wgmma: "wgmma.wait_group",
        Trace._use_tensor_memory: "tcgen05.ld tcgen05.st tcgen05.cp tcgen05.mma tcgen05.dealloc",
        Trace._wait_for_tensor_memory: "tcgen05.wait::ld tcgen05.wait::st",
        Trace._commit: "cp.async.commit_group cp.async.bulk.commit_group wgmma.commit_group",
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
    ``triggers`` has, for the start of a dependent launch, the ways in which each CTA of its primary
    can let it begin. They order execution, and no memory.
    """

    def __init__(self, program: Program, traces: Iterable[Trace]) -> None:
        self.traces = list(traces)
        self.events = [event for trace in self.traces for event in trace.events]
        self.after = {event: event.after for event in self.events}
        self.arrivals: dict[Hashable, list[Event]] = defaultdict(list)
        self.triggers: dict[Event, list[list[list[Event]]]] = {}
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
            elif event.kind == "wgmma.wait_group":
                # Reading: a wgmma belongs to the warpgroup, so each warp's wait covers all four.
                work = (e for e in self.events if e.barrier == event.barrier and e.kind == "copy")
                event.completes = [read for read in work if read.phase < event.phase]
            elif event.kind.startswith("bar."):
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
        starts, ends, primaries = [], [], []
        for index in range(len(program.launches)):
            ended, primary = program.predecessors(index)
            start = self._join("launch", [ends[other] for other in ended])
            traces = [trace.events for trace in self.traces if trace.thread.launch == index]
            inside = [event for events in traces for event in events]
            for first, *_ in filter(None, traces):
                self.after[first] = [*self.after[first], start]
            if primary is not None:
                self._depend(start, primary, starts[primary], primaries[primary])
                for wait in (event for event in inside if event.kind == GRID_WAIT):
                    self.after[wait] = [*self.after[wait], ends[primary]]
                inside.append(ends[primary])
            starts.append(start)
            primaries.append(None if primary is None else ends[primary])
            ends.append(self._join("launch", [start, *inside]))

    def _depend(self, start: Event, primary: int, its_start: Event, awaited: Event | None) -> None:
        """Reading: if one CTA of the primary cannot trigger until it has passed its own wait, the
        launch that it ``awaited`` has ended.
        """
        ctas = defaultdict(list)
        for trace in self.traces:
            if trace.thread.launch == primary:
                ctas[trace.thread.cta] += trace.events
        self.after[start].append(its_start)
        self.triggers[start] = []
        for events in ctas.values():
            triggers = [event for event in events if event.kind == TRIGGER]
            self.triggers[start].append([[event] for event in triggers] or [events])
            waits = [event for event in events if event.kind == GRID_WAIT]
            late = all(
                any(w.thread == t.thread and w.position < t.position for w in waits)
                for t in triggers
            )
            if awaited and waits and late:
                self.after[start].append(awaited)
