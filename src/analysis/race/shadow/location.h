// The history of one location that strong accesses use, such as a flag or a counter.
#pragma once

#include "analysis/race/shadow/records.h"

namespace sim::race {

// A location numbers its writes in coherence order (ISA 8.9.6), from 1.
using Version = uint32_t;
using Value = std::array<uint8_t, 16>;

struct StrongAccess : Entry {
  // The access has observed the writes from `head` to `version` (8.9.2). For a write, `version` is
  // its own. A store starts a release sequence, so its `head` is its own version too.
  Version head, version;
  Version newest;          // The location's version when the access ran.
  uint32_t commuting = 0;  // Of an update: see `Stepper::CommutingWrites`.
};

// Sums up the scopes of many strong accesses, so that one test shows whether a new access is
// morally strong with them all.
struct ScopeSummary {
  Counted<Block> anchor;  // The CTA of the first access.
  Scope narrowest = Scope::kSys;
  Scope spread = Scope::kCta;  // The narrowest scope around `anchor` that holds every access.

  void Add(const Record& record) {
    if (!anchor) anchor = record.block;
    narrowest = std::min(narrowest, record.order.scope);
    spread = std::max(spread, Distance(*anchor, *record.block));
  }
  bool Covers(const Record& record) const {
    return !anchor || std::min(narrowest, record.order.scope) >=
                          std::max(spread, Distance(*anchor, *record.block));
  }
};

// A value that has been overwritten, and that a load may still return.
struct OldValue {
  Value bytes;
  Counted<ReleaseSequence> sequence;
};

struct Location {
  uint64_t id = 0;
  uint16_t offset = 0;  // In its page.
  uint8_t size = 0;
  bool orders_memory = false;           // Whether the newest sequence has a release.
  Scope widest_release = Scope::kNone;  // Among the writes that are release operations.
  Version version = 0, head = 0;
  Version overwritten = 0;  // The last version that a weak write replaced.

  Vector<StrongAccess> writes, reads;  // Writes in coherence order.
  uint32_t compact_at = 0;
  ScopeSummary all;  // Of `writes` and `reads`.
  // For the launch numbered `ended_for`, the first `ended_writes` writes and `ended_reads` reads
  // belong to launches that ended before it began. `rest` sums up the others.
  uint64_t ended_for = 0;
  uint32_t ended_writes = 0, ended_reads = 0;
  ScopeSummary rest;

  // `sequence` is built on demand by `UpdateSequences`, and holds the writes up to `folded`.
  Version folded = 0, folded_head = 0;
  Counted<ReleaseSequence> sequence;
  Vector<OldValue> old_values;  // What each of the last writes replaced, the newest last.
  Vector<Entry> awaited;        // Polls that found the one value which ends their loop.

  Counted<Location> next;  // The next location that starts in the same word.
};

}  // namespace sim::race
