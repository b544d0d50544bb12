// What the peers share: scoped accesses and the launch.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

inline constexpr int kFloats = 256;  // What one CTA hands over in a round.

__device__ inline uint32_t LoadRelaxed(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline uint32_t LoadAcquire(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline void StoreRelease(uint32_t* word, uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
}

using Kernel = void (*)(uint32_t* state, float* data, int rounds);

inline cudaError_t Launch(Kernel kernel, int threads, int cluster, int ctas, uint32_t* state,
                          float* data, int rounds) {
  cudaLaunchAttribute attribute = {};
  if (cluster > 1) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
  } else {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = ctas;
  config.blockDim = threads;
  config.attrs = &attribute;
  config.numAttrs = 1;
  return cudaLaunchKernelEx(&config, kernel, state, data, rounds);
}

// Exports a launcher for ctypes. It runs on the default stream and returns a cudaError_t.
#define EXPORT_PEER(name, threads, cluster, ...)                             \
  extern "C" int name(int ctas, uint32_t* state, float* data, int rounds) {  \
    return Launch(__VA_ARGS__, threads, cluster, ctas, state, data, rounds); \
  }
