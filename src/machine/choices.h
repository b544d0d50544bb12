// Choice points: every decision that the PTX ISA leaves open goes through `Strategy::Choose`.
#pragma once

#include <cstdint>

namespace sim {

class Ref;

enum class Choice : uint8_t {
  // Who runs.
  kTimeSharing,    // 0 for round-robin, 1 for priorities. See schedule/time_sharing.h.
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
  kReceiver,    // Which of a multicast's remaining receivers it reaches next.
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

// The strong writes to a location, as one access to it finds them. The newest has age zero.
class History {
 public:
  // What can hide a write from the access: a newer write that precedes the access, or that a read
  // which precedes it has seen.
  enum HiddenBy { kAnything, kAllButFenceOrder, kReadsAlone };
  // How many of the newest writes are not hidden, which is at least one.
  virtual uint32_t Readable(HiddenBy rule = kAnything) const = 0;
  // The bytes of a readable write. They last until the next call.
  virtual const uint8_t* Value(uint32_t age) const = 0;
  // Whether that write itself precedes the access, whatever the order of fence.sc.
  virtual bool Precedes(uint32_t age) const = 0;

 protected:
  ~History() = default;
};

class Strategy {
 public:
  virtual ~Strategy() = default;
  // A number below `count`, which is at least one. Zero is the least surprising answer.
  virtual uint32_t Choose(Choice choice, uint32_t count) = 0;
  // Whether a load may read an old write, and a store go before a newer one.
  virtual bool weak_memory() const = 0;
  // Whether it tries every answer, and so must be offered all that the model allows.
  virtual bool exhaustive() const { return false; }
  // Takes the place of `kWriteSeen` if it is exhaustive, and is then asked of every strong access
  // of `size` bytes. Returns the age of the write that a load reads. An atomic reads the newest,
  // and acquires from the one returned.
  virtual uint32_t ChooseWrite(const Ref&, uint64_t, const History&) { return 0; }
};

}  // namespace sim
