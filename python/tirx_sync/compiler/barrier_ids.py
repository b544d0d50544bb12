"""Give each ``NamedBarrier`` its id, once the ids that the kernel writes by hand are known."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm.backend.cuda import op as cuda

from .. import rules
from ..diagnostics import Location, SyncError
from .device_code import nodes_in
from .expansion import ptx
from .operands import dtype_of, is_integer
from .source_lines import location

# 0 is the CTA's barrier and 8 is that of TVM's tile primitives. The ids that kernels habitually
# write by hand come last, and high ones late because they cost occupancy.
AUTOMATIC_IDS = (7, 6, 5, 4, *range(9, 16), 3, 2, 1)
PLACEHOLDER = "tirx.ptx.sync__kernel_barrier_id"

# A barrier in CUDA text: whether it only arrives, and its id and its count if they are numbers.
_INLINE_BARRIER = re.compile(
    r"(?:\bbar(?:rier)?(?:\.cta)?\.(?:(?:sync|(arrive))[.\w]*|red[.\w]*[^,;]+,)"
    r"|__barrier_sync(?:_count)?\s*\()(?:\\t|\s)*"
    r"(?:(0[xX][\da-fA-F]+|\d+)(?:\s*,\s*(\d+)\b)?|.)"
)


class Use(NamedTuple):
    """An instruction on a barrier. ``threads`` is a mask, and ``size`` its constant count.

    Unless it is ``exact``, a condition that is not known picks some of ``threads``.
    """

    threads: int
    exact: bool
    size: int | None
    waits: bool
    locate: Callable[[], Location | None]


class Written(NamedTuple):
    """The ids that a kernel gives, with their uses, and the likely values of ids it computes."""

    certain: dict[int, list[Use]]
    likely: set[int]


find_written: Callable[[tirx.PrimFunc], Written] | None = None
"""The checker's analysis, which the plugin supplies when it loads."""


def is_placeholder(node: Any) -> bool:
    node = node.value if isinstance(node, tirx.Cast) else node
    return isinstance(node, tvm.ir.Call) and getattr(node.op, "name", "") == PLACEHOLDER


def assign(lowered: tirx.PrimFunc) -> tirx.PrimFunc:
    """Replace each placeholder with an id that no other barrier of the function has."""
    calls = nodes_in(lowered.body, tvm.ir.Call)
    asked = [[arg.value for arg in call.args] for call in filter(is_placeholder, calls)]
    ids = {first: range(first, first + count) for first, count, _ in asked}
    assert find_written is not None
    unassigned = _replace(lowered, _stand_in)
    uses, likely = find_written(_insert_before_calls(unassigned, _spelled_out))
    inline = [id for call in calls for _, id, _ in _inline_barriers(call)]
    certain = {*uses, *map(_number, filter(None, inline))}
    if not all(inline):
        likely.update(*find_written(_insert_before_calls(unassigned, _guessed)))
    pinned = {first for first, _, fixed in asked if fixed}
    for id in sorted(pinned & uses.keys()):
        _refuse_collision(id, uses.get(_stand_in(id), []), uses[id])
    for old in sorted(ids.keys() - pinned, reverse=True):
        others = {id for first, run in ids.items() if first != old for id in run}
        free = set(AUTOMATIC_IDS) - certain - others
        runs = [range(first, first + len(ids[old])) for first in (old, *AUTOMATIC_IDS)]
        if not (runs := [run for run in runs if free.issuperset(run)]):
            message = "no id is left for a NamedBarrier beside those that the kernel writes by hand"
            fix = "let warps that never meet at the same time share a barrier"
            where = location(lowered.body.span)
            raise SyncError(rules.finding("named-barrier-id", message, where, fix=fix))
        ids[old] = next(filter(likely.isdisjoint, runs), runs[0])
    return _replace(lowered, lambda first: ids[first][0])


