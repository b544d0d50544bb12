// What the machine's events mean for the order of steps.
#include <algorithm>
#include <utility>

#include "schedule/sampler.h"
#include "search/threads.h"

namespace sim::search {
namespace {

// For footprints, these lie past the end of shared memory.
constexpr uint64_t kColumnsAddress = 1 << 30, kPermitAddress = kColumnsAddress + 1;

const Cta* PeerOf(const Cta& cta, const Inst& inst) {
  const auto& ctas = cta.cluster.ctas;
  return inst.traits.cta_group == 2 && ctas.size() % 2 == 0 ? ctas[cta.rank ^ 1].get() : nullptr;
}

}  // namespace

void Threads::Doubt(const Inst& inst, std::string_view why) {
  tree_.doubts.insert(Str(inst.origin->opcode, " at ", Where(inst), " ", why));
}

void Threads::Follow(const Warp& warp, Mask lanes, const View& view) {
  WarpState& state = StateOf(warp);
  if (stepping_) return followers_.push_back({&state, lanes, view});
  for (int lane : Lanes(lanes)) trace_.Join(state.threads[lane].actor->view, view);
}

void Threads::Visit(const Cta& cta, const Warp& visitor) {
  if (&cta != &visitor.cta) ctas_.at(&cta).visitors.push_back(trace_.now());
}

void Threads::UseTmem(const Warp& warp, const Inst& inst) {
  const Role role = inst.traits.role;
  CtaState& own = ctas_.at(&warp.cta);
  const size_t number = std::ranges::count_if(
      own.tmem, [&](const TmemUse& use) { return use.role == role && use.completed; });
  trace_.Touches({own.name, kColumnsAddress, kColumnsAddress + 1, true});
  if (!own.tmem.empty()) trace_.Conflicts(own.tmem.back().step);
  own.tmem.push_back({trace_.now(), role, number});
  const Cta* peer = PeerOf(warp.cta, inst);
  if (!peer) return;
  const CtaState& other = ctas_.at(peer);
  trace_.Touches({other.name, kColumnsAddress, kColumnsAddress + 1, true});
  if (role == Role::kTensorAlloc && warp.cta.rank % 2 == 0) Visit(*peer, warp);
  for (const TmemUse& use : other.tmem) {
    const bool matches = use.role == role && use.number == number;
    if (matches && role == Role::kTensorAlloc) {
      trace_.Needs(use.step);
    } else if (!matches || !tree_.Assumes(kPairsBlock)) {
      trace_.Conflicts(use.step);
    }
  }
}

// Of a pair's two relinquishes, the first may wait for the second.
void Threads::UsePermit(const Warp& warp, const Inst& inst) {
  auto use = [&](const CtaState& cta, Step& last) {
    trace_.Touches({cta.name, kPermitAddress, kPermitAddress + 1, true});
    trace_.Conflicts(std::exchange(last, trace_.now()));
  };
  CtaState& own = ctas_.at(&warp.cta);
  use(own, own.permit);
  const Cta* peer = PeerOf(warp.cta, inst);
  if (!peer || inst.traits.role != Role::kTensorRelinquish || tree_.Assumes(kPairsBlock)) return;
  CtaState& even = warp.cta.rank % 2 ? ctas_.at(peer) : own;
  use(even, even.pair_permit);
}

void Threads::OnStep(const Warp& warp, Mask lanes, uint32_t pc) {
  WarpState& state = StateOf(warp);
  const Inst& inst = warp.cta.launch.kernel->code[pc];
  if (inst.guarded) lanes &= warp.Pred(inst.guard);
  if (!lanes) return;
  if (state.polling & lanes && !state.facts.Repeatable(inst)) state.polling &= ~lanes;
  switch (inst.traits.role) {
    case Role::kReadClock:
      if (!state.facts.clock_only_delays)
        Doubt(inst, "reads a clock, and timings are not searched");
      return;
    case Role::kActiveMask:
      return Doubt(inst, "depends on which lanes have converged, which is not searched");
    case Role::kSetRegisters:
      return Doubt(inst, "competes for registers, in orders that are not searched");
    default:
      return;
  }
}

void Threads::OnRendezvous(const Warp& warp, Mask members) {
  WarpState& state = StateOf(warp);
  for (int lane : Lanes(members)) state.threads[lane].loaded_as_one = nullptr;
  stepping_ ? Follow(warp, members & warp.live, {}) : Meet(state, members);
}

void Threads::OnWake(const Warp& warp, Mask lanes) {
  if (stepping_ && wakes_in_order_) Follow(warp, lanes, {});
}

// An attempt that fails acquires less, so it may race where the one that passes does not.
void Threads::OnAcquireOrdersItself() {
  if (stepping_ && stepping_->warp && stepping_->warp->threads[stepping_->lane].test)
    tree_.Withdraw(kPollsBlock);
}

void Threads::OnAccess(const AccessEvent& event) {
  const Agent& agent = event.agent;
  const Ref& ref = event.ref;
  if (event.order.sem == Sem::kWeak ||
      (ref.space != Space::kGlobal && ref.space != Space::kShared)) {
    return;
  }
  if (!stepping_ || stepping_->op != agent.op) {
    return Doubt(agent.inst, "makes a strong access whose order is not searched");
  }
  if (event.kind != AccessKind::kRead &&
      StateOf(agent.warp).threads[agent.lane].loaded_as_one == ref.storage()) {
    tree_.Withdraw(kWarpsLoadAsOne);
  }
  if (ref.cta) Visit(*ref.cta, agent.warp);
  locations_.OnAccess(PlaceOf(ref, event.size), event);
}

void Threads::OnFence(const FenceEvent& event) {
  if (event.kind == FenceKind::kGridDependency) {
    Grid* primary = FindGrid(event.warp.cta.launch.primary);
    if (primary) Follow(event.warp, event.lanes, primary->end.Get());
  } else if (stepping_ && event.order.sem == Sem::kSeqCst) {
    locations_.OnSeqCstFence();
  }
}

void Threads::OnBarrier(const BarrierEvent& event) {
  WarpState& state = StateOf(event.warp);
  if (event.kind == BarrierEvent::kCta) {
    CtaState& cta = ctas_.at(&event.warp.cta);
    if (event.step == BarrierEvent::kResume) return Follow(event.warp, event.lanes, cta.round);
    if (event.step == BarrierEvent::kArrive) {
      if (stepping_) return barriers_.OnNamedArrival(cta.name, event.id);
      return Doubt(event.inst, "arrives in an order that is not searched");
    }
    cta.round = trace_.UnionOf(barriers_.CompleteNamed(cta.name, event.id));
    if (event.counts_exits) trace_.Join(cta.round, cta.exited.Get());
  } else if (event.kind == BarrierEvent::kCluster) {
    ClusterState& cluster = clusters_.at(&event.warp.cta.cluster);
    if (event.step == BarrierEvent::kResume) {
      return Follow(event.warp, event.lanes, cluster.rounds[event.round]);
    }
    if (event.step == BarrierEvent::kArrive) {
      state.cluster_arrived |= event.lanes;
      for (int lane : Lanes(event.lanes))
        cluster.arrived.Add(trace_, state.threads[lane].actor->view);
      return;
    }
    cluster.rounds[event.round] = cluster.arrived.Get();
    for (const View& view : std::exchange(cluster.exited_after_arriving, {})) {
      cluster.arrived.Add(trace_, view);
    }
    for (auto& cta : event.warp.cta.cluster.ctas) {
      for (auto& warp : cta->warps) StateOf(*warp).cluster_arrived = 0;
    }
  }
}

void Threads::OnMBarrier(const MBarrierEvent& event) {
  const Agent& agent = event.agent;
  if (!stepping_ || stepping_->op != agent.op) {
    return Doubt(agent.inst, "uses an mbarrier in an order that is not searched");
  }
  Visit(*event.ref.cta, agent.warp);
  const PollTest* test = agent.op ? nullptr : StateOf(agent.warp).threads[agent.lane].test.get();
  barriers_.OnMBarrier(ctas_.at(event.ref.cta).name, event, test);
}

// The others make weak accesses alone. They complete as late as they can.
bool Threads::Schedules(const AsyncOp& op) const {
  const Role role = op.inst.traits.role;
  if (op.kind == AsyncKind::kTensor) {
    return role != Role::kTensorMma && role != Role::kTensorCopy && role != Role::kTensorRowCopy &&
           role != Role::kTensorShift;
  }
  if (op.kind == AsyncKind::kWgmma) return false;
  return op.kind == AsyncKind::kMBarrier || op.kind == AsyncKind::kBulkGroup || op.after_earlier;
}

void Threads::OnAsyncIssue(const AsyncOp& op) {
  if (!Schedules(op)) return;
  if (op.inst.traits.update != UpdateOp::kOther) {
    Doubt(op.inst, "raises a pending count, in an order that is not searched");
  }
  WarpState& state = StateOf(op.warp);
  Trace::Union issuers;
  for (int lane : Lanes(op.lanes)) issuers.Add(trace_, state.threads[lane].actor->view);
  Thread& first = state.threads[FirstLane(op.lanes)];
  const Name name = Random(Random(first.actor->name).Next() + first.issues++).Next() | Name{1}
                                                                                           << 63;
  Actor& actor = NewActor(name, Actor::kAsync, issuers.Get());
  actor.op = &op;
  const bool in_order = CompletesBefore(op, op);
  for (const Thread::Issued& earlier : first.issued) {
    if (in_order && earlier.in_order && earlier.kind == op.kind) actor.after = earlier.actor;
  }
  if (op.kind != AsyncKind::kMBarrier) {
    for (int lane : Lanes(op.lanes))
      state.threads[lane].issued.push_back({&actor, op.kind, in_order});
  }
  pending_.push_back(&actor);
}

void Threads::OnAsyncComplete(const AsyncOp& op) {
  if (!Schedules(op) || (stepping_ && stepping_->op == &op)) return;
  Doubt(op.inst, "completes in an order that is not searched");
  const auto actor = std::ranges::find(pending_, &op, &Actor::op);
  (*actor)->done = true;
  pending_.erase(actor);
}

void Threads::OnGroup(const GroupEvent& event) {
  WarpState& state = StateOf(event.warp);
  for (int lane : Lanes(event.lanes)) {
    Thread& thread = state.threads[lane];
    for (Thread::Issued& issued : thread.issued) {
      if (issued.kind != event.work) continue;
      issued.commits += event.kind == GroupEvent::kCommit;
      if (event.kind == GroupEvent::kWait && issued.commits > event.keep) {
        trace_.Join(thread.actor->view, issued.actor->view.step);
      }
    }
  }
}

void Threads::OnThreadExit(Warp& warp, Mask lanes, const Inst&) {
  WarpState& state = StateOf(warp);
  CtaState& cta = ctas_.at(&warp.cta);
  ClusterState& cluster = clusters_.at(&warp.cta.cluster);
  cta.signalled = warp.cta.released_dependents;
  for (int lane : Lanes(lanes)) {
    Actor& actor = *state.threads[lane].actor;
    actor.done = true;
    cta.exited.Add(trace_, actor.view);
    state.cluster_arrived& Bit(lane) ? cluster.exited_after_arriving.push_back(actor.view)
                                     : cluster.arrived.Add(trace_, actor.view);
  }
}

// An access from another CTA that the exit does not follow could also come after it.
void Threads::OnCtaExit(Cta& cta) {
  CtaState& state = ctas_.at(&cta);
  const View exited = state.exited.Get();
  for (Step visitor : state.visitors) {
    if (!trace_.Knows(exited, visitor)) trace_.Reverse(visitor, exited, {});
  }
  tree_.Wake({state.name, 0, UINT64_MAX, true});
  if (!state.signalled) GridOf(cta.launch).released.Add(trace_, exited);
}

}  // namespace sim::search
