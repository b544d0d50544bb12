#include "runtime/tensor_map.h"

namespace sim {
namespace {

// A run of bits within one of the map's 32-bit words.
struct BitField {
  uint32_t word, shift, width;

  uint32_t Get(const uint8_t* bytes) const {
    return Load<uint32_t>(bytes + 4 * word) >> shift & LowBits(width);
  }
  bool Set(uint8_t* bytes, uint64_t value) const {
    if (value > LowBits(width)) return false;
    const uint32_t rest = Load<uint32_t>(bytes + 4 * word) & ~(LowBits(width) << shift);
    Store<uint32_t>(bytes + 4 * word, rest | value << shift);
    return true;
  }
};

// Hopper's fields are where its driver puts them. Those that only Blackwell has are where ptxas's
// code for tensormap.replace puts them. The address takes the first two words.
constexpr BitField kIm2colBit{2, 0, 1}, kRankBits{2, 4, 3}, kTypeBits{2, 7, 4},
    kInterleaveBits{2, 11, 2}, kSwizzleBits{2, 13, 2}, kFillBit{2, 15, 1}, kTF32Bit{2, 16, 1},
    kAtomicityBits{2, 19, 2}, kSwizzle96Bit{2, 22, 1}, kPixelBits{15, 0, 10};
// A stride counts units of 16 bytes. Its axis 0 is the tensor's second.
constexpr BitField StrideLow(uint32_t axis) { return {3 + axis, 0, 32}; }
constexpr BitField StrideHigh(uint32_t axis) { return {7, 4 * axis, 4}; }
// Sizes are stored less one.
constexpr BitField Size(uint32_t axis) { return {8 + axis, 0, 32}; }
constexpr BitField Skip(uint32_t axis) { return {13, 3 * axis, 3}; }
constexpr BitField Box(uint32_t axis) { return {13 + (axis + 3) / 4, (axis + 3) % 4 * 8, 8}; }

// The two tf32 types have no number of their own: they are f32's, with a bit that rounds.
constexpr uint32_t kRoundingTypes = TensorMap::kTF32 - TensorMap::kF32;
constexpr uint32_t kPackedTypes = TensorMap::kB4 - TensorMap::kTF32;

uint8_t ElementOf(const uint8_t* bytes) {
  const uint32_t type = kTypeBits.Get(bytes);
  if (type >= TensorMap::kTF32) return type + kPackedTypes;
  const bool is_f32 = type == TensorMap::kF32 || type == TensorMap::kF32Flush;
  return is_f32 && kTF32Bit.Get(bytes) ? type + kRoundingTypes : type;
}

// As in ptxas's code, another type leaves the bit that rounds as it was.
bool SetElement(uint8_t* bytes, uint64_t element) {
  if (element > TensorMap::kB6Padded) return false;
  if (element >= TensorMap::kB4) return kTypeBits.Set(bytes, element - kPackedTypes);
  if (element < TensorMap::kTF32) return kTypeBits.Set(bytes, element);
  return kTF32Bit.Set(bytes, 1) && kTypeBits.Set(bytes, element - kRoundingTypes);
}

// In an im2col map the corners take the place of the box's outer sizes, 16 bits for each corner.
void DecodeCorners(const uint8_t* bytes, TensorMap& map) {
  const uint32_t spatial = map.last_axis - 1;
  if (spatial < 1 || spatial > std::size(map.lower)) return;
  const uint32_t width = 16 / spatial;
  auto offset = [&](uint32_t shift) {
    return static_cast<int32_t>(BitField{14, shift, width}.Get(bytes) << (32 - width)) >>
           (32 - width);
  };
  for (uint32_t i = 0; i < spatial; ++i) {
    map.lower[i] = offset(i * width);
    map.upper[i] = offset(16 + i * width);
  }
}

}  // namespace

TensorMap TensorMap::Decode(const uint8_t* bytes) {
  TensorMap map{};
  map.address = Load<uint64_t>(bytes);
  map.is_im2col = kIm2colBit.Get(bytes);
  map.last_axis = kRankBits.Get(bytes);
  map.element = ElementOf(bytes);
  map.interleave = kInterleaveBits.Get(bytes);
  map.swizzle = kSwizzle96Bit.Get(bytes) << 2 | kSwizzleBits.Get(bytes);
  map.atomicity = kAtomicityBits.Get(bytes);
  map.fill = kFillBit.Get(bytes);
  for (uint32_t axis = 0; axis < kMaxRank; ++axis) {
    map.last_index[axis] = Size(axis).Get(bytes);
    map.skips[axis] = Skip(axis).Get(bytes);
    if (axis == 0 || !map.is_im2col) map.last_in_box[axis] = Box(axis).Get(bytes);
    if (axis == 0) continue;
    const uint64_t high = StrideHigh(axis - 1).Get(bytes);
    map.strides[axis] = 16 * (high << 32 | StrideLow(axis - 1).Get(bytes));
  }
  if (map.is_im2col) {
    map.pixels = kPixelBits.Get(bytes) + 1;
    DecodeCorners(bytes, map);
  }
  return map;
}

bool TensorMap::Replace(uint8_t* bytes, Field field, uint32_t axis, uint64_t value) {
  switch (field) {
    case kAddress:
      Store(bytes, value);
      return true;
    case kStride:
      return value % 16 == 0 && StrideHigh(axis).Set(bytes, value >> 36) &&
             StrideLow(axis).Set(bytes, value >> 4 & LowBits(32));
    case kLastIndex:
      return Size(axis).Set(bytes, static_cast<uint32_t>(value - 1));
    // Kernels give a size of zero to an axis that the map does not have.
    case kLastInBox:
      return Box(axis).Set(bytes, value ? value - 1 : LowBits(8));
    case kSkip:
      return Skip(axis).Set(bytes, value ? value - 1 : LowBits(3));
    case kLastAxis:
      return kRankBits.Set(bytes, value);
    case kElement:
      return SetElement(bytes, value);
    case kInterleave:
      return kInterleaveBits.Set(bytes, value);
    case kSwizzle:
      return kSwizzle96Bit.Set(bytes, value >> 2) && kSwizzleBits.Set(bytes, value & 3);
    case kAtomicity:
      return kAtomicityBits.Set(bytes, value);
    case kFill:
      return kFillBit.Set(bytes, value);
  }
  return false;
}

Type TensorMap::type() const {
  constexpr Type kTypes[] = {Type::kU8,   Type::kU16, Type::kU32, Type::kS32, Type::kU64,
                             Type::kS64,  Type::kF16, Type::kF32, Type::kF32, Type::kF64,
                             Type::kBF16, Type::kF32, Type::kF32};
  return element < kB4 ? kTypes[element] : Type::kB8;
}

uint32_t TensorMap::bits() const {
  return element < kB4 ? Bits(type()) : element == kB6Padded ? 6 : 4;
}

}  // namespace sim
