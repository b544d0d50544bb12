"""Give each ``NamedBarrier`` its id, once the ids that the kernel writes by hand are known."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from .. import rules
from ..diagnostics import SyncError
from .source_lines import location

# 0 is the CTA's barrier and 8 is that of TVM's tile primitives. The ids that kernels habitually
# write by hand come last, and high ones late because they cost occupancy.
AUTOMATIC_IDS = (7, 6, 5, 4, *range(9, 16), 3, 2, 1)
PLACEHOLDER = "tirx.ptx.sync__kernel_barrier_id"
_NO_ID = 1000  # Stands for each placeholder while the other ids are worked out.


class Written(NamedTuple):
    """The ids that a kernel writes by hand, and those that an id of unknown value is likely."""

    certain: set[int]
    likely: set[int]


find_written: Callable[[tirx.PrimFunc], Written] | None = None
"""The checker's analysis, which the plugin supplies when it loads."""


def is_placeholder(node: Any) -> bool:
    node = node.value if isinstance(node, tirx.Cast) else node
    return isinstance(node, tvm.ir.Call) and getattr(node.op, "name", "") == PLACEHOLDER


def assign(lowered: tirx.PrimFunc) -> tirx.PrimFunc:
    """Replace each placeholder with an id that no other barrier of the function has."""
    calls: list[tvm.ir.Call] = []
    tvm_ffi.structural_walk(lowered.body, (tvm.ir.Call, calls.append))
    asked = [[arg.value for arg in call.args] for call in filter(is_placeholder, calls)]
    ids = {first: range(first, first + count) for first, count, _ in asked}
    assert find_written is not None
    certain, likely = find_written(_replace(lowered, lambda first: _NO_ID))
    for old in sorted(ids.keys() - {first for first, _, fixed in asked if fixed}, reverse=True):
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


def _replace(func: tirx.PrimFunc, choose: Callable[[int], int]) -> tirx.PrimFunc:
    def replace(call: tvm.ir.Call) -> Any:
        return tirx.const(choose(call.args[0].value), "int32") if is_placeholder(call) else call

    body = tvm_ffi.structural_map(func.body, (tvm.ir.Call, replace), order="post")
    return func.with_body(body, func.span)
