// The tensor core aligns the exact products and the accumulator to the largest exponent, cuts each
// toward zero at a fixed number of bits after the point, and adds them. It truncates an f32 result
// and rounds an f16 one. A product's exponent is the sum of its factors', with no normalization.
#include "isa/matrix/dot_product.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "base/numeric.h"
#include "isa/matrix/mma_math.h"
#include "program/decoder.h"

namespace sim {
namespace {

constexpr int kMaxTerms = 32;
constexpr uint32_t kExponentField = 0x7F800000;

// Where every factor is zero or within 2^±48, and the accumulator is zero or at least 2^-96, floats
// hold the products and their scales exactly, and the sum is neither subnormal nor infinite.
constexpr float kLeastFactor = 0x1p-48f, kGreatestFactor = 0x1p48f, kLeastTerm = 0x1p-96f;

float PowerOfTwo(int exponent) { return std::bit_cast<float>(uint32_t(exponent + 127) << 23); }

// The power of two by which each value is aligned: zero for zero, and infinity if it is not finite.
// Returns whether all but the zeros lie between `low` and `high`.
[[gnu::always_inline]] inline bool FindPowers(const float* __restrict values, int count,
                                              int min_exponent, float low, float high,
                                              float* __restrict powers) {
  const int32_t least = std::bit_cast<int32_t>(PowerOfTwo(min_exponent));
  const int32_t from = std::bit_cast<int32_t>(low), to = std::bit_cast<int32_t>(high);
  int32_t outside = 0;
  for (int i = 0; i < count; ++i) {
    const int32_t bits = Load<int32_t>(values + i), nonzero = -((bits & INT32_MAX) != 0);
    const int32_t power = std::max<int32_t>(bits & kExponentField, least);
    outside |= nonzero & ((power < from) | (power > to));
    Store(powers + i, power & nonzero);
  }
  return !outside;
}

// One row of A, and the rows of B that it multiplies.
struct Terms {
  int k, n;
  const float* a;
  const float* const* b;
  float a_powers[kMaxTerms];
  float c[Panel::kMaxN], c_powers[Panel::kMaxN];
};

// The bits of a double's fraction that an f32 result drops.
uint64_t DroppedBits(const Arithmetic& f) { return LowBits(52 - std::min(f.fraction_bits, 23)); }

// Column `j`, for any operands.
uint32_t GeneralSum(const Arithmetic& f, const Terms& t, int j) {
  double plain = t.c[j], largest = std::max<double>(t.c_powers[j], 0x1p-133);
  for (int i = 0; i < t.k; ++i) {
    plain += double{t.a[i]} * t.b[i][j];
    largest = std::max(largest, double{t.a_powers[i]} * t.b[i][t.n + j]);
  }
  if (!std::isfinite(plain)) return EncodeFloat(f.d.type, plain);
  const double scale = PowerOfTwo(f.fraction_bits) / largest;
  auto total = static_cast<int64_t>(t.c[j] * scale);
  for (int i = 0; i < t.k; ++i) total += static_cast<int64_t>(scale * t.a[i] * t.b[i][j]);
  const uint32_t sum = RoundSum(f.d.type, total / scale);
  return f.d.type == Type::kF32 ? sum & ~(DroppedBits(f) >> 29) : sum;
}

using Floats = float __attribute__((vector_size(32), aligned(4), may_alias));
using Ints = int32_t __attribute__((vector_size(32), aligned(4), may_alias));

// The aligned terms of each column, in sums of eight, which an int32 holds.
struct PartialSums {
  float units[Panel::kMaxN];  // The weight of their last bit.
  int32_t sums[kMaxTerms / 8][Panel::kMaxN];
};

// Columns `first` onward, as many as `kVectors` hold.
template <int kVectors>
[[gnu::always_inline]] inline void AlignAndAdd(const Terms& t, int fraction_bits, int first,
                                               PartialSums& out) {
  auto at = [&](const float* row) { return reinterpret_cast<const Floats*>(row + first); };
  Ints largest[kVectors], total[kVectors];  // Powers of two compare as their bits do.
  Floats scale[kVectors];
  auto raise = [](Ints& most, const Ints& bits) { most = most > bits ? most : bits; };
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    largest[v] = Ints{} + std::bit_cast<int32_t>(kLeastTerm);
    raise(largest[v], Ints(at(t.c_powers)[v]));
  }
  for (int i = 0; i < t.k; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) raise(largest[v], Ints(t.a_powers[i] * at(t.b[i] + t.n)[v]));
  }
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    const Ints unit = largest[v] - (fraction_bits << 23);
    reinterpret_cast<Ints*>(out.units + first)[v] = unit;
    scale[v] = Floats((254 << 23) - unit);
    total[v] = __builtin_convertvector(at(t.c)[v] * scale[v], Ints);
  }
  for (int part = 0; part * 8 < t.k; ++part) {
    for (int i = part * 8; i < std::min(part * 8 + 8, t.k); ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        total[v] += __builtin_convertvector(t.a[i] * at(t.b[i])[v] * scale[v], Ints);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      reinterpret_cast<Ints*>(out.sums[part] + first)[v] = total[v];
      total[v] = Ints{};
    }
  }
}

