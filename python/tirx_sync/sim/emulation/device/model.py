"""What a simulated GPU answers when a program asks about it."""

from __future__ import annotations

from dataclasses import dataclass

from ....arch import Arch
from ...core.native import core
from ...core.system import MAX_MEMORY

_RESERVED_SHARED = 1 << 10


@dataclass(frozen=True)
class Model:
    """Sizes are in bytes. The cache, the clock and the bus are nominal: none is simulated."""

    sm_count: int
    shared_per_block: int
    threads_per_sm: int
    threads_per_block: int = 1024
    static_shared: int = 48 << 10
    registers: int = 1 << 16
    memory: int = MAX_MEMORY
    l2_cache: int = 50 << 20
    clock_khz: int = 1_000_000
    bus_bits: int = 4096

    @staticmethod
    def of(arch: Arch, sm_count: int | None) -> Model:
        default_sm_count, shared = core().describe_model(arch.sm)
        threads = 2048 if arch.sm == 80 or 90 <= arch.sm < 120 else 1536
        return Model(sm_count or default_sm_count, shared, threads)

    @property
    def shared_per_sm(self) -> int:
        return self.shared_per_block + _RESERVED_SHARED
