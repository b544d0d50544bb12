// Turns a hazard into a finding: its rule, what is missing, and how to add it.
#pragma once

#include "analysis/race/world.h"

namespace sim::race {

// Two accesses, and where they meet.
struct Conflict {
  Hazard hazard;
  const Record& earlier;
  Mask earlier_lanes;
  int lane;
  Ref ref;
};
void Report(World& world, const Conflict& conflict, const Current& now);

// Why `lanes` of `earlier` do not precede `lane` of `now`.
struct Explanation {
  const Rule* rule;
  std::string why;
};
Explanation ExplainChain(World& world, const Record& earlier, Mask lanes, const Current& now,
                         int lane);

}  // namespace sim::race
