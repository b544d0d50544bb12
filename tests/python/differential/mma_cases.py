"""Every form of mma.sync and mma.sp that an H100 has, in the shape of ``copy_cases``."""

import functools
import re

from .float_bits import bits_of, factors_and_sums, metadata
from .harness import expand

# How the exponents of A, B and C are spread. Each line runs in `_REPEAT` warps.
SPREADS = [
    ("near", "near", "near"),
    ("wide", "wide", "wide"),
    ("near", "near", "tiny"),
    ("tiny", "near", "tiny"),
    ("tiny", "tiny", "tiny"),
    ("tiny", "huge", "near"),
    ("huge", "near", "huge"),
    ("edges", "edges", "edges"),
    ("zeros", "near", "zeros"),
    ("zeros", "huge", "edges"),
    ("zeros", "edges", "near"),
    ("tiny", "tiny", "zeros"),
]
_REPEAT = 4
_DENSE = [
    "m16n8k<8|16>.row.col.<f16.f16.f16.f16|f32.f16.f16.f32|f32.bf16.bf16.f32>",
    "m16n8k<4|8>.row.col.f32.tf32.tf32.f32",
    "m16n8k<16|32>.row.col.f32.<e4m3|e5m2>.<e4m3|e5m2>.f32",
    "m16n8k<16|32>.row.col.f16.<e4m3|e5m2>.e4m3.f16",
    "<m8n8k4|m16n8k4|m16n8k8|m16n8k16>.row.col.f64.f64.f64.f64",
    "<m8n8k4|m16n8k8>.row.col.f64.f64.f64.f64.<rz|rm|rp>",
    "<m8n8k16|m16n8k16|m16n8k32>.row.col<|.satfinite>.s32.<s8.s8|u8.s8|u8.u8>.s32",
    "<m8n8k32|m16n8k32|m16n8k64>.row.col.s32.<s4.u4|s4.s4>.s32",
    "<m8n8k128|m16n8k128|m16n8k256>.row.col.s32.b1.b1.s32.<and|xor>.popc",
]
_SPARSE = [
    "m16n8k<16|32>.row.col.<f16.f16.f16.f16|f32.f16.f16.f32|f32.bf16.bf16.f32>",
    "m16n8k<8|16>.row.col.f32.tf32.tf32.f32",
    "m16n8k64.row.col.f32.<e4m3|e5m2>.<e4m3|e5m2>.f32",
    "m16n8k<32|64>.row.col<|.satfinite>.s32.<s8.s8|u8.s8>.s32",
    "m16n8k<64|128>.row.col<|.satfinite>.s32.<s4.u4|s4.s4>.s32",
]


def vector(name, count):
    return "{" + ", ".join(f"%{name}{i}" for i in range(count)) + "}"


def load_registers(name, count, width=4):
    """Each thread takes its own ``count`` registers from the parameter ``name``, at ``%at``."""
    lines = [
        f".reg .b{8 * width} %{name}<{count}>; ld.param.u64 %at, [{name}];",
        f"mad.wide.u32 %at, %thread, {count * width}, %at;",
        *(f"ld.global.b{8 * width} %{name}{i}, [%at+{i * width}];" for i in range(count)),
    ]
    return "\n".join(lines)


def store_registers(name, count, width=4):
    return "\n".join(f"st.global.b{8 * width} [%at+{i * width}], %{name}{i};" for i in range(count))


def kernel(parameters, *body, arch="sm_90a"):
    """``body`` has ``%block``, ``%thread`` of the grid, and ``%at`` for an address."""
    lines = "\n".join(body)
    return f""".version 8.8
.target {arch}
.address_size 64
.extern .shared .align 1024 .b8 tiles[];
.visible .entry multiply({", ".join(f".param .u64 {name}" for name in parameters)}) {{
.reg .b64 %at; .reg .b32 %block, %threads, %local, %thread;
mov.u32 %block, %ctaid.x; mov.u32 %threads, %ntid.x; mov.u32 %local, %tid.x;
mad.lo.u32 %thread, %block, %threads, %local;
{lines}
}}
"""


def _run(opcode, form, selector, run_ptx, _):
    m, n, k = map(int, re.match(r"m(\d+)n(\d+)k(\d+)", form).groups())
    kinds = [part for part in form.split(".")[1:] if part[-1].isdigit()][1:]
    stored_k = k if selector is None else k // 2
    sizes = [x * bits_of(kinds[i]) // 8 for i, x in enumerate((m * stored_k, k * n, m * n))]
    arrays = factors_and_sums(form, kinds, [size * _REPEAT for size in sizes], SPREADS)
    warps = len(SPREADS) * _REPEAT
    codes = metadata(form, 32 * warps, kinds[0], ordered="ordered" in opcode)
    width = 8 if kinds[0] == "f64" else 4
    counts = {name: size // 32 // width for name, size in zip("abc", sizes, strict=True)}
    operands = [vector(name, counts[name]) for name in "cabc"]
    operands += [] if selector is None else [f"%e0, {selector}"]
    ptx = kernel(
        "abce",
        load_registers("e", 1),
        *(load_registers(name, counts[name], width) for name in "abc"),
        f"{opcode}.sync.aligned.{form} {', '.join(operands)};",
        store_registers("c", counts["c"], width),
    )
    run_ptx(ptx, *arrays, codes, grid=warps, block=32)
    return arrays[2]


def _cases():
    for form in (form for pattern in _DENSE for form in expand(pattern)):
        yield f"mma.{form}", functools.partial(_run, "mma", form, None)
    for index, form in enumerate(form for pattern in _SPARSE for form in expand(pattern)):
        bits = bits_of(form.split(".")[-2])
        row_bits = bits * int(re.search(r"k(\d+)", form)[1])
        selectors = (1024 if bits > 8 else 512) // row_bits
        for turn, opcode in enumerate(["mma.sp", "mma.sp::ordered_metadata"]):
            selector = (index + turn) % selectors
            yield f"{opcode}.{form} {selector}", functools.partial(_run, opcode, form, selector)


CASES = dict(_cases())
