#include "base/numeric.h"

#include <algorithm>

#include "base/base.h"

namespace sim {
namespace {

struct Format {
  int exponent_bits, mantissa_bits;
  enum Specials { kInfinityAndNaN, kNaNOnly, kNone } specials;
  bool is_signed = true;
  int padding = 0;  // Unused bits below the mantissa.

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint64_t ones() const { return LowBits(exponent_bits + mantissa_bits); }
  uint64_t sign() const { return is_signed ? ones() + 1 : 0; }
  uint64_t largest() const {
    if (specials == kInfinityAndNaN) return ones() - (uint64_t{1} << mantissa_bits);
    return ones() - (specials == kNaNOnly);
  }
};

Format FormatOf(Type type) {
  switch (type) {
      // clang-format off
    case Type::kF16:   return {5, 10, Format::kInfinityAndNaN};
    case Type::kBF16:  return {8, 7, Format::kInfinityAndNaN};
    case Type::kTF32:  return {8, 10, Format::kInfinityAndNaN, true, 13};
    case Type::kF32:   return {8, 23, Format::kInfinityAndNaN};
    case Type::kE5M2:  return {5, 2, Format::kInfinityAndNaN};
    case Type::kE4M3:  return {4, 3, Format::kNaNOnly};
    case Type::kUE4M3: return {4, 3, Format::kNaNOnly, false};
    case Type::kUE8M0: return {8, 0, Format::kNaNOnly, false};
    case Type::kE2M3:  return {2, 3, Format::kNone};
    case Type::kE3M2:  return {3, 2, Format::kNone};
    case Type::kE2M1:  return {2, 1, Format::kNone};
    default:           return {11, 52, Format::kInfinityAndNaN};
      // clang-format on
  }
}

bool RoundsAway(Rounding rounding, bool negative) {
  return rounding == (negative ? Rounding::kDown : Rounding::kUp);
}

bool RoundsToNearest(Rounding rounding) {
  return rounding == Rounding::kNearestEven || rounding == Rounding::kNearestAway;
}

// `magnitude / 2^shift`, rounded to an integer.
uint64_t ShiftAndRound(uint64_t magnitude, int shift, bool negative, Rounding rounding) {
  if (shift <= 0) return magnitude << -shift;
  if (shift > 63) return RoundsAway(rounding, negative);
  uint64_t kept = magnitude >> shift, lost = magnitude & LowBits(shift);
  if (!RoundsToNearest(rounding)) return kept + (lost && RoundsAway(rounding, negative));
  uint64_t half = uint64_t{1} << (shift - 1);
  return kept + (lost > half || (lost == half && (rounding == Rounding::kNearestAway || kept & 1)));
}

// Rounds `significand * 2^exponent` into `type`.
uint64_t Encode(Type type, bool negative, uint64_t significand, int exponent, Rounding rounding,
                bool saturate) {
  Format f = FormatOf(type);
  negative &= f.is_signed;
  uint64_t code = 0;
  if (significand) {
    // ue8m0 has no zero and no subnormals: its code 0 is one more binade.
    int lowest = type == Type::kUE8M0 ? 0 : 1;
    int biased = std::max(exponent + 63 - std::countl_zero(significand) + f.bias(), lowest);
    int shift = biased - f.bias() - f.mantissa_bits - exponent;
    // The leading one, and any carry out of the mantissa, add to the exponent field.
    int64_t sum = (int64_t{biased - 1} << f.mantissa_bits) +
                  static_cast<int64_t>(ShiftAndRound(significand, shift, negative, rounding));
    code = std::max<int64_t>(sum, 0);
  }
  if (code > f.largest()) {
    bool can_overflow = f.specials == Format::kInfinityAndNaN || type == Type::kUE8M0;
    bool outward = RoundsToNearest(rounding) || RoundsAway(rounding, negative);
    code = f.largest() + (can_overflow && outward && !saturate);
  }
  return (code | (negative ? f.sign() : 0)) << f.padding;
}

uint64_t ReduceFloat(ReduceOp op, Type type, uint64_t old, uint64_t operand, bool flush) {
  double a = DecodeFloat(type, old), b = DecodeFloat(type, operand);
  if (op == ReduceOp::kMin) return EncodeFloat(type, MinNumber(a, b));
  if (op == ReduceOp::kMax) return EncodeFloat(type, MaxNumber(a, b));
  if (type == Type::kF64 && flush && std::isnan(a) != std::isnan(b)) {
    return std::isnan(a) ? old : operand;  // Global memory leaves a signalling NaN as it is.
  }
  if (type == Type::kF32 && flush) {
    return EncodeFloat(type, FlushSubnormal(FlushSubnormal(a) + FlushSubnormal(b)));
  }
  // A double has over twice the precision of each narrower format, so rounding twice is harmless.
  return EncodeFloat(type, a + b);
}

uint64_t ReduceElement(ReduceOp op, Type type, uint64_t old, uint64_t operand, bool flush) {
  if (op == ReduceOp::kExch) return operand;
  if (IsFloat(type)) return ReduceFloat(op, type, old, operand, flush);
  unsigned bits = Bits(type);
  bool less = IsSigned(type) ? SignExtend(old, bits) < SignExtend(operand, bits) : old < operand;
  switch (op) {
      // clang-format off
    case ReduceOp::kMin: return less ? old : operand;
    case ReduceOp::kMax: return less ? operand : old;
    case ReduceOp::kInc: return less ? old + 1 : 0;
    case ReduceOp::kDec: return old == 0 || old > operand ? operand : old - 1;
    case ReduceOp::kAnd: return old & operand;
    case ReduceOp::kOr:  return old | operand;
    case ReduceOp::kXor: return old ^ operand;
    default:             return old + operand;
      // clang-format on
  }
}

}  // namespace

double DecodeFloat(Type type, uint64_t bits) {
  if (type == Type::kF64) return std::bit_cast<double>(bits);
  if (type == Type::kF32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  Format f = FormatOf(type);
  bits >>= f.padding;
  uint64_t code = bits & f.ones();
  double magnitude;
  if (code > f.largest()) {
    bool infinite = f.specials == Format::kInfinityAndNaN && code == f.largest() + 1;
    magnitude = infinite ? INFINITY : NAN;
  } else {
    int64_t biased = code >> f.mantissa_bits;
    bool normal = biased > 0 || type == Type::kUE8M0;
    uint64_t significand = (code & LowBits(f.mantissa_bits)) | uint64_t{normal} << f.mantissa_bits;
    int64_t exponent = biased + !normal - f.bias() - f.mantissa_bits;
    magnitude = static_cast<double>(significand) * std::bit_cast<double>((exponent + 1023) << 52);
  }
  return bits & f.sign() ? -magnitude : magnitude;
}

uint64_t EncodeFloat(Type type, double value, Rounding rounding, bool saturate) {
  uint64_t bits = std::bit_cast<uint64_t>(value);
  if (type == Type::kF64 && !(saturate && std::isinf(value))) return bits;
  if (std::isnan(value)) return FormatOf(type).ones() << FormatOf(type).padding;
  if (type == Type::kF32 && rounding == Rounding::kNearestEven && !saturate) {
    return std::bit_cast<uint32_t>(static_cast<float>(value));
  }
  // Infinity takes the path of a huge finite value, except that it never rounds inward.
  if (std::isinf(value)) rounding = Rounding::kNearestEven;
  int biased = bits >> 52 & 0x7FF;
  uint64_t significand = (bits & LowBits(52)) | uint64_t{biased > 0} << 52;
  return Encode(type, bits >> 63, significand, std::max(biased, 1) - 1075, rounding, saturate);
}

uint64_t EncodeInteger(Type type, bool negative, uint64_t magnitude, Rounding rounding) {
  return Encode(type, negative, magnitude, 0, rounding, false);
}

uint64_t Reduce(ReduceOp op, Type type, uint64_t old, uint64_t operand, bool flush) {
  if (op == ReduceOp::kAdd && type == Type::kF32) {  // The commonest: normal numbers, or zero.
    const float a = std::bit_cast<float>(uint32_t(old)),
                b = std::bit_cast<float>(uint32_t(operand));
    if ((std::isnormal(a) || a == 0) && std::isnormal(b) && std::isnormal(a + b))
      return std::bit_cast<uint32_t>(a + b);
  }
  const TypeInfo& info = Info(type);
  unsigned width = info.bits / info.count;
  uint64_t mask = LowBits(width), result = 0;
  for (unsigned at = 0; at < info.bits; at += width) {
    uint64_t value = ReduceElement(op, info.element, old >> at & mask, operand >> at & mask, flush);
    result |= (value & mask) << at;
  }
  return result;
}

}  // namespace sim
