"""What TMA does only on Blackwell, when its work completes, and what it refuses.

The H100's recording covers the rest.
"""

import ctypes

import numpy as np
import pytest

from support.tmem_rig import HEADER
from tirx_sync import SyncError, SyncWarning, sim
from tirx_sync.sim.tensor_map import encode_for_tvm

SIGNAL = "mbarrier::complete_tx::bytes"
LOAD = f"cp.async.bulk.tensor.2d.shared::cluster.global.{SIGNAL}"
STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"
DRAIN = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
TILE = 2048


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(1, 256, shape).astype(dtype)


def wait(size):
    return f"""mbarrier.arrive.expect_tx.shared.b64 _, [%bar], {size}; {{
        again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 %p, [%bar], 0;
        @!%p bra again; }}"""


def run(body, tensor_map=bytes(128), *, tiles=None, data=None, ctas=1, machine=None, **options):
    """One thread in each CTA runs ``body`` on its tile of shared memory. Returns the tiles."""
    tiles = np.zeros((ctas, TILE), np.uint8) if tiles is None else tiles
    meet = "barrier.cluster.arrive; barrier.cluster.wait;"

    def each_word(code):
        return f"""{{ mov.u32 %i, 0; next: add.u32 %to, %tile, %i; mad.wide.u32 %at, %i, 1, %own;
            {code} add.u32 %i, %i, 4; setp.lt.u32 %p, %i, {TILE}; @%p bra next; }}"""

    ptx = f"""{HEADER.format(arch="sm_100a")}
.visible .entry kernel(.param .align 64 .b8 map[128], .param .u64 tiles, .param .u64 data) {{
.shared .align 1024 .b8 tile[{TILE}];
.shared .align 8 .b64 bar;
.reg .b64 %map, %own, %data, %at; .reg .b32 %i, %to, %word, %tile, %bar, %rank;
.reg .b16 %mask; .reg .pred %p;
mov.u64 %map, map; cvta.param.u64 %map, %map; ld.param.u64 %data, [data];
mov.u32 %tile, tile; mov.u32 %bar, bar; mov.u32 %rank, %ctaid.x;
ld.param.u64 %own, [tiles]; mad.wide.u32 %own, %rank, {TILE}, %own;
{each_word("ld.global.b32 %word, [%at]; st.shared.b32 [%to], %word;")}
mbarrier.init.shared.b64 [%bar], 1; fence.mbarrier_init.release.cluster; fence.proxy.async;
{meet} {body} {meet}
{each_word("ld.shared.b32 %word, [%to]; st.global.b32 [%at], %word;")}
}}"""
    machine = machine or sim.Machine(**options)
    machine.launch_ptx(ptx, tensor_map, tiles, data, grid=ctas, block=1, cluster=ctas)
    machine.synchronize()
    return tiles


def test_gather4_loads_four_rows_and_fills_those_outside():
    a = noise(10, 64)
    body = f"{LOAD}.tile::gather4 [%tile], [%map, {{16, 7, -1, 2, 10}}], [%bar]; {wait(128)}"
    rows = run(body, sim.TensorMap(a, (1, 32)))[0, :128].reshape(4, 32)
    np.testing.assert_array_equal(rows, a[[7, 0, 2, 0], 16:48] * [[1], [0], [1], [0]])


def test_scatter4_stores_four_rows():
    a, tiles = noise(10, 64), noise(1, TILE)
    expected = a.copy()
    expected[[9, 0, 4], 32:] = tiles[0, :96].reshape(3, 32)
    body = f"{STORE}.tile::scatter4 [%map, {{32, 9, 0, 4, 11}}], [%tile]; {DRAIN}"
    run(body, sim.TensorMap(a, (1, 32)), tiles=tiles)
    np.testing.assert_array_equal(a, expected)


