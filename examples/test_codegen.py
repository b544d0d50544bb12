"""Assertions that hold a kernel's instructions in place. Run: pytest examples/test_codegen.py"""

from tvm.script import tirx as T

import tirx_sync
from tirx_sync.testing import assert_ptx


@T.prim_func
def forward(flag: T.Buffer((1,), "uint32"), A: T.Buffer((128,)), B: T.Buffer((128,))):
    T.device_entry()
    T.cta_id([1])
    tid = T.thread_id([128])
    T.ptx.semaphore.wait(flag.ptr_to([0]), 1, scope="sys")
    B[tid] = A[tid]
    T.ptx.semaphore.release(flag.ptr_to([0]), 2, scope="sys")


def test_the_copy_stays_between_the_acquire_and_the_release():
    assert_ptx(
        forward,
        "sm_100a",
        in_order=["ld.acquire.sys", "bar.sync", "ld.global", "st.global", "st.release.sys"],
        absent=["ld.global.nc"],
    )


def test_it_breaks_no_rule_and_spills_nothing():
    assert tirx_sync.check(forward, "sm_100a") == []
    assert tirx_sync.emit(forward, "sm_100a").resources.spill_store_bytes == 0
