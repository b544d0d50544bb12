"""``T.ptx.cp_async``: copies of 4, 8 or 16 bytes from global to shared memory, by each thread."""

from __future__ import annotations

from typing import Literal

from tvm import tirx

from ..arch import SM80
from ..compiler.expansion import BrokenRule, Code, Expr, dotted, ptx
from ..compiler.operands import address, bits_of, choice, condition, constant, flag, integer
from ..compiler.registry import intrinsic
from . import cache
from .mbarrier import barrier_address

Space = Literal["shared", "shared::cta"]


def pending_groups(name: str, count: Expr) -> Expr:
    """How many groups a wait leaves pending. The counter of an unrolled loop will do."""
    return integer(name, count, "int32", range(2**31))


@intrinsic("cp_async", needs=SM80)
def cp_async(
    dst_ptr: Expr,
    src_ptr: Expr,
    cp_size: Literal[4, 8, 16],
    *,
    cache_hint: cache.Hint = "",
    cache_policy: Expr = None,
    prefetch_size: Literal[-1, 64, 128, 256] = -1,
    predicate: Expr = -1,
    fill_mode: Literal["", "zero"] = "",
) -> Code:
    """Start a copy of ``cp_size`` bytes. One of 16 bytes goes around L1.

    Where ``predicate`` is false nothing is copied, or with ``fill_mode="zero"``, zeros are.

    Examples
    --------
    >>> T.ptx.cp_async(tile.ptr_to([tid * 4]), A.ptr_to([tid * 4]), 16)
    >>> T.ptx.cp_async.commit_group()
    >>> T.ptx.cp_async.wait_group(0)
    """
    size, hint = choice("cp_size", cp_size, (4, 8, 16)), cache.policy(cache_hint, cache_policy)
    ahead = choice("prefetch_size", prefetch_size, (-1, 64, 128, 256))
    opcode = dotted(
        "cp.async",
        "cg" if size == 16 else "ca",
        "shared.global",
        hint.modifier,
        ahead > 0 and f"L2::{ahead}B",
    )
    ends = address("dst_ptr", dst_ptr, "shared").expr, address("src_ptr", src_ptr, "global").expr
    always = predicate is None or constant(predicate) == -1
    wanted = None if always else condition("predicate", predicate)
    if not choice("fill_mode", fill_mode, ("", "zero")) or always:
        return ptx(opcode, *ends, size, *hint.operands, pred=wanted)
    read = tirx.Select(wanted, tirx.const(size, "uint32"), tirx.const(0, "uint32"))
    return ptx(opcode, *ends, size, read, *hint.operands)


@intrinsic("cp_async.legacy", needs=SM80)
def legacy(*args: Expr, dtype: str | None = None) -> Code:
    """``cp_async`` for ``([dtype,] dst_ptr, dst_offset, src_ptr, src_offset, cp_size)``.

    This is TVM 0.26's spelling. Prefer ``cp_async``.

    The offsets count elements of ``dtype``, or bytes without one.

    Examples
    --------
    >>> T.ptx.cp_async.legacy("float16", tile.data, tid * 8, A.data, tid * 8, 16)
    """
    if len(args) == 6 and dtype is None:
        dtype, args = args[0], args[1:]
    if len(args) != 5 or not isinstance(dtype, str | None):
        raise BrokenRule("it takes [dtype,] dst_ptr, dst_offset, src_ptr, src_offset and cp_size")

    def moved(name: str, pointer: Expr, offset: Expr) -> Expr:
        if not (base := address(f"{name}_ptr", pointer, "global", "shared")).is_pointer:
            raise BrokenRule(f"{name}_ptr must be a pointer, got a 32-bit shared address")
        bits = integer(f"{name}_offset", offset, "int64") * bits_of(dtype or "int8")
        return tirx.handle_add_byte_offset(base.expr, bits // 8)

    return cp_async.rule(moved("dst", *args[:2]), moved("src", *args[2:4]), args[4])


@intrinsic("cp_async.commit_group", needs=SM80)
def commit_group() -> Code:
    """Make one group of this thread's copies that are in none yet.

    Examples
    --------
    >>> T.ptx.cp_async.commit_group()
    """
    return ptx("cp.async.commit_group")


@intrinsic("cp_async.wait_group", needs=SM80)
def wait_group(num: Expr = 0) -> Code:
    """Wait until at most the last ``num`` of this thread's groups are pending.

    Examples
    --------
    >>> T.ptx.cp_async.wait_group(STAGES - 2)
    """
    return ptx("cp.async.wait_group", pending_groups("num", num))


@intrinsic("cp_async.mbarrier.arrive", needs=SM80)
def arrive(bar: Expr, noinc: bool = False, space: Space = "shared") -> Code:
    """Keep the phase of ``bar`` from completing until this thread's earlier copies are done.

    With ``noinc``, their completion is one of the arrivals that ``bar`` was initialized with.

    Examples
    --------
    >>> T.ptx.cp_async.mbarrier.arrive(full.ptr_to([stage]))
    """
    modifiers = flag("noinc", noinc) and "noinc", choice("space", space, ("shared", "shared::cta"))
    return ptx(dotted("cp.async.mbarrier.arrive", *modifiers, "b64"), barrier_address(bar).expr)


@intrinsic("cp_async.mbarrier.arrive.noinc", needs=SM80)
def arrive_noinc(bar: Expr, space: Space = "shared::cta") -> Code:
    """Arrive on ``bar`` once this thread's earlier copies are done.

    This is TVM 0.26's spelling. Prefer ``cp_async.mbarrier.arrive(bar, noinc=True)``.

    Examples
    --------
    >>> T.ptx.cp_async.mbarrier.arrive.noinc(full.ptr_to([stage]))
    """
    return arrive.rule(bar, True, space)
