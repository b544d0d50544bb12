// Turns a hazard into a finding: its kind, and the fields that say what is missing.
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
  Fields fields = {};
};
Explanation ExplainChain(World& world, const Record& earlier, Mask lanes, const Current& now,
                         int lane);

// "reads", "writes", "updates" or "frees".
std::string_view Verb(const Record& record);
// "global", "shared" or "tensor".
std::string_view SpaceName(Space space);

}  // namespace sim::race
