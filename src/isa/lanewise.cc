#include "isa/lanewise.h"

namespace sim {
namespace {

template <class Word>
[[gnu::always_inline]] inline void BlendRow(Word* __restrict to, const Word* __restrict from,
                                            Mask lanes) {
  if (lanes == kAllLanes) {
    CopyRow(to, from);
  } else if (IsOneLane(lanes)) {
    to[FirstLane(lanes)] = from[FirstLane(lanes)];
  } else {
    for (Word lane = 0; lane < kWarpSize; ++lane) {
      Word chosen = -(Word{lanes} >> lane & 1);
      to[lane] = (from[lane] & chosen) | (to[lane] & ~chosen);
    }
  }
}

}  // namespace

void Blend(uint32_t* to, const uint32_t* from, Mask lanes) {
  Vectorized<BlendRow<uint32_t>>()(to, from, lanes);
}

void Blend(uint64_t* to, const uint64_t* from, Mask lanes) {
  Vectorized<BlendRow<uint64_t>>()(to, from, lanes);
}

}  // namespace sim
