#include "isa/shared_tile.h"

#include <algorithm>

#include "base/simd.h"

namespace sim {
namespace {

// A descriptor's address arithmetic wraps at 256 KiB.
constexpr uint32_t kDescriptorMask = 0x3FFFF;

// `to[i * chunks + j]` is the address of chunk `j` of row `i`.
[[gnu::always_inline]] inline void Locate(const uint32_t* __restrict row_starts, size_t rows,
                                          const uint32_t* __restrict columns, size_t chunks,
                                          Swizzle swizzle, uint32_t* __restrict to) {
  if (chunks == 2) {  // One step along K, which vectorizes only across rows.
    for (size_t i = 0; i < rows; ++i) {
      to[2 * i] = row_starts[i] + columns[0], to[2 * i + 1] = row_starts[i] + columns[1];
    }
  } else {
    for (size_t i = 0; i < rows; ++i) {
      for (size_t j = 0; j < chunks; ++j) to[i * chunks + j] = row_starts[i] + columns[j];
    }
  }
  for (size_t i = 0; i < rows * chunks; ++i) to[i] = swizzle(to[i]) & kDescriptorMask;
}

// The tile whose chunk `j` of row `i` lies at `row_start(i) + column(j)`, before the swizzle.
template <class Column, class RowStart>
SharedTile MakeTile(uint32_t rows, uint32_t chunks, Swizzle swizzle, Column column,
                    RowStart row_start) {
  std::vector<uint32_t> offsets(rows + chunks);
  uint32_t *const row_starts = offsets.data(), *const columns = row_starts + rows;
  for (uint32_t i = 0; i < rows; ++i) row_starts[i] = row_start(i);
  for (uint32_t j = 0; j < chunks; ++j) columns[j] = column(j);
  SharedTile tile{std::vector<uint32_t>(rows * chunks)};
  Vectorized<Locate>()(row_starts, rows, columns, chunks, swizzle, tile.chunks.data());
  return tile;
}

}  // namespace

void Swizzle::CheckStart(const Agent& agent, uint32_t address) const {
  uint32_t skew = (address / 128 - first_line) * 128 % period();
  if (skew == 0) return;
  Flag(agent, "swizzle-alignment",
       Str("the tile at shared address ", Hex{address}, " starts ", skew, " bytes into its ", span,
           "-byte swizzle pattern, which follows the address and not the tile"),
       {{"alignment", period()}});
}

MatrixDescriptor::MatrixDescriptor(const Agent& agent, uint64_t bits)
    : start_(bits << 4 & kDescriptorMask),
      leading_(bits >> 16 << 4 & kDescriptorMask),
      stride_(bits >> 32 << 4 & kDescriptorMask),
      absolute_leading_(bits >> 52 & 1) {
  auto require = [&](bool holds, const char* rule) {
    if (!holds) Fail(agent, "mma-descriptor", Str("in matrix descriptor ", Hex{bits}, ", ", rule));
  };
  require((bits >> 46 & 7) == 1, "bits 46 to 48 must be 0b001");
  require((bits >> 53 & 0xFF) == 0, "bits 53 to 60 must be zero");
  constexpr uint32_t kSpans[8] = {16, 128, 128, 0, 64, 0, 32, 0};
  uint32_t mode = bits >> 61;
  require(kSpans[mode], "the swizzle mode must be 0, 1, 2, 4 or 6");
  swizzle_ = {kSpans[mode], mode == 1 ? 32 : kChunk, static_cast<uint32_t>(bits >> 49 & 7)};
  require(!absolute_leading_ || (mode == 2 && swizzle_.first_line == 0),
          "an absolute leading address needs the 128-byte swizzle and no base offset");
  swizzle_.CheckStart(agent, start_);
  const Ref start{nullptr, Space::kShared, swizzle_(start_), &agent.warp.cta};
  agent.warp.machine.observers.Notify(&Observer::OnDescriptor, {agent, start, swizzle_.mode()});
}

MatrixDescriptor MatrixDescriptor::OfWgmma(const Agent& agent, uint64_t bits) {
  constexpr uint64_t kFields = 0xC00E3FFF3FFF3FFF, kVersion = uint64_t{1} << 46;
  MatrixDescriptor descriptor(agent, (bits & kFields) | kVersion);
  descriptor.of_wgmma_ = true;
  return descriptor;
}

SharedTile MatrixDescriptor::KMajor(const Agent& agent, uint32_t first_row, uint32_t rows,
                                    uint32_t chunks) const {
  if (!of_wgmma_ && swizzle_.active() && chunks * kChunk > swizzle_.span) {
    Fail(agent, "unsupported",
         Str("a K-major operand with rows of ", chunks * kChunk, " bytes under the ", swizzle_.span,
             "-byte swizzle is not modelled"));
  }
  const uint32_t span = swizzle_.span, stride = stride_;
  const auto column = [&](uint32_t j) {
    const uint32_t address =
        start_ + (j * kChunk & (span - 1)) + (j * kChunk >> std::countr_zero(span)) * leading_;
    return absolute_leading_ && address / 128 != start_ / 128 ? leading_ + address % 128 : address;
  };
  return MakeTile(rows, chunks, swizzle_, column,
                  [=, span_bits = std::countr_zero(span)](uint32_t i) {
                    return ((first_row + i) % 8 << span_bits) + (first_row + i) / 8 * stride;
                  });
}

SharedTile MatrixDescriptor::MNMajor(uint32_t rows, uint32_t chunks, uint32_t first_chunk) const {
  // Without a swizzle the two offsets trade places.
  uint32_t across = swizzle_.active() ? leading_ : stride_;
  uint32_t down = swizzle_.active() ? stride_ : leading_;
  const uint32_t height_bits = has_wide_atoms() ? 2 : 3, span = swizzle_.span;
  const auto column = [&](uint32_t j) {
    const uint32_t offset = (first_chunk + j) * kChunk;
    return start_ + (offset & (span - 1)) + (offset >> std::countr_zero(span)) * across;
  };
  return MakeTile(rows, chunks, swizzle_, column, [=](uint32_t row) {
    return (row & ((1u << height_bits) - 1)) * span + (row >> height_bits) * down;
  });
}

void SpreadChunk(uint8_t* chunk, unsigned bits) {
  uint64_t halves[2] = {Load<uint64_t>(chunk), Load<uint64_t>(chunk + bits)};
  for (unsigned i = 0; i < kChunk; ++i) chunk[i] = halves[i / 8] >> i % 8 * bits & LowBits(bits);
}

}  // namespace sim
