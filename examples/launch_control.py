"""A persistent kernel on Blackwell that takes its tiles from cluster launch control.

The grid has a CTA for each row. A running cluster cancels one that has not started, and does its
work. The answers go through a Pipeline, so that asking for more rows overlaps that work.
"""

import numpy as np
from tvm.script import tirx as T

from tirx_sync import Pipeline, sim
from tirx_sync.testing import find_device

ROWS, WIDTH, NONE_LEFT = 24, 64, 0xFFFFFFFF


@T.prim_func
def double_rows(A: T.Buffer((ROWS, WIDTH), "int32"), workers: T.Buffer((ROWS,), "int32")):
    T.device_entry()
    rank = T.cta_id_in_cluster([2])
    cta = T.cta_id([ROWS])
    tid = T.thread_id([WIDTH])
    answers = T.alloc_shared((2, 4), "uint32", align=16)
    queue = Pipeline(2, producer="tma", consumer="threads", consumers=WIDTH, cluster=2)
    queue.init()

    first: T.uint32 = T.Cast("uint32", cta - rank)  # The cluster's first row.
    while first != T.uint32(NONE_LEFT):
        if tid == 0:
            with queue.produce() as stage:
                arrived = T.meta_var(queue.expect(16))
                if rank == 0:  # It asks for both CTAs, and each gets the answer.
                    T.ptx.clc_try_cancel(answers.ptr_to([stage, 0]), arrived)
        row: T.let = T.Cast("int32", first) + rank
        A[row, tid] *= 2
        if tid == 0:
            workers[row] = cta
        with queue.consume() as stage:
            first = T.ptx.clc_query_cancel(answers.ptr_to([stage, 0]))
    if tid == 0:
        queue.tail()


def main() -> None:
    A = np.arange(ROWS * WIDTH, dtype="int32").reshape(ROWS, WIDTH)
    doubled, workers = A.copy(), np.zeros(ROWS, "int32")
    device = find_device("sm_100a", "sm_100f")
    if device.simulated:  # With room for every CTA at once, none need be cancelled.
        sim.run(double_rows, doubled, workers, arch=device.arch, resident_ctas=4)
    else:
        device.run(double_rows, doubled, workers)
    np.testing.assert_array_equal(doubled, 2 * A)
    print(f"{len(set(workers))} CTAs doubled each of {ROWS} rows once, on {device}.")


if __name__ == "__main__":
    main()
