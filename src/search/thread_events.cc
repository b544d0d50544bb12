// What the machine's events mean for the order of steps.
#include <algorithm>
#include <utility>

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

void Threads::AddGap(const Inst& inst, std::string_view why) {
  tree_.gaps.insert(Str(inst.origin->opcode, " at ", Where(inst), " ", why));
}

void Threads::Follow(const Warp& warp, Mask lanes, const View& view) {
  WarpState& state = StateOf(warp);
  if (stepping_) return followers_.push_back({&state, lanes, view});
  for (int lane : Lanes(lanes)) trace_.Join(state.threads[lane].actor.view, view);
}

void Threads::NoteRemoteStep(const Cta& cta, const Warp& accessor) {
  if (&cta != &accessor.cta) ctas_.at(&cta).remote_steps.push_back(trace_.now());
}

// The detector orders a block's exit after whole warps. The marks tell their lanes apart.
void Threads::MarkRemoteAccess(const AccessEvent& event) {
  WarpState& state = StateOf(event.agent.warp);
  std::vector<Step>& marks = ctas_.at(event.ref.cta).remote_marks;
  for (int lane : Lanes(event.lanes())) {
    Actor& actor = state.threads[lane].actor;
    marks.push_back(state.marked & Bit(lane) ? actor.view.step
                                             : trace_.Mark(actor, event.agent.inst));
  }
  state.marked |= event.lanes();
}