@pytest.mark.parametrize(
    ("atom", "lines"),
    [(32, ["01234567", "23016745", "45670123", "67452301"]), (64, ["01234567", "45670123"] * 2)],
)
def test_swizzles_with_wide_atoms_follow_the_isas_tables(atom, lines):
    a = noise(4, 8, 16)
    tensor_map = sim.TensorMap(a, (4, 128), shape=(4, 128), swizzle=128, swizzle_atom=atom)
    tile = run(f"{LOAD} [%tile], [%map, {{0, 0}}], [%bar]; {wait(512)}", tensor_map)
    expected = [row[list(map(int, line))] for row, line in zip(a, lines, strict=True)]
    np.testing.assert_array_equal(tile[0, :512].reshape(a.shape), expected)


@pytest.mark.parametrize(
    ("dtype", "used", "pitch"), [("b4x16", 8, 8), ("b4x16_p64", 8, 16), ("b6x16_p32", 12, 16)]
)
def test_packed_types_are_padded_and_count_only_their_own_bytes(dtype, used, pitch):
    a = noise(4, 16 * used)
    body = f"{LOAD} [%tile], [%map, {{128, 1}}], [%bar]; {wait(3 * 8 * used)}"
    groups = run(body, sim.TensorMap(a, (3, 128), dtype=dtype))[0, : 24 * pitch].reshape(24, pitch)
    np.testing.assert_array_equal(groups[:, :used].reshape(3, -1), a[1:, 8 * used :])


def test_a_store_of_6_bit_elements_drops_their_padding():
    a, tiles = noise(2, 96), noise(1, TILE)
    body = f"{STORE} [%map, {{0, 0}}], [%tile]; {DRAIN}"
    run(body, sim.TensorMap(a, (2, 128), dtype="b6x16_p32"), tiles=tiles)
    digits = np.unpackbits(tiles[0, :256, None], axis=1, count=6, bitorder="little")
    np.testing.assert_array_equal(a.ravel(), np.packbits(digits, bitorder="little"))


def test_a_multicast_to_pairs_signals_the_cta_of_the_barriers_parity():
    """Ranks 0 and 1 each send a row to their like in both pairs. The even ranks count both."""
    a = noise(2, 128)
    body = f"""setp.lt.u32 %p, %rank, 2; shl.b32 %i, 5, %rank; cvt.u16.u32 %mask, %i;
        and.b32 %to, %bar, 0xFEFFFFFF;
        @%p {LOAD}.multicast::cluster.cta_group::2 [%tile], [%map, {{0, %rank}}], [%to], %mask;
        setp.ne.u32 %p, %to, %bar; @%p bra odd; {wait(256)} odd:"""
    tiles = run(body, sim.TensorMap(a, (1, 128)), ctas=4)
    np.testing.assert_array_equal(tiles[:, :128], a[[0, 1, 0, 1]])


def test_the_first_half_of_a_map_is_all_of_it():
    a = noise(2, 64)
    machine = sim.Machine()
    encoded = sim.TensorMap(a, (2, 64)).encode(machine.address(a))
    body = f"{LOAD} [%tile], [%map, {{0, 0}}], [%bar]; {wait(128)}"
    tiles = run(body, encoded[:64] + b"\xff" * 64, machine=machine)
    np.testing.assert_array_equal(tiles[0, :128], a.ravel())


def test_cp_mask_picks_bytes_of_every_16():
    data, tiles = noise(64), noise(1, TILE)
    expected = np.where(np.isin(np.arange(64) % 16, [0, 1, 15]), tiles[0, :64], data)
    copy = "cp.async.bulk.global.shared::cta.bulk_group.cp_mask [%data], [%tile], 64, %mask;"
    run(f"mov.b16 %mask, 0x8003; {copy} {DRAIN}", tiles=tiles, data=data)
    np.testing.assert_array_equal(data, expected)


def test_st_bulk_zeroes_a_range():
    tiles = noise(1, TILE)
    expected = tiles.copy()
    expected[0, 8:48] = 0
    np.testing.assert_array_equal(
        run("st.bulk.shared::cta [%tile+8], 40, 0;", tiles=tiles), expected
    )


def test_asynchronous_releases_to_global_memory_land():
    data = np.array([1, 2], np.uint32)
    body = "st.async.release.gpu.global.u32 [%data], 7;"
    run(body + "red.async.release.gpu.global.add.u32 [%data+4], 5;", data=data)
    assert data.tolist() == [7, 7]


