"""Small CUDA kernels for the tests of the simulator's host side."""

import functools

import numpy as np

from tirx_sync import SyncError
from tirx_sync.toolchain import nvidia

SOURCE = r"""
#define KERNEL extern "C" __global__ void
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)
KERNEL bump(int* data) { data[INDEX] += 1; }
KERNEL copy(const int* from, int* to) { to[INDEX] = from[INDEX]; }
KERNEL follow(int** table) { table[0][INDEX] += 1; }
KERNEL signal(int* count) {
  asm volatile("red.release.sys.add.s32 [%0], 1;" :: "l"(count) : "memory");
}
KERNEL wait(int* count, int value) {
  for (int seen = 0; seen < value;) {
    asm volatile("ld.acquire.sys.s32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  }
}
KERNEL meet(int* count, int value) {
  asm volatile("red.release.sys.add.s32 [%0], 1;" :: "l"(count) : "memory");
  for (int seen = 0; seen < value;) {
    asm volatile("ld.acquire.sys.s32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  }
}
KERNEL bump_early(int* data, int waits) {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  if (waits) asm volatile("griddepcontrol.wait;" ::: "memory");
  data[INDEX] += 1;
}
KERNEL hand_over(volatile int* data, volatile int* flag) {
  if (blockIdx.x == 0) {
    *data = 1;
    *flag = 1;
  } else {
    while (*flag == 0) {}
    if (*data == 0) __trap();
  }
}
KERNEL collide(int* data, int index) { data[index] = blockIdx.x; }
"""


@functools.cache
def ptx():
    return nvidia.compile_ptx(SOURCE, "sm_90")


def launch(machine, kernel, *args, grid=1, block=1, **options):
    machine.launch_ptx(ptx(), *args, kernel=kernel, grid=grid, block=block, **options)


def ints(*shape):
    return np.zeros(shape, "int32")


def errors(waited):
    """The errors that synchronizing a machine, a stream or an event raises."""
    try:
        waited.synchronize()
    except SyncError as error:
        return error.findings
    return []


def rules(waited):
    return sorted({finding.rule for finding in errors(waited)})
