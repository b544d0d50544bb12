"""Forms that an H100 cannot run, against NumPy, ml_dtypes and the forms that it can."""

import ml_dtypes
import numpy as np
import pytest

from differential import harness
from differential.harness import expand, forms, snippets
from support import ptxas
from tirx_sync import sim

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NARROW = {
    "e2m1": (ml_dtypes.float4_e2m1fn, 4),
    "e2m3": (ml_dtypes.float6_e2m3fn, 8),
    "e3m2": (ml_dtypes.float6_e3m2fn, 8),
}
HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}


def run(cases):
    """The operands and the two results of one case, which ptxas must accept."""
    (case,) = cases
    ptxas.assemble(harness.kernel(cases, "sm_100a"), "sm_100a")
    return case.operands(), harness.run(sim.run_ptx, cases, "sm_100a")[0]


def floats(bits, dtype=np.float32):
    return bits.astype(f"u{np.dtype(dtype).itemsize}").view(dtype).astype(np.float64)


def codes(values, dtype):
    return values.astype(dtype).view(f"u{np.dtype(dtype).itemsize}").astype(np.uint64)


def assert_same(code, signature, types=""):
    """``code`` computes %d in the new way and %e in ways that the H100 recording backs."""
    _, (new, known) = run(snippets(code, signature, types))
    np.testing.assert_array_equal(new, known)
    assert len(np.unique(new)) > 50


@pytest.mark.parametrize("relu", ["", ".relu"])
@pytest.mark.parametrize("name", NARROW)
def test_narrowing_rounds_to_even_saturates_and_makes_nan_the_largest_value(name, relu):
    dtype, stride = NARROW[name]
    largest = float(ml_dtypes.finfo(dtype).max)

    def expected(bits):
        values = np.nan_to_num(floats(bits), nan=largest).clip(-largest, largest)
        return codes(np.where(values <= 0, 0, values) if relu else values, dtype)

    (a, b), (result, _) = run(forms(f"cvt.rn.satfinite{relu}.{name}x2.f32", "S = T T"))
    np.testing.assert_array_equal(result, expected(a) << stride | expected(b))


@pytest.mark.parametrize("name", NARROW)
def test_widening_to_f16_is_exact(name):
    dtype, stride = NARROW[name]
    (a,), (result, _) = run(forms(f"cvt.rn.f16x2.{name}x2", "S = T"))
    count = 2 ** ml_dtypes.finfo(dtype).bits
    high, low = (codes(floats(part % count, dtype), np.float16) for part in (a >> stride, a))
    np.testing.assert_array_equal(result, high << 16 | low)


@pytest.mark.parametrize("finite", ["", ".satfinite"])
@pytest.mark.parametrize("rounding", ["rz", "rp"])
def test_a_scale_factor_is_the_power_of_two_on_the_chosen_side(rounding, finite):
    def expected(values):
        fraction, exponent = np.frexp(np.abs(values))
        code = exponent + 126 + ((fraction > 0.5) & (rounding == "rp"))
        code = np.where(values == 0, 0, np.where(np.isinf(values), 255, code))
        return np.where(np.isnan(values), 255, code.clip(0, 254 if finite else 255))

    (a, b), (result, _) = run(forms(f"cvt.{rounding}{finite}.ue8m0x2.f32", "S = T T"))
    np.testing.assert_array_equal(result, expected(floats(a)) << 8 | expected(floats(b)))
    (a,), (result, _) = run(forms(f"cvt.{rounding}{finite}.ue8m0x2.bf16x2", "S = T"))
    high, low = (expected(floats(part, ml_dtypes.bfloat16)) for part in (a >> 16, a))
    np.testing.assert_array_equal(result, high << 8 | low)


def test_a_scale_factor_widens_to_bf16():
    (a,), (result, _) = run(forms("cvt.rn.bf16x2.ue8m0x2", "S = T"))
    for shift in 0, 8:
        np.testing.assert_array_equal(
            floats(result >> 2 * shift, ml_dtypes.bfloat16),
            floats(a >> shift, ml_dtypes.float8_e8m0fnu),
        )


