// The bytes that one TMA instruction moves through a tensor map.
#pragma once

#include <vector>

#include "isa/shared_tile.h"
#include "runtime/tensor_map.h"

namespace sim {

enum class TensorMode : uint8_t {
  kTile,
  kFourRows,  // The coordinates are a column and four rows.
  kIm2col,
};

// What an instruction says of its box.
struct BoxOperands {
  int sm;  // Of its module's target.
  TensorMode mode;
  uint64_t map_address;
  std::vector<int32_t> coordinates;
  std::vector<uint32_t> offsets;  // Of an im2col load, in W, H and D.
};

// A box of a tensor, as rows that follow each other without gaps or swizzle.
class TensorBox {
 public:
  // A part of a row that is inside the tensor.
  struct Run {
    Ref global;
    uint32_t at, size;
  };

  // Faults on an invalid map.
  TensorBox(const Agent& agent, const BoxOperands& operands);

  Swizzle swizzle() const;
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
  void Validate(const Agent& agent, const BoxOperands& operands) const;
  void AddTile(const Agent& agent, std::span<const int32_t> start);
  void AddPixels(const Agent& agent, const BoxOperands& operands);
  void AddRow(const Agent& agent, const int64_t* index);

  Ref map_ref_;
  uint32_t rows_ = 0, row_bytes_;
};

}  // namespace sim
