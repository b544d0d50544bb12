#include "isa/matrix/mma_math.h"

#include <array>

#include "base/numeric.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace sim {
namespace {

// Columns `first` onward, as many as `kVectors` accumulators hold.
template <int kBytes, size_t kVectors>
[[gnu::always_inline]] inline void Strip(const float* a, const float* const* b, size_t k,
                                         size_t first, float* sums) {
  using Floats = typename Vectors<kBytes>::Floats;
  Floats total[kVectors] = {};
  for (size_t i = 0; i < k; ++i) {
    const Floats* row = reinterpret_cast<const Floats*>(b[i] + first);
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) total[v] += a[i] * row[v];
  }
#pragma GCC unroll 8
  for (size_t v = 0; v < kVectors; ++v) reinterpret_cast<Floats*>(sums + first)[v] = total[v];
}

template <int kBytes>
[[gnu::always_inline]] inline void Strips(const float* a, const float* const* b, size_t k, size_t n,
                                          float* sums) {
  constexpr size_t kLanes = Vectors<kBytes>::kLanes;
  size_t j = 0;
  for (; j + 8 * kLanes <= n; j += 8 * kLanes) Strip<kBytes, 8>(a, b, k, j, sums);
  for (; j + 2 * kLanes <= n; j += 2 * kLanes) Strip<kBytes, 2>(a, b, k, j, sums);
  for (; kLanes > 4 && j < n; j += 8) Strip<32, 1>(a, b, k, j, sums);
}

#if defined(__x86_64__)
// These two return how many halves they have widened. They make a signalling NaN quiet, which no
// result shows.
[[SIM_AVX2]] size_t WidenByEights(const uint8_t* from, size_t count, float* to) {
  for (size_t i = 0; i + 8 <= count; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + 2 * i));
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
  }
  return count / 8 * 8;
}

[[SIM_AVX512]] size_t WidenBySixteens(const uint8_t* from, size_t count, float* to) {
  for (size_t i = 0; i + 16 <= count; i += 16) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + 2 * i));
    _mm512_storeu_ps(to + i, _mm512_maskz_cvtph_ps(0xFFFF, halves));
  }
  return count / 16 * 16;
}
#endif

[[gnu::always_inline]] inline void WidenAny(Type type, unsigned bits,
                                            const uint8_t* __restrict from, size_t count,
                                            float* __restrict to) {
  if (type == Type::kF16) {
    for (size_t i = 0; i < count; ++i) to[i] = F16ToFloat(Load<uint16_t>(from + 2 * i));
  } else if (type == Type::kBF16) {
    for (size_t i = 0; i < count; ++i) to[i] = BF16ToFloat(Load<uint16_t>(from + 2 * i));
  } else if (type == Type::kTF32) {
    for (size_t i = 0; i < count; ++i) Store(to + i, Load<uint32_t>(from + 4 * i) & 0xFFFFE000u);
  } else if (const float* values = ByteValues(type); bits == 8) {
    for (size_t i = 0; i < count; ++i) to[i] = values[from[i]];
  } else {
    for (size_t i = 0; i < count; ++i) to[i] = values[from[i / 2] >> i % 2 * 4 & 15];
  }
}

[[gnu::always_inline]] inline void AddScaled(Type type, const float* __restrict sums, float factor,
                                             size_t n, uint32_t* __restrict d) {
  uint32_t keep = factor == 0 ? 0 : ~0u;
  if (type == Type::kF16) {
    for (size_t j = 0; j < n; ++j) d[j] = FloatToF16(sums[j] + F16ToFloat(d[j] & keep) * factor);
    return;
  }
  for (size_t j = 0; j < n; ++j) {
    float value = sums[j] + std::bit_cast<float>(d[j] & keep) * factor;
    d[j] = value == value ? std::bit_cast<uint32_t>(value) : 0x7FFFFFFF;
  }
}

}  // namespace

const float* ByteValues(Type type) {
  static const auto kTables = [] {
    using enum Type;
    std::array<std::array<float, 256>, static_cast<size_t>(kUE4M3) + 1> tables{};
    for (Type t : {kU8, kS8, kE4M3, kE5M2, kE2M3, kE3M2, kE2M1, kUE8M0, kUE4M3}) {
      for (int byte = 0; byte < 256; ++byte) {
        tables[static_cast<size_t>(t)][byte] = IsFloat(t) ? DecodeFloat(t, byte)
                                               : t == kS8 ? static_cast<int8_t>(byte)
                                                          : byte;
      }
    }
    return tables;
  }();
  return kTables[static_cast<size_t>(type)].data();
}

void Widen(Type type, unsigned bits, const uint8_t* from, size_t count, float* to) {
#if defined(__x86_64__)
  if (type == Type::kF16 && kHostSimd != Simd::kBaseline) {
    const size_t done =
        (kHostSimd == Simd::kAvx512 ? WidenBySixteens : WidenByEights)(from, count, to);
    if (done == count) return;
    from += 2 * done, to += done, count -= done;
  }
#endif
  Vectorized<WidenAny, WidenAny, WidenAny>()(type, bits, from, count, to);
}

void Transpose(const float* from, size_t rows, size_t columns, float* to, size_t pitch) {
  for (size_t i = 0; i < rows; i += 4) {
    for (size_t j = 0; j < columns; j += 4) {
      const auto in = [&](size_t row) -> Quad {
        return *reinterpret_cast<const Quad*>(from + (i + row) * columns + j);
      };
      const auto out = [&](size_t row, Quad quad) {
        *reinterpret_cast<Quad*>(to + (j + row) * pitch + i) = quad;
      };
      TransposeQuads(in, out);
    }
  }
}

void RowProduct(const float* a, const float* const* b, size_t k, size_t n, float* sums) {
  Vectorized<Strips<16>, Strips<32>, Strips<64>>()(a, b, k, n, sums);
}

void Accumulate(Type type, const float* sums, float factor, size_t n, uint32_t* d) {
  Vectorized<AddScaled, AddScaled, AddScaled>()(type, sums, factor, n, d);
}

}  // namespace sim
