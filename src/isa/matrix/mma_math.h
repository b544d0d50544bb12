// The tensor core's inner loops. Every input type fits a float, and so does a product of two.
#pragma once

#include <cstddef>

#include "base/base.h"
#include "base/types.h"

namespace sim {

// The values of the 256 bytes in a type of at most 8 bits, whose element is in the low bits.
const float* ByteValues(Type type);

// Converts `count` elements, each in a container of `bits`.
void Widen(Type type, unsigned bits, const uint8_t* from, size_t count, float* to);

// `to[j * pitch + i] = from[i * columns + j]`. `rows` and `columns` are multiples of 4.
void Transpose(const float* from, size_t rows, size_t columns, float* to, size_t pitch);

// `sums[j] = a[0] * b[0][j] + a[1] * b[1][j] + ...`, in that order. `n` is a multiple of 8.
void RowProduct(const float* a, const float* const* b, size_t k, size_t n, float* sums);

// `d[j] = sums[j] + d[j] * factor`, in f32 or f16. A zero factor ignores what `d` held.
void Accumulate(Type type, const float* sums, float factor, size_t n, uint32_t* d);

}  // namespace sim
