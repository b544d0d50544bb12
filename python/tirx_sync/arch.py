"""Which GPU target has which feature: plain data, with no TVM import."""

from __future__ import annotations

import re
from dataclasses import dataclass

# The suffixes that each chip has. CUDA 13 compiles for sm_75 and later.
_CHIPS = {
    **dict.fromkeys((50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 88, 89), ("",)),
    90: ("", "a"),
    **dict.fromkeys((100, 101, 103, 107, 110, 120, 121), ("", "a", "f")),
}


class UnknownArchError(ValueError):
    """A name has the form of a target, but no GPU has it."""


@dataclass(frozen=True)
class Arch:
    """A PTX target such as ``sm_100a``.

    The suffix is ``"a"`` for the features of one chip, ``"f"`` for those of its family and ``""``
    for those that every later chip keeps.
    """

    sm: int
    suffix: str = ""

    @staticmethod
    def parse(name: str, *, any_chip: bool = False) -> Arch:
        """The target ``name``. With ``any_chip``, it may be one that this package does not know."""
        match = re.fullmatch(r"sm_(\d{2,3})([af]?)", name) if isinstance(name, str) else None
        if match is None:
            raise ValueError(f"arch must be a name like 'sm_90a' or 'sm_100a', got {name!r}")
        sm, suffix = int(match[1]), match[2]
        if not any_chip and suffix not in _CHIPS.get(sm, ()):
            known = [f"sm_{sm}{each}" for each in _CHIPS.get(sm, ())]
            known = known or [f"sm_{chip}" for chip in _CHIPS if chip >= 75]
            raise UnknownArchError(
                f"arch {name!r} is no known target; there are {', '.join(known)}"
            )
        return Arch(sm, suffix)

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
SM75 = Feature(("sm_75",))
SM80 = Feature(("sm_80",))
FP8 = Feature(("sm_89",))
SM90 = Feature(("sm_90",))
WGMMA = Feature(("sm_90a",))
SM100 = Feature(("sm_100",))
BLACKWELL_SPECIFIC = Feature(("sm_100a", "sm_100f", "sm_110a", "sm_110f", "sm_120a", "sm_120f"))
SETMAXNREG = Feature(("sm_90a", *BLACKWELL_SPECIFIC.targets))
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
