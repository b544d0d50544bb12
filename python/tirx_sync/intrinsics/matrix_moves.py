"""``T.ptx.ldmatrix`` and ``T.ptx.stmatrix``: 8 x 8 matrices between a warp and shared memory."""

from __future__ import annotations

from typing import Literal

from ..arch import BLACKWELL_SPECIFIC, SM75, SM90
from ..compiler.expansion import BrokenRule, Code, Expr, dotted, ptx, require
from ..compiler.operands import address, choice, flag
from ..compiler.registry import intrinsic
from .typed_access import elements


def _fragments(num: int, handles: tuple[Expr, ...]) -> tuple[str, list[Expr]]:
    if len(handles) != (count := choice("num", num, (1, 2, 4))):
        raise BrokenRule(f"num={count} takes {count} pointers to registers, got {len(handles)}")
    return f"x{count}", elements("a register", handles, "uint32", count)


@intrinsic("ldmatrix", needs=SM75)
def ldmatrix(
    trans: bool, num: Literal[1, 2, 4], dtype: Literal[".b16"], smem_ptr: Expr, *dst_handles: Expr
) -> Code:
    """Load ``num`` matrices, each into the local 32 bits at one of ``dst_handles``.

    Lanes ``8 * i`` to ``8 * i + 7`` give the rows of matrix ``i`` as ``smem_ptr``.

    Examples
    --------
    >>> T.ptx.ldmatrix(False, 2, ".b16", tile.ptr_to([lane % 16, 0]), a.ptr_to([0]), a.ptr_to([2]))
    """
    if not isinstance(dtype, str) or dtype.removeprefix(".") != "b16":
        fix = 'for bytes, use T.ptx["ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8"](r0, r1, ptr)'
        raise BrokenRule(f"dtype must be '.b16', got {dtype!r}", fix=fix)
    count, words = _fragments(num, dst_handles)
    opcode = dotted("ldmatrix.sync.aligned.m8n8", count, flag("trans", trans) and "trans")
    return ptx(f"{opcode}.shared.b16", *words, address("smem_ptr", smem_ptr, "shared").expr)


@intrinsic("stmatrix", needs=SM90)
def stmatrix(
    trans: bool,
    num: Literal[1, 2, 4],
    dtype: Literal[".b16", ".b8"],
    smem_ptr: Expr,
    *src_handles: Expr,
    shape: Literal["m8n8", "m16n8"] = "m8n8",
    space: Literal["shared", "shared::cta"] = "shared",
) -> Code:
    """Store what ``ldmatrix`` would load. Bytes go as ``shape="m16n8"``, and transposed.

    Examples
    --------
    >>> T.ptx.stmatrix(False, 1, ".b16", tile.ptr_to([lane % 8, 0]), c.ptr_to([0]))
    """
    element = choice("dtype", dtype, (".b16", ".b8", "b16", "b8")).removeprefix(".")
    choice(f"shape for {dtype}", shape, ("m8n8" if element == "b16" else "m16n8",))
    if element == "b8":
        require(BLACKWELL_SPECIFIC, "a matrix of bytes")
        choice("trans for a matrix of bytes", trans, (True,))
    count, words = _fragments(num, src_handles)
    modifiers = flag("trans", trans) and "trans", choice("space", space, ("shared", "shared::cta"))
    opcode = dotted("stmatrix.sync.aligned", shape, count, *modifiers, element)
    return ptx(opcode, address("smem_ptr", smem_ptr, "shared").expr, *words)
