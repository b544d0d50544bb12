"""Blackwell's 8-bit forms of ldmatrix and stmatrix. The H100's recording covers the others."""

import numpy as np
import pytest

from support.tmem_rig import Rig, layout
from tirx_sync import SyncError, sim

OWN_ROW = "mad.lo.u32 %to, %thread, 16, %tile;"
FOUR = "{%v0, %v1, %v2, %v3}"


def widened(rows, bits):
    digits = np.unpackbits(rows, axis=-1, count=16 * bits, bitorder="little")
    return digits.reshape(*rows.shape, bits) @ (1 << np.arange(bits))


def fragments(rig):
    """The bytes of the first four registers, for each warp."""
    return rig.registers[0, :, :4].copy().view(np.uint8).reshape(4, 32, 16)


# Where each thread's bytes lie among the warp's 32 rows of 16, from CUTLASS's copy traits.
PLAIN = layout((32,), (4,))[:, None] + layout((4, 4), (1, 128))
LOAD_16X16 = layout((4, 8), (64, 1))[:, None] + layout((4, 2, 2), (16, 8, 256))
STORE_16X8 = layout((4, 8), (32, 1))[:, None] + layout((2, 2, 4), (16, 8, 128))


@pytest.mark.parametrize(
    ("form", "bits", "places"),
    [
        ("m16n16.x2.trans.shared.b8", 8, LOAD_16X16),
        ("m16n16.x2.trans.shared.b8x16.b6x16_p32", 6, LOAD_16X16),
        ("m8n16.x4.shared.b8x16.b4x16_p64", 4, PLAIN),
    ],
)
def test_ldmatrix_gives_each_element_a_byte(run_sm100, form, bits, places):
    rig = Rig(run_sm100)
    rows = widened(rig.shared[0, :2048].reshape(4, 32, 16), bits)
    rig.run(f"{OWN_ROW} ldmatrix.sync.aligned.{form} {FOUR}, [%to];")
    np.testing.assert_array_equal(fragments(rig), rows.reshape(4, -1)[:, places])


def test_stmatrix_transposes_bytes(run_sm100):
    rig = Rig(run_sm100)
    before = fragments(rig)
    store = f"stmatrix.sync.aligned.m16n8.x4.trans.shared.b8 [%to], {FOUR};"
    rig.run(f"{OWN_ROW} {store} bar.warp.sync -1; ld.shared.v4.b32 {FOUR}, [%to];")
    np.testing.assert_array_equal(fragments(rig).reshape(4, -1)[:, STORE_16X8], before)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {FOUR}, [%tile+8];", "aligned to 16"),
        (f"ldmatrix.sync.aligned.m8n8.x4.b16 {FOUR}, [%cells];", "not in shared memory"),
        (f"ldmatrix.sync.aligned.m16n16.x4.trans.b8 {FOUR}, [%cells];", r"\.x1 or \.x2"),
        (f"mma.sync.aligned.m8n8k4.row.col.f16.f16.f16.f16 {FOUR};", "not modelled"),
    ],
)
def test_what_is_wrong_or_not_modelled_is_refused(body, message):
    with pytest.raises(SyncError, match=message):
        Rig(sim.run_ptx).run(body)
