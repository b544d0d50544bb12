"""tcgen05.ld, st, cp and shift put each word where CUTLASS's copy traits say."""

import numpy as np
import pytest

from support.tmem_rig import Rig, layout
from tirx_sync import SyncError, SyncWarning, sim

# The registers of one repeat.
SHAPES = {"32x32b": 1, "16x32bx2": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4}
SPLIT = 200
LANE = 1 << 16


def words(shape, repeat):
    """The lane and the word of each register of each thread."""
    threads, values = {
        "32x32b": (((32,), (LANE,)), ((repeat,), (1,))),
        "16x32bx2": (((16, 2), (LANE, 0)), ((repeat,), (1,))),
        "16x64b": (((2, 2, 8), (8 * LANE, 1, LANE)), ((repeat,), (2,))),
        "16x128b": (((4, 8), (1, LANE)), ((2, repeat), (8 * LANE, 4))),
        "16x256b": (((4, 8), (2, LANE)), ((2, 2, repeat), (1, 8 * LANE, 8))),
    }[shape]
    return np.divmod(layout(*threads)[:, None] + layout(*values), LANE)


def access(shape, repeat, packed):
    """The operands of an access that is not at the origin, and the cells that it names."""
    first_lane, first_column = (0 if shape == "32x32b" else 16), 24
    lane, word = words(shape, repeat)
    lanes = (np.arange(0, 128, 32)[:, None, None] + first_lane + lane).reshape(128, -1)
    columns = np.tile(first_column + word * (2 if packed else 1), (4, 1))
    address = f"[%mine+{first_lane * LANE + first_column}]"
    if shape == "16x32bx2":
        columns[np.arange(128) % 32 >= 16] += SPLIT
        address += f", {SPLIT}"
    vector = "{" + ", ".join(f"%v{i}" for i in range(SHAPES[shape] * repeat)) + "}"
    return address, vector, lanes, columns


