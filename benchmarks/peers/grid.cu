// Grid barriers. In each round a CTA writes its row, meets the grid and reads the next CTA's row.
#include <cooperative_groups.h>

#include "common.cuh"

namespace {

constexpr uint32_t kPhaseBit = 0x80000000;

template <typename Barrier>
__global__ void Rounds(uint32_t* state, float* data, int rounds) {
  const int mine = blockIdx.x * kFloats + threadIdx.x;
  const int next = (blockIdx.x + 1) % gridDim.x * kFloats + threadIdx.x;
  const int half = gridDim.x * kFloats;
  float value = data[2 * half + mine];
  for (int round = 0; round < rounds; ++round) {
    data[round % 2 * half + mine] = value;
    Barrier::Sync(state);
    value = data[round % 2 * half + next] + 1;
  }
  data[2 * half + mine] = value;
}

// Adds this party's share of kPhaseBit, and returns once every party has added its own.
__device__ void Meet(uint32_t* counter, uint32_t parties) {
  const uint32_t share = blockIdx.x == 0 ? kPhaseBit - (parties - 1) : 1;
  uint32_t before;
  // threadIdx.y is 0. It hides that the address is uniform, as GridBarrier does.
  asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter + threadIdx.y), "r"(share)
               : "memory");
  uint32_t now = before + share;
  while ((now ^ before) < kPhaseBit) now = LoadRelaxed(counter);
  asm volatile("fence.acquire.gpu;" ::: "memory");
}

struct CooperativeGroups {
  __device__ static void Sync(uint32_t*) { cooperative_groups::this_grid().sync(); }
};

struct PerCta {
  __device__ static void Sync(uint32_t* counter) {
    __syncthreads();
    if (threadIdx.x == 0) Meet(counter, gridDim.x);
    __syncthreads();
  }
};

struct PerCluster {
  __device__ static void Sync(uint32_t* counter) {
    const auto cluster = cooperative_groups::this_cluster();
    cluster.sync();
    if (cluster.thread_rank() == 0) Meet(counter, gridDim.x / cluster.num_blocks());
    cluster.sync();
  }
};

// TRIAL
template <int kMode, int kNs>
struct Trial {
  __device__ static void Sync(uint32_t* counter) {
    __syncthreads();
    if (threadIdx.x == 0) {
      const uint32_t share = blockIdx.x == 0 ? kPhaseBit - (gridDim.x - 1) : 1;
      uint32_t before;
      asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(counter + threadIdx.y), "r"(share)
                   : "memory");
      uint32_t now = before + share;
      if (kMode == 0) {  // wait in proportion to the arrivals that are missing
        if ((now ^ before) < kPhaseBit) {
          uint32_t low = now & ~kPhaseBit;
          uint32_t missing = low > 0x40000000 ? kPhaseBit - low : gridDim.x - low;
          uint32_t start = clock();
          while (uint32_t(clock()) - start < missing * kNs / 2) {
          }
          do now = LoadRelaxed(counter);
          while ((now ^ before) < kPhaseBit);
        }
      } else if (kMode == 1) {  // poll with an atomic
        while ((now ^ before) < kPhaseBit)
          asm volatile("atom.relaxed.gpu.global.or.b32 %0, [%1], 0;"
                       : "=r"(now)
                       : "l"(counter)
                       : "memory");
      } else if (kMode == 2) {  // separate flag, unsound: no second release
        uint32_t* flag = counter + 64;
        if ((now ^ before) >= kPhaseBit) {
          if (kNs) asm volatile("fence.acq_rel.gpu;" ::: "memory");
          asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(now) : "memory");
        } else
          do now = LoadRelaxed(flag);
          while ((now ^ before) < kPhaseBit);
      } else if (kMode == 3) {  // acquiring polls
        if ((now ^ before) < kPhaseBit) do
            now = LoadAcquire(counter);
          while ((now ^ before) < kPhaseBit);
      }
      asm volatile("fence.acquire.gpu;" ::: "memory");
    }
    __syncthreads();
  }
};

}  // namespace

EXPORT_PEER(grid_sync, kFloats, 1, Rounds<CooperativeGroups>)
EXPORT_PEER(arrive_per_cta, kFloats, 1, Rounds<PerCta>)
EXPORT_PEER(arrive_per_cluster_of_2, kFloats, 2, Rounds<PerCluster>)
EXPORT_PEER(arrive_per_cluster_of_4, kFloats, 4, Rounds<PerCluster>)
EXPORT_PEER(t_back2, kFloats, 1, Rounds<Trial<0, 2>>)
EXPORT_PEER(t_back4, kFloats, 1, Rounds<Trial<0, 4>>)
EXPORT_PEER(t_back8, kFloats, 1, Rounds<Trial<0, 8>>)
EXPORT_PEER(t_atompoll, kFloats, 1, Rounds<Trial<1, 0>>)
EXPORT_PEER(t_flag, kFloats, 1, Rounds<Trial<2, 0>>)
EXPORT_PEER(t_flag_fenced, kFloats, 1, Rounds<Trial<2, 1>>)
EXPORT_PEER(t_acqpoll, kFloats, 1, Rounds<Trial<3, 0>>)
