// Liveness analysis, lane by lane: in which lanes of one warp the result of each load can matter.
#pragma once

#include <vector>

#include "machine/warp.h"

namespace sim {

// For each instruction, the lanes of `warp` that may come to it, given its thread constants.
std::vector<Mask> ReachingLanes(Warp& warp);

// For each instruction, the lanes in which its results are dead, given the thread constants of
// `warp`. A value is live if it can reach memory, an address, a barrier or the test of a wait: by
// arithmetic, through a shuffle, or by deciding whether a lane gets there.
std::vector<Mask> DeadResults(Warp& warp);

}  // namespace sim
