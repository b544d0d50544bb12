"""The memory model's vocabulary, which several families share."""

from __future__ import annotations

from typing import Literal

from ..arch import SM90
from ..compiler.expansion import request, require
from ..compiler.operands import choice

Scope = Literal["cta", "cluster", "gpu", "sys"]


def check_scope(scope: str | None) -> str:
    if choice("scope", scope, ("cta", "cluster", "gpu", "sys")) == "cluster":
        require(SM90, "scope='cluster'")
    return str(scope)


def reads_shared_data() -> None:
    """Say that the kernel may read what others write while it runs.

    TVM marks every pointer ``__restrict__``, so a buffer that the kernel only reads would come
    through the non-coherent cache, which an acquire does not refresh.
    """
    request("no_restrict")
