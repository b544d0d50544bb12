// Logic, shifts, bit fields and byte permutation.
#include <algorithm>
#include <functional>

#include "isa/lanewise.h"

namespace sim {
namespace {

using enum Type;

template <class Op>
void DecodeLogic(Decoder& d) {
  Type type = d.TakeType({kPred, kB16, kB32, kB64});
  constexpr bool kUnary = std::is_same_v<Op, std::bit_not<>>;
  TakeOperands(d, type, kUnary ? 1 : 2);
  if (kUnary) d.Constant(type, ~uint64_t{0} & LowBits(Bits(type)));
  using Binary = std::conditional_t<kUnary, std::bit_xor<>, Op>;
  if (type == kPred) {
    d.inst.traits.truth_table = Binary{}(0b1100, 0b1010);
    d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
      warp.SetPred(inst.ops[0], lanes, Binary{}(warp.Pred(inst.ops[1]), warp.Pred(inst.ops[2])));
    };
  } else {
    d.inst.exec =
        ForWord(type, []<class T>(T) { return Lanewise([](T a, T b) { return Binary{}(a, b); }); });
  }
}

void DecodeCnot(Decoder& d) {
  TakeOperands(d, d.TakeType({kB16, kB32, kB64}), 1);
  d.inst.exec = EachLane([](const Inst&, uint64_t a) { return a == 0; });
}

// The low byte of `table` is the truth table, indexed by the bits of a, b and c in that order.
uint32_t LookUp(uint32_t table, uint32_t a, uint32_t b, uint32_t c) {
  auto pick = [](uint32_t by, uint32_t one, uint32_t zero) { return (by & one) | (~by & zero); };
  auto row = [&](int i) { return pick(c, -(table >> (i + 1) & 1), -(table >> i & 1)); };
  return pick(a, pick(b, row(6), row(4)), pick(b, row(2), row(0)));
}

// lop3.or and lop3.and: d|p, a, b, c, q.
template <class Op>
void Lop3WithPredicate(Warp& warp, const Inst& inst, Mask lanes) {
  Mask nonzero = 0;
  for (int lane : Lanes(lanes)) {
    auto source = [&](int i) { return warp.U32(inst.ops[i])[lane]; };
    uint32_t result = LookUp(inst.mode, source(2), source(3), source(4));
    warp.Set(inst.ops[0], lane, result);
    if (result) nonzero |= Bit(lane);
  }
  warp.SetPred(inst.ops[1], lanes, Op{}(nonzero, warp.Pred(inst.ops[5])));
}

void DecodeLop3(Decoder& d) {
  int combine = d.Choose({"or", "and"});
  d.TakeType({kB32});
  combine < 0 ? d.Dst(kB32) : d.DstWithPredicate(kB32);
  for (int i = 0; i < 3; ++i) d.Src(kB32);
  d.inst.mode = d.Immediate();  // Tables written with ~ are negative; the low byte counts.
  if (combine < 0) {
    d.inst.exec = Lanewise(
        [](Mode m, uint32_t a, uint32_t b, uint32_t c) { return LookUp(m.bits, a, b, c); });
  } else {
    d.Src(kPred);
    d.inst.exec = combine ? Lop3WithPredicate<std::bit_and<>> : Lop3WithPredicate<std::bit_or<>>;
  }
}

void DecodeShl(Decoder& d) {
  TakeOperands(d, d.TakeType({kB16, kB32, kB64}), 1);
  d.Src(kU32);
  d.inst.exec = ForWord(d.inst.type, []<class T>(T) {
    return Lanewise([](T a, uint32_t n) -> T {
      return a << (n & (8 * sizeof(T) - 1)) & -T{n < 8 * sizeof(T)};
    });
  });
}

void DecodeShr(Decoder& d) {
  TakeOperands(d, d.TakeType({kB16, kB32, kB64, kU16, kU32, kU64, kS16, kS32, kS64}), 1);
  d.Src(kU32);
  d.inst.exec = ForInteger(d.inst.type, []<class T>(T) {
    return Lanewise([](T a, uint32_t n) -> T {
      constexpr uint32_t kTop = 8 * sizeof(T) - 1;
      return a >> std::min(n, kTop) & -T{std::is_signed_v<T> || n <= kTop};
    });
  });
}

bool TakeClamp(Decoder& d) { return d.ExpectOneOf({"wrap", "clamp"}); }
uint32_t Amount(bool clamp, uint32_t n) { return clamp ? std::min(n, 32u) : n & 31; }

void DecodeShf(Decoder& d) {
  enum : uint32_t { kClamp = 1, kLeft = 2 };
  d.inst.mode = d.ExpectOneOf({"r", "l"}) * kLeft | TakeClamp(d) * kClamp;
  TakeOperands(d, d.TakeType({kB32}), 3);
  d.inst.exec = Lanewise([](Mode m, uint32_t low, uint32_t high, uint32_t c) -> uint32_t {
    uint32_t n = Amount(m & kClamp, c);
    return (uint64_t{high} << 32 | low) >> (m & kLeft ? 32 - n : n);
  });
}

void DecodeBmsk(Decoder& d) {
  d.inst.mode = TakeClamp(d);
  TakeOperands(d, d.TakeType({kB32}), 2);
  d.inst.exec = EachLane([](const Inst& i, uint64_t position, uint64_t width) {
    return LowBits(Amount(i.mode, width)) << Amount(i.mode, position);
  });
}

// `length` bits of `a` from `position` on, extended as `type` says.
uint64_t ExtractField(Type type, uint64_t a, unsigned position, unsigned length) {
  if (length == 0) return 0;
  uint64_t field = static_cast<uint64_t>(IntegerValue(type, a) >> std::min(position, 64u));
  length = std::min(length, 64u);
  return IsSigned(type) ? SignExtend(field, length) : field & LowBits(length);
}

void DecodeSzext(Decoder& d) {
  d.inst.mode = TakeClamp(d);
  TakeOperands(d, d.TakeType({kU32, kS32}), 2);
  d.inst.exec = EachLane([](const Inst& i, uint64_t a, uint64_t width) {
    return ExtractField(i.type, a, 0, Amount(i.mode, width));
  });
}

void DecodeBfe(Decoder& d) {
  TakeOperands(d, d.TakeType({kU32, kU64, kS32, kS64}), 1);
  d.Src(kU32);
  d.Src(kU32);
  if (d.inst.type == kU32) {
    d.inst.exec = Lanewise([](uint32_t a, uint8_t position, uint8_t length) {
      uint32_t shifted = a >> (position & 31) & -uint32_t{position < 32};
      return shifted & (((1u << (length & 31)) - 1) | -uint32_t{length >= 32});
    });
  } else if (d.inst.type == kS32) {
    d.inst.exec = Lanewise([](int32_t a, uint32_t position, uint32_t length) {
      const uint32_t spare = (32 - std::min(length & 0xFF, 32u)) & 31;
      const uint32_t field = a >> std::min(position & 0xFF, 31u);
      return int32_t(field << spare) >> spare & -int32_t{(length & 0xFF) != 0};
    });
  } else {
    d.inst.exec = EachLane([](const Inst& i, uint64_t a, uint64_t position, uint64_t length) {
      return ExtractField(i.type, a, position & 0xFF, length & 0xFF);
    });
  }
}

void DecodeBfi(Decoder& d) {
  TakeOperands(d, d.TakeType({kB32, kB64}), 2);
  d.Src(kU32);
  d.Src(kU32);
  d.inst.exec = EachLane([](const Inst&, uint64_t a, uint64_t b, uint8_t position, uint8_t length) {
    if (position >= 64) return b;
    uint64_t field = LowBits(length) << position;
    return (b & ~field) | (a << position & field);
  });
}

// For instructions that count or locate bits of one source.
void TakeCountOperands(Decoder& d, Types types) {
  d.inst.type = d.TakeType(types);
  d.Dst(kU32);
  d.Src(d.inst.type);
}

void DecodePopc(Decoder& d) {
  TakeCountOperands(d, {kB32, kB64});
  d.inst.exec = EachLane([](const Inst&, uint64_t a) { return std::popcount(a); });
}

void DecodeClz(Decoder& d) {
  TakeCountOperands(d, {kB32, kB64});
  d.inst.exec =
      EachLane([](const Inst& i, uint64_t a) { return Bits(i.type) - std::bit_width(a); });
}

void DecodeBfind(Decoder& d) {
  d.inst.mode = d.Accept("shiftamt");
  TakeCountOperands(d, {kU32, kU64, kS32, kS64});
  d.inst.exec = EachLane([](const Inst& i, uint64_t a) {
    Int128 value = IntegerValue(i.type, a);
    int width = std::bit_width(static_cast<uint64_t>(value < 0 ? ~value : value));
    return i.mode && width ? static_cast<int>(Bits(i.type)) - width : width - 1;
  });
}

void DecodeBrev(Decoder& d) {
  TakeOperands(d, d.TakeType({kB32, kB64}), 1);
  d.inst.exec = EachLane([](const Inst& i, uint64_t a) {
    uint64_t reversed = 0;
    for (unsigned n = Bits(i.type); n > 0; --n, a >>= 1) reversed = reversed << 1 | (a & 1);
    return reversed;
  });
}

void DecodeFns(Decoder& d) {
  TakeOperands(d, d.TakeType({kB32}), 3);
  d.inst.exec = EachLane([](const Inst&, uint32_t mask, uint32_t base, int32_t offset) {
    if (offset == 0) return base < 32 && mask >> base & 1 ? base : ~0u;
    int step = offset > 0 ? 1 : -1;
    for (uint32_t at = base; at < 32; at += step) {
      if (mask >> at & 1 && (offset -= step) == 0) return at;
    }
    return ~0u;
  });
}

// Each nibble of `selectors` picks a byte of {b, a}. Its top bit asks for that byte's sign.
uint32_t Permute(uint32_t a, uint32_t b, uint32_t selectors) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    uint32_t byte = (selectors & 4 ? b : a) >> 8 * (selectors & 3);
    result |= ((selectors & 8 ? -(byte >> 7 & 1) : byte) & 0xFF) << 8 * i;
  }
  return result;
}

