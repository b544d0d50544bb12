// Liveness analysis, lane by lane: in which lanes of one warp the result of each load can matter.
#pragma once

#include <vector>

#include "machine/warp.h"

namespace sim {

struct ControlDependence;

// The lanes in which an instruction's results matter less. No lane is in both.
struct ResultUse {
  Mask dead = 0;    // They reach nothing.
  Mask unused = 0;  // They decide only loads and shuffles whose own results are dead or unused.
};

// A shuffle, a vote, a redux or an mma.sync: it computes registers from those of the whole warp.
bool ComputesAcrossLanes(const Inst& inst);

// For each instruction, the lanes of `warp` that may come to it, given its thread constants.
std::vector<Mask> ReachingLanes(Warp& warp);

// For each instruction, given the thread constants of `warp`. A value is live if it can reach
// memory, a barrier or the test of a wait: by arithmetic, as an address, through a shuffle, or by
// deciding whether a lane gets there.
std::vector<ResultUse> ResultUses(Warp& warp, const ControlDependence& control);

}  // namespace sim
