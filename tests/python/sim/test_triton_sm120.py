"""Triton's kernels for sm_120, which use block-scaled mma.sync, give NumPy's answer."""

import numpy as np
import pytest

from support import triton_matmuls as matmuls

from .test_triton import RECENT, product, run, scaled_operand


@RECENT
@pytest.mark.parametrize(
    ("element", "block", "kind"),
    [("e4m3", 32, "mxf8f6f4"), ("e2m1", 32, "mxf4"), ("e2m1", 16, "mxf4nvf4")],
)
def test_block_scaled_matmul(element, block, kind):
    a, a_scales, a_values = scaled_operand(0, 128, 128, 256, element, block)
    b, b_scales, b_values = scaled_operand(1, 128, 128, 256, element, block)
    c = np.zeros((128, 128), np.float32)
    tensors = a, b, a_scales, b_scales, (c, (128, 128))
    options = {"STEPS": 2, "A": element, "B": element, "num_stages": 1, "num_warps": 8}
    uses = ["mma.sync", f"kind::{kind}", "block_scale"]
    run(matmuls.block_scaled[1, 1], *tensors, **options, uses=uses, arch="sm_120a")
    np.testing.assert_allclose(c, product(a_values, b_values), rtol=1e-5, atol=1e-2)
