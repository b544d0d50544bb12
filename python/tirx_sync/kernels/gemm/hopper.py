"""The MMA role on Hopper: each warpgroup multiplies 64 rows of a tile into its registers.

:class:`HopperStore` stores them from there. :class:`HopperRows` passes them through shared memory
to an epilogue that has a thread for each row, as on Blackwell.
"""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tvm.script import tirx as T

from ...compiler import operands, swizzles
from ...compiler.expansion import Expr
from ...protocols import NamedBarrier, Pipeline, StoreRing
from ...protocols._build import emit, when
from ...protocols._memory import local_elements
from .roles import Epilogue, Hook, Roles, RowEpilogue
from .tiling import ROWS, SHARED_ROOM, SPAN, WGMMA_ROWS, span_of

if TYPE_CHECKING:
    from .mainloop import Elementwise, GemmMainloop

_MMA_BYTES = 32  # Of a row, in one wgmma.
_WARP_ROWS = 16
_PREFETCHED_SPANS = 2
_LEAST_STAGES = 4  # The stores get a second stage only if the loads keep so many.
# The registers of a thread that loads and of one that multiplies, by the warpgroups that multiply.
_REGISTERS = {1: (248, 248), 2: (40, 232), 3: (32, 160)}
_OTHER_REGISTERS = 40  # Beside the accumulators and the shares.


def _is_fp8(gemm: "GemmMainloop") -> bool:
    return operands.bits_of(str(gemm._A.dtype)) == 8


class _Hopper(Roles):
    def __init__(self, gemm: "GemmMainloop") -> None:
        tiling = gemm._schedule.tiling
        self.groups, self.size = tiling.rows // WGMMA_ROWS, tiling.columns // 2
        consumer = {"consumer": "wgmma", "consumers": 128 * self.groups, "cluster": tiling.cluster}
        super().__init__(gemm, **consumer, lag=0 if _is_fp8(gemm) else 1)

    @T.inline
    def feed(self) -> None:
        """Load, and let the stream's next kernel start once nothing is left to load."""
        self.load()
        T.ptx["griddepcontrol.launch_dependents"]()
        self.ring.tail()

    def position(self, warp: Expr, i: Expr) -> tuple[Expr, Expr]:
        """The row and column in the tile of this thread's accumulator ``i``."""
        lane = self.gemm.lane
        return _WARP_ROWS * warp + lane // 4 + i // 2 % 2 * 8, i // 4 * 8 + lane % 4 * 2 + i % 2

    @T.inline
    def multiply(self, acc: Any, group: Expr) -> None:
        """Start the current piece's product. ``ring.drain(acc)`` ends it."""
        if _is_fp8(self.gemm):  # Its MMAs add with too few bits, so each step is added in float32.
            part = T.alloc_local((self.size,), "float32")
            for i in T.unroll(self.size):
                acc[i] = 0.0
            for _ in T.serial(self.work.steps, unroll=False):
                self._step(part, group, False)
                self.ring.drain(part)
                for i in T.unroll(self.size):
                    acc[i] += part[i]
        else:
            for step in T.serial(self.work.steps, unroll=False):
                self._step(acc, group, step > 0)

    def _step(self, acc: Any, group: Expr, accumulate: Expr) -> None:
        k = span_of(self.dtype) * _MMA_BYTES // SPAN
        options = {"M": WGMMA_ROWS, "N": self.tiling.columns, "K": k, "in_dtype": self.dtype}
        options |= {"out_dtype": "float32", "transA": False, "transB": False}
        options |= {"scaleA": 1, "scaleB": 1}
        descs = T.alloc_local((2,), "uint64")
        with self.ring.consume() as stage:
            for i, at in itertools.product(
                range(self.tiling.depth), range(0, span_of(self.dtype), k)
            ):
                # Where A is short, the MMA reads on into B, for rows that are never stored.
                for j, row in enumerate((WGMMA_ROWS * group, self.tiling.a_rows)):
                    tile = self.tiles.ptr_to([stage, i, row, at])
                    emit(T.ptx.wgmma.encode_matrix_descriptor(descs[j], tile))
                adds = i + at > 0 or accumulate
                emit(T.ptx.wgmma.mma_async.ss(descs[0], descs[1], acc, scaleD=adds, **options))


