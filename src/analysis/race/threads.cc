#include "analysis/race/threads.h"

#include <algorithm>

namespace sim::race {
namespace {

// A wait completes a prefix of the groups, so only the latest need to be told apart.
constexpr size_t kGroupsKept = 256;

}  // namespace

Scope Distance(const Block& a, const Block& b) {
  if (&a == &b) return Scope::kCta;
  if (a.grid == b.grid && a.cluster == b.cluster) return Scope::kCluster;
  return a.grid->device == b.grid->device ? Scope::kGpu : Scope::kSys;
}

Offers View::Release(Order order, Time time) const {
  Scope released = Releases(order.sem) ? order.scope : Scope::kNone;
  if (released == Scope::kNone && knowledge.performed[0] == Clock{}) return fenced;
  Offers offers(fenced ? *fenced : ByScope<Offer>{});
  for (Scope scope : kScopes) {
    Offer& offer = (*offers)[scope];
    const Clock& performed = knowledge.performed[scope == Scope::kSys];
    if (scope <= released) {
      offer = {knowledge, time};
    } else if (performed != offer.knowledge.performed[scope == Scope::kSys]) {
      offer.knowledge.known.Join(performed);
      offer.knowledge.JoinProxied(knowledge);
      offer.inherited = true;
    }
  }
  return offers;
}

WarpState::WarpState(CtaState& cta, Actors& actors, const Knowledge& start)
    : cta(cta), views{{kAllLanes, start, {}}}, flow{start.known, {}}, actors_(actors) {
  ActorOf(Strand::kThread);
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

const View& WarpState::ViewOf(int lane) const {
  const View* view = views.data();
  while (!(view->lanes & Bit(lane))) ++view;
  return *view;
}

void WarpState::Split(Mask lanes) {
  for (size_t i = 0, count = views.size(); i < count; ++i) {
    Mask inside = views[i].lanes & lanes;
    if (!inside || inside == views[i].lanes) continue;
    views.push_back(views[i]);
    views.back().lanes = inside;
    views[i].lanes &= ~inside;
  }
}

void WarpState::Coalesce() {
  for (size_t i = views.size(); i-- > 1;) {
    for (size_t j = 0; j < i; ++j) {
      if (views[i].knowledge != views[j].knowledge || views[i].fenced != views[j].fenced) continue;
      views[j].lanes |= views[i].lanes;
      views.erase(views.begin() + i);
      break;
    }
  }
}

void WarpState::Learn(Mask lanes, const Knowledge& knowledge) {
  Update(lanes, [&](View& view) { view.knowledge.Join(knowledge); });
}

void WarpState::Publish(Mask lanes, Stamp stamp, Knowledge& into) const {
  for (const View& view : views) {
    if (view.lanes & lanes) into.Join(view.knowledge);
  }
  into.known.Raise(stamp, lanes);
}

void WarpState::Publish(Stamp stamp, Flow& into) const {
  into.Join(flow);
  into.executed.Raise(stamp);
}

void WarpState::Pool() {
  if (views.size() == 1) return;
  Knowledge all;
  for (const View& view : views) all.Join(view.knowledge);
  Update(kAllLanes, [&](View& view) { view.knowledge = all; });
}

void WarpState::Synchronize(Mask lanes) {
  Knowledge all;
  Publish(lanes, Tick(), all);
  Update(lanes, [&](View& view) { view.knowledge = all; });
}

void WarpState::Acquire(Mask lanes, Scope scope, const ByScope<Knowledge>& from) {
  for (Scope distance : kScopes) {
    if (distance <= scope && from[distance] != Knowledge{}) Learn(lanes, from[distance]);
  }
}

// Two fence.sc synchronize only where signals force their order. Taking the order of this schedule
// would hide races by luck.
void WarpState::MemoryFence(const FenceEvent& event) {
  Order order = event.order;
  if (Acquires(order.sem)) Acquire(event.lanes, order.scope, seen);
  if (!Releases(order.sem)) return;
  Stamp stamp = Tick();
  Update(event.lanes, [&](View& view) {
    if (order.sem == Sem::kSeqCst && order.scope >= Scope::kGpu) {
      Clock past = view.knowledge.known;
      past.Raise(stamp, event.lanes);
      view.knowledge.performed[0] = past;
      if (order.scope == Scope::kSys) view.knowledge.performed[1] = past;
    }
    view.fenced = view.Release(order, stamp.time);
  });
}

void WarpState::Fence(const FenceEvent& event) {
  switch (event.kind) {
    case FenceKind::kMemory:
      return MemoryFence(event);
    case FenceKind::kProxy:
      return ProxyFence(event);
    case FenceKind::kTensorBefore:
      return flow.fenced.Raise(Tick());
    case FenceKind::kTensorAfter:
      after_fence = flow;
      return;
    case FenceKind::kTensorWaitLoad:
    case FenceKind::kTensorWaitStore: {
      bool loads = event.kind == FenceKind::kTensorWaitLoad;
      Actor actor = ActorOf(loads ? Strand::kTensorLoad : Strand::kTensorStore);
      return flow.executed.Raise({actor, Tick().time});
    }
    case FenceKind::kMBarrierInit:
    case FenceKind::kGridDependency:
      return;
  }
}

void WarpState::ProxyFence(const FenceEvent& event) {
  Stamp stamp = Tick();
  bool async = event.order.proxy == Proxy::kAsync;
  Space space = event.inst.space;
  bool applies[Knowledge::kFences] = {
      async && space != Space::kGlobal,
      async && (space == Space::kGlobal || space == Space::kGeneric),
      event.order.proxy == Proxy::kAlias};
  Update(event.lanes, [&](View& view) {
    Clock past = view.knowledge.known;
    past.Raise(stamp, event.lanes);
    for (int fence = 0; fence < Knowledge::kFences; ++fence) {
      if (applies[fence]) view.knowledge.proxied[fence].Join(past);
    }
  });
}

void WarpState::Group(const GroupEvent& event) {
  bool bulk = event.work == AsyncKind::kBulkGroup;
  std::vector<Committed>& groups = bulk ? bulk_groups_ : copy_groups_;
  if (event.kind == GroupEvent::kCommit) {
    if (groups.size() == 2 * kGroupsKept) groups.erase(groups.begin(), groups.end() - kGroupsKept);
    groups.push_back({event.lanes, Tick().time});
    return;
  }
  for (Mask rest = event.lanes; rest;) {
    // The lanes that committed the same groups as the first are served together.
    Mask lane = Bit(FirstLane(rest)), alike = rest;
    uint32_t skip = event.keep;
    auto group = std::find_if(groups.rbegin(), groups.rend(), [&](const Committed& group) {
      alike &= group.lanes & lane ? group.lanes : ~group.lanes;
      return group.lanes & lane && skip-- == 0;
    });
    rest &= ~alike;
    if (group == groups.rend()) continue;
    Complete(bulk ? Strand::kBulkRead : Strand::kCopy, group->time, alike);
    if (bulk && event.kind == GroupEvent::kWait) Complete(Strand::kBulkWrite, group->time, alike);
  }
}

void WarpState::Complete(Strand strand, Time until, Mask lanes) {
  Stamp stamp{strands_[static_cast<int>(strand)], until};
  if (!stamp.actor) return;
  Update(lanes, [&](View& view) { view.knowledge.known.Raise(stamp, lanes); });
  flow.executed.Raise(stamp, lanes);
}

}  // namespace sim::race
