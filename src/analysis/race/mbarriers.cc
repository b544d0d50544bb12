#include <algorithm>

#include "analysis/race/barriers.h"

namespace sim::race {
namespace {

constexpr Rule kInitRace{"mbarrier-init-race", Severity::kError,
                         "Put a barrier between mbarrier.init and the first use: a cluster "
                         "barrier, if other CTAs use it."};
constexpr Rule kInitFence{
    "mbarrier-init-fence", Severity::kWarning,
    "Put fence.mbarrier_init after the init, or arrive on the cluster barrier with .release."};
constexpr Rule kWarpSurplus{
    "mbarrier-surplus-arrival", Severity::kError,
    "Arrive from one elected thread, or count every thread in mbarrier.init."};
constexpr Rule kSurplus{"mbarrier-surplus-arrival", Severity::kError,
                        "Match the count and the expected bytes to the arrivals, and start a phase "
                        "only after the last has been waited for."};
constexpr const char* kPhaseFix =
    "Let the producer wait until every waiter has seen a phase, and let waiters skip none.";
constexpr Rule kLapped{"mbarrier-missed-phase", Severity::kError, kPhaseFix};
constexpr Rule kAmbiguous{"mbarrier-missed-phase", Severity::kError, kPhaseFix};
constexpr Rule kUnwaited{"mbarrier-missed-phase", Severity::kWarning, kPhaseFix};

}  // namespace

void MBarriers::OnEvent(const MBarrierEvent& event) {
  Source source = world_.Of(event.agent);
  CtaState& owner = world_.Of(*event.ref.cta);
  MBarrierState& state = owner.mbarriers[event.ref.address];
  switch (event.kind) {
    case MBarrierEvent::kInit:
      Close();
      state = {};
      state.init = source.Now();
      return;
    case MBarrierEvent::kInvalidate:
      Close();
      owner.mbarriers.erase(event.ref.address);
      return;
    case MBarrierEvent::kPhaseComplete:
      return CompletePhase(event, state);
    case MBarrierEvent::kWaitFailed:
    case MBarrierEvent::kWaitPassed:
      Close();
      CheckInit(event, source, state);
      state.used = true;
      ReportStrays(event, state);
      if (event.kind == MBarrierEvent::kWaitPassed) Pass(event, source, state);
      return;
    case MBarrierEvent::kExpectTx:
    case MBarrierEvent::kArrive:
    case MBarrierEvent::kCompleteTx:
      CheckInit(event, source, state);
      if (event.kind == MBarrierEvent::kExpectTx) {
        // The arrival that it may be a part of stands for it.
        if (event.agent.inst.traits.arrives) return;
        return world_.Visit(source, source.Now().stamp, owner);
      }
      Signal(event, source, state);
      world_.Visit(source, state.latest.stamp, owner);
  }
}

void MBarriers::OnInitFence(const FenceEvent& event) {
  WarpState& warp = world_.Of(event.warp);
  for (auto& [address, state] : warp.cta.mbarriers) {
    state.init_fenced |=
        state.init.stamp.actor == warp.actor() && event.lanes & Bit(state.init.lane);
  }
}

void MBarriers::CheckInit(const MBarrierEvent& event, const Source& source,
                          const MBarrierState& state) {
  const Mark& init = state.init;
  if (!init) return;
  bool executed = source.flow().executed.Has(init.stamp);
  if (executed && state.init_fenced) return;
  Mask strangers = event.lanes ? event.lanes : Bit(event.agent.lane);
  if (init.stamp.actor == source.warp.actor()) strangers &= ~Bit(init.lane);
  if (source.op) {
    if (source.op->knowledge.known.Lanes(init.stamp) & Bit(init.lane)) return;
  } else {
    for (const View& view : source.warp.views) {
      if (view.knowledge.known.Lanes(init.stamp) & Bit(init.lane)) strangers &= ~view.lanes;
    }
  }
  const Rule& rule = executed ? kInitFence : kInitRace;
  if (!strangers || !world_.Fresh(rule, event.agent.inst)) return;
  Mark use = source.Now();
  use.lane = FirstLane(strangers);
  world_.Report(
      rule, *use.inst,
      Str(world_.Name(use), " uses ", Describe(event.ref), ", which ", world_.Cite(init),
          " initializes: ",
          executed ? "only relaxed signals lie between them" : "no barrier lies between them"));
}

void MBarriers::Signal(const MBarrierEvent& event, const Source& source, MBarrierState& state) {
  if (state.closers[0] && !source.Follows(state.closers[0])) {
    if (!state.strays.first) state.strays = {source.Now(), state.closers[0]};
    if (state.used) ReportStrays(event, state);
  }
  if (!source.op) return ArriveThread(event, source, state);

  // Asynchronous work releases its own accesses. Only a commit also releases its thread's past.
  const OpState& op = *source.op;
  Mask lanes = op.strand == Strand::kAlone ? kAllLanes : Bit(event.agent.lane);
  state.latest = source.Now();
  if (op.strand == Strand::kTensor) {
    state.open.near.Join(op.knowledge);
    state.open.near.known.Raise({source.warp.actor(), op.stamp.time}, lanes);
  }
  state.open.near.known.Raise(op.stamp, lanes);
  state.open.flow.Join(op.flow);
  state.open.flow.executed.Raise({source.warp.actor(), op.stamp.time});
  state.open.flow.executed.Raise(op.stamp, lanes);
}

void MBarriers::ArriveThread(const MBarrierEvent& event, const Source& source,
                             MBarrierState& state) {
  WarpState& warp = source.warp;
  const Inst& inst = event.agent.inst;
  Mask lane = Bit(event.agent.lane);
  bool remote = event.ref.cta != &event.agent.warp.cta;
  Scope distance = remote ? Scope::kCluster : Scope::kCta;
  Knowledge& into = remote ? state.open.far : state.open.near;
  bool continues = burst_.warp == &warp && burst_.inst == &inst && burst_.barrier == &state &&
                   burst_.lanes < lane;
  if (!continues) {
    state.latest = source.Now();
    burst_ = {&warp, &inst, &state, 0, event.barrier.phase, warp.Tick()};
    warp.Publish(burst_.stamp, state.open.flow);
  } else if (burst_.phase != event.barrier.phase && world_.Fresh(kWarpSurplus, inst)) {
    world_.Report(kWarpSurplus, inst,
                  Str(world_.Name(source.Now()), " arrives on ", Describe(event.ref),
                      " after lanes ", LaneList(burst_.lanes),
                      " of the same instruction completed its phase: the barrier expects ",
                      event.barrier.expected));
  }
  const View& view = warp.ViewOf(event.agent.lane);
  bool joined = burst_.lanes & view.lanes;
  burst_.lanes |= lane;
  if (joined && Releases(event.order.sem) && event.order.scope >= distance) {
    return into.known.Raise(burst_.stamp, lane);
  }
  if (Arrive(warp, lane, burst_.stamp, event.order, distance, into) && !remote) return;
  if (joined) return;
  // What a proxy fence has handed to the async proxy needs no scope.
  state.open.near.JoinProxied(view.knowledge);
  if (!Releases(event.order.sem) || event.order.scope < distance) {
    world_.Of(*event.ref.cta).weak_link = {&inst, distance, Releases(event.order.sem)};
  }
}

void MBarriers::ReportStrays(const MBarrierEvent& event, MBarrierState& state) {
  if (!state.strays.first) return;
  auto [signal, closer] = std::exchange(state.strays, {});
  if (!world_.Fresh(kSurplus, *signal.inst)) return;
  world_.Report(kSurplus, *signal.inst,
                Str(world_.Name(signal), " signals ", Describe(event.ref), ", which expects ",
                    event.barrier.expected, " per phase, in no order with ", world_.Cite(closer),
                    ", which completed the phase before: either can count toward either phase"));
}

void MBarriers::CompletePhase(const MBarrierEvent& event, MBarrierState& state) {
  for (const Mark& waiter : state.waiters) {
    if (state.open.flow.MayFollow(waiter.stamp) || !world_.Fresh(kLapped, *waiter.inst)) continue;
    world_.Report(
        kLapped, *waiter.inst,
        Str(world_.Name(waiter), " waits on ", Describe(event.ref), ", and ",
            world_.Cite(state.latest),
            " completes the next phase in no order with that wait: the waiter can be lapped"));
  }
  state.waiters.clear();
  state.closers = {state.latest, state.closers[0]};
  state.passed = state.open;
}

void MBarriers::Pass(const MBarrierEvent& event, const Source& source, MBarrierState& state) {
  const Inst& inst = event.agent.inst;
  uint64_t phases = event.barrier.phase;
  if (const Mark& skipped = state.closers[1]) {
    bool ambiguous = !source.Follows(skipped) && !source.Follows(state.closers[0]);
    const Rule& rule = ambiguous ? kAmbiguous : kUnwaited;
    if ((ambiguous || state.awaited + 1 < phases) && world_.Fresh(rule, inst)) {
      world_.Report(
          rule, inst,
          Str(world_.Name(source.Now()), " passes phase ", phases - 1, " of ", Describe(event.ref),
              ", but ", ambiguous ? "this warp never saw phase " : "no wait saw phase ", phases - 2,
              ", which ", world_.Cite(skipped),
              " completed: a parity cannot tell phases two apart"));
    }
  }
  state.awaited = phases;
  Mark now = source.Now();
  std::erase_if(state.waiters, [&](const Mark& old) { return old.stamp.actor == now.stamp.actor; });
  state.waiters.push_back(std::move(now));
  Depart(source.warp, event.lanes, inst, event.order, state.passed);
}

}  // namespace sim::race
