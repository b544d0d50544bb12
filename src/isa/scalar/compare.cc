// Comparison and selection: setp, set, selp, slct and testp.
#include "isa/scalar/float_elements.h"

namespace sim {
namespace {

using enum Type;

struct Comparison {
  // The lanes in which it holds for the elements of `a` and `b` that start at bit `at`.
  Mask (*test)(const Comparison&, const void* a, const void* b, int at);
  uint32_t outcomes;
  Mode mode;
  int combine;         // The index in {and, or, xor}, or -1.
  uint32_t true_bits;  // What `set` writes for one element.

  Mask Test(const Warp& warp, const Inst& inst, int first_source, int at) const {
    return test(*this, warp.U32(inst.ops[first_source]), warp.U32(inst.ops[first_source + 1]), at);
  }
  Mask Combine(const Warp& warp, const Inst& inst, Mask result) const {
    if (combine < 0) return result;
    Mask other = warp.Pred(inst.ops.back());
    return combine == 0 ? result & other : combine == 1 ? result | other : result ^ other;
  }
};

template <class T>
struct Integer {
  using Word = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  static T Read(Mode, Word x) { return static_cast<T>(x); }
};

template <class E>
[[gnu::always_inline]] inline Mask TestRows(const Comparison& c, const void* a, const void* b,
                                            int at) {
  using Word = typename E::Word;
  auto when = [&](Outcome outcome) { return c.outcomes & outcome ? ~Word{0} : 0; };
  Word less = when(kLess), equal = when(kEqual), greater = when(kGreater), other = when(kUnordered);
  Word result = 0;
#pragma GCC unroll 1
  for (Word lane = 0; lane < kWarpSize; ++lane) {
    auto x = E::Read(c.mode, static_cast<const Word*>(a)[lane] >> at);
    auto y = E::Read(c.mode, static_cast<const Word*>(b)[lane] >> at);
    result |= (x < y ? less : x == y ? equal : x > y ? greater : other) & Word{1} << lane;
  }
  return static_cast<Mask>(result);
}

auto TestFor(Type type) {
  switch (Info(type).element) {
      // clang-format off
    case kF16:  return Vectorized<TestRows<F16>>();
    case kBF16: return Vectorized<TestRows<BF16>>();
    case kF32:  return Vectorized<TestRows<F32>>();
    case kF64:  return Vectorized<TestRows<F64>>();
    case kS16:  return Vectorized<TestRows<Integer<int16_t>>>();
    case kS32:  return Vectorized<TestRows<Integer<int32_t>>>();
    case kS64:  return Vectorized<TestRows<Integer<int64_t>>>();
    case kB16: case kU16: return Vectorized<TestRows<Integer<uint16_t>>>();
    case kB32: case kU32: return Vectorized<TestRows<Integer<uint32_t>>>();
    default:    return Vectorized<TestRows<Integer<uint64_t>>>();
      // clang-format on
  }
}

uint32_t TakeOutcomes(Decoder& d, Type type) {
  // Each name stands at the index of its outcomes, less one.
  if (IsFloat(type)) {
    return 1 + d.ExpectOneOf({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu",
                              "gtu", "neu", "geu"});
  }
  if (type <= kB64) return d.ExpectOneOf({"eq", "ne"}) == 0 ? kEqual : kLess | kGreater;
  if (IsSigned(type)) return 1 + d.ExpectOneOf({"lt", "eq", "le", "gt", "ne", "ge"});
  int index = d.ExpectOneOf({"lt", "eq", "le", "gt", "ne", "ge", "lo", "ls", "hi", "hs"});
  return index < 6 ? 1 + index : (index < 8 ? kLess : kGreater) | (index & 1) * kEqual;
}

// Takes all but the destination, which the caller has taken.
void TakeComparison(Decoder& d, Type type, uint32_t true_bits) {
  d.inst.type = type;
  TakeFlag(d, Info(type).element == kF32 || Info(type).element == kF16, "ftz", kFlush);
  Comparison c{TestFor(type), TakeOutcomes(d, type), Mode{d.inst.mode},
               d.Choose({"and", "or", "xor"}), true_bits};
  d.Src(type);
  d.Src(type);
  if (c.combine >= 0) d.Src(kPred);
  d.Attach(c);
}

Type TakeComparedType(Decoder& d) {
  return d.TakeType({kB16, kB32, kB64, kU16, kU32, kU64, kS16, kS32, kS64, kF16, kF16x2, kBF16,
                     kBF16x2, kF32, kF64});
}

// The second predicate is the opposite of the first, or the result for a pair's upper halves.
template <bool kPair>
void Setp(Warp& warp, const Inst& inst, Mask lanes) {
  const auto& c = inst.Attached<Comparison>();
  Mask first = c.Test(warp, inst, 2, 0), second = kPair ? c.Test(warp, inst, 2, 16) : ~first;
  first = c.Combine(warp, inst, first);
  warp.SetPred(inst.ops[1], lanes, c.Combine(warp, inst, second));
  warp.SetPred(inst.ops[0], lanes, first);
}

void DecodeSetp(Decoder& d) {
  Type type = TakeComparedType(d);
  d.DstWithPredicate(kPred);
  TakeComparison(d, type, 0);
  d.inst.traits.role = Role::kCompare;
  const auto& c = d.inst.Attached<Comparison>();
  if (!IsFloat(type) && c.combine < 0) d.inst.traits.outcomes = c.outcomes;
  d.inst.exec = Info(type).count == 2 ? Setp<true> : Setp<false>;
}

void DecodeSet(Decoder& d) {
  Type result = d.TakeType({kU16, kS16, kU32, kS32, kF16, kF16x2, kBF16, kBF16x2, kF32});
  Type type = TakeComparedType(d);
  int count = Info(type).count;
  if (IsFloat(result) ? Info(result).count != count : Bits(result) < 16u * count) {
    d.Refuse(Str("a .", Info(result).name, " cannot hold the result for .", Info(type).name));
  }
  d.Dst(result);
  TakeComparison(d, type,
                 IsFloat(result) ? EncodeFloat(Info(result).element, 1) : LowBits(32 / count));
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    const auto& c = inst.Attached<Comparison>();
    Mask low = c.Combine(warp, inst, c.Test(warp, inst, 1, 0));
    Mask high = Info(inst.type).count == 2 ? c.Combine(warp, inst, c.Test(warp, inst, 1, 16)) : 0;
    for (int lane : Lanes(lanes)) {
      warp.Set(inst.ops[0], lane, c.true_bits * ((low >> lane & 1) | (high >> lane & 1) << 16));
    }
  };
}

void TakeChoices(Decoder& d) {
  TakeOperands(d, d.TakeType({kB16, kB32, kB64, kU16, kU32, kU64, kS16, kS32, kS64, kF32, kF64}),
               2);
}

template <class Word>
void Selp(Warp& warp, const Inst& inst, Mask lanes) {
  const Word *a = warp.Row<Word, 1>(inst), *b = warp.Row<Word, 2>(inst);
  const Mask first = warp.Pred(inst.ops[3]);
  alignas(32) Word result[kWarpSize];
#pragma GCC unroll 1
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const Word chosen = -Word((first & kLaneBits[lane]) != 0);
    result[lane] = (a[lane] & chosen) | (b[lane] & ~chosen);
  }
  Word* row = warp.Row<Word, 0>(inst);
  lanes == kAllLanes ? CopyRow(row, result) : Blend(row, result, lanes);
}