def _stand_in(first: int) -> int:
    """A number for a placeholder while the other ids are worked out. No real id is near it."""
    return 1000 + 16 * first


def _refuse_collision(id: int, by_object: list[Use], by_number: list[Use]) -> None:
    """Raise unless all uses of an id that Python has read can be one barrier.

    The id can no longer move, and a number does not say whether it came from ``barrier.id``. One
    barrier has one count and no more threads than that. If some threads do not wait, a thread
    that uses both spellings could also be counted in the wrong round.
    """

    def threads(uses: list[Use]) -> int:
        """Those that surely take part."""
        sure = (use for use in uses if use.exact or use.threads.bit_count() <= (use.size or 0))
        return functools.reduce(operator.or_, (use.threads for use in sure), 0)

    uses = by_object + by_number
    sizes = {use.size for use in uses if use.size}
    least = (sure := threads(uses)).bit_count() + any(not use.threads & sure for use in uses)
    crowded = len(sizes) > 1 or any(least > size for size in sizes)
    if crowded or (threads(by_object) & threads(by_number) and not all(u.waits for u in uses)):
        message = (
            f"barrier id {id} is written by hand, and is also the id of a NamedBarrier that cannot "
            "move, since Python has read its number"
        )
        fix = (
            "give the NamedBarrier a free id with id=, or pass its id on without making a number "
            f"of it; if this is the same barrier, say id={id}"
        )
        raise SyncError(rules.finding("named-barrier-id", message, by_number[-1].locate(), fix=fix))


def _number(text: str) -> int:
    return int(text, 16 if "x" in text.lower() else 10)


def _inline_barriers(call: Any) -> list[tuple[str, str, str]]:
    """The groups of ``_INLINE_BARRIER`` for each barrier in the CUDA that ``call`` brings."""
    is_inline = getattr(getattr(call, "op", None), "name", "") == "tirx.cuda.func_call"
    return _INLINE_BARRIER.findall(str(call.args[-1].value)) if is_inline else []


def _spelled_out(call: Any) -> Iterator[Any]:
    """An instruction for each barrier in the call's CUDA whose id is a number."""
    for arrives, id, size in _inline_barriers(call):
        if id:
            operands = [tirx.const(_number(text), "uint32") for text in (id, size) if text]
            yield ptx("bar.arrive" if arrives and size else "bar.sync", *operands)


def _guessed(call: Any) -> Iterator[Any]:
    """Where CUDA text computes an id, a barrier on each of its arguments and small numbers."""
    if not all(id for _, id, _ in _inline_barriers(call)):
        ids = [arg for arg in call.args if is_integer(dtype_of(arg))]
        ids += map(int, re.findall(r"(?<![%\w])\d\d?(?!\d)", str(call.args[-1].value)))
        yield from map(cuda.cuda_warpgroup_sync, ids)


def _insert_before_calls(
    func: tirx.PrimFunc, make: Callable[[Any], Iterator[Any]]
) -> tirx.PrimFunc:
    def insert(stmt: tirx.Stmt) -> tirx.Stmt:
        made = (each for call in nodes_in(stmt, tvm.ir.Call) for each in make(call))
        before = [tirx.Evaluate(each, stmt.span) for each in made]
        return tirx.SeqStmt([*before, stmt]) if before else stmt

    if not any(map(_inline_barriers, nodes_in(func.body, tvm.ir.Call))):
        return func
    simple = (tirx.Evaluate, tirx.BufferStore)
    return func.with_body(tvm_ffi.structural_map(func.body, (simple, insert), order="post"))


def _replace(func: tirx.PrimFunc, choose: Callable[[int], int]) -> tirx.PrimFunc:
    def replace(call: tvm.ir.Call) -> Any:
        return tirx.const(choose(call.args[0].value), "int32") if is_placeholder(call) else call

    body = tvm_ffi.structural_map(func.body, (tvm.ir.Call, replace), order="post")
    return func.with_body(body, func.span)