def test_prefetches_move_nothing():
    a = noise(4, 64)
    body = "cp.async.bulk.prefetch.tensor.2d.L2.global [%map, {0, 0}];"
    body += "cp.async.bulk.prefetch.L2.global [%data], 64;"
    assert not run(body, sim.TensorMap(a, (4, 64)), data=a).any()


@pytest.mark.filterwarnings("ignore::tirx_sync.SyncWarning")
@pytest.mark.parametrize(
    ("start", "finish"),
    [
        (f"{LOAD} [%tile], [%map, {{0, 0}}], [%bar];", wait(16)),
        (f"cp.async.bulk.shared::cta.global.{SIGNAL} [%tile], [%data], 16, [%bar];", wait(16)),
        ("cp.async.cg.shared.global [%tile], [%data], 16;", "cp.async.wait_all;"),
    ],
)
def test_a_read_before_the_wait_can_miss_the_data(start, finish):
    a, peek = noise(1, 16), "ld.shared.b32 %word, [%tile]; st.shared.b32 [%tile+16], %word;"

    def seen(*steps):
        options = {"tensor_map": sim.TensorMap(a, (1, 16)), "data": a, "strict": False}
        return {run(" ".join(steps), **options, seed=seed)[0, 16] for seed in range(8)}

    assert 0 in seen(start, peek, finish)
    assert seen(start, finish, peek) == {a[0, 0]}


@pytest.mark.parametrize("seed", range(4))
def test_the_source_of_a_store_is_free_after_a_read_wait(seed):
    a, tiles = noise(1, 16), noise(1, TILE)
    expected = tiles[:, :16].copy()
    body = f"""{STORE} [%map, {{0, 0}}], [%tile]; cp.async.bulk.commit_group;
        cp.async.bulk.wait_group.read 0; st.shared.b32 [%tile], 0;"""
    run(body, sim.TensorMap(a, (1, 16)), tiles=tiles, seed=seed)
    np.testing.assert_array_equal(a, expected)


@pytest.mark.parametrize("size", [52, 64])
def test_a_store_past_a_ragged_edge_warns_and_stays_in_the_buffer(size):
    spare, tiles = np.zeros(64, np.uint8), noise(1, TILE)
    buffer = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(spare.ctypes.data))
    rows = np.ndarray((2, 20), np.uint8, buffer, strides=(32, 1))
    body = f"{STORE} [%map, {{0, 0}}], [%tile]; {DRAIN}"
    with pytest.warns(SyncWarning, match="the 12 bytes after each row"):
        run(body, sim.TensorMap(rows, (2, 32)), tiles=tiles)
    np.testing.assert_array_equal(spare, [*tiles[0, :size], *[0] * (64 - size)])


def test_a_swizzled_box_off_its_boundary_is_a_warning():
    body = f"{LOAD} [%tile+256], [%map, {{0, 0}}], [%bar]; {wait(1024)}"
    with pytest.warns(SyncWarning, match="256 bytes into its 128-byte swizzle"):
        run(body, sim.TensorMap(noise(8, 128), (8, 128), swizzle=128))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"{LOAD} [%tile+16], [%map, {{0, 0}}], [%bar];", "multiple of 128 bytes"),
        (f"{LOAD} [%tile], [%map, {{4, 0}}], [%bar];", "innermost coordinate, 4"),
        (f"{LOAD} [%tile+1920], [%map, {{0, 0}}], [%bar]; {wait(256)}", "out-of-bounds"),
        (f"{LOAD} [%tile], [%map, {{0, 0}}], [%bar]; {wait(272)}", "deadlock"),
        (f"{LOAD} [%tile], [%own, {{0, 0}}], [%bar];", "does not hold a tensor map"),
        (f"{LOAD.replace('2d', '1d')} [%tile], [%map, {{0}}], [%bar];", "2 dimensions, not 1"),
        (f"{LOAD}.im2col [%tile], [%map, {{0, 0}}], [%bar];", "at least 3 dimensions"),
        (f"{LOAD}.im2col::w [%tile], [%map, {{0, 0}}], [%bar];", r"\.im2col::w is not modelled"),
        (f"{LOAD}.tile::gather4 [%tile], [%map, {{0, 1, 2, 3, 4}}], [%bar];", "box of one row"),
        (f"{LOAD}.multicast::cluster [%tile], [%map, {{0, 0}}], [%bar], 2;", "mask 0x2"),
        (f"{STORE} [%map, {{0, -1}}], [%tile];", "coordinate -1"),
        (f"{STORE.replace('cp.', 'cp.reduce.')}.add [%map, {{0, 0}}], [%tile];", "map of u8"),
        ("cp.async.bulk.global.shared::cta.bulk_group [%own], [%tile], 24;", "multiple of 16"),
        ("tensormap.replace.tile.box_dim.b1024.b32 [%own], 0, 257;", "257 is too large"),
        ("cp.async.ca.shared.global [%tile], [%own], 4, 8;", "source size, 8"),
    ],
)
def test_misuse_stops_the_run(body, message):
    spare = np.zeros(TILE + 64, np.uint8)
    tiles = spare[-spare.ctypes.data % 64 :][:TILE]
    with pytest.raises(SyncError, match=message):
        run(body, sim.TensorMap(noise(8, 64), (4, 64)), tiles=tiles, strict=False)


