"""tcgen05.mma gives NumPy's answer in every kind and layout, and changes nothing else."""

import numpy as np
import pytest

from support import mma_problem
from support.mma_problem import Problem
from tirx_sync import SyncError, sim

BF16 = {"a": "bf16", "b": "bf16"}
TF32 = {"kind": "tf32", "a": "tf32", "b": "tf32"}
FP8 = {"kind": "f8f6f4", "a": "e4m3", "b": "e5m2"}
I8 = {"kind": "i8", "a": "u8", "b": "s8", "d": "s32"}
MX8 = {"kind": "mxf8f6f4", "a": "e5m2", "b": "e2m1", "scale": "block32"}
MX4 = {"kind": "mxf4", "a": "e2m1", "b": "e2m1", "scale": "scale_vec::2X"}
NV4 = MX4 | {"kind": "mxf4nvf4", "scale": "block16", "scale_type": "ue4m3"}
KINDS = [{}, BF16, TF32, FP8, I8, MX8, MX4, NV4]
LAYOUTS = [
    {"m": 64},
    {"m": 64, "first_lane": 16},
    {"m": 128, "ctas": 2},
    {"m": 256, "ctas": 2, "n": 256},
    {"m": 32, "ws": True, "n": 64},
    {"m": 64, "ws": True, "n": 128},
]
A_SOURCES = [{}, {"a_in_tmem": True}]
DENSITIES = [{}, {"sparse": True}]

PROBLEMS = [
    *(kind | a | density for kind in KINDS for a in A_SOURCES for density in DENSITIES),
    *(shape | a | density for shape in LAYOUTS for a in A_SOURCES for density in DENSITIES),
    *(
        kind | {"span": span, "transposed": transposed, "n": 96}
        for kind in ({}, FP8)
        for span in (16, 32, 64, 128)
        for transposed in ("", "ab")
    ),
    *(FP8 | {"a": a, "b": "e3m2"} | source for a in ("e2m3", "e2m1") for source in A_SOURCES),
    TF32 | {"transposed": "ab", "n": 64},
    TF32 | {"sparse": True, "selector": 1, "transposed": "b"},
    {"sparse": True, "selector": 1, "span": 16},
    {"m": 256, "ctas": 2, "transposed": "ab", "n": 128},
    {"n": 8},
    {"d": "f16"},
    FP8 | {"d": "f16", "accumulate": False},
    {"negated": "a", "accumulate": False},
    {"negated": "ab", "a_in_tmem": True},
    {"d_shift": 3},
    MX8 | {"scale": "scale_vec::1X", "scale_ids": (3, 1), "n": 200},
    MX8 | {"m": 128, "ctas": 2, "n": 128, "scale_ids": (1, 2)},
    MX4 | {"m": 256, "ctas": 2, "n": 256, "scale_ids": (2, 0)},
    NV4 | {"scale": "scale_vec::4X", "scale_type": "ue8m0"},
    NV4 | {"scale": "block32", "scale_type": "ue8m0", "scale_ids": (0, 2)},
]


def name(options):
    return ",".join(f"{key}={value}" for key, value in options.items()) or "f16"


@pytest.mark.parametrize("options", PROBLEMS, ids=name)
def test_mma_gives_numpys_answer(run_sm100, options):
    problem = Problem(**options).set_up(run_sm100)
    expected = problem.expected()
    np.testing.assert_array_equal(problem.run(), expected)


@pytest.mark.parametrize(
    "options", [NV4 | {"scale_ids": (2, 0)}, MX4 | {"scale": "block32", "scale_ids": (1, 3)}]
)
def test_with_k_96_the_scales_continue_in_the_next_columns(options):
    problem = Problem(**options, k96=True, m=256, n=256, ctas=2).set_up(sim.run_ptx)
    expected = problem.expected()
    np.testing.assert_array_equal(problem.run(), expected)


@pytest.mark.parametrize("ctas", [1, 2])
def test_disabled_lanes_keep_what_they_held(run_sm100, ctas):
    problem = Problem(m=128 * ctas, ctas=ctas).set_up(run_sm100)
    mask = problem.rig.rng.integers(0, 2**32, 4 * ctas, np.uint32)
    disabled = np.unpackbits(mask.view(np.uint8), bitorder="little").reshape(ctas, 128, 1)
    expected = np.where(disabled, problem.rig.tmem, problem.expected())
    np.testing.assert_array_equal(problem.run(mask=mask.tolist()), expected)


