"""Hand-written protocols that the memory model allows are silent, with no annotation."""

# ruff: noqa: E501

import functools

import numpy as np
import pytest

from support.racing import assert_silent
from tirx_sync.toolchain import nvidia

SOURCE = r"""
#define KERNEL(name) extern "C" __global__ void name(int* data, int* flags)
#define TID (int)threadIdx.x
#define CTA (int)blockIdx.x
#define CTAS (int)gridDim.x
#define LOAD(form, p) [&] { int v; asm volatile("ld." form ".s32 %0, [%1];" : "=r"(v) : "l"(p) : "memory"); return v; }()
#define WRITE(form, p, v) asm volatile(form ".s32 [%0], %1;" :: "l"(p), "r"(v) : "memory")
#define FENCE(form) asm volatile("fence." form ";" ::: "memory")

KERNEL(one_sided_fences_around_relaxed_flags) {
  if (TID == 0) {
    while (LOAD("relaxed.gpu", flags) != CTA) {}
    FENCE("acquire.gpu");
  }
  __syncthreads();
  data[TID] += 1;
  __syncthreads();
  if (TID == 63) {
    FENCE("release.gpu");
    WRITE("st.relaxed.gpu", flags, CTA + 1);
  }
}
KERNEL(relaxed_polls_closed_by_one_acquire) {
  while (LOAD("relaxed.gpu", flags) < 64 * CTA) {}
  LOAD("acquire.gpu", flags);
  data[(TID + CTA) % 64] += 1;
  WRITE("red.release.gpu.add", flags, 1);
}
KERNEL(volatile_flags_and_threadfence) {
  while (*(volatile int*)flags < CTA) {}
  __threadfence();
  data[TID] += 1;
  __threadfence();
  __syncthreads();
  if (TID == 0) *(volatile int*)flags = CTA + 1;
}
KERNEL(threadfence_in_other_threads_than_the_flag) {
  while (TID == 0 && *(volatile int*)flags < CTA) {}
  __syncthreads();
  __threadfence();
  data[63 - TID] += 1;
  __threadfence();
  __syncthreads();
  if (TID == 0) atomicAdd(flags, 1);
}
KERNEL(a_release_carried_by_relaxed_updates) {
  if (CTA == 0 && TID == 0) {
    for (int i = 0; i < 64; ++i) data[i] = CTAS - 1;
    WRITE("st.release.gpu", flags, 1);
  } else if (CTA < CTAS - 1 && TID == 0) {
    while (LOAD("relaxed.gpu", flags) < 1) {}
    WRITE("red.relaxed.gpu.add", flags, 1);
  } else if (CTA == CTAS - 1) {
    while (LOAD("acquire.gpu", flags) < CTAS - 1) {}
    data[TID] += 1;
  }
}
KERNEL(a_release_then_a_relaxed_store) {
  if (CTA == 0) {
    data[TID] = CTAS - 1;
    WRITE("st.release.gpu", flags + TID, 1);
    WRITE("st.relaxed.gpu", flags + TID, 2);
    WRITE("st.relaxed.gpu", flags + TID, 3);
  } else if (CTA == 1) {
    while (LOAD("relaxed.gpu", flags + TID) < 3) {}
    FENCE("acq_rel.gpu");
    data[TID] += 1;
  }
}
KERNEL(the_last_block_sums_and_resets) {
  __shared__ bool last;
  data[64 + CTA * 64 + TID] = 1;
  __threadfence();
  __syncthreads();
  if (TID == 0) {
    last = atomicAdd(flags, 1) == CTAS - 1;
    __threadfence();
  }
  __syncthreads();
  if (!last) return;
  for (int i = 0; i < CTAS; ++i) data[TID] += data[64 + i * 64 + TID];
  if (TID == 5) flags[0] = 0;
}
KERNEL(the_last_thread_sums) {
  data[64 + CTA * 64 + TID] = 1;
  int ticket;
  asm volatile("atom.acq_rel.gpu.add.s32 %0, [%1], 1;" : "=r"(ticket) : "l"(flags) : "memory");
  if (ticket != CTAS * 64 - 1) return;
  for (int i = 0; i < CTAS * 64; ++i) data[i % 64] += data[64 + i];
}
KERNEL(a_test_and_test_and_set_lock) {
  if (TID % 32 == 0) {
    do {
      while (LOAD("relaxed.gpu", flags) != 0) {}
    } while (atomicExch(flags, 1));
    __threadfence();
  }
  __syncwarp();
  data[TID] += 1;
  __syncwarp();
  if (TID % 32 == 0) WRITE("st.release.gpu", flags, 0);
}
KERNEL(a_counter_for_each_thread) {
  while (atomicAdd(flags + TID, 0) < CTA) {}
  FENCE("acq_rel.gpu");
  data[TID] += 1;
  FENCE("acq_rel.gpu");
  atomicAdd(flags + TID, 1);
}
KERNEL(a_ticket_lock) {
  int ticket;
  if (TID == 0) {
    ticket = atomicAdd(flags, 1);
    while (LOAD("acquire.gpu", flags + 1) != ticket) {}
  }
  __syncthreads();
  data[TID] += 1;
  __syncthreads();
  if (TID == 0) WRITE("st.release.gpu", flags + 1, ticket + 1);
}
KERNEL(a_barrier_that_resets_its_count) {
  for (int round = 0; round < CTAS; ++round) {
    if (round == CTA) data[TID] += 1;
    __syncthreads();
    if (TID == 0) {
      __threadfence();
      if (atomicAdd(flags, 1) == CTAS - 1) {
        __threadfence();
        flags[0] = 0;
        WRITE("st.release.gpu", flags + 1, round + 1);
      }
      while (LOAD("acquire.gpu", flags + 1) != round + 1) {}
    }
    __syncthreads();
  }
}
KERNEL(flag_and_data_in_one_word) {
  int2* words = (int2*)flags;
  int value = 0, flag;
  while (CTA) {
    asm volatile("ld.volatile.v2.s32 {%0, %1}, [%2];" : "=r"(value), "=r"(flag) : "l"(words + CTA * 64 + TID));
    if (flag) break;
  }
  if (CTA == CTAS - 1) data[TID] = value + 1;
  else *(volatile long*)(words + CTA * 64 + 64 + TID) = 1l << 32 | value + 1;
}
KERNEL(a_chain_from_cta_scope_to_gpu_scope) {
  __shared__ int done;
  if (TID == 0) done = 0;
  __syncthreads();
  while (LOAD("acquire.gpu", flags) < CTA) {}
  data[TID] += 1;
  WRITE("red.release.cta.add", &done, 1);
  if (TID != 40) return;
  while (LOAD("acquire.cta", &done) < 64) {}
  WRITE("st.release.gpu", flags, CTA + 1);
}
KERNEL(every_thread_stores_one_value) {
  __shared__ volatile int count;
  count = CTAS;
  if (CTA == 0) data[TID] = count;
  flags[0] = 1;
}
KERNEL(neighbours_write_single_bytes) {
  if (CTA < 4) ((char*)data)[TID * 4 + CTA] = CTA ? 0 : CTAS;
}
KERNEL(a_barrier_counts_threads_that_exited) {
  __shared__ int tile[32];
  if (TID >= 32) {
    tile[TID - 32] = 1;
    return;
  }
  __syncthreads();
  atomicAdd(data + TID, tile[TID]);
  atomicAdd(data + TID + 32, tile[31 - TID]);
}
"""
NAMES = [line[7 : line.index(")")] for line in SOURCE.splitlines() if line.startswith("KERNEL")]


@functools.cache
def ptx():
    return nvidia.compile_ptx(SOURCE, "sm_90")


@pytest.mark.parametrize("ctas", [4, 19])
@pytest.mark.parametrize("name", NAMES)
def test_a_sound_protocol_is_silent(name, ctas):
    def program(machine):
        data, flags = np.zeros((2, 128 * (ctas + 1)), "int32")
        machine.launch_ptx(ptx(), data, flags, grid=ctas, block=64, kernel=name)
        machine.synchronize()
        np.testing.assert_array_equal(data[:64], ctas)

    assert_silent(program, schedules=120 // ctas)
