"""``torch._scaled_mm`` with a scale for each block along K, for which the CPU has no kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from .traits import Call

_BLOCKS = {torch.float8_e4m3fn: 16, torch.float8_e8m0fnu: 32}  # By the scales' type.
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def applies(call: Call) -> bool:
    return call.name == "_scaled_mm" and call["scale_a"].dtype in _BLOCKS


def multiply(call: Call) -> Tensor:
    a, b = _scaled(call["self"], call["scale_a"]), _scaled(call["mat2"].T, call["scale_b"])
    total = a @ b.T if call["bias"] is None else torch.addmm(call["bias"].float(), a, b.T)
    for out in call.targets:
        return out.resize_(total.shape).copy_(total)
    return total.to(call["out_dtype"] or call["self"].dtype)


def _scaled(matrix: Tensor, scales: Tensor) -> Tensor:
    """A K-major matrix's values. Its scales lie in cuBLAS's tiles of 128 rows by 4 blocks."""
    if matrix.dtype is torch.float4_e2m1fn_x2:
        packed = matrix.view(torch.uint8).long()
        table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32)
        matrix = table[torch.stack((packed & 15, packed >> 4), -1).flatten(1)]
    (rows, depth), block = matrix.shape, _BLOCKS[scales.dtype]
    down, across = -(-rows // 128), -(-depth // (4 * block))
    if scales.numel() != 512 * down * across:
        raise RuntimeError(
            f"Invalid scaling configuration: {rows} rows of {depth} need {512 * down * across} "
            f"scales of {scales.dtype}, got {scales.numel()}"
        )
    tiles = scales.float().reshape(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
    by_element = tiles.reshape(128 * down, 4 * across).repeat_interleave(block, 1)
    return matrix.float() * by_element[:rows, :depth]
