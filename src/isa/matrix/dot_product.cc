// The tensor core aligns the exact products and the accumulator to the largest exponent, cuts each
// toward zero at a fixed number of bits after the point, and adds them. It truncates an f32 result
// and rounds an f16 one. A product's exponent is the sum of its factors', with no normalization.
#include "isa/matrix/dot_product.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "base/numeric.h"
#include "base/simd.h"
#include "isa/matrix/mma_math.h"
#include "program/decoder.h"

namespace sim {
namespace {

// Exponents are 16-bit numbers. A factor's has a bias of 256, so a term's has twice that, and a
// zero factor's makes that of any product negative.
constexpr int32_t kFactorBias = 256, kTermBias = 2 * kFactorBias, kZeroFactor = -8192;
constexpr int32_t kFloatBias = 127;

// Where the largest term's exponent is in this range, floats hold each product that counts and its
// scale exactly, and the sum is neither subnormal nor infinite.
constexpr int32_t kLeastExponent = kTermBias - 96, kGreatestExponent = kTermBias + 98;

// What `Panel::MultiplyAdd` works on.
struct Product {
  const Arithmetic& f;
  const Factor& a;
  const float* b;
  const uint32_t* b_exponents;
  int k, n;     // Of B.
  bool finite;  // Whether all of B is.

  const float* RowOfB(int row, int term) const {
    return b + n * (a.rows_of_b ? a.rows_of_b[row * Factor::kPitch + term] : term);
  }
};

// The bits of an f32 result that the arithmetic keeps.
uint32_t KeptBits(const Arithmetic& f) { return ~LowBits(23 - std::min(f.fraction_bits, 23)); }

// The power of two by which `value` is aligned, or zero for zero.
double AlignmentOf(float value, const Element& element) {
  const int exponent = int(std::bit_cast<uint32_t>(value) >> 23 & 0xFF) - kFloatBias;
  const uint64_t biased = std::max(exponent, element.min_exponent) + 1023;
  return value == 0 ? 0 : std::bit_cast<double>(biased << 52);
}

// The definition: one element of the result, for any operands. `c` is the accumulator.
[[gnu::noinline]] uint32_t ExactSum(const Product& p, int row, int column, float c) {
  const Arithmetic& f = p.f;
  const float* a = p.a.values + row * p.a.k;
  double plain = c, largest = std::max(AlignmentOf(c, f.d), 0x1p-133);
  for (int i = 0; i < p.a.k; ++i) {
    const float b = p.RowOfB(row, i)[column];
    plain += double{a[i]} * b;
    largest = std::max(largest, AlignmentOf(a[i], f.a) * AlignmentOf(b, f.b));
  }
  if (!std::isfinite(plain)) return EncodeFloat(f.d.type, plain);
  const double scale = (int64_t{1} << f.fraction_bits) / largest;
  auto total = static_cast<int64_t>(c * scale);
  for (int i = 0; i < p.a.k; ++i)
    total += static_cast<int64_t>(scale * a[i] * p.RowOfB(row, i)[column]);
  const uint32_t sum = RoundSum(f.d.type, total / scale);
  return f.d.type == Type::kF32 ? sum & KeptBits(f) : sum;
}

// The exponent of a factor. Raises `highest` to its magnitude's bits.
[[gnu::always_inline]] inline uint16_t ExponentOf(float value, int min_exponent, int32_t& highest) {
  const int32_t magnitude = std::bit_cast<int32_t>(value) & INT32_MAX;
  highest = std::max(highest, magnitude);
  const int32_t exponent = std::max((magnitude >> 23) - kFloatBias, min_exponent) + kFactorBias;
  return magnitude ? exponent : kZeroFactor;
}

constexpr int32_t kInfinityBits = 0x7F800000;

// Returns whether all of B is finite.
[[gnu::always_inline]] inline bool FindExponents(const float* __restrict b, int k, int n,
                                                 int min_exponent, uint32_t* __restrict exponents) {
  int32_t highest = 0;
  for (int i = 0; i < k; i += 2, b += 2 * n, exponents += n) {
    for (int j = 0; j < n; ++j) {
      exponents[j] = ExponentOf(b[j], min_exponent, highest) |
                     uint32_t{ExponentOf(b[n + j], min_exponent, highest)} << 16;
    }
  }
  return highest < kInfinityBits;
}

// One row of A, with an element for every row of B, and the rest of what `SumColumns` needs.
struct Row {
  const float *a, *b;
  const uint16_t* a_exponents;
  const uint32_t* b_exponents;
  int k, n;
  int32_t fraction_bits, kept_bits;
};

// What `ExactSum` gives for the columns from `first` on, as many as `kVectors` hold. `c` is both
// accumulator and result. For f16 the result is a float that is rounded to odd, which leaves the
// rounding to f16 correct. Returns false, and changes nothing, if a column is out of range.
//
// Conditions are kept in sign bits, since compilers lower comparisons of wide vectors poorly.
template <int kBytes, int kVectors, bool kToHalf>
[[gnu::always_inline]] inline bool SumColumns(const Row& row, int first, void* c) {
  using Floats = typename Vectors<kBytes>::Floats;
  using Ints = typename Vectors<kBytes>::Ints;
  using Words = typename Vectors<kBytes>::Words;
  using Shorts = typename Vectors<kBytes>::Shorts;
  Floats* const sums = reinterpret_cast<Floats*>(static_cast<float*>(c) + first);
  const int k = row.k, n = row.n;

  Shorts largest[kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    const Ints magnitude = Ints(sums[v]) & INT32_MAX,
               least = Ints{} + (kFloatBias + kHalf.min_exponent);
    Ints exponent = magnitude >> 23;
    if constexpr (kToHalf) exponent = exponent > least ? exponent : least;
    largest[v] = Shorts((exponent + (kTermBias - kFloatBias)) & (-magnitude >> 31));
  }
  const uint32_t* b_exponents = row.b_exponents + first;
#pragma GCC unroll 2
  for (int i = 0; i < k; i += 2, b_exponents += n) {
    const Shorts pair = Shorts(Words{} + Load<uint32_t>(row.a_exponents + i));
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Shorts term = pair + reinterpret_cast<const Shorts*>(b_exponents)[v], most = largest[v];
      largest[v] = most > term ? most : term;
    }
  }

