// The layout of a tensor map.
#pragma once

#include "base/base.h"
#include "base/types.h"

namespace sim {

// The 128 opaque bytes. python/tirx_sync/sim/tensor_map.py writes the same layout. Kernels rely on
// two things that hold on hardware: only the first 64 bytes of a tiled map matter, and
// tensormap.replace can build one from zeros, because sizes are stored less one.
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
  uint8_t element, interleave, swizzle, atomicity;
  uint8_t fill : 7, is_im2col : 1;  // A `fill` of 1 is NaN.

  // In bytes, of any axis but the innermost.
  uint64_t stride(uint32_t axis) const {
    return Load<uint32_t>(strides[axis - 1]) | uint64_t{strides[axis - 1][4]} << 32;
  }
  // The type in which a reduction works.
  Type type() const;
  // Of an element in global memory.
  uint32_t bits() const;
  bool padded() const { return element >= kB4Padded; }
  // An interleaved tensor is (W, H, D, C, N), innermost first, and each of its items is a slice of
  // 16 or 32 bytes of channels. Any other is (C, W, H, D, N), and its items are its elements.
  uint32_t item_bits() const { return interleave ? 128 * interleave : bits(); }
  uint32_t channel_axis() const { return interleave ? last_axis - 1 : 0; }
  // A copy moves a row of adjacent items at a time. Under interleaving that is one slice, whatever
  // the box says of the channels.
  uint32_t row_items() const { return interleave ? 1 : last_in_box[0] + 1; }
};
static_assert(sizeof(TensorMap) == TensorMap::kSize / 2);

// What follows the first 64 bytes of an im2col map.
struct PixelBox {
  // Of W, H and D. They are added to the tensor's first and last index.
  int16_t lower[TensorMap::kMaxRank - 2], upper[TensorMap::kMaxRank - 2];
  uint16_t pixels;
};

}  // namespace sim
