"""``T.decl_buffer(..., scope="tmem", allocated_addr=slot[0])``, which TVM 0.27 cannot compile.

Its ``LowerTIRx`` gives each buffer a new variable, but leaves the old one in ``allocated_addr``.
By then the tile primitives have their own loads of the address, so the declaration can go.
"""

from __future__ import annotations

import tvm
import tvm_ffi
from tvm import tirx


def _loads_its_address(declaration: tirx.DeclBuffer) -> bool:
    loads: list[tvm.ir.TensorLoad] = []
    for address in declaration.buffer.ty.allocated_addr:
        tvm_ffi.structural_walk(address, (tvm.ir.TensorLoad, loads.append))
    return bool(loads)


def resolve_loaded_addresses(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """``func`` in a form that TVM compiles. One that TVM compiles already is returned as it is."""
    declarations: list[tirx.DeclBuffer] = []
    tvm_ffi.structural_walk(func.body, (tirx.DeclBuffer, declarations.append))
    if not any(map(_loads_its_address, declarations)):
        return func
    lowered = tirx.transform.LowerTIRx()(tvm.IRModule({"main": func}))["main"]
    body = tvm_ffi.structural_map(
        lowered.body, (tirx.DeclBuffer, lambda d: tirx.Evaluate(0) if _loads_its_address(d) else d)
    )
    before = tirx.analysis.undefined_vars(lowered.body, lowered.params)
    after = tirx.analysis.undefined_vars(body, lowered.params)
    return lowered.with_body(body, func.span) if len(after) < len(before) else func
