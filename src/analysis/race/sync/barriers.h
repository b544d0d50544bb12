// The edges that barriers make, and the ways to misuse them that need not show in this schedule.
#pragma once

#include "analysis/race/world.h"

namespace sim::race {

void OnBarrier(World& world, const BarrierEvent& event);

// An event of a CTA's barrier, in a form that outlives its warp.
struct CtaBarrierStep {
  explicit CtaBarrierStep(const BarrierEvent& event)
      : inst(&event.inst),
        lanes(event.lanes),
        round(event.round),
        id(event.id),
        step(event.step),
        counts_exits(event.counts_exits) {}

  const Inst* inst;
  Mask lanes;
  uint32_t round;
  uint8_t id;
  BarrierEvent::Step step;
  bool counts_exits;
};
// `warp` arrives, or resumes.
void PassCtaBarrier(World& world, WarpState& warp, const CtaBarrierStep& step);
void CompleteCtaBarrier(CtaState& cta, const CtaBarrierStep& step);

// An arrival by `lanes` in phase `phase` of an mbarrier or a cluster barrier, for waiters that are
// from `nearest` to `farthest` away.
void Arrive(World& world, const Source& source, Mask lanes, Order order, SplitBarrier& barrier,
            uint32_t phase, Scope nearest, Scope farthest);
// A wait that has seen phase `phase` complete.
void CompleteWait(World& world, const Source& source, Mask lanes, Order order,
                  const SplitBarrier& barrier, uint32_t phase);

}  // namespace sim::race
