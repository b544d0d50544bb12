import numpy as np
import pytest
from tvm.script import tirx as T

from support import protocol_workloads as workloads
from support.protocol_errors import refused, traced
from tirx_sync import GridBarrier, SyncError, sim
from tirx_sync.testing import assert_ptx, assert_sass

pytestmark = pytest.mark.device_arch("sm_90")


@pytest.mark.parametrize(("ctas", "split"), [(1, False), (5, False), (5, True), (200, False)])
def test_writes_cross_the_grid_launch_after_launch(device, ctas, split):
    workloads.grid_barrier(ctas, 64, split=split).run(device, rounds=3)


def test_one_state_serves_grids_and_blocks_of_any_shape(device):
    @T.prim_func
    def kernel(state: T.Buffer((1,), "int32"), data: T.Buffer((4 * 6 * 24,), "int32"), n: T.int32):
        T.device_entry()
        bx, by, bz = T.cta_id([2, 3, n])
        x, y, z = T.thread_id([4, 3, 2])
        grid = GridBarrier(state)
        me = ((bz * 3 + by) * 2 + bx) * 24 + (z * 3 + y) * 4 + x
        mirrored = data[n * 6 * 24 - 1 - me]
        grid.sync()
        data[me] = mirrored

    state, data = np.zeros(1, np.int32), np.arange(4 * 6 * 24, dtype=np.int32)
    expected = data.copy()
    for n in (4, 1, 3):
        device.run(kernel, state, data, n)
        expected[: n * 6 * 24] = expected[: n * 6 * 24][::-1].copy()
    np.testing.assert_array_equal(data, expected)


def test_a_grid_that_cannot_be_resident_is_refused_at_launch():
    workload = workloads.grid_barrier(5, 64)
    machine = sim.Machine(resident_ctas=4)
    with pytest.raises(SyncError, match="cooperative"):
        machine.launch(workload.func, workload.state, np.zeros(5 * 64, np.uint32), 1)
        machine.synchronize()


def test_it_costs_one_fence_and_one_plain_atomic():
    kernel = traced(lambda k: GridBarrier(k.words).sync())
    assert_ptx(kernel, "sm_80", in_order=["atom.release.gpu", "ld.relaxed.gpu", "ld.acquire.gpu"])
    assert_sass(kernel, "sm_90a", count={"MEMBAR": 1, "ATOMG": 1}, absent=["VOTE"])


def calls(*names):
    def body(k):
        grid = GridBarrier(k.words)
        for name in names:
            getattr(grid, name)()

    return body


@pytest.mark.parametrize(
    ("body", "rule", "words"),
    [
        (calls("wait"), "grid-barrier-order", "wait() is out of turn"),
        (calls("arrive", "sync"), "grid-barrier-order", "arrive() is out of turn"),
        (calls("sync", "wait"), "grid-barrier-order", "wait() is out of turn"),
        (lambda _: GridBarrier(T.alloc_shared((1,), "uint32")), "bad-argument", "global memory"),
        (lambda k: GridBarrier(k.words[0]), "bad-argument", "must be a pointer"),
        (lambda k: GridBarrier(k.words, group="grid"), "bad-argument", "got 'grid'"),
    ],
)
def test_misuse_is_refused_while_tracing(body, rule, words):
    refused(body, rule, words)
