// A row of floats goes round a ring of CTAs, and each adds one to it.
#include "common.cuh"

namespace {

// The algorithm of cutlass::Semaphore: thread 0 polls with acquire loads, the CTA votes after
// each poll, and a release store passes the turn on.
__global__ void VotingSemaphore(uint32_t* lock, float* row, int laps) {
  uint32_t seen = ~0u;
  for (int lap = 0; lap < laps; ++lap) {
    const uint32_t turn = lap * gridDim.x + blockIdx.x;
    while (__syncthreads_and(seen != turn)) {
      if (threadIdx.x == 0) seen = LoadAcquire(lock);
    }
    __syncthreads();
    row[threadIdx.x] += 1;
    __syncthreads();
    if (threadIdx.x == 0) StoreRelease(lock, turn + 1);
  }
}

}  // namespace

EXPORT_PEER(voting_semaphore, VotingSemaphore)
