"""``T.ptx.tcgen05``: allocating tensor memory, moving data through it, and ordering that work.

A tensor memory address is a uint32 that holds ``lane << 16 | column``.
"""

from __future__ import annotations

from typing import Literal

from ..arch import TCGEN05, TCGEN05_SHIFT, TMEM_COLUMN_COUNTS
from ..compiler import stock
from ..compiler.expansion import BrokenRule, Code, Expr, asm, dotted, ptx
from ..compiler.operands import (
    address,
    choice,
    constant,
    flag,
    guard,
    integer,
    registers,
    values,
)
from ..compiler.registry import intrinsic
from .mbarrier import barrier_address

CtaGroup = Literal[1, 2]
Shape = Literal["32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b"]

_REGISTERS_PER_REPEAT = {"32x32b": 1, "16x32bx2": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4}
_MULTICASTS = {
    "128x256b": ("",),
    "128x128b": ("",),
    "4x256b": ("",),
    "64x128b": ("warpx2::02_13", "warpx2::01_23"),
    "32x128b": ("warpx4",),
}


def group_modifier(cta_group: int) -> str:
    return f"cta_group::{choice('cta_group', cta_group, (1, 2))}"


def tmem_address(name: str, base: Expr, row: Expr = 0, col: Expr = 0) -> Expr:
    base = integer(name, base, "uint32", range(2**32))
    if constant(row) == constant(col) == 0:
        return base
    offsets = integer("row", row, "int32", range(128)), integer("col", col, "int32", range(512))
    return stock.get_tmem_addr(base, *offsets)


def _columns(n_cols: Expr) -> Expr:
    return integer("n_cols", n_cols, "uint32", TMEM_COLUMN_COUNTS, "tmem-columns")


