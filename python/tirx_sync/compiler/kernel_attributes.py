"""Carry what a function asked for over to the kernels that TVM splits from it."""

from __future__ import annotations

import re
from collections.abc import Mapping

import tvm
from tvm import tirx

from ..rules import IGNORE_ATTRIBUTE
from .device_code import nodes_in
from .lowering import requests_of
from .operands import constant

DYNAMIC_SHARED = "tirx_sync.dynamic_shared_bytes"
"""A kernel has this attribute unless the size depends on its arguments."""

_USES_DYNAMIC_SHARED = "tirx.use_dyn_shared_memory"
_KERNEL_NAME = re.compile(r"(.*)_kernel(?:_\d+)?")
_MIN_BLOCKS = "tirx.launch_bounds_min_blocks_per_sm"
_MAX_REGISTERS = "tirx.max_registers"


def apply(mod: tvm.IRModule, hosts: Mapping[str, tirx.PrimFunc]) -> tvm.IRModule:
    """Update the kernels in ``mod``. ``hosts`` are the functions before the split, by symbol."""
    for name, kernel in mod.functions_items():
        match = _KERNEL_NAME.fullmatch(name.name_hint)
        if match and match[1] in hosts and name.name_hint not in hosts:
            kernel = _update(kernel, host := hosts[match[1]])
            if (size := _dynamic_shared_bytes(mod, kernel)) is not None:
                kernel = kernel.with_attr(DYNAMIC_SHARED, size)
            mod[name] = kernel.with_body(kernel.body, host.span or host.body.span)
    return mod


def _dynamic_shared_bytes(mod: tvm.IRModule, kernel: tirx.PrimFunc) -> int | None:
    """TVM keeps the size only as the last argument of the host's launch."""
    if _USES_DYNAMIC_SHARED not in map(str, kernel.attrs.get("tirx.kernel_launch_params", ())):
        return 0
    symbol = kernel.attrs["global_symbol"]
    for func in mod.functions.values():
        if isinstance(func, tirx.PrimFunc) and "tirx.is_global_func" not in func.attrs:
            for call in _calls(func, "tirx.call_ffi_kernel"):
                if call.args[0].value == symbol:
                    return constant(tvm.sym.Analyzer().simplify(call.args[-1]))
    return None


def _update(kernel: tirx.PrimFunc, host: tirx.PrimFunc) -> tirx.PrimFunc:
    requests = requests_of(host) or ()
    if "no_restrict" in requests:
        # __restrict__ lets the compiler read synchronized data through the non-coherent cache.
        kernel = kernel.without_attr("tirx.noalias")
    bounded = _MIN_BLOCKS in kernel.attrs or _MAX_REGISTERS in kernel.attrs
    if "setmaxnreg" in requests and not bounded and _calls(kernel, "tirx.ptx.setmaxnreg"):
        # ptxas drops setmaxnreg unless the launch bounds fix the register count at entry.
        kernel = kernel.with_attr(_MIN_BLOCKS, 1)
    if IGNORE_ATTRIBUTE in host.attrs:
        kernel = kernel.with_attr(IGNORE_ATTRIBUTE, host.attrs[IGNORE_ATTRIBUTE])
    return kernel


def _calls(func: tirx.PrimFunc, op_name: str) -> list[tvm.ir.Call]:
    calls = nodes_in(func.body, tvm.ir.Call)
    return [call for call in calls if getattr(call.op, "name", "") == op_name]
