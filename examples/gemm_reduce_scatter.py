"""A GEMM fused with its reduce-scatter, on simulated GPUs: each gets its rows of the sum."""

import torch
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

from tirx_sync import PeerFlags, PeerGroup, SymmetricLayout, sim
from tirx_sync.kernels import GemmMainloop, SymmetricMemory

WORLD, ROWS, N, K, CTAS = 4, 128, 192, 128, 3  # Each rank gets ROWS rows.
M, TILES = WORLD * ROWS, WORLD * ROWS // 128 * N // 64
LAYOUT = SymmetricLayout(WORLD, slots=CTAS, parts=((M, N), "bfloat16"), ready=PeerFlags(TILES))


@T.prim_func
def gemm_reduce_scatter(
    peers: T.Buffer((WORLD,), "int64"),
    rank: T.int32,
    multicast: T.int64,
    A: T.Buffer((M, K), "bfloat16"),
    B: T.Buffer((N, K), "bfloat16"),
    out: T.Buffer((ROWS, N), "bfloat16"),
):
    T.device_entry()
    gemm = GemmMainloop(A, B, clusters=CTAS, tile_n=64)
    team = PeerGroup(peers, rank, multicast=multicast, layout=LAYOUT, group=gemm.threads)

    @T.inline
    def epilogue(tile):
        parts, row = T.meta_var((team.view(LAYOUT.parts), tile.row + gemm.thread))
        product, values = T.alloc_local((64,), "float32"), T.alloc_local((64,), "bfloat16")
        tile.read(product)
        tile.release()
        Tx.cast(values[:], product[:])
        Tx.copy(parts[row, tile.col : tile.col + 64], values[:])
        team.flag(LAYOUT.ready, tile.index).signal(tile.row // ROWS)
        if tile.row // ROWS == rank:
            team.flag(LAYOUT.ready, tile.index).wait()
            team.load_reduce(values, parts[row, tile.col])
            Tx.copy(out[row % ROWS, tile.col : tile.col + 64], values[:])

    gemm.run(epilogue, after=team.barrier)  # The next launch may then overwrite the parts.


if __name__ == "__main__":
    As, Bs = (torch.randn(WORLD, rows, K).bfloat16() for rows in (M, N))
    expected = (As.float() @ Bs.float().mT).sum(0).view(WORLD, ROWS, N)
    for multicast in (True, False):
        machine, outs = sim.Machine(WORLD), torch.zeros_like(expected).bfloat16()
        ranks = SymmetricMemory.simulate(machine, LAYOUT, multicast=multicast)
        for memory, *tensors in zip(ranks, As, Bs, outs, strict=True):
            memory.launch(gemm_reduce_scatter, *tensors)
        machine.synchronize()
        torch.testing.assert_close(outs.float(), expected, rtol=2**-7, atol=0.3)
    print(f"Each of {WORLD} simulated GPUs holds its rows of the sum.")
