"""Operands for the GEMMs, and what their product must be."""

import torch


def operands(m, n, k, dtype=torch.bfloat16, on="cpu"):
    torch.manual_seed(m * n + k)
    return tuple(torch.randn(rows, k, device=on).to(dtype) for rows in (m, n))


def assert_product(C, A, B, *, on_hopper=False):
    """Within one rounding of the exact product, and float32's error in adding its terms."""
    exact = A.double() @ B.double().T
    slack = 2e-6 * A.shape[1] if C.device.type == "cpu" else 2e-5 * A.shape[1]
    if A.itemsize == 1 and (on_hopper or C.is_cuda):  # An fp8 wgmma keeps 14 bits of its sums.
        slack = 0.01 * A.shape[1] ** 0.5
    torch.testing.assert_close(C.double(), exact, rtol=torch.finfo(C.dtype).eps / 2, atol=slack)
