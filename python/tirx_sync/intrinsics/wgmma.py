"""``T.ptx.wgmma``: Hopper's asynchronous MMA. All four warps of a warpgroup make each call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import tvm
from tvm import tirx

from ..arch import WGMMA
from ..compiler import stock
from ..compiler.expansion import C_OPERANDS, BrokenRule, Code, Expr, Helper, call_helper, ptx
from ..compiler.operands import (
    choice,
    condition,
    dtype_of,
    flag,
    integer,
    registers,
    show,
    values,
)
from ..compiler.registry import intrinsic
from .cp_async import pending_groups
from .descriptors import matrix_operands
from .mma_kinds import DTYPE_ALIASES
from .tcgen05 import descriptor


class _Input(NamedTuple):
    name: str
    k: int
    outputs: tuple[str, ...]


_INPUTS = {
    "float16": _Input("f16", 16, ("float32", "float16")),
    "bfloat16": _Input("bf16", 16, ("float32",)),
    "tf32": _Input("tf32", 8, ("float32",)),
    "float8_e4m3fn": _Input("e4m3", 32, ("float32", "float16")),
    "float8_e5m2": _Input("e5m2", 32, ("float32", "float16")),
    "int8": _Input("s8", 32, ("int32",)),
    "uint8": _Input("u8", 32, ("int32",)),
}
_OUTPUTS = {"float32": "f32", "float16": "f16", "int32": "s32"}
_INTEGER_WIDTHS = (8, 16, 24, *range(32, 257, 16))
_A_REGISTERS = 4


def _words(name: str, part: Expr, *, written: bool, dtypes: Sequence[str] = ()) -> list[Expr]:
    """One argument as 32-bit registers, which are float32 if it is and otherwise uint32."""
    is_element = isinstance(part, tvm.ir.TensorLoad) and part.source.scope() == "local"
    if is_element and dtype_of(part) in ("float32", "uint32"):  # Of a buffer of any layout.
        dtype, words = str(dtype_of(part)), [part]
    else:
        data = registers(name, part) if written else values(name, part, None)
        if data.bits % 32:
            raise BrokenRule(f"{name} must fill whole 32-bit registers, got {data}")
        dtype, words = data.dtype, data.words("float32" if data.dtype == "float32" else "uint32")
    if dtypes and dtype not in dtypes:
        raise BrokenRule(f"{name} must be {dtypes[0]}, like out_dtype, got {show(part)}")
    return words


def _scale(name: str, scale: float) -> int:
    whole = int(scale) if isinstance(scale, float) and scale.is_integer() else scale
    return int(choice(name, whole, (1, -1)))


def _mma(
    a: list[Expr],
    b: Expr,
    accums: Sequence[Expr],
    shape: tuple[int, int, int],
    dtypes: tuple[str, str],
    trans: dict[str, bool],
    scales: tuple[float, float, Expr],
) -> Code:
    """``a`` is one descriptor or four registers. ``trans`` has the operands in shared memory."""
    given = DTYPE_ALIASES.get(dtypes[0], dtypes[0]) if isinstance(dtypes[0], str) else dtypes[0]
    inputs = _INPUTS[choice("in_dtype", given, _INPUTS)]
    output = choice(f"out_dtype for {given} inputs", dtypes[1], inputs.outputs)
    m = choice("M", shape[0], (64,), "mma-shape")
    k = choice(f"K for {given} inputs", shape[2], (inputs.k,), "mma-shape")
    widths = _INTEGER_WIDTHS if output == "int32" else range(8, 257, 8)
    integer(f"N for {given} inputs", shape[1], "int32", widths, "mma-shape")
    n = choice("N", shape[1], widths, "mma-shape")  # It must also be a constant.

    held = (output,) if output == "float32" else (output, "uint32")
    d = [
        word
        for part in accums
        for word in _words("an accumulator", part, written=True, dtypes=held)
    ]
    if len(d) != (count := n // 4 if output == "float16" else n // 2):
        raise BrokenRule(f"N={n} takes {count} registers of {output} accumulators, got {len(d)}")

    signs = [_scale("scaleA", scales[0]), _scale("scaleB", scales[1])]
    if output == "int32" and -1 in signs:
        raise BrokenRule(f"a scale of -1 needs a float dtype, got {given}")
    transposes = [int(flag(name, value)) for name, value in trans.items()]
    if inputs.k != 16 and any(transposes):
        raise BrokenRule(f"only float16 and bfloat16 can be transposed, got {given}")
    types = f"{_OUTPUTS[output]}.{inputs.name}.{inputs.name}"
    return ptx(
        f"wgmma.mma_async.sync.aligned.m{m}n{n}k{k}.{types}",
        *(*d, *a, descriptor("descB", b), condition("scaleD", scales[2])),
        *signs * (output != "int32"),
        *transposes * (inputs.k == 16),
    )


@intrinsic("wgmma.mma_async.ss", needs=WGMMA)
def mma_ss(
    descA: Expr,
    descB: Expr,
    *accums: Expr,
    M: Literal[64],
    N: int,
    K: int,
    in_dtype: str,
    out_dtype: str,
    transA: bool,
    transB: bool,
    scaleA: float,
    scaleB: float,
    scaleD: Expr,
) -> Code:
    """Start ``D = A @ B.T``, plus ``D`` if ``scaleD``, with A and B in shared memory.

    ``accums`` are this thread's ``N / 2`` elements of D: a local buffer, slices or elements.
    ``transA`` and ``transB`` mark an operand as MN-major. ``scaleA`` and ``scaleB`` are 1 or -1.

    Examples
    --------
    >>> T.ptx.wgmma.fence()
    >>> T.ptx.wgmma.mma_async.ss(
    ...     a, b, acc, M=64, N=128, K=16, in_dtype="float16", out_dtype="float32",
    ...     transA=False, transB=False, scaleA=1, scaleB=1, scaleD=k > 0,
    ... )
    >>> T.ptx.wgmma.commit_group()
    >>> T.ptx.wgmma.wait_group(0)
    """
    a, trans = [descriptor("descA", descA)], {"transA": transA, "transB": transB}
    return _mma(a, descB, accums, (M, N, K), (in_dtype, out_dtype), trans, (scaleA, scaleB, scaleD))


@intrinsic("wgmma.mma_async.rs", needs=WGMMA)
def mma_rs(
    descB: Expr,
    *reg_list: Expr,
    M: Literal[64],
    N: int,
    K: int,
    in_dtype: str,
    out_dtype: str,
    transA: bool,
    transB: bool,
    scaleA: float,
    scaleB: float,
    scaleD: Expr,
) -> Code:
    """As ``ss``, with A in registers: ``reg_list`` is its four registers, then the accumulators.

    Examples
    --------
    >>> T.ptx.wgmma.mma_async.rs(
    ...     b, fragment, acc, M=64, N=128, K=16, in_dtype="float16", out_dtype="float32",
    ...     transA=False, transB=False, scaleA=1, scaleB=1, scaleD=True,
    ... )
    """
    if flag("transA", transA):
        raise BrokenRule("transA needs A in shared memory", fix="use wgmma.mma_async.ss")
    a: list[Expr] = []
    rest = list(reg_list)
    while rest and len(a) < _A_REGISTERS:
        a += _words("A", rest.pop(0), written=False)
    a = [tirx.reinterpret("uint32", word) if dtype_of(word) == "float32" else word for word in a]
    if len(a) != _A_REGISTERS:
        raise BrokenRule(f"reg_list must start with {_A_REGISTERS} registers of A, got {len(a)}")
    dtypes, scales = (in_dtype, out_dtype), (scaleA, scaleB, scaleD)
    return _mma(a, descB, rest, (M, N, K), dtypes, {"transB": transB}, scales)


@intrinsic("wgmma.fence", needs=WGMMA)
def fence() -> Code:
    """Order earlier accesses to registers before the MMAs that follow. The first needs it too.

    Examples
    --------
    >>> T.ptx.wgmma.fence()
    """
    return ptx("wgmma.fence.sync.aligned")


@intrinsic("wgmma.commit_group", needs=WGMMA)
def commit_group() -> Code:
    """Make one group of the warpgroup's MMAs that are in none yet.

    Examples
    --------
    >>> T.ptx.wgmma.commit_group()
    """
    return ptx("wgmma.commit_group.sync.aligned")


@intrinsic("wgmma.wait_group", needs=WGMMA)
def wait_group(n: int) -> Code:
    """Wait until at most the last ``n`` groups are pending.

    Examples
    --------
    >>> T.ptx.wgmma.wait_group(0)
    """
    return ptx("wgmma.wait_group.sync.aligned", pending_groups("n", n))


@intrinsic("wgmma.noop_barrier")
def noop_barrier(reg: Expr) -> Code:
    """Keep the compiler from moving an access to ``reg``, an element or a local buffer, past here.

    It is no instruction.

    Examples
    --------
    >>> T.ptx.wgmma.noop_barrier(acc)
    """
    words = _words("reg", reg, written=True)
    dtype = str(dtype_of(words[0]))
    name, (c_type, letter) = f"tirx_sync_pin_{dtype}", C_OPERANDS[dtype]
    source = (
        f"__forceinline__ __device__ void {name}({c_type}& reg) {{\n"
        f'  asm volatile("" : "+{letter}"(reg) :: "memory");\n}}\n'
    )
    return [call_helper(name, Helper(opcodes=()), word, source=source) for word in words]


@intrinsic("wgmma.encode_matrix_descriptor")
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
    ``swizzle`` is 0 for none, or 1, 2 or 3 for 32, 64 or 128 bytes.

    Examples
    --------
    >>> T.ptx.wgmma.encode_matrix_descriptor(T.address_of(a), A.ptr_to([stage, 0, 16]))
    """
    fields = ldo, sdo, swizzle
    return stock.encode_wgmma_descriptor(*matrix_operands(desc, addr, fields, trans, range(4)))
