// What the peers share: scoped accesses and the launch.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

inline constexpr int kFloats = 256;  // What one CTA hands over in a round.

__device__ inline uint32_t LoadAcquire(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline void StoreRelease(uint32_t* word, uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
}

using Kernel = void (*)(uint32_t* state, float* data, int rounds);

inline cudaError_t Launch(Kernel kernel, int ctas, uint32_t* state, float* data, int rounds) {
  void* arguments[] = {&state, &data, &rounds};
  return cudaLaunchCooperativeKernel(reinterpret_cast<void*>(kernel), ctas, kFloats, arguments);
}

// Exports a launcher for ctypes. It runs on the default stream and returns a cudaError_t.
#define EXPORT_PEER(name, kernel)                                           \
  extern "C" int name(int ctas, uint32_t* state, float* data, int rounds) { \
    return Launch(kernel, ctas, state, data, rounds);                       \
  }
