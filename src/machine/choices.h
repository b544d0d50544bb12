// Choice points: every decision that the PTX ISA leaves open goes through `Strategy::Choose`.
#pragma once

#include <cstdint>
#include <span>

namespace sim {

class Ref;

enum class Choice : uint8_t {
  // Who runs.
  kPolicy,         // 0 for round-robin, 1 for priorities. See schedule/policy.h.
  kNextCluster,    // Which of those that have not started.
  kWindow,         // How many clusters of a launch start at first: four times two to this power.
  kFirstTurn,      // Who begins a round of n, and from n on, that it goes backward.
  kLaunchStall,    // How many rounds a launch sits out after its turn.
  kClusterStall,   // Likewise a cluster,
  kWarpStall,      // a warp,
  kStartStall,     // and a CTA that has just started or a warp that was preempted.
  kStallEnds,      // Whether a stall ends early, as nothing else can run: 1 if it does.
  kClusterYields,  // Whether a cluster whose warps are all stalled ends its turn: 0 if it does.
  kClusterTurn,    // The length of a turn, in instructions.
  kWarpTurn,
  kPriority,    // How many of the running warps outrank one that starts.
  kPreemption,  // What happens just before a synchronizing instruction: a `Preemption`.
  // Which lanes first.
  kLanesHeld,  // A mask of the converged lanes that let the others go first.
  // What completes.
  kAsyncDelay,  // After how many of its cluster's instructions asynchronous work completes.
  // What an instruction does.
  kElectedLane,    // Which of the member lanes, counted from the lowest.
  kPairBlocks,     // Whether a CTA pair's alloc or dealloc waits for the peer: 1 if it does.
  kSumOrder,       // Which of the remaining GPUs a multimem reduction takes next.
  kWriteSeen,      // How many writes back from the newest a strong load reads.
  kStorePosition,  // How many of the newest writes a strong store precedes in coherence order.
};

enum Preemption : uint32_t {
  kRunOn,
  kYield,    // The warp's turn ends.
  kSuspend,  // Its turn ends, and other warps go first for a long time.
  kDiverge,  // Other lanes of the warp go first. Offered only where there are any.
};

class Strategy {
 public:
  virtual ~Strategy() = default;
  // A number below `count`, which is at least one. Zero is the least surprising answer.
  virtual uint32_t Choose(Choice choice, uint32_t count) = 0;
  // `kWriteSeen`, for a load of `size` bytes. `values` has those of each write, the newest first.
  virtual uint32_t ChooseWrite(const Ref&, uint64_t, std::span<const uint8_t* const> values) {
    return Choose(Choice::kWriteSeen, values.size());
  }
  // Whether it tries every answer, and so must be offered all that the model allows.
  virtual bool exhaustive() const { return false; }
};

}  // namespace sim
