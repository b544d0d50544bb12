"""C = A B^T on the tensor cores: one 128 x 128 x 64 tile, accumulated in tensor memory."""

import numpy as np
from tvm.script import tirx as T

from tirx_sync import MBarriers, TmemAllocator
from tirx_sync.testing import find_device

DTYPES = {"d_dtype": "float32", "a_dtype": "float16", "b_dtype": "float16"}
SHAPE = {"M": 128, "N": 128, "K": 16, "trans_a": False, "trans_b": False}
SWIZZLE_128B = T.ComposeLayout(T.SwizzleLayout(3, 3, 3), T.TileLayout(T.S[128, 64]))


@T.prim_func
def mma(
    A: T.Buffer((128, 64), "float16"),
    B: T.Buffer((128, 64), "float16"),
    C: T.Buffer((128, 128), "float32"),
):
    T.device_entry()
    T.cta_id([1])
    warp = T.warp_id([4])
    tid = T.thread_id([128])
    a = T.alloc_shared((128, 64), "float16", layout=SWIZZLE_128B, align=1024)
    b = T.alloc_shared((128, 64), "float16", layout=SWIZZLE_128B, align=1024)
    descs = T.alloc_local((2,), "uint64")
    idesc = T.local_scalar("uint32")
    row = T.alloc_local((128,), "float32")

    for k in range(64):
        a[tid, k] = A[tid, k]
        b[tid, k] = B[tid, k]
    T.ptx.fence.proxy_async("shared::cta")  # The MMA reads shared memory through another proxy.
    done = MBarriers()
    done.init()
    tmem = TmemAllocator()
    acc = tmem.allocate(128)

    if tid == 0:
        T.ptx.tcgen05.encode_instr_descriptor(idesc, **DTYPES, **SHAPE)
        for k in range(4):
            T.ptx.tcgen05.encode_matrix_descriptor(descs[0], a.ptr_to([0, 16 * k]), 1, 64, 3)
            T.ptx.tcgen05.encode_matrix_descriptor(descs[1], b.ptr_to([0, 16 * k]), 1, 64, 3)
            T.ptx.tcgen05.mma(
                acc.addr, descs[0], descs[1], idesc, **DTYPES,
                use_a_tmem=False, cta_group=1, enable_input_d=k > 0,
            )  # fmt: skip
        T.ptx.tcgen05.commit(done.ptr)
    done.wait(0)
    T.ptx.tcgen05.fence.after_thread_sync()

    T.ptx.tcgen05.ld(acc.addr, row, shape="32x32b", num=128, row=32 * warp)
    T.ptx.tcgen05.wait.ld()
    for n in range(128):
        C[tid, n] = row[n]
    tmem.free()


def main() -> None:
    A, B = np.random.default_rng(0).standard_normal((2, 128, 64)).astype("float16")
    C = np.zeros((128, 128), "float32")
    device = find_device("sm_100a", "sm_100f")
    device.run(mma, A, B, C)
    expected = A.astype("float64") @ B.astype("float64").T
    np.testing.assert_allclose(C, expected, atol=1e-3)
    print(f"The MMA is within {np.abs(C - expected).max():.1e} of NumPy, on {device}.")


if __name__ == "__main__":
    main()