@pytest.mark.parametrize(("name", "discarded"), [("f16", 13), ("bf16", 16)])
def test_stochastic_rounding_goes_outward_when_the_random_bits_carry(name, discarded):
    (a, b, noise), (result, _) = run(forms(f"cvt.rs.{name}x2.f32", "S = T T b32"))
    for source, shift in (a, 16), (b, 0):
        truncated = (source + (noise >> shift) % 2**discarded) >> discarded << discarded
        size = np.abs(floats(source))
        normal = np.isfinite(size) & (size >= float(ml_dtypes.finfo(HALVES[name]).tiny))
        expected = codes(floats(truncated), HALVES[name])
        np.testing.assert_array_equal((result >> shift & 0xFFFF)[normal], expected[normal])


@pytest.mark.parametrize("rounding", ["rn", "rz"])
def test_satfinite_keeps_tf32_finite(rounding):
    code = f"cvt.{rounding}.satfinite.tf32.f32 %d, %a; cvt.{rounding}.tf32.f32 %e, %a;"
    _, (finite, plain) = run(snippets(code, "f32 f32 = f32"))
    np.testing.assert_array_equal(finite, plain - np.isinf(floats(plain)) * np.uint64(1 << 13))


@pytest.mark.parametrize("op", expand("<add|sub|mul|fma>.<rn|rm|rp.ftz>"))
def test_f32x2_is_two_f32_operations(op):
    x, y, z = (", %x{0}", ", %y{0}", ", %z{0}" if "fma" in op else "")
    split = "".join(f" mov.b64 {{%{n}0, %{n}1}}, %{r};" for n, r in zip("xyz", "abc", strict=True))
    halves = "".join(f" {op}.f32 %x{i}{(x + y + z).format(i)};" for i in (0, 1))
    assert_same(
        f".reg .b32 %x0, %x1, %y0, %y1, %z0, %z1; {split} {halves} mov.b64 %e, {{%x0, %x1}};"
        f" {op}.f32x2 %d, %a, %b{', %c' if z else ''};",
        "T T = T T T",
        "f32x2",
    )


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("op", expand("<add|sub|fma>.<rn|rm|rz.sat>"))
def test_mixed_precision_widens_and_then_computes_in_f32(op, half):
    b, y = (", %b", ", %y") if "fma" in op else ("", "")
    assert_same(
        f".reg .b32 %x, %y; cvt.f32.T %x, %a; cvt.f32.T %y, %b; {op}.f32 %e, %x{y}, %c;"
        f" {op}.f32.T %d, %a{b}, %c;",
        "f32 f32 = T T f32",
        half,
    )


@pytest.mark.parametrize("op", expand("<min|max><|.ftz|.NaN>"))
@pytest.mark.parametrize("absolute", [False, True])
def test_min_and_max_of_three_are_two_steps(op, absolute):
    first = f"{op}{'.abs' * absolute}.f32 %d, %a, %b, %c;"
    magnitudes = "abs.f32 %a, %a; abs.f32 %b, %b; abs.f32 %c, %c;" * absolute
    steps = f"{op}.f32 %e, %a, %b; {op}.f32 %e, %e, %c;"
    assert_same(first + magnitudes + steps, "T T = T T T", "f32")


@pytest.mark.parametrize("op", expand("<min|max><|.abs><|.NaN>"))
def test_redux_of_floats_ignores_nan_unless_asked(op):
    (a,), (result, _) = run(snippets(f"redux.sync.{op}.f32 %d, %a, -1;", "f32 = f32"))
    values = (np.abs(floats(a)) if "abs" in op else floats(a)).reshape(-1, 32)
    reduce = getattr(np, op[:3] if "NaN" in op else f"nan{op[:3]}")
    np.testing.assert_array_equal(floats(result), reduce(values, axis=1).repeat(32))


def test_256_bit_loads_and_stores_keep_their_elements_in_order():
    code = "st.global.v4.b64 [%global], {%a, %b, %c, %f};"
    code += " ld.global.v8.b32 {_, _, _, %d, _, _, %e, _}, [%global];"
    (_, b, _, f), (fourth, seventh) = run(snippets(code, "b32 b32 = T T T T", "b64"))
    np.testing.assert_array_equal(fourth, b >> 32)
    np.testing.assert_array_equal(seventh, f & 0xFFFFFFFF)
