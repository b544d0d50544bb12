// Float arithmetic on f16, bf16, f32 and f64, packed and mixed, and the approximate functions.
#include <cfenv>
#include <numbers>

#include "isa/scalar/arithmetic.h"
#include "isa/scalar/float_elements.h"

namespace sim {
namespace {

using enum Type;

enum Flag : uint32_t {
  kKeepNaN = kFirstFreeFlag,
  kAbsolute = kKeepNaN << 1,
  kXorSign = kAbsolute << 1,
  kNegate = kXorSign << 1,
};

template <int, class T>
using Repeat = T;

constexpr uint32_t kAnyMode = ~uint32_t{0};

// The handler for instructions whose mode is `kMode`, so that the flags cost nothing.
template <class E, class Word, class F, uint32_t kMode, int... kSource>
Handler ElementRows(std::integer_sequence<int, kSource...>) {
  return Lanewise([](Mode given, Repeat<kSource, Word>... x) {
    const Mode m = kMode == kAnyMode ? given : Mode{kMode};
    Word result = 0;
#pragma GCC unroll 2
    for (unsigned at = 0; at < 8 * sizeof(Word); at += E::kBits) {
      result |= Word{E::Write(m, F{}(m, E::Read(m, x >> at)...))} << at;
    }
    return result;
  });
}

// The handler for `f(mode, a, ...)` on each element of a word. A lone half runs as a pair, since
// the rest of its word has no meaning. `d` must have taken every flag.
template <int kSources, class E, class Word = typename E::Word, class F>
Handler Elementwise(const Decoder& d, F) {
  constexpr auto kSequence = std::make_integer_sequence<int, kSources>{};
  if constexpr (!std::is_same_v<E, F64>) {
    if (d.inst.mode == 0) return ElementRows<E, Word, F, 0>(kSequence);
  }
  if constexpr (std::is_same_v<E, F32> && sizeof(Word) == 4) {
    if (d.inst.mode == kFlush) return ElementRows<E, Word, F, kFlush>(kSequence);
  }
  return ElementRows<E, Word, F, kAnyMode>(kSequence);
}

template <int kSources, class F>
Handler ForAnyFloat(const Decoder& d, F f) {
  if (d.inst.type == kF32x2) return Elementwise<kSources, F32, uint64_t>(d, f);
  return ForElement(d.inst.type, [&]<class E>(E) { return Elementwise<kSources, E>(d, f); });
}

template <int kSources, class F>
Handler ForF32OrF64(const Decoder& d, F f) {
  return d.inst.type == kF32 ? Elementwise<kSources, F32>(d, f) : Elementwise<kSources, F64>(d, f);
}

bool IsHalf(Type type) { return Bits(Info(type).element) == 16; }
bool IsF16(Type type) { return Info(type).element == kF16; }

template <int kSources, class F>
Handler ForHalf(const Decoder& d, F f) {
  return IsF16(d.inst.type) ? Elementwise<kSources, F16>(d, f) : Elementwise<kSources, BF16>(d, f);
}

void TakeFlush(Decoder& d, Type type) {
  TakeFlag(d, IsF16(type) || Info(type).element == kF32, "ftz", kFlush);
}

// Directed rounding is the host's: the handler for `.rn` runs under another rounding mode.
struct Directed {
  int direction;
  Handler exec;
};

void SetRounded(Decoder& d, Type type, bool required, Handler exec) {
  auto take = [&](Names names) { return required ? d.ExpectOneOf(names) : d.Choose(names); };
  int rounding = IsHalf(type) ? take({"rn"}) : take({"rn", "rz", "rm", "rp"});
  d.inst.exec = exec;
  if (rounding <= 0) return;
  d.Attach(Directed{rounding == 1 ? FE_TOWARDZERO : rounding == 2 ? FE_DOWNWARD : FE_UPWARD, exec});
  d.inst.exec = [](Warp& warp, const Inst& inst, Mask lanes) {
    std::fesetround(inst.Attached<Directed>().direction);
    inst.Attached<Directed>().exec(warp, inst, lanes);
    std::fesetround(FE_TONEAREST);
  };
}

// .ftz looks at the result rounded to full precision, so it also flushes some results that would
// round up to the least normal number. The same operation with a `doubled` result finds them.
template <class T>
T FlushTiny(Mode m, T result, T doubled) {
  if constexpr (sizeof(T) == 8) return result;
  T limit = std::fabs(result) == 0x1p-126f ? IfFlag(m, kFlush, 0x1p-125f, 0.0f) : 0;
  return std::fabs(doubled) < limit ? 0 * result : result;
}

constexpr auto kProduct = [](Mode m, auto a, auto b) { return FlushTiny(m, a * b, 2 * a * b); };
constexpr auto kQuotient = [](Mode m, auto a, auto b) { return FlushTiny(m, a / b, 2 * a / b); };

// `a * b + c` as a float that rounds to a half as the exact result would. For the other operations
// a float's own rounding is harmless.
float FmaToOdd(float a, float b, float c) {
  double exact = AddToOdd(double{a} * b, c);
  float near = static_cast<float>(exact);
  uint32_t bits = std::bit_cast<uint32_t>(near) - (std::fabs(near) > std::fabs(exact));
  return std::fabs(near - exact) > 0 ? std::bit_cast<float>(bits | 1) : near;
}

// fma.oob gives zero where a factor is the NaN with which TMA fills what lies outside a tensor.
void FmaOutOfBounds(Warp& warp, const Inst& inst, Mask lanes) {
  uint32_t keep[kWarpSize];
  for (int lane : Lanes(lanes)) {
    uint32_t a = warp.U32(inst.ops[1])[lane], b = warp.U32(inst.ops[2])[lane];
    auto inside = [&](int at) {
      return (a >> at & 0xFFFF) != 0x7FF7 && (b >> at & 0xFFFF) != 0x7FF7;
    };
    keep[lane] = (inside(0) ? 0xFFFF : 0) | (inside(16) ? 0xFFFF0000 : 0);
  }
  inst.Attached<Handler>()(warp, inst, lanes);
  for (int lane : Lanes(lanes)) warp.U32(inst.ops[0])[lane] &= keep[lane];
}

Handler FmaHandler(const Decoder& d) {
  const Type type = d.inst.type;
  auto half = [](Mode, float a, float b, float c) { return FmaToOdd(a, b, c); };
  auto full = [](Mode m, auto a, auto b, auto c) {
    return FlushTiny(m, std::fma(a, b, c), std::fma(2 * a, b, 2 * c));
  };
  if (IsHalf(type)) return ForHalf<3>(d, half);
  return type == kF32x2 ? Elementwise<3, F32, uint64_t>(d, full) : ForF32OrF64<3>(d, full);
}

template <class E>
Handler MixedFma() {
  return Lanewise([](Mode m, uint32_t a, uint32_t b, float c) {
    return F32::Write(m, std::fma(E::Read(m, a), E::Read(m, b), m & kNegate ? -c : c));
  });
}

// add, sub and fma with an f32 result and half factors. A sum has 1 for its second factor.
void DecodeMixed(Decoder& d, Arithmetic op, Type half) {
  TakeFlag(d, true, "sat", kSaturate);
  if (op == Arithmetic::kSub) d.inst.mode |= kNegate;
  d.Dst(kF32);
  d.Src(half);
  op == Arithmetic::kFma ? d.Src(half) : d.Constant(half, EncodeFloat(half, 1));
  d.Src(kF32);
  SetRounded(d, kF32, op == Arithmetic::kFma, half == kF16 ? MixedFma<F16>() : MixedFma<BF16>());
}

void DecodeBasic(Decoder& d, Arithmetic op, Type type) {
  using enum Arithmetic;
  if (type == kF32 && op != kMul) {
    if (auto half = d.AcceptType({kF16, kBF16})) return DecodeMixed(d, op, *half);
  }
  TakeFlush(d, type);
  bool saturates = TakeFlag(d, type == kF32 || IsF16(type), "sat", kSaturate);
  TakeFlag(d, op == kFma && IsHalf(type) && !saturates, "relu", kRelu);
  TakeOperands(d, type, op == kFma ? 3 : 2);
  SetRounded(d, type, op == kFma,
             op == kAdd   ? ForAnyFloat<2>(d, [](Mode, auto a, auto b) { return a + b; })
             : op == kSub ? ForAnyFloat<2>(d, [](Mode, auto a, auto b) { return a - b; })
             : op == kMul ? ForAnyFloat<2>(d, kProduct)
                          : FmaHandler(d));
  if (op == kFma && IsHalf(type) && d.Accept("oob")) {
    d.Attach(std::exchange(d.inst.exec, FmaOutOfBounds));
  }
}

void DecodeDiv(Decoder& d, Type type) {
  if (type != kF32 && type != kF64) d.Refuse(Str("it has no .", Info(type).name, " form"));
  TakeFlush(d, type);
  TakeOperands(d, type, 2);
  if (type == kF32 && d.Accept("approx")) {
    // It multiplies by a reciprocal, which is lost for the largest divisors.
    d.inst.exec = Elementwise<2, F32>(d, [](Mode, float a, float b) {
      return std::fabs(b) > 0x1p126f ? a * std::copysign(0.0f, b) : a / b;
    });
  } else {
    d.inst.exec = ForF32OrF64<2>(d, kQuotient);
    if (type != kF32 || !d.Accept("full")) SetRounded(d, type, true, d.inst.exec);
  }
}

template <bool kMaximum, class T>
[[gnu::always_inline]] inline T Extremum(Mode m, T a, T b) {
  T x = IfFlag(m, kAbsolute, std::fabs(a), a), y = IfFlag(m, kAbsolute, std::fabs(b), b);
  T result = kMaximum ? MaxNumber(x, y) : MinNumber(x, y);
  result = IfFlag(m, kXorSign,
                  std::copysign(result, std::copysign(T{1}, a) * std::copysign(T{1}, b)), result);
  return std::isunordered(a, b) ? IfFlag(m, kKeepNaN, T{NAN}, result) : result;
}

template <bool kMaximum>
void DecodeMinOrMax(Decoder& d, Type type) {
  TakeFlush(d, type);
  TakeFlag(d, type != kF64, "NaN", kKeepNaN);
  TakeOperands(d, type, 2);
  if (type == kF32 && d.More()) {
    TakeFlag(d, true, "abs", kAbsolute);
    d.Src(type);
    d.inst.exec = Elementwise<3, F32>(
        d, [](Mode m, float a, float b, float c) __attribute__((always_inline)) {
          return Extremum<kMaximum>(m, Extremum<kMaximum>(m, a, b), c);
        });
    return;
  }
  if (TakeFlag(d, type != kF64, "xorsign", kXorSign | kAbsolute)) d.Expect("abs");
  d.inst.exec = ForElement(type, [&]<class E>(E) {
    return Elementwise<2, E>(d, [](Mode m, auto a, auto b) __attribute__((always_inline)) {
      return Extremum<kMaximum>(m, a, b);
    });
  });
}

void DecodeAbsOrNeg(Decoder& d, Type type) {
  TakeFlush(d, type);
  TakeOperands(d, type, 1);
  d.inst.exec = ForElement(type, [&]<class E>(E) {
    return Elementwise<1, E>(d, [](Mode m, auto a) {
      // An f64 NaN becomes quiet and keeps its sign.
      return a != a ? a + a : m & kNegate ? -a : std::fabs(a);
    });
  });
}

void DecodeCopysign(Decoder& d) {
  TakeOperands(d, d.TakeType({kF32, kF64}), 2);
  d.inst.exec = ForWord(d.inst.type, []<class T>(T) {
    return Lanewise([](T sign, T magnitude) {
      constexpr T kMagnitude = ~T{0} >> 1;
      return (sign & ~kMagnitude) | (magnitude & kMagnitude);
    });
  });
}

// The approximate functions give the host's result, which lies well within the ISA's error bounds.
Type TakeApproximate(Decoder& d, Types types, bool has_flush = true) {
  d.Expect("approx");
  TakeOperands(d, d.TakeType(types), 1);
  TakeFlag(d, has_flush && !IsF16(d.inst.type), "ftz", kFlush);
  return d.inst.type;
}

// rcp and rsqrt with .approx.ftz.f64 read and write only the upper word.
template <class F>
Handler UpperWordOnly(F) {
  return EachLane([](const Inst&, uint64_t a) -> uint64_t {
    auto upper = [](uint64_t x) { return F64::Flush({kFlush}, x) & ~LowBits(32); };
    double result = F{}(Mode{}, std::bit_cast<double>(upper(a)));
    return upper(std::isnan(result) ? LowBits(63) : std::bit_cast<uint64_t>(result));
  });
}

constexpr auto kReciprocal = [](Mode m, auto a) { return kQuotient(m, decltype(a){1}, a); };
constexpr auto kSquareRoot = [](Mode, auto a) { return std::sqrt(a); };
constexpr auto kReciprocalRoot = [](Mode, auto a) {
  return static_cast<decltype(a)>(1 / std::sqrt(double{a}));
};

// rcp and sqrt, which come rounded or approximate.
template <class F>
void DecodeRoot(Decoder& d, F f) {
  Type type = d.TakeType({kF32, kF64});
  TakeFlush(d, type);
  TakeOperands(d, type, 1);
  d.inst.exec = ForF32OrF64<1>(d, f);
  if (type == kF64 && std::is_same_v<const F, decltype(kReciprocal)> && d.Accept("approx")) {
    d.Expect("ftz");
    d.inst.exec = UpperWordOnly(kReciprocal);
  } else if (type == kF64 || !d.Accept("approx")) {
    SetRounded(d, type, true, d.inst.exec);
  }
}

void DecodeRsqrt(Decoder& d) {
  Type type = TakeApproximate(d, {kF32, kF64});
  d.inst.exec = type == kF64 && d.inst.mode & kFlush ? UpperWordOnly(kReciprocalRoot)
                                                     : ForF32OrF64<1>(d, kReciprocalRoot);
}

// 2^x in each lane, which is NaN where it lies so close to halfway between two floats that the
// host's `exp2`, which errs by less than 2^-33 before it rounds, could give either. In short loops
// the host overlaps the lanes' chains of dependent operations.
template <bool kFused>
void UnambiguousExp2(Mode mode, const uint32_t* sources, float* results) {
  constexpr double kRound = 0x1.8p52, kMargin = 0x1p-32;
  constexpr auto kTaylor = [] {
    std::array<double, 10> terms{1};
    for (size_t i = 1; i < terms.size(); ++i) terms[i] = terms[i - 1] * std::numbers::ln2 / i;
    return terms;
  }();
  alignas(32) float clamped[kWarpSize];
  alignas(32) double rests[kWarpSize], powers[kWarpSize];
#pragma GCC unroll 1
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const float x = F32::Read(mode, sources[lane]), above = x < -160.0f ? -160.0f : x;
    clamped[lane] = above > 160.0f ? 160.0f : above;
  }
#pragma GCC unroll 1
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const double rounded = clamped[lane] + kRound;
    rests[lane] = clamped[lane] - (rounded - kRound);
    powers[lane] = std::bit_cast<double>((std::bit_cast<uint64_t>(rounded) + 1023) << 52);
  }
  // Either way of rounding lies far inside the margin.
  const auto mad = [](double a, double b, double c) {
    return kFused ? std::fma(a, b, c) : a * b + c;
  };
#pragma GCC unroll 1
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const double r = rests[lane], r2 = r * r, r4 = r2 * r2;
    const auto pair = [&](int i) { return mad(kTaylor[i + 1], r, kTaylor[i]); };
    const auto four = [&](int i) { return mad(pair(i + 2), r2, pair(i)); };
    powers[lane] *= mad(mad(pair(8), r4, four(4)), r4, four(0));
  }
