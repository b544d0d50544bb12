"""Every modelled form of mma.sync, in the same shape as the cases of ``copy_cases``."""

import functools
import re

import numpy as np

from .float_bits import elements
from .harness import expand

# How the exponents of A, B and C are spread. Each line runs in `_REPEAT` warps.
_SPREADS = [
    ("near", "near", "near"),
    ("wide", "wide", "wide"),
    ("near", "near", "tiny"),
    ("tiny", "near", "tiny"),
    ("tiny", "tiny", "tiny"),
    ("tiny", "huge", "near"),
    ("huge", "near", "huge"),
    ("edges", "edges", "edges"),
]
_REPEAT = 4
_FORMS = [
    "m16n8k<8|16>.row.col.<f16.f16.f16.f16|f32.f16.f16.f32|f32.bf16.bf16.f32>",
    "m16n8k<4|8>.row.col.f32.tf32.tf32.f32",
    "m16n8k<16|32>.row.col.f32.<e4m3|e5m2>.<e4m3|e5m2>.f32",
    "m16n8k<16|32>.row.col.f16.<e4m3|e5m2>.e4m3.f16",
    "<m8n8k4|m16n8k4|m16n8k8|m16n8k16>.row.col.f64.f64.f64.f64",
    "<m8n8k16|m16n8k16|m16n8k32>.row.col<|.satfinite>.s32.<s8.s8|u8.s8|u8.u8>.s32",
    "<m8n8k32|m16n8k32|m16n8k64>.row.col.s32.<s4.u4|s4.s4>.s32",
    "<m8n8k128|m16n8k128|m16n8k256>.row.col.s32.b1.b1.s32.<and|xor>.popc",
]


def _bits(kind):
    return 8 if kind[0] == "e" else int(kind.lstrip("bfstu"))


def _kernel(form, counts, width):
    """``counts`` has the registers of A, B and C. D replaces C."""
    lines, vectors = [], []
    for name, count in zip("abc", counts, strict=True):
        lines.append(f".reg .b{8 * width} %{name}<{count}>; ld.param.u64 %at, [{name}];")
        lines.append(f"mad.wide.u32 %at, %thread, {count * width}, %at;")
        lines += [f"ld.global.b{8 * width} %{name}{i}, [%at+{i * width}];" for i in range(count)]
        vectors.append("{" + ", ".join(f"%{name}{i}" for i in range(count)) + "}")
    lines.append(f"mma.sync.aligned.{form} {', '.join([vectors[2], *vectors])};")
    lines += [f"st.global.b{8 * width} [%at+{i * width}], %c{i};" for i in range(counts[2])]
    body = "\n".join(lines)
    return f""".version 8.8
.target sm_90a
.address_size 64
.visible .entry multiply(.param .u64 a, .param .u64 b, .param .u64 c) {{
.reg .b64 %at; .reg .b32 %thread, %lane;
mov.u32 %thread, %ctaid.x; mov.u32 %lane, %tid.x; mad.lo.u32 %thread, %thread, 32, %lane;
{body}
}}
"""


def _run(form, run_ptx, _):
    m, n, k = map(int, re.match(r"m(\d+)n(\d+)k(\d+)", form).groups())
    kinds = [part for part in form.split(".")[1:] if part[-1].isdigit()][1:]
    sizes = [count * _bits(kinds[i]) // 8 for i, count in enumerate((m * k, k * n, m * n))]
    arrays = [
        np.concatenate(
            [elements(f"{form}{i}{row}", kind, size * _REPEAT, row[i]) for row in _SPREADS]
        )
        for i, (kind, size) in enumerate(zip(kinds, sizes, strict=True))
    ]
    if kinds[2] == "s32":  # Half of the accumulators start close enough to a limit to pass it.
        near_limit = arrays[2].view(np.uint32)[::2]
        near_limit[:] = (near_limit & 0xFFFF) + 0x7FFF8000
    width = 8 if kinds[0] == "f64" else 4
    ptx = _kernel(form, [size // 32 // width for size in sizes], width)
    run_ptx(ptx, *arrays, grid=len(_SPREADS) * _REPEAT, block=32)
    return arrays[2]


CASES = {
    f"mma.{form}": functools.partial(_run, form) for pattern in _FORMS for form in expand(pattern)
}
