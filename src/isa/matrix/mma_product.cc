#include "isa/matrix/mma_product.h"

#include <algorithm>

#include "isa/matrix/mma_math.h"
#include "isa/shared_tile.h"
#include "machine/tmem.h"

namespace sim {
namespace {

// The bits of an element that is narrower than the byte that holds it; otherwise zero.
unsigned PaddedBits(const MmaForm& form, Type type) {
  if (form.packs_nibbles()) return 0;
  return type == Type::kE2M1 ? 4 : type == Type::kE2M3 || type == Type::kE3M2 ? 6 : 0;
}

}  // namespace

struct alignas(64) MmaProduct::Scratch {
  // Room for an N-major B that .ws reads from a later column.
  static constexpr uint32_t kElements = kMaxK * (kMaxN + 64);
  float tile[kElements];  // In the order of shared memory.
  float a[kTmemLanes * kMaxK];
  float b[kMaxK * kMaxN];  // K rows of N.
  float sums[kMaxN];
  uint8_t bytes[kElements];
};

// `input` is `shape_.a` or `shape_.b`.
void MmaProduct::WidenTile(const uint8_t* bytes, size_t size, const MmaInput& input, Scratch& s,
                           float* to) const {
  if (unsigned bits = PaddedBits(form_, input.type)) {
    bytes = static_cast<uint8_t*>(std::memcpy(s.bytes, bytes, size));
    if (&input == &shape_.a && form_.a_in_tmem) {
      for (size_t i = 0; i < size; ++i) s.bytes[i] >>= ContainerShift(bits);
    } else {
      for (size_t at = 0; at < size; at += kChunk) SpreadChunk(s.bytes + at, bits);
    }
  }
  const size_t count = size * 8 / shape_.element_bits;
  Widen(input.type, shape_.element_bits, bytes, count, to);
  if (input.negate) std::transform(to, to + count, to, std::negate());
}

// Each CTA of a pair supplies half of the columns to both.
void MmaProduct::LoadB(Scratch& s) const {
  uint32_t k = shape_.k, n = shape_.n, share = n / form_.cta_group;
  for (int member = 0; member < form_.cta_group; ++member) {
    WidenTile(parts[member].b.get(), b_bytes_, shape_.b, s, s.tile);
    float* to = s.b + member * share;
    if (!shape_.b.mn_major) {
      Transpose(s.tile, share, k, to, n);
      continue;
    }
    size_t pitch = b_bytes_ * 8 / shape_.element_bits / k;
    for (uint32_t i = 0; i < k; ++i) {
      std::copy_n(s.tile + i * pitch + zero_columns_.shift, share, to + i * n);
    }
  }
  if (zero_columns_.mask.none()) return;
  for (uint32_t i = 0; i < k * n; ++i) {
    if (zero_columns_.mask[i % n]) s.b[i] = 0;
  }
}

void MmaProduct::LoadA(const Part& part, Scratch& s) const {
  const uint32_t k = shape_.stored_k, rows = form_.a_in_tmem ? part.rows.size() : layout_.rows;
  const bool transposed = shape_.a.mn_major && !form_.a_in_tmem;
  WidenTile(part.a.get(), rows * k * shape_.element_bits / 8, shape_.a, s,
            transposed ? s.tile : s.a);
  if (transposed) Transpose(s.tile, k, rows, s.a, k);
}

// For each stored element of a sparse row, the row of `b` that it multiplies.
void MmaProduct::SelectRowsOfB(uint64_t codes, const float* b, const float** rows) const {
  const uint32_t stored = StoredPerCode(form_);
  for (uint32_t at = 0; at < shape_.stored_k; at += stored, codes >>= 4) {
    const uint32_t code = codes & 15, places[2] = {code & 3, code >> 2};
    for (uint32_t i = 0; i < stored; ++i) {
      const uint32_t offset = stored == 1   ? places[0] / 2
                              : stored == 2 ? places[i]
                                            : places[i / 2] * 2 + i % 2;
      rows[at + i] = b + (2 * at + offset) * shape_.n;
    }
  }
}

void MmaProduct::ScaledProduct(const float* a, const float* const* b, const float* scales_a,
                               const float* scales_b, float* sums) const {
  uint32_t n = layout_.columns, block = shape_.stored_k / shape_.scale_count;
  double totals[kMaxN];
  std::fill_n(totals, n, 0);
  for (uint32_t i = 0; i < shape_.scale_count; ++i) {
    RowProduct(a + i * block, b + i * block, block, n, sums);
    for (uint32_t j = 0; j < n; ++j)
      totals[j] += double{sums[j]} * scales_a[i] * scales_b[i * n + j];
  }
  std::copy_n(totals, n, sums);
}

void MmaProduct::WriteRow(const float* sums, uint32_t* cells) const {
  if (shape_.d != Type::kS32) {
    float factor = accumulate_ ? 1.0f / (1 << form_.d_shift) : 0;
    return Accumulate(shape_.d, sums, factor, layout_.columns, cells);
  }
  // A sum of 8-bit products stays below 2^24, so the float is exact.
  for (uint32_t j = 0; j < layout_.columns; ++j) {
    int64_t total = static_cast<int64_t>(sums[j]) + (accumulate_ ? SignExtend(cells[j], 32) : 0);
    cells[j] = shape_.saturate ? std::clamp<int64_t>(total, INT32_MIN, INT32_MAX) : total;
  }
}

void MmaProduct::Compute(const Part& part, Scratch& s) const {
  LoadA(part, s);
  const uint32_t k = shape_.stored_k, n = layout_.columns, scales = shape_.scale_count;
  const float *b_rows[kMaxK], *b = nullptr;
  for (size_t index = 0; index < part.rows.size(); ++index) {
    const Row& row = part.rows[index];
    // Rows lie 2 KiB apart, which the host's prefetcher does not follow.
    if (index + 1 < part.rows.size()) Prefetch(part.rows[index + 1].d, 4 * n);
    const float* const before = std::exchange(b, s.b + layout_.FirstColumn(row.place));
    if (form_.sparse) {
      SelectRowsOfB(row.metadata, b, b_rows);
    } else if (b != before) {
      for (uint32_t i = 0; i < k; ++i) b_rows[i] = b + i * shape_.n;
    }
    const float* a = s.a + (form_.a_in_tmem ? index : layout_.Row(row.place)) * k;
    if (form_.scaled()) {
      ScaledProduct(a, b_rows, &part.scales_a[index * scales],
                    &part.scales_b[row.place / 32 * scales * n], s.sums);
    } else {
      RowProduct(a, b_rows, k, n, s.sums);
    }
    WriteRow(s.sums, row.d);
  }
}

void MmaProduct::Run() const {
  static thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
  LoadB(*scratch);
  for (int member = 0; member < form_.cta_group; ++member) Compute(parts[member], *scratch);
}

}  // namespace sim
