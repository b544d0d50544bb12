"""Carry what a function asked for over to the kernels that TVM splits from it."""

from __future__ import annotations

import re
from collections.abc import Mapping

import tvm
import tvm_ffi
from tvm import tirx

from ..rules import IGNORE_ATTRIBUTE
from .lowering import requests_of

_KERNEL_NAME = re.compile(r"(.*)_kernel(?:_\d+)?")
_MIN_BLOCKS = "tirx.launch_bounds_min_blocks_per_sm"
_MAX_REGISTERS = "tirx.max_registers"


def apply(mod: tvm.IRModule, hosts: Mapping[str, tirx.PrimFunc]) -> tvm.IRModule:
    """Update the kernels in ``mod``. ``hosts`` are the functions before the split, by symbol."""
    for name, kernel in mod.functions_items():
        match = _KERNEL_NAME.fullmatch(name.name_hint)
        if match and match[1] in hosts and name.name_hint not in hosts:
            if not (updated := _update(kernel, hosts[match[1]])).same_as(kernel):
                mod[name] = updated
    return mod


def _update(kernel: tirx.PrimFunc, host: tirx.PrimFunc) -> tirx.PrimFunc:
    requests = requests_of(host) or ()
    if "no_restrict" in requests:
        # __restrict__ lets the compiler read synchronized data through the non-coherent cache.
        kernel = kernel.without_attr("tirx.noalias")
    bounded = _MIN_BLOCKS in kernel.attrs or _MAX_REGISTERS in kernel.attrs
    if "setmaxnreg" in requests and not bounded and _has_setmaxnreg(kernel):
        # ptxas drops setmaxnreg unless the launch bounds fix the register count at entry.
        kernel = kernel.with_attr(_MIN_BLOCKS, 1)
    if IGNORE_ATTRIBUTE in host.attrs:
        kernel = kernel.with_attr(IGNORE_ATTRIBUTE, host.attrs[IGNORE_ATTRIBUTE])
    return kernel


def _has_setmaxnreg(kernel: tirx.PrimFunc) -> bool:
    calls: list[tvm.ir.Call] = []
    tvm_ffi.structural_walk(kernel.body, (tvm.ir.Call, calls.append))
    return any(getattr(call.op, "name", "") == "tirx.ptx.setmaxnreg" for call in calls)