FORMS = [(s, r, False) for s, n in SHAPES.items() for r in (1, 128 // n)]
FORMS += [(shape, 4, True) for shape in SHAPES]


@pytest.mark.parametrize(("shape", "repeat", "packed"), FORMS)
def test_ld_gives_each_thread_its_fragment(run_sm100, shape, repeat, packed):
    rig = Rig(run_sm100)
    address, vector, lanes, columns = access(shape, repeat, packed)
    expected = rig.tmem[0, lanes, columns]
    if packed:
        expected = expected & 0xFFFF | rig.tmem[0, lanes, columns + 1] << 16
    pack = ".pack::16b" * packed
    rig.run(f"tcgen05.ld.sync.aligned.{shape}.x{repeat}{pack}.b32 {vector}, {address};")
    np.testing.assert_array_equal(rig.registers[0, :, : expected.shape[1]], expected)


@pytest.mark.parametrize(("shape", "repeat", "packed"), FORMS)
def test_st_writes_its_cells_and_no_others(run_sm100, shape, repeat, packed):
    rig = Rig(run_sm100)
    address, vector, lanes, columns = access(shape, repeat, packed)
    expected, values = rig.tmem[0].copy(), rig.registers[0, :, : lanes.shape[1]]
    expected[lanes, columns] = values
    if packed:
        expected[lanes, columns + 1] = values >> 16
    unpack = ".unpack::16b" * packed
    rig.run(f"tcgen05.st.sync.aligned.{shape}.x{repeat}{unpack}.b32 {address}, {vector};")
    defined = 0xFFFF if packed else 0xFFFFFFFF
    np.testing.assert_array_equal(rig.tmem[0] & defined, expected & defined)


@pytest.mark.parametrize(
    ("form", "dtype", "reduce"),
    [
        ("max.u32", np.uint32, np.maximum.reduce),
        ("min.s32", np.int32, np.minimum.reduce),
        ("max.f32", np.float32, np.fmax.reduce),
        ("min.abs.NaN.f32", np.float32, lambda x: np.minimum.reduce(np.abs(x))),
    ],
)
def test_ld_red_reduces_what_each_thread_loads(form, dtype, reduce):
    rig = Rig(sim.run_ptx, arch="sm_103a")
    rig.tmem[0, :, :8] = rig.rng.standard_normal((128, 8), np.float32).view(np.uint32)
    rig.tmem[0, ::5, 3] = 0x7FFFFFFF
    vector = access("32x32b", 8, False)[1]
    rig.run(f"tcgen05.ld.red.sync.aligned.32x32b.x8.{form} {vector}, %v8, [%mine];")
    expected = reduce(rig.tmem[0, :, :8].view(dtype).T)
    np.testing.assert_array_equal(rig.registers[0, :, 8].view(dtype), expected)


def load_at(address):
    return f"{address} tcgen05.ld.sync.aligned.32x32b.x2.b32 {{%v0, %v1}}, [%to];"


@pytest.mark.parametrize(
    ("address", "rule", "message"),
    [
        (f"xor.b32 %to, %mine, {64 * LANE};", "tmem-lane", "the quarter of warp"),
        (f"add.u32 %to, %mine, {16 * LANE};", "tmem-lane", "the quarter of warp"),
        ("add.u32 %to, %mine, 511;", "out-of-bounds", "columns 511 to 512"),
        ("add.u32 %to, %mine, %thread;", "tmem-divergent-operand", "same in all lanes"),
    ],
)
def test_a_bad_address_stops_the_run(address, rule, message):
    with pytest.raises(SyncError, match=message) as error:
        Rig(sim.run_ptx).run(load_at(address), strict=False)
    assert rule in [finding.rule for finding in error.value.findings]


def test_an_address_that_omits_the_quarter_is_a_warning_and_the_run_goes_on():
    rig = Rig(sim.run_ptx)
    with pytest.warns(SyncWarning, match="lanes 0 to 31 are outside"):
        rig.run(load_at("mov.u32 %to, %tmem;"), strict=True)
    rig = Rig(sim.run_ptx)
    with pytest.warns(SyncWarning, match="tmem-lane"):
        rig.run(load_at("mov.u32 %to, %tmem;"), strict=False)
    np.testing.assert_array_equal(rig.registers[0, :, :2], rig.tmem[0, :, :2])


@pytest.mark.parametrize("ctas", [1, 2])
@pytest.mark.parametrize(
    ("shape", "span", "lanes"),
    [
        ("128x256b", 16, ((128,), (1,))),
        ("128x256b", 128, ((128,), (1,))),
        ("128x128b", 32, ((128,), (1,))),
        ("4x256b", 64, ((4,), (32,))),
        ("64x128b.warpx2::02_13", 16, ((64, 2), (1, 64))),
        ("64x128b.warpx2::01_23", 64, ((32, 2, 2), (1, 64, 32))),
        ("32x128b.warpx4", 16, ((32, 4), (1, 32))),
    ],
)
def test_cp_sends_each_row_to_its_lanes(run_sm100, ctas, shape, span, lanes):
    rig = Rig(run_sm100, ctas)
    count, bits = map(int, shape.partition("b")[0].split("x"))
    rows = rig.rng.integers(0, 256, (ctas, count, bits // 8), np.uint8)
    expected, lanes = rig.tmem.copy(), layout(*lanes)
    expected[:, lanes, 8 : 8 + bits // 32] = np.tile(rows.view(np.uint32), (len(lanes) // count, 1))
    source = rig.place(2048, rows, span=span)
    rig.issue(f"tcgen05.cp.cta_group::{ctas}.{shape} [%tmem+8], %a;", source)
    np.testing.assert_array_equal(rig.tmem, expected)


@pytest.mark.parametrize(("source", "bits", "shift"), [("b4x16_p64", 4, 2), ("b6x16_p32", 6, 0)])
def test_cp_gives_narrow_floats_a_byte_each(run_sm100, source, bits, shift):
    rig = Rig(run_sm100)
    rows = rig.rng.integers(0, 256, (1, 128, 16), np.uint8)
    digits = np.unpackbits(rows[0], axis=1, bitorder="little")[:, : 16 * bits]
    expected = digits.reshape(128, 16, bits) @ (1 << shift + np.arange(bits))
    rig.issue(f"tcgen05.cp.cta_group::1.128x128b.b8x16.{source} [%tmem], %a;", rig.place(0, rows))
    np.testing.assert_array_equal(rig.tmem[0].view(np.uint8)[:, :16], expected)


@pytest.mark.parametrize("ctas", [1, 2])
def test_shift_moves_eight_columns_one_lane_within_each_quarter(run_sm100, ctas):
    rig = Rig(run_sm100, ctas)
    expected = rig.tmem.copy()
    quarters = expected.reshape(ctas, 4, 32, -1)
    quarters[:, :, :31, 16:24] = quarters[:, :, 1:, 16:24].copy()
    rig.issue(f"tcgen05.shift.cta_group::{ctas}.down [%tmem+16];")
    np.testing.assert_array_equal(rig.tmem, expected)


def test_a_swizzle_follows_the_address_and_warns_of_a_tile_off_its_boundary():
    rig = Rig(sim.run_ptx)
    rows = rig.rng.integers(0, 256, (1, 128, 32), np.uint8)
    with pytest.warns(SyncWarning, match="512 bytes into its 128-byte swizzle"):
        rig.issue("tcgen05.cp.cta_group::1.128x256b [%tmem], %a;", rig.place(512, rows, span=128))
    np.testing.assert_array_equal(rig.tmem[:, :, :8], rows.view(np.uint32))
