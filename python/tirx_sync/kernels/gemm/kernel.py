"""The kernel of ``gemm_sm90`` and ``gemm_sm100``: the main loop, for any size and any cut of K."""

import functools
from typing import Any

import tvm
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder

from .mainloop import GemmMainloop
from .schedule import Schedule
from .tiling import Tiling, match_matrix


class _ScheduledMainloop(GemmMainloop):
    """The main loop for a schedule that the host has made, of any :class:`Tiling`."""

    def __init__(self, A: Any, B: Any, schedule: Schedule, *workspace: Any) -> None:
        self._start(A, B, schedule, workspace)


@functools.cache
def gemm_kernel(dtype: str, out_dtype: str, tiling: Tiling, *, cuts: bool) -> tvm.tirx.PrimFunc:
    """The kernel. If it ``cuts`` K, it also takes a workspace, and ``StreamK``'s options."""

    def matrices(a: Any, b: Any, c: Any) -> tuple[Any, Any, Any]:
        T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        M, N, K, padded = (tvm.tirx.Var(name, "int64") for name in ("M", "N", "K", "padded_N"))
        ends = ("A", a, M, K, dtype), ("B", b, N, K, dtype), ("C", c, M, padded, out_dtype)
        A, B, C = (IRBuilder.name(name, match_matrix(*matrix)) for name, *matrix in ends)
        return (B, A, C) if tiling.swapped else (A, B, C)

    if cuts:

        @T.prim_func
        def kernel(
            a: T.handle,
            b: T.handle,
            c: T.handle,
            clusters: T.int32,
            counters: T.handle,
            shares: T.handle,
            splits: T.int32,
            whole: T.int32,
        ) -> None:
            A, B, C = T.meta_var(matrices(a, b, c))
            state = T.match_buffer(counters, (T.int64(),), "int32", align=4)
            scratch = T.match_buffer(shares, (T.int64(),), "float32", align=16)
            schedule = T.meta_var(
                Schedule(A, B, tiling, clusters, {"splits": splits, "whole": whole})
            )
            T.device_entry()
            gemm = _ScheduledMainloop(A, B, schedule, state, scratch)
            gemm.store(C)

    else:

        @T.prim_func
        def kernel(a: T.handle, b: T.handle, c: T.handle, clusters: T.int32) -> None:
            A, B, C = T.meta_var(matrices(a, b, c))
            schedule = T.meta_var(Schedule(A, B, tiling, clusters, {}))
            T.device_entry()
            gemm = _ScheduledMainloop(A, B, schedule)
            gemm.store(C)

    return kernel.with_attr("global_symbol", tiling.family.name)
