// cvt between every pair of integer and float formats, and cvt.pack.
#include <functional>

#include "isa/scalar/float_elements.h"

namespace sim {
namespace {

using enum Type;
using Fit = Decoder::Fit;

struct Conversion {
  Type to, from;
  Rounding rounding = Rounding::kNearestEven;
  bool integral = false;    // .rni and its relatives.
  bool finite = false;      // .satfinite.
  bool stochastic = false;  // .rs, whose random bits are the last operand.
  std::vector<uint16_t> table = {};
};

const Conversion& Of(const Inst& inst) { return inst.Attached<Conversion>(); }

// The width of one element's place in its container.
unsigned Stride(Type type) { return Info(type).bits / Info(type).count; }

// The mode has a byte for the source, then one for the result: its width, plus 128 if it is signed.
template <class To, class From>
Handler ResizeInteger() {
  return Lanewise([](Mode m, From a) {
    using Word = std::conditional_t<(sizeof(To) > sizeof(From)), To, From>;
    auto extend = [](Word x, uint32_t field) {
      Word sign = Word{field >> 7 & 1} << ((field & 127) - 1);
      return ((x & (~Word{0} >> (8 * sizeof(Word) - (field & 127)))) ^ sign) - sign;
    };
    return static_cast<To>(extend(extend(a, m.bits), m.bits >> 8));
  });
}

Handler IntegerToInteger(Decoder& d, const Conversion& c) {
  if (d.Accept("sat")) {
    return EachLane([](const Inst& i, uint64_t a) {
      return ClampInteger(IntegerValue(Of(i).from, a), Bits(Of(i).to), IsSigned(Of(i).to));
    });
  }
  auto field = [](Type type) { return Bits(type) | IsSigned(type) << 7; };
  d.inst.mode = field(c.from) | field(c.to) << 8;
  bool wide_result = d.inst.ops[0].bits > 32, wide_source = d.inst.ops[1].bits > 32;
  if (wide_result) {
    return wide_source ? ResizeInteger<uint64_t, uint64_t>() : ResizeInteger<uint64_t, uint32_t>();
  }
  return wide_source ? ResizeInteger<uint32_t, uint64_t>() : ResizeInteger<uint32_t, uint32_t>();
}

Handler IntegerToFloat(const Inst& inst, const Conversion& c, bool words) {
  if (words && c.to == kF32 && c.rounding == Rounding::kNearestEven && !(inst.mode & kSaturate)) {
    if (c.from == kS32) return Lanewise([](int32_t a) { return static_cast<float>(a); });
    if (c.from == kU32) return Lanewise([](uint32_t a) { return static_cast<float>(a); });
    if (c.from == kS16) return Lanewise([](int16_t a) { return static_cast<float>(a); });
    if (c.from == kU16) return Lanewise([](uint16_t a) { return static_cast<float>(a); });
  }
  return EachLane([](const Inst& i, uint64_t a) {
    Int128 value = IntegerValue(Of(i).from, a);
    if (i.mode & kSaturate) value = value > 0;
    uint64_t magnitude = static_cast<uint64_t>(value < 0 ? -value : value);
    return EncodeInteger(Of(i).to, value < 0, magnitude, Of(i).rounding);
  });
}

// One element of the source, after .ftz and any rounding to an integer.
double ReadElement(const Inst& inst, uint64_t bits) {
  const Conversion& c = Of(inst);
  if (c.from == kF32) bits = F32::Flush({inst.mode}, static_cast<uint32_t>(bits));
  double value = DecodeFloat(Info(c.from).element, bits);
  if (!c.integral) return value;
  return c.rounding == Rounding::kZero   ? std::trunc(value)
         : c.rounding == Rounding::kDown ? std::floor(value)
         : c.rounding == Rounding::kUp   ? std::ceil(value)
                                         : std::nearbyint(value);
}

// `make(round)`, where `round` takes a float to a whole number as `c` says.
template <class Make>
Handler ForIntegralRounding(const Conversion& c, Make make) {
  if (c.rounding == Rounding::kZero) return make([](float x) { return std::trunc(x); });
  if (c.rounding == Rounding::kDown) return make([](float x) { return std::floor(x); });
  if (c.rounding == Rounding::kUp) return make([](float x) { return std::ceil(x); });
  return make([](float x) { return std::nearbyint(x); });
}

Handler FloatToInteger(const Conversion& c, bool words) {
  if (words && c.from == kF32 && c.to == kS32) {
    return ForIntegralRounding(c, []<class Round>(Round) {
      return Lanewise([](Mode m, uint32_t a) {
        const float whole = Round{}(F32::Read(m, a));
        const int32_t inside = std::fabs(whole) < 0x1p31f ? whole : 0.0f;
        return whole >= 0x1p31f ? INT32_MAX : whole <= -0x1p31f ? INT32_MIN : inside;
      });
    });
  }
  return EachLane([](const Inst& i, uint64_t a) -> Int128 {
    const Conversion& c = Of(i);
    double value = ReadElement(i, a);
    if (std::isnan(value)) {
      bool gives_zero = c.from != kF64 && Bits(c.to) < 64;
      return gives_zero ? 0 : IntegerValue(c.to, uint64_t{1} << (Bits(c.to) - 1));
    }
    Int128 whole = std::fabs(value) < 0x1p63
                       ? static_cast<int64_t>(value)
                       : static_cast<Int128>(std::clamp(value, -0x1p64, 0x1p64));
    return ClampInteger(whole, Bits(c.to), IsSigned(c.to));
  });
}

// Adds `random` to the bits that rounding to a half discards, and rounds by whether they carry.
uint64_t EncodeStochastic(Type type, double value, uint64_t random, bool finite) {
  int precision = type == kF16 ? 10 : 7, least_exponent = type == kF16 ? -14 : -126;
  if (!std::isfinite(value) || value == 0) return EncodeFloat(type, value, Rounding::kZero, finite);
  int last_place = std::max(std::ilogb(value), least_exponent) - precision;
  int discarded = 23 - precision;
  double noise = std::ldexp(static_cast<double>(random & LowBits(discarded)), -discarded);
  double places = std::floor(std::ldexp(std::fabs(value), -last_place) + noise);
  return EncodeFloat(type, std::copysign(std::ldexp(places, last_place), value),
                     Rounding::kNearestEven, finite);
}

// Most conversions give a canonical NaN. These are the ones in which an H100 keeps the payload.
std::optional<uint64_t> KeptNaN(const Inst& inst, uint64_t bits) {
  const Conversion& c = Of(inst);
  if (c.rounding == Rounding::kNearestAway) return (bits & 0xFFFFE000) - (c.finite << 13);
  if (c.to == c.from && inst.mode == 0 && !c.integral && Bits(c.to) >= 32) return bits;
  if (c.to != kF64 && c.from != kF64) return std::nullopt;
  if (c.from == kF32 && inst.mode & kFlush) bits = 0x7FFFFFFF;
  auto mantissa = [](Type type) { return std::countr_zero(EncodeFloat(type, INFINITY)); };
  uint64_t sign = bits >> (Bits(c.from) - 1) & 1;
  uint64_t payload = bits << (64 - mantissa(c.from)) | uint64_t{1} << 63;
  return sign << (Bits(c.to) - 1) | EncodeFloat(c.to, INFINITY) | payload >> (64 - mantissa(c.to));
}

// Any float conversion. A packed result comes from one packed source, or from one f32 source for
// each element, the highest first.
void ConvertFloats(Warp& warp, const Inst& inst, Mask lanes) {
  const Conversion& c = Of(inst);
  const TypeInfo& to = Info(c.to);
  unsigned to_stride = Stride(c.to), from_stride = Stride(c.from);
  bool packed_source = Info(c.from).count > 1;
  for (int lane : Lanes(lanes)) {
    uint64_t result = 0;
    for (int i = 0; i < to.count; ++i) {
      uint64_t source = packed_source ? warp.Get(inst.ops[1], lane) >> i * from_stride
                                      : warp.Get(inst.ops[to.count - i], lane);
      double value = Clamp({inst.mode}, ReadElement(inst, source));
      uint64_t bits = c.stochastic
                          ? EncodeStochastic(to.element, value,
                                             warp.Get(inst.ops.back(), lane) >> 16 * i, c.finite)
                          : EncodeFloat(to.element, value, c.rounding, c.finite);
      if (std::isnan(value)) bits = KeptNaN(inst, source).value_or(bits);
      if (c.to == kF32 && inst.mode & kFlush &&
          std::fabs(DecodeFloat(kF32, EncodeFloat(kF32, 2 * value, c.rounding))) < 0x1p-125) {
        bits &= F32::kSign;
      }
      result |= bits << i * to_stride;
    }
    warp.Set(inst.ops[0], lane, result);
  }
}

// The conversions between f32 and a half, which fill the epilogues of real kernels, vectorize.
template <class Half>
Handler HalfConversion(const Conversion& c) {
  if (c.from == kBF16) return Lanewise([](uint32_t a) { return a << 16; });
  if (c.from == kF16) return Lanewise([](uint32_t a) { return F32::Write({}, F16ToFloat(a)); });
  if (Info(c.to).count == 1) return Lanewise([](float a) { return Half::Write({}, a); });
  return Lanewise([](float a, float b) { return Half::Write({}, a) << 16 | Half::Write({}, b); });
}

// Rounds to nearest even and saturates, for a format with `kMantissa` bits of mantissa, whose least
// normal number is 2^`kLeast` and whose sign is bit `kSignBit`. NaN gives all ones but the sign.
template <int kMantissa, int kLeast, int kSignBit, uint32_t kLargest>
Handler NarrowPair() {
  return Lanewise([](Mode m, float a, float b) {
    auto narrow = [m](float x) {
      constexpr int kLost = 23 - kMantissa;
      x = Clamp(m, x);
      uint32_t bits = std::bit_cast<uint32_t>(x), size = bits & 0x7FFFFFFF;
      uint32_t normal = ((size + LowBits(kLost - 1) + (size >> kLost & 1)) >> kLost) -
                        ((126 + kLeast) << kMantissa);
      // Adding this lines the last place of a subnormal up with that of a float.
      constexpr uint32_t kOffset = (127 + kLeast + kLost) << 23;
      uint32_t subnormal =
          std::bit_cast<uint32_t>(std::fabs(x) + std::bit_cast<float>(kOffset)) - kOffset;
      uint32_t code = size < (127 + kLeast) << 23 ? subnormal : std::min(normal, kLargest);
      return x != x ? (1u << kSignBit) - 1 : code | bits >> 31 << kSignBit;
    };
    return narrow(a) << (kSignBit < 4 ? 4 : 8) | narrow(b);
  });
}

// Widens a pair of 8 bits or fewer each, by looking up what `ConvertFloats` would give.
Handler WidenPair(Decoder& d, Conversion& c) {
  for (uint32_t code = 0; code < 1u << Stride(c.from); ++code) {
    double value = Clamp({d.inst.mode}, DecodeFloat(Info(c.from).element, code));
    c.table.push_back(EncodeFloat(Info(c.to).element, value));
  }
  d.inst.mode = Stride(c.from);
  return EachLane([](const Inst& i, uint64_t a) {
    const std::vector<uint16_t>& table = Of(i).table;
    return uint32_t{table[a >> i.mode & LowBits(i.mode)]} << 16 | table[a & LowBits(i.mode)];
  });
}

Handler FloatToFloat(Decoder& d, Conversion& c, bool words) {
  if (Stride(c.from) <= 8) return WidenPair(d, c);
  if (words && c.from == kF32 && c.to == kE4M3x2) return NarrowPair<3, -6, 7, 0x7E>();
  if (words && c.from == kF32 && c.to == kE5M2x2) return NarrowPair<2, -14, 7, 0x7B>();
  if (words && c.from == kF32 && c.to == kE2M1x2) return NarrowPair<1, 0, 3, 0x7>();
  if (words && c.from == kF32 && c.to == kF32 && (c.integral || d.inst.mode)) {
    const auto make = []<class Round>(Round) {
      return Lanewise([](Mode m, uint32_t a) { return F32::Write(m, Round{}(F32::Read(m, a))); });
    };
    return c.integral ? ForIntegralRounding(c, make) : make(std::identity{});
  }
  if (words && c.rounding == Rounding::kNearestAway && !c.finite && d.inst.mode == 0) {
    return Lanewise([](uint32_t a) {
      return (a + ((a & ~F32::kSign) < 0x7F800000 ? 0x1000 : 0)) & 0xFFFFE000;
    });
  }
  if (c.from == kF16 && c.to == kF32) d.inst.mode &= ~kFlush;  // No f16 is subnormal as an f32.
  Type other = Info(c.to == kF32 ? c.from : c.to).element;
  bool plain = words && d.inst.mode == 0 && c.rounding == Rounding::kNearestEven && !c.integral &&
               !c.finite && !c.stochastic && (c.to == kF32 || c.from == kF32);
  if (plain && other == kF16) return HalfConversion<F16>(c);
  if (plain && other == kBF16) return HalfConversion<BF16>(c);
  return ConvertFloats;
}

bool IsBasic(Type type) {
  return !IsFloat(type) || type == kF16 || type == kBF16 || type == kF32 || type == kF64;
}

Rounding TakeRounding(Decoder& d, Names names) {
  return static_cast<Rounding>(d.ExpectOneOf(names));
}

// The modifiers of a conversion among integers, f16, bf16, f32 and f64.
void TakeBasicModifiers(Decoder& d, Conversion& c) {
  if (!IsFloat(c.to) && !IsFloat(c.from)) return;
  // On its way to f16, an H100 does not flush a subnormal f32.
  TakeFlag(d, c.to == kF32 || c.from == kF32, "ftz", c.to == kF16 ? 0 : uint32_t{kFlush});
  TakeFlag(d, true, "sat", kSaturate);
  if (c.from == kF32 && Bits(c.to) == 16 && IsFloat(c.to)) {
    TakeFlag(d, true, "relu", kRelu);
    c.finite = d.Accept("satfinite");
  }
  if (!IsFloat(c.to)) {
    c.integral = true;
    c.rounding = TakeRounding(d, {"rni", "rzi", "rmi", "rpi"});
  } else if (!IsFloat(c.from) || Bits(c.to) < Bits(c.from)) {
    c.rounding = TakeRounding(d, {"rn", "rz", "rm", "rp"});
  } else {
    c.integral = c.to == c.from;
    int rounding =
        c.integral ? d.Choose({"rni", "rzi", "rmi", "rpi"}) : d.Choose({"rn", "rz", "rm", "rp"});
    c.integral &= rounding >= 0;
    c.rounding = static_cast<Rounding>(std::max(rounding, 0));
  }
}

// The modifiers of a conversion to tf32, or to or from a packed type.
void TakePackedModifiers(Decoder& d, Conversion& c) {
  auto is_pair = [](Type type, bool halves) {
    return Info(type).count == 2 && (Stride(type) == 16) == halves;
  };
  bool widens = is_pair(c.to, true) && is_pair(c.from, false);
  bool narrows = c.from == kF32 || (is_pair(c.to, false) && is_pair(c.from, true));
  if (!widens && !narrows) {
    d.Refuse(Str("there is no conversion from .", Info(c.from).name, " to .", Info(c.to).name));
  }
  TakeFlag(d, c.to != kUE8M0x2 && c.from != kUE8M0x2, "relu", kRelu);
  c.finite = narrows && d.Accept("satfinite");
  if (c.to == kUE8M0x2) {
    c.rounding = d.ExpectOneOf({"rz", "rp"}) ? Rounding::kUp : Rounding::kZero;
  } else if (c.to == kTF32) {
    c.rounding = d.Accept("rna") ? Rounding::kNearestAway : TakeRounding(d, {"rn", "rz"});
  } else if (c.from == kF32 && is_pair(c.to, true)) {
    c.stochastic = d.Accept("rs");
    if (!c.stochastic) c.rounding = TakeRounding(d, {"rn", "rz"});
  } else {
    d.Expect("rn");
    if (narrows && !c.finite) d.Expect("satfinite");
  }
}

Type TakeConvertedType(Decoder& d) {
  return d.TakeType({kU8,  kU16,    kU32,    kU64,    kS8,     kS16,    kS32,
                     kS64, kF16,    kF16x2,  kBF16,   kBF16x2, kTF32,   kF32,
                     kF64, kE4M3x2, kE5M2x2, kE2M3x2, kE3M2x2, kE2M1x2, kUE8M0x2});
}

void DecodeCvt(Decoder& d) {
  Conversion c{TakeConvertedType(d), TakeConvertedType(d)};
  IsBasic(c.to) && IsBasic(c.from) ? TakeBasicModifiers(d, c) : TakePackedModifiers(d, c);
  d.inst.type = Info(c.to).element;
  d.Dst(c.to, Fit::kWider);
  for (int i = 0; i < Info(c.to).count / Info(c.from).count; ++i) d.Src(c.from, Fit::kWider);
  if (c.stochastic) d.Src(kB32);
  d.inst.traits.converts_halves = Info(c.to).count == 2 && !c.stochastic &&
                                  d.inst.ops[0].bits == Bits(c.to) &&
                                  d.inst.ops[1].bits == Bits(c.from);
  bool words = std::ranges::all_of(d.inst.ops, [](const Operand& op) { return op.bits <= 32; });
  if (IsFloat(c.from)) {
    d.inst.exec = IsFloat(c.to) ? FloatToFloat(d, c, words) : FloatToInteger(c, words);
  } else {
    d.inst.exec = IsFloat(c.to) ? IntegerToFloat(d.inst, c, words) : IntegerToInteger(d, c);
  }
  d.Attach(std::move(c));
}

void DecodeCvtPack(Decoder& d) {
  d.Expect("sat");
  // The mode is twice the base-2 logarithm of half the width, plus one if signed.
  d.inst.mode = d.ExpectOneOf({"u2", "s2", "u4", "s4", "u8", "s8", "u16", "s16"});
  TakeOperands(d, d.TakeType({kS32}), 2);
  d.inst.mode < 6 ? d.Src(d.TakeType({kB32})) : d.Constant(kB32, 0);
  d.inst.exec = EachLane([](const Inst& i, int32_t a, int32_t b, uint64_t c) {
    unsigned bits = 2 << i.mode / 2;
    auto field = [&](int32_t x) { return ClampInteger(x, bits, i.mode & 1) & LowBits(bits); };
    return (c << bits | field(a)) << bits | field(b);
  });
}

const Family kFamily{{"cvt", DecodeCvt}, {"cvt.pack", DecodeCvtPack}};

}  // namespace
}  // namespace sim
