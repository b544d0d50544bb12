"""Taking over a cluster that has not been launched, and trading registers between warpgroups."""

from __future__ import annotations

from ..arch import BLACKWELL_SPECIFIC, SETMAXNREG, SM100
from ..compiler.expansion import Code, Expr, Helper, call_helper, dotted, ptx, request, require
from ..compiler.operands import address, choice, flag, integer
from ..compiler.registry import intrinsic
from .bulk import COMPLETE_TX
from .mbarrier import barrier_address
from .ordering import reads_shared_data

_REGISTER_COUNTS = range(24, 257, 8)
_QUERY = r"""
__forceinline__ __device__ uint32_t NAME(uint32_t answer) {
  uint32_t x = 0xffffffffu;
  asm volatile("{\n.reg .b128 bits;\n.reg .pred won;\n"
    "LOAD bits, [%1];\n"
    "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 won, bits;\n"
    "@won clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %0, bits;\n"
    "fence.proxy.async.shared::cta;\n}"
    : "+r"(x) : "r"(answer) : "memory");
  return x;
}
"""


@intrinsic("clc_try_cancel", needs=SM100)
def try_cancel(handle: Expr, mbar: Expr, *, multicast: bool = True) -> Code:
    """Ask for the work of a cluster that has not started. One thread of the cluster calls it.

    The answer, 16 aligned bytes, arrives at ``handle`` and is counted on ``mbar``: in every CTA of
    the cluster, or without ``multicast`` in this one.

    Examples
    --------
    >>> T.ptx.mbarrier.arrive.expect_tx(bar, 16)
    >>> T.ptx.clc_try_cancel(answer.data, bar)
    """
    if everywhere := flag("multicast", multicast):
        require(BLACKWELL_SPECIFIC, "a multicast answer")
    opcode = dotted(
        "clusterlaunchcontrol.try_cancel.async.shared::cta",
        COMPLETE_TX,
        everywhere and "multicast::cluster::all",
        "b128",
    )
    return ptx(opcode, address("handle", handle, "shared").expr, barrier_address(mbar, "mbar").expr)


@intrinsic("clc_query_cancel", needs=SM100)
def query_cancel(handle: Expr, *, use_ld_acquire: bool = True) -> Code:
    """The ``blockIdx.x`` of the first CTA that the answer hands over, or ``0xFFFFFFFF`` for none.

    It ends with the proxy fence that lets the next answer overwrite ``handle``.

    Examples
    --------
    >>> T.ptx.mbarrier.wait(bar, phase)
    >>> tile: T.uint32 = T.ptx.clc_query_cancel(answer.data)
    """
    if acquires := flag("use_ld_acquire", use_ld_acquire):
        reads_shared_data()
    name = "tirx_sync_clc_query_cancel" + "_acquire" * acquires
    load = dotted("ld", acquires and "acquire.cta", "shared.b128")
    source = _QUERY.replace("NAME", name).replace("LOAD", load)
    answer = address("handle", handle, "shared").shared
    does = Helper((load, "clusterlaunchcontrol.query_cancel", "fence.proxy.async.shared::cta"))
    return call_helper(name, does, answer, source=source, returns="uint32")


@intrinsic("setmaxnreg", needs=SETMAXNREG)
def setmaxnreg(inc: bool, reg_count: int) -> Code:
    """Raise, or if not ``inc`` lower, each thread's registers to ``reg_count``.

    A whole warpgroup calls it. Raising blocks until others have given up enough. The kernel is
    compiled for one block on an SM, unless it sets its own launch bounds or register limit.

    Examples
    --------
    >>> T.ptx.setmaxnreg(False, 40)
    """
    integer("reg_count", reg_count, "int32", _REGISTER_COUNTS, "setmaxnreg")
    count = choice("reg_count", reg_count, _REGISTER_COUNTS, "setmaxnreg")  # Also a constant.
    request("setmaxnreg")
    return ptx(f"setmaxnreg.{'inc' if flag('inc', inc) else 'dec'}.sync.aligned.u32", count)
