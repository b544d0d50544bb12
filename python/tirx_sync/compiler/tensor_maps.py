"""Tensor maps on the host: refuse what it cannot encode, and mend the driver's result."""

from __future__ import annotations

import tvm
import tvm_ffi
from tvm import tirx

from .. import rules
from ..diagnostics import Finding, SyncError
from .device_code import nodes_in, starts_kernel
from .operands import constant, dtype_of, is_integer
from .source_lines import location

_ENCODER = "runtime.cuTensorMapEncodeTiled"
_SMALL_BYTES = 128 << 10
_BIT_85 = 1 << 21  # Of the second 64-bit word.


def check_addresses(func: tirx.PrimFunc) -> None:
    """Raise ``SyncError`` if TMA names a buffer over a pointer that the kernel itself binds."""
    if not any(map(_uses_tma, nodes_in(func.body, tirx.TilePrimitiveCall))):
        return
    kernels = filter(starts_kernel, nodes_in(func.body, (tirx.AttrStmt, tirx.For)))
    if findings := [finding for kernel in kernels for finding in _faults(kernel)]:
        raise SyncError(*dict.fromkeys(findings))


def _uses_tma(call: tirx.TilePrimitiveCall) -> bool:
    if call.dispatch:
        return str(call.dispatch).startswith("tma")
    # Nothing else copies to global memory asynchronously.
    return call.op.name.endswith("copy_async") and call.args[0].source.scope() == "global"


def _faults(kernel: tirx.Stmt) -> list[Finding]:
    computed = {
        bind.var for bind in nodes_in(kernel, tirx.Bind) if nodes_in(bind.value, tvm.ir.TensorLoad)
    }
    for declaration in nodes_in(kernel, tirx.DeclBuffer):
        if declaration.buffer.scope() == "global" and (
            computed & set(nodes_in(declaration.data, tvm.ir.Var))
        ):
            computed.add(declaration.buffer)
    return [
        rules.finding(
            "tma-device-pointer",
            f"TMA cannot name {region.source.name}: the kernel loads its address, and a tensor "
            "map is encoded on the host before the launch",
            location(call.span),
        )
        for call in filter(_uses_tma, nodes_in(kernel, tirx.TilePrimitiveCall))
        for region in call.args
        if isinstance(region, tvm.ir.TensorRegion) and region.source in computed
    ]


def clear_bit_85(mod: tvm.IRModule) -> tvm.IRModule:
    """Follow each encoding of a map over less than 128 KiB with NVIDIA's workaround.

    The driver sets a bit in such a map with which Blackwell may read past the allocation (release
    notes of driver 595.71.05). No driver is known to be free of it, so none is asked its version.
    """
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and "tirx.is_global_func" not in func.attrs:
            body = tvm_ffi.structural_map(func.body, (tirx.Evaluate, _with_workaround))
            if not body.same_as(func.body):
                mod[name] = func.with_body(body, func.span)
    return mod


def _with_workaround(stmt: tirx.Evaluate) -> tirx.Stmt:
    call = stmt.value
    op_name = getattr(getattr(call, "op", None), "name", "")
    if op_name == "tirx.tensormap_encode_tiled":
        tensor_map, _, *numbers = call.args
        dtype, rank = call.attrs.descriptor_dtype, call.attrs.rank
    elif (
        op_name == "tirx.tvm_call_packed" and call.args[0].value == _ENCODER and len(call.args) > 5
    ):
        _, tensor_map, dtype, rank, _, *numbers = call.args
        dtype, rank = getattr(dtype, "value", "uint8"), constant(rank)
    else:
        return stmt
    extents = numbers[: 2 * (rank or 0) - 1]
    if not rank or len(extents) != 2 * rank - 1 or not all(map(is_integer, map(dtype_of, extents))):
        return stmt  # The encoder refuses the call.
    innermost, *rest = (number.astype("int64") for number in extents)
    span = innermost * tvm.DataType(str(dtype)).bits // 8
    for size, stride in zip(rest[: rank - 1], rest[rank - 1 :], strict=True):
        span += (size - 1) * stride
    words = tirx.decl_buffer((2,), "int64", "tensor_map_words", elem_offset=0, layout=None)
    clear = [
        tirx.DeclBuffer(words, data=tirx.reinterpret(words.data.ty, tensor_map)),
        tirx.BufferStore(words, words[1] & tirx.const(~_BIT_85, "int64"), [1]),
    ]
    return tirx.SeqStmt([stmt, tirx.IfThenElse(span < _SMALL_BYTES, tirx.SeqStmt(clear), None)])