class HopperRows(_Hopper, RowEpilogue):
    """Warps 0 to 3 run the epilogue, 4 to 11 multiply, and 12 loads."""

    def __init__(self, gemm: "GemmMainloop") -> None:
        T.thread_id([3 * 128 + 32])
        self._rows = gemm.pool.alloc((ROWS, gemm.tile_n + 4), "float32", align=16)  # Off one bank.
        super().__init__(gemm)
        self.accumulators = Pipeline(
            1, producer="threads", consumer="threads", producers=256, consumers=ROWS, pool=gemm.pool
        )
        self._sums = self.share_sum(gemm.tile_n, gemm.threads)
        gemm.pool.commit()
        self.ring.init(self.accumulators)

    @T.inline
    def run(self, epilogue: Epilogue, before: Hook, after: Hook) -> None:
        warp = T.meta_var(self.gemm.warp)
        T.ptx["griddepcontrol.wait"]()
        if warp < 4:
            self.drain(self._sums, epilogue, before, after)
        elif warp < 12:
            acc = T.alloc_local((self.size,), "float32")
            while self.work.valid():
                self.multiply(acc, warp // 4 - 1)
                self.ring.drain(acc)
                with self.accumulators.produce():
                    for i in T.unroll(self.size):
                        row, col = T.meta_var(self.position(warp - 4, i))
                        self._rows[row, col] = acc[i]
                self.work.next_tile()
        elif T.cuda.elect_sync():
            self.feed()

    def read(self, dst: Any, count: int, stage: Expr, col: Expr) -> None:
        for i, value in enumerate(local_elements("dst", dst, "float32", count)):
            T.buffer_store(value.source, self._rows[self.gemm.thread, col + i], list(value.indices))

    def write(self, src: Any, count: int, stage: Expr, col: Expr) -> None:
        with T.unroll(count) as i:
            T.buffer_store(self._rows, src[i], [self.gemm.thread, col + i])


class HopperStore(_Hopper):
    """The first warpgroups multiply, and each warp stores its own rows. The next warp loads."""

    def __init__(self, gemm: "GemmMainloop", C: Any, function: "Elementwise | None") -> None:
        tiling, self._C, self._function = gemm._schedule.tiling, C, function
        groups, warps = tiling.rows // WGMMA_ROWS, tiling.rows // _WARP_ROWS
        needs_many = tiling.columns * (1 + _is_fp8(gemm)) > 128 or bool(gemm._workspace)
        self._moves_registers = groups > 1 and needs_many  # That takes a whole warpgroup to load.
        T.thread_id([128 * groups + (128 if self._moves_registers else 32)])

        itemsize = operands.bits_of(str(C.dtype)) // 8
        row_bytes = tiling.columns * itemsize
        span = min(SPAN, row_bytes & -row_bytes)
        spare = (SHARED_ROOM - _LEAST_STAGES * tiling.stage_bytes) // tiling.rows
        stages = min(row_bytes, SPAN * (2 if spare >= 2 * SPAN else 1)) // span
        self._chunk = span // itemsize
        shape = warps, stages, _WARP_ROWS, self._chunk
        if tiling.swapped:
            shape, span = (warps, stages, self._chunk, _WARP_ROWS), _WARP_ROWS * itemsize
        layout = swizzles.layout(str(C.dtype), span, shape)
        self._staged = gemm.pool.alloc(shape, str(C.dtype), align=1024, layout=layout)
        self._stores = StoreRing(stages, group="warp")

        super().__init__(gemm)
        group = NamedBarrier(128, groups=groups, index=gemm.warp // 4 if groups > 1 else 0)
        free = (_REGISTERS[groups][1] - self.size - _OTHER_REGISTERS) // 8 * 8
        self._sums = self.share_sum(self.size, group, free, groups, gemm.warp // 4)
        gemm.pool.commit()

    @T.inline
    def run(self) -> None:
        warp, work, registers = T.meta_var((self.gemm.warp, self.work, _REGISTERS[self.groups]))
        if warp > 0:  # Warp 0 initializes the barriers.
            self._prefetch(self.gemm.thread - 32)
        self.ring.init()
        if warp >= 4 * self.groups:
            if self._moves_registers:
                T.ptx.setmaxnreg(False, registers[0])
            if warp == 4 * self.groups:
                if T.cuda.elect_sync():
                    self.feed()
        else:
            if self._moves_registers:
                T.ptx.setmaxnreg(True, registers[1])
            acc = T.alloc_local((self.size,), "float32")
            T.ptx["griddepcontrol.wait"]()
            while work.valid():
                self.multiply(acc, warp // 4)
                self._store(acc, *self.origin())
                work.next_tile()
            self._stores.tail(read=True)

    @T.inline
    def _prefetch(self, thread: Expr) -> None:
        """Bring the start of the caller's B into L2, while the stream's previous kernel drains."""
        gemm, tiling = T.meta_var((self.gemm, self.tiling))
        if self.work.valid():
            top, left = T.meta_var(self.origin())
            ends = T.meta_var(
                [(gemm._B, left, tiling.columns, gemm.n), (gemm._A, top, tiling.rows, gemm.m)]
            )
            matrix, first, rows, end = T.meta_var(ends[tiling.swapped])
            for line in T.serial(
                thread, rows * _PREFETCHED_SPANS, step=128 * self.groups, unroll=False
            ):
                row: T.let = first + line // _PREFETCHED_SPANS
                ahead: T.let = line % _PREFETCHED_SPANS * span_of(self.dtype)
                at: T.let = self.work.first_step * gemm._schedule.step + ahead
                if row < end and at < gemm._schedule.k:
                    T.ptx["prefetch.global.L2"](matrix.ptr_to([row, at]))

    def loaded_origin(self, row: Expr, col: Expr) -> tuple[Expr, Expr]:
        """TMA is slow beyond an edge, so a tile there moves inward, by whole boxes of the store."""

        def inward(start: Expr, length: int, end: Expr, unit: int) -> Expr:
            return T.Bind(start - T.min(T.max(start + length - end, 0) & -unit, start))

        return (
            inward(row, self.tiling.rows, self.gemm.m, _WARP_ROWS),
            inward(col, self.tiling.columns, self.gemm.n, self._chunk),
        )

    def _store(self, acc: Any, first_row: Expr, first_col: Expr) -> None:
        sums, gemm, chunk = self._sums, self.gemm, self._chunk
        row, col = self.loaded_origin(first_row, first_col)
        top = row + _WARP_ROWS * gemm.warp
        is_wanted = T.And(first_row <= top, top < gemm.m)
        self.ring.drain(acc)
        if sums:
            sums.reduce(acc, pred=is_wanted)

        def value(i: Expr) -> Expr:
            y, x = self.position(gemm.warp, i)
            return gemm._apply(self._function, acc[i], row + y, col + x)

        with when(is_wanted), when(sums.last if sums else True):
            with T.unroll(self.tiling.columns // chunk) as i, self._stores.produce() as stage:
                left, staged = col + i * chunk, self._staged[gemm.warp, stage, :, :]
                # The function may read C, so it must not run for columns that others store.
                with when(T.And(first_col <= left, left < gemm.n) if self._function else True):
                    self._stage(lambda j: value(i * chunk // 2 + j), stage)
                with when(first_col <= left):
                    axes = slice(top, top + _WARP_ROWS), slice(left, left + chunk)
                    box = self._C[axes[::-1] if self.tiling.swapped else axes]
                    self._stores.copy(box, staged, prefetch_tensormap=True)

    def _stage(self, value: Callable[[Expr], Expr], stage: Expr) -> None:
        """Round this thread's values of one chunk, and write them to shared memory."""
        dtype, warp, lane = str(self._C.dtype), self.gemm.warp, self.gemm.lane
        if dtype == "float32":
            with T.unroll(self._chunk // 4) as pair:
                to = self._staged.ptr_to([warp, stage, *self.position(0, 2 * pair)])
                emit(T.ptx["st.shared.v2.f32"](to, value(2 * pair), value(2 * pair + 1)))
            return
        words = T.alloc_local((4,), "uint32")
        pack = T.ptx[f"cvt.rn.{'f16' if dtype == 'float16' else 'bf16'}x2.f32"]
        with T.unroll(self._chunk // 16) as block:
            for i in range(4):
                emit(pack(words[i], value(8 * block + 2 * i + 1), value(8 * block + 2 * i)))
            place = lane % 16, 16 * block + lane // 16 * 8
            if swapped := self.tiling.swapped:
                place = 16 * block + lane // 16 * 8 + lane % 8, lane // 8 % 2 * 8
            to = self._staged.ptr_to([warp, stage, *place])
            emit(T.ptx.stmatrix(swapped, 4, ".b16", to, *(words.ptr_to([i]) for i in range(4))))
