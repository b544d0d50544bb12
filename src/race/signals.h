// Release and acquire patterns on flags in memory.
//
// A location's list of writes is also its release sequence: a strong store starts it anew, and each
// atomic update joins it.
#pragma once

#include "race/ordering.h"

namespace sim::race {

// Follows what the strong read `now` sees in `writes`. What it acquires is added to `acquired`.
// An atomic follows at most `budget` relaxed writers, and lowers it by their number.
void Observe(World& world, const Current& now, List& writes, Knowledge& acquired, int& budget);

// Shortens a sequence of updates, and keeps what the older ones released in summaries.
void Summarize(History& history, List& writes);

}  // namespace sim::race
