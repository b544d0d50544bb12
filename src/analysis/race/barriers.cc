#include "analysis/race/barriers.h"

#include <algorithm>

namespace sim::race {
namespace {

constexpr Rule kArrivedTwice{
    "named-barrier-double-arrival", Severity::kError,
    "Before a warp arrives again, let it wait for a sign that the last round has ended."};

constexpr uint32_t kClusterBarrier = ~uint32_t{0};

void CheckRound(World& world, const BarrierEvent& event, const Source& source,
                const BarrierState& state) {
  for (const Mark& other : state.previously) {
    if (source.Follows(other)) continue;
    if (!world.Fresh(kArrivedTwice, event.inst)) return;
    return world.Report(
        kArrivedTwice, event.inst,
        Str(world.Name(source.Now()), " arrives on barrier ", event.id, " again, in no order with ",
            world.Cite(other), " in the round before: the warp can be counted twice in one round"));
  }
}

// A barrier for all threads also waits for those that exit.
void CountExited(CtaState& cta, Gate& gate) {
  for (auto& warp : cta.warps) {
    if (!warp->exited) continue;
    Stamp stamp = warp->Tick();
    warp->Publish(warp->exited, stamp, gate.near);
    warp->Publish(stamp, gate.flow);
  }
}

uint32_t LiveThreads(const Cta& cta) {
  uint32_t threads = 0;
  for (auto& warp : cta.warps) threads += std::popcount(warp->live);
  return threads;
}

}  // namespace

bool Arrive(const WarpState& warp, Mask lanes, Stamp stamp, Order order, Scope distance,
            Knowledge& into) {
  if (Releases(order.sem) && order.scope >= distance) {
    warp.Publish(lanes, stamp, into);
    return true;
  }
  bool released = false;
  for (const View& view : warp.views) {
    Offers offers = view.lanes & lanes ? view.Release({}, 0) : Offers{};
    if (!offers || !(*offers)[distance]) continue;
    const Offer& offer = (*offers)[distance];
    into.Join(offer.knowledge);
    into.known.Raise({stamp.actor, offer.time}, view.lanes & lanes);
    released = true;
  }
  return released;
}

void Depart(WarpState& warp, Mask lanes, const Inst& inst, Order order, const Gate& gate) {
  warp.flow.Join(gate.flow);
  auto take = [&](const Knowledge& knowledge, Scope distance) {
    if (knowledge == Knowledge{}) return;
    if (Acquires(order.sem) && order.scope >= distance) return warp.Learn(lanes, knowledge);
    warp.seen[distance].Join(knowledge);
    warp.seen_by = &inst;
  };
  take(gate.near, Scope::kCta);
  take(gate.far, Scope::kCluster);
}

void OnBarrier(World& world, const BarrierEvent& event) {
  WarpState& warp = world.Of(event.warp);
  if (event.kind == BarrierEvent::kWarp) return warp.Synchronize(event.lanes);
  Cluster& cluster = event.warp.cta.cluster;
  bool whole_cluster = event.kind == BarrierEvent::kCluster;
  BarrierState& state = whole_cluster ? world.Of(*cluster.ctas[0]).barriers[kClusterBarrier]
                                      : warp.cta.barriers[event.id];
  uint32_t warp_bit = Bit(event.warp.index);
  constexpr Order kFull{Sem::kAcqRel, Scope::kCluster};
  switch (event.step) {
    case BarrierEvent::kArrive: {
      if (!whole_cluster) {
        Agent agent{event.warp, FirstLane(event.lanes), event.inst};
        Source source{agent, warp, nullptr};
        if (state.unwaited & warp_bit) CheckRound(world, event, source, state);
        state.unwaited |= warp_bit;
        state.arrivals.push_back(source.Now());
        state.threads += std::popcount(event.lanes);
        if (std::exchange(warp.seen_is_news, false)) {
          for (Scope distance : kScopes) warp.cta.relayed[distance].Join(warp.seen[distance]);
        }
      }
      Stamp stamp = warp.Tick();
      bool relaxed = whole_cluster && event.order.sem == Sem::kRelaxed;
      if (!Arrive(warp, event.lanes, stamp, relaxed ? event.order : kFull, Scope::kCluster,
                  state.open.near)) {
        for (auto& cta : cluster.ctas) world.Of(*cta).weak_link = {&event.inst, Scope::kCluster};
      }
      return warp.Publish(stamp, state.open.flow);
    }
    case BarrierEvent::kComplete:
      if (whole_cluster) {
        for (auto& cta : cluster.ctas) CountExited(world.Of(*cta), state.open);
      } else if (state.threads >= LiveThreads(event.warp.cta)) {
        CountExited(warp.cta, state.open);
      }
      state.passed = std::exchange(state.open, {});
      state.previously.swap(state.arrivals);
      state.arrivals.clear();
      state.threads = 0;
      return;
    case BarrierEvent::kResume:
      state.unwaited &= ~warp_bit;
      return Depart(warp, event.lanes, event.inst, kFull, state.passed);
  }
}

}  // namespace sim::race
