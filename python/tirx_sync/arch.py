"""Each GPU target's features and limits: plain data, with no TVM import."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    """One compute capability. Sizes are in bytes, and agree with CCCL's ``arch_traits.h``.

    Attributes
    ----------
    shared_per_sm, threads_per_sm, blocks_per_sm, registers_per_sm
        What the blocks that are resident on one SM share.
    shared_per_block
        The most static and dynamic shared memory that a block can opt in to.
    oversized_shared
        The same for a launch that allows oversized shared memory, by CuTe DSL's table, or 0.
    reserved_shared
        What the driver adds to each block's shared memory.
    suffixes
        Those that its targets may have beside none, as in ``sm_90a``.
    sm_count
        The SMs that a simulated GPU has by default. Boards differ in this.
    """

    shared_per_sm: int
    shared_per_block: int
    reserved_shared: int
    threads_per_sm: int
    blocks_per_sm: int
    suffixes: str = ""
    sm_count: int = 80
    threads_per_block: int = 1024
    static_shared: int = 48 << 10
    registers_per_sm: int = 1 << 16
    oversized_shared: int = 0


_K = 1024

OLDEST_SM = 75
"""CUDA 13 compiles for this and later chips."""

# sm_101 is the earlier name of sm_110.
CHIPS = {
    50: Chip(64 * _K, 48 * _K, 0, 2048, 32),
    52: Chip(96 * _K, 48 * _K, 0, 2048, 32),
    53: Chip(64 * _K, 48 * _K, 0, 2048, 32),
    60: Chip(64 * _K, 48 * _K, 0, 2048, 32),
    61: Chip(96 * _K, 48 * _K, 0, 2048, 32),
    62: Chip(64 * _K, 48 * _K, 0, 2048, 32),
    70: Chip(96 * _K, 96 * _K, 0, 2048, 32),
    72: Chip(96 * _K, 96 * _K, 0, 2048, 32),
    75: Chip(64 * _K, 64 * _K, 0, 1024, 16),
    80: Chip(164 * _K, 163 * _K, _K, 2048, 32, sm_count=108),
    86: Chip(100 * _K, 99 * _K, _K, 1536, 16),
    87: Chip(164 * _K, 163 * _K, _K, 1536, 16),
    88: Chip(100 * _K, 99 * _K, _K, 1536, 16),
    89: Chip(100 * _K, 99 * _K, _K, 1536, 24),
    90: Chip(228 * _K, 227 * _K, _K, 2048, 32, "a", sm_count=132),
    100: Chip(228 * _K, 227 * _K, _K, 2048, 32, "af", sm_count=148),
    101: Chip(228 * _K, 227 * _K, _K, 1536, 24, "af", sm_count=148),
    103: Chip(228 * _K, 227 * _K, _K, 2048, 32, "af", sm_count=148),
    107: Chip(228 * _K, 227 * _K, _K, 1024, 16, "af", sm_count=148, oversized_shared=327 * _K),
    110: Chip(228 * _K, 227 * _K, _K, 1536, 24, "af", sm_count=148),
    120: Chip(100 * _K, 99 * _K, _K, 1536, 24, "af"),
    121: Chip(100 * _K, 99 * _K, _K, 1536, 24, "af"),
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
        suffixes = ("", *CHIPS[sm].suffixes) if sm in CHIPS else ()
        if not any_chip and suffix not in suffixes:
            known = [f"sm_{sm}{each}" for each in suffixes]
            known = known or [f"sm_{chip}" for chip in CHIPS if chip >= OLDEST_SM]
            raise UnknownArchError(
                f"arch {name!r} is no known target; there are {', '.join(known)}"
            )
        return Arch(sm, suffix)

    def __str__(self) -> str:
        return f"sm_{self.sm}{self.suffix}"

    @property
    def chip(self) -> Chip:
        """Its limits. A chip that this package does not know gets those of the one before it."""
        return CHIPS[max((sm for sm in CHIPS if sm <= self.sm), default=min(CHIPS))]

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
