"""What a simulated GPU answers when a program asks about it."""

from __future__ import annotations

from dataclasses import dataclass

from ....arch import Arch


@dataclass(frozen=True)
class Model:
    """Sizes are in bytes. The cache, the clock and the bus are nominal: none is simulated."""

    sm_count: int
    shared_per_block: int
    shared_per_sm: int
    reserved_shared: int
    static_shared: int
    threads_per_block: int
    threads_per_sm: int
    blocks_per_sm: int
    registers: int
    memory: int
    l2_cache: int = 50 << 20
    clock_khz: int = 1_000_000
    bus_bits: int = 4096

    @staticmethod
    def of(arch: Arch, sm_count: int | None, memory: int) -> Model:
        chip = arch.chip
        return Model(
            sm_count=sm_count or chip.sm_count,
            shared_per_block=chip.shared_per_block,
            shared_per_sm=chip.shared_per_sm,
            reserved_shared=chip.reserved_shared,
            static_shared=chip.static_shared,
            threads_per_block=chip.threads_per_block,
            threads_per_sm=chip.threads_per_sm,
            blocks_per_sm=chip.blocks_per_sm,
            registers=chip.registers_per_sm,
            memory=memory,
        )
