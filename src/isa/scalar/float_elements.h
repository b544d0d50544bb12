// How arithmetic reads and writes one element of each float type, with .ftz, .sat and .relu.
#pragma once

#include <algorithm>

#include "base/numeric.h"
#include "isa/lanewise.h"

namespace sim {

// Bits of `Inst::mode`. A family's own begin at `kFirstFreeFlag`.
enum FloatFlag : uint32_t { kFlush = 1, kSaturate = 2, kRelu = 4, kFirstFreeFlag = 8 };

// Takes `modifier` if this form of the instruction may have it, and sets `flag`.
inline bool TakeFlag(Decoder& d, bool allowed, std::string_view modifier, uint32_t flag) {
  bool present = allowed && d.Accept(modifier);
  if (present) d.inst.mode |= flag;
  return present;
}

// `flag` in `mode` ? a : b, in a form that vectorizes: it holds no branch on the mode.
template <class T>
T IfFlag(Mode mode, uint32_t flag, T a, T b) {
  using Word = detail::WordOf<T>;
  Word chosen = -Word{mode & flag};
  return std::bit_cast<T>((std::bit_cast<Word>(a) & chosen) | (std::bit_cast<Word>(b) & ~chosen));
}

// `.sat` clamps to [0, 1] and makes NaN zero. `.relu` clamps from below and keeps NaN.
template <class T>
T Clamp(Mode mode, T value) {
  T unit = value > 0 ? value : 0, positive = value <= 0 ? 0 : value;
  return IfFlag(mode, kSaturate, unit < 1 ? unit : 1, IfFlag(mode, kRelu, positive, value));
}

// What the element types share: the bits of one, and flushing a subnormal to zero.
template <class Word_, int kWidth, Word_ kExponent>
struct ElementBits {
  using Word = Word_;
  static constexpr int kBits = kWidth;
  static constexpr Word kSign = Word{1} << (kWidth - 1);
  static Word Flush(Mode mode, Word x) {
    return IfFlag(mode, kFlush, x & kExponent ? x : x & kSign, x);
  }
};

struct F16 : ElementBits<uint32_t, 16, 0x7C00> {
  static float Read(Mode m, Word x) { return F16ToFloat(Flush(m, x)); }
  static Word Write(Mode m, float x) {
    // .ftz looks at the result rounded to full precision, not at the coarser subnormal.
    x = Clamp(m, x);
    return FloatToF16(std::fabs(x) < IfFlag(m, kFlush, 0x1.FFEp-15f, 0.0f) ? 0 * x : x);
  }
};

struct BF16 : ElementBits<uint32_t, 16, 0x7F80> {
  static float Read(Mode m, Word x) { return BF16ToFloat(Flush(m, x)); }
  static Word Write(Mode m, float x) { return Flush(m, FloatToBF16(Clamp(m, x))); }
};

struct F32 : ElementBits<uint32_t, 32, 0x7F800000> {
  static float Read(Mode m, Word x) { return std::bit_cast<float>(Flush(m, x)); }
  static Word Write(Mode m, float x) {
    x = Clamp(m, x);
    return x != x ? 0x7FFFFFFF : Flush(m, std::bit_cast<Word>(x));
  }
};

struct F64 : ElementBits<uint64_t, 64, 0x7FF0000000000000> {
  static double Read(Mode, Word x) { return std::bit_cast<double>(x); }
  static Word Write(Mode, double x) { return std::bit_cast<Word>(x); }
};

// `make(Element{})` for the element of `type`.
template <class Make>
Handler ForElement(Type type, Make make) {
  Type element = Info(type).element;
  if (element == Type::kF16) return make(F16{});
  if (element == Type::kBF16) return make(BF16{});
  return element == Type::kF32 ? make(F32{}) : make(F64{});
}

}  // namespace sim
