"""``T.ptx.tcgen05.mma`` and its sparse and block-scaled forms.

One thread issues a whole MMA, and ``tcgen05.commit`` reports its end. The dtypes pick the kind;
the shape is in the instruction descriptor ``i_desc``.
"""

from __future__ import annotations

from ..arch import TCGEN05, TCGEN05_I8, TCGEN05_SCALE_D, TCGEN05_SPARSE_FP4
from ..compiler.expansion import BrokenRule, Code, Expr, asm, dotted, ptx, require, target
from ..compiler.operands import bits_of, choice, condition, dtype_of, flag, guard, integer
from ..compiler.registry import intrinsic
from .mma_kinds import Kind, Types
from .tcgen05 import CtaGroup, descriptor, group_modifier, tmem_address

# An operand's place in the instruction, and the registers that fill it.
_Operand = tuple[str, list[Expr]]


def _tmem(name: str, value: Expr) -> _Operand:
    if bits_of(dtype_of(value) or "uint32") != 32:
        raise BrokenRule(f"{name} must be a 32-bit tensor memory address, got {dtype_of(value)}")
    return "[$]", [tmem_address(name, value)]


def _matrices(
    d: Expr, a: Expr, b: Expr, metadata: list[Expr], i_desc: Expr, use_a_tmem: bool
) -> list[_Operand]:
    """The operands that every form starts with."""
    if bits_of(dtype_of(i_desc) or "uint32") != 32:
        raise BrokenRule(f"i_desc must be a 32-bit instruction descriptor, got {dtype_of(i_desc)}")
    in_tmem = flag("use_a_tmem", use_a_tmem)
    return [
        _tmem("d_tmem_addr", d),
        _tmem("a_operand", a) if in_tmem else ("$", [descriptor("a_operand", a)]),
        ("$", [descriptor("b_desc", b)]),
        *(_tmem("sp_tmem_addr", address) for address in metadata),
        ("$", [integer("i_desc", i_desc)]),
    ]


def _lane_mask(words: tuple[Expr, ...], cta_group: int) -> _Operand:
    count = 4 * choice("cta_group", cta_group, (1, 2))
    if len(words) not in (0, count):
        raise BrokenRule(
            f"disable_output_lane takes {count} words for cta_group {cta_group}, got {len(words)}"
        )
    mask = [integer("disable_output_lane", word) for word in words or (0,) * count]
    return "{" + ", ".join("$" * count) + "}", mask


def _opcode(variant: str, cta_group: int, kind: Kind) -> str:
    if kind.name == "i8":
        require(TCGEN05_I8, "an int8 MMA")
    if variant == "sp" and kind.name.startswith("mxf4"):
        require(TCGEN05_SPARSE_FP4, "a sparse block-scaled fp4 MMA")
    opcode = dotted("tcgen05.mma", variant, group_modifier(cta_group), f"kind::{kind.name}")
    if kind.scale is None:
        return opcode
    if (arch := target()) is not None and arch.suffix == "f":  # These lack `.scale_vec`.
        return f"{opcode}.block_scale.block{kind.block}"
    return f"{opcode}.block_scale.scale_vec::{kind.k // kind.block}X"


def _input_scale(scale_input_d: int, kind: Kind) -> int:
    if scale := choice("scale_input_d", scale_input_d, range(16)):
        if kind.name not in ("f16", "tf32"):
            raise BrokenRule(f"scale_input_d needs kind f16 or tf32, got kind {kind.name}")
        require(TCGEN05_SCALE_D, "scale_input_d")
    return scale


def _issue(
    opcode: str, operands: list[_Operand], enable_input_d: Expr, scale: int = 0, pred: Expr = None
) -> Code:
    accumulate = condition("enable_input_d", enable_input_d)
    registers = [register for _, group in operands for register in group]
    if ".sp." in opcode or scale:  # TVM has neither.
        places = [*(place for place, _ in operands), "?", *([str(scale)] if scale else [])]
        return asm(opcode, ", ".join(places), *registers, flag=accumulate, pred=guard(pred))
    no_zero_columns = [0] if ".ws." in opcode else []
    return ptx(opcode, *registers, accumulate, *no_zero_columns, pred=guard(pred))


@intrinsic("tcgen05.mma", needs=TCGEN05)
def mma(
    d_tmem_addr: Expr,
    a_operand: Expr,
    b_desc: Expr,
    i_desc: Expr,
    *disable_output_lane: Expr,
    d_dtype: str,
    a_dtype: str,
    b_dtype: str,
    use_a_tmem: bool,
    cta_group: CtaGroup,
    enable_input_d: Expr = 1,
    scale_input_d: int = 0,
    weight_stationary: bool = False,
    pred: Expr = None,
) -> Code:
    """Start ``D = A B + D / 2**scale_input_d``, or ``D = A B`` if ``enable_input_d`` is false.

    ``a_operand`` is a matrix descriptor or, with ``use_a_tmem``, a tensor memory address. Each
    bit of ``disable_output_lane``, 4 words for each CTA, leaves one lane of D as it is.

    Examples
    --------
    >>> T.ptx.tcgen05.mma(
    ...     base, a_desc[0], b_desc[0], idesc[0], d_dtype="float32", a_dtype="float16",
    ...     b_dtype="float16", use_a_tmem=False, cta_group=1, enable_input_d=k > 0,
    ... )
    """
    kind = Types.parse(d_dtype, a_dtype, b_dtype).kind
    operands = _matrices(d_tmem_addr, a_operand, b_desc, [], i_desc, use_a_tmem)
    scale = _input_scale(scale_input_d, kind)
    if not flag("weight_stationary", weight_stationary):
        operands.append(_lane_mask(disable_output_lane, cta_group))
        return _issue(_opcode("", cta_group, kind), operands, enable_input_d, scale, pred)
    choice("cta_group with weight_stationary", cta_group, (1,))
    choice("scale_input_d with weight_stationary", scale, (0,))
    for word in disable_output_lane:
        choice("disable_output_lane with weight_stationary", word, (0,))
    return _issue(_opcode("ws", cta_group, kind), operands, enable_input_d, pred=pred)


