// The layout of a tensor map.
#pragma once

#include "base/base.h"
#include "base/types.h"

namespace sim {

// The 128 opaque bytes. python/tirx_sync/sim/tensor_map.py writes the same layout. Kernels rely on
// two things that hold on hardware: only the first 64 bytes matter, and tensormap.replace can build
// a map from zeros, because sizes are stored less one.
struct TensorMap {
  static constexpr uint32_t kSize = 128, kAlign = 64, kMaxRank = 5;
  // The numbers are those of tensormap.replace.
  // clang-format off
  enum Element : uint8_t {
    kU8, kU16, kU32, kS32, kU64, kS64, kF16, kF32, kF32Flush, kF64, kBF16, kTF32, kTF32Flush,
    kB4, kB4Padded, kB6Padded,
  };
  // clang-format on

  uint64_t address;
  uint32_t last_index[kMaxRank];
  uint8_t strides[kMaxRank - 1][5];
  uint8_t last_in_box[kMaxRank];
  uint8_t skips[kMaxRank];  // The traversal strides.
  uint8_t last_axis;
  uint8_t element, interleave, swizzle, atomicity, fill_with_nan;

  // In bytes, of any axis but the innermost.
  uint64_t stride(uint32_t axis) const {
    return Load<uint32_t>(strides[axis - 1]) | uint64_t{strides[axis - 1][4]} << 32;
  }
  // The type in which a reduction works.
  Type type() const;
  // Of an element in global memory.
  uint32_t bits() const;
  bool padded() const { return element >= kB4Padded; }
};
static_assert(sizeof(TensorMap) == TensorMap::kSize / 2);

}  // namespace sim
