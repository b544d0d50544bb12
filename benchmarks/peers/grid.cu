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

struct PerCluster {
  __device__ static void Sync(uint32_t* counter) {
    const auto cluster = cooperative_groups::this_cluster();
    cluster.sync();
    if (cluster.thread_rank() == 0) Meet(counter, gridDim.x / cluster.num_blocks());
    cluster.sync();
  }
};

}  // namespace

EXPORT_PEER(grid_sync, kFloats, 1, Rounds<CooperativeGroups>)
EXPORT_PEER(arrive_per_cluster_of_2, kFloats, 2, Rounds<PerCluster>)
EXPORT_PEER(arrive_per_cluster_of_4, kFloats, 4, Rounds<PerCluster>)
