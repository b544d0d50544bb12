// Tensor maps, and the bytes that one TMA instruction moves through one.
#pragma once

#include <span>

#include "tensor/shared_tile.h"

namespace sim {

// The 128 opaque bytes. python/tirx_sync/sim/tensor_map.py writes the same layout. Kernels rely on
// two things that hold on hardware: only the first 64 bytes matter, and tensormap.replace can build
// a map from zeros, because sizes are stored less one.
struct TensorMap {
  static constexpr uint32_t kSize = 128, kAlign = 64, kMaxRank = 5;
  // The numbers are those of tensormap.replace.
  // clang-format off
  enum Element : uint8_t {
    kU8, kU16, kU32, kS32, kU64, kS64, kF16, kF32, kF32Flush, kF64, kBF16, kTF32, kTF32Flush,
    kB4, kB4Padded, kB6Padded,
  };
  // clang-format on

  uint64_t address;
  uint32_t last_index[kMaxRank];
  uint8_t strides[kMaxRank - 1][5];
  uint8_t last_in_box[kMaxRank];
  uint8_t skips[kMaxRank];  // The traversal strides.
  uint8_t last_axis;
  uint8_t element, interleave, swizzle, atomicity, fill_with_nan;

  // In bytes, of any axis but the innermost.
  uint64_t stride(uint32_t axis) const {
    return Load<uint32_t>(strides[axis - 1]) | uint64_t{strides[axis - 1][4]} << 32;
  }
  // The type in which a reduction works.
  Type type() const;
  // Of an element in global memory.
  uint32_t bits() const;
  bool padded() const { return element >= kB4Padded; }
};
static_assert(sizeof(TensorMap) == TensorMap::kSize / 2);

// A box of a tensor, as rows that follow each other without gaps or swizzle.
class TensorBox {
 public:
  // A part of a row that is inside the tensor.
  struct Run {
    Ref global;
    uint32_t at, size;
  };

  // With `four_rows`, the coordinates are a column and four rows. Faults on an invalid map.
  TensorBox(const Agent& agent, uint64_t map_address, std::span<const int32_t> coordinates,
            bool four_rows);

  // Where the rows lie in shared memory if the first is at `address`.
  SharedTile Tile(const Agent& agent, const Ref& start) const;
  // Reads the box from global memory, in the form that it has in shared memory.
  std::vector<uint8_t> Fetch(const Agent& agent) const;
  // Turns that form into the one that `runs` index.
  void Pack(std::vector<uint8_t>& bytes) const;
  void DeclareMapRead(const Agent& agent) const;
  // What a load counts toward its mbarrier: filled bytes too, but no padding.
  uint32_t bytes() const { return rows_ * row_bytes_; }

  TensorMap map;
  std::vector<Run> runs;

 private:
  void Validate(const Agent& agent, size_t rank) const;
  void AddRow(const Agent& agent, const int64_t* index);

  Ref map_ref_;
  uint32_t rows_ = 0, row_bytes_;
};

}  // namespace sim
