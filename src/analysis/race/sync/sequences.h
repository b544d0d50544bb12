// Builds a location's release sequences (ISA 8.9.2), and compacts its history.
#pragma once

#include "analysis/race/model.h"

namespace sim::race {

// The newest write, unless a weak one or one of another size has come since.
inline const StrongAccess* NewestWrite(const Location& location) {
  return !location.writes.empty() && location.writes.back().version == location.version
             ? &location.writes.back()
             : nullptr;
}

// Brings `location.sequence`, and those of its old values, up to date. Doing so only when a read
// asks keeps atomics that nobody acquires from, as in a histogram, cheap.
void UpdateSequences(Records& records, Location& location, Space space);
// The sequence that `write` starts.
Counted<ReleaseSequence> StartSequence(Records& records, const Location& location,
                                       const StrongAccess& write, Space space);

// A weak write, or one of another size, has replaced the value of the location's strong writes.
void EndSequence(Location& location);

// Drops each access whose races a later one would have too. `now` has just been added, by `lane`.
void Compact(Records& records, Location& location, const Current& now, int lane);

}  // namespace sim::race
