"""The ops whose CUDA versions make the host wait. The tests hold them to a real GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from .state import tensors_in
from .storage import allocation_of
from .traits import INDEXING, Call

# These read an argument on the host, though no tag of theirs says so.
_READ_ON_HOST = {
    "masked_fill": "value",
    "masked_fill_": "value",
    "index_fill": "value",
    "index_fill_": "value",
    "normal": "std",
    "_linalg_check_errors": "info",
}


def uploads(call: Call) -> bool:
    """Whether the op starts with a blocking copy of indices or values from the CPU."""
    if call.name == "copy_":
        return (source := allocation_of(call["src"])) is not None and source.from_list
    if call.name not in INDEXING:
        return False
    values = [] if _is_masked_fill(call) else [call["values"]]
    return any(map(_is_on_cpu, tensors_in([call["indices"], values])))


def downloads(call: Call) -> bool:
    """Whether the host needs a value from the GPU to go on."""
    if call.name in INDEXING:
        return any(map(_is_mask, tensors_in(call["indices"]))) and not _is_masked_fill(call)
    if call.name in _READ_ON_HOST:
        return not all(map(_is_on_cpu, tensors_in([call[_READ_ON_HOST[call.name]]])))
    if call.name == "histc":  # It must find its range.
        return (call["min"] or 0) == (call["max"] or 0)
    return call.traits.synchronizes and call["output_size"] is None


def _is_on_cpu(tensor: Tensor) -> bool:
    return (allocation := allocation_of(tensor)) is None or allocation.from_list


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _is_masked_fill(call: Call) -> bool:
    """torch turns ``x[mask] = scalar`` into ``masked_fill_``."""
    indices, values = list(tensors_in(call["indices"])), call["values"]
    is_scalar = values is not None and values.numel() == 1 and _is_on_cpu(values)
    return is_scalar and len(indices) == 1 and _is_mask(indices[0]) and not call["accumulate"]