void DecodeSelp(Decoder& d) {
  TakeChoices(d);
  d.Src(kPred);
  d.inst.traits.role = Role::kSelect;
  d.inst.exec =
      Bits(d.inst.type) > 32 ? Vectorized<Selp<uint64_t>>() : Vectorized<Selp<uint32_t>>();
}

void DecodeSlct(Decoder& d) {
  TakeChoices(d);
  Type type = d.TakeType({kS32, kF32});
  d.Src(type);
  if (type == kS32) {
    d.inst.exec =
        EachLane([](const Inst&, uint64_t a, uint64_t b, int32_t c) { return c >= 0 ? a : b; });
  } else {
    TakeFlag(d, true, "ftz", kFlush);
    d.inst.exec = EachLane([](const Inst& i, uint64_t a, uint64_t b, uint32_t c) {
      return F32::Read({i.mode}, c) >= 0 ? a : b;
    });
  }
}

void DecodeTestp(Decoder& d) {
  // Each property is a set of these classes. PTX counts zero as normal.
  enum Class : uint32_t { kNormal = 1, kSubnormal = 2, kInfinite = 4, kNaN = 8 };
  static constexpr uint32_t kClasses[] = {
      kNormal, kSubnormal, kInfinite, kNaN, kNormal | kSubnormal, kNormal | kSubnormal | kInfinite};
  d.inst.mode = kClasses[d.ExpectOneOf(
      {"normal", "subnormal", "infinite", "notanumber", "finite", "number"})];
  d.inst.type = d.TakeType({kF32, kF64});
  d.Dst(kPred);
  d.Src(d.inst.type);
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    double least_normal = inst.type == kF32 ? 0x1p-126 : 0x1p-1022;
    Mask result = 0;
    for (int lane : Lanes(lanes)) {
      double x = std::fabs(DecodeFloat(inst.type, warp.Get(inst.ops[1], lane)));
      Class finite = x > 0 && x < least_normal ? kSubnormal : kNormal;
      if (inst.mode & (std::isnan(x) ? kNaN : std::isinf(x) ? kInfinite : finite)) {
        result |= Bit(lane);
      }
    }
    warp.SetPred(inst.ops[0], lanes, result);
  };
}

const Family kFamily{
    {"setp", DecodeSetp}, {"set", DecodeSet},     {"selp", DecodeSelp},
    {"slct", DecodeSlct}, {"testp", DecodeTestp},
};

}  // namespace
}  // namespace sim