def test_the_barrier_must_be_where_the_data_goes():
    body = f"xor.b32 %to, %bar, 0x1000000; {LOAD} [%tile], [%map, {{0, 0}}], [%to];"
    with pytest.raises(SyncError, match="but the mbarrier is in"):
        run(body, sim.TensorMap(noise(8, 64), (4, 64)), ctas=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"box": (4,)}, "2 box sizes, not 1"),
        ({"box": (257, 16)}, "from 1 to 256, not 257"),
        ({"box": (4, 24)}, "24 bytes, not a multiple of 16"),
        ({"swizzle": 32}, "more than the swizzle's 32"),
        ({"swizzle": 64, "swizzle_atom": 32}, "no swizzle of 64 bytes with atoms of 32"),
        ({"strides": (72,)}, "multiple of 16, not 72"),
        ({"fill": "nan"}, "uint8 has no NaN"),
        ({"dtype": "complex64"}, "not complex64"),
        ({"dtype": "b4x16_p64"}, "box size of 128"),
        ({"steps": (1, 2)}, "innermost step must be 1, not 2"),
        ({"dtype": "b4x16", "shape": (8, 127), "strides": (64,)}, "even innermost size, not 127"),
        (
            {"dtype": "b4x16_p64", "box": (4, 128), "swizzle": 128, "swizzle_atom": 64},
            "cannot have swizzle atoms of 64",
        ),
        ({"dtype": "uint32", "box": (229, 256)}, "234496 bytes, more than an SM's"),
        ({"interleave": 8}, "0, 16 or 32, not 8"),
        ({"interleave": 16}, r"slices of 16 bytes, and its shape is \(8, 64\)"),
        ({"interleave": 32, "shape": (2, 2, 4), "box": (1, 1, 16)}, "need a swizzle of 32, not 0"),
        ({"im2col": ((0,), (0,))}, "3 to 5 dimensions, not 2"),
        ({"im2col": ((0, 0), (0, 0)), "shape": (2, 4, 64)}, "1 lower corner offsets, not 2"),
    ],
)
def test_a_map_that_the_driver_would_reject_is_rejected(options, message):
    with pytest.raises(SyncError, match=message):
        run("", sim.TensorMap(noise(8, 64), **{"box": (4, 64)} | options))


