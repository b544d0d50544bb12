"""Refuse a TMA copy whose tensor map the host cannot encode, before TVM fails on it."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from .. import rules
from ..diagnostics import Finding, SyncError
from . import device_code
from .source_lines import location


def _all(root: Any, kind: type | tuple[type, ...]) -> list[Any]:
    nodes: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, nodes.append))
    return nodes


def check_addresses(func: tirx.PrimFunc) -> None:
    """Raise ``SyncError`` if TMA names a buffer over a pointer that the kernel itself binds."""
    if not any(map(_uses_tma, _all(func.body, tirx.TilePrimitiveCall))):
        return
    kernels = filter(device_code.starts_kernel, _all(func.body, (tirx.AttrStmt, tirx.For)))
    if findings := [finding for kernel in kernels for finding in _faults(kernel)]:
        raise SyncError(*dict.fromkeys(findings))


def _uses_tma(call: tirx.TilePrimitiveCall) -> bool:
    if call.dispatch:
        return str(call.dispatch).startswith("tma")
    # Nothing else copies to global memory asynchronously.
    return call.op.name.endswith("copy_async") and call.args[0].source.scope() == "global"


def _faults(kernel: tirx.Stmt) -> list[Finding]:
    computed = {bind.var for bind in _all(kernel, tirx.Bind) if _all(bind.value, tvm.ir.TensorLoad)}
    for declaration in _all(kernel, tirx.DeclBuffer):
        if declaration.buffer.scope() == "global" and (
            computed & set(_all(declaration.data, tvm.ir.Var))
        ):
            computed.add(declaration.buffer)
    return [
        rules.finding(
            "tma-device-pointer",
            f"TMA cannot name {region.source.name}: the kernel loads its address, and a tensor "
            "map is encoded on the host before the launch",
            location(call.span),
        )
        for call in filter(_uses_tma, _all(kernel, tirx.TilePrimitiveCall))
        for region in call.args
        if isinstance(region, tvm.ir.TensorRegion) and region.source in computed
    ]
