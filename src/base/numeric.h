// The narrow float formats, and the read-modify-write operations of atom, red and their relatives.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "base/types.h"

namespace sim {

enum class Rounding : uint8_t { kNearestEven, kZero, kDown, kUp, kNearestAway };

// The value of `bits` in the scalar float format `type`. Higher bits are ignored. Always exact.
double DecodeFloat(Type type, uint64_t bits);

// Rounds `value` once into the scalar float format `type`. Overflow gives the largest finite value
// if `saturate` is set or the format has no infinity, except that ue8m0 overflows to NaN. NaN gives
// the format's canonical NaN, or its largest value if it has none. Unsigned formats drop the sign.
// A tf32 result fills the upper 19 bits of a word.
uint64_t EncodeFloat(Type type, double value, Rounding rounding = Rounding::kNearestEven,
                     bool saturate = false);

// The same for an integer, which a double might not hold.
uint64_t EncodeInteger(Type type, bool negative, uint64_t magnitude, Rounding rounding);

// `a + b`, with any inexactness kept in the last bit, so that `EncodeFloat` to a narrower format
// rounds the exact sum once.
inline double AddToOdd(double a, double b) {
  double sum = a + b, b_part = sum - a;
  double error = (a - (sum - b_part)) + (b - b_part);  // NaN if the sum is not finite.
  uint64_t bits = std::bit_cast<uint64_t>(sum);
  uint64_t overshot = (bits ^ std::bit_cast<uint64_t>(error)) >> 63;
  return std::bit_cast<double>(std::fabs(error) > 0 ? (bits - overshot) | 1 : bits);
}

inline float BF16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline float F16ToFloat(uint16_t bits) {
  uint32_t magnitude = (bits & 0x7FFFu) << 13;
  uint32_t finite = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112f);
  uint32_t special = magnitude >= 0x0F800000u ? 0x7F800000u : 0;
  return std::bit_cast<float>(finite | special | (bits & 0x8000u) << 16);
}

// Both round to nearest even and are free of branches, so that loops over them vectorize.
inline uint16_t FloatToBF16(float value) {
  uint32_t x = std::bit_cast<uint32_t>(value);
  return (x & 0x7FFFFFFFu) > 0x7F800000u ? 0x7FFF : (x + 0x7FFF + (x >> 16 & 1)) >> 16;
}

inline uint16_t FloatToF16(float value) {
  uint32_t bits = std::bit_cast<uint32_t>(value), x = bits & 0x7FFFFFFFu;
  uint32_t normal = (x - 0x38000000u + 0xFFF + (x >> 13 & 1)) >> 13;
  // Adding 0.5 lines a subnormal's last place up with that of a float.
  uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(x) + 0.5f) - 0x3F000000u;
  uint32_t magnitude = x < 0x38800000u ? subnormal : normal < 0x7C00 ? normal : 0x7C00;
  return x > 0x7F800000u ? 0x7FFF : magnitude | (bits >> 16 & 0x8000);
}

// Subnormals become zeros of the same sign.
inline float FlushSubnormal(float value) {
  uint32_t x = std::bit_cast<uint32_t>(value);
  return std::bit_cast<float>((x & 0x7F800000u) ? x : x & 0x80000000u);
}

// PTX's min and max: a NaN operand is ignored, and -0 is less than +0.
template <class T>
T MinNumber(T a, T b) {
  using Word = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  T least = b != b ? a : a < b ? a : b;
  return a == b ? std::bit_cast<T>(std::bit_cast<Word>(a) | std::bit_cast<Word>(b)) : least;
}

template <class T>
T MaxNumber(T a, T b) {
  return -MinNumber(-a, -b);
}

enum class ReduceOp : uint8_t { kAdd, kMin, kMax, kInc, kDec, kAnd, kOr, kXor, kExch };

// What memory holds after `op` combines `old` with `operand`. Packed types combine by element.
// `flush` flushes f32 subnormals, as atomic adds to global memory do.
uint64_t Reduce(ReduceOp op, Type type, uint64_t old, uint64_t operand, bool flush = false);

}  // namespace sim
