#include "analysis/race/sync/barriers.h"

#include <algorithm>

namespace sim::race {
namespace {

constexpr Rule kArrivedTwice{"named-barrier-double-arrival"};

EdgeEnd MakeEnd(EdgeEnd::Kind kind, const WarpState& warp, const Inst& inst, Mask lanes,
                uint64_t object, uint32_t first, uint32_t last) {
  return {kind, &inst, warp.block, warp.index, lanes, warp.time, object, first, last};
}

// ISA 8.9.4: a CTA's or a warp's barrier synchronizes with no need of a release or an acquire.
void LogFullBarrier(World& world, EdgeEnd::Kind kind, const WarpState& warp, const Inst& inst,
                    Mask lanes, uint64_t object, uint32_t round) {
  EdgeEnd end = MakeEnd(kind, warp, inst, lanes, object, round, round);
  end.acquires = Scope::kCta;
  end.releases[Scope::kCta] = end.time;
  world.edges.Add(std::move(end));
}

// A barrier with no count also waits for threads to exit. An exit orders no memory, so the past of
// those threads goes into the clock of that idiom alone.
void AddExited(WarpState& warp, Clocks& clocks, ExecutionOrder& execution) {
  if (!warp.exited) return;
  const Epoch epoch = warp.Tick();
  Past past;
  warp.Publish(warp.exited, epoch, past);
  clocks.Join(past.clocks.Through(kViaExit));
  warp.Publish(epoch, execution);
}

// A warp may arrive again before it waits, if the arrival cannot count toward the round before.
void CheckRepeatedArrival(World& world, const BarrierEvent& event, const Source& source,
                          const BarrierState& state) {
  for (const Event& other : state.previous_arrivals) {
    if (world.Follows(source, other)) continue;
    if (!world.Fresh(kArrivedTwice, event.inst)) return;
    return world.Report(kArrivedTwice, source.Now(),
                        {{"id", event.id}, {"other", world.Cite(other)}});
  }
}

void SynchronizeWarp(World& world, const BarrierEvent& event, const Source& source) {
  const uint64_t object = ++world.last_id;
  LogFullBarrier(world, EdgeEnd::kSignal, source.warp, event.inst, event.lanes, object, 0);
  Past past;
  source.warp.Publish(event.lanes, source.warp.Tick(), past);
  source.warp.LeaveBarrier(event.lanes, past);
  LogFullBarrier(world, EdgeEnd::kWait, source.warp, event.inst, event.lanes, object, 0);
}

void OnCtaBarrier(World& world, const BarrierEvent& event, const Source& source) {
  CtaState& cta = source.warp.cta;
  if (event.step == BarrierEvent::kComplete) return CompleteCtaBarrier(cta, CtaBarrierStep(event));
  const BarrierState& state = cta.barriers[event.id];
  if (event.step == BarrierEvent::kArrive &&
      (state.unwaited & Bit(event.warp.index) || state.previous_repeated)) {
    CheckRepeatedArrival(world, event, source, state);
  }
  PassCtaBarrier(world, source.warp, CtaBarrierStep(event));
}

void OnClusterBarrier(World& world, const BarrierEvent& event, const Source& source) {
  const auto& ctas = event.warp.cta.cluster.ctas;
  SplitBarrier& barrier = world.Of(*ctas[0]).cluster_barrier;
  if (!barrier.id) barrier.id = ++world.last_id;
  switch (event.step) {
    case BarrierEvent::kArrive:
      return Arrive(world, source, event.lanes, event.order, barrier, event.round, Scope::kCta,
                    Scope::kCluster);
    case BarrierEvent::kComplete:
      for (auto& cta : ctas) {
        for (auto& warp : cta->warps) {
          // A warp that still runs published its execution order when those lanes exited.
          ExecutionOrder unused;
          AddExited(*world.Of(*cta).warps[warp->index], barrier.open.unreleased,
                    warp->live ? unused : barrier.open.sequence.Mutable().execution);
        }
      }
      barrier.completed = std::exchange(barrier.open, {});
      return;
    case BarrierEvent::kResume:
      return CompleteWait(world, source, event.lanes, event.order, barrier, event.round);
  }
}

}  // namespace

void PassCtaBarrier(World& world, WarpState& warp, const CtaBarrierStep& step) {
  BarrierState& state = warp.cta.barriers[step.id];
  if (!state.id) state.id = ++world.last_id;
  if (step.step == BarrierEvent::kResume) {
    state.unwaited &= ~Bit(warp.index);
    warp.LeaveBarrier(step.lanes, state.completed);
    warp.execution.Join(state.completed_execution);
    return LogFullBarrier(world, EdgeEnd::kWait, warp, *step.inst, step.lanes, state.id,
                          step.round);
  }
  LogFullBarrier(world, EdgeEnd::kSignal, warp, *step.inst, step.lanes, state.id, step.round);
  const Epoch epoch = warp.Tick();
  state.repeated |= (state.lanes[warp.index] & step.lanes) != 0;
  state.lanes[warp.index] |= step.lanes;
  state.unwaited |= Bit(warp.index);
  state.arrivals.push_back({epoch, warp.block, step.inst, warp.index, FirstLane(step.lanes)});
  warp.Publish(step.lanes, epoch, state.arrived);
  warp.Publish(epoch, state.executed);
  AddExited(warp, state.arrived.clocks, state.executed);
}

void CompleteCtaBarrier(CtaState& cta, const CtaBarrierStep& step) {
  BarrierState& state = cta.barriers[step.id];
  for (auto& warp : cta.warps) {
    if (step.counts_exits && warp->exited) AddExited(*warp, state.arrived.clocks, state.executed);
  }
  state.completed = std::exchange(state.arrived, {});
  state.completed_execution = std::exchange(state.executed, {});
  state.previous_arrivals.swap(state.arrivals);
  state.arrivals.clear();
  state.previous_repeated = std::exchange(state.repeated, false);
  state.lanes = {};
}

void Arrive(World& world, const Source& source, Mask lanes, Order order, SplitBarrier& barrier,
            uint32_t phase, Scope nearest, Scope farthest) {
  WarpState& warp = source.warp;
  EdgeEnd end = MakeEnd(EdgeEnd::kSignal, warp, source.agent.inst, lanes, barrier.id, phase, phase);
  const Epoch epoch = warp.Tick();
  for (const LaneGroup& group : warp.groups) {
    if (!(end.lanes = group.lanes & lanes)) continue;
    const Release release = warp.MakeRelease(group, order, epoch);
    release.AddTo(barrier.open.sequence.Mutable(), end.lanes, nearest, farthest);
    end.releases = ReleaseTimes(release.patterns);
    world.edges.Add(end);
    if (Releases(order.sem) && order.scope >= farthest) continue;
    Clocks clocks;
    group.past.Publish(end.lanes, clocks, epoch.time);
    barrier.open.unreleased.Join(clocks.Through(kViaUnscopedArrival));
  }
}

void CompleteWait(World& world, const Source& source, Mask lanes, Order order,
                  const SplitBarrier& barrier, uint32_t phase) {
  const Phase& completed = barrier.completed;
  if (!completed.sequence) return;
  WarpState& warp = source.warp;
  warp.Acquire({&source.agent.inst, lanes, order, completed.sequence});
  warp.Update(lanes,
              [&](LaneGroup& group) { group.past.common.clocks.Join(completed.unreleased); });
  warp.Coalesce();
  EdgeEnd end = MakeEnd(EdgeEnd::kWait, warp, source.agent.inst, lanes, barrier.id, 0, phase);
  if (Acquires(order.sem)) end.acquires = order.scope;
  world.edges.Add(std::move(end));
}

void OnBarrier(World& world, const BarrierEvent& event) {
  const Agent agent{event.warp, event.lanes ? FirstLane(event.lanes) : 0, event.inst};
  const Source source{agent, world.Of(event.warp), nullptr};
  if (event.kind == BarrierEvent::kWarp) return SynchronizeWarp(world, event, source);
  if (event.kind == BarrierEvent::kCta) return OnCtaBarrier(world, event, source);
  OnClusterBarrier(world, event, source);
}

}  // namespace sim::race