@pytest.mark.parametrize(
    ("dtype", "modes", "message"),
    [
        ("float32", (0, 0, 0, 0, 11), None),
        ("uint8", (0, 0, 0, 0, 13), None),
        ("float4_e2m1fn", (0, 0, 0, 0, 13), None),
        ("float16", (1, 0, 3, 1), None),
        ("float16", (0, 0, 0, 0, 11), "only float32 can be forced to tfloat32, not float16"),
        ("float16", (0, 0, 0, 0, 13), "float4_e2m1fn can be forced to b4x16, not float16"),
        ("float16", (0, 0, 0, 0, 7), "tfloat32 or a packed one, not float32"),
        ("float16", (0, 0, 0, 0, -2), "no data type -2"),
        ("float16", (3, 0, 0, 0), "no interleave mode 3"),
        ("float16", (0, 7, 0, 0), "no swizzle mode 7"),
        ("float16", (0, 0, 4, 0), "no L2 promotion mode 4"),
        ("float16", (0, 0, 0, 2), "no fill mode 2"),
    ],
)
def test_tvms_encoder_checks_its_modes_and_forced_type(dtype, modes, message):
    out = np.zeros(128, np.uint8)
    geometry = (64, 2, 2), (1024, 2048), (32, 1, 1), (1, 1, 1), modes
    args = ctypes.c_void_p(out.ctypes.data), dtype, 3, ctypes.c_void_p(4096), *sum(geometry, ())
    if message:
        with pytest.raises(SyncError, match=message):
            encode_for_tvm(*args)
    else:
        encode_for_tvm(*args)
    assert out.any() == (message is None)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("element_stride.b1024.b32 [%own], 0, 2", "innermost traversal stride must be 1, not 2"),
        ("fill_mode.b1024.b32 [%own], 1", "only a tensor of floats"),
        ("elemtype.b1024.b32 [%own], 14", "innermost box size of 128"),
        ("interleave_layout.b1024.b32 [%own], 1", "at least 3 dimensions"),
    ],
)
def test_a_map_that_a_kernel_edits_is_checked_when_used(edit, message):
    machine, a = sim.Machine(), noise(8, 64)
    spare = np.zeros(TILE + 64, np.uint8)
    tiles = spare[-spare.ctypes.data % 64 :][:TILE]
    tiles[:128] = list(sim.TensorMap(a, (4, 64)).encode(machine.address(a)))
    body = f"tensormap.replace.tile.{edit}; {LOAD} [%tile], [%own, {{0, 0}}], [%bar];"
    with pytest.raises(SyncError, match=message):
        run(body, tiles=tiles, machine=machine)


def test_im2col_gathers_one_tap_of_a_padded_convolution():
    images = noise(2, 4, 5, 16)
    tensor_map = sim.TensorMap(images, (40, 16), im2col=((-1, -1), (-1, -1)))
    body = f"{LOAD.replace('2d', '4d')}.im2col [%tile], [%map, {{0, -1, -1, 0}}], [%bar], {{2, 0}};"
    expected = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])[:, 0:4, 2:7]
    assert run(body + wait(640), tensor_map)[0, :640].tolist() == expected.ravel().tolist()
    with pytest.raises(SyncError, match="offset is at most 255, not 256"):
        run(body.replace("{2, 0}", "{256, 0}"), tensor_map)


def test_an_interleaved_copy_moves_one_slice_of_each_pixel():
    images = noise(2, 3, 4, 20, 8, dtype=np.uint16)
    tensor_map = sim.TensorMap(images, (2, 1, 3, 8), interleave=16)
    body = f"{LOAD.replace('2d', '4d')} [%tile], [%map, {{5, 1, 2, 0}}], [%bar]; {wait(768)}"
    assert run(body, tensor_map)[0, :768].tobytes() == images[:, 2, 1:4, 5:13].tobytes()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"box": np.uint8([1, 255, 240])}, "the box is 244800 bytes"),
        ({"box": (1, 8.0, 32)}, "box must be a sequence of integers"),
        ({"box": 32}, "box must be a sequence of integers, not 32"),
        ({"box": (4, 8), "im2col": ((0,),)}, r"im2col must be \(lower, upper\)"),
        ({"box": (4, 8), "im2col": (0, 0)}, "an im2col corner must be a sequence"),
        ({"box": (1, 8, 32), "strides": np.array([1024, 24])}, "multiple of 16, not 24"),
    ],
)
def test_a_maps_numbers_are_integers_of_any_type_and_nothing_else(fields, message):
    with pytest.raises(SyncError, match=message):
        sim.TensorMap(np.zeros((1, 256, 256), np.float32), **fields).encode(4096)
