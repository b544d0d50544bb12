// The edges that barriers make, and the ways to misuse them that need not show in this schedule.
#pragma once

#include "analysis/race/world.h"

namespace sim::race {

void OnBarrier(World& world, const BarrierEvent& event);

// An arrival by `lanes` in phase `phase` of an mbarrier or a cluster barrier, for waiters that are
// from `nearest` to `farthest` away.
void Arrive(World& world, const Source& source, Mask lanes, Order order, SplitBarrier& barrier,
            uint32_t phase, Scope nearest, Scope farthest);
// A wait that has seen phase `phase` complete.
void CompleteWait(World& world, const Source& source, Mask lanes, Order order,
                  const SplitBarrier& barrier, uint32_t phase);

}  // namespace sim::race
