"""A kernel that would hang a GPU, and the simulator's account of why.

Each consumer lane should arrive, but only one lane of each warp does.
"""

import numpy as np
from tvm.script import tirx as T

import tirx_sync
from tirx_sync import MBarriers


@T.prim_func
def hand_over(out: T.Buffer((128,), "int32")):
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([160])
    value = T.shared_scalar("int32")
    full = MBarriers()
    empty = MBarriers(count=128)
    MBarriers.init(full, empty)

    for i in range(2):
        if tid == 128:
            empty.wait(1 - i)
            value = i
            full.arrive()
        elif tid < 128:
            full.wait(i)
            out[tid] += value
            empty.arrive(pred=tid % 32 == 0)


def main() -> None:
    try:
        tirx_sync.sim.run(hand_over, np.zeros(128, "int32"), arch="sm_90a")
    except tirx_sync.SyncError as error:
        print(error)
    else:
        raise SystemExit("The kernel should have deadlocked.")


if __name__ == "__main__":
    main()
