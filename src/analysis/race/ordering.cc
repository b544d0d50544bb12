#include "analysis/race/ordering.h"

namespace sim::race {
namespace {

Mask AllIf(bool holds) { return holds ? kAllLanes : 0; }

Verdict Safe() { return {kEveryLane, kEveryLane}; }
Verdict Raises(Hazard hazard) { return {{}, kEveryLane, hazard}; }

bool Counts(const Record& update) { return update.inst->traits.counts; }

// An atom may be a poll, or a try for a lock. A red can only be a signal.
bool Signals(const Record& record) { return record.kind == AccessKind::kReduce && Counts(record); }

// Morally strong accesses never race, but some pairs of them still make a protocol depend on luck.
Verdict JudgeStrong(const Record& earlier, const Current& now) {
  const Record& later = now.record;
  if (!later.writes() || (earlier.updates() && later.updates())) return Safe();
  if (earlier.issuer == later.issuer || earlier.async() || later.async()) return Safe();
  Hazard hazard = Hazard::kLostSignal;
  if (!earlier.writes()) {
    // A lock is taken from under those who wait for it, by design.
    if (!earlier.awaited || (later.updates() && !Counts(later))) return Safe();
    hazard = Hazard::kOvertaken;
  } else if (earlier.updates() || later.updates()) {
    if (!Signals(earlier) && !Signals(later)) return Safe();
  } else if (!Releases(earlier.order.sem) && !Releases(later.order.sem)) {
    return Safe();
  }
  return now.flow->MayFollow(earlier.stamp) ? Safe() : Raises(hazard);
}

// Tensor memory is ordered by execution alone, once the earlier access is known to be complete.
Verdict JudgeTensor(const Record& earlier, const Current& now) {
  const Record& later = now.record;
  bool same_warp = earlier.issuer == later.issuer;
  bool pipelined = earlier.strand == Strand::kTensor && later.strand == Strand::kTensor;
  bool frees = !earlier.async() || !later.async();
  if ((same_warp && pipelined) || (!earlier.async() && !later.async())) return Safe();

  Stamp issued{earlier.issuer, earlier.stamp.time};
  bool complete = now.flow->executed.Has(earlier.stamp) || (same_warp && !earlier.async());
  if (!complete && !(pipelined && now.flow->executed.Has(issued))) return {};
  bool committed = complete && earlier.strand == Strand::kTensor;
  if (frees || (same_warp && !committed)) return Safe();
  if (!committed && !now.flow->fenced.Has(issued)) return Raises(Hazard::kTensorFenceBefore);
  const Clock& fenced = now.after_fence->executed;
  if (fenced.Has(earlier.stamp) || (pipelined && fenced.Has(issued))) return Safe();
  return Raises(Hazard::kTensorFenceAfter);
}

Mask Known(const Clock& clock, const Record& earlier) {
  Mask lanes = clock.Lanes(earlier.stamp);
  return earlier.collective ? AllIf(lanes) : lanes;
}

// Through a launch that has ended on another GPU.
bool Ended(const Record& earlier, const Clock& clock) {
  const Grid& grid = *earlier.block->grid;
  return clock.Has({DeviceActor(grid.device), grid.serial});
}

}  // namespace

bool Finished(const Record& earlier, const Current& now) {
  const Counted<Grid>& grid = now.record.block->grid;
  return earlier.block->grid != grid && Ended(earlier, grid->start);
}

bool ScopesMeet(const Record& a, const Record& b) {
  return std::min(a.order.scope, b.order.scope) >= Distance(*a.block, *b.block);
}

bool SizesAgree(const Record& a, const Record& b) {
  return a.element == b.element || a.size == b.size || (a.updates() && b.updates());
}

Reach Ordered(const Record& earlier, const Current& now) {
  const Record& later = now.record;
  if (earlier.block->grid != later.block->grid && Ended(earlier, now.knowledge.known)) {
    return kEveryLane;
  }
  Reach reach{Known(now.knowledge.known, earlier)};
  bool same_warp = earlier.issuer == later.issuer;
  if (!earlier.async()) {
    if (!same_warp || earlier.stamp.time > later.stamp.time) return reach;
    return earlier.collective || later.collective ? kEveryLane : Reach{reach.all, kAllLanes};
  }
  if (earlier.stamp.actor == later.stamp.actor && earlier.stamp.time == later.stamp.time &&
      earlier.strand != Strand::kCopy) {
    return kEveryLane;
  }
  // A finished read leaves nothing to make visible, and the async proxy has one view of shared
  // memory. Within a warp the lanes are told apart, which execution order does not do.
  bool one_view = earlier.order.proxy == Proxy::kAsync && later.order.proxy == Proxy::kAsync &&
                  now.space == Space::kShared;
  if ((!earlier.writes() || one_view) && !(same_warp && earlier.strand == Strand::kBulkRead)) {
    reach.all |= now.flow->executed.Lanes(earlier.stamp);
  }
  return reach;
}

Verdict Judge(const Record& earlier, const Current& now) {
  const Record& later = now.record;
  if (!earlier.inst || Finished(earlier, now)) return Safe();
  if (now.space == Space::kTensor) return JudgeTensor(earlier, now);
  if (MorallyStrong(earlier, later)) return JudgeStrong(earlier, now);
  if (later.order.non_coherent) return Raises(Hazard::kNonCoherent);
  Reach ordered = Ordered(earlier, now);
  if (earlier.order.non_coherent) return {{}, ordered, Hazard::kNonCoherent};

  auto unless_fenced = [&](Knowledge::Fence fence, Hazard hazard) -> Verdict {
    if (earlier.block->grid != later.block->grid && Ended(earlier, now.knowledge.known)) {
      return Safe();
    }
    Mask fenced = Known(now.knowledge.proxied[fence], earlier);
    return {{ordered.all & fenced, ordered.own & fenced}, ordered, hazard};
  };
  bool shared = now.space == Space::kShared;
  // Pairs and multicast hand shared memory to another CTA's asynchronous work with the default
  // .cta scope, as the ISA's own examples do.
  if (now.by_op && shared && Distance(*earlier.block, *later.block) == Scope::kCluster) {
    ordered.all |= now.flow->executed.Lanes(earlier.stamp);
  }
  // The completion of asynchronous work implies the fence in the other direction.
  if (later.order.proxy == Proxy::kAsync && earlier.order.proxy != Proxy::kAsync) {
    return unless_fenced(shared ? Knowledge::kAsyncShared : Knowledge::kAsyncGlobal,
                         Hazard::kProxyFence);
  }
  if (earlier.writes() &&
      (earlier.order.proxy == Proxy::kAlias) != (later.order.proxy == Proxy::kAlias)) {
    return unless_fenced(Knowledge::kAlias, Hazard::kAliasFence);
  }
  return {ordered, ordered};
}

}  // namespace sim::race
