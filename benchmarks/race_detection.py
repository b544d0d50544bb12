"""What race detection costs: each kernel's time with it over its time without, and its memory.

A time is the least CPU time of several runs. Memory is how far the peak resident size of a new
process rises during the launch. Kernels' names as arguments select their rows of the growth table.
"""

import multiprocessing
import resource
import sys
import time
import timeit
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from simulator_triton import MATMULS

from tirx_sync import SyncWarning, sim
from tirx_sync.toolchain import nvidia

SOURCE = r"""
#define KERNEL extern "C" __global__ void
#define FOR(i, n) for (int i = 0; i < (n); ++i)
#define TID (int)threadIdx.x
#define GID (int)(blockIdx.x * blockDim.x + threadIdx.x)
__device__ int acquire(int* p) {
  int v;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(v) : "l"(p) : "memory");
  return v;
}
__device__ void signal(int* p) {
  asm volatile("red.release.gpu.add.s32 [%0], 1;" :: "l"(p) : "memory");
}
__device__ void arrive(long* b) {
  asm volatile("mbarrier.arrive.b64 _, [%0];" :: "l"(b) : "memory");
}
__device__ void wait(long* b, int parity) {
  asm volatile("{ .reg .pred p; W: mbarrier.try_wait.parity.b64 p, [%0], %1; @!p bra W; }"
               :: "l"(b), "r"(parity & 1) : "memory");
}

KERNEL add(float* a, float* b, int) { b[GID] += a[GID]; }
KERNEL bytes(char* a, char* b, int) { b[GID] = a[GID]; }
KERNEL plain_matmul(float* a, float* b, int n) {
  float sum = 0;
  FOR(k, n) sum += a[blockIdx.x * n + k] * a[k * n + TID];
  b[GID] = sum;
}
KERNEL tiled_matmul(float* a, float* b, int n) {
  __shared__ float s[16][16], t[16][16];
  int x = TID % 16, y = TID / 16;
  int row = blockIdx.x / (n / 16) * 16 + y, column = blockIdx.x % (n / 16) * 16 + x;
  float sum = 0;
  FOR(step, n / 16) {
    s[y][x] = a[row * n + step * 16 + x];
    t[y][x] = a[(step * 16 + y) * n + column];
    __syncthreads();
    FOR(k, 16) sum += s[y][k] * t[k][x];
    __syncthreads();
  }
  b[row * n + column] = sum;
}
KERNEL tree_sum(float* a, float* b, int) {
  __shared__ float s[256];
  s[TID] = a[GID];
  for (int half = 128; half; half /= 2) {
    __syncthreads();
    if (TID < half) s[TID] += s[TID + half];
  }
  if (TID == 0) b[blockIdx.x] = s[0];
}
KERNEL histogram(int* a, int* b, int) { atomicAdd(b + (GID * 2654435761u >> 22), 1); }
KERNEL fenced_histogram(int* a, int* b, int) {
  __threadfence();
  atomicAdd(b + (GID * 2654435761u >> 22), 1);
}
KERNEL split_sum(float* a, float* b, int n) { atomicAdd(b + GID % n, a[GID]); }
KERNEL every_thread_releases(int* a, int* b, int) { b[GID] = 1; signal(a + blockIdx.x % 8); }
KERNEL grid_barrier(int* a, int* b, int n) {
  FOR(round, n) {
    b[(GID + round * 256) % (gridDim.x * 256)] += 1;
    __syncthreads();
    if (TID == 0) {
      signal(a);
      while (acquire(a) < (round + 1) * gridDim.x) {}
    }
    __syncthreads();
  }
}
KERNEL fenced_barrier(int* a, int* b, int n) {
  FOR(round, n) {
    b[(GID + round * 256) % (gridDim.x * 256)] += 1;
    __syncthreads();
    if (TID == 0) {
      __threadfence();
      atomicAdd(a, 1);
      while (atomicAdd(a, 0) < (round + 1) * gridDim.x) {}
      __threadfence();
    }
    __syncthreads();
  }
}
KERNEL turnstile(int* a, int* b, int) {
  if (TID == 0) {
    while (acquire(a) != blockIdx.x) {}
  }
  __syncthreads();
  b[TID] += 1;
  __syncthreads();
  if (TID == 0) signal(a);
}
KERNEL spin_lock(int* a, int* b, int) {
  if (TID == 0) {
    while (atomicCAS(a, 0, 1)) {}
    __threadfence();
  }
  __syncthreads();
  b[TID] += 1;
  __syncthreads();
  if (TID == 0) {
    __threadfence();
    atomicExch(a, 0);
  }
}
KERNEL tickets(int* a, int* b, int) {
  if (TID == 0) {
    int ticket = atomicAdd(a + 1, 1);
    while (acquire(a) < ticket) {}
  }
  __syncthreads();
  b[TID] += 1;
  __syncthreads();
  if (TID == 0) signal(a);
}
KERNEL many_counters(int* a, int* b, int) {
  int old;
  asm volatile("atom.acq_rel.gpu.add.s32 %0, [%1], 1;" : "=r"(old) : "l"(a + TID) : "memory");
  __syncthreads();
  b[GID] = old;
}
KERNEL mbarrier_ring(int* a, int* b, int n) {
  __shared__ long full[2], empty[2];
  __shared__ int ring[2][128];
  if (TID < 2) {
    asm volatile("mbarrier.init.b64 [%0], 128;" :: "l"(full + TID));
    asm volatile("mbarrier.init.b64 [%0], 128;" :: "l"(empty + TID));
  }
  __syncthreads();
  FOR(k, n) {
    if (TID < 128) {
      wait(empty + k % 2, k / 2 + 1);
      ring[k % 2][TID] = k;
      arrive(full + k % 2);
    } else {
      wait(full + k % 2, k / 2);
      b[GID] += ring[k % 2][255 - TID];
      arrive(empty + k % 2);
    }
  }
}
KERNEL only_proxy_fences(int*, int*, int n) {
  FOR(k, n) {
    asm volatile("fence.proxy.async;");
    __syncthreads();
  }
}
KERNEL flag_words(volatile long* a, volatile long* b, int n) {
  FOR(k, n) {
    a[(GID ^ 256) * 2 + k % 2] = k + 1;
    while (a[GID * 2 + k % 2] <= k) {}
  }
}
"""
# The grid, of 256 threads a block, and the integer argument.
KERNELS = {
    "add": (4096, 0),
    "bytes": (4096, 0),
    "plain_matmul": (64, 256),
    "tiled_matmul": (256, 256),
    "tree_sum": (2048, 0),
    "histogram": (4096, 0),
    "fenced_histogram": (2048, 0),
    "split_sum": (4096, 16384),
    "every_thread_releases": (1024, 0),
    "grid_barrier": (132, 40),
    "spin_lock": (500, 0),
    "mbarrier_ring": (16, 500),
    "flag_words": (16, 200),
    "only_proxy_fences": (32, 1000),
}
# A case, and the same with ten times the CTAs or ten times the rounds.
GROWTH = [
    ("add", (400, 0), (4000, 0)),
    ("histogram", (2048, 0), (20480, 0)),
    ("spin_lock", (2000, 0), (20000, 0)),
    ("tickets", (200, 0), (2000, 0)),
    ("many_counters", (200, 0), (2000, 0)),
    ("grid_barrier", (13, 40), (130, 40)),
    ("grid_barrier", (100, 10), (1000, 10)),
    ("fenced_barrier", (100, 10), (1000, 10)),
    ("turnstile", (100, 0), (1000, 0)),
    ("grid_barrier", (16, 400), (16, 4000)),
    ("mbarrier_ring", (16, 200), (16, 2000)),
]
ALL_RESIDENT = {"grid_barrier", "fenced_barrier", "turnstile"}


