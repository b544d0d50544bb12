#include "analysis/race/sync/mbarriers.h"

#include <algorithm>

#include "analysis/race/sync/barriers.h"

namespace sim::race {
namespace {

constexpr Rule kInitRace{"mbarrier-init-race"};
constexpr Rule kInitFence{"mbarrier-init-fence"};
constexpr Rule kStillInUse{"data-race/mbarrier-in-use"};
constexpr Rule kReadsBarrier{"mbarrier-overwritten/read"};
constexpr Rule kWarpSurplus{"mbarrier-surplus-arrival/one-instruction"};
constexpr Rule kSurplus{"mbarrier-surplus-arrival/either-phase"};
constexpr Rule kLapped{"mbarrier-missed-phase/lapped"};
constexpr Rule kSkippedPhase{"mbarrier-missed-phase/skipped"};
constexpr Rule kUnwaited{"mbarrier-missed-phase/unwaited", &idiom::kUnwaitedPhase};

constexpr uint64_t kBarrierBytes = 8;

void KeepLatestPerActor(std::vector<Event>& events, Event event) {
  const auto old =
      std::ranges::find(events, event.epoch.actor, [](const Event& e) { return e.epoch.actor; });
  if (old == events.end()) return events.push_back(std::move(event));
  *old = std::move(event);
}

}  // namespace

void MBarriers::OnEvent(const MBarrierEvent& event) {
  CtaState& owner = world_.Of(*event.ref.cta);
  MBarrierState& state = owner.mbarriers[event.ref.address];
  if (event.kind == MBarrierEvent::kPhaseComplete) return CompletePhase(event, state);
  const bool continues = Continues(event, state);
  if (!continues) Close();
  LogStep(event, owner, state);
  // arrive.expect_tx sends an arrival next, which is checked for both.
  if (event.kind == MBarrierEvent::kExpectTx && event.agent.inst.traits.arrives) return;
  if (continues) return ContinueArrival(event, state);
  const Source source = world_.Of(event.agent);
  switch (event.kind) {
    case MBarrierEvent::kInit:
      CheckUsers(source, event.ref, state);
      state = {};
      state.id = ++world_.last_id;
      state.init = source.Now();
      owner.mbarriers_begin = std::min(owner.mbarriers_begin, event.ref.address);
      owner.mbarriers_end = std::max(owner.mbarriers_end, event.ref.address + kBarrierBytes);
      return;
    case MBarrierEvent::kInvalidate:
      CheckUsers(source, event.ref, state);
      owner.mbarriers.erase(event.ref.address);
      return;
    case MBarrierEvent::kWaitFailed:
    case MBarrierEvent::kWaitPassed:
      RecordUse(event, source, state);
      state.used = true;
      ReportAmbiguous(event, state);
      if (event.kind == MBarrierEvent::kWaitPassed) PassPhase(event, source, state);
      return;
    default:
      RecordUse(event, source, state);
      world_.AddRemoteAccess(source, source.Now().epoch, owner);
      if (event.kind != MBarrierEvent::kExpectTx) Signal(event, source, state);
  }
}

void MBarriers::LogStep(const MBarrierEvent& event, CtaState& owner, MBarrierState& state) {
  const Warp& warp = event.agent.warp;
  BarrierStep::Kind kind;
  switch (event.kind) {
      // clang-format off
    case MBarrierEvent::kArrive:     kind = BarrierStep::kArrive; break;
    case MBarrierEvent::kExpectTx:   kind = BarrierStep::kExpect; break;
    case MBarrierEvent::kCompleteTx: kind = BarrierStep::kBytes; break;
    case MBarrierEvent::kWaitPassed: kind = BarrierStep::kPassed; break;
      // clang-format on
    case MBarrierEvent::kWaitFailed:
      if (state.failed_warps & Bit(warp.index)) return;
      state.failed_warps |= Bit(warp.index);
      kind = BarrierStep::kFailed;
      break;
    default:
      return;
  }
  const Source source = world_.Of(event.agent);
  const uint32_t phase = event.barrier.phase;
  uint32_t ordered_phase = phase;
  for (const Event& completer : state.completers) {
    if (kind >= BarrierStep::kPassed || !completer || world_.Follows(source, completer)) break;
    --ordered_phase;
  }
  world_.causes.Add(
      owner.barrier_history,
      {kind, source.op != nullptr, uint8_t(warp.index), &*source.warp.block, &event.agent.inst,
       event.lanes, source.op ? source.op->epoch.time : source.warp.time, state.id,
       uint32_t(event.ref.address), event.barrier.expected, event.value, phase, ordered_phase});
}

void MBarriers::ReportPhaseError(const Rule& rule, const Event& at, Fields fields) {
  if (!rule.idiom) world_.causes.OnPhaseError(*at.block, at.warp);
  world_.Report(rule, at, std::move(fields));
}

void MBarriers::OnInitFence(const FenceEvent& event) {
  WarpState& warp = world_.Of(event.warp);
  for (auto& [address, state] : warp.cta.mbarriers) {
    state.init_fenced |=
        state.init.epoch.actor == warp.actor() && event.lanes & Bit(state.init.lane);
  }
}

void MBarriers::OnAccess(const AccessEvent& event, Mask lanes) {
  CtaState& owner = world_.Of(*event.ref.cta);
  if (owner.mbarriers.empty()) return;
  uint64_t begin = event.ref.address, end = begin + event.size;
  if (event.spread) {
    const auto [low, high] = event.spread->Hull(event.size);
    end = begin + high;
    begin += low;
  }
  if (begin >= owner.mbarriers_end || end <= owner.mbarriers_begin) return;
  const auto next = owner.mbarriers.lower_bound(begin & -kBarrierBytes);
  if (next == owner.mbarriers.end() || next->first >= end) return;
  for (int lane : Lanes(lanes)) {
    event.OfLane(lane, [&](const AccessEvent& one) { CheckAccess(one, owner); });
  }
}

// Any ordinary access to a live mbarrier is undefined. The machine sees a write only if the barrier
// is used again, and kernels do reuse the bytes of one that they have finished with.
void MBarriers::CheckAccess(const AccessEvent& event, CtaState& owner) {
  auto barrier = owner.mbarriers.lower_bound(event.ref.address & -kBarrierBytes);
  while (barrier != owner.mbarriers.end() && barrier->first < event.ref.address + event.size) {
    const auto op = event.agent.op ? world_.ops.find(event.agent.op) : world_.ops.end();
    const Source source{event.agent, *world_.Of(event.agent.warp.cta).warps[event.agent.warp.index],
                        op == world_.ops.end() ? nullptr : &op->second};
    const MBarrierState& state = barrier->second;
    if (event.kind != AccessKind::kRead) {
      CheckUsers(source, event.ref, state);
      barrier = owner.mbarriers.erase(barrier);
      continue;
    }
    if (state.init && world_.Fresh(kReadsBarrier, event.agent.inst)) {
      world_.Report(kReadsBarrier, source.Now(),
                    {{"place", Describe(event.ref)}, {"other", world_.Cite(state.init)}});
    }
    return;
  }
}

void MBarriers::CheckUsers(const Source& source, const Ref& ref, const MBarrierState& state) {
  for (const Event& use : state.users) {
    if (world_.Follows(source, use) || !world_.Fresh(kStillInUse, source.agent.inst)) continue;
    world_.Report(kStillInUse, source.Now(),
                  {{"place", Describe(ref)}, {"other", world_.Cite(use)}});
  }
}

void MBarriers::RecordUse(const MBarrierEvent& event, const Source& source, MBarrierState& state) {
  CheckInit(event, source, state);
  // The machine reports work that signals a barrier which is gone.
  if (!source.op) KeepLatestPerActor(state.users, source.Now());
}

void MBarriers::CheckInit(const MBarrierEvent& event, const Source& source,
                          const MBarrierState& state) {
  const Event& init = state.init;
  if (!init) return;
  Mask unordered = event.lanes, signalled = 0;
  if (init.epoch.actor == source.warp.actor()) unordered &= ~Bit(init.lane);
  for (const LaneGroup& group : source.op ? source.op->groups : source.warp.groups) {
    if (!(group.lanes & unordered)) continue;
    auto knows = [&](Relation relation) {
      return group.past.common.clocks[relation].Lanes(init.epoch) & Bit(init.lane);
    };
    if (std::ranges::any_of(
            std::array{kCausality, kOwnShared, kAnyShared, kViaExit, kViaRelayedFence}, knows)) {
      unordered &= ~group.lanes;
    } else if (knows(kViaUnscopedArrival)) {
      signalled |= group.lanes;
    }
  }
  if (state.init_fenced) unordered &= ~signalled;
  if (!unordered) return;
  const bool races = unordered & ~signalled;
  const Rule& rule = races ? kInitRace : kInitFence;
  if (!world_.Fresh(rule, event.agent.inst)) return;
  Event use = source.Now();
  use.lane = FirstLane(races ? unordered & ~signalled : unordered);
  world_.Report(rule, use, {{"place", Describe(event.ref)}, {"other", world_.Cite(init)}});
}

void MBarriers::Signal(const MBarrierEvent& event, const Source& source, MBarrierState& state) {
  if (state.completers[0] && !world_.Follows(source, state.completers[0])) {
    if (!state.ambiguous.first) state.ambiguous = {source.Now(), state.completers[0]};
    if (state.used) ReportAmbiguous(event, state);
  }
  state.latest = source.Now();
  if (source.op) return SignalFromWork(event, source, state);
  const Scope distance = event.ref.cta == &event.agent.warp.cta ? Scope::kCta : Scope::kCluster;
  arrival_ = {&event.agent.warp, &event.agent.inst,   &state,      distance,
              event.order,       event.barrier.phase, event.lanes, 0};
}

// Asynchronous work releases its own accesses (ISA 8.9.1.1), in the barrier's CTA. Only a commit
// also releases its thread's past.
void MBarriers::SignalFromWork(const MBarrierEvent& event, const Source& source,
                               MBarrierState& state) {
  OpState& op = *source.op;
  Mask lanes = event.lanes;
  if (op.strand == Strand::kIndependent) {
    // A multicast writes and signals its receivers in the same order.
    lanes = op.unsignalled ? Bit(FirstLane(op.unsignalled)) : kAllLanes;
    op.unsignalled &= ~lanes;
    if (event.agent.op->multicasts) world_.AddMulticastPart(source, FirstLane(lanes));
  }
  ReleaseSequence& sequence = state.open.sequence.Mutable();
  Past& released = sequence.released.At(world_.Of(*event.ref.cta).block, Scope::kCta);
  const uint32_t phase = event.barrier.phase;
  EdgeEnd end{EdgeEnd::kSignal,
              &event.agent.inst,
              source.warp.block,
              uint8_t(event.agent.warp.index),
              event.lanes,
              op.epoch.time,
              state.id,
              phase,
              phase};
  end.work = op.epoch;
  if (op.strand == Strand::kTensor) {
    op.GroupOf(event.agent.lane).past.Publish(event.lanes, released);
    end.releases.items.fill(op.epoch.time);
  }
  released.clocks[kCausality].Raise(op.epoch, lanes);
  sequence.execution.Join(op.execution);
  sequence.execution.executed.Raise({source.warp.actor(), op.epoch.time});
  sequence.execution.executed.Raise(op.epoch, lanes);
  world_.edges.Add(std::move(end));
}

bool MBarriers::Continues(const MBarrierEvent& event, const MBarrierState& state) const {
  return arrival_.warp == &event.agent.warp && arrival_.inst == &event.agent.inst &&
         !event.agent.op && arrival_.barrier == &state && arrival_.lanes < event.lanes;
}

void MBarriers::ContinueArrival(const MBarrierEvent& event, MBarrierState& state) {
  const Source source = world_.Of(event.agent);
  if (source.warp.groups.size() > 1 || state.init.epoch.actor == source.warp.actor())
    CheckInit(event, source, state);
  if (arrival_.phase != event.barrier.phase && world_.Fresh(kWarpSurplus, event.agent.inst)) {
    world_.Report(kWarpSurplus, source.Now(),
                  {{"place", Describe(event.ref)},
                   {"lanes", LaneList(arrival_.lanes)},
                   {"count", event.barrier.expected}});
  }
  arrival_.lanes |= event.lanes;
}

void MBarriers::ReleaseArrival() {
  const Mask lanes = arrival_.lanes & ~std::exchange(arrival_.released, arrival_.lanes);
  if (!lanes) return;
  const Agent agent{*arrival_.warp, FirstLane(lanes), *arrival_.inst};
  Arrive(world_, world_.Of(agent), lanes, arrival_.order, *arrival_.barrier, arrival_.phase,
         arrival_.distance, arrival_.distance);
}

void MBarriers::CloseArrival() {
  ReleaseArrival();
  arrival_ = {};
}

void MBarriers::ReportAmbiguous(const MBarrierEvent& event, MBarrierState& state) {
  if (!state.ambiguous.first) return;
  auto [signal, completer] = std::exchange(state.ambiguous, {});
  if (!world_.Fresh(kSurplus, *signal.inst)) return;
  ReportPhaseError(kSurplus, signal,
                   {{"place", Describe(event.ref)},
                    {"count", event.barrier.expected},
                    {"other", world_.Cite(completer)}});
}

void MBarriers::CompletePhase(const MBarrierEvent& event, MBarrierState& state) {
  if (arrival_.warp) ReleaseArrival();
  const ExecutionOrder& arrivals = state.open.sequence.Mutable().execution;
  for (const Event& waiter : state.waiters) {
    if (world_.MayFollow(arrivals, waiter.epoch) || !world_.Fresh(kLapped, *waiter.inst)) continue;
    ReportPhaseError(kLapped, waiter,
                     {{"place", Describe(event.ref)}, {"other", world_.Cite(state.latest)}});
  }
  state.waiters.clear();
  state.phase = event.barrier.phase;
  state.failed_warps = 0;
  state.completers = {state.latest, state.completers[0]};
  state.completed = state.open;
}

void MBarriers::PassPhase(const MBarrierEvent& event, const Source& source, MBarrierState& state) {
  const uint64_t phases = event.barrier.phase;
  if (const Event& skipped = state.completers[1]) {
    const bool ambiguous =
        !world_.Follows(source, skipped) && !world_.Follows(source, state.completers[0]);
    const Rule& rule = ambiguous ? kSkippedPhase : kUnwaited;
    if ((ambiguous || state.awaited + 1 < phases) && world_.Fresh(rule, event.agent.inst)) {
      ReportPhaseError(rule, source.Now(),
                       {{"place", Describe(event.ref)},
                        {"phase", phases - 1},
                        {"skipped", phases - 2},
                        {"other", world_.Cite(skipped)}});
    }
  }
  state.awaited = phases;
  KeepLatestPerActor(state.waiters, source.Now());
  CompleteWait(world_, source, event.lanes, event.order, state, phases - 1);
}

}  // namespace sim::race