def _transfer(
    name: Literal["ld", "st"], regs: tuple[Expr, ...], shape: str, num: int, packed: bool
) -> tuple[str, list[Expr], list[int]]:
    """The opcode, registers and immediates of a load or a store."""
    per_repeat = _REGISTERS_PER_REPEAT[choice("shape", shape, _REGISTERS_PER_REPEAT)]
    repeats = [2**i for i in range(8) if 2**i * per_repeat <= 128]
    num = choice(f"num for shape {shape}", num, repeats)
    parts = [registers("regs", r) if name == "ld" else values("regs", r, None) for r in regs]
    for part in parts:
        if part.bits % 32:
            raise BrokenRule(f"regs must fill whole 32-bit registers, got {part}")
    if (count := sum(part.bits for part in parts) // 32) != num * per_repeat:
        raise BrokenRule(
            f"shape {shape} with num={num} takes {num * per_repeat} registers, got {count}"
        )
    dtypes = {part.dtype for part in parts}
    carrier = dtypes.pop() if dtypes in ({"float32"}, {"int32"}) else "uint32"
    packing = packed and ("pack::16b" if name == "ld" else "unpack::16b")
    opcode = dotted("tcgen05", name, "sync.aligned", shape, f"x{num}", packing, "b32")
    # The second half of the warp takes the columns that follow those of the first.
    split = [2 * num if packed else num] if shape == "16x32bx2" else []
    return opcode, [word for part in parts for word in part.words(carrier)], split


@intrinsic("tcgen05.alloc", needs=TCGEN05)
def alloc(dst_ptr: Expr, n_cols: Expr, cta_group: CtaGroup = 1) -> Code:
    """Block until ``n_cols`` columns are free, and write their address to shared ``dst_ptr``.

    One whole warp calls it. Other warps need a barrier before they read the address.

    Examples
    --------
    >>> base = T.shared_scalar("uint32")
    >>> if warp == 0:
    ...     T.ptx.tcgen05.alloc(T.address_of(base), n_cols=128)
    """
    slot = address("dst_ptr", dst_ptr, "shared")
    opcode = f"tcgen05.alloc.{group_modifier(cta_group)}.sync.aligned.shared::cta.b32"
    return ptx(opcode, slot.expr, _columns(n_cols))


@intrinsic("tcgen05.dealloc", needs=TCGEN05)
def dealloc(taddr: Expr, n_cols: Expr, cta_group: CtaGroup = 1) -> Code:
    """Free an allocation. One whole warp calls it, after every access to it is over.

    Examples
    --------
    >>> if warp == 0:
    ...     T.ptx.tcgen05.dealloc(base, n_cols=128)
    """
    opcode = f"tcgen05.dealloc.{group_modifier(cta_group)}.sync.aligned.b32"
    return ptx(opcode, tmem_address("taddr", taddr), _columns(n_cols))


@intrinsic("tcgen05.relinquish_alloc_permit", needs=TCGEN05)
def relinquish_alloc_permit(cta_group: CtaGroup = 1) -> Code:
    """Promise that this CTA allocates no more. One whole warp calls it.

    Examples
    --------
    >>> T.ptx.tcgen05.relinquish_alloc_permit()
    """
    return ptx(f"tcgen05.relinquish_alloc_permit.{group_modifier(cta_group)}.sync.aligned")


@intrinsic("tcgen05.ld", needs=TCGEN05)
def ld(
    src_addr: Expr,
    *regs: Expr,
    shape: Shape,
    num: int,
    row: Expr = 0,
    col: Expr = 0,
    pack: bool = False,
) -> Code:
    """Start a load of ``num`` repeats of ``shape``, ``row`` lanes and ``col`` columns in.

    A whole warp calls it, on its own quarter of the lanes. ``regs`` are local elements, slices
    or buffers. ``pack`` takes the low 16 bits of two columns into each register.

    Examples
    --------
    >>> T.ptx.tcgen05.ld(base, acc[0:32], shape="32x32b", num=32, row=warp * 32)
    >>> T.ptx.tcgen05.wait.ld()
    """
    opcode, words, split = _transfer("ld", regs, shape, num, flag("pack", pack))
    return ptx(opcode, *words, tmem_address("src_addr", src_addr, row, col), *split)


@intrinsic("tcgen05.st", needs=TCGEN05)
def st(
    dst_addr: Expr,
    *regs: Expr,
    shape: Shape,
    num: int,
    row: Expr = 0,
    col: Expr = 0,
    unpack: bool = False,
) -> Code:
    """Start a store. It mirrors ``ld``, and ``unpack`` spreads each register over two columns.

    Examples
    --------
    >>> T.ptx.tcgen05.st(base, acc[0], acc[1], shape="32x32b", num=2, row=warp * 32)
    >>> T.ptx.tcgen05.wait.st()
    """
    opcode, words, split = _transfer("st", regs, shape, num, flag("unpack", unpack))
    return ptx(opcode, tmem_address("dst_addr", dst_addr, row, col), *split, *words)


@intrinsic("tcgen05.cp", needs=TCGEN05)
def cp(
    taddr: Expr,
    src_desc: Expr,
    *,
    shape: Literal["128x256b", "128x128b", "4x256b", "64x128b", "32x128b"],
    cta_group: CtaGroup = 1,
    multicast: Literal["", "warpx2::02_13", "warpx2::01_23", "warpx4"] = "",
    decompress: Literal["", "b8x16.b4x16_p64", "b8x16.b6x16_p32"] = "",
    row: Expr = 0,
    col: Expr = 0,
) -> Code:
    """Start a copy from the shared tile that ``src_desc`` describes. One thread calls it.

    ``commit`` reports its end. Shapes of 64 and 32 rows need a ``multicast`` to fill all lanes.

    Examples
    --------
    >>> T.ptx.tcgen05.cp(base, desc[0], shape="128x256b", col=8)
    """
    choice(
        f"multicast for shape {shape}", multicast, _MULTICASTS[choice("shape", shape, _MULTICASTS)]
    )
    choice("decompress", decompress, ("", "b8x16.b4x16_p64", "b8x16.b6x16_p32"))
    opcode = dotted("tcgen05.cp", group_modifier(cta_group), shape, multicast, decompress)
    return ptx(opcode, tmem_address("taddr", taddr, row, col), descriptor("src_desc", src_desc))


def descriptor(name: str, value: Expr) -> Expr:
    """A shared-memory matrix descriptor."""
    if constant(value) is None and (data := values(name, value, None)).bits != 64:
        raise BrokenRule(f"{name} must be a 64-bit matrix descriptor, got {data}")
    return integer(name, value, "uint64")


@intrinsic("tcgen05.shift", needs=TCGEN05_SHIFT)
def shift(taddr: Expr, cta_group: CtaGroup = 1) -> Code:
    """Start moving the rows at ``taddr`` down by one. One thread calls it.

    Examples
    --------
    >>> T.ptx.tcgen05.shift(base)
    """
    opcode = f"tcgen05.shift.{group_modifier(cta_group)}.down"
    return asm(opcode, "[$]", tmem_address("taddr", taddr))


@intrinsic("tcgen05.commit", needs=TCGEN05)
def commit(bar: Expr, cta_group: CtaGroup = 1, cta_mask: Expr = 0, *, pred: Expr = None) -> Code:
    """Arrive once on ``bar`` when this thread's earlier ``mma``, ``cp`` and ``shift`` are done.

    A nonzero ``cta_mask`` arrives at the same place in each CTA of the cluster whose bit is set.

    Examples
    --------
    >>> T.ptx.tcgen05.commit(done.ptr_to([0]), cta_group=2, cta_mask=0b11)
    """
    mask = (
        [] if constant(cta_mask) == 0 else [integer("cta_mask", cta_mask, "uint16", range(2**16))]
    )
    opcode = dotted(
        f"tcgen05.commit.{group_modifier(cta_group)}.mbarrier::arrive::one.shared::cluster",
        bool(mask) and "multicast::cluster",
        "b64",
    )
    return ptx(opcode, barrier_address(bar).expr, *mask, pred=guard(pred))


@intrinsic("tcgen05.wait.ld", needs=TCGEN05)
def wait_ld() -> Code:
    """Block the warp until its earlier ``tcgen05.ld`` calls are done.

    Examples
    --------
    >>> T.ptx.tcgen05.wait.ld()
    """
    return ptx("tcgen05.wait::ld.sync.aligned")


@intrinsic("tcgen05.wait.st", needs=TCGEN05)
def wait_st() -> Code:
    """Block the warp until its earlier ``tcgen05.st`` calls are done.

    Examples
    --------
    >>> T.ptx.tcgen05.wait.st()
    """
    return ptx("tcgen05.wait::st.sync.aligned")


@intrinsic("tcgen05.fence.before_thread_sync", needs=TCGEN05)
def before_thread_sync() -> Code:
    """Order this thread's earlier tcgen05 work before its next barrier or arrival.

    Examples
    --------
    >>> T.ptx.tcgen05.fence.before_thread_sync()
    >>> T.cuda.cta_sync()
    """
    return ptx("tcgen05.fence::before_thread_sync")


@intrinsic("tcgen05.fence.after_thread_sync", needs=TCGEN05)
def after_thread_sync() -> Code:
    """Order this thread's later tcgen05 work after its last barrier or wait.

    Examples
    --------
    >>> T.ptx.mbarrier.wait(done.ptr_to([0]), 0)
    >>> T.ptx.tcgen05.fence.after_thread_sync()
    """
    return ptx("tcgen05.fence::after_thread_sync")
