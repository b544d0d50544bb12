#include "analysis/race/sync/sequences.h"

namespace sim::race {
namespace {

// Shared memory cannot be reached from beyond the cluster (ISA 8.3).
Scope WidestScopeOf(Space space) { return space == Space::kShared ? Scope::kCluster : Scope::kSys; }

void Extend(Records& records, const Location& location, const StrongAccess& write, Space space,
            ReleaseSequence& sequence) {
  const Record& record = records[write.record];
  const Scope released = Releases(record.order.sem) ? record.order.scope : Scope::kNone;
  // An acq_rel atomic releases what it acquires, at its own scope.
  if (record.order.sem == Sem::kAcqRel) {
    Past acquired;
    int sources = 0;
    for (const auto& instance : sequence.released)
      sources += instance.scope != released || !instance.Contains(*record.block);
    for (const auto& instance : sequence.released) {
      if (sources && instance.scope <= released && instance.Contains(*record.block))
        acquired.Join(instance.value);
    }
    ForEachScope(record.release->patterns.snapshots, *record.block, Scope::kCta,
                 std::min(released, WidestScopeOf(space)), [&](Scope scope, const ThreadPast&) {
                   sequence.released.At(record.block, scope).Join(acquired);
                 });
  }
  record.release->AddTo(sequence, write.lanes, Scope::kCta, WidestScopeOf(space));
  // A release, then a strong write by the same thread, is a release pattern (8.8).
  if (released >= location.widest_release) return;
  for (const StrongAccess& earlier : location.writes) {
    if (earlier.version >= write.head) break;
    const Record& first = records[earlier.record];
    if (first.issuer == record.issuer && earlier.lanes & write.lanes && Releases(first.order.sem) &&
        first.order.scope > released) {
      first.release->AddTo(sequence, earlier.lanes & write.lanes, Scope::kCta,
                           WidestScopeOf(space));
    }
  }
}

// Whether every access that is morally strong with `later` is also morally strong with `earlier`,
// or is ordered after it.
bool IsAtLeastAsStrong(const Record& earlier, const Record& later) {
  const Scope distance = Distance(*earlier.block, *later.block);
  const Scope nearest =
      Finished(earlier, later) ? Scope::kGpu : later.block->grid->facts.narrowest_access();
  return earlier.order.scope >= later.order.scope && distance <= std::min(nearest, Scope::kGpu);
}

}  // namespace

Counted<ReleaseSequence> StartSequence(Records& records, const Location& location,
                                       const StrongAccess& write, Space space) {
  Release& release = *records[write.record].release;
  const bool shared = !release.orders_memory() && location.widest_release == Scope::kNone;
  if (shared && release.own_sequence) return release.own_sequence;
  Counted<ReleaseSequence> sequence;
  Extend(records, location, write, space, sequence.Mutable());
  if (shared) release.own_sequence = sequence;
  return sequence;
}

void UpdateSequences(Records& records, Location& location, Space space) {
  if (location.folded == location.version) return;
  const Vector<StrongAccess>& writes = location.writes;
  size_t first = writes.size();
  while (first > 0 && writes[first - 1].version > location.folded) --first;
  for (const StrongAccess& write : std::span(writes).subspan(first)) {
    const size_t age = location.version - write.version;
    if (age < location.old_values.size())
      location.old_values.rbegin()[age].sequence = location.sequence;
    if (std::exchange(location.folded_head, write.head) != write.head) {
      location.sequence = StartSequence(records, location, write, space);
    } else {
      Extend(records, location, write, space, location.sequence.Mutable());
    }
  }
  location.folded = location.version;
}

void EndSequence(Location& location) {
  location.folded = location.head = ++location.version;
  location.sequence = {};
  location.orders_memory = false;
  location.old_values.clear();
  location.awaited.clear();
}

void Compact(Records& records, Location& location, const Current& now, int lane) {
  const Record& later = now.record;
  auto drop_covered = [&](std::span<StrongAccess> accesses, auto keep) {
    for (StrongAccess& access : accesses) {
      const Record& earlier = records[access.record];
      if (!access.lanes || access.newest == location.version || keep(access)) continue;
      if ((later.writes() || !earlier.writes()) && later.unused <= earlier.unused &&
          IsAtLeastAsStrong(earlier, later))
        access.lanes &= ~Ordered(earlier, now).Before(lane);
    }
  };
  const auto is_empty = [](const StrongAccess& access) { return !access.lanes; };

  // The writes that a load may still read stay, and so does the one before them.
  Vector<StrongAccess> writes = location.writes;
  const auto is_recent = [&](const StrongAccess& write) {
    return location.version - write.version <= location.old_values.size() + 1;
  };
  records.DropRepeats(writes, is_recent);
  drop_covered(writes, [&](const StrongAccess& write) {
    const Record& record = records[write.record];
    return is_recent(write) || (Releases(record.order.sem) && !record.block->retired);
  });
  if (!std::ranges::equal(writes, location.writes, {}, &Entry::lanes, &Entry::lanes)) {
    if (location.orders_memory || !location.old_values.empty())
      UpdateSequences(records, location, now.space);
    std::erase_if(writes, is_empty);
    location.writes = std::move(writes);
  }

  // A read also stays if it may be the only observer of a write that stays.
  const auto observes = [&](const StrongAccess& read) {
    const auto write =
        std::ranges::lower_bound(location.writes, read.head, {}, &StrongAccess::version);
    return write != location.writes.end() && write->version <= read.version &&
           (read.head != location.head || read.version == location.version);
  };
  records.DropRepeats(location.reads, observes);
  drop_covered(location.reads, observes);
  std::erase_if(location.reads, is_empty);
  location.compact_at = 2 * (location.writes.size() + location.reads.size());
  location.ended_for = 0;
}

}  // namespace sim::race
