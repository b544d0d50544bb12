"""One simulated GPU as CUDA's runtime presents it, for the front ends to share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..arch import Arch
from ._native import core
from .program import Program
from .report import Report
from .system import LaunchShape, System


class Device:
    """``options`` are those of :class:`Machine`."""

    def __init__(self, arch: str, *, strict: bool = True, **options: Any) -> None:
        self.arch = Arch.parse(arch)
        self.system = System(**options)
        sm_count, self.shared_per_block = core().describe_model(self.arch.sm)
        self.sm_count = options.get("sm_count") or sm_count
        self._strict = strict

    def launch(
        self, program: Program, kernel: str, shape: LaunchShape, args: Sequence[bytes]
    ) -> None:
        self.system.enqueue(program, kernel, 0, shape, args)

    def synchronize(self) -> Report:
        return self.system.synchronize(strict=self._strict)