void Threads::UseTmem(const Warp& warp, const Inst& inst) {
  const Role role = inst.traits.role;
  CtaState& own = ctas_.at(&warp.cta);
  const size_t number = std::ranges::count_if(
      own.tmem, [&](const CtaState::TmemUse& use) { return use.role == role && use.completed; });
  trace_.AddToFootprint({own.name, kColumnsAddress, kColumnsAddress + 1, true});
  if (!own.tmem.empty()) trace_.Conflicts(own.tmem.back().step);
  own.tmem.push_back({trace_.now(), role, number});
  const Cta* peer = PeerOf(warp.cta, inst);
  if (!peer) return;
  const CtaState& other = ctas_.at(peer);
  trace_.AddToFootprint({other.name, kColumnsAddress, kColumnsAddress + 1, true});
  if (role == Role::kTensorAlloc && warp.cta.rank % 2 == 0) NoteRemoteStep(*peer, warp);
  for (const CtaState::TmemUse& use : other.tmem) {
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
    trace_.AddToFootprint({cta.name, kPermitAddress, kPermitAddress + 1, true});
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
  const KernelFacts& facts = state.grid.facts;
  const Inst& inst = facts.kernel.code[pc];
  tree_.running = &inst;
  if (state.grid.elected_code)
    Elections::OnStep(state.profile, *state.grid.elected_code, warp, lanes, pc);
  if (tickets_.any()) tickets_.OnStep(state.tickets, facts, warp, lanes, inst);
  if (state.unwritten.Step(facts, warp, lanes, inst))
    AddGap(inst,
           "uses an undefined value, from an unwritten register or a shuffle with an absent lane");
  if (inst.guarded) lanes &= warp.Pred(inst.guard);
  if (!lanes) return;
  if (state.marked & lanes && (inst.synchronizes || facts.ReachOf(inst) != Reach::kThread))
    state.marked &= ~lanes;
  if (state.polling & lanes || state.repetition.active() || state.cta.repetition.active()) {
    NoteEffect(state, lanes, facts.ReachOf(inst));
  }
  if (inst.traits.role == Role::kReadClock && !facts.clock_only_delays) {
    AddGap(inst, "reads a clock, and timings are not searched");
  } else if (inst.traits.role == Role::kActiveMask) {
    AddGap(inst, "depends on which lanes have converged, which is not searched");
  }
}

void Threads::OnRendezvous(const Warp& warp, Mask members, const Parties& parties) {
  WarpState& state = StateOf(warp);
  for (int lane : Lanes(members)) state.threads[lane].loaded_as_one = nullptr;
  if (state.grid.elected_code) elections_.OnRendezvous(state.profile, parties);
  if (parties.begin()->inst->traits.shuffles) {
    tickets_.OnShuffle(state.tickets, warp, parties);
    state.unwritten.Shuffle(warp, parties);
  }
  VisitWarp(state, parties);
  stepping_ ? Follow(warp, members & warp.live, {}) : MergeViews(state, members);
}

void Threads::OnRegistersTaken(const Warp& warp, int32_t count) {
  if (!stepping_)
    return AddGap(*tree_.running, "competes for registers, in orders that are not searched");
  if (count < 0) trace_.AddHiddenEdge(stepping_->view);
  pools_.Take(StateOf(warp).cta.name, count, *tree_.running);
}

void Threads::OnWake(const Warp& warp, Mask lanes) {
  if (stepping_ && wakes_in_order_) Follow(warp, lanes, {});
}

// An attempt that fails acquires less, so it may race where the one that passes does not.
void Threads::OnAcquireOrdersItself() {
  if (stepping_ && stepping_->warp && stepping_->warp->threads[stepping_->lane].test)
    tree_.Withdraw(kPollsBlock);
}

// The read is excused only because the stores are in no order, so more order could make it race.
void Threads::OnFollowsOneOfEqualStores() {
  elections_.TryAllLanes();
  tree_.Withdraw(kLessOrderRacesMore);
  read_is_excused_ = true;
  CheckEqualStores();
}

void Threads::OnEqualStoresPartlyInOrder() {
  partly_ordered_store_ = tree_.running;
  CheckEqualStores();
}

// Had such a store run before the one with which it races, it would have replaced the one that it
// follows, and a read would have lost its excuse. Plain stores are not searched in both orders.
void Threads::CheckEqualStores() {
  if (!read_is_excused_ || !partly_ordered_store_) return;
  AddGap(
      *partly_ordered_store_,
      "is one of several stores of one value beside a racing read, whose orders are not searched");
}

void Threads::OnOrderedByCommutingWrite(const Ref& ref) {
  locations_.WithdrawBatches(PlaceOf(ref, 1));
}

// The race detector reports a read of any other memory that nothing has written.
void Threads::OnLocalAccess(const AccessEvent& event) {
  const Agent& agent = event.agent;
  std::vector<bool>& written = StateOf(agent.warp).written;
  written.resize(agent.warp.local_bytes() * kWarpSize);
  const auto first = written.begin() + (event.ref.storage() - agent.warp.Local(0));
  if (event.kind != AccessKind::kRead) {
    std::fill_n(first, event.size, true);
  } else if (std::none_of(first, first + event.size, std::identity())) {
    AddGap(agent.inst,
           "reads local memory that nothing has written, whose values are not searched");
  }
}

void Threads::OnWeakAccess(const AccessEvent& event) {
  const Agent& agent = event.agent;
  const Ref& ref = event.ref;
  WarpState& state = StateOf(agent.warp);
  if (event.Changes()) NoteEffect(state, Bit(agent.lane), Reach::kMachine);
  if (ref.space == Space::kLocal) return OnLocalAccess(event);
  if (ref.space == Space::kShared)
    tickets_.OnSharedAccess(agent.inst, *ref.cta, ref.address, event.size);
}

void Threads::OnAccess(const AccessEvent& event) {
  const Agent& agent = event.agent;
  const Ref& ref = event.ref;
  if (has_polled_bytes_ && ref.space == Space::kShared) CheckPolledBytes(event);
  if (event.order.sem == Sem::kWeak ||
      (ref.space != Space::kGlobal && ref.space != Space::kShared)) {
    const WarpState& state = StateOf(agent.warp);
    const bool polls = state.polling || state.repetition.active() || state.cta.repetition.active();
    if (polls || tickets_.any() || ref.space == Space::kLocal) {
      event.ForEachLane([&](const AccessEvent& lane) { OnWeakAccess(lane); });
    }
    if (ref.space == Space::kShared && ref.cta != &agent.warp.cta && !agent.op && !stepping_)
      MarkRemoteAccess(event);
    return;
  }
  if (ref.cta) tickets_.OnSharedAccess(agent.inst, *ref.cta, ref.address, event.size);
  if (!stepping_ || stepping_->op != agent.op) {
    return AddGap(agent.inst, "makes a strong access whose order is not searched");
  }
  if (event.kind != AccessKind::kRead &&
      StateOf(agent.warp).threads[agent.lane].loaded_as_one == ref.storage()) {
    tree_.Withdraw(kWarpsLoadAsOne);
  }
  if (ref.cta) NoteRemoteStep(*ref.cta, agent.warp);
  locations_.OnAccess(PlaceOf(ref, event.size), event);
}

void Threads::OnFence(const FenceEvent& event) {
  if (event.kind == FenceKind::kGridDependency) {
    Grid* primary = grids_.Find(event.warp.cta.launch.primary);
    if (primary) Follow(event.warp, event.lanes, primary->end.Get());
  } else if (event.kind == FenceKind::kLaunchDependents) {
    WarpState& state = StateOf(event.warp);
    for (int lane : Lanes(event.lanes))
      state.grid.triggers.Add(trace_, state.threads[lane].actor.view);
  } else if (event.order.sem == Sem::kSeqCst) {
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
      return AddGap(event.inst, "arrives in an order that is not searched");
    }
    const std::vector<Step> arrivals = barriers_.CompleteNamed(cta.name, event.id);
    VisitCta(event.warp.cta, arrivals.size());
    FinishBroadcast(event.warp.cta, arrivals.size());
    cta.round = trace_.UnionOf(arrivals);
    if (event.counts_exits) trace_.Join(cta.round, cta.exited.Get());
  } else if (event.kind == BarrierEvent::kCluster) {
    ClusterState& cluster = clusters_.at(&event.warp.cta.cluster);
    if (event.step == BarrierEvent::kResume) {
      return Follow(event.warp, event.lanes, cluster.rounds[event.round]);
    }
    if (event.step == BarrierEvent::kArrive) {
      state.cluster_arrived |= event.lanes;
      for (int lane : Lanes(event.lanes))
        cluster.arrived.Add(trace_, state.threads[lane].actor.view);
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
    return AddGap(agent.inst, "uses an mbarrier in an order that is not searched");
  }
  NoteRemoteStep(*event.ref.cta, agent.warp);
  const PollTest* test = agent.op ? nullptr : StateOf(agent.warp).threads[agent.lane].test.get();
  barriers_.OnMBarrier(ctas_.at(event.ref.cta).name, event, test);
}

// An operation that makes only weak accesses is no step, and completes as late as it can.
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
    AddGap(op.inst, "raises a pending count, in an order that is not searched");
  }
  WarpState& state = StateOf(op.warp);
  Trace::Union issuers;
  for (int lane : Lanes(op.lanes)) issuers.Add(trace_, state.threads[lane].actor.view);
  Thread& first = state.threads[FirstLane(op.lanes)];
  const View view = issuers.Get();
  const bool in_order = CompletesBefore(op, op);
  std::vector<const Actor*> parts;
  for (int part : Lanes(op.parts)) {
    const Name name = Mix(first.actor.name, first.issues++) | Name{1} << 63;
    Actor& actor = NewActor(name, first.actor.cluster, Actor::kAsync, view);
    actor.op = &op;
    actor.lane = part;
    if (in_order) actor.after = first.in_order[op.kind];
    parts.push_back(pending_.emplace_back(&actor));
    for (int lane : Lanes(op.kind <= AsyncKind::kWgmma ? op.lanes : 0))
      state.threads[lane].issued.push_back({&actor, op.kind});
  }
  for (int lane : Lanes(in_order ? op.lanes : 0)) state.threads[lane].in_order[op.kind] = parts;
}

