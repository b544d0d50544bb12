"""Replace each intrinsic with what its rule makes, for the kernel's target."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from .. import rules
from ..arch import Arch
from ..diagnostics import Finding, SyncError
from . import barrier_ids
from .device_code import calls_on_host, has_kernel, nodes_in
from .expansion import Expansion, Request, is_value, with_span
from .registry import INTRINSICS, Intrinsic
from .source_lines import location

REQUESTS = "tirx_sync.requests"
"""The attribute that marks a lowered kernel, and lists what its rules asked for."""

_LAUNCH_PARAMS = "tirx.kernel_launch_params"
_COOPERATIVE = "tirx.use_cooperative_launch"
_NO_GPU = "sm_50"  # What Target("cuda") falls back to.
_SWIZZLE_ALIGNMENT = 1024
_EVALUATED_ONCE = (tirx.Bind, tirx.BufferStore, tirx.Evaluate, tirx.For, tirx.IfThenElse)


def target_arch(func: tirx.PrimFunc) -> Arch | None:
    """The target that ``func`` is bound to, or ``None`` if that is not known."""
    target = func.attrs.get("target")
    name = (
        str(target.attrs.get("arch", _NO_GPU)) if target and target.kind.name == "cuda" else _NO_GPU
    )
    return None if name == _NO_GPU else Arch.parse(name, any_chip=True)


def requests_of(func: tirx.PrimFunc) -> set[str] | None:
    """What a lowered kernel asked for. ``None`` if it never used the plugin."""
    requests = func.attrs.get(REQUESTS)
    return None if requests is None else set(map(str, requests))


def _intrinsic_of(node: Any) -> Intrinsic | None:
    if isinstance(node, tvm.ir.Call) and isinstance(op := node.op, tvm.ir.Op):
        return INTRINSICS.get(op.name)
    return None


def _intrinsics_in(node: Any) -> list[Intrinsic]:
    return list(filter(None, map(_intrinsic_of, nodes_in(node, tvm.ir.Call))))


def _bind_once(stmt: tirx.Stmt) -> tirx.Stmt:
    """Give each ``once`` call of a statement a variable, as TVM repeats the operands of ``//``.

    A call that the statement may skip stays where it is.
    """
    binds: list[tirx.Stmt] = []

    def keep(node: Any, _: tvm_ffi.StructuralMutator) -> Any:
        return node

    def bind(call: tvm.ir.Call, mutator: tvm_ffi.StructuralMutator) -> Any:
        if getattr(call.op, "name", "") == "prim.if_then_else":
            return call
        call = mutator.default_mutate(call)
        if not ((intrinsic := _intrinsic_of(call)) and intrinsic.once):
            return call
        binds.append(tirx.Bind(var := tirx.Var("sync_old", call.ty), call, stmt.span))
        return var

    def own_expressions(node: tirx.Stmt, mutator: tvm_ffi.StructuralMutator) -> tirx.Stmt:
        return mutator.default_mutate(node) if node.same_as(stmt) else node

    callbacks = [
        (tirx.Stmt, own_expressions),
        ((tirx.And, tirx.Or, tirx.Select), keep),
        (tvm.ir.Call, bind),
    ]
    rest = tvm_ffi.structural_mutate(stmt, callbacks)
    return tirx.SeqStmt([*binds, rest]) if binds else stmt


def lower_func(func: tirx.PrimFunc, arch: Arch | None) -> tirx.PrimFunc:
    """``func`` in TVM's own ops. A kernel that has no intrinsic is returned as it is."""
    if not (used := _intrinsics_in(func.body)):
        return func
    body = func.body
    if any(intrinsic.once for intrinsic in used):
        body = tvm_ffi.structural_map(body, (_EVALUATED_ONCE, _bind_once), order="post")
    requests: set[Request] = set()
    findings: list[Finding] = []  # An exception would lose its type on the way out through C++.

    def expand(node: Any) -> Any:
        is_statement = isinstance(node, tirx.Evaluate)
        call = node.value if is_statement else node
        intrinsic = _intrinsic_of(call)
        if intrinsic is None or is_value(call) == is_statement or barrier_ids.is_placeholder(call):
            return node
        span = call.span or node.span
        try:
            code = intrinsic.expand(call.args, Expansion(arch, span, requests))
        except ValueError as error:
            findings.append(intrinsic.finding(error, span))
            return node
        return with_span(code, span) if isinstance(code, tvm.ir.Call) else code

    body = tvm_ffi.structural_map(
        body, [(tirx.Evaluate, expand), (tvm.ir.Call, expand)], order="post"
    )
    if findings:
        raise SyncError(*dict.fromkeys(findings))
    if "shared_scratch" in requests:
        body = tvm_ffi.structural_map(body, (tirx.AllocBuffer, _keep_dynamic_shared_aligned))
    func = func.with_body(body, func.span)
    if any(intrinsic.op_name == barrier_ids.PLACEHOLDER for intrinsic in used):
        func = barrier_ids.assign(func)
    _refuse_instructions_on_host(func)
    if "cooperative" in requests:
        params = [*map(str, func.attrs.get(_LAUNCH_PARAMS, ())), _COOPERATIVE]
        func = func.with_attr(_LAUNCH_PARAMS, list(dict.fromkeys(params)))
    return func.with_attr(REQUESTS, sorted(requests | (requests_of(func) or set())))


def _refuse_instructions_on_host(func: tirx.PrimFunc) -> None:
    """TVM would stop at such a call with an internal error. Without a kernel, ``func`` is one."""
    for stmt, call in calls_on_host(func) if has_kernel(func) else ():
        if isinstance(call.op, tvm.ir.Op) and call.op.get_attr("TIRxOpCategory") == "device_intrin":
            message = "this line makes GPU instructions, but it is outside the kernel, in host code"
            where = location(call.span) or location(stmt.span)
            fix = "move it after T.device_entry()"
            raise SyncError(rules.finding("bad-argument", message, where, fix=fix))


def _keep_dynamic_shared_aligned(alloc: tirx.AllocBuffer) -> tirx.AllocBuffer:
    """Dynamic shared memory follows static, so scratch would shift its swizzled tiles."""
    if alloc.buffer.scope() != "shared.dyn":
        return alloc
    annotations = {**alloc.annotations, "buffer_data_alignment": tirx.const(_SWIZZLE_ALIGNMENT)}
    return tirx.AllocBuffer(alloc.buffer, annotations, alloc.span)


def lower(func: tirx.PrimFunc, arch: str) -> tirx.PrimFunc:
    """Apply the intrinsics' rules, and nothing else.

    Parameters
    ----------
    func
        The kernel.
    arch
        The target, such as ``"sm_100a"``.

    Returns
    -------
    PrimFunc
        The kernel in TVM's own ops, for reading or for other TIRx tools.

    Raises
    ------
    SyncError
        If the target lacks one of its instructions.

    Examples
    --------
    >>> print(tirx_sync.lower(kernel, "sm_100a").script())
    """
    if not isinstance(func, tirx.PrimFunc):
        raise TypeError(f"func must be a PrimFunc, got {type(func).__name__}")
    return lower_func(func, Arch.parse(arch))
