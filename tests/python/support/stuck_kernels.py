"""One kernel with every kind of wait. ``main`` hangs in one of them on the GPU."""

import os
import sys

import numpy as np
import tvm
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.backend.cuda.lang.pipeline import MBarrier
from tvm.script import tirx as T

import tirx_sync

PHASE = (
    r"expected phase 0 of the mbarrier at shared address \d+ to complete, saw it still in phase 0"
)

# In the kernel's order: how the line of each wait starts, and what the watchdog says of it.
WAITS = {
    "wait_until": ("T.cuda.wait_until(", "expected value == 5, saw value = 3"),
    "backoff": ("T.cuda.wait_until(", "expected value > 4, saw value = 3"),
    "mbarrier_wait": ("T.cuda.mbarrier_wait(", PHASE),
    "acquire_cluster": ("T.cuda.mbarrier_wait_acquire_cluster(", PHASE),
    "lang": ("barrier.wait(", PHASE),
    "while_load": ("while seen[0] < 5", "expected value >= 5, saw value = 3"),
    "while_break": ("while True", "expected value == 5, saw value = 3"),
    "while_cas": ("while T.cuda.atomic_cas(", "expected value == 5, saw value = 3"),
    "while_test": ("while done[0] == 0", PHASE),
    "mbarrier": ("T.ptx.mbarrier.wait(", PHASE),
    "try_wait_once": ("while T.ptx.mbarrier.try_wait_once(", PHASE),
    "semaphore_eq": ("T.ptx.semaphore.wait(", "expected value == 5, saw value = 3"),
    "semaphore_ge": ("T.ptx.semaphore.wait(", "expected value >= 4, saw value = 3"),
    "wait_and_reset": ("T.ptx.semaphore.wait_and_reset(", "expected value == 5, saw value = 3"),
}
CASES = {name: (*case, "1, 0, 0") for name, case in WAITS.items()}  # With the waiting thread.
CASES["grid_sync"] = ("T.cuda.grid_sync(", r"expected \(value \^ \d+\) >= 2147483648, saw .*")


@T.prim_func
def waits(state: T.Buffer((2,), "int32"), which: T.int32, signal: T.int32):
    """Thread 1 waits, then sets ``state[1]``. Thread 32 ends the wait if ``signal``."""
    T.device_entry()
    T.cta_id([1])
    tx = T.thread_id([64])
    pool = SMEMPool()
    barrier = MBarrier(pool, 1, leader=tx == 0)
    pool.commit()
    bar = T.meta_var(barrier.ptr_to([0]))
    flag = T.meta_var(state.ptr_to([0]))
    seen = T.alloc_local((1,), "int32")
    done = T.alloc_local((1,), "uint32")
    seen[0] = 0
    done[0] = 0
    barrier.init(1)
    T.cuda.cta_sync()
    if tx == 32 and signal != 0:
        T.cuda.nano_sleep(100_000)
        T.ptx["st.release.gpu.global.s32"](flag, 5)
        barrier.arrive(0)
    if tx == 1:
        if which == 0:
            T.cuda.wait_until(seen[0], flag, seen[0] == 5)
        if which == 1:
            T.cuda.wait_until(seen[0], flag, seen[0] > 4, scope="sys", backoff_ns=1000)
        if which == 2:
            T.cuda.mbarrier_wait(bar, 0)
        if which == 3:
            T.cuda.mbarrier_wait_acquire_cluster(bar, 0)
        if which == 4:
            barrier.wait(0, 0)
        if which == 5:
            while seen[0] < 5:
                T.ptx["ld.acquire.gpu.global.s32"](seen[0], flag)
        if which == 6:
            while True:
                T.ptx["ld.volatile.global.s32"](seen[0], flag)
                if seen[0] == 5:
                    break
        if which == 7:
            while T.cuda.atomic_cas(flag, 5, 0) != 5:
                T.cuda.nano_sleep(100)
        if which == 8:
            while done[0] == 0:
                T.ptx["mbarrier.test_wait.parity.shared.b64"](done[0], bar, T.uint32(0))
        if which == 9:
            T.ptx.mbarrier.wait(bar, 0)
        if which == 10:
            while T.ptx.mbarrier.try_wait_once(bar, 0, 1000) == 0:
                pass
        if which == 11:
            T.ptx.semaphore.wait(flag, 5, group="thread")
        if which == 12:
            T.ptx.semaphore.wait(flag, 4, cmp="ge", group="thread")
        if which == 13:
            T.ptx.semaphore.wait_and_reset(flag, 5, group="thread")
        state[1] = 1


@T.prim_func
def grid(state: T.Buffer((2,), "int32"), which: T.int32, signal: T.int32):
    """Two CTAs meet, unless one stays away for want of ``signal``."""
    T.func_attr({"tirx.kernel_launch_params": ["tirx.use_cooperative_launch"]})
    T.device_entry()
    cta = T.cta_id([2])
    tx = T.thread_id([32])
    if cta == 0 or signal != 0:
        T.cuda.grid_sync()
        if cta == 0 and tx == 0:
            state[1] = 1


def select(name):
    """The kernel and its ``which`` for one of ``CASES``."""
    return (grid, 0) if name == "grid_sync" else (waits, list(WAITS).index(name))


def initial_state():
    return np.array([3, 0], "int32")


def main(name):
    """Run a wait with its signal and then without, with the watchdog of the environment."""
    kernel, which = select(name)
    with tvm.target.Target("cuda") as target, tirx_sync.options(check="off"):
        module = tvm.compile(kernel, target=target, tir_pipeline="tirx")
    for signal in (1, 0):
        state = tvm.runtime.tensor(initial_state(), tvm.cuda(0))
        module(state, which, signal)
        try:
            tvm.cuda(0).sync()
        except RuntimeError as error:
            print(error, file=sys.stderr, flush=True)
            os._exit(1)  # TVM aborts when it frees a tensor of a ruined context.
        print(f"signal {signal} gave {state.numpy()[1]}", flush=True)
