#include "analysis/race/model.h"

namespace sim::race {
namespace {

// Of a collective access: a load has finished once any lane has its result, and asynchronous work
// once any lane has waited for it. A store needs each lane.
bool AnyLaneCounts(const Record& record) {
  return record.collective && (!record.writes() || record.async() || record.Is(Role::kTensorAlloc));
}

LaneOrder Known(const ThreadPast& past, Relation relation, const Record& earlier,
                const Record& later) {
  LaneOrder order{past.common.clocks[relation].Lanes(earlier.epoch)};
  const int strand = static_cast<int>(earlier.strand);
  if (earlier.issuer == later.issuer && relation < kProxyRelations && strand < kLaneStrands &&
      past.own[relation][strand] >= earlier.epoch.time) {
    order.same = kAllLanes;
  }
  return AnyLaneCounts(earlier) && (order.all | order.same) ? kEveryLane : order;
}

// The boundary between launches orders every proxy (8.9.4).
bool Ended(const ThreadPast& past, const Record& earlier, const Record& later) {
  const Counted<Grid>& grid = earlier.block->grid;
  return grid != later.block->grid && past.common.clocks[kCausality].Has(grid->end);
}

// Base causality order, for the lanes that have `past`.
LaneOrder Base(const ThreadPast& past, const Record& earlier, const Current& now) {
  const Record& later = now.record;
  LaneOrder order = Known(past, kCausality, earlier, later);
  if (order.all == kAllLanes || Ended(past, earlier, later)) return kEveryLane;
  if (now.space != Space::kShared) return order;
  const Clocks& clocks = past.common.clocks;
  if (clocks[kAnyShared]) order = order | Known(past, kAnyShared, earlier, later);
  // A copy into another CTA is known only through that CTA's mbarrier, so that CTA releases it.
  if (!clocks[kOwnShared] || (earlier.remote && !earlier.async())) return order;
  return order | Known(past, kOwnShared, earlier, later);
}

// The proxy fence that must lie between the two (8.6), or `kCausality` if none. The completion of
// asynchronous work implies the fence in the other direction.
Relation FenceNeeded(const Record& earlier, const Current& now) {
  const Proxy from = earlier.order.proxy, to = now.record.order.proxy;
  if (from == to) return kCausality;
  if (to == Proxy::kTensorMap) return kTensorMap;
  if (to == Proxy::kAsync && from != Proxy::kTensorMap) {
    return now.space == Space::kShared ? kAsyncShared : kAsyncGlobal;
  }
  const bool aliases = from == Proxy::kAlias || to == Proxy::kAlias;
  return aliases && earlier.writes() && !MorallyStrong(earlier, now.record) ? kAlias : kCausality;
}

LaneOrder Fenced(const ThreadPast& past, const Record& earlier, const Current& now) {
  const Relation fence = FenceNeeded(earlier, now);
  if (fence == kCausality || Ended(past, earlier, now.record)) return kEveryLane;
  LaneOrder order = Known(past, fence, earlier, now.record);
  for (const auto& instance : past.common.clocks.async_in_cta) {
    if (fence != kAsyncShared || &*instance.block != now.owner) continue;
    const Mask lanes = instance.value.Lanes(earlier.epoch);
    order.all |= lanes && AnyLaneCounts(earlier) ? kAllLanes : lanes;
  }
  return order;
}

// What holds for every lane of `now`. For a collective access, a lane's own past is not enough.
template <class Relate>
LaneOrder ForAllLanes(const Current& now, Relate relate) {
  LaneOrder order = kEveryLane;
  for (const LaneGroup& group : now.groups) order = order & relate(group.past);
  return now.record.collective && now.record.strand != Strand::kIndependent ? LaneOrder{order.all}
                                                                            : order;
}

// The lanes of `earlier` for which it holds in some lane of the warp that takes part in `now`.
template <class Relate>
Mask ForAnyLane(const Record& earlier, const Current& now, int lane, Relate relate) {
  Mask lanes = 0;
  for (const LaneGroup& group : now.groups) {
    const LaneOrder order = relate(group.past);
    const bool whole_warp = now.record.collective && now.record.strand != Strand::kIndependent;
    lanes |= order.all | (order.same & (whole_warp ? group.lanes : Bit(lane)));
  }
  return lanes && earlier.collective ? kAllLanes : lanes;
}

// The accesses of one operation are ordered among themselves.
bool SameOperation(const Record& earlier, const Record& later) {
  return earlier.async() && later.async() && earlier.strand != Strand::kCopy &&
         earlier.inst == later.inst && earlier.issuer == later.issuer &&
         earlier.epoch.time == later.epoch.time;
}

// Tensor memory is ordered by execution alone, once the earlier access is known to be complete.
Hazard JudgeTensor(const Record& earlier, const Current& now) {
  const Record& later = now.record;
  if (SameOperation(earlier, later) || (!earlier.async() && !later.async())) return Hazard::kNone;
  const bool same_warp = earlier.issuer == later.issuer;
  const bool queued = earlier.strand == Strand::kTensor && later.strand == Strand::kTensor;
  const ExecutionOrder& order = now.execution();
  const Epoch issue{earlier.issuer, earlier.epoch.time};
  // A commit covers only the work of its own thread.
  const Mask covered = order.executed.Lanes(earlier.epoch);
  const bool complete = covered & Bit(earlier.lane) || (same_warp && !earlier.async());
  if (!complete) {
    if (!queued || !(same_warp || order.executed.Has(issue))) return Hazard::kUnordered;
    if (!ArePipelined(earlier.inst->traits.role, later.inst->traits.role,
                      earlier.detail == later.detail))
      return Hazard::kNotPipelined;
  }
  const bool committed = complete && earlier.strand == Strand::kTensor;
  const bool frees = !earlier.async() || !later.async();
  if (frees || (same_warp && (queued || !committed))) return Hazard::kNone;
  if (!committed && !order.fenced.Has(issue)) return Hazard::kTensorFenceBefore;
  const Clock& fenced = now.after_fence().executed;
  return fenced.Has(earlier.epoch) || (queued && fenced.Has(issue)) ? Hazard::kNone
                                                                    : Hazard::kTensorFenceAfter;
}

// ld.global.nc needs memory that nothing writes during its launch. A dependent launch counts from
// its griddepcontrol.wait.
bool BreaksNonCoherence(const Record& earlier, const Current& now) {
  const Record& later = now.record;
  if (!earlier.order.non_coherent && !later.order.non_coherent) return false;
  if (!Ended(now.groups[0].past, earlier, later)) return true;
  return later.order.non_coherent && !later.block->grid->dependent;
}

// Whether kernels rely on an arrival or a wait that is relaxed, or has the default .cta scope
// between CTAs, for this pair: to hand shared memory to asynchronous work, as the ISA's own
// examples do, or to say that an asynchronous read has finished.
bool NeedsNoScope(const Record& earlier, const Current& now) {
  if (earlier.async() && !earlier.writes()) return true;
  return now.op && now.space == Space::kShared &&
         (earlier.block != now.record.block || earlier.order.proxy == Proxy::kAsync);
}

// Whether a strong access replaces the value that it finds, or uses it and does not try again until
// it changes.
bool DependsOnOrder(const Record& record) {
  const CodeFacts& facts = record.block->grid->facts;
  return record.inst->traits.update == UpdateOp::kExchange ||
         (facts.UsesResult(*record.inst) && !facts.Polls(*record.inst));
}

// As `Classify`, of the order alone: the two need not conflict.
Hazard ClassifyOrder(const Record& earlier, Mask& lanes, const Current& now, int lane) {
  const Record& later = now.record;
  auto base = [&](const ThreadPast& past) { return Base(past, earlier, now); };
  auto fenced = [&](const ThreadPast& past) { return Fenced(past, earlier, now); };
  Hazard hazard = Hazard::kNone;
  const Mask unordered = lanes & ~ForAllLanes(now, base).Before(lane);
  Mask rest = unordered, concerned = lanes;
  auto weaken = [&](Hazard weaker, Mask covered) {
    if (!(rest & covered)) return;
    hazard = weaker;
    concerned = rest & covered;
    rest &= ~covered;
  };
  auto via = [&](Relation relation) {
    return ForAnyLane(earlier, now, lane, [&](const ThreadPast& past) {
      return Known(past, relation, earlier, later);
    });
  };
  weaken(Hazard::kExit, via(kViaExit));
  weaken(Hazard::kRelayedFence, via(kViaRelayedFence));
  if (NeedsNoScope(earlier, now)) weaken(Hazard::kUnscopedArrival, via(kViaUnscopedArrival));
  weaken(Hazard::kConvergedWarp, ForAnyLane(earlier, now, lane, base));
  if (earlier.order.proxy == Proxy::kTensorMap) {
    Record as_store = earlier;
    as_store.strand = Strand::kBulkRead;
    as_store.epoch.actor = earlier.detail;
    weaken(Hazard::kMapReadWaited, ForAnyLane(as_store, now, lane, [&](const ThreadPast& past) {
             return Base(past, as_store, now);
           }));
  }
  if (rest) {
    lanes = rest;
    return Hazard::kUnordered;
  }
  const Relation fence = FenceNeeded(earlier, now);
  const Mask fenced_outside_isa =
      unordered & via(fence == kAsyncShared ? kViaAnyAsyncShared : kViaAnyOtherProxy);
  if (const Mask unfenced = lanes & ~ForAnyLane(earlier, now, lane, fenced) & ~fenced_outside_isa) {
    lanes = unfenced;
    return fence == kAlias       ? Hazard::kAliasFence
           : fence == kTensorMap ? Hazard::kTensorMapFence
                                 : Hazard::kProxyFence;
  }
  lanes = concerned;
  return hazard;
}

}  // namespace

LaneOrder Ordered(const Record& earlier, const Current& now) {
  return ForAllLanes(now, [&](const ThreadPast& past) {
    return Base(past, earlier, now) & Fenced(past, earlier, now);
  });
}

LaneOrder Safe(const Record& earlier, const Current& now) {
  const Record& later = now.record;
  if (Finished(earlier, later)) return kEveryLane;
  if (now.space == Space::kTensor)
    return JudgeTensor(earlier, now) == Hazard::kNone ? kEveryLane : LaneOrder{};
  if (MorallyStrong(earlier, later) || SameOperation(earlier, later)) return kEveryLane;
  return BreaksNonCoherence(earlier, now) ? LaneOrder{} : Ordered(earlier, now);
}

LaneOrder Visible(const Record& earlier, const Current& now, bool in_this_run) {
  const ThreadPast& past = now.groups[0].past;
  const Clocks& clocks = past.common.clocks;
  LaneOrder order = Base(past, earlier, now);
  for (Relation relation : {kViaExit, kViaRelayedFence, kFenceOrder}) {
    if (relation == kFenceOrder && !in_this_run) return order;
    if (clocks[relation]) order = order | Known(past, relation, earlier, now.record);
  }
  const Counted<Grid>& grid = earlier.block->grid;
  return grid != now.record.block->grid && clocks[kFenceOrder].Has(grid->end) ? kEveryLane : order;
}

Hazard Classify(const Record& earlier, Mask& lanes, const Current& now, int lane) {
  const Record& later = now.record;
  if (now.space == Space::kTensor) return JudgeTensor(earlier, now);
  const Hazard hazard = ClassifyOrder(earlier, lanes, now, lane);
  if (hazard != Hazard::kUnordered && BreaksNonCoherence(earlier, now)) return Hazard::kNonCoherent;
  if (hazard != Hazard::kUnordered) return hazard;
  if (later.order.non_coherent && earlier.block->grid == later.block->grid)
    return Hazard::kNonCoherent;
  if (earlier.unused || later.unused) return Hazard::kUnusedValue;
  if (earlier.strong() && later.strong() && ScopesMeet(earlier, later)) {
    const bool stores = earlier.kind == AccessKind::kWrite || later.kind == AccessKind::kWrite;
    if (!earlier.element || !later.element) {
      return stores || DependsOnOrder(earlier.element ? earlier : later) ? hazard
                                                                         : Hazard::kBulkReduction;
    }
    if (earlier.updates() && later.updates()) return Hazard::kMixedSizeAtomics;  // 8.7.2
    if (earlier.size == later.size) return Hazard::kPackedElements;
  }
  return hazard;
}

Hazard ClassifyObservers(Records& records, const Location& location, const StrongAccess& write,
                         Mask lanes, const Current& now, int lane, bool any_order) {
  Hazard hazard = Hazard::kUnordered;
  if (now.record.order.non_coherent) return hazard;
  auto consider = [&](const StrongAccess& observer) {
    if (observer.head > write.version || observer.version < write.version) return;
    for (int observing : Lanes(observer.lanes)) {
      // The lanes of one atomic instruction run in rising order.
      if (&observer == &write && lanes >> observing) continue;
      Mask one = Bit(observing);
      hazard = std::min(hazard, ClassifyOrder(records[observer.record], one, now, lane));
      if (hazard == Hazard::kNone) return;
    }
  };
  for (auto it = location.writes.rbegin(); it != location.writes.rend(); ++it) {
    const StrongAccess& update = *it;
    if (hazard == Hazard::kNone || update.version < write.version) break;
    if (any_order && update.version - write.version <= update.commuting) break;
    if (records[update.record].updates()) consider(update);
  }
  for (auto it = location.reads.rbegin(); it != location.reads.rend(); ++it) {
    const StrongAccess& read = *it;
    if (hazard == Hazard::kNone || read.newest < write.version) break;
    consider(read);
  }
  return hazard;
}

}  // namespace sim::race
