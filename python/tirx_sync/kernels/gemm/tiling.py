"""The shapes of a GEMM's tiles, and the matrices that TMA can take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm
from tvm.script import tirx as T
from tvm.tirx.layout import S, TileLayout

from ...arch import TCGEN05, WGMMA, Feature

INPUTS = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
OUTPUTS = ("float16", "bfloat16", "float32")
ROWS = 128  # One for each lane of tensor memory, and for each thread of an epilogue.
WGMMA_ROWS = 64
SPAN = 128  # Bytes in a row of every shared tile, which is the widest swizzle.
MOST_STAGES = 16
SHARED_ROOM = 226 * 1024  # What the barriers leave.


@dataclass(frozen=True, eq=False)
class Family:
    """The chips that one GEMM serves. ``sms`` stands for a GPU's when the tensors are on none."""

    name: str
    feature: Feature
    sms: int
    widths: Sequence[int]
    fp8_widths: Sequence[int]

    def widths_for(self, itemsize: int) -> Sequence[int]:
        return self.fp8_widths if itemsize == 1 else self.widths


# An fp8 wgmma needs a second set of accumulators.
HOPPER = Family("gemm_sm90", WGMMA, 132, range(16, 257, 16), range(16, 193, 16))
BLACKWELL = Family("gemm_sm100", TCGEN05, 148, (256, 128, 64), (256, 128, 64))


class Tiling(NamedTuple):
    """What a GEMM kernel is compiled for.

    Attributes
    ----------
    rows, columns
        One CTA's part of a tile.
    cluster
        The CTAs of a tile, along M and along N. On Blackwell, two along M are a pair.
    depth
        The spans of K in one stage. Two halve the synchronization of a small tile.
    most_m
        If not 0, M is at most this and ``rows``. Only so many rows of A are then loaded, since TMA
        is slow to fill in those beyond the edge.
    swapped
        Whether the kernel computes ``B @ A.T``, and stores its transpose. A tile's rows come in
        steps of 64 and its columns in steps of 16, so this can fit M more closely.
    """

    family: Family
    rows: int
    columns: int
    cluster: tuple[int, int] = (1, 1)
    depth: int = 1
    most_m: int = 0
    swapped: bool = False

    @property
    def ctas(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of a cluster's tile."""
        return self.rows * self.cluster[0], self.columns * self.cluster[1]

    @property
    def a_rows(self) -> int:
        """The rows of A in a stage. B's follow them, and an MMA may read on into those."""
        return max(self.most_m, self.rows - self.columns) if self.most_m else self.rows

    @property
    def b_rows(self) -> int:
        return self.columns // (self.ctas if self.family is BLACKWELL else 1)

    @property
    def stage_bytes(self) -> int:
        return self.depth * (self.a_rows + self.b_rows) * SPAN

    def workspace(self, slots: int) -> tuple[int, int]:
        """The words of state and the floats of scratch for so many shares of a cluster's tile."""
        teams = slots * self.ctas * self.rows // WGMMA_ROWS
        return 2 * teams, teams * WGMMA_ROWS * self.columns


def span_of(dtype: str) -> int:
    """The elements in a row of a shared tile."""
    return 8 * SPAN // int(tvm.DataType(dtype).bits)


def match_matrix(handle: Any, rows: Any, columns: Any, dtype: str) -> Any:
    """A matrix whose rows are any multiple of 16 bytes apart."""
    shape, strides = (rows, columns), (T.int64(), T.int64(1))
    # DLPack leaves the stride of a single row arbitrary, and TMA checks it all the same.
    pitch = T.Select(rows == 1, T.ceildiv(columns, 16) * 16, strides[0])
    layout = TileLayout(S[shape : (pitch, 1)])
    return T.match_buffer(handle, shape, dtype, strides=strides, layout=layout, align=16)
