"""Vectorized arithmetic gives the same bits on every CPU, and at the edges of its fast paths."""

import ctypes
import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tirx_sync import sim

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"


def lower_levels():
    """Those below the host's own, on which the other tests run."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return ["baseline"] * ("avx2" in flags) + ["avx2"] * ("avx512vl" in flags)


@pytest.mark.parametrize("level", lower_levels())
def test_a_cpu_with_narrower_vectors_matches_the_recordings(level):
    files = [
        Path(__file__).with_name(f"test_{name}.py") for name in ("differential", "tensor_recording")
    ]
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", "not gpu"]
    environment = os.environ | {"TIRX_SYNC_SIMD": level}
    done = subprocess.run(
        [*command, *files], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout


def test_ex2_is_the_c_librarys_exp2f():
    exp2f = ctypes.CDLL(ctypes.util.find_library("m")).exp2f
    exp2f.argtypes, exp2f.restype = [ctypes.c_float], ctypes.c_float
    values = np.random.default_rng(0).uniform(-155, 130, 1 << 16).astype("float32")
    values[:8] = 0, -np.inf, np.inf, -150, -149.5, 128, 1e-30, -1e30
    expected = np.array([exp2f(value) for value in values.tolist()], "float32")
    ptx = f"""{HEADER}.visible .entry k(.param .u64 values) {{
        .reg .b64 %at; .reg .b32 %i, %x; ld.param.u64 %at, [values];
        mad.lo.u32 %i, %ctaid.x, 256, %tid.x; mad.wide.u32 %at, %i, 4, %at;
        ld.global.b32 %x, [%at]; ex2.approx.f32 %x, %x; st.global.b32 [%at], %x; ret; }}"""
    sim.run_ptx(ptx, values, grid=256, block=256)
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize(
    ("kind", "a", "b", "c"),
    [
        ("f16", 2 - 2**-10, 2 - 2**-10, 1.5),  # The aligned sum needs more than 32 bits.
        ("f16", 2**-10 - 2, 2 - 2**-10, -1.5),
        ("bf16", 2.0**-100, 2.0**90, 1.0),
        ("bf16", 2.0**-70, 2.0**-70, 0.0),  # The result is subnormal.
        ("bf16", 2.0**60, 2.0**60, 2.0**120),
        ("bf16", 0.0, 2.0**120, 2.0**-140),
    ],
)
def test_a_sum_that_a_float_holds_is_exact_at_any_magnitude(kind, a, b, c):
    dtype = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}[kind]
    pair_a, pair_b = (int(np.full(2, value, dtype).view("uint32")[0]) for value in (a, b))
    ptx = f"""{HEADER}.visible .entry k(.param .u64 sums) {{
        .reg .b64 %at; .reg .b32 %a, %b, %c<4>; ld.param.u64 %at, [sums];
        mad.wide.u32 %at, %tid.x, 16, %at; mov.b32 %a, {pair_a}; mov.b32 %b, {pair_b};
        ld.global.v4.b32 {{%c0, %c1, %c2, %c3}}, [%at];
        mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32
            {{%c0, %c1, %c2, %c3}}, {{%a, %a, %a, %a}}, {{%b, %b}}, {{%c0, %c1, %c2, %c3}};
        st.global.v4.b32 [%at], {{%c0, %c1, %c2, %c3}}; ret; }}"""
    sums = np.full(128, c, "float32")
    sim.run_ptx(ptx, sums, grid=1, block=32)
    assert sums.tolist() == [16 * a * b + c] * 128
