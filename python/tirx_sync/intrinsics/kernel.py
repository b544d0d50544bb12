"""Requests that concern the whole kernel. Protocols make them; they emit no instruction."""

from __future__ import annotations

from ..compiler.barrier_ids import AUTOMATIC_IDS
from ..compiler.expansion import Code, request
from ..compiler.operands import choice, flag, integer
from ..compiler.registry import intrinsic


@intrinsic("_kernel.cooperative")
def require_cooperative_launch() -> Code:
    """Launch so that a grid which cannot be resident all at once is an error."""
    request("cooperative")


@intrinsic("_kernel.no_restrict")
def no_restrict() -> Code:
    """Leave ``__restrict__`` off the kernel's pointers, so that no load is ``ld.global.nc``."""
    request("no_restrict")


@intrinsic("_kernel.align_dynamic_shared")
def align_dynamic_shared() -> Code:
    """Keep dynamic shared memory 1024-aligned, though static shared memory precedes it."""
    request("shared_scratch")


@intrinsic("_kernel.strict_tmem")
def strict_tmem() -> Code:
    """Make the checker's errors about tensor memory allocation stop ``tvm.compile``."""
    request("strict_tmem")


@intrinsic("_kernel.barrier_id")
def barrier_id(preferred: int, count: int = 1, fixed: bool = False) -> Code:
    """The first of ``count`` barrier ids. Unless ``fixed``, they avoid those written by hand."""
    choice("count", count, range(1, len(AUTOMATIC_IDS)))
    flag("fixed", fixed)
    return integer("preferred", choice("preferred", preferred, AUTOMATIC_IDS), "int32")