def launch(ptx: str, name: str, grid: int, n: int, **options: object) -> None:
    a, b = np.zeros(1 << 20, np.int32), np.zeros(1 << 20, np.int32)
    report = sim.run_ptx(ptx, a, b, n, grid=grid, block=256, kernel=name, **options)
    assert not report.findings, report


def compare(name: str, run: Callable[..., object]) -> None:
    off, on = (
        min(timeit.repeat(partial(run, detect=d), timer=time.process_time, repeat=3, number=1))
        for d in (False, True)
    )
    print(f"{name:24} {1e3 * off:7.0f} ms off {1e3 * on:7.0f} ms on {on / off:5.1f} x", flush=True)


def seconds_and_mib(ptx: str, name: str, grid: int, n: int) -> tuple[float, float]:
    resident = grid if name in ALL_RESIDENT else 16
    run = partial(launch, ptx, name, grid, n, resident_ctas=resident)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = min(timeit.repeat(run, timer=time.process_time, repeat=7, number=1))
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    ptx = nvidia.compile_ptx(SOURCE, "sm_100a")
    selected = sys.argv[1:]
    for name, *cases in GROWTH:
        if selected and name not in selected:
            continue
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            (time0, mib0), (time1, mib1) = (
                pool.apply(seconds_and_mib, (ptx, name, *case)) for case in cases
            )
        print(
            f"{name:14} {cases[0]} to {cases[1]}: {time1 / time0:4.1f} x the time, "
            f"{mib0:.0f} to {mib1:.0f} MiB",
            flush=True,
        )
    if selected:
        return
    for name, case in KERNELS.items():
        compare(name, partial(launch, ptx, name, *case))
    warnings.simplefilter("ignore", SyncWarning)  # Triton leaves out fences that the ISA asks for.
    a, b, c = (np.ones((1024, 1024), np.float16) for _ in "abc")
    for name, matmul in MATMULS.items():
        compare(f"Triton 1024^3, {name}", partial(matmul, a, b, c, (128, 128, 64)))


if __name__ == "__main__":
    main()
