"""Add up the shared memory that a kernel's statements declare."""

from __future__ import annotations

import math

from .model import SharedMemory
from .syntax import Stmt, bits_of, identity, locate, space_of


def allocate(total: SharedMemory, alloc: Stmt) -> None:
    """Count an ``AllocBuffer``. A size that is not constant counts as nothing."""
    if space_of(buffer := alloc.buffer) != "shared":
        return
    size = math.prod(getattr(extent, "value", 0) for extent in buffer.shape)
    size = size * bits_of(buffer.ty) // 8
    if buffer.scope() == "shared.dyn":
        alignment = alloc.annotations.get("buffer_data_alignment", 1)
        total.dynamic_alignment = max(int(alignment), 1)
        _set_dynamic(total, size, alloc)
    else:  # The reader may go through a loop's body several times.
        total.static[identity(buffer)] = size


def declare(total: SharedMemory, attribute: Stmt) -> None:
    """Count the ``AttrStmt`` by which a pool gives its size."""
    if attribute.attr_key == "tirx.dyn_smem_bytes":
        _set_dynamic(total, getattr(attribute.value, "value", 0), attribute)


def _set_dynamic(total: SharedMemory, size: int, stmt: Stmt) -> None:
    total.dynamic = size
    if locate(stmt):
        total.locate = lambda: locate(stmt)
