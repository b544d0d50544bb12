// The tensor core's inner loops. Every input type fits a float, and so does a product of two.
#pragma once

#include <cstddef>

#include "base/base.h"
#include "base/simd.h"
#include "base/types.h"

namespace sim {

// The values of the 256 bytes in a type of at most 8 bits, whose element is in the low bits.
const float* ByteValues(Type type);

// Converts `count` elements, each in a container of `bits`.
void Widen(Type type, unsigned bits, const uint8_t* from, size_t count, float* to);

// Calls `out(i, column)` with each column of the four rows `in(i)`.
template <class In, class Out>
[[gnu::always_inline]] inline void TransposeQuads(In in, Out out) {
  const Quad a = Pick<0, 4, 1, 5>(in(0), in(2)), b = Pick<0, 4, 1, 5>(in(1), in(3));
  const Quad c = Pick<2, 6, 3, 7>(in(0), in(2)), d = Pick<2, 6, 3, 7>(in(1), in(3));
  out(0, Pick<0, 4, 1, 5>(a, b));
  out(1, Pick<2, 6, 3, 7>(a, b));
  out(2, Pick<0, 4, 1, 5>(c, d));
  out(3, Pick<2, 6, 3, 7>(c, d));
}

// `to[j * pitch + i] = from[i * columns + j]`. `rows` and `columns` are multiples of 4.
void Transpose(const float* from, size_t rows, size_t columns, float* to, size_t pitch);

// `sums[j] = a[0] * b[0][j] + a[1] * b[1][j] + ...`, in that order. `n` is a multiple of 8.
void RowProduct(const float* a, const float* const* b, size_t k, size_t n, float* sums);

// `d[j] = sums[j] + d[j] * factor`, in f32 or f16. A zero factor ignores what `d` held.
void Accumulate(Type type, const float* sums, float factor, size_t n, uint32_t* d);

}  // namespace sim
