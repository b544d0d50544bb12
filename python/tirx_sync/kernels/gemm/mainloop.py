"""A persistent, warp-specialized GEMM on Hopper or Blackwell, for any epilogue."""

from collections.abc import Callable
from typing import Any, Literal

import tvm
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from ...arch import Arch
from ...compiler import operands
from ...compiler.expansion import BrokenRule, Expr
from ...protocols import NamedBarrier, StoreRing
from ...protocols._args import checked, index, static
from .blackwell import Blackwell
from .hopper import HopperRows, HopperStore
from .roles import Epilogue, GemmTile, Hook
from .schedule import Schedule
from .tiling import BLACKWELL, HOPPER, INPUTS, OUTPUTS, ROWS, Tiling, span_of

Elementwise = Callable[[Expr, Expr, Expr], Expr]


@T.meta_class
class GemmMainloop:
    """Computes ``A @ B.T`` tile by tile, for :meth:`store` or for an epilogue given to :meth:`run`.

    Make it right after ``T.device_entry()``: it declares the grid and the CTA's warps.

    Parameters
    ----------
    A, B
        Kernel arguments of shapes ``(M, K)`` and ``(N, K)``, with rows aligned to 16 bytes. Both
        are float16, bfloat16, float8_e4m3fn or float8_e5m2.
    clusters
        How many CTAs, or clusters of two, share the tiles. Each CTA takes a whole SM.
    arch
        The target: ``"sm_90a"``, or one with tensor memory.
    cta_group, tile_n
        A tile has ``128 * cta_group`` rows and ``tile_n`` columns. Blackwell takes 64, 128 or 256,
        by default 256. Hopper takes any multiple of 16 up to 256, or for fp8 192, by default 128.
    workspace
        ``(state, scratch)``, in the sizes of :meth:`workspace_bytes`; the state is zeroed once.
        With it the last waves are cut along K, as by ``StreamK``, and summed before the epilogue.
    splits
        Cut every tile's K into so many shares instead. Without a workspace, each reaches the
        epilogue by itself.

    Attributes
    ----------
    pool
        The kernel's ``SMEMPool``. What the epilogue leaves of it becomes the stages of A and B.
    threads
        The ``NamedBarrier`` of the epilogue's 128 threads, to use as a protocol's ``group``.
    thread
        This thread's index among them, and its row of each tile.
    cta
        This CTA's index in the grid.

    Examples
    --------
    >>> gemm = GemmMainloop(A, B, clusters=132, arch="sm_90a")
    >>> gemm.store(C, lambda value, row, col: T.max(value + bias[col], 0.0))
    """

    @checked
    def __init__(
        self,
        A: Any,
        B: Any,
        *,
        clusters: Expr,
        arch: str = "sm_100a",
        cta_group: Literal[1, 2] = 1,
        tile_n: int | None = None,
        workspace: tuple[Any, Any] | None = None,
        splits: Expr = None,
    ) -> None:
        _check_operands(A, B)
        families = [each for each in (HOPPER, BLACKWELL) if each.feature.on(Arch.parse(arch))]
        if not families:
            raise BrokenRule(f"arch must be {HOPPER.feature} or {BLACKWELL.feature}, got {arch!r}")
        if tile_n is None:
            tile_n = 128 if HOPPER in families else 256
        widths = families[0].widths_for(operands.bits_of(str(A.dtype)) // 8)
        cluster = operands.choice("cta_group", cta_group, (1, 2)), 1
        tiling = Tiling(families[0], ROWS, static("tile_n", tile_n, widths), cluster)
        if workspace is not None and not (isinstance(workspace, tuple) and len(workspace) == 2):
            raise BrokenRule(f"workspace must be (state, scratch), got {operands.show(workspace)}")
        cut: dict[str, Expr] = {"splits": 0} if workspace else {}
        if splits is not None:
            splits = index("splits", splits, range(1, 2**31))
            cut = {} if operands.constant(splits) == 1 else {"splits": splits}
        schedule = Schedule(A, B, tiling, index("clusters", clusters, range(1, 2**30)), cut)
        self._start(A, B, schedule, workspace or ())

    def _start(self, A: Any, B: Any, schedule: Schedule, workspace: tuple[Any, ...]) -> None:
        self._A, self._B, self._schedule, self._workspace = A, B, schedule, workspace
        tiling = schedule.tiling
        self._on_hopper = tiling.family is HOPPER
        self.cta_group: Any = tiling.cluster[0]
        self.m, self.n, self.tile_n, self.splits = (
            schedule.m,
            schedule.n,
            tiling.columns,
            schedule.splits,
        )
        self._rank = T.cta_id_in_cluster([tiling.ctas])
        self.cta = T.cta_id([schedule.clusters * tiling.ctas])
        self.warp = T.warp_id()  # The roles say how many there are.
        self.lane = T.lane_id([32])
        self.thread = self.warp * 32 + self.lane
        self.threads = NamedBarrier(ROWS)
        self.pool = T.SMEMPool()

    @staticmethod
    def workspace_bytes(slots: int, *, cta_group: int = 1, tile_n: int = 256) -> tuple[int, int]:
        """The sizes of the state and the scratch, for ``StreamK.slots`` shares.

        ``3 * clusters`` serve any M, N and K. With ``splits``, each tile takes that many.
        """
        words, floats = Tiling(HOPPER, ROWS, tile_n, (cta_group, 1)).workspace(slots)
        return 4 * words, 4 * floats

    @checked
    def run(
        self, epilogue: Epilogue, *, before: Hook = lambda: None, after: Hook = lambda: None
    ) -> None:
        """Commit the pool, and run every role to its end.

        The epilogue's threads call ``before()``, then ``epilogue(tile)`` for each
        :class:`GemmTile` of this CTA, then ``after()``. Each is a ``T.inline`` function. All three
        run after ``griddepcontrol.wait``, so the kernel may be a dependent launch. The MMAs of the
        next tile run meanwhile. On Hopper the tile takes ``512 * tile_n`` bytes of the pool.
        """
        (HopperRows if self._on_hopper else Blackwell)(self).run(epilogue, before, after)

    @checked
    def store(self, C: Any, function: Elementwise | None = None) -> None:
        """As :meth:`run`, with an epilogue that rounds the product and stores it to ``C``.

        ``function(value, row, col)`` gives what to store for each float32 element. On Hopper this
        works in the MMAs' own registers. It may read that element of ``C``, which is as for
        :class:`TileStore`.
        """
        if not tvm.tirx.is_buffer_var(C) or len(C.shape) != 2:
            raise BrokenRule(f"C must be a matrix, got {operands.show(C)}")
        operands.choice("the dtype of C", str(C.dtype), OUTPUTS)
        if not self._workspace and operands.constant(self.splits) != 1:
            raise BrokenRule("with splits, it needs a workspace in which to add the shares")
        if self._on_hopper:
            HopperStore(self, C, function).run()
        else:
            output = TileStore(self, C)
            self.run(lambda tile: self._store_rows(tile, output, function), after=output.wait)

    @T.inline
    def _store_rows(self, tile: GemmTile, output: "TileStore", function: Any) -> None:
        values = T.alloc_local((output.chunk,), "float32")
        columns: T.let = T.Select(tile.row < self.m, T.min(self.tile_n, self.n - tile.col), 0)
        for at in T.serial(0, columns, step=output.chunk):
            tile.read(values, at)
            for i in T.unroll(output.chunk):
                place = T.meta_var((tile.row + self.thread, tile.col + at + i))
                values[i] = self._apply(function, values[i], *place)
            output.store(values, tile.row, tile.col + at)

    def _apply(self, function: Elementwise | None, value: Expr, row: Expr, col: Expr) -> Expr:
        """An element beyond the edge is never stored, and is given the indices of one within."""
        if function is None:
            return value
        result = function(value, T.min(row, self.m - 1), T.min(col, self.n - 1))
        return T.cast(result, "float32")


def _check_operands(A: Any, B: Any) -> None:
    for name, matrix in ("A", A), ("B", B):
        if not tvm.tirx.is_buffer_var(matrix) or len(matrix.shape) != 2:
            raise BrokenRule(f"{name} must be a matrix, got {operands.show(matrix)}")
    operands.choice("the dtype of A", str(A.dtype), INPUTS)
    operands.choice("the dtype of B", str(B.dtype), (str(A.dtype),))
    lengths = [operands.constant(matrix.shape[1]) for matrix in (A, B)]
    if None not in lengths and lengths[0] != lengths[1]:
        raise BrokenRule(f"the rows of A and B must be of one length, got {lengths}")


@T.meta_class
class TileStore:
    """Sends a :class:`GemmMainloop` epilogue's results to a matrix by TMA, clipped to its edges.

    Make it before ``gemm.run``, and pass its ``wait`` as ``after``. It takes 32 KiB of the pool.

    Parameters
    ----------
    gemm
        The main loop.
    C
        A kernel argument whose rows are whole multiples of 16 bytes, and so aligned.

    Attributes
    ----------
    chunk
        The columns of one ``store``: 128 bytes of ``C``.

    Examples
    --------
    >>> output = TileStore(gemm, C)
    >>> @T.inline
    ... def epilogue(tile):
    ...     values = T.alloc_local((output.chunk,), "float32")
    ...     for at in range(0, gemm.tile_n, output.chunk):
    ...         tile.read(values, at)
    ...         output.store(values, tile.row, tile.col + at)
    >>> gemm.run(epilogue, after=output.wait)
    """

    def __init__(self, gemm: GemmMainloop, C: Any) -> None:
        self._thread, self._C, self._dtype = gemm.thread, C, str(C.dtype)
        self.chunk = span_of(self._dtype)
        self._tiles = gemm.pool.alloc_tcgen05_mma_AB((2, ROWS, self.chunk), self._dtype)
        self._ring = StoreRing(2, group=gemm.threads)

    @T.inline
    def store(self, values: Any, row: Any, col: Any) -> None:
        """Round each thread's local ``values``, and start storing them at ``row + thread``."""
        with self._ring.produce() as stage:
            if str(values.dtype) == self._dtype:
                Tx.copy(self._tiles[stage, self._thread, :], values[:])
            else:
                rounded = T.alloc_local((self.chunk,), self._dtype)
                Tx.cast(rounded[:], values[:])
                Tx.copy(self._tiles[stage, self._thread, :], rounded[:])
            box = T.meta_var(self._C[row : row + ROWS, col : col + self.chunk])
            self._ring.copy(box, self._tiles[stage, :, :], prefetch_tensormap=True)

    def wait(self) -> None:
        """Wait until the stores are complete. All the epilogue's threads call it."""
        self._ring.tail()
