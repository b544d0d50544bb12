// Release patterns (ISA 8.8), and the sequences of writes that carry them to a reader (8.9.2).
#pragma once

#include "analysis/race/clocks/causality.h"

namespace sim::race {

// What a read acquires from a write, and from those before it in observation order.
struct ReleaseSequence {
  ByInstance<Past> released;
  ByInstance<Clocks> before_sc;
  ExecutionOrder execution;
};

// The release fences that some lanes have executed.
struct ReleaseFences {
  Snapshots snapshots;
  Counted<ThreadPast> restricted;  // By .sync_restrict::shared::cta, which has cluster scope.
};

// The release patterns that end in one strong write or arrival, by lanes with one past.
struct Release {
  Counted<Block> block;
  Epoch epoch;
  ReleaseFences patterns;  // A write that itself releases counts as the latest fence.
  ByInstance<Clocks> before_sc;
  Counted<ScFences> sc_fences;
  ExecutionOrder execution;

  // A cache of the sequence that this write starts, which its lanes share if it releases nothing.
  Counted<ReleaseSequence> own_sequence = {};

  // Whether it releases any memory access, and not only execution order.
  bool orders_memory() const {
    return patterns.snapshots[Scope::kCta] || patterns.restricted || before_sc;
  }
  // Adds the part of `lanes`, for readers that are from `nearest` to `farthest` away.
  void AddTo(ReleaseSequence& sequence, Mask lanes, Scope nearest, Scope farthest) const;
};

}  // namespace sim::race
