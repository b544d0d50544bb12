// In each round a CTA writes its row, meets the grid and reads the next CTA's row.
#include <cooperative_groups.h>

#include "common.cuh"

namespace {

__global__ void Rounds(uint32_t*, float* data, int rounds) {
  const int mine = blockIdx.x * kFloats + threadIdx.x;
  const int next = (blockIdx.x + 1) % gridDim.x * kFloats + threadIdx.x;
  const int half = gridDim.x * kFloats;
  float value = data[2 * half + mine];
  for (int round = 0; round < rounds; ++round) {
    data[round % 2 * half + mine] = value;
    cooperative_groups::this_grid().sync();
    value = data[round % 2 * half + next] + 1;
  }
  data[2 * half + mine] = value;
}

}  // namespace

EXPORT_PEER(grid_sync, Rounds)
