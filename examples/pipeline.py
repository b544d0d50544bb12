"""One thread feeds bulk copies through a ring of shared buffers to four consumer warps."""

import numpy as np
from tvm.script import tirx as T

from tirx_sync import Pipeline
from tirx_sync.testing import find_device

ROWS, WIDTH, STAGES = 20, 128, 3


@T.prim_func
def column_sums(A: T.Buffer((ROWS, WIDTH), "float32"), sums: T.Buffer((WIDTH,), "float32")):
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([WIDTH + 32])
    rows = T.alloc_shared((STAGES, WIDTH), "float32")
    ring = Pipeline(STAGES, producer="tma", consumer="threads", consumers=WIDTH)
    ring.init()

    if tid == WIDTH:
        for i in range(ROWS):
            with ring.produce() as stage:
                ring.bulk_copy(rows[stage, :], A[i, :])
    elif tid < WIDTH:
        total: T.float32 = 0.0
        for _ in range(ROWS):
            with ring.consume() as stage:
                total += rows[stage, tid]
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