void Threads::OnAsyncComplete(const AsyncOp& op) {
  if (!Schedules(op) || (stepping_ && stepping_->op == &op)) return;
  AddGap(op.inst, "completes in an order that is not searched");
  std::erase_if(pending_, [&](Actor* actor) { return actor->done = actor->op == &op; });
}

void Threads::OnGroup(const GroupEvent& event) {
  WarpState& state = StateOf(event.warp);
  // A wait for a wgmma group ends only once each warp of the warpgroup has committed it.
  if (event.work == AsyncKind::kWgmma && event.kind == GroupEvent::kCommit) {
    MergeViews(state, event.lanes);
    state.wgmma_commits.push_back(state.threads[0].actor.view);
  } else if (event.work == AsyncKind::kWgmma) {
    const std::vector<View>& commits = StateOf(event.issuer).wgmma_commits;
    if (event.keep < commits.size()) Follow(event.warp, event.lanes, commits.rbegin()[event.keep]);
  }
  for (int lane : Lanes(event.lanes)) {
    Thread& thread = state.threads[lane];
    for (Thread::Issued& issued : thread.issued) {
      issued.commits += issued.kind == event.work && event.kind == GroupEvent::kCommit;
    }
    if (event.kind != GroupEvent::kWait) continue;
    std::erase_if(thread.issued, [&](const Thread::Issued& issued) {
      const bool covered = issued.kind == event.work && issued.commits > event.keep;
      if (covered) trace_.Join(thread.actor.view, issued.actor->view.step);
      return covered;
    });
  }
}

void Threads::OnThreadExit(Warp& warp, Mask lanes, const Inst&) {
  WarpState& state = StateOf(warp);
  CtaState& cta = ctas_.at(&warp.cta);
  ClusterState& cluster = clusters_.at(&warp.cta.cluster);
  cta.signalled = warp.cta.released_dependents;
  for (int lane : Lanes(lanes)) {
    Actor& actor = state.threads[lane].actor;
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
  for (Step step : state.remote_steps) {
    if (!trace_.Knows(exited, step)) trace_.Reverse(step, exited, {});
  }
  for (Step mark : state.remote_marks) {
    if (trace_.Knows(exited, mark)) continue;
    AddGap(*trace_.InstOf(mark),
           "may reach another block after that has exited. That is not searched: let the block "
           "wait for every lane that accesses it");
  }
  tree_.Wake({state.name, 0, UINT64_MAX, true});
  if (!state.signalled) grids_.Of(cta.launch).released.Add(trace_, exited);
}

}  // namespace sim::search