void DecodePrmt(Decoder& d) {
  // The selectors that each mode gives to the four values of c's low bits.
  static constexpr uint16_t kModes[][4] = {
      {0x3210, 0x4321, 0x5432, 0x6543}, {0x5670, 0x6701, 0x7012, 0x0123},
      {0x0000, 0x1111, 0x2222, 0x3333}, {0x3210, 0x3211, 0x3222, 0x3333},
      {0x0000, 0x1110, 0x2210, 0x3210}, {0x1010, 0x3232, 0x1010, 0x3232}};
  int mode = d.Choose({"f4e", "b4e", "rc8", "ecl", "ecr", "rc16"});
  TakeOperands(d, d.TakeType({kB32}), 3);
  if (mode < 0) {
    d.inst.exec = Lanewise([](uint32_t a, uint32_t b, uint32_t c) { return Permute(a, b, c); });
  } else {
    d.inst.mode = mode;
    d.inst.exec = EachLane([](const Inst& i, uint32_t a, uint32_t b, uint32_t c) {
      return Permute(a, b, kModes[i.mode][c & 3]);
    });
  }
}

const Family kFamily{
    {"and", DecodeLogic<std::bit_and<>>},
    {"or", DecodeLogic<std::bit_or<>>},
    {"xor", DecodeLogic<std::bit_xor<>>},
    {"not", DecodeLogic<std::bit_not<>>},
    {"cnot", DecodeCnot},
    {"lop3", DecodeLop3},
    {"shl", DecodeShl},
    {"shr", DecodeShr},
    {"shf", DecodeShf},
    {"bmsk", DecodeBmsk},
    {"szext", DecodeSzext},
    {"bfe", DecodeBfe},
    {"bfi", DecodeBfi},
    {"popc", DecodePopc},
    {"clz", DecodeClz},
    {"bfind", DecodeBfind},
    {"brev", DecodeBrev},
    {"fns", DecodeFns},
    {"prmt", DecodePrmt},
};

}  // namespace
}  // namespace sim
