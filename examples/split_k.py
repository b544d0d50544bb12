"""y = x W with K split across CTAs. They add to y in turn, so every run gives the same bits."""

import numpy as np
from tvm.script import tirx as T

from tirx_sync.testing import find_device

K, N, SPLITS = 512, 128, 8


@T.prim_func
def split_k(
    x: T.Buffer((K,), "float32"),
    W: T.Buffer((K, N), "float32"),
    y: T.Buffer((N,), "float32"),
    tickets: T.Buffer((1,), "uint32"),
    turn: T.Buffer((1,), "uint32"),
):
    T.device_entry()
    T.cta_id([SPLITS])
    n = T.thread_id([N])

    # Shares go to CTAs in the order that they start, so none waits for one that is not running.
    share = T.shared_scalar("int32")
    if n == 0:
        ticket = T.local_scalar("uint32")
        T.ptx.atom(ticket, tickets.ptr_to([0]), SPLITS - 1, op="inc")
        share = T.cast(ticket, "int32")
    T.cuda.cta_sync()

    part: T.float32 = 0.0
    for k in range(share * (K // SPLITS), (share + 1) * (K // SPLITS)):
        part += x[k] * W[k, n]
    T.ptx.semaphore.wait(turn.ptr_to([0]), share)
    y[n] = part + T.if_then_else(share > 0, y[n], 0.0)
    T.ptx.semaphore.release(turn.ptr_to([0]), (share + 1) % SPLITS)


def main() -> None:
    rng = np.random.default_rng(0)
    x, W = rng.standard_normal(K, "float32"), rng.standard_normal((K, N), "float32")
    first, second = np.zeros(N, "float32"), np.zeros(N, "float32")
    state = np.zeros(1, "uint32"), np.zeros(1, "uint32")  # Each launch leaves both at zero.
    device = find_device("sm_80")
    device.run(split_k, x, W, first, *state)
    device.run(split_k, x, W, second, *state)
    np.testing.assert_allclose(first, x @ W, atol=1e-3)
    np.testing.assert_array_equal(first, second)
    print(f"Two launches match NumPy, and each other bit for bit, on {device}.")


if __name__ == "__main__":
    main()
