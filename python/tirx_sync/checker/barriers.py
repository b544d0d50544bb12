"""Rules on CTA barriers and named barriers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator

from tvm import tirx

from ..arch import BARRIER_IDS
from ..compiler.barrier_ids import Use, Written
from .outline.model import (
    Branch,
    Guard,
    Kernel,
    Kind,
    Node,
    Op,
    distinct,
    walk,
    where,
    whole_warps,
)
from .outline.reader import kernels
from .outline.values import Value
from .rule import Fault, rule, who
from .witness import described, launches

_LAUNCHES_TRIED = 64
_VALUES_TRIED = 256


def _union(ops: list[Op]) -> int:
    return functools.reduce(operator.or_, (op.threads for op in ops), 0)


def _partners(kernel: Kernel, op: Op) -> list[Op]:
    """The barriers that may have the id of ``op``, itself included."""
    ids = set(op.numbers("id"))
    return [
        other
        for other in kernel.ops(Kind.BARRIER)
        if not ids or not other.numbers("id") or ids.intersection(other.numbers("id"))
    ]


def _is_cta_wide(node: Node) -> bool:
    return isinstance(node, Op) and node.kind is Kind.BARRIER and "count" not in node.readers


@rule("divergent-barrier")
def divergent_barrier(kernel: Kernel) -> Iterator[Fault]:
    if kernel.block is None:
        return
    for op in kernel.ops(Kind.BARRIER, Kind.CLUSTER_BARRIER):
        if "aligned" in op.modifiers and whole_warps(op.threads) & op.alive != op.threads:
            yield Fault(op, f"{op.kind.value} needs whole warps, but only {who(op.threads)} run it")
        elif _is_cta_wide(op) and op.threads != op.alive:
            yield from _unmatched(kernel, op)
    yield from _under_varying_tests(kernel, kernel.body)


def _unmatched(kernel: Kernel, op: Op) -> Iterator[Fault]:
    """Roles may each have a barrier of their own, as long as all have as many."""
    partial = [other for other in _partners(kernel, op) if other.threads != other.alive]
    if absent := op.alive & ~_union(partial):
        if not any(other.threads & absent for other in kernel.ops(Kind.FOREIGN)):
            yield Fault(op, f"a CTA barrier is reached by {who(op.threads)} but not {who(absent)}")
    elif all(other in kernel.body and _is_cta_wide(other) for other in partial):
        counts = {
            bit: sum(bool(other.threads & bit) for other in partial)
            for bit in (1 << thread for thread in range(op.alive.bit_length()))
            if bit & partial[-1].alive
        }
        fewest, most = min(counts.values()), max(counts.values())
        ahead = sum(bit for bit, count in counts.items() if count == most)
        if fewest < most and op is [other for other in partial if other.threads & ahead][-1]:
            message = f"pass {most} CTA barriers in their role, but other threads pass {fewest}"
            yield Fault(op, f"{who(ahead)} {message}")


def _under_varying_tests(kernel: Kernel, nodes: list[Node]) -> Iterator[Fault]:
    for node in nodes:
        if isinstance(node, Op):
            continue
        sides = [node.then, node.otherwise] if isinstance(node, Branch) else [node.body]
        inside = [next(filter(_is_cta_wide, walk(side)), None) for side in sides]
        if not any(inside):
            continue
        tests = [node.guard.test] if isinstance(node, Branch) else list(map(node.runs, range(3)))
        barriers = [op for op in inside if isinstance(op, Op) and op.threads == op.alive]
        if len(barriers) == 1 and (when := _splits(kernel, barriers[0], tests)) is not None:
            yield Fault(barriers[0], f"only some of the threads reach a CTA barrier{when}")
        else:
            for side in sides:
                yield from _under_varying_tests(kernel, side)


def _splits(kernel: Kernel, op: Op, tests: list[Value]) -> str | None:
    """When one of ``tests`` sends the threads of ``op`` different ways, if it surely can."""
    for test in tests:
        if not (test.varies and test.decidable):
            continue
        outer = [guard for guard in op.guards if guard.test != Guard.of(test).test]
        # With the other side of the test elsewhere, the threads may meet at two barriers.
        others = (
            g for other in kernel.ops(Kind.BARRIER) for g in other.guards if g not in op.guards
        )
        if any(g.test.varies for g in others) or not all(g.test.decidable for g in outer):
            return None
        for inputs in itertools.islice(launches(kernel, outer, test), _LAUNCHES_TRIED):
            if where(test.evaluate(dict(inputs))) & op.threads not in (0, op.threads):
                return described(inputs, [test])
    return None


@rule("named-barrier-id")
def bad_id(kernel: Kernel) -> Iterator[Fault]:
    for op in kernel.ops(Kind.BARRIER):
        ids = op.numbers("id")
        bad = [each for each in ids if each not in BARRIER_IDS]
        if bad and (op.exact or bad == ids):
            yield Fault(op, f"there is no barrier with id {bad[0]}")


@rule("named-barrier-count")
def bad_count(kernel: Kernel) -> Iterator[Fault]:
    uses = [(op, op.number("count"), _threads_by_id(op)) for op in kernel.ops(Kind.BARRIER)]

    @functools.cache
    def arrivals(barrier: int | None, count: int) -> int:
        """The most that a round can have. A warp that only arrives may go on to sync as well."""
        waiting, passing = _union(kernel.ops(Kind.FOREIGN)), 0
        for op, own_count, by_id in uses:
            if own_count in (None, count):
                threads = op.threads if barrier is None or None in by_id else by_id.get(barrier, 0)
                if "arrive" in op.modifiers:
                    passing += whole_warps(threads).bit_count()
                else:
                    waiting |= threads
        return whole_warps(waiting).bit_count() + passing

    for op, count, by_id in uses:
        if count is None:
            continue
        if count <= 0 or count % 32:
            yield Fault(op, f"a barrier counts {count} threads, which is not a number of warps")
            continue
        for barrier, threads in by_id.items():
            own, most = whole_warps(threads).bit_count(), arrivals(barrier, count)
            if count > most:
                yield Fault(op, f"a barrier waits for {count} threads, but only {most} reach it")
            elif kernel.block and op.exact and barrier is not None and own == most > count > 32:
                # Any `count` of them are let through together, and a remainder waits for ever.
                message = f"a barrier counts {count} threads, but {own} run it"
                yield Fault(op, message, downgraded=own % count == 0)


def _threads_by_id(op: Op) -> dict[int | None, int]:
    """Who names each id. They are all under None if the ids are not known."""
    ids = op.operand("id")
    if ids is None or ids.terms:
        return {None: op.threads}
    return {each: op.threads & ~where(ids.known - each) for each in op.numbers("id")}


def written_ids(func: tirx.PrimFunc) -> Written:
    """The barrier ids that the kernels of ``func`` give as numbers, or compute."""
    written = Written({}, set())
    with contextlib.suppress(RecursionError):  # The check of the kernel reports it.
        for op in (op for kernel in kernels(func) for op in kernel.ops(Kind.BARRIER)):
            if (id := op.operand("id")) is None:
                continue
            leaves = list(id.leaves)
            if all(leaf.role in ("input", "counter") for leaf in leaves):
                choices = [range(min(leaf.limit or 16, 16)) for leaf in leaves]
                bounded = all(leaf.limit for leaf in leaves)
                for numbers in itertools.islice(itertools.product(*choices), _VALUES_TRIED):
                    value = id.evaluate(dict(zip(leaves, numbers, strict=True)))
                    for each in distinct(value, op.threads):
                        if not bounded:
                            written.likely.add(each)
                            continue
                        threads = op.threads & ~where(value - each)
                        waits = "arrive" not in op.modifiers
                        use = Use(threads, op.exact, op.number("count"), waits, op.locate)
                        written.certain.setdefault(each, []).append(use)
            elif first := min(distinct(id.known, op.threads)):  # As in `4 + stage`.
                written.likely.update(BARRIER_IDS[first:])
    return written
