"""How a call of CUDA's fails."""

from __future__ import annotations

from cuda.bindings.runtime import cudaError_t

from ....diagnostics import Finding


class CudaError(Exception):
    """What a GPU refuses too, so the call returns ``status``. ``finding`` is a fault behind it.

    ``name`` is that of a ``cudaError_t``, less its prefix. The driver has the same numbers.
    """

    def __init__(self, name: str, reason: str, finding: Finding | None = None) -> None:
        super().__init__(reason)
        self.status = getattr(cudaError_t, f"cudaError{name}")
        self.finding = finding


class NotEmulated(NotImplementedError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} is not emulated by `tirx-sync run`")


def require(holds: object, reason: str, name: str = "InvalidValue") -> None:
    if not holds:
        raise CudaError(name, reason)
