"""The rule that the bytes which an mbarrier expects are those which its copies bring."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .mbarrier import reach
from .outline.model import JUMPS, Branch, Guard, Kernel, Kind, Loop, Node, Op, walk
from .rule import Fault, Located, hidden, rule
from .witness import inputs_for

_MOST_TRIPS = 256
_Nest = tuple[Loop, ...]


def _expects(op: Op) -> bool:
    return "expect_tx" in op.modifiers


def _delivers(op: Op) -> bool:
    if op.kind is not Kind.ASYNC_COPY:
        return "complete_tx" in op.modifiers
    return "mbarrier" in op.readers or ("bulk" in op.modifiers and "bulk_group" not in op.modifiers)


def _bytes(op: Op) -> int | None:
    return op.number("copied" if op.kind is Kind.ASYNC_COPY else "bytes")


def _is_local(op: Op) -> bool:
    """Whether it counts on this CTA's mbarrier and no other."""
    place = op.place("mbarrier")
    shared = any(word.startswith(("multicast", "cta_group::2")) for word in op.modifiers)
    return place is not None and place.rank is None and not shared


def _may_share(a: Op, b: Op) -> bool:
    first, second = a.place("mbarrier"), b.place("mbarrier")
    if first is None or second is None:
        return True
    these, those = reach(a, first), reach(b, second)
    overlap = these.start < those.stop and those.start < these.stop
    return overlap and first.buffer.root == second.buffer.root


def _by_mbarrier(ops: list[Op]) -> list[list[Op]]:
    """``ops`` in sets, no two of which can name the same mbarrier."""
    sets: list[list[Op]] = []
    for op in ops:
        near = [each for each in sets if any(_may_share(op, other) for other in each)]
        sets = [each for each in sets if each not in near]
        sets.append([*(other for each in near for other in each), op])
    return sets


def _nests(nodes: list[Node], around: _Nest = ()) -> Iterator[tuple[Op, _Nest]]:
    for node in nodes:
        if isinstance(node, Op):
            yield node, around
        elif isinstance(node, Branch):
            yield from _nests(node.then + node.otherwise, around)
        else:
            yield from _nests(node.body, (*around, node))


def _trips(loop: Loop) -> int | None:
    if any(isinstance(node, Op) and node.kind in JUMPS for node in walk(loop.body)):
        return None
    for done in range(_MOST_TRIPS):
        if (runs := loop.runs(done).constant) != 1:
            return done if runs == 0 else None
    return None


@rule("mbarrier-bytes")
def unequal_bytes(kernel: Kernel) -> Iterator[Fault]:
    ops = kernel.ops(Kind.MBARRIER_ARRIVE, Kind.MBARRIER_TX, Kind.ASYNC_COPY)
    ops = [op for op in ops if _expects(op) or _delivers(op)]
    if not any(map(_expects, ops)) or kernel.block is None or hidden(kernel, "_tx"):
        return
    if not all(op.place("mbarrier") for op in ops):
        return
    nests = dict(_nests(kernel.body))
    for together in _by_mbarrier(ops):
        expects = [op for op in together if _expects(op)]
        copies = [op for op in together if _delivers(op)]
        if expects and copies and all(_bytes(op) is not None for op in together):
            faults = _unbalanced(kernel, expects, copies, nests)
            faults = faults or _indivisible(kernel, expects, copies)
            yield from (fault for fault in faults if _can_run(kernel, fault.at))


def _can_run(kernel: Kernel, op: Located) -> bool:
    return isinstance(op, Op) and inputs_for(kernel, op.guards) is not None


def _unbalanced(
    kernel: Kernel, expects: list[Op], copies: list[Op], nests: dict[Op, _Nest]
) -> list[Fault]:
    """Where each expectation stands beside its copies, compare the two sums."""
    if not all(op.exact and _is_local(op) for op in (*expects, *copies)):
        return []
    blocks: dict[tuple[_Nest, frozenset[Guard]], list[Op]] = {}
    for op in expects:
        blocks.setdefault((nests[op], frozenset(op.guards)), []).append(op)
    brought, last = dict.fromkeys(blocks, 0), dict.fromkeys(blocks, 0)
    for op in copies:
        nest, times = nests[op], op.threads.bit_count()
        while (block := (nest, frozenset(op.guards))) not in blocks:
            if not nest or (trips := _trips(nest[-1])) is None:
                return []
            nest, times = nest[:-1], times * trips
        brought[block] += times * (_bytes(op) or 0)
        last[block] = max(last[block], op.order)
    ahead = len(blocks) > 1 and any(_is_ahead(kernel, blocks[b][-1], last[b]) for b in blocks)
    if ahead or not all(brought.values()):
        return []  # Those copies are in another block, so no block's sums need agree.
    faults, signs = [], set()
    for block, ops in blocks.items():
        expected = sum(op.threads.bit_count() * (_bytes(op) or 0) for op in ops)
        if expected != brought[block] and (block[0] or _is_awaited(kernel, ops[-1])):
            signs.add(expected > brought[block])
            message = f"{expected} bytes are expected, but the copies beside it bring"
            faults.append(Fault(ops[0], f"{message} {brought[block]}"))
    return faults if len(signs) == 1 else []


def _is_ahead(kernel: Kernel, expect: Op, last_copy: int) -> bool:
    """Whether it makes the mbarrier ready for a phase after that of the copies beside it."""
    waits = kernel.ops(Kind.MBARRIER_WAIT)
    return any(last_copy < w.order < expect.order and _may_share(w, expect) for w in waits)


def _is_awaited(kernel: Kernel, expect: Op) -> bool:
    """A kernel may end with an mbarrier made ready for a phase that it does not need."""
    waits = (wait for wait in kernel.ops(Kind.MBARRIER_WAIT) if _may_share(wait, expect))
    return any(wait.order > expect.order or not wait.threads & expect.threads for wait in waits)


def _indivisible(kernel: Kernel, expects: list[Op], copies: list[Op]) -> list[Fault]:
    """Where one arrival expects all of a phase's bytes, whole copies must make them up."""
    inits = [init for init in kernel.ops(Kind.MBARRIER_INIT) if _may_share(init, expects[0])]
    alone = inits and all(init.number("count") == 1 for init in inits)
    if not alone or any(op.kind is not Kind.MBARRIER_ARRIVE for op in expects):
        return []
    sizes = sorted({size for op in copies if (size := _bytes(op))})
    step, listed = math.gcd(*sizes), " and ".join(map(str, sizes))
    return [
        Fault(op, f"{expected} bytes are expected, but copies of {listed} cannot add up to that")
        for op in expects
        if sizes and (expected := _bytes(op)) and (expected % step or expected < sizes[0])
    ]
