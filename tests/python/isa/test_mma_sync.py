"""sm_120's kinds of mma.sync, and the rules of mma.sp and wmma.

What an H100 has is held to its bits in test_tensor_recording.py.
"""

import ml_dtypes
import numpy as np
import pytest

from differential.mma_cases import kernel, load_registers, store_registers, vector
from support import snippet
from support.snippet import only
from tirx_sync import sim

FORMATS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
    "ue4m3": ml_dtypes.float8_e4m3fn,
}


def factor(rng, kind, rows, k, packed):
    """The values of A's rows or B's columns, and each lane's registers."""
    values = rng.uniform(-6, 6, (rows, k)).astype(FORMATS[kind])
    codes = values.view(np.uint8)
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if packed else codes << 2 * (kind == "e2m1")
    words = np.ascontiguousarray(codes).view(np.uint32).reshape(rows // 8, 8, -1, 4)
    return values.astype(np.float64), words.transpose(1, 3, 2, 0).reshape(32, -1).copy()


def spread(rng, stored, run):
    """A dense A with ``stored`` in two of every four runs, and each lane's metadata."""
    places = np.sort(rng.random((16, 16, 4)).argsort()[..., :2])
    dense = np.zeros((16, 16, 4, run))
    np.put_along_axis(dense, places[..., None], stored.reshape(16, 16, 2, run), axis=2)
    codes = (places[..., 0] | places[..., 1] << 2).reshape(2, 8, 2, 8) << 4 * np.arange(8)
    return dense.reshape(16, -1), codes.sum(3).transpose(1, 2, 0).astype(np.uint32).ravel()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("kind", "a_type", "b_type", "scales", "scale_type", "byte"),
    [
        ("f8f6f4", "e2m1", "e3m2", 0, "", 0),
        ("f8f6f4", "e2m3", "e5m2", 0, "", 0),
        ("mxf8f6f4", "e4m3", "e2m1", 1, "ue8m0", 3),
        ("mxf4", "e2m1", "e2m1", 2, "ue8m0", 2),
        ("mxf4nvf4", "e2m1", "e2m1", 4, "ue4m3", 0),
    ],
)
def test_the_kinds_of_sm_120(kind, a_type, b_type, scales, scale_type, byte, sparse):
    rng, packed = np.random.default_rng(0), "mxf4" in kind
    stored_k = 64 if packed else 32
    k = stored_k * (1 + sparse)
    a, a_registers = factor(rng, a_type, 16, stored_k, packed)
    b, b_registers = factor(rng, b_type, 8, k, packed)
    metadata, scale_registers = np.zeros(32, np.uint32), np.zeros((8, 4, 2, 4), np.uint8)
    variant, types, more = "", f"f32.{a_type}.{b_type}.f32", ""
    if sparse:
        a, metadata = spread(rng, a, 1 + packed)
        variant, more = ".sp::ordered_metadata", ", %e0, 0"
    if scales:
        scale_registers = rng.uniform(0.3, 4, (8, 4, 2, 4)).astype(FORMATS[scale_type])
        chosen = (
            scale_registers[..., byte : byte + scales].astype(np.float64).repeat(k // scales, 3)
        )
        a, b = a * np.concatenate([chosen[:, 2, 0], chosen[:, 3, 0]]), b * chosen[:, 1, 1]
        types = f"block_scale.scale_vec::{scales}X.{types}.{scale_type}"
        more += f", %s0, {{{byte}, 1}}, %s1, {{{byte}, 1}}"
    counts = {"e": 1, "s": 2, "a": 4, "b": b_registers.shape[1], "c": 4}
    operands = ", ".join(vector(name, counts[name]) for name in "cabc") + more
    ptx = kernel(
        counts,
        *(load_registers(name, count) for name, count in counts.items()),
        f"mma{variant}.sync.aligned.m16n8k{k}.row.col.kind::{kind}.{types} {operands};",
        store_registers("c", 4),
        arch="sm_120a",
    )
    c = np.ones((8, 4, 2, 2), np.float32)
    arrays = metadata, scale_registers.view(np.uint8), a_registers, b_registers, c
    sim.run_ptx(ptx, *arrays, grid=1, block=32)
    np.testing.assert_allclose(c.transpose(2, 0, 1, 3).reshape(16, 8), a @ b.T + 1, rtol=2e-7)


FOUR, TWO = "{%r0, %r1, %r2, %r3}", "{%r4, %r5}"
EIGHT = "{%r0, %r1, %r2, %r3, %r4, %r5, %r6, %r7}"
SPARSE = f"sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {FOUR}, {TWO}, {TWO}, {FOUR}"
SCALED = "mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0"
SCALED += f" {FOUR}, {FOUR}, {TWO}, {FOUR}"
LOAD = "wmma.load.c.sync.aligned.row.m16n16k16.f32 " + EIGHT
STORE = "wmma.store.d.sync.aligned.row.m16n16k16.f32 [%memory], " + EIGHT + ";"


@pytest.mark.parametrize(
    ("body", "rule", "text"),
    [
        (f"mma.sp.{SPARSE}, 0x44444440, 0;", "mma-metadata", "invalid code 0x0"),
        (f"mma.sp::ordered_metadata.{SPARSE}, 0x44444414, 0;", "mma-metadata", "code 0x1"),
        (f"mma.sp.{SPARSE}, 0x44444444, 4;", "unsupported", "0..3, got 4"),
        (f"{SCALED}, %r6, {{1, 0}}, %r7, {{0, 0}};", "mma-descriptor", "selector {1, 0}"),
        (f"{SCALED}, %r6, {{0, 2}}, %r7, {{0, 0}};", "mma-descriptor", "thread ID below 2"),
        (SCALED.replace("ue8m0", "ue4m3") + ";", "unsupported", "no such scales"),
        (f"{LOAD}, [%memory], 18;", "misaligned-access", "18 elements"),
        (f"{LOAD}, [%memory+8];", "misaligned-access", "16"),
        (f"{LOAD}, [%memory], 32;", "out-of-bounds", "outside the buffer"),
        (f"{LOAD}, [%slot];", "wmma-divergent-operand", "lane 0"),
        (only("lt %lane, 16", f"{LOAD}, [%memory];"), "partial-warp", "lanes 0-15"),
        (LOAD.replace("f32", "f64") + ", [%memory];", "unsupported", "no such type"),
    ],
)
def test_what_the_isa_leaves_undefined_is_reported(body, rule, text):
    assert text in snippet.fault(rule, body, arch="sm_120a").message


def test_wmma_accesses_are_checked_for_races():
    fill = "".join(f"mov.b32 %r{i}, 5;" for i in range(8))
    write, read = only("eq %warp, 0", fill + STORE), f"{LOAD}, [%memory]; mov.b32 %result, %r7;"
    assert (snippet.run(write + "bar.sync 0;" + read, block=64) == 5).all()
    snippet.fault("data-race", write + read, block=64)
