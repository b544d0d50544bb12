"""Tensor maps have the bytes that NVIDIA's driver and ptxas give them."""

import ctypes
import json
from pathlib import Path

import numpy as np
import pytest

from support.tmem_rig import HEADER
from tirx_sync import sim
from tirx_sync.sim.tensor_map import encode_for_driver
from tirx_sync.toolchain import nvidia

RECORDING = Path(__file__).parents[1] / "differential" / "h200_tensor_maps.jsonl"
MAPS = [row for row in map(json.loads, RECORDING.read_text().splitlines()) if row[-1]]
# The driver takes these two, which its header rules out: a step along the row, and slices of 32
# bytes with no swizzle.
UNDOCUMENTED = [row for row in MAPS if (row[5][0] > 1 and not row[6][0]) or row[6][:2] == [2, 0]]
# The driver's numbers for types, as tensormap.replace spells them.
ELEMENT_TYPES = [0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 8, 11, 12]


def test_the_encoder_gives_the_drivers_128_bytes():
    assert len(MAPS) > 120 and len(UNDOCUMENTED) == 2
    for row in (row for row in MAPS if row not in UNDOCUMENTED):
        *arguments, recorded = row
        assert encode_for_driver(*arguments).hex() == recorded.ljust(256, "0"), arguments


def replace(*edits):
    """The bytes of a map of zeros after each edit, which is a field and its operands."""
    lines = [
        f"tensormap.replace.tile.{field}.global.b1024.b{64 if field in WIDE else 32} [%map], "
        f"{', '.join(map(str, operands))};"
        for field, *operands in edits
    ]
    ptx = f"""{HEADER.format(arch="sm_100a")} .visible .entry edit(.param .u64 map) {{
        .reg .b64 %map; ld.param.u64 %map, [map]; {" ".join(lines)} }}"""
    spare = np.zeros(256, np.uint8)
    out = spare[-spare.ctypes.data % 64 :][:128]
    sim.run_ptx(ptx, out, grid=1, block=1)
    return out.tobytes()


WIDE = ("global_address", "global_stride")


def test_replace_builds_the_drivers_map_from_zeros():
    for dtype, address, shape, strides, box, steps, modes, corners, recorded in MAPS:
        if corners or modes[2]:  # No instruction sets the im2col fields, or the L2 promotion.
            continue
        by_axis = zip(
            ("global_dim", "global_stride", "box_dim", "element_stride"),
            (shape, strides, box, steps),
            strict=True,
        )
        built = replace(
            ("global_address", address),
            ("rank", len(shape) - 1),
            ("elemtype", ELEMENT_TYPES[dtype]),
            ("interleave_layout", modes[0]),
            ("swizzle_mode", modes[1]),
            ("fill_mode", modes[3]),
            *((field, *each) for field, values in by_axis for each in enumerate(values)),
        )
        assert built[:64].hex() == recorded[:128]


@pytest.mark.parametrize(
    ("field", "value", "fields"),
    [
        ("elemtype", 13, {"dtype": "b4x16"}),
        ("elemtype", 14, {"dtype": "b4x16_p64"}),
        ("elemtype", 15, {"dtype": "b6x16_p32"}),
        ("swizzle_atomicity", 1, {"swizzle_atom": 32}),
        ("swizzle_atomicity", 3, {"swizzle_atom": 64}),
    ],
)
def test_blackwells_fields_are_where_ptxas_puts_them(field, value, fields):
    def modes(encoded):
        return ctypes.c_uint32.from_buffer_copy(encoded, 8).value

    def encoded(**fields):
        fields = {"dtype": "uint8", "shape": (128,), "swizzle": 128, **fields}
        return modes(sim.TensorMap(None, (128,), **fields).encode(4096))

    bits = modes(replace((field, value)))
    assert encoded(**fields) == encoded() | bits
    instruction = f"tensormap.replace.tile.{field}.global.b1024.b32 [%0], {value};"
    cuda = f'__global__ void edit(void* map) {{ asm volatile("{instruction}" :: "l"(map)); }}'
    sass = nvidia.disassemble(nvidia.compile_cubin(cuda, "sm_100a")[0])
    assert "+0x8]" in sass and f", {bits:#x}," in sass
