"""wmma: every shape, type and layout. A result has the loaded fragments as well as the product."""

import functools
import itertools
import re

import numpy as np

from .float_bits import bits_of, factors_and_sums
from .harness import expand
from .mma_cases import SPREADS, kernel, store_registers, vector

_FORMS = [
    "<m16n16k16|m8n32k16|m32n8k16>.<f16.f16|f32.f32|f32.f16|f16.f32|f32.bf16.bf16.f32>",
    "<m16n16k16|m8n32k16|m32n8k16>.<s32.s8.s8.s32|s32.u8.u8.s32.satfinite>",
    "m16n16k8.f32.tf32.tf32.f32",
    "m8n8k4.<|rz.|rm.|rp.>f64.f64.f64.f64",
    "m8n8k32.<s32.u4.u4.s32|s32.s4.s4.s32.satfinite>",
    "m8n8k128.<and|xor>.popc.s32.b1.b1.s32",
]
_PADDING = 32  # Bytes after each row or column.
_FRAGMENT_BYTES = 32


def _run(form, layouts, run_ptx, _):
    shape, *parts = form.split(".")
    m, n, k = map(int, re.findall(r"\d+", shape))
    types = [part for part in parts if part[-1].isdigit()]
    d, a, b, c = types if len(types) == 4 else (types[0], "f16", "f16", types[1])
    width = 8 if d == "f64" else 4
    lines, sizes, vectors = [], [], {}
    matrices = zip("abcd", (a, b, c, d), [(m, k), (k, n), (m, n), (m, n)], layouts, strict=True)
    for index, (name, kind, (rows, columns), layout) in enumerate(matrices):
        count = (
            8 if kind == "f16" and name in "ab" else rows * columns * bits_of(kind) // 256 // width
        )
        outer, inner = (rows, columns) if layout == "row" else (columns, rows)
        pitch = -(-inner * bits_of(kind) // 256) * 32 + _PADDING
        sizes.append(outer * pitch)
        vectors[name] = vector(name, count)
        stride = 8 * pitch // bits_of(kind)
        suffix = f"{name}.sync.aligned.{layout}.{shape}.global.{kind}"
        lines.append(f".reg .b{8 * width} %{name}<{count}>; ld.param.u64 %at, [{name}];")
        lines.append(f"mad.wide.u32 %at, %block, {sizes[-1]}, %at;")
        if name == "d":
            operation = [part for part in parts if part in ("and", "xor", "popc")]
            rest = [part for part in parts if part not in operation]
            opcode = ["wmma.mma", *operation, "sync.aligned", *layouts[:2], shape, *rest]
            lines.append(f"{'.'.join(opcode)} {', '.join(vectors[x] for x in 'dabc')};")
            lines.append(f"wmma.store.{suffix} [%at], {vectors[name]}, {stride};")
        else:
            lines.append(f"wmma.load.{suffix} {vectors[name]}, [%at], {stride};")
        lines.append(
            f"ld.param.u64 %at, [out]; mad.wide.u32 %at, %thread, {4 * _FRAGMENT_BYTES}, %at;"
        )
        lines.append(f"add.u64 %at, %at, {index * _FRAGMENT_BYTES};")
        lines.append(store_registers(name, count, width))
    product = np.zeros(len(SPREADS) * sizes[3], np.uint8)
    fragments = np.zeros(len(SPREADS) * 32 * 4 * _FRAGMENT_BYTES, np.uint8)
    arrays = *factors_and_sums(form, (a, b, c), sizes[:3], SPREADS), product, fragments
    run_ptx(kernel([*"abcd", "out"], *lines), *arrays, grid=len(SPREADS), block=32)
    return np.concatenate([product, fragments])


def _cases():
    for form, turn in itertools.product((f for x in _FORMS for f in expand(x)), range(2)):
        layouts = [["row", "col", "row", "col"], ["col", "row", "col", "row"]][turn]
        if re.search(r"\.[sub][41]\.", form):
            layouts[:2] = "row", "col"
        yield f"wmma.{form} {'.'.join(layouts)}", functools.partial(_run, form, layouts)


CASES = dict(_cases())
