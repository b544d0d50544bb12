"""Bound every wait: on expiry a thread prints what it waited for, and traps.

TVM's waiting helpers are first spelled out as loops, so that one rule bounds them all.
"""

from __future__ import annotations

import hashlib
import math
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.backend.cuda import op as cuda

from ..toolchain.line_info import escape
from . import device_code, polls
from .expansion import Code, Expansion, assign, ptx, scratch, spin, when
from .source_lines import location

_MAX_NS = 2**62
_STOCK_SUSPEND_NS = 10_000_000

# The cycle counter is cheap but has no fixed rate, so it only decides when to read the timer.
_EXPIRED = """
__forceinline__ __device__ uint32_t tirx_sync_watchdog_expired(
    uint32_t& checked, uint64_t& deadline, uint64_t limit) {
  uint32_t cycle;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(cycle));
  if (checked == 0) checked = cycle;
  if (__builtin_expect(cycle - checked < 65536, 1)) return false;
  checked = cycle;
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  if (deadline == 0) deadline = now + limit;
  return now > deadline;
}
"""

# The first thread to expire is seldom the one at fault. It lingers so that the others report too:
# one lane of a warp, and a few warps for each wait.
_REPORT = """
__device__ unsigned {name}_count;
__forceinline__ __device__ void {name}({parameters}) {{
  uint32_t lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  if (lane + 1 == __ffs(__activemask()) && atomicAdd(&{name}_count, 1) < 16) {{
    printf("{message}\\n",
           blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z{arguments});
  }}
  uint64_t start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {{
    __nanosleep(1000000);
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  }} while (now - start < 20000000);
  __trap();
  __builtin_unreachable();
}}
"""

# Cooperative groups offer no timed wait, so the word that their grid barrier flips is polled first.
_GRID_ARRIVE = """
__forceinline__ __device__ uint32_t* tirx_sync_grid_arrive(uint32_t& token) {
  token = cooperative_groups::this_grid().barrier_arrive();
  return &cooperative_groups::details::get_grid_workspace()->barrier;
}
"""
_GRID_WAIT = """
__forceinline__ __device__ void tirx_sync_grid_wait(uint32_t token) {
  cooperative_groups::this_grid().barrier_wait(+token);
}
"""


def bound_waits(func: tirx.PrimFunc, limit_ms: float) -> tirx.PrimFunc:
    """``func``, which is in TVM's own ops, with each wait limited to ``limit_ms``."""
    limit_ns = math.ceil(min(limit_ms * 1e6, _MAX_NS))

    def spell_out(stmt: tirx.Evaluate, _: tvm_ffi.StructuralMutator) -> tirx.Stmt:
        call = stmt.value
        if not isinstance(call, tvm.ir.Call) or not isinstance(call.op, tvm.ir.Op):
            return stmt
        match call.op.name.removeprefix("tirx.cuda."):
            case "wait_until":
                return _build(stmt, _wait_until, *call.args)
            case "mbarrier_wait":
                return _build(stmt, _mbarrier_wait, *call.args, "cta", limit_ns)
            case "mbarrier_wait_acquire_cluster":
                return _build(stmt, _mbarrier_wait, *call.args, "cluster", limit_ns)
            case "grid_sync":
                return _build(stmt, _grid_sync)
        return stmt

    def bound(loop: tirx.While, mutator: tvm_ffi.StructuralMutator) -> tirx.Stmt:
        waits = polls.is_poll(loop)
        loop = mutator.default_mutate(loop)
        return _build(loop, _bounded, loop, limit_ms, limit_ns) if waits else loop

    func = device_code.rewrite(func, (tirx.Evaluate,), spell_out)
    return device_code.rewrite(func, (tirx.While,), bound)


def _build(original: tirx.Stmt, rule: Any, *args: Any) -> tirx.Stmt:
    return Expansion(span=original.span).run(lambda: rule(*args))


def _wait_until(
    dst: Any, ptr: Any, holds: Any, scope: Any, space: Any, ptx_type: Any, backoff_ns: Any
) -> Code:
    dtype = str(dst.ty)
    word = f"{scope.value}.{space.value}.{ptx_type.value or f'b{tvm.DataType(dtype).bits}'}"
    load = ptx(f"ld.relaxed.{word}", dst, ptr)
    sleeps = not isinstance(backoff_ns, tirx.IntImm) or backoff_ns.value != 0
    retry = [cuda.cuda_nano_sleep(backoff_ns) if sleeps else None, load]
    closing = ptx(f"ld.acquire.{word}", scratch(dtype)[0], ptr)
    _, loop = spin(retry, tirx.Not(holds))  # The first poll does not sleep.
    return [load, loop, closing]