  Ints bad = {};
  Floats scale[kVectors];
  Words total[kVectors] = {}, part[kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    const Shorts even = Shorts(Ints(largest[v]) & 0xFFFF), odd = Shorts(Words(largest[v]) >> 16);
    const Shorts any = even > odd ? even : odd, least = Shorts(Ints{} + kLeastExponent);
    const Ints exponent = Ints(any);  // Zero if all terms are.
    bad |= (kGreatestExponent - exponent) | ((exponent - kLeastExponent) & -exponent);
    scale[v] =
        Floats(Words((kTermBias + kFloatBias + row.fraction_bits) - Ints(any > least ? any : least))
               << 23);
    part[v] = Words(__builtin_convertvector(sums[v] * scale[v], Ints));
  }
  // An int32 holds the accumulator and eight aligned terms, and seldom fails to hold them all.
  const float* b = row.b + first;
  for (int i = 0; i < k;) {
    const bool is_first = i == 0;
    for (const int end = std::min(i + 8, k); i < end; ++i, b += n) {
      const float a = row.a[i];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        part[v] += Words(
            __builtin_convertvector(a * reinterpret_cast<const Floats*>(b)[v] * scale[v], Ints));
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      if (is_first) {
        total[v] = part[v];
      } else {
        const Words sum = total[v] + part[v];
        bad |= Ints((total[v] ^ sum) & (part[v] ^ sum));
        total[v] = sum;
      }
      part[v] = Words{};
    }
  }

  Floats results[kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    const Words sign = Words(Ints(total[v]) >> 31), magnitude = (total[v] ^ sign) - sign;
    bad |= Ints(magnitude);
    // With the first bit that a float drops cleared, rounding to nearest truncates.
    Words bits = Words(__builtin_convertvector(Ints(magnitude & ~(magnitude >> 24)), Floats));
    if constexpr (kToHalf) {
      bits |= (Words(__builtin_convertvector(Floats(bits), Ints)) - magnitude) >> 31;
    } else {
      bits &= uint32_t(row.kept_bits);
    }
    const Floats unit = Floats((2u * kFloatBias << 23) - Words(scale[v]));
    results[v] = Floats(bits | sign << 31) * unit;
  }
  uint64_t pairs[kBytes / 8], any = 0;
  std::memcpy(pairs, &bad, kBytes);
  for (uint64_t pair : pairs) any |= pair;
  if (any & 0x8000000080000000) return false;
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) sums[v] = results[v];
  return true;
}