def test_tf32_ignores_the_low_bits_of_its_inputs(run_sm100):
    problem = Problem(**TF32, a_in_tmem=True).set_up(run_sm100)
    problem.rig.tmem[:, :, mma_problem.A : mma_problem.A + 8] |= 0x1FFF
    expected = problem.expected()
    np.testing.assert_array_equal(problem.run(), expected)


@pytest.mark.parametrize("saturate", [False, True])
def test_integers_wrap_unless_they_saturate(run_sm100, saturate):
    problem = Problem(**I8).set_up(run_sm100)
    problem.store_d(problem.rig.tmem, np.full_like(problem.initial, 2**31 - 10))
    total, expected = problem.product.astype(np.int64) + 2**31 - 10, problem.rig.tmem.copy()
    problem.store_d(expected, np.minimum(total, 2**31 - 1) if saturate else total)
    np.testing.assert_array_equal(problem.run(flip=saturate << 3), expected)


def test_the_zero_column_mask_follows_the_isas_example(run_sm100):
    problem = Problem(m=32, n=64, ws=True).set_up(run_sm100)
    zeroed = "1110000111000011" + "1100001110000111" + "0011100001110000" + "0001110000111000"
    problem.product[:, [bit == "1" for bit in zeroed]] = 0
    descriptor = 0x01020100 | 0b0011 << 32 | 1 << 39 | 2 << 40 | 3 << 48
    expected = problem.expected()
    np.testing.assert_array_equal(problem.run(zero_columns=descriptor), expected)


@pytest.mark.parametrize("transposed", ["", "b"])
def test_a_column_shift_starts_b_at_a_later_column(run_sm100, transposed):
    problem = Problem(n=128, ws=True, transposed=transposed, accumulate=False).set_up(run_sm100)
    tmem = problem.run(zero_columns=3 << 56, flip=(128 ^ 64) >> 3 << 17)
    d = tmem[0, :, mma_problem.D : mma_problem.D + 64].view(np.float32)
    np.testing.assert_array_equal(d, problem.product[:, 3:67])


def test_ashift_moves_a_after_it_is_used(run_sm100):
    problem = Problem(a_in_tmem=True).set_up(run_sm100)
    expected = problem.expected()
    a = expected.reshape(4, 32, -1)[:, :, mma_problem.A : mma_problem.A + 8]
    a[:, :31] = a[:, 1:].copy()
    np.testing.assert_array_equal(problem.run(modifiers=".ashift.collector::a::lastuse"), expected)


@pytest.mark.parametrize(
    ("options", "flip", "message"),
    [
        ({}, 1 << 24, "M = 144 and N = 32 is not a shape"),
        ({"m": 256, "ctas": 2}, 1 << 17, "M = 256 and N = 40 is not a shape"),
        ({}, 1 << 2, "sparsity bit"),
        ({}, 1 << 8, "type code 2 of A"),
        ({}, 1 << 7, "same type"),
        (BF16, 1 << 4, "type code 0 of D"),
        ({"a_in_tmem": True}, 1 << 15, "cannot be transposed"),
        (I8, 1 << 13, "0x2000 must be zero"),
        (TF32, 1 << 16, "32-byte atoms"),
        (MX4, 1 << 23, "ue4m3 scales need blocks of 16"),
        (MX4, 1 << 29, "multiple of 2"),
    ],
)
def test_an_invalid_instruction_descriptor_stops_the_run(options, flip, message):
    with pytest.raises(SyncError, match=message):
        Problem(**options).set_up(sim.run_ptx).run(flip=flip)


@pytest.mark.parametrize(
    ("flip", "message"),
    [(1 << 46, "bits 46 to 48"), (1 << 61, "swizzle mode"), (1 << 44, "out-of-bounds")],
)
def test_an_invalid_matrix_descriptor_stops_the_run(flip, message):
    problem = Problem().set_up(sim.run_ptx)
    problem.descriptors = problem.descriptors[0] ^ flip, problem.descriptors[1]
    with pytest.raises(SyncError, match=message):
        problem.run()


def test_metadata_that_names_a_place_twice_stops_the_run():
    problem = Problem(sparse=True).set_up(sim.run_ptx)
    problem.rig.tmem[0, 7, mma_problem.METADATA] = 0x44444445
    with pytest.raises(SyncError, match="lane 7 holds the invalid code 0x5"):
        problem.run()


def test_a_dense_4_bit_mma_ignores_the_version_of_the_sparsity_format(run_sm100):
    problem = Problem(**NV4).set_up(run_sm100)
    np.testing.assert_array_equal(problem.run(flip=1 << 12), problem.expected())
