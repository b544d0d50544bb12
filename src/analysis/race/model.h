// The model: whether the PTX ISA orders two accesses to one location, and if not, what is missing.
// It gives no severities. Those come from python/tirx_sync/rules.py and base/policy.h.
#pragma once

#include "analysis/race/clocks/threads.h"
#include "analysis/race/shadow/location.h"

namespace sim::race {

// The access being checked.
struct Current {
  Record record;
  Space space = Space::kGlobal;
  const Block* owner = nullptr;  // Of shared or tensor memory.
  WarpState* warp = nullptr;
  OpState* op = nullptr;
  std::span<const LaneGroup> groups;  // Of its lanes: one, unless it is collective.

  const ExecutionOrder& execution() const { return op ? op->execution : warp->execution; }
  const ExecutionOrder& after_fence() const { return op ? op->after_fence : warp->after_fence; }
};

// Lanes of an earlier access: `all` precede every lane of the current one; `same`, the same lane.
struct LaneOrder {
  Mask all = 0, same = 0;
  Mask Before(int lane) const { return all | (same & Bit(lane)); }
  LaneOrder operator|(LaneOrder other) const { return {all | other.all, same | other.same}; }
  LaneOrder operator&(LaneOrder other) const {
    return {all & other.all, (all | same) & (other.all | other.same)};
  }
};
constexpr LaneOrder kEveryLane{kAllLanes, 0};

// What the order between two accesses lacks, from the least to the most.
enum class Hazard : uint8_t {
  kNone,
  // They are ordered if an edge counts that the ISA does not have.
  kExit,
  kRelayedFence,
  kUnscopedArrival,
  kSameValue,
  kSameReduction,
  kPackedElements,
  kMixedSizeAtomics,
  kBulkReduction,
  kConvergedWarp,
  kMapReadWaited,
  kUnusedValue,
  // They are ordered, and something else is wrong.
  kTensorFenceBefore,
  kTensorFenceAfter,
  kAliasFence,
  kProxyFence,
  kTensorMapFence,
  kNonCoherent,
  kNotPipelined,
  kUnordered,
};

// Whether `earlier` belongs to a launch that ended before the current access's began.
inline bool Finished(const Record& earlier, const Record& later) {
  const Counted<Grid>&theirs = earlier.block->grid, &ours = later.block->grid;
  return theirs != ours && ours->start.Has(theirs->end);
}

inline bool ScopesMeet(const Record& a, const Record& b) {
  return std::min(a.order.scope, b.order.scope) >= Distance(*a.block, *b.block);
}

// ISA 8.7, for different threads. A bulk reduction, which is in another proxy, has no element size.
// A multicast address counts as the ordinary one, since signalling through it is what it is for.
inline bool MorallyStrong(const Record& a, const Record& b) {
  return a.strong() && b.strong() && ScopesMeet(a, b) && a.element == b.element;
}

// The lanes of `earlier` that precede `now` in proxy-preserved base causality order (8.9.5).
LaneOrder Ordered(const Record& earlier, const Current& now);
// The lanes of `earlier` that do not race with `now` (8.7.1), observation order aside.
LaneOrder Safe(const Record& earlier, const Current& now);
// The lanes of `earlier` that `now` must see, in this run or in any order of fence.sc.
LaneOrder Visible(const Record& earlier, const Current& now, bool in_this_run = true);

// The worst hazard between `lanes` of `earlier` and `lane` of `now`. Narrows `lanes` to those
// that have it.
Hazard Classify(const Record& earlier, Mask& lanes, const Current& now, int lane);
// A strong write also precedes whatever follows a read that observed it (8.9.5). The least hazard
// between any such read and `now`.
// With `any_order`, an update does not observe the writes that it commutes with.
Hazard ClassifyObservers(Records& records, const Location& location, const StrongAccess& write,
                         Mask lanes, const Current& now, int lane, bool any_order = false);

}  // namespace sim::race
