"""Rules on the waits and fences that tcgen05 instructions need."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from .mbarrier import surely_same
from .outline.model import Kernel, Kind, Op
from .outline.values import Value
from .paths import Arrival, follow
from .rule import (
    RELEASES,
    TMEM_ACCESSES,
    TMEM_WRITES,
    Fault,
    Located,
    Pending,
    hidden,
    named,
    rule,
    sink,
    starting_at,
)
from .witness import spans


def _same_cells(first: Op, second: Op) -> bool:
    """Whether ``second`` surely touches cells of TMEM that ``first`` does."""
    # A warp has 32 lanes of its own, and a load or a store may take only 16 of them.
    half = 0 if first.kind in TMEM_WRITES or second.kind in TMEM_WRITES else 16 << 16

    def cell(address: Value) -> Value:
        terms = {s: f for s, f in address.terms.items() if f % (2 * half or 1 << 16)}
        return Value(address.known & (half | 0xFFFF), terms)

    written = first.operand("tmem")
    reads = filter(None, map(second.operand, ("tmem", "tmem_a")))
    return written is not None and any(spans(cell(written), cell(r), first.threads) for r in reads)


@rule("tcgen05-wait")
def missing_wait(kernel: Kernel) -> Iterator[Fault]:
    if not hidden(kernel, "tcgen05"):
        yield from _unwaited(kernel, Kind.TMEM_LOAD, Kind.WAIT_LOAD, (Kind.MMA, Kind.TMEM_COPY))
        yield from _unwaited(kernel, Kind.TMEM_STORE, Kind.WAIT_STORE, (Kind.MMA, Kind.TMEM_LOAD))
        yield from _uncommitted(kernel)


def _unwaited(kernel: Kernel, kind: Kind, wait: Kind, users: tuple[Kind, ...]) -> list[Fault]:
    faults, one_block = [], len(kernel.ops(Kind.ALLOC)) == 1

    def step(access: Pending, arrival: Arrival) -> Pending | None:
        op = arrival.op
        if not op.threads & access.threads:
            return access
        if op.kind is wait:
            return access.without(op.threads)
        if op.kind in RELEASES:
            # The last release counts, because the earlier ones may be about other things.
            return access._replace(via=op) if kind is Kind.TMEM_LOAD else access
        uses = op.kind in users and not arrival.trail.looped and _same_cells(access.op, op)
        if not (uses or op.kind is Kind.EXIT or (op.kind is Kind.DEALLOC and one_block)):
            return access
        if (when := arrival.condition(access.op)) is not None:
            message = f"no {wait.value} comes between {kind.value} and {sink(arrival)}{when}"
            deadline = op if uses else access.via or op
            if access.op.is_read_before(deadline):
                message += "; the use of its registers waits for them, but orders no memory access"
                faults.append(Fault(access.op, message, downgraded=True))
            else:
                faults.append(Fault(access.op, message))
        return None

    if kernel.ops(kind):
        kinds = {kind, wait, *users, *RELEASES, Kind.DEALLOC}
        follow(kernel, kinds, step, start=starting_at(kind))
    # A helper whose loads get the warning may also drain into registers that nothing reads.
    excused = {fault.at.locate() for fault in faults if fault.downgraded}
    return [f for f in faults if f.downgraded or f.at.locate() not in excused or _is_used(f.at)]


def _is_used(load: Located) -> bool:
    return isinstance(load, Op) and load.is_read_before(None)


def _uncommitted(kernel: Kernel) -> list[Fault]:
    faults, waits = [], kernel.ops(Kind.MBARRIER_WAIT)

    def step(work: Pending, arrival: Arrival) -> Pending | None:
        op = arrival.op
        if op.kind is Kind.COMMIT and op.threads & work.threads:
            # A wait in an earlier role may be the one, and how it passes the news on is not known.
            earlier = any(w.order < op.order and not w.threads & op.threads for w in waits)
            return None if earlier else work.at("committed")
        if work.stage and op.kind in (Kind.MBARRIER_WAIT, Kind.FOREIGN):
            return None
        if op.kind is Kind.EXIT:
            if work.stage or not op.threads & work.threads:
                return None
        elif op.kind is Kind.TMEM_LOAD:
            if arrival.trail.looped or not _same_cells(work.op, op):
                return work
        elif op.kind is not Kind.DEALLOC or len(kernel.ops(Kind.ALLOC)) > 1:
            return work
        if (when := arrival.condition(work.op)) is not None:
            missing = "wait on the commit's mbarrier" if work.stage else "tcgen05.commit"
            message = f"no {missing} comes between {work.op.kind.value} and {sink(arrival)}{when}"
            faults.append(Fault(work.op, message))
        return None

    if kernel.ops(*TMEM_WRITES):
        kinds = {*TMEM_WRITES, Kind.COMMIT, Kind.MBARRIER_WAIT, Kind.FOREIGN}
        kinds |= {Kind.TMEM_LOAD, Kind.DEALLOC}
        follow(kernel, kinds, step, start=starting_at(*TMEM_WRITES))
    return faults


@rule("tcgen05-fence")
def missing_thread_fence(kernel: Kernel) -> Iterator[Fault]:
    if not hidden(kernel, "tcgen05"):
        yield from _unfenced_commit_waits(kernel)
        yield from _unfenced_handovers(kernel)


def _unfenced_commit_waits(kernel: Kernel) -> list[Fault]:
    """A wait for a commit, and then a load of the result."""
    faults, commits = [], kernel.ops(Kind.COMMIT)
    loaders = 0
    for load in kernel.ops(Kind.TMEM_LOAD):
        loaders |= load.threads

    def start(op: Op) -> Pending | None:
        if op.kind is Kind.MBARRIER_WAIT and op.threads & loaders:
            return Pending(op, op.threads) if any(surely_same(op, c) for c in commits) else None
        return None

    def step(wait: Pending, arrival: Arrival) -> Pending | None:
        op = arrival.op
        if op.kind is Kind.FENCE_AFTER:
            return wait.without(op.threads)
        if op.kind is not Kind.TMEM_LOAD or not op.threads & wait.threads or arrival.trail.looped:
            return wait
        if (when := arrival.condition(wait.op)) is not None:
            message = f"no {Kind.FENCE_AFTER.value} comes between {named(wait.op)} and tcgen05.ld"
            faults.append(Fault(op, message + when))
        return None

    if commits and loaders:
        follow(kernel, {Kind.MBARRIER_WAIT, Kind.FENCE_AFTER, Kind.TMEM_LOAD}, step, start=start)
    return faults


def _receives(sent: Op, op: Op) -> bool:
    """Whether ``op`` is the other end of the synchronization ``sent``."""
    if sent.kind is Kind.MBARRIER_ARRIVE:
        return op.kind is Kind.MBARRIER_WAIT and surely_same(sent, op)
    if op.kind is not sent.kind or ("arrive" in op.modifiers and "wait" not in op.modifiers):
        return False
    return op.numbers("id") == sent.numbers("id")


def _unfenced_handovers(kernel: Kernel) -> list[Fault]:
    """A load or a store, a synchronization, and another thread's use of the same cells."""
    faults: list[Fault] = []
    senders = (Kind.BARRIER, Kind.CLUSTER_BARRIER, Kind.MBARRIER_ARRIVE)

    # Of an unbroken run of loads or stores, the first stands for all.
    runs = itertools.groupby(kernel.ops(*senders, *TMEM_ACCESSES), lambda op: (op.kind, op.threads))
    firsts = {next(run) for (kind, _), run in runs if kind in (Kind.TMEM_LOAD, Kind.TMEM_STORE)}

    def start(op: Op) -> Pending | None:
        return Pending(op, 0) if op in firsts else None

    # The threads of the state are those that have received it.
    def step(access: Pending, arrival: Arrival) -> Pending | None:
        op, own = arrival.op, arrival.op.threads & access.op.threads
        if faults:
            return None  # A kernel that leaves these fences out does so everywhere.
        if own and op.kind is Kind.FENCE_BEFORE and not access.stage:
            return Pending(access.op, 0, "fenced")
        if own and op.kind in senders and access.via is None:
            access = access._replace(via=op)
        if access.via and op.threads & ~access.threads and _receives(access.via, op):
            return access._replace(threads=access.threads | op.threads)
        if not op.threads & access.threads:
            return access
        if op.kind is Kind.FENCE_AFTER and access.stage:
            return None
        if op.kind not in TMEM_ACCESSES or op.kind is access.op.kind is Kind.TMEM_LOAD:
            return access
        if (own and op.kind not in TMEM_WRITES) or not _same_cells(access.op, op):
            return access
        if (when := arrival.condition(access.op)) is not None:
            fence = Kind.FENCE_AFTER if access.stage else Kind.FENCE_BEFORE
            message = f"no {fence.value} comes between {named(access.op)} and {op.kind.value}"
            faults.append(Fault(op, f"{message} in another thread{when}"))
        return None

    if kernel.ops(Kind.TMEM_STORE, *TMEM_WRITES):
        fences = (Kind.FENCE_BEFORE, Kind.FENCE_AFTER)
        follow(kernel, {*senders, Kind.MBARRIER_WAIT, *TMEM_ACCESSES, *fences}, step, start=start)
    return faults
