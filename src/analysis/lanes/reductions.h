// Which lanes hold the result of one reduction, apart from its rounding.
//
// A butterfly of shuffles leaves a sum in every lane. If the compiler fuses a product into the
// first addition, or the combination is not symmetric, the lanes round differently. Triton then
// lets all of them store to one place.
#pragma once

#include <vector>

#include "machine/warp.h"

namespace sim {

// For one kernel. It is analysed when the first question is asked.
class Reductions {
 public:
  // Whether `bytes`, which lie `offset` bytes into what `lane` writes with the st `store`, are the
  // result of the same floating-point reduction as its own, as some lane of `warp` has rounded it.
  bool IsAnotherRounding(Warp& warp, const Inst& store, int lane, uint32_t offset,
                         std::span<const uint8_t> bytes);

 private:
  // For each register, the bits of the lane's index on which only its rounding depends.
  std::vector<uint8_t> symmetric_;
};

}  // namespace sim
