// Choice points: every decision that the PTX ISA leaves open goes through `Strategy::Choose`.
#pragma once

#include <cstdint>

namespace sim {

enum class Choice : uint8_t {
  kNextCluster,  // Which of those that have not started.
  kAsyncDelay,   // After how many of its cluster's instructions asynchronous work completes.
  kElectedLane,  // Which of the member lanes, counted from the lowest.
  kPairBlocks,   // Whether a CTA pair's alloc or dealloc waits for the peer: 1 if it does.
  kSumOrder,     // Which of the remaining GPUs a multimem reduction takes next.
  kWriteSeen,    // How many writes back from the newest a strong load reads.
};

class Strategy {
 public:
  virtual ~Strategy() = default;
  // A number below `count`, which is at least one. Zero is the least surprising answer.
  virtual uint32_t Choose(Choice choice, uint32_t count) = 0;
};

}  // namespace sim
