"""Order across launches and GPUs, and histories that outlast the CTAs that made them."""

import numpy as np
import pytest

from support.racing import assert_reported, assert_silent, findings
from tirx_sync.toolchain import nvidia

SOURCE = r"""
#define KERNEL extern "C" __global__ void
KERNEL bump(int* data) { data[threadIdx.x] += 1; }
KERNEL signal(int* count) {
  asm volatile("red.release.sys.add.s32 [%0], 1;" :: "l"(count) : "memory");
}
KERNEL count_up(int* count) { atomicAdd_system(count, 1); }
KERNEL wait(int* count, int value) {
  for (int seen = 0; seen < value;) {
    asm volatile("ld.acquire.sys.s32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  }
}
// Blocks hand `data` on in the order in which they start. The `careless` one also writes a word
// after its release, which the last block reads.
KERNEL relay(int* data, int* turn, int careless) {
  int ticket = atomicAdd(turn + 1, 1);
  for (int seen = -1; seen < ticket;) {
    asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(seen) : "l"(turn) : "memory");
  }
  data[0] += ticket == gridDim.x - 1 ? data[1] : 1;
  asm volatile("st.release.gpu.s32 [%0], %1;" :: "l"(turn), "r"(ticket + 1) : "memory");
  if (ticket == careless) data[1] = 1;
}
"""


@pytest.fixture(scope="module")
def launch():
    ptx = nvidia.compile_ptx(SOURCE, "sm_90")

    def launch(machine, kernel, *args, grid=1, block=1, gpu=0):
        machine.launch_ptx(ptx, *args, kernel=kernel, grid=grid, block=block, gpu=gpu)

    return launch


def ints(count):
    return np.zeros(count, "int32")


@pytest.mark.parametrize("between", ["one stream", "the host", "a flag", None])
def test_launches_on_two_gpus_need_an_order(launch, between):
    def program(machine):
        data, count = ints(32), ints(1)
        launch(machine, "bump", data, block=32)
        if between == "the host":
            machine.synchronize()
        if between == "a flag":
            launch(machine, "signal", count)
            launch(machine, "wait", count, 1, gpu=1)
        launch(machine, "bump", data, block=32, gpu=0 if between == "one stream" else 1)

    if between:
        assert_silent(program, gpus=2)
    else:
        assert_reported(program, gpus=2, rule="data-race", text="on GPU 1")


def test_a_release_outlasts_later_launches_that_update_its_flag(launch):
    def program(machine):
        data, count = ints(32), ints(1)
        launch(machine, "bump", data, block=32)
        for gpu in range(2):
            launch(machine, "signal", count, gpu=gpu)
            launch(machine, "count_up", count, grid=20, gpu=gpu)
        launch(machine, "wait", count, 42, gpu=1)
        launch(machine, "bump", data, block=32, gpu=1)

    assert_silent(program, gpus=2)


@pytest.mark.parametrize("careless, rules", [(-1, []), (3, ["data-race"])])
def test_an_access_is_remembered_while_thousands_of_ctas_come_and_go(launch, careless, rules):
    def program(machine):
        launch(machine, "relay", ints(2), ints(2), careless, grid=20000)

    found = findings(program, schedules=1, resident_ctas=2)
    assert [finding.rule for finding in found] == rules
