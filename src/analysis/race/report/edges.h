// A log of the latest synchronization, from which a finding says where a chain of edges breaks.
#pragma once

#include "analysis/race/model.h"

namespace sim::race {

// A signal, a wait, a fence or a completion. Relaxed ones are logged too, to be named as defects.
struct EdgeEnd {
  enum Kind : uint8_t { kSignal, kWait, kFence, kCompletion };
  Kind kind;
  const Inst* inst;
  Counted<Block> block;
  uint8_t warp;
  Mask lanes;
  Time time;
  // A wait on `object` observes its signals that are numbered from `first` to `last`.
  uint64_t object = 0;
  uint32_t first = 0, last = 0;
  Scope acquires = Scope::kNone;  // Of a wait or a fence.
  ByScope<Time> releases = {};    // Of a signal: up to which time it releases its lanes' past.
  Epoch work = {};                // The asynchronous work that a signal or a completion covers.
};

ByScope<Time> ReleaseTimes(const ReleaseFences& patterns);

// How far the edges lead from an access toward a thread.
struct Chain {
  enum Defect : uint8_t {
    kNone,
    kNoRelease,
    kNarrowRelease,
    kEarlyFence,
    kNoAcquire,
    kNarrowAcquire
  };

  bool known = false;    // The log reaches back to the access.
  bool arrives = false;  // Signals lead to the thread, though `broken` does not synchronize.
  const EdgeEnd* last = nullptr;  // The last end that follows the access in causality order.
  const EdgeEnd* broken = nullptr;
  Defect defect = kNone;
  Scope needed = Scope::kNone;
  // The later thread's last wait, whether or not in the chain.
  const EdgeEnd* latest_wait = nullptr;
  // The last wait for a group, by the warp that issued the asynchronous access, that left it in
  // flight.
  const EdgeEnd* short_wait = nullptr;
};

class EdgeLog {
 public:
  void Add(EdgeEnd end);
  Chain Trace(const Record& earlier, int earlier_lane, const Record& later, int lane) const;

 private:
  static constexpr size_t kKept = 1 << 15;

  Vector<EdgeEnd> ends_;  // A ring.
  size_t count_ = 0;
};

}  // namespace sim::race
