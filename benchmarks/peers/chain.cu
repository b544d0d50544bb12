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

// Three floats and one tag in a single 128-bit word, with no back-pressure. The PTX memory model
// promises atomicity only up to 64 bits, so this shows what Channel gives up to stay within it.
struct WideWord {
  float values[3];
  uint32_t tag;

  __device__ void Load(const uint32_t* slot) {
    asm volatile("{ .reg .b128 w; ld.relaxed.gpu.global.b128 w, [%4]; mov.b128 {%0,%1,%2,%3}, w; }"
                 : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=r"(tag)
                 : "l"(slot)
                 : "memory");
  }

  __device__ void Store(uint32_t* slot) const {
    asm volatile("{ .reg .b128 w; mov.b128 w, {%1,%2,%3,%4}; st.relaxed.gpu.global.b128 [%0], w; }"
                 :
                 : "l"(slot), "f"(values[0]), "f"(values[1]), "f"(values[2]), "r"(tag)
                 : "memory");
  }
};

constexpr int kWideLanes = (kFloats + 2) / 3;

__global__ void WideWords(uint32_t* slots, float* row, int laps) {
  const auto slot = [&](int cta) { return slots + cta * 512 + threadIdx.x * 4; };
  const uint32_t* inbox = slot(blockIdx.x);
  uint32_t* outbox = slot((blockIdx.x + 1) % gridDim.x);
  const int first = threadIdx.x * 3;
  WideWord word = {};
  for (int i = 0; i < 3 && first + i < kFloats; ++i) word.values[i] = row[first + i];
  for (int lap = 0; lap < laps; ++lap) {
    const uint32_t turn = lap * gridDim.x + blockIdx.x;
    while (word.tag != turn) word.Load(inbox);
    for (float& value : word.values) value += 1;
    ++word.tag;
    word.Store(outbox);
  }
  if (blockIdx.x + 1 < gridDim.x) return;
  for (int i = 0; i < 3 && first + i < kFloats; ++i) row[first + i] = word.values[i];
}

}  // namespace

EXPORT_PEER(voting_semaphore, kFloats, 1, VotingSemaphore)
EXPORT_PEER(wide_words, kWideLanes, 1, WideWords)
