"""Give each ``NamedBarrier`` its id, once the ids that the kernel writes by hand are known."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm.backend.cuda import op as cuda

from .. import rules
from ..diagnostics import SyncError
from .device_code import nodes_in
from .operands import dtype_of, is_integer
from .source_lines import location

# 0 is the CTA's barrier and 8 is that of TVM's tile primitives. The ids that kernels habitually
# write by hand come last, and high ones late because they cost occupancy.
AUTOMATIC_IDS = (7, 6, 5, 4, *range(9, 16), 3, 2, 1)
PLACEHOLDER = "tirx.ptx.sync__kernel_barrier_id"
_NO_ID = 1000  # Stands for each placeholder while the other ids are worked out.

# A barrier in CUDA text, with its id if that is a number.
_INLINE_BARRIER = re.compile(
    r"(?:\bbar(?:rier)?(?:\.cta)?\.(?:(?:sync|arrive)[.\w]*|red[.\w]*[^,;]+,)"
    r"|__barrier_sync(?:_count)?\s*\()(?:\\t|\s)*(?:(0[xX][\da-fA-F]+|\d+)|.)"
)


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
    calls = nodes_in(lowered.body, tvm.ir.Call)
    asked = [[arg.value for arg in call.args] for call in filter(is_placeholder, calls)]
    ids = {first: range(first, first + count) for first, count, _ in asked}
    assert find_written is not None
    certain, likely = find_written(unassigned := _replace(lowered, lambda first: _NO_ID))
    inline = [id for call in calls for id in _inline_ids(call)]
    certain.update(int(id, 16 if "x" in id.lower() else 10) for id in inline if id)
    if not all(inline):
        likely.update(*find_written(_with_guessed_barriers(unassigned)))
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


def _inline_ids(call: Any) -> list[str]:
    """The id of each barrier in the CUDA that ``call`` brings, or "" where it is no number."""
    is_inline = getattr(getattr(call, "op", None), "name", "") == "tirx.cuda.func_call"
    return _INLINE_BARRIER.findall(str(call.args[-1].value)) if is_inline else []


def _with_guessed_barriers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Where CUDA text computes an id, take each of its arguments and numbers for one."""

    def guess(stmt: tirx.Stmt) -> tirx.Stmt:
        ids: list[Any] = []
        for call in nodes_in(stmt, tvm.ir.Call):
            if not all(_inline_ids(call)):
                ids += [arg for arg in call.args if is_integer(dtype_of(arg))]
                ids += map(int, re.findall(r"(?<![%\w])\d\d?(?!\d)", str(call.args[-1].value)))
        barriers = [tirx.Evaluate(cuda.cuda_warpgroup_sync(id)) for id in ids]
        return tirx.SeqStmt([*barriers, stmt]) if barriers else stmt

    simple = (tirx.Evaluate, tirx.BufferStore)
    return func.with_body(tvm_ffi.structural_map(func.body, (simple, guess), order="post"))


def _replace(func: tirx.PrimFunc, choose: Callable[[int], int]) -> tirx.PrimFunc:
    def replace(call: tvm.ir.Call) -> Any:
        return tirx.const(choose(call.args[0].value), "int32") if is_placeholder(call) else call

    body = tvm_ffi.structural_map(func.body, (tvm.ir.Call, replace), order="post")
    return func.with_body(body, func.span)
