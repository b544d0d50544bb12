"""A producer warp feeds bulk copies through a ring of shared buffers to four consumer warps."""

import numpy as np
from tvm.script import tirx as T

from tirx_sync import MBarriers
from tirx_sync.testing import find_device

ROWS, WIDTH, STAGES = 20, 128, 3


@T.prim_func
def column_sums(A: T.Buffer((ROWS, WIDTH), "float32"), sums: T.Buffer((WIDTH,), "float32")):
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([WIDTH + 32])
    ring = T.alloc_shared((STAGES, WIDTH), "float32")
    full = MBarriers(STAGES)
    empty = MBarriers(STAGES, count=WIDTH)
    MBarriers.init(full, empty)

    if tid == WIDTH:
        for i in range(ROWS):
            stage: T.let = i % STAGES
            empty[stage].wait((i // STAGES + 1) % 2)  # Parity 1 passes on a fresh barrier.
            full[stage].expect(4 * WIDTH)
            T.ptx["cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"](
                ring.ptr_to([stage, 0]), A.ptr_to([i, 0]), 4 * WIDTH, full[stage].ptr
            )
    elif tid < WIDTH:
        total: T.float32 = 0.0
        for i in range(ROWS):
            full[i % STAGES].wait(i // STAGES % 2)
            total += ring[i % STAGES, tid]
            T.ptx.fence.proxy_async("shared::cta")  # The next copy overwrites what was just read.
            empty[i % STAGES].arrive()
        sums[tid] = total


def main() -> None:
    A = np.random.default_rng(0).standard_normal((ROWS, WIDTH), "float32")
    sums = np.zeros(WIDTH, "float32")
    device = find_device("sm_90a", "sm_90")
    device.run(column_sums, A, sums)
    np.testing.assert_allclose(sums, A.sum(axis=0), atol=1e-5)
    print(f"{ROWS} rows went through {STAGES} stages and add up as in NumPy, on {device}.")


if __name__ == "__main__":
    main()