// Sums the columns from `first` on, in as many whole blocks as there are. Returns where they end.
template <int kBytes, int kVectors, bool kToHalf>
[[gnu::always_inline]] inline int SumBlocks(const Product& p, const Row* terms, int row, int first,
                                            uint32_t* c) {
  constexpr int kColumns = kVectors * Vectors<kBytes>::kLanes;
  for (; first + kColumns <= p.n; first += kColumns) {
    if (terms && SumColumns<kBytes, kVectors, kToHalf>(*terms, first, c)) continue;
#pragma GCC unroll 1
    for (int j = first; j < first + kColumns; ++j) {
      const uint32_t sum = ExactSum(p, row, j, std::bit_cast<float>(c[j]));
      c[j] = kToHalf ? std::bit_cast<uint32_t>(F16ToFloat(sum)) : sum;
    }
  }
  return first;
}

template <int kBytes, bool kToHalf>
[[gnu::always_inline]] inline void FloatSums(const Product& p, uint32_t* d) {
  const int m = p.a.m, k = p.a.rows_of_b ? p.k : p.a.k, n = p.n;
  // A zero factor adds no term, so an A that skips rows of B is filled out with zeros.
  float filled[Factor::kMaxM * Panel::kMaxFloatK];
  const float* a = p.a.rows_of_b ? filled : p.a.values;
  if (p.a.rows_of_b) {
    std::fill_n(filled, m * k, 0);
    for (int row = 0; row < m; ++row) {
      for (int i = 0; i < p.a.k; ++i) {
        filled[row * k + p.a.rows_of_b[row * Factor::kPitch + i]] = p.a.values[row * p.a.k + i];
      }
    }
  }
  uint16_t exponents[Factor::kMaxM * Panel::kMaxFloatK];
  int32_t highest = 0;
  for (int i = 0, least = p.f.a.min_exponent; i < m * k; ++i)
    exponents[i] = ExponentOf(a[i], least, highest);
  const bool finite = p.finite && highest < kInfinityBits;

  for (int i = 0; kToHalf && i < m * n; ++i) d[i] = std::bit_cast<uint32_t>(F16ToFloat(d[i]));
  Row terms{a, p.b, exponents, p.b_exponents, k, n, p.f.fraction_bits, int32_t(KeptBits(p.f))};
  for (int row = 0; row < m; ++row, terms.a += k, terms.a_exponents += k) {
    const Row* usable = finite ? &terms : nullptr;
    const int first = SumBlocks<kBytes, 4, kToHalf>(p, usable, row, 0, d + row * n);
    SumBlocks<std::min(kBytes, 32), 1, kToHalf>(p, usable, row, first, d + row * n);
  }
  for (int i = 0; kToHalf && i < m * n; ++i) {
    const uint32_t half = FloatToF16(std::bit_cast<float>(d[i]));
    d[i] = half == 0x8000 ? 0 : half;
  }
}

template <bool kToHalf>
auto FloatSumsForHost() {
  return Vectorized<FloatSums<16, kToHalf>, FloatSums<32, kToHalf>, FloatSums<64, kToHalf>>();
}

// A sum of integer products stays below 2^24, so floats are exact.
void IntegerSums(const Product& p, int row, uint32_t* d) {
  const int k = p.a.k;
  const float *a = p.a.values + row * k, *b[Panel::kMaxK];
  for (int i = 0; i < k; ++i) b[i] = p.RowOfB(row, i);
  float sums[Panel::kMaxN], weights[Panel::kMaxK];
  int64_t ones = 0;
  if (p.f.exclusive_or) {  // a ^ b is a + (1 - 2a) * b.
    for (int i = 0; i < k; ++i) ones += a[i], weights[i] = 1 - 2 * a[i];
    a = weights;
  }
  RowProduct(a, b, k, p.n, sums);
  for (int j = 0, n = p.n; j < n; ++j) {
    const int64_t total = static_cast<int32_t>(sums[j]) + ones + SignExtend(d[j], 32);
    d[j] = p.f.saturate ? std::clamp<int64_t>(total, INT32_MIN, INT32_MAX) : total;
  }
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
  k_ = k, n_ = n;
  if (!rows_of_n) Transpose(values, n, k, transposed_, n);
  values_ = rows_of_n ? values : transposed_;
  if (!IsFloat(element.type)) return;
  finite_ = Vectorized<FindExponents, FindExponents, FindExponents>()(
      values_, k, n, element.min_exponent, exponents_);
}

void Panel::MultiplyAdd(const Arithmetic& arithmetic, const Factor& a, uint32_t* d) const {
  const Product product{arithmetic, a, values_, exponents_, k_, n_, finite_};
  if (arithmetic.d.type == Type::kF32) return FloatSumsForHost<false>()(product, d);
  if (arithmetic.d.type == Type::kF16) return FloatSumsForHost<true>()(product, d);
  for (int row = 0; row < a.m; ++row) IntegerSums(product, row, d + row * n_);
}

}  // namespace sim
