// Which lane a shfl reads from.
#pragma once

#include <cstdint>

namespace sim {

// The `Inst::mode` of a shfl, and the indices of its source operands.
enum ShuffleMode { kUp, kDown, kButterfly, kIndex };
enum ShuffleOperand { kShuffled = 2, kShuffleLane, kShuffleControl };

// The lane that `lane` reads, given its operands `b` and `control`. Negative if that is out of
// range, and the lane keeps its own value.
constexpr int ShuffleSource(uint32_t mode, int lane, uint32_t b, uint32_t control) {
  const int offset = b & 31, segment = control >> 8 & 31;
  const int limit = (lane & segment) | (control & 31 & ~segment);
  const int from = mode == kUp          ? lane - offset
                   : mode == kDown      ? lane + offset
                   : mode == kButterfly ? lane ^ offset
                                        : (lane & segment) | (offset & ~segment);
  return (mode == kUp ? from >= limit : from <= limit) ? from : -1;
}

}  // namespace sim
