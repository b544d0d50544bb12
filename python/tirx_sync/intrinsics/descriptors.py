"""The descriptors that tell ``tcgen05.mma`` and ``tcgen05.cp`` what their operands are."""

from __future__ import annotations

import tvm
from tvm import tirx

from ..compiler import stock, swizzles
from ..compiler.expansion import BrokenRule, Code, Expr, assign
from ..compiler.operands import Address, address, choice, element_at, flag, integer
from ..compiler.registry import intrinsic
from .mma_kinds import Types, check_shape, check_transposed_b
from .tcgen05 import CtaGroup, tmem_address

_OFFSETS = range(2**14)


def _instruction_bits(
    types: Types,
    m: int,
    n: int,
    cta_group: int,
    sparse: bool,
    trans: tuple[bool, bool],
    neg: tuple[bool, bool],
) -> int:
    """The fields that both kinds of instruction descriptor have."""
    bits = types.descriptor_bits | sparse << 2 | int(n) >> 3 << 17 | int(m) >> 4 << 24
    for i, (operand, dtype) in enumerate((("a", types.a), ("b", types.b))):
        if flag(f"trans_{operand}", trans[i]):
            if dtype.startswith(("float4", "float6")):
                raise BrokenRule(f"trans_{operand} needs elements of 8 bits or more, got {dtype}")
            bits |= 1 << 15 + i
        if flag(f"neg_{operand}", neg[i]):
            if types.kind.name == "i8":
                raise BrokenRule(f"neg_{operand} needs a float dtype, got {dtype}")
            bits |= 1 << 13 + i
    if trans[1]:
        check_transposed_b(types.b, n, cta_group)
    return bits


def _store(desc: Expr, bits: int) -> Code:
    return assign(element_at("desc", desc, "uint32"), tirx.const(bits, "uint32"))


def matrix_operands(
    desc: Expr, addr: Expr, fields: tuple[Expr, Expr, Expr], trans: bool, modes: range
) -> list[Expr]:
    """The checked operands of an encoder of shared-memory descriptors."""
    tile = address("addr", addr, "shared")
    if not tile.is_pointer:
        raise BrokenRule("addr must be a pointer, got a 32-bit shared address")
    ldo, sdo, swizzle = fields
    if all(field is None for field in fields):
        ldo, sdo, swizzle = swizzles.descriptor_fields(_first_element(tile), flag("trans", trans))
    elif any(field is None for field in fields):
        raise BrokenRule("give all of ldo, sdo and swizzle, or none")
    return [
        tirx.address_of(element_at("desc", desc, "uint64")),
        tile.expr,
        integer("ldo", ldo, "int32", _OFFSETS),
        integer("sdo", sdo, "int32", _OFFSETS),
        integer("swizzle", swizzle, "int32", modes),
    ]


def _first_element(tile: Address) -> tvm.ir.TensorLoad:
    element = tile.expr.args[0] if isinstance(tile.expr, tvm.ir.Call) else None
    if not isinstance(element, tvm.ir.TensorLoad):
        raise BrokenRule(
            "addr names no buffer to take the swizzle from",
            fix="pass buffer.ptr_to([...]), or give ldo, sdo and swizzle",
        )
    return element


@intrinsic("tcgen05.encode_matrix_descriptor")
def encode_matrix_descriptor(
    desc: Expr,
    addr: Expr,
    ldo: Expr = None,
    sdo: Expr = None,
    swizzle: Expr = None,
    *,
    trans: bool = False,
) -> Code:
    """Write to ``desc``, a uint64, the descriptor of the shared-memory tile at ``addr``.

    The layout of the tile's buffer gives the other fields, for an MN-major tile if ``trans``.
    Given by hand, ``ldo`` and ``sdo`` are the leading and stride offsets in units of 16 bytes, and
    ``swizzle`` is 0 for none, 1, 2 or 3 for 32, 64 or 128 bytes, or 4 for 128 in atoms of 32.

    Examples
    --------
    >>> desc = T.alloc_local((1,), "uint64")
    >>> T.ptx.tcgen05.encode_matrix_descriptor(desc.data, A.ptr_to([0, 0]))
    """
    fields = ldo, sdo, swizzle
    return stock.encode_matrix_descriptor(*matrix_operands(desc, addr, fields, trans, range(5)))


