"""Which tiles of a product each cluster computes, and in what order."""

from typing import Any

from tvm.script import tirx as T

from ...compiler.expansion import Expr
from ...protocols import StreamK
from ...protocols._divisors import Divisor, fixed
from .tiling import Tiling, span_of

_BAND = 2048  # Rows of C that are finished together.


class Schedule:
    """The tiles of ``A @ B.T``, dealt out by a ``StreamK`` with the options ``cut``, or all whole.

    Tiles go down the columns of a band of rows, so that those which run together share their
    operands in L2. Every other band runs backwards, and so starts with what the last one left.
    """

    def __init__(
        self, A: Any, B: Any, tiling: Tiling, clusters: Expr, cut: dict[str, Expr]
    ) -> None:
        self.tiling, self.clusters, self.splits = tiling, clusters, cut.get("splits", 1)
        self.m, self.n, self.k = (fixed(T.cast(x, "int32")) for x in (A.shape[0], *B.shape))
        m_tiles = fixed(T.ceildiv(self.m, tiling.shape[0]))
        self.n_tiles = fixed(T.ceildiv(self.n, tiling.shape[1]))
        self.step = tiling.depth * span_of(str(A.dtype))
        tiles, steps = m_tiles * self.n_tiles, T.ceildiv(self.k, self.step)
        self.work = StreamK(tiles, steps, workers=clusters, **cut or {"whole": tiles})
        height = T.min(_BAND // tiling.shape[0], m_tiles)
        self._height, self._band = Divisor(height), Divisor(height * self.n_tiles)
        self._full_bands = fixed(T.truncdiv(m_tiles, height))
        self._last_height = Divisor(T.max(T.truncmod(m_tiles, height), 1))

    def origin(self, rank: Expr) -> tuple[Expr, Expr]:
        """The first row and column of the current tile, for that CTA of its cluster."""
        band = T.Bind(self._band.into(self.work.tile))
        within, is_full = self.work.tile - band * self._band.value, band < self._full_bands
        across = T.Bind(
            T.Select(is_full, self._height.into(within), self._last_height.into(within))
        )
        down = within - across * T.Select(is_full, self._height.value, self._last_height.value)
        m = band * self._height.value + down
        n = T.Select(T.EQ(band & 1, 0), across, self.n_tiles - 1 - across)
        x, y = self.tiling.cluster
        row, col = (m * x + rank % x) * self.tiling.rows, (n * y + rank // x) * self.tiling.columns
        return fixed(row), fixed(col)