#pragma GCC unroll 1
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const float low = powers[lane] * (1 - kMargin), high = powers[lane] * (1 + kMargin);
    results[lane] = low == high ? low : NAN;
  }
}

// The host's result, from vectorized loops and a call for the few lanes that it leaves.
template <bool kFused>
void Exp2(Warp& warp, const Inst& inst, Mask lanes) {
  const Mode mode{inst.mode};
  const uint32_t* sources = warp.U32(inst.ops[1]);
  alignas(32) float results[kWarpSize];
  UnambiguousExp2<kFused>(mode, sources, results);
  for (int lane : Lanes(lanes & LanesWhere([&](int lane) { return std::isnan(results[lane]); }))) {
    results[lane] = std::exp2(F32::Read(mode, sources[lane]));
  }
  alignas(32) uint32_t words[kWarpSize];
  for (int lane = 0; lane < kWarpSize; ++lane) words[lane] = F32::Write(mode, results[lane]);
  Blend(warp.U32(inst.ops[0]), words, lanes);
}

void DecodeEx2(Decoder& d) {
  TakeApproximate(d, {kF32, kF16, kF16x2, kBF16, kBF16x2});
  d.inst.exec = d.inst.type == kF32 ? Vectorized<Exp2<false>, Exp2<true>, Exp2<true>>()
                                    : ForHalf<1>(d, [](Mode, float a) { return std::exp2(a); });
}