@intrinsic("tcgen05.encode_instr_descriptor")
def encode_instr_descriptor(
    desc: Expr,
    *,
    d_dtype: str,
    a_dtype: str,
    b_dtype: str,
    M: int,
    N: int,
    K: int,
    trans_a: bool,
    trans_b: bool,
    n_cta_groups: CtaGroup = 1,
    neg_a: bool = False,
    neg_b: bool = False,
    sat_d: bool = False,
    is_sparse: bool = False,
    weight_stationary: bool = False,
) -> Code:
    """Write to ``desc``, a uint32, the descriptor of one ``M`` x ``N`` x ``K`` MMA.

    ``trans_a`` and ``trans_b`` mark an operand as MN-major. ``weight_stationary`` checks the
    shape for that form of ``mma``, and changes no bit.

    Examples
    --------
    >>> T.ptx.tcgen05.encode_instr_descriptor(
    ...     idesc.data, d_dtype="float32", a_dtype="float16", b_dtype="float16",
    ...     M=128, N=128, K=16, trans_a=False, trans_b=False,
    ... )
    """
    types, sparse = Types.parse(d_dtype, a_dtype, b_dtype), flag("is_sparse", is_sparse)
    group = choice("n_cta_groups", n_cta_groups, (1, 2))
    stationary = flag("weight_stationary", weight_stationary)
    check_shape(types.kind, M, N, K, cta_group=group, sparse=sparse, stationary=stationary)
    if (saturate := flag("sat_d", sat_d)) and types.kind.name != "i8":
        raise BrokenRule(f"sat_d needs d_dtype='int32', got {d_dtype!r}")
    bits = _instruction_bits(types, M, N, group, sparse, (trans_a, trans_b), (neg_a, neg_b))
    return _store(desc, bits | saturate << 3)


@intrinsic("tcgen05.encode_instr_descriptor_block_scaled")
def encode_instr_descriptor_block_scaled(
    desc: Expr,
    *,
    d_dtype: str,
    a_dtype: str,
    b_dtype: str,
    sfa_dtype: str,
    sfb_dtype: str,
    sfa_tmem_addr: Expr,
    sfb_tmem_addr: Expr,
    M: int,
    N: int,
    K: int,
    trans_a: bool,
    trans_b: bool,
    n_cta_groups: CtaGroup = 1,
    neg_a: bool = False,
    neg_b: bool = False,
    is_sparse: bool = False,
) -> Code:
    """Write to ``desc``, a uint32, the descriptor of one block-scaled MMA.

    It selects the first scale in each word at the two addresses, which the descriptor does not
    otherwise hold. ``T.cuda.runtime_instr_desc`` selects another.

    Examples
    --------
    >>> T.ptx.tcgen05.encode_instr_descriptor_block_scaled(
    ...     idesc.data, d_dtype="float32", a_dtype="float8_e4m3fn", b_dtype="float8_e4m3fn",
    ...     sfa_dtype="float8_e8m0fnu", sfb_dtype="float8_e8m0fnu", sfa_tmem_addr=sfa,
    ...     sfb_tmem_addr=sfb, M=128, N=128, K=32, trans_a=False, trans_b=False,
    ... )
    """
    types = Types.parse(d_dtype, a_dtype, b_dtype, (sfa_dtype, sfb_dtype))
    tmem_address("sfa_tmem_addr", sfa_tmem_addr)
    tmem_address("sfb_tmem_addr", sfb_tmem_addr)
    group, sparse = choice("n_cta_groups", n_cta_groups, (1, 2)), flag("is_sparse", is_sparse)
    check_shape(types.kind, M, N, K, cta_group=group, sparse=sparse)
    return _store(
        desc, _instruction_bits(types, M, N, group, sparse, (trans_a, trans_b), (neg_a, neg_b))
    )