def _mbarrier_wait(barrier: Any, parity: Any, scope: str, limit_ns: int) -> Code:
    done, address, phase = (scratch("uint32")[0] for _ in range(3))
    if isinstance(barrier.ty, tvm.ir.PointerType):
        barrier = cuda.cuda_cvta_generic_to_shared(barrier)
    suspend_ns = tirx.const(min(_STOCK_SUSPEND_NS, limit_ns // 16), "uint32")
    opcode = f"mbarrier.try_wait.parity.acquire.{scope}.shared::cta.b64"
    return [
        assign(address, barrier),
        assign(phase, tirx.Cast("uint32", parity)),
        spin(ptx(opcode, done, address, phase, suspend_ns), tirx.EQ(done, tirx.const(0, "uint32"))),
    ]


def _grid_sync() -> Code:
    token, word = scratch("uint32")[0], scratch("uint32")[0]
    arrive = cuda.cuda_func_call(
        "tirx_sync_grid_arrive", token, source_code=_GRID_ARRIVE, return_type="handle"
    )
    address = tirx.Var("grid_word", arrive.ty)
    pending = tirx.LT(word ^ token, tirx.const(2**31, "uint32"))
    poll = spin(ptx("ld.relaxed.gpu.global.u32", word, address), pending)
    return [
        tirx.Bind(address, arrive),
        when(tirx.EQ(cuda.cuda_thread_rank(), 0), poll),
        cuda.cuda_func_call("tirx_sync_grid_wait", token, source_code=_GRID_WAIT),
    ]


def _bounded(loop: tirx.While, limit_ms: float, limit_ns: int) -> Code:
    body = polls.statements(loop)
    position, waiting = polls.exit_test(loop)
    checked, deadline, late = scratch("uint32")[0], scratch("uint64")[0], scratch("uint32")[0]
    expired = cuda.cuda_func_call(
        "tirx_sync_watchdog_expired",
        checked,
        deadline,
        tirx.const(limit_ns, "uint64"),
        source_code=_EXPIRED,
        return_type="uint32",
    )
    body.insert(position, when(tirx.Cast("bool", late), _report(loop, waiting, limit_ms)))
    # While a load is in flight, reading the clock delays neither the exit nor the next poll.
    overlapped = position == 0 and polls.ends_in_flight(loop)
    body.insert(len(body) if overlapped else position, assign(late, expired))
    return [
        [assign(state, tirx.const(0, str(state.ty))) for state in (checked, deadline, late)],
        tirx.While(loop.condition, tirx.SeqStmt(body), loop.span),
    ]


def _report(loop: tirx.While, waiting: Any, limit_ms: float) -> tvm.ir.Call:
    spans = (stmt.span for stmt in (loop, *polls.find(loop, tirx.Stmt)))
    where = next(filter(None, map(location, spans)), None)
    text = polls.describe(loop, waiting)
    values = [_printable(value) for value in text.values]
    kinds = [_printf_kind(str(value.ty)) for value in values]
    message = (
        f"{escape(f'{where}: ').replace('%', '%%') if where else ''}error: "
        f"block (%u, %u, %u), thread (%u, %u, %u) waited over {limit_ms:g} ms: "
        f"{text.template.format(*(conversion for _, conversion in kinds))} [watchdog]"
    )
    name = f"tirx_sync_watchdog_report_{hashlib.sha256(message.encode()).hexdigest()[:12]}"
    source = _REPORT.format(
        name=name,
        message=message,
        parameters=", ".join(f"{c_type} v{i}" for i, (c_type, _) in enumerate(kinds)),
        arguments="".join(f", v{i}" for i in range(len(kinds))),
    )
    return cuda.cuda_func_call(name, *values, source_code=source)


def _printable(value: Any) -> Any:
    if isinstance(value.ty, tvm.ir.PointerType):
        return cuda.cuda_cvta_generic_to_shared(value)
    return tirx.Cast("float32", value) if "float" in str(value.ty) else value


def _printf_kind(dtype: str) -> tuple[str, str]:
    if "float" in dtype:
        return "double", "%g"
    return ("unsigned long long", "%llu") if dtype.startswith("u") else ("long long", "%lld")