// What `GeneralSum` gives for every column, where the operands are moderate.
[[gnu::always_inline]] inline void ModerateSums(const Arithmetic& f, const Terms& t,
                                                uint32_t* __restrict d) {
  PartialSums partial;
  const int n = t.n;
  int first = 0;
  for (; first + 32 <= n; first += 32) AlignAndAdd<4>(t, f.fraction_bits, first, partial);
  for (; first < n; first += 8) AlignAndAdd<1>(t, f.fraction_bits, first, partial);
  double totals[Panel::kMaxN];
  for (int j = 0; j < n; ++j) totals[j] = partial.sums[0][j];
  for (int part = 1; part * 8 < t.k; ++part) {
    for (int j = 0; j < n; ++j) totals[j] += partial.sums[part][j];
  }
  auto result = [&](uint64_t bits, int j) {
    return static_cast<float>(std::bit_cast<double>(bits)) * partial.units[j];
  };
  if (f.d.type == Type::kF32) {
    const uint64_t kept = ~DroppedBits(f);
    for (int j = 0; j < n; ++j) Store(d + j, result(Load<uint64_t>(totals + j) & kept, j));
    return;
  }
  // Rounding to odd first leaves the rounding to f16 correct.
  constexpr uint64_t kDropped = LowBits(29);
  for (int j = 0; j < n; ++j) {
    const uint64_t bits = Load<uint64_t>(totals + j);
    const uint32_t half =
        FloatToF16(result((bits | ((bits & kDropped) + kDropped)) & ~kDropped, j));
    d[j] = half == 0x8000 ? 0 : half;
  }
}

SIM_VECTORIZED void FloatSums(const Arithmetic& f, const float* a, const float* const* b,
                              bool moderate, int k, int n, uint32_t* __restrict d) {
  Terms t;
  t.k = k, t.n = n, t.a = a, t.b = b;
  if (f.d.type == Type::kF16) {
    for (int j = 0; j < n; ++j) t.c[j] = F16ToFloat(d[j]);
  } else {
    std::memcpy(t.c, d, n * sizeof(float));
  }
  moderate &= FindPowers(a, k, f.a.min_exponent, kLeastFactor, kGreatestFactor, t.a_powers);
  moderate &= FindPowers(t.c, n, f.d.min_exponent, kLeastTerm, 0x1p127f, t.c_powers);
  if (moderate) return ModerateSums(f, t, d);
  for (int j = 0; j < n; ++j) d[j] = GeneralSum(f, t, j);
}

