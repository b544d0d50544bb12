"""A matrix goes from registers into tensor memory and back, on both CTAs of a pair."""

import numpy as np
from tvm.script import tirx as T

from tirx_sync import TmemAllocator
from tirx_sync.testing import find_device


@T.prim_func
def round_trip(A: T.Buffer((2, 128, 32), "float32"), B: T.Buffer((2, 128, 32), "float32")):
    T.device_entry()
    T.cluster_id([1])
    rank = T.cta_id_in_cluster([2])
    warp = T.warp_id([4])
    tid = T.thread_id([128])
    sent = T.alloc_local((32,), "float32")
    got = T.alloc_local((32,), "float32")

    tmem = TmemAllocator(cta_group=2)
    block = tmem.allocate(32)
    for i in range(32):
        sent[i] = A[rank, tid, i]
    T.ptx.tcgen05.st(block.addr, sent, shape="32x32b", num=32, row=32 * warp)
    T.ptx.tcgen05.wait.st()
    T.ptx.tcgen05.ld(block.addr, got, shape="32x32b", num=32, row=32 * warp)
    T.ptx.tcgen05.wait.ld()
    for i in range(32):
        B[rank, tid, i] = got[i]
    tmem.free()


def main() -> None:
    A = np.random.default_rng(0).standard_normal((2, 128, 32), "float32")
    B = np.zeros_like(A)
    device = find_device("sm_100a", "sm_100f")
    device.run(round_trip, A, B)
    np.testing.assert_array_equal(B, A)
    print(f"The round trip through tensor memory returns every bit, on {device}.")


if __name__ == "__main__":
    main()
