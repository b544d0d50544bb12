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
    ragged
        Whether K may end within a step.
    """

    width: int
    lanes: int
    rows: int
    unroll: int
    threads: int = 256
    split: bool = False
    ragged: bool = True

    @property
    def tile_rows(self) -> int:
        return self.threads // self.lanes * self.rows

    @property
    def step(self) -> int:
        return self.width * self.lanes * self.unroll


def choose(n: int, k: int, aligned: bool) -> tuple[Tiling, int]:
    """The tiling of a shape, and its ``splits``. ``aligned`` is for x and every row of W."""
    tiling = _wide(n, k) if aligned else _narrow(n, k)
    most = min(CTAS // -(-n // tiling.tile_rows), -(-k // tiling.step), MAX_SPLITS)
    return tiling._replace(ragged=k % tiling.step != 0), most if tiling.split else 1


def _wide(n: int, k: int) -> Tiling:
    if n <= 64 and k > 32768:  # A hand-over takes a microsecond, as 32768 elements do on one SM.
        return Tiling(8, 256 if n <= 32 else 32, 1, 4, split=True)
    if k <= 64:
        return Tiling(8, 8, 2, 1)
    loads = k // 8
    # Enough threads to keep the memory busy, as long as each has two loads.
    wanted = (1 << 18) // n if n < 2048 else (1 << 17) // n if n <= 8192 else 0
    least = max(8 if k <= 1152 else 32, min(wanted, -(-loads // 2), 512))
    candidates = [
        Tiling(8, lanes, 1, unroll, 256 if lanes <= 8 * unroll else max(lanes, 128))
        for lanes in (512, 256, 128, 64, 32, 16, 8)
        if least <= lanes <= max(2 * least - 1, 128)
        for unroll in ((4, 3, 2) if 16 < lanes < 512 else (4, 2))
    ]
    # A partial last step holds registers that load nothing, and so does a short unroll.
    return min(candidates, key=lambda t: -k % t.step / k + 0.04 * (4 - t.unroll) ** 2)


def _narrow(n: int, k: int) -> Tiling:
    if n <= 64 and k >= 16384:
        return Tiling(1, 256, 1, 8, split=True)
    if n <= 256 and k > 4096:
        return Tiling(1, 512, 1, 8, 512)
    if n <= 1024:
        return Tiling(1, 128, 1, 8, 128)
    return Tiling(1, 32, 2, 4, 128) if k < 2048 else Tiling(1, 64, 2, 8, 128)
