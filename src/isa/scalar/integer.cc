// Integer arithmetic, with carry chains and dot products.
#include <algorithm>
#include <cmath>

#include "isa/lanewise.h"
#include "isa/scalar/arithmetic.h"

namespace sim {

using enum Type;

Type TakeArithmeticType(Decoder& d) {
  return d.TakeType({kU16, kU32, kU64, kS16, kS32, kS64, kU16x2, kS16x2, kF16, kF16x2, kBF16,
                     kBF16x2, kF32, kF32x2, kF64});
}

namespace {

enum Flag : uint32_t {
  kHigh = 1,
  kSaturate = 2,
  kSubtract = 4,
  kCarryIn = 8,
  kCarryOut = 16,
  kRelu = 32,
  kMaximum = 64,
  k24Bit = 128,
};

bool IsPacked(Type type) { return Info(type).count > 1; }

Type TakeScalarType(Decoder& d) { return d.TakeType({kU16, kU32, kU64, kS16, kS32, kS64}); }

// The part of `a * b` that `.lo` or `.hi` selects.
uint64_t Product(const Inst& inst, uint64_t a, uint64_t b) {
  auto factor = [&](uint64_t x) -> UInt128 {
    if (!(inst.mode & k24Bit)) return IntegerValue(inst.type, x);
    return IsSigned(inst.type) ? Int128{SignExtend(x, 24)} : Int128{x & LowBits(24)};
  };
  unsigned shift = !(inst.mode & kHigh) ? 0 : inst.mode & k24Bit ? 16 : Bits(inst.type);
  return static_cast<uint64_t>(factor(a) * factor(b) >> shift) & LowBits(Bits(inst.type));
}

// `a + b` or `a - b`, clamped under `.sat`.
Int128 Sum(const Inst& inst, uint64_t a, uint64_t b) {
  Int128 x = IntegerValue(inst.type, a), y = IntegerValue(inst.type, b);
  Int128 sum = inst.mode & kSubtract ? x - y : x + y;
  return inst.mode & kSaturate ? ClampInteger(sum, 32, true) : sum;
}

struct CarryFlag : Extension {
  Mask set = 0;
};

// add, sub and mad that read or write CC.CF.
void WithCarry(Warp& warp, const Inst& inst, Mask lanes) {
  Mask& flag = warp.state.Get<CarryFlag>().set;
  unsigned bits = Bits(inst.type);
  for (int lane : Lanes(lanes)) {
    uint64_t a = warp.Get(inst.ops[1], lane), b = warp.Get(inst.ops.back(), lane);
    if (inst.ops.size() == 4) a = Product(inst, a, warp.Get(inst.ops[2], lane));
    // A subtraction adds the complement, so its flag is set when nothing was borrowed.
    bool subtract = inst.mode & kSubtract;
    bool carry = inst.mode & kCarryIn ? flag >> lane & 1 : subtract;
    UInt128 sum = UInt128{a} + (subtract ? ~b & LowBits(bits) : b) + carry;
    warp.Set(inst.ops[0], lane, static_cast<uint64_t>(sum));
    if (inst.mode & kCarryOut) flag = (flag & ~Bit(lane)) | static_cast<Mask>(sum >> bits) << lane;
  }
}

// Takes `.sat` and `.cc`. Returns whether the instruction is part of a carry chain.
bool TakeOverflowModifiers(Decoder& d, Type type) {
  if (Bits(type) >= 32 && !IsPacked(type) && d.Accept("cc")) d.inst.mode |= kCarryOut;
  if (d.inst.mode & (kCarryIn | kCarryOut)) {
    d.inst.traits.role = Role::kCarry;
    return true;
  }
  if (type == kS32 && d.Accept("sat")) d.inst.mode |= kSaturate;
  return false;
}

void AddOrSubtract(Decoder& d, Type type) {
  TakeOperands(d, type, 2);
  if (TakeOverflowModifiers(d, type)) {
    d.inst.exec = WithCarry;
  } else if (d.inst.mode & kSaturate) {
    d.inst.exec = EachLane([](const Inst& i, uint64_t a, uint64_t b) { return Sum(i, a, b); });
  } else if (IsPacked(type)) {
    d.inst.exec = Lanewise(
        [](uint32_t a, uint32_t b) { return ((a + b) & 0xFFFF) | ((a >> 16) + (b >> 16)) << 16; });
  } else if (d.inst.mode & kSubtract) {
    d.inst.exec =
        ForWord(type, []<class T>(T) { return Lanewise([](T a, T b) { return a - b; }); });
  } else {
    d.inst.exec =
        ForWord(type, []<class T>(T) { return Lanewise([](T a, T b) { return a + b; }); });
  }
}

template <class Narrow, class Wide>
Handler WideningMultiply() {
  return Lanewise([](Narrow a, Narrow b, Wide c) -> Wide { return Wide(a) * Wide(b) + c; });
}

// mul is mad with an addend of zero.
void Multiply(Decoder& d, Type type, bool adds) {
  bool can_widen = Bits(type) < 64 && !(d.inst.mode & (k24Bit | kCarryIn));
  int part = can_widen ? d.ExpectOneOf({"lo", "hi", "wide"}) : d.ExpectOneOf({"lo", "hi"});
  Type result = part < 2 ? type : Bits(type) == 16 ? kB32 : kB64;
  d.inst.type = type;
  d.Dst(result);
  d.Src(type);
  d.Src(type);
  adds ? d.Src(result) : d.Constant(result, 0);
  if (part == 1) d.inst.mode |= kHigh;
  if (part == 2) {
    d.inst.exec = type == kU16   ? WideningMultiply<uint16_t, uint32_t>()
                  : type == kS16 ? WideningMultiply<int16_t, uint32_t>()
                  : type == kU32 ? WideningMultiply<uint32_t, uint64_t>()
                                 : WideningMultiply<int32_t, uint64_t>();
  } else if (adds && TakeOverflowModifiers(d, type)) {
    if (d.inst.mode & k24Bit) d.Refuse("mad24 has no .cc form");
    d.inst.exec = WithCarry;
  } else if (d.inst.mode == 0) {
    d.inst.exec = ForWord(type, []<class T>(T) { return WideningMultiply<T, T>(); });
  } else if (d.inst.mode == kHigh && Bits(type) == 32) {
    d.inst.mode = IsSigned(type) ? ~0u : 0;
    d.inst.exec = Lanewise([](Mode is_signed, int32_t a, int32_t b, uint32_t c) {
      uint32_t x = a, y = b, correction = ((a >> 31 & y) + (b >> 31 & x)) & is_signed.bits;
      return static_cast<uint32_t>(uint64_t{x} * y >> 32) - correction + c;
    });
  } else {
    if ((d.inst.mode & kSaturate) && part == 0) d.Refuse(".sat needs .hi");
    d.inst.exec = EachLane([](const Inst& i, uint64_t a, uint64_t b, uint64_t c) {
      return Sum(i, Product(i, a, b), c);
    });
  }
}

// A quotient of words in doubles never rounds up to the next integer, and doubles vectorize.
template <bool kRemainder, bool kSigned>
Handler DivideWords() {
  return Lanewise([](uint32_t a, uint32_t b) {
    constexpr uint32_t kTop = 1u << 31;
    const auto widen = [](uint32_t x) {
      return kSigned ? double(int32_t(x)) : int32_t(x ^ kTop) + 0x1p31;
    };
    const uint32_t by_zero = -uint32_t{b == 0};
    const double whole = std::trunc(widen(a) / widen(b | (by_zero & 1)));
    // The sum has the quotient in its low bits, in two's complement.
    const uint32_t quotient = std::bit_cast<uint64_t>(whole + 0x1.8p52);
    return (kRemainder ? a - quotient * b : quotient) | by_zero;
  });
}

// The ISA leaves division by zero to the machine. An H100 gives all ones.
template <bool kRemainder>
void Divide(Decoder& d, Type type) {
  TakeOperands(d, type, 2);
  if (Bits(type) == 32) {
    d.inst.exec =
        IsSigned(type) ? DivideWords<kRemainder, true>() : DivideWords<kRemainder, false>();
    return;
  }
  d.inst.exec = EachLane([](const Inst& i, uint64_t a, uint64_t b) -> uint64_t {
    if (b == 0) return ~uint64_t{0};
    if (!IsSigned(i.type)) return kRemainder ? a % b : a / b;
    int64_t x = SignExtend(a, Bits(i.type)), y = SignExtend(b, Bits(i.type));
    if (y == -1) return kRemainder ? 0 : -a;
    return kRemainder ? x % y : x / y;
  });
}

template <class T>
T Extremum(Mode mode, T a, T b) {
  T result = mode & kMaximum ? std::max(a, b) : std::min(a, b);
  return mode & kRelu ? std::max(result, T{0}) : result;
}

template <class T>
Handler PackedExtremum() {
  return Lanewise([](Mode m, uint32_t a, uint32_t b) {
    uint16_t low = Extremum<T>(m, a, b), high = Extremum<T>(m, a >> 16, b >> 16);
    return low | uint32_t{high} << 16;
  });
}

void MinOrMax(Decoder& d, Type type) {
  if ((type == kS32 || type == kS16x2) && d.Accept("relu")) d.inst.mode |= kRelu;
  TakeOperands(d, type, 2);
  if (IsPacked(type)) {
    d.inst.exec = IsSigned(type) ? PackedExtremum<int16_t>() : PackedExtremum<uint16_t>();
  } else {
    d.inst.exec = ForInteger(type, []<class T>(T) {
      return Lanewise([](Mode m, T a, T b) { return Extremum(m, a, b); });
    });
  }
}

void AbsOrNeg(Decoder& d, Type type, bool absolute) {
  if (!IsSigned(type)) d.Refuse("the type must be signed");
  TakeOperands(d, type, 1);
  d.inst.mode = absolute ? Bits(type) - 1 : 0;
  d.inst.exec = ForWord(type, []<class T>(T) {
    return Lanewise([](Mode sign, T a) { return sign.bits == 0 || a >> sign.bits & 1 ? -a : a; });
  });
}

template <Arithmetic kOp>
void DecodeShared(Decoder& d) {
  using enum Arithmetic;
  Type type = TakeArithmeticType(d);
  if (IsFloat(type)) return DecodeFloatArithmetic(d, kOp, type);
  if (IsPacked(type) && kOp != kAdd && kOp != kMin && kOp != kMax) {
    d.Refuse(Str("it has no .", Info(type).name, " form"));
  }
  d.inst.mode = kOp == kSub ? uint32_t{kSubtract} : kOp == kMax ? uint32_t{kMaximum} : 0;
  if (kOp == kAdd || kOp == kSub) AddOrSubtract(d, type);
  if (kOp == kMul || kOp == kFma) Multiply(d, type, kOp == kFma);
  if (kOp == kDiv) Divide<false>(d, type);
  if (kOp == kMin || kOp == kMax) MinOrMax(d, type);
  if (kOp == kAbs || kOp == kNeg) AbsOrNeg(d, type, kOp == kAbs);
}

Type TakeCarryType(Decoder& d, uint32_t flags) {
  d.inst.mode = kCarryIn | flags;
  return d.TakeType({kU32, kS32, kU64, kS64});
}

Type Take24BitType(Decoder& d) {
  d.inst.mode = k24Bit;
  return d.TakeType({kU32, kS32});
}

void DecodeSad(Decoder& d) {
  TakeOperands(d, TakeScalarType(d), 3);
  d.inst.exec = EachLane([](const Inst& i, uint64_t a, uint64_t b, uint64_t c) {
    return c + (IntegerValue(i.type, a) < IntegerValue(i.type, b) ? b - a : a - b);
  });
}

// dp4a and dp2a: `kTerms` fields of a, times as many bytes of b, plus c.
template <int kTerms>
void DecodeDot(Decoder& d) {
  enum : uint32_t { kSignedA = 1, kSignedB = 2, kUpperBytes = 4 };
  if (kTerms == 2 && d.ExpectOneOf({"lo", "hi"}) == 1) d.inst.mode |= kUpperBytes;
  if (d.TakeType({kU32, kS32}) == kS32) d.inst.mode |= kSignedA;
  if (d.TakeType({kU32, kS32}) == kS32) d.inst.mode |= kSignedB;
  TakeOperands(d, kB32, 3);
  d.inst.exec = Lanewise([](Mode m, uint32_t a, uint32_t b, uint32_t sum) {
    auto field = [](uint32_t word, int index, int width, bool is_signed) {
      uint32_t sign = uint32_t{is_signed} << (width - 1);
      return ((word >> index * width & ((1u << width) - 1)) ^ sign) - sign;
    };
    if (m & kUpperBytes) b >>= 16;
    for (int i = 0; i < kTerms; ++i) {
      sum += field(a, i, 32 / kTerms, m & kSignedA) * field(b, i, 8, m & kSignedB);
    }
    return sum;
  });
}

const Family kFamily{
    {"add", DecodeShared<Arithmetic::kAdd>},
    {"sub", DecodeShared<Arithmetic::kSub>},
    {"mul", DecodeShared<Arithmetic::kMul>},
    {"mad", DecodeShared<Arithmetic::kFma>},
    {"div", DecodeShared<Arithmetic::kDiv>},
    {"min", DecodeShared<Arithmetic::kMin>},
    {"max", DecodeShared<Arithmetic::kMax>},
    {"abs", DecodeShared<Arithmetic::kAbs>},
    {"neg", DecodeShared<Arithmetic::kNeg>},
    {"rem", [](Decoder& d) { Divide<true>(d, TakeScalarType(d)); }},
    {"addc", [](Decoder& d) { AddOrSubtract(d, TakeCarryType(d, 0)); }},
    {"subc", [](Decoder& d) { AddOrSubtract(d, TakeCarryType(d, kSubtract)); }},
    {"madc", [](Decoder& d) { Multiply(d, TakeCarryType(d, 0), true); }},
    {"mul24", [](Decoder& d) { Multiply(d, Take24BitType(d), false); }},
    {"mad24", [](Decoder& d) { Multiply(d, Take24BitType(d), true); }},
    {"sad", DecodeSad},
    {"dp4a", DecodeDot<4>},
    {"dp2a", DecodeDot<2>},
};

}  // namespace
}  // namespace sim
