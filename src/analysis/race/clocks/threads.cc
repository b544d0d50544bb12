#include "analysis/race/clocks/threads.h"

#include <algorithm>

namespace sim::race {
namespace {

// How many of a warp's latest commits are remembered. A wait that completes one of them completes
// all older ones too.
constexpr size_t kCommitsKept = 4096;

const LaneGroup& Find(const Vector<LaneGroup>& groups, int lane) {
  const LaneGroup* group = groups.data();
  while (!(group->lanes & Bit(lane))) ++group;
  return *group;
}

void SetUpTo(Snapshots& snapshots, Scope widest, const Counted<ThreadPast>& past) {
  for (Scope scope : kScopes) {
    if (scope <= widest) snapshots[scope] = past;
  }
}

Clock Union(const Clocks& clocks, std::initializer_list<Relation> relations) {
  Clock all;
  for (Relation relation : relations) all.Join(clocks[relation]);
  return all;
}

bool IsRestricted(const FenceEvent& event) { return event.inst.space != Space::kGeneric; }

}  // namespace

const LaneGroup& WarpState::GroupOf(int lane) const { return Find(groups, lane); }
const LaneGroup& OpState::GroupOf(int lane) const { return Find(groups, lane); }

WarpState::WarpState(CtaState& cta, int index, const Counted<Block>& block, Actors& actors,
                     const Past& start)
    : cta(cta),
      block(block),
      index(index),
      groups{{kAllLanes, {start, {}, {}, {}}, {}, {}}},
      execution{start.clocks[kCausality], {}, {}},
      actors_(actors) {
  groups[0].past.actors[0] = ActorOf(Strand::kThread);
  groups[0].past.own[kCausality][0] = ThreadPast::kNow;
}

Actor WarpState::ActorOf(Strand strand) {
  Actor& actor = strands_[static_cast<int>(strand)];
  if (!actor) actor = actors_.Take(time);
  return actor;
}

void WarpState::Retire() {
  for (Actor actor : strands_) {
    if (actor) actors_.Retire(actor, time);
  }
}

void WarpState::Split(Mask lanes) {
  for (size_t i = 0, count = groups.size(); i < count; ++i) {
    const Mask inside = groups[i].lanes & lanes;
    if (!inside || inside == groups[i].lanes) continue;
    groups.push_back(groups[i]);
    groups.back().lanes = inside;
    groups[i].lanes &= ~inside;
  }
}

void WarpState::Coalesce() {
  for (size_t i = groups.size(); i-- > 1;) {
    for (size_t j = 0; j < i; ++j) {
      const LaneGroup &a = groups[i], &b = groups[j];
      if (a.fences != b.fences || a.unacquired != b.unacquired || a.past != b.past) continue;
      groups[j].lanes |= a.lanes;
      groups.erase(groups.begin() + i);
      break;
    }
  }
}

void WarpState::Learn(Mask lanes, const Past& past) {
  Update(lanes, [&](LaneGroup& group) { group.past.common.Join(past); });
  Coalesce();
}

void WarpState::Publish(Mask lanes, Epoch epoch, Past& into) const {
  // Several groups are joined apart from `into`, so that the joins recur in any order of warps.
  std::optional<Past> apart;
  Past& all = groups.size() > 1 ? apart.emplace() : into;
  for (const LaneGroup& group : groups) {
    if (group.lanes & lanes) group.past.Publish(group.lanes & lanes, all, epoch.time);
  }
  all.clocks[kCausality].Raise(epoch, lanes);
  if (apart) into.Join(*apart);
}

void WarpState::Publish(Epoch epoch, ExecutionOrder& into) const {
  into.Join(execution);
  into.executed.Raise(epoch);
}

void WarpState::LeaveBarrier(Mask lanes, const Past& past) {
  Update(lanes, [&](LaneGroup& group) {
    group.past = {past, {actor()}, {}, {}};
    group.past.own[kCausality][0] = ThreadPast::kNow;
  });
  Coalesce();
}

Release WarpState::MakeRelease(const LaneGroup& group, Order order, Epoch epoch) const {
  const ThreadPast& past = group.past;
  Release release{block,
                  epoch,
                  group.fences ? *group.fences : ReleaseFences{},
                  past.common.before_sc,
                  past.sc_fences,
                  execution};
  if (Releases(order.sem)) {
    SetUpTo(release.patterns.snapshots, order.scope, Counted<ThreadPast>(past.Until(epoch.time)));
  }
  return release;
}

bool WarpState::JoinReleases(const Observation& observation, Mask lanes, Order order) {
  const ReleaseSequence& sequence = *observation.sequence;
  if (!sequence.released && !sequence.before_sc) return false;
  const CodeFacts& facts = block->grid->facts;
  const Scope acquired = Acquires(order.sem) ? order.scope : Scope::kNone;
  const bool keeps = facts.AcquiresAfter(*observation.inst);
  const bool for_sc = facts.has_late_sc_fence() || block->grid->overlapped;
  bool left = false;
  Update(lanes, [&](LaneGroup& group) {
    Past& past = group.past.common;
    if (for_sc) past.for_sc.Join(sequence.before_sc);
    for (const auto& instance : sequence.released) {
      if (!observation.returns || !instance.Contains(*block)) continue;
      const auto& [where, scope, released] = instance;
      if (scope <= acquired) {
        past.Join(released);
      } else {
        left = true;
        if (keeps) group.unacquired.Mutable()[scope].Join(released);
        if (for_sc) past.for_sc.At(where, scope).Join(released.clocks.Through(kViaRelayedFence));
        if (!observation.location) past.clocks.Join(released.clocks.Through(kViaUnscopedArrival));
      }
    }
  });
  return left && keeps;
}

void WarpState::Acquire(const Observation& observation) {
  if (observation.sequence && observation.returns) execution.Join(observation.sequence->execution);
  const bool left =
      observation.sequence && JoinReleases(observation, observation.lanes, observation.order);
  if (!observation.location) return;
  if (Acquires(observation.order.sem) && awaiting_acquire_.contains(observation.location)) {
    Vector<Observation>& earlier = awaiting_acquire_[observation.location];
    for (Observation& read : earlier) {
      const Mask lanes = read.lanes & observation.lanes;
      if (lanes && !JoinReleases(read, lanes, observation.order)) read.lanes &= ~lanes;
    }
    std::erase_if(earlier, [](const Observation& read) { return !read.lanes; });
  }
  if (!left || !block->grid->facts.has_acquire_operation()) return;
  Vector<Observation>& reads = awaiting_acquire_[observation.location];
  if (!reads.empty() && reads.back().head == observation.head &&
      !(reads.back().lanes & ~observation.lanes)) {
    reads.pop_back();
  }
  reads.push_back(observation);
}

void WarpState::AcquireLater(Observation observation) {
  const bool supersedes = pending_acquire_.inst == observation.inst &&
                          pending_acquire_.location == observation.location &&
                          pending_acquire_.head == observation.head &&
                          !(pending_acquire_.lanes & ~observation.lanes);
  if (!supersedes && acquire_pending()) Acquire(pending_acquire_);
  pending_acquire_ = std::move(observation);
}

void WarpState::FinishAcquire() {
  if (!acquire_pending()) return;
  Acquire(std::exchange(pending_acquire_, {}));
  Coalesce();
}

void WarpState::AcquireFence(const FenceEvent& event) {
  const Scope widest = event.order.scope;
  const auto reached = [&](const auto& instance) {
    return instance.scope <= widest && instance.Contains(*block);
  };
  Update(event.lanes, [&](LaneGroup& group) {
    Past& past = group.past.common;
    bool left = IsRestricted(event);
    for (Scope scope : kScopes) {
      if (!group.unacquired) break;
      const Past& observed = (*group.unacquired)[scope];
      if (scope > widest) {
        left |= observed != Past{};
      } else if (IsRestricted(event)) {
        past.clocks.Join(observed.clocks.Through(kAnyShared));
      } else {
        past.Join(observed);
      }
    }
    if (!left) group.unacquired = {};
    if (event.order.sem != Sem::kSeqCst) return;
    for (const auto& instance : past.for_sc) {
      if (reached(instance)) past.clocks.Join(instance.value);
    }
    past.for_sc.EraseIf(reached);
  });
}

void WarpState::OrderScFence(const FenceEvent& event, Epoch epoch, ByInstance<Clock>& sc_order) {
  Past mine;
  Publish(event.lanes, epoch, mine);
  Clock visible = Union(mine.clocks, {kCausality, kViaExit, kViaRelayedFence, kFenceOrder});
  for (const auto& instance : sc_order) {
    if (instance.scope <= event.order.scope && instance.Contains(*block))
      visible.Join(instance.value);
  }
  for (Scope scope : kScopes) {
    if (scope > event.order.scope) break;
    if (scope >= Scope::kGpu || block->grid->facts.AcquiresAt(scope))
      sc_order.At(block, scope) = visible;
  }
  Update(event.lanes, [&](LaneGroup& group) { group.past.common.clocks[kFenceOrder] = visible; });
}

void WarpState::MemoryFence(const FenceEvent& event, ByInstance<Clock>* sc_order) {
  const Order order = event.order;
  if (Acquires(order.sem)) AcquireFence(event);
  if (Releases(order.sem)) {
    const Epoch epoch = Tick();
    if (order.sem == Sem::kSeqCst && sc_order) OrderScFence(event, epoch, *sc_order);
    Update(event.lanes, [&](LaneGroup& group) {
      ThreadPast& past = group.past;
      if (order.sem == Sem::kSeqCst) {
        ThreadPast bare{{past.common.clocks, {}, {}}, past.actors, past.own, {}};
        ScFences& fences = past.sc_fences.Mutable();
        fences.block = block;
        SetUpTo(fences.snapshots, order.scope, Counted<ThreadPast>(bare.Until(epoch.time)));
      }
      Counted<ThreadPast> snapshot(past.Until(epoch.time));
      ReleaseFences& fences = group.fences.Mutable();
      if (IsRestricted(event)) {
        fences.restricted = snapshot;
      } else {
        SetUpTo(fences.snapshots, order.scope, snapshot);
      }
    });
  }
  Coalesce();
}

void WarpState::ProxyFence(const FenceEvent& event) {
  const Proxy proxy = event.order.proxy;
  const Space space = event.inst.space;
  const bool own_cta_only =
      proxy == Proxy::kAsync && space == Space::kShared && block->grid->has_clusters;
  const std::pair<Relation, bool> effects[] = {
      {kAsyncShared, proxy == Proxy::kAsync && space != Space::kGlobal && !own_cta_only},
      {kAsyncGlobal,
       proxy == Proxy::kAsync && (space == Space::kGlobal || space == Space::kGeneric)},
      {kAlias, proxy == Proxy::kAlias},
      {kTensorMap, proxy == Proxy::kTensorMap && Releases(event.order.sem)}};
  const Time now = Tick().time;
  Update(event.lanes, [&](LaneGroup& group) {
    Clocks& clocks = group.past.common.clocks;
    const Clock outside_isa = Union(clocks, {kViaExit, kViaRelayedFence, kViaUnscopedArrival});
    if (own_cta_only) {
      Clocks past;
      group.past.Publish(group.lanes, past, now);
      clocks.async_in_cta.At(block, Scope::kCta)
          .Join(Union(past, {kCausality, kOwnShared, kAnyShared}));
      clocks[kViaAnyAsyncShared].Join(outside_isa);
    }
    for (auto [fenced, applies] : effects) {
      if (!applies) continue;
      clocks[fenced].Join(fenced == kAsyncShared
                              ? Union(clocks, {kCausality, kOwnShared, kAnyShared})
                              : clocks[kCausality]);
      clocks[fenced == kAsyncShared ? kViaAnyAsyncShared : kViaAnyOtherProxy].Join(outside_isa);
      group.past.own[fenced] = group.past.own[kCausality];
      group.past.own[fenced][0] = now;
    }
  });
}

std::span<const Strand> WarpState::StrandsOf(const GroupEvent& event) {
  static constexpr Strand kStrands[] = {Strand::kCopy, Strand::kWgmma, Strand::kBulkRead,
                                        Strand::kBulkWrite};
  if (event.work != AsyncKind::kBulkGroup) return {kStrands + (event.work == AsyncKind::kWgmma), 1};
  return {kStrands + 2, event.kind == GroupEvent::kWaitRead ? 1u : 2u};
}

Vector<WarpState::Committed>& WarpState::CommitsOf(AsyncKind kind) {
  return commits_[static_cast<int>(kind) - static_cast<int>(AsyncKind::kCopy)];
}

void WarpState::Commit(const GroupEvent& event) {
  Vector<Committed>& commits = CommitsOf(event.work);
  if (commits.size() == 2 * kCommitsKept)
    commits.erase(commits.begin(), commits.end() - kCommitsKept);
  commits.push_back({event.lanes, Tick().time});
}

WarpState::Committed WarpState::FindGroup(const GroupEvent& event, Mask lanes) {
  // The lanes that committed the same groups as the first are served together.
  const Vector<Committed>& commits = CommitsOf(event.work);
  const Mask first = Bit(FirstLane(lanes));
  uint32_t skip = event.keep;
  const auto group = std::find_if(commits.rbegin(), commits.rend(), [&](const Committed& commit) {
    lanes &= commit.lanes & first ? commit.lanes : ~commit.lanes;
    return commit.lanes & first && skip-- == 0;
  });
  return {lanes, group == commits.rend() ? 0 : group->time};
}

void WarpState::Complete(Strand strand, Epoch epoch, Mask lanes) {
  const int index = static_cast<int>(strand);
  Update(lanes, [&](LaneGroup& group) {
    if (index >= kLaneStrands) return group.past.common.clocks[kCausality].Raise(epoch);
    group.past.actors[index] = epoch.actor;
    Time& own = group.past.own[kCausality][index];
    own = std::max(own, epoch.time);
  });
  execution.executed.Raise(epoch, lanes);
}

}  // namespace sim::race
