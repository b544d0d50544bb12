// Lost signals and overtaken waits: morally strong accesses never race, but in some pairs of them
// the order decides whether a protocol ends.
#pragma once

#include "analysis/race/world.h"

namespace sim::race {

// Checks the strong write `now`, before it is added, for a signal that it could erase or lose, and
// for a wait that it could overtake. `changes` is whether it may change the value.
void CheckFlagWrite(World& world, Location& location, const Current& now, const Agent& agent,
                    const Ref& ref, bool changes);

// If `read` is a poll, a count that a reset of `location` may have erased was a signal after all.
void CheckPoll(World& world, const Location& location, const Record& read);

// Reports the wait `now`, which has passed only because it read a value older than `write`.
void CheckStaleWait(World& world, const Entry& write, const Current& now, const Agent& agent,
                    const Ref& ref);

}  // namespace sim::race
