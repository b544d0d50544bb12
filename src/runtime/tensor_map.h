// Tensor maps, in the hardware's own layout.
#pragma once

#include "base/base.h"
#include "base/types.h"

namespace sim {

// What a copy reads of a map. python/tirx_sync/sim/tensor_map.py writes the same layout.
struct TensorMap {
  static constexpr uint32_t kSize = 128, kAlign = 64, kMaxRank = 5;
  static constexpr uint32_t kUsedBytes = 64;  // Kernels copy maps, and rely on this.
  // The numbers are those of tensormap.replace.
  // clang-format off
  enum Element : uint8_t {
    kU8, kU16, kU32, kS32, kU64, kS64, kF16, kF32, kF32Flush, kF64, kBF16, kTF32, kTF32Flush,
    kB4, kB4Padded, kB6Padded,
  };
  enum Field : uint8_t {
    kAddress, kStride, kLastIndex, kLastInBox, kSkip, kLastAxis, kElement, kInterleave, kSwizzle,
    kAtomicity, kFill,
  };
  // clang-format on

  // Whatever the bytes hold. An `element` past the last one means that they hold no map.
  static TensorMap Decode(const uint8_t* bytes);
  // Sets one field, as tensormap.replace does. Returns false if the field cannot hold `value`.
  static bool Replace(uint8_t* bytes, Field field, uint32_t axis, uint64_t value);

  uint64_t address;
  uint64_t strides[kMaxRank];  // In bytes, of each axis but the innermost.
  uint32_t last_index[kMaxRank];
  uint8_t last_in_box[kMaxRank];
  uint8_t skips[kMaxRank];  // The traversal strides, less one.
  uint8_t last_axis;
  uint8_t element, interleave, swizzle, atomicity;
  bool fill;  // With NaN.
  bool is_im2col;
  // The im2col modes' corners in W, H and D. They are added to the tensor's first and last index.
  int16_t lower[kMaxRank - 2], upper[kMaxRank - 2];
  uint16_t pixels;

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

}  // namespace sim
