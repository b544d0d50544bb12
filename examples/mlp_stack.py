"""A stack of gated MLP layers at batch 1, in one launch of a persistent kernel.

Each layer is x += down @ (silu(gate @ n) * (up @ n)), where n = rms_norm(x) * norm. Each CTA owns a
share of every matrix's rows, and TileCounters tells it when a layer's vector is complete. Weights
depend on nothing, so one warp keeps copying them into a ring in shared memory while the rest wait.
"""

import ml_dtypes
import numpy as np
import torch
import tvm
from tvm.script import tirx as T

from tirx_sync import NamedBarrier, Pipeline, TileCounters
from tirx_sync.testing import find_device

EPS = 1e-6
WARPS = 8  # These multiply. One more copies.
THREADS = 32 * WARPS
STAGES, STAGE = 12, 8192  # The ring, and the elements in one stage of it.
# Two copies at a time fill the memory's bandwidth. More would only queue ahead of the signals.
IN_FLIGHT = 2


class Tiling:
    """How a CTA's rows of an n by k matrix fill the stages, and the warps share each stage."""

    def __init__(self, n: int, k: int, ctas: int) -> None:
        self.k, self.rows = k, n // ctas
        # How many warps share a row.
        self.parts = next((p for p in (1, 2, 4) if WARPS // p * k <= STAGE), WARPS)
        if k > STAGE or k % (256 * self.parts):
            raise ValueError(
                f"a row must be a multiple of {256 * self.parts} up to {STAGE}, got {k}"
            )
        self.stage_rows = WARPS // self.parts
        if n % (ctas * self.stage_rows) or self.rows > THREADS:
            raise ValueError(
                f"each CTA needs a multiple of {self.stage_rows} rows up to {THREADS}, "
                f"got {n / ctas:g}"
            )
        self.stages = self.rows // self.stage_rows
        self.columns = k // self.parts  # Of one warp.
        self.loads = self.columns // 256  # Of 8 elements, by each lane.


def load(space: str, words, i, pointer):
    return T.ptx[f"ld.{space}.v4.b32"](*(words[i, j] for j in range(4)), pointer)


def store_shared(pointer, words, i):
    return T.ptx["st.shared.v4.b32"](pointer, *(words[i, j] for j in range(4)))


def element(words, i, j: int):
    """The j-th of the eight bfloat16 in ``words[i]``, as a float32."""
    word = words[i, j // 2]
    return T.reinterpret("float32", word & T.uint32(0xFFFF0000) if j % 2 else word << 16)


def dot(words, vector, loads: int):
    return sum(sum(element(words, i, j) * vector[i, j] for j in range(8)) for i in range(loads))


def row_sum(sums, row, parts: int):
    return sum(sums[row * parts + part] for part in range(parts))


@T.meta_class
class Ring:
    """Stages of weights, which one thread copies and the other warps multiply."""

    def __init__(self, pool) -> None:
        self.stages = pool.alloc((STAGES, STAGE), "bfloat16", align=128)
        self.pipeline = Pipeline(
            STAGES,
            producer="tma",
            consumer="threads",
            consumers=THREADS,
            in_flight=IN_FLIGHT,
            pool=pool,
        )

    @T.inline
    def fill(self, W, tiling, layer, cta):
        size = T.meta_var(tiling.stage_rows * tiling.k)
        blocks = W.view(W.shape[0], W.shape[1] // tiling.stage_rows, size)
        for i in T.serial(tiling.stages, unroll=False):
            with self.pipeline.produce() as stage:
                block = T.meta_var(blocks[layer, cta * tiling.stages + i, :])
                # Each weight is read once.
                self.pipeline.bulk_copy(self.stages[stage, :size], block, cache_hint="evict_first")

    @T.inline
    def multiply(self, sums, vector, tiling, warp, lane):
        """Put each part of each row's product with ``vector`` in ``sums``."""
        words = T.alloc_local((tiling.loads, 4), "uint32")
        totals = T.alloc_local((tiling.stages,), "float32")
        for i in T.unroll(tiling.stages):
            with self.pipeline.consume() as stage:
                for j in T.unroll(tiling.loads):
                    at: T.let = warp * tiling.columns + 256 * j + 8 * lane
                    load("shared", words, j, self.stages.ptr_to([stage, at]))
                totals[i] = dot(words, vector, tiling.loads)
        for i in T.unroll(tiling.stages):  # Apart from the waits, so that the shuffles overlap.
            totals[i] = T.cuda.warp_sum(totals[i])
        if lane == 0:
            for i in T.unroll(tiling.stages):
                sums[i * WARPS + warp] = totals[i]


@T.inline
def fetch(words, source, staged, at, tiling, tid, team):
    """This lane's columns of ``source``. All CTAs read it at once, so each reads it only once."""
    passes = T.meta_var(-(-tiling.k // (8 * THREADS)))
    for i in T.unroll(passes):
        if 8 * (i * THREADS + tid) < tiling.k:
            load("global", words, i, source.ptr_to([8 * (i * THREADS + tid)]))
    for i in T.unroll(passes):
        if 8 * (i * THREADS + tid) < tiling.k:
            store_shared(staged.ptr_to([8 * (i * THREADS + tid)]), words, i)
    team.sync()
    for i in T.unroll(tiling.loads):
        load("shared", words, i, staged.ptr_to([at + 256 * i]))


def unpack(vector, words, loads: int, scale=None) -> None:
    for i in range(loads):
        for j in range(8):
            value = element(words, i, j)
            T.buffer_store(vector, value if scale is None else value * element(scale, i, j), [i, j])


def square_sum(words, loads: int):
    rows = ([element(words, i, j) for j in range(8)] for i in range(loads))
    return sum(sum(value * value for value in row) for row in rows)


def state_bytes(layers: int) -> int:
    return TileCounters.state_bytes(2 * layers)


def mlp_stack(layers: int, dim: int, hidden: int, ctas: int) -> tvm.tirx.PrimFunc:
    """The kernel, which updates x in place. h is scratch, and state is zeroed once."""
    wide, narrow = Tiling(hidden, dim, ctas), Tiling(dim, hidden, ctas)

    @T.prim_func
    def kernel(
        x: T.Buffer((dim,), "bfloat16"),
        norm: T.Buffer((layers, dim), "bfloat16"),
        gate: T.Buffer((layers, hidden, dim), "bfloat16"),
        up: T.Buffer((layers, hidden, dim), "bfloat16"),
        down: T.Buffer((layers, dim, hidden), "bfloat16"),
        h: T.Buffer((hidden,), "bfloat16"),
        state: T.Buffer((state_bytes(layers),), "uint8"),
    ):
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
        cta = T.cta_id([ctas])
        tid = T.thread_id([THREADS + 32])
        pool = T.SMEMPool()
        ring = Ring(pool)
        gates = pool.alloc((wide.stages * WARPS,), "float32")
        ups = pool.alloc((wide.stages * WARPS,), "float32")
        downs = pool.alloc((narrow.stages * WARPS,), "float32")
        squares = pool.alloc((WARPS,), "float32")
        staged = pool.alloc((max(dim, hidden),), "bfloat16", align=16)
        ready = TileCounters(state, 2 * layers, pool=pool)  # For h and x of each layer.
        pool.commit()
        ring.pipeline.init()
        team = NamedBarrier(THREADS)
        warp: T.let = tid // 32
        lane: T.let = tid % 32

        if tid == THREADS:
            for layer in T.serial(layers, unroll=False):
                ring.fill(gate, wide, layer, cta)
                ring.fill(up, wide, layer, cta)
                ring.fill(down, narrow, layer, cta)
        elif warp < WARPS:
            words = T.alloc_local((max(wide.loads, narrow.loads), 4), "uint32")
            scale = T.alloc_local((wide.loads, 4), "uint32")
            vector = T.alloc_local((max(wide.loads, narrow.loads), 8), "float32")
            x_at: T.let = warp % wide.parts * wide.columns + 8 * lane
            h_at: T.let = warp % narrow.parts * narrow.columns + 8 * lane
            mine: T.let = cta * narrow.rows + tid
            residual: T.float32 = T.if_then_else(tid < narrow.rows, T.float32(x[mine]), 0.0)
            for layer in T.serial(layers, unroll=False):
                for i in T.unroll(wide.loads):
                    load("global", scale, i, norm.ptr_to([layer, x_at + 256 * i]))
                if layer > 0:
                    ready.wait(2 * layer - 1, ctas, group=team)
                fetch(words, x, staged, x_at, wide, tid, team)
                unpack(vector, words, wide.loads, scale)
                square: T.float32 = T.cuda.warp_sum(square_sum(words, wide.loads))
                if lane == 0:
                    squares[warp] = square
                ring.multiply(gates, vector, wide, warp, lane)
                ring.multiply(ups, vector, wide, warp, lane)
                team.sync()
                if tid < wide.rows:  # The norm's factor is the same for every column.
                    factor: T.let = T.rsqrt(row_sum(squares, 0, wide.parts) / dim + EPS)
                    g: T.let = factor * row_sum(gates, tid, wide.parts)
                    u: T.let = factor * row_sum(ups, tid, wide.parts)
                    h[cta * wide.rows + tid] = T.cast(g / (1 + T.exp(-g)) * u, "bfloat16")
                ready.signal(2 * layer, group=team)

                ready.wait(2 * layer, ctas, group=team)
                fetch(words, h, staged, h_at, narrow, tid, team)
                unpack(vector, words, narrow.loads)
                ring.multiply(downs, vector, narrow, warp, lane)
                team.sync()
                if tid < narrow.rows:  # Every CTA has read x, since h is complete.
                    residual += row_sum(downs, tid, narrow.parts)
                    x[mine] = T.cast(residual, "bfloat16")
                ready.signal(2 * layer + 1, group=team)

    return kernel


def reference(x, norm, gate, up, down):
    """The same layers in torch. Each weight is a sequence with a tensor for each layer."""
    for n, g, u, d in zip(norm, gate, up, down, strict=True):
        normed = torch.nn.functional.rms_norm(x, n.shape, n, EPS)
        linear = torch.nn.functional.linear
        x = x + linear(torch.nn.functional.silu(linear(normed, g)) * linear(normed, u), d)
    return x


def random_inputs(layers: int, dim: int, hidden: int, device: str = "cpu") -> list[torch.Tensor]:
    """x, norm, gate, up and down, scaled so that each layer adds about as much as x holds."""
    x, norm = torch.randn(dim, device=device), 0.5 + torch.rand(layers, dim, device=device)
    shapes = (hidden, dim), (hidden, dim), (dim, hidden)
    weights = (torch.randn(layers, n, k, device=device) / k**0.5 for n, k in shapes)
    return [tensor.bfloat16() for tensor in (x, norm, *weights)]


def relative_error(result: torch.Tensor, inputs: list[torch.Tensor]) -> float:
    """The distance from torch's result in float32, over that result's norm."""
    exact = reference(*(tensor.float() for tensor in inputs))
    return float((result.float() - exact).norm() / exact.norm())


def main() -> None:
    device = find_device("sm_90a")
    layers, dim, hidden, ctas = (3, 256, 512, 4) if device.simulated else (16, 1024, 3072, 64)
    torch.manual_seed(0)
    inputs = random_inputs(layers, dim, hidden)
    x, *weights = (tensor.float().numpy().astype(ml_dtypes.bfloat16) for tensor in inputs)
    h, state = np.zeros(hidden, x.dtype), np.zeros(state_bytes(layers), "uint8")
    device.run(mlp_stack(layers, dim, hidden, ctas), x, *weights, h, state)
    error = relative_error(torch.from_numpy(x.astype("float32")), inputs)
    assert error < 0.02, error
    print(f"{layers} layers in one launch are within {error:.2%} of torch, on {device}.")


if __name__ == "__main__":
    main()
