// Hot loops are compiled once for each level of vector instructions, and the host's is picked at
// run time. Every level gives the same bits.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#define SIM_AVX2 gnu::target("avx2,fma,f16c,bmi,bmi2,popcnt")
#define SIM_AVX512 gnu::target("avx2,fma,f16c,bmi,bmi2,popcnt,avx512f,avx512bw,avx512dq,avx512vl")
#else
#define SIM_AVX2
#define SIM_AVX512
#endif

namespace sim {

enum class Simd : uint8_t { kBaseline, kAvx2, kAvx512 };

// The highest level that the CPU has and the environment variable TIRX_SYNC_SIMD allows.
extern const Simd kHostSimd;

// Vectors of `kBytes`, which may lie anywhere.
template <int kBytes>
struct Vectors {
  static constexpr int kLanes = kBytes / 4;
  typedef float Floats __attribute__((vector_size(kBytes), aligned(4), may_alias));
  typedef int32_t Ints __attribute__((vector_size(kBytes), aligned(4), may_alias));
  typedef uint32_t Words __attribute__((vector_size(kBytes), aligned(4), may_alias));
  typedef int16_t Shorts __attribute__((vector_size(kBytes), aligned(4), may_alias));
};

using Quad = Vectors<16>::Words;

// The elements of `a`, then `b`, that the indices name.
template <uint32_t... kIndex>
[[gnu::always_inline]] inline Quad Pick(Quad a, Quad b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, Quad{kIndex...});
#endif
}

namespace detail {

template <auto kFunction>
struct Compiled;

template <class Result, class... Args, Result (*kFunction)(Args...)>
struct Compiled<kFunction> {
  [[gnu::flatten]] static Result ForBaseline(Args... args) { return kFunction(args...); }
  [[gnu::flatten, SIM_AVX2]] static Result ForAvx2(Args... args) { return kFunction(args...); }
  [[gnu::flatten, SIM_AVX512]] static Result ForAvx512(Args... args) { return kFunction(args...); }
};

}  // namespace detail

// `kFunction` and all that it calls, compiled for AVX2 if the host has it.
template <auto kFunction>
auto Vectorized() {
  using Copies = detail::Compiled<kFunction>;
  return kHostSimd >= Simd::kAvx2 ? &Copies::ForAvx2 : &Copies::ForBaseline;
}

// The same for a function that is written once for each level.
template <auto kBaseline, auto kAvx2, auto kAvx512>
auto Vectorized() {
  if (kHostSimd == Simd::kAvx512) return &detail::Compiled<kAvx512>::ForAvx512;
  if (kHostSimd == Simd::kAvx2) return &detail::Compiled<kAvx2>::ForAvx2;
  return &detail::Compiled<kBaseline>::ForBaseline;
}

}  // namespace sim
