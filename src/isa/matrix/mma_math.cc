#include "isa/matrix/mma_math.h"

#include <array>

#include "base/numeric.h"

namespace sim {
namespace {

using Vector = float __attribute__((vector_size(32), aligned(4), may_alias));

// Columns `first` onward, as many as `kVectors` accumulators hold.
template <size_t kVectors>
[[gnu::always_inline]] inline void Strip(const float* a, const float* const* b, size_t k,
                                         size_t first, float* sums) {
  Vector total[kVectors] = {};
  for (size_t i = 0; i < k; ++i) {
    const Vector* row = reinterpret_cast<const Vector*>(b[i] + first);
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) total[v] += a[i] * row[v];
  }
#pragma GCC unroll 8
  for (size_t v = 0; v < kVectors; ++v) reinterpret_cast<Vector*>(sums + first)[v] = total[v];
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

SIM_VECTORIZED void Widen(Type type, unsigned bits, const uint8_t* __restrict from, size_t count,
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

void Transpose(const float* from, size_t rows, size_t columns, float* to, size_t pitch) {
  using Quad = float __attribute__((vector_size(16)));
  auto interleave = [](Quad& a, Quad& b) {
    const Quad low = __builtin_shufflevector(a, b, 0, 4, 1, 5);
    b = __builtin_shufflevector(a, b, 2, 6, 3, 7);
    a = low;
  };
  for (size_t j = 0; j < columns; j += 4) {
    for (size_t i = 0; i < rows; i += 4) {
      Quad block[4];
      for (int r = 0; r < 4; ++r) block[r] = Load<Quad>(from + (i + r) * columns + j);
      interleave(block[0], block[2]);
      interleave(block[1], block[3]);
      interleave(block[0], block[1]);
      interleave(block[2], block[3]);
      for (int r = 0; r < 4; ++r) Store(to + (j + r) * pitch + i, block[r]);
    }
  }
}

SIM_VECTORIZED void RowProduct(const float* a, const float* const* b, size_t k, size_t n,
                               float* sums) {
  size_t j = 0;
  for (; j + 64 <= n; j += 64) Strip<8>(a, b, k, j, sums);
  for (; j < n; j += 8) Strip<1>(a, b, k, j, sums);
}

SIM_VECTORIZED void Accumulate(Type type, const float* __restrict sums, float factor, size_t n,
                               uint32_t* __restrict d) {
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

}  // namespace sim