void DecodeTanh(Decoder& d) {
  TakeApproximate(d, {kF32, kF16, kF16x2, kBF16, kBF16x2}, false);
  const auto tanh = [](Mode, float a) { return std::tanh(a); };
  d.inst.exec = d.inst.type == kF32 ? Elementwise<1, F32>(d, tanh) : ForHalf<1>(d, tanh);
}

template <class F>
void DecodeF32Function(Decoder& d, F f) {
  TakeApproximate(d, {kF32});
  d.inst.exec = Elementwise<1, F32>(d, f);
}

void DecodeFma(Decoder& d) {
  DecodeBasic(d, Arithmetic::kFma, d.TakeType({kF16, kF16x2, kBF16, kBF16x2, kF32, kF32x2, kF64}));
}

const Family kFamily{
    {"fma", DecodeFma},
    {"copysign", DecodeCopysign},
    {"rcp", [](Decoder& d) { DecodeRoot(d, kReciprocal); }},
    {"sqrt", [](Decoder& d) { DecodeRoot(d, kSquareRoot); }},
    {"rsqrt", DecodeRsqrt},
    {"ex2", DecodeEx2},
    {"tanh", DecodeTanh},
    {"lg2", [](Decoder& d) { DecodeF32Function(d, [](Mode, float a) { return std::log2(a); }); }},
    {"sin", [](Decoder& d) { DecodeF32Function(d, [](Mode, float a) { return std::sin(a); }); }},
    {"cos", [](Decoder& d) { DecodeF32Function(d, [](Mode, float a) { return std::cos(a); }); }},
};

}  // namespace

void DecodeFloatArithmetic(Decoder& d, Arithmetic op, Type type) {
  using enum Arithmetic;
  if (op == kAdd || op == kSub || op == kMul || op == kFma) return DecodeBasic(d, op, type);
  if (op == kDiv) return DecodeDiv(d, type);
  if (type == kF32x2) d.Refuse("it has no .f32x2 form");
  if (op == kMin) return DecodeMinOrMax<false>(d, type);
  if (op == kMax) return DecodeMinOrMax<true>(d, type);
  if (op == kNeg) d.inst.mode |= kNegate;
  DecodeAbsOrNeg(d, type);
}

}  // namespace sim
