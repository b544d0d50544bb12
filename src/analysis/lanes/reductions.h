// Which lanes hold the result of one reduction, apart from its rounding.
//
// A butterfly of shuffles leaves a sum in every lane. If the compiler fuses a product into the
// first addition, or the combination is not symmetric, the lanes round differently. Triton then
// lets all of them store to one place.
//
// The code shows that a plain sum is one, however much its terms cancel. Any other combination,
// such as Welford's, looks like a lane's share or a weighted mean, so its values must also be
// close.
#pragma once

#include <vector>

#include "machine/warp.h"

namespace sim {

// For one kernel. It is analysed when the first question is asked.
class Reductions {
 public:
  // Whether the bytes that `store` writes and those `present` in memory are unequal results of one
  // floating-point reduction, as two lanes of `warp` have rounded it.
  bool IsAnotherRounding(Warp& warp, const Inst& store, std::span<const uint8_t> stored,
                         const uint8_t* present);

  // What the code shows of a register.
  struct Rounding {
    uint8_t lane_bits;  // Those of the lane's index on which only its rounding may depend.
    bool is_certain;
    Type element;
  };

 private:
  std::vector<Rounding> registers_;
};

}  // namespace sim
