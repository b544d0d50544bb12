#include "base/simd.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

namespace sim {
namespace {

Simd OfCpu() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // F16C is older than each of these, and not every compiler can ask for it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    const bool wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
    return wide ? Simd::kAvx512 : Simd::kAvx2;
  }
#endif
  return Simd::kBaseline;
}

Simd Allowed() {
  const char* value = std::getenv("TIRX_SYNC_SIMD");
  const std::string_view name = value ? value : "";
  return name == "baseline" ? Simd::kBaseline : name == "avx2" ? Simd::kAvx2 : Simd::kAvx512;
}

}  // namespace

const Simd kHostSimd = std::min(OfCpu(), Allowed());

}  // namespace sim
