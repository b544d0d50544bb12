// The dot products of Hopper's tensor core, bit for bit: wgmma, mma.sync and wmma all use them.
#pragma once

#include "base/base.h"
#include "base/types.h"

namespace sim {

class Decoder;

// The type of a matrix's elements.
struct Element {
  int bits;  // Of its container.
  Type type;
  int min_exponent = 0;  // Of a normal number.

  bool operator==(const Element&) const = default;
};

constexpr Element kHalf{16, Type::kF16, -14};

constexpr bool IsFp8(const Element& e) { return e.type == Type::kE4M3 || e.type == Type::kE5M2; }

// Takes the next modifier that names one.
Element TakeElement(Decoder& d);

// The values of `count` packed elements. Every input type but f64 fits a float.
void WidenElements(const Element& element, const uint8_t* from, size_t count, float* to);

struct Arithmetic {
  Element d, a, b;
  int fraction_bits = 25;  // That the terms of a floating-point sum keep, once aligned.
  bool saturate = false;
  bool exclusive_or = false;

  bool operator==(const Arithmetic&) const = default;
};

// Truncates a sum to f32, or rounds it to f16. It may overflow, and a zero has no sign.
uint32_t RoundSum(Type type, double sum);

// A, as `m` rows of `k`.
struct Factor {
  static constexpr int kMaxM = 16, kPitch = 64;

  const float* values;
  int m, k;
  // For each element, the row of B that it multiplies, in rows of `kPitch`. Null for the first `k`.
  const uint8_t* rows_of_b = nullptr;
};

// B, as K rows of N.
class Panel {
 public:
  static constexpr int kMaxK = 256, kMaxN = 256;
  static constexpr int kMaxFloatK = 128;

  // The one that this thread reuses.
  static Panel& Scratch();

  // `values` has `k` rows of `n`, or else `n` rows of `k`, and must last while the panel is used.
  // `n` is a multiple of 8.
  void Fill(const Element& element, const float* values, int k, int n, bool rows_of_n);

  // Adds A times B to `d`, which has M rows of N words with one element in each.
  void MultiplyAdd(const Arithmetic& arithmetic, const Factor& a, uint32_t* d) const;

 private:
  int k_ = 0, n_ = 0;
  bool finite_ = false;
  const float* values_ = nullptr;
  alignas(64) float transposed_[kMaxK * kMaxN];
  // Of floats. Each word has the exponents of one column in two successive rows.
  alignas(64) uint32_t exponents_[kMaxFloatK / 2 * kMaxN];
};

}  // namespace sim
