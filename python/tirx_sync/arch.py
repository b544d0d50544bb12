"""Which GPU target has which feature: plain data, with no TVM import."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Arch:
    """A PTX target such as ``sm_100a``.

    The suffix is ``"a"`` for the features of one chip, ``"f"`` for those of its family and ``""``
    for those that every later chip keeps.
    """

    sm: int
    suffix: str = ""

    @staticmethod
    def parse(name: str) -> Arch:
        match = re.fullmatch(r"sm_(\d{2,3})([af]?)", name) if isinstance(name, str) else None
        if match is None:
            raise ValueError(f"arch must be a name like 'sm_90a' or 'sm_100a', got {name!r}")
        return Arch(int(match[1]), match[2])

    def __str__(self) -> str:
        return f"sm_{self.sm}{self.suffix}"

    def includes(self, other: Arch) -> bool:
        """Whether code for this target may use everything that ``other`` has."""
        if other.suffix == "a":
            return self == other
        if other.suffix == "f":
            return bool(self.suffix) and self.sm // 10 == other.sm // 10 and self.sm >= other.sm
        return self.sm >= other.sm


@dataclass(frozen=True)
class Feature:
    """A set of instructions, by the earliest targets that have it."""

    targets: tuple[str, ...]

    def on(self, arch: Arch) -> bool:
        return any(arch.includes(Arch.parse(target)) for target in self.targets)

    def __str__(self) -> str:
        if self.targets[0][-1].isdigit():
            return f"{self.targets[0]} or later"
        return " or ".join(self.targets)


SM70 = Feature(("sm_70",))
SM80 = Feature(("sm_80",))
FP8 = Feature(("sm_89",))
SM90 = Feature(("sm_90",))
TCGEN05 = Feature(("sm_100a", "sm_103a", "sm_110a", "sm_100f", "sm_110f"))
TCGEN05_SHIFT = Feature(("sm_100a", "sm_103a", "sm_110a"))
TCGEN05_SPARSE_FP4 = TCGEN05_SHIFT
TCGEN05_I8 = Feature(("sm_100a", "sm_110a"))
TCGEN05_SCALE_D = Feature(("sm_100a", "sm_103a", "sm_100f"))
MULTIMEM_FP8 = Feature(
    ("sm_100a", "sm_103a", "sm_110a", "sm_120a", "sm_121a", "sm_100f", "sm_110f")
)

# Limits that are the same on every target.
TMEM_COLUMN_COUNTS = (32, 64, 128, 256, 512)
ARRIVAL_COUNTS = range(1, 2**20)
BYTE_COUNTS = range(2**20)
BARRIER_IDS = range(16)
