"""How ``splitk_gemv`` shares a matrix among its threads.

The choice ignores the GPU, so that every GPU adds in the same order.
"""

from __future__ import annotations

from typing import NamedTuple

CTAS = 512  # About one wave.
MAX_SPLITS = 32  # One for each lane of the warp that adds them up.
MAX_SPLIT_ROWS = 8  # Of a tile whose K is split across CTAs.


class Tiling(NamedTuple):
    """One step of a CTA along K.

    Attributes
    ----------
    width
        The elements of a load: 8, or 1 where rows are not 16-byte aligned.
    lanes
        The threads that share a row.
    rows, unroll
        A thread has ``rows * unroll`` loads of W in flight: that many rows by that many loads.
    threads
        Of a CTA.
    split
        Whether several CTAs may share a tile's K.
    """

    width: int
    lanes: int
    rows: int
    unroll: int
    threads: int = 256
    split: bool = False

    @property
    def tile_rows(self) -> int:
        return self.threads // self.lanes * self.rows

    @property
    def step(self) -> int:
        return self.width * self.lanes * self.unroll


def choose(n: int, k: int, aligned: bool) -> tuple[Tiling, int]:
    """The tiling of a shape, and its ``splits``. ``aligned`` is for x and every row of W."""
    tiling = _wide(n, k) if aligned else _narrow(n, k)
    if not tiling.split:
        return tiling, 1
    return tiling, min(CTAS // -(-n // tiling.tile_rows), k // 1024, MAX_SPLITS)


def _wide(n: int, k: int) -> Tiling:
    if n < 128 and k > 32768:  # The hand-over takes a microsecond, as an SM's 32768 elements do.
        return Tiling(8, 32, 1, 4, split=True)
    if k <= 128 or (k < 2048 and n * k >= 1 << 24):  # Short steps leave no lane idle in the last.
        return Tiling(8, 8 if k <= 64 or k % 128 else 16, 2, 1)
    unroll = 2 if k <= 512 else 4
    lanes = 1 << (-(-k // (8 * unroll)) - 1).bit_length()  # One step covers a row,
    lanes = min(lanes, 512 if n <= 256 else 256 if n <= 1024 else 128)  # if the GPU has room.
    return Tiling(8, lanes, 1, unroll, max(lanes, 128))


def _narrow(n: int, k: int) -> Tiling:
    if k < 2048:
        return Tiling(1, 32, 1, 4)
    return Tiling(1, 64, 2, 8, 128, split=n <= 1024)
