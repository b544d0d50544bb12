// A matrix descriptor must name the swizzle with which TMA wrote its tile. Shadow memory knows
// which write came last.
#pragma once

#include "analysis/race/world.h"

namespace sim::race {

void CheckSwizzle(World& world, const DescriptorEvent& event);

}  // namespace sim::race