@intrinsic("tcgen05.mma.sp", needs=TCGEN05)
def mma_sp(
    d_tmem_addr: Expr,
    a_operand: Expr,
    b_desc: Expr,
    sp_tmem_addr: Expr,
    i_desc: Expr,
    *disable_output_lane: Expr,
    d_dtype: str,
    a_dtype: str,
    b_dtype: str,
    use_a_tmem: bool,
    cta_group: CtaGroup,
    enable_input_d: Expr = 1,
    scale_input_d: int = 0,
) -> Code:
    """As ``mma``, with A holding half of its elements. ``sp_tmem_addr`` says which.

    Examples
    --------
    >>> T.ptx.tcgen05.mma.sp(
    ...     base, a_desc[0], b_desc[0], meta, idesc[0], d_dtype="float32", a_dtype="float16",
    ...     b_dtype="float16", use_a_tmem=False, cta_group=1,
    ... )
    """
    kind = Types.parse(d_dtype, a_dtype, b_dtype).kind
    operands = _matrices(d_tmem_addr, a_operand, b_desc, [sp_tmem_addr], i_desc, use_a_tmem)
    operands.append(_lane_mask(disable_output_lane, cta_group))
    scale = _input_scale(scale_input_d, kind)
    return _issue(_opcode("sp", cta_group, kind), operands, enable_input_d, scale)


@intrinsic("tcgen05.mma.block_scale", needs=TCGEN05)
def mma_block_scale(
    d_tmem_addr: Expr,
    a_operand: Expr,
    b_desc: Expr,
    sfa_tmem_addr: Expr,
    sfb_tmem_addr: Expr,
    i_desc: Expr,
    *,
    d_dtype: str,
    a_dtype: str,
    b_dtype: str,
    sfa_dtype: str,
    sfb_dtype: str,
    use_a_tmem: bool,
    cta_group: CtaGroup,
    enable_input_d: Expr = 1,
) -> Code:
    """As ``mma``, with each block of A and of B multiplied by a scale in tensor memory.

    ``float8_e8m0fnu`` scales cover 32 elements. ``float8_e4m3fn`` scales cover 16, of fp4 only.

    Examples
    --------
    >>> T.ptx.tcgen05.mma.block_scale(
    ...     base, a_desc[0], b_desc[0], sfa, sfb, idesc[0], d_dtype="float32",
    ...     a_dtype="float4_e2m1fn", b_dtype="float4_e2m1fn", sfa_dtype="float8_e4m3fn",
    ...     sfb_dtype="float8_e4m3fn", use_a_tmem=False, cta_group=1,
    ... )
    """
    kind = Types.parse(d_dtype, a_dtype, b_dtype, (sfa_dtype, sfb_dtype)).kind
    operands = _matrices(d_tmem_addr, a_operand, b_desc, [], i_desc, use_a_tmem)
    operands += _tmem("sfa_tmem_addr", sfa_tmem_addr), _tmem("sfb_tmem_addr", sfb_tmem_addr)
    return _issue(_opcode("", cta_group, kind), operands, enable_input_d)


@intrinsic("tcgen05.mma.sp.block_scale", needs=TCGEN05)
def mma_sp_block_scale(
    d_tmem_addr: Expr,
    a_operand: Expr,
    b_desc: Expr,
    sfa_tmem_addr: Expr,
    sfb_tmem_addr: Expr,
    sp_tmem_addr: Expr,
    i_desc: Expr,
    *,
    d_dtype: str,
    a_dtype: str,
    b_dtype: str,
    sfa_dtype: str,
    sfb_dtype: str,
    use_a_tmem: bool,
    cta_group: CtaGroup,
    enable_input_d: Expr = 1,
) -> Code:
    """As ``mma.block_scale``, with A sparse as in ``mma.sp``.

    Examples
    --------
    >>> T.ptx.tcgen05.mma.sp.block_scale(
    ...     base, a_desc[0], b_desc[0], sfa, sfb, meta, idesc[0], d_dtype="float32",
    ...     a_dtype="float8_e5m2", b_dtype="float8_e5m2", sfa_dtype="float8_e8m0fnu",
    ...     sfb_dtype="float8_e8m0fnu", use_a_tmem=False, cta_group=1,
    ... )
    """
    kind = Types.parse(d_dtype, a_dtype, b_dtype, (sfa_dtype, sfb_dtype)).kind
    operands = _matrices(d_tmem_addr, a_operand, b_desc, [sp_tmem_addr], i_desc, use_a_tmem)
    operands += _tmem("sfa_tmem_addr", sfa_tmem_addr), _tmem("sfb_tmem_addr", sfb_tmem_addr)
    return _issue(_opcode("sp", cta_group, kind), operands, enable_input_d)