// A sum of integer products stays below 2^24, so floats are exact.
void IntegerSums(const Arithmetic& f, const float* a, const float* const* b, int k, int n,
                 uint32_t* d) {
  float sums[Panel::kMaxN], weights[Panel::kMaxK];
  int64_t ones = 0;
  if (f.exclusive_or) {  // a ^ b is a + (1 - 2a) * b.
    for (int i = 0; i < k; ++i) ones += a[i], weights[i] = 1 - 2 * a[i];
    a = weights;
  }
  RowProduct(a, b, k, n, sums);
  for (int j = 0; j < n; ++j) {
    const int64_t total = static_cast<int64_t>(sums[j]) + ones + SignExtend(d[j], 32);
    d[j] = f.saturate ? std::clamp<int64_t>(total, INT32_MIN, INT32_MAX) : total;
  }
}

SIM_VECTORIZED bool FindPowersOfRows(float* rows, int k, int n, int min_exponent) {
  bool moderate = true;
  for (float* row = rows; row < rows + 2 * k * n; row += 2 * n) {
    moderate &= FindPowers(row, n, min_exponent, kLeastFactor, kGreatestFactor, row + n);
  }
  return moderate;
}

}  // namespace

Element TakeElement(Decoder& d) {
  using enum Type;
  static constexpr Element kElements[] = {
      kHalf,         {16, kBF16, -126}, {32, kTF32, -126}, {32, kF32, -126},
      {64, kF64},    {8, kE4M3, -6},    {8, kE5M2, -14},   {8, kE3M2, -2},
      {8, kE2M3, 0}, {8, kE2M1, 0},     {32, kS32},        {8, kS8},
      {8, kU8},      {4, kS8},          {4, kU8},          {1, kU8},
  };
  return kElements[d.ExpectOneOf({"f16", "bf16", "tf32", "f32", "f64", "e4m3", "e5m2", "e3m2",
                                  "e2m3", "e2m1", "s32", "s8", "u8", "s4", "u4", "b1"})];
}

void WidenElements(const Element& element, const uint8_t* from, size_t count, float* to) {
  const unsigned bits = element.bits;
  if (bits >= 8 || IsFloat(element.type)) return Widen(element.type, bits, from, count, to);
  for (size_t i = 0; i < count; ++i) {
    const uint64_t code = from[i * bits / 8] >> i * bits % 8 & LowBits(bits);
    to[i] = IsSigned(element.type) ? SignExtend(code, bits) : static_cast<int64_t>(code);
  }
}

uint32_t RoundSum(Type type, double sum) {
  const bool truncates = type == Type::kF32 && std::fabs(sum) < 0x1p128;
  const uint32_t bits =
      EncodeFloat(type, sum, truncates ? Rounding::kZero : Rounding::kNearestEven);
  return bits & LowBits(Bits(type) - 1) ? bits : 0;
}

Panel& Panel::Scratch() {
  static thread_local const auto panel = std::make_unique_for_overwrite<Panel>();
  return *panel;
}

void Panel::Fill(const Element& element, const float* values, int k, int n, bool rows_of_n) {
  n_ = n;
  if (rows_of_n) {
    for (int i = 0; i < k; ++i) std::copy_n(values + i * n, n, rows_ + 2 * i * n);
  } else {
    Transpose(values, n, k, rows_, 2 * n);
  }
  if (IsFloat(element.type)) moderate_ = FindPowersOfRows(rows_, k, n, element.min_exponent);
}

void Panel::MultiplyAdd(const Arithmetic& arithmetic, const float* a, const uint8_t* rows, int k,
                        uint32_t* d) const {
  const float* b[kMaxK];
  for (int i = 0; i < k; ++i) b[i] = rows_ + 2 * n_ * (rows ? rows[i] : i);
  if (arithmetic.d.type == Type::kS32) return IntegerSums(arithmetic, a, b, k, n_, d);
  FloatSums(arithmetic, a, b, moderate_, k, n_, d);
}

}  // namespace sim
