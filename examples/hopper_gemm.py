"""C = A @ B.T on Hopper: persistent and warp-specialized, in clusters of two that share B.

One thread feeds a Pipeline by TMA. Two warpgroups multiply, and each stores its half of a tile
through a StoreRing. The nine lines that synchronize end in `# sync`.
"""

import numpy as np
import tvm
from tvm.script import tirx as T

from tirx_sync import NamedBarrier, Pipeline, StoreRing
from tirx_sync.testing import find_device

BM, BN, BK, STAGES = 128, 256, 64, 4
MMA = {"M": 64, "N": BN, "K": 16, "in_dtype": "float16", "out_dtype": "float32"}
MMA |= {"transA": False, "transB": False, "scaleA": 1, "scaleB": 1}
KINDS = {"producer": "tma", "consumer": "wgmma", "consumers": 256, "cluster": 2}


def hopper_gemm(M: int, N: int, K: int, sms: int = 132) -> tvm.tirx.PrimFunc:
    """The kernel for these sizes, of which N and K are multiples of 8. TMA clips the edges."""
    rows, columns, steps = -(-M // (2 * BM)), -(-N // BN), -(-K // BK)
    clusters = min(sms // 2, rows * columns)
    band = next(n for n in (8, 4, 2, 1) if rows % n == 0)  # Tiles that run together share operands.

    def origin(tile, rank):
        row = tile // (band * columns) * band + tile % band
        return (2 * row + rank) * BM, tile % (band * columns) // band * BN

    @T.prim_func
    def gemm(
        A: T.Buffer((M, K), "float16"),
        B: T.Buffer((N, K), "float16"),
        C: T.Buffer((M, N), "float16"),
    ):
        T.device_entry()
        rank = T.cta_id_in_cluster([2])
        cta = T.cta_id([2 * clusters])
        tid = T.thread_id([384])
        wg = T.warpgroup_id([3])
        pool = T.SMEMPool()
        a = pool.alloc_tcgen05_mma_AB((STAGES, BM, BK), "float16")  # With the 128-byte swizzle.
        b = pool.alloc_tcgen05_mma_AB((STAGES, BN, BK), "float16")
        c = pool.alloc_tcgen05_mma_AB((2, 2, 64, 64), "float16")
        ring = Pipeline(STAGES, **KINDS, pool=pool)  # sync
        stores = StoreRing(2, group=NamedBarrier(128, groups=2, index=wg))  # sync
        pool.commit()
        ring.init()  # sync

        if wg == 2:
            T.ptx.setmaxnreg(False, 40)
            if tid == 256:
                for tile in T.serial(cta // 2, rows * columns, step=clusters):
                    row, col = T.meta_var(origin(tile, rank))
                    for k in T.serial(0, steps * BK, step=BK):
                        with ring.produce() as s:  # sync
                            ring.copy(a[s, :, :], A[row : row + BM, k : k + BK])
                            ring.copy(b[s, :, :], B[col : col + BN, k : k + BK], multicast=True)
                ring.tail()  # sync
        else:
            T.ptx.setmaxnreg(True, 232)
            acc = T.alloc_local((BN // 2,), "float32")
            half = T.alloc_local((8,), "float16", align=16)
            descs = T.alloc_local((2,), "uint64")
            for tile in T.serial(cta // 2, rows * columns, step=clusters):
                for k in range(steps):
                    with ring.consume() as s:  # sync
                        for j in T.unroll(BK // 16):
                            at = T.meta_var(16 * j)
                            T.ptx.wgmma.encode_matrix_descriptor(
                                descs[0], a.ptr_to([s, 64 * wg, at])
                            )
                            T.ptx.wgmma.encode_matrix_descriptor(descs[1], b.ptr_to([s, 0, at]))
                            T.ptx.wgmma.mma_async.ss(
                                descs[0], descs[1], acc, scaleD=k + j > 0, **MMA
                            )
                ring.drain(acc)  # sync
                row, col = T.meta_var(origin(tile, rank))
                for chunk in T.unroll(BN // 64):
                    top, left = T.meta_var((row + 64 * wg, col + 64 * chunk))
                    with stores.produce() as s:  # sync
                        for j in T.unroll(4):
                            for i in T.unroll(8):
                                half[i] = T.Cast("float16", acc[32 * chunk + 8 * j + i])
                            y, x = T.meta_var((tid % 128 // 32 * 16 + tid % 16, tid % 32 // 16 * 8))
                            words = T.meta_var([half.ptr_to([i]) for i in (0, 2, 4, 6)])
                            to = T.meta_var(c.ptr_to([wg, s, y, 16 * j + x]))
                            T.ptx.stmatrix(False, 4, ".b16", to, *words)
                        stores.copy(C[top : top + 64, left : left + 64], c[wg, s, :, :])
            stores.tail()  # sync

    return gemm


def main() -> None:
    rng = np.random.default_rng(0)
    A, B = (rng.standard_normal((rows, 328)).astype("float16") for rows in (200, 504))
    C = np.zeros((200, 504), "float16")
    device = find_device("sm_90a")
    device.run(hopper_gemm(200, 504, 328, sms=2), A, B, C)
    expected = A.astype("float32") @ B.astype("float32").T
    np.testing.assert_allclose(C, expected, rtol=2**-10, atol=1e-3)
    print(f"Two tiles went through {STAGES} stages and match NumPy, on {device}.")


if __name__ == "__main__":
    main()
