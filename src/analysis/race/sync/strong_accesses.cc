#include "analysis/race/sync/strong_accesses.h"

#include "analysis/race/sync/flags.h"
#include "analysis/race/sync/sequences.h"
#include "machine/stepper.h"

namespace sim::race {
namespace {

// An instruction whose lanes go to more places than this moves data, and is no signal.
constexpr uint32_t kMaxFlagsPerAccess = 4;
// How far back a load may go, in writes and in other reads, except in an exhaustive search.
constexpr size_t kOldValues = 8, kRecentReads = 32;
// A location with fewer accesses than this is not compacted.
constexpr uint32_t kCompactionThreshold = 32;
constexpr size_t kMaxElements = 16;

// The write that is `depth` back from the newest, if it is a strong write to this location.
const StrongAccess* WriteAt(const Location& location, uint32_t depth) {
  if (depth >= location.writes.size()) return nullptr;
  const StrongAccess& write = location.writes[location.writes.size() - 1 - depth];
  return write.version == location.version - depth ? &write : nullptr;
}

// ISA 8.9.2: the same, if `record` observes it by reading it.
const StrongAccess* ObservedWrite(Records& records, const Location& location, uint32_t depth,
                                  const Record& record) {
  const StrongAccess* write = WriteAt(location, depth);
  return write && ScopesMeet(records[write->record], record) ? write : nullptr;
}

void WidenRelease(Location& location, const Record& write) {
  if (Releases(write.order.sem))
    location.widest_release = std::max(location.widest_release, write.order.scope);
}

// A write of elements of `size` bytes ends the sequences of the locations of other sizes under it.
void EndOtherSizes(Page& page, uint32_t begin, uint32_t end, uint32_t size) {
  page.ForEachLocation(begin, end, [&](Location& other) {
    if (other.size != size) EndSequence(other);
  });
}

bool RunsAsLoad(const Machine& machine) {
  return machine.stepper && machine.stepper->AtomicRunsAsLoad();
}

}  // namespace

bool StrongAccesses::Access(OpenAccess& open, const AccessEvent& event, Page& page,
                            uint32_t begin) {
  const Record& record = open.now.record;
  const uint32_t size = record.element, end = begin + event.size;
  // ISA 8.2.4: each element of a vector is an operation of its own.
  Location* storage[kMaxElements];
  const std::span<Location*> elements(storage, event.size / size);
  for (uint32_t i = 0; i < elements.size(); ++i)
    elements[i] = &page.LocationAt(begin + i * size, size, world_.last_id);
  warp_ = open.now.warp;

  // A loop that polls again has nothing to add until the value changes.
  bool repeated = false;
  if (!record.writes()) {
    LastPoll& last = warp_->last_polls.Mutable()[event.agent.lane];
    repeated = last.record == open.record && last.sweeps == world_.sweeps &&
               last.location == elements[0]->id;
    if (repeated && last.version == elements[0]->version && elements.size() == 1 &&
        page.widest_location == size)
      return true;
    last = {open.record, 0, elements[0]->id, world_.sweeps};
  }
  const uint32_t observed = world_.weak_memory ? ChooseDepth(open, event, elements, repeated) : 0;
  const bool writes = record.writes() && !RunsAsLoad(world_.machine);
  const uint32_t depth = writes && record.updates() ? 0 : observed;
  if (std::exchange(place_, event.ref.storage()) != event.ref.storage()) ++places_;
  if (!record.writes())
    (*warp_->last_polls)[event.agent.lane].version = elements[0]->version - depth;

  bool written = false;
  const auto check = [&](uint32_t first, uint32_t last, const ReleaseSequence* acquired) {
    const Ref ref = event.ref + (first - begin);
    Conflicts conflicts(world_, open, event.agent.lane, page, first, ref,
                        event.value ? event.value + (first - begin) : nullptr);
    conflicts.acquired = acquired;
    if (acquired) {
      const auto& all = elements[(first - begin) / size]->writes;
      conflicts.writes_so_far = std::span(all).first(all.size() - observed);
    }
    written |= conflicts.CheckCells(last);
    written |= conflicts.CheckLocations(last);
  };
  const bool reads = !record.writes() || record.updates();
  const bool acquires = reads && Acquires(record.order.sem);
  for (uint32_t i = 0; reads && i < elements.size(); ++i) {
    Location& location = *elements[i];
    if (!world_.unpolled_resets.empty()) CheckPoll(world_, location, record);
    const ReleaseSequence* sequence = Acquire(open, event.agent.lane, location, observed);
    if (acquires) check(begin + i * size, begin + (i + 1) * size, sequence);
  }
  if (!acquires) check(begin, end, nullptr);
  if (depth) {
    stale_.Add(world_, open.now, event.agent.lane, event.ref, *WriteAt(*elements[0], depth - 1));
    stale_bytes_ = bytes_.data();
  }
  for (uint32_t i = 0; i < elements.size(); ++i) {
    Location& location = *elements[i];
    if (writes) {
      AddWrite(open, event, location, depth, i * size);
    } else {
      if (depth)
        std::copy_n(location.old_values.rbegin()[depth - 1].bytes.begin(), size, &bytes_[i * size]);
      AddRead(open, event, location, depth);
    }
    SummarizeAndCompact(open, event.agent.lane, location);
  }
  if (depth && open.awaits_one_value && FindsAwaitedValue(event.agent, bytes_.data()) &&
      !FindsAwaitedValue(event.agent, event.ref.storage())) {
    CheckStaleWait(world_, *WriteAt(*elements[0], depth - 1), open.now, event.agent, event.ref);
  }
  if (writes) EndOtherSizes(page, begin, end, size);
  return written;
}

void StrongAccesses::EnterUpdate(const OpenAccess& open, int lane, const uint8_t* storage,
                                 Page& page, uint32_t begin) {
  const Record& record = open.now.record;
  warp_ = open.now.warp;
  if (std::exchange(place_, storage) != storage) ++places_;
  for (uint32_t at = begin; at < begin + record.size; at += record.element) {
    Location& location = page.LocationAt(at, record.element, world_.last_id);
    Acquire(open, lane, location, 0);
    location.awaited.clear();
    AppendWrite(open, lane, location);
    SummarizeAndCompact(open, lane, location);
  }
  EndOtherSizes(page, begin, begin + record.size, record.element);
}

uint32_t StrongAccesses::ChooseDepth(const OpenAccess& open, const AccessEvent& event,
                                     std::span<Location*> elements, bool repeated) {
  const Record& record = open.now.record;
  Machine& machine = world_.machine;
  const Location& first = *elements[0];
  if (first.old_values.empty() || open.now.op || machine.probe) return depth_ = 0;
  // An atomic reads the newest value, even a compare-and-swap that fails.
  const bool is_atomic = record.updates() || record.Is(Role::kAtomic);
  const bool exhaustive = machine.strategy->exhaustive();
  if ((repeated || is_atomic) && !exhaustive) return depth_ = 0;
  // Lanes that read one place together get one value.
  const bool together = !record.writes() && !is_atomic && place_ == event.ref.storage();
  if (together && (!depth_ || alike_ & Bit(event.agent.lane))) return depth_;
  const LaneHistory history(world_.records, elements, open.now, event.agent.lane,
                            event.ref.storage());
  const uint32_t chosen =
      exhaustive && !together ? machine.strategy->ChooseWrite(event.ref, event.size, history) : 0;
  if (is_atomic) {
    return record.updates() || RunsAsLoad(machine)
               ? std::min<size_t>(chosen, first.old_values.size())
               : 0;
  }
  alike_ = open.now.groups[0].lanes;
  const uint32_t most = history.Unknown(alike_, exhaustive ? SIZE_MAX : kRecentReads);
  if (!most) return depth_ = 0;
  if (record.writes()) {  // Nothing comes between an atomic and the write that it read (8.10.3).
    std::vector<uint32_t> depths{0};
    for (uint32_t i = 0; i < most; ++i) {
      const Record& write = world_.records[WriteAt(first, i)->record];
      if (write.epoch.actor == record.epoch.actor && write.epoch.time == record.epoch.time) break;
      if (!write.updates()) depths.push_back(i + 1);
    }
    return depths.size() > 1 ? depths[machine.Choose(Choice::kStorePosition, depths.size())] : 0;
  }
  if (together) return depth_ = std::min(depth_, most);
  return depth_ = exhaustive ? chosen : machine.Choose(Choice::kWriteSeen, most + 1);
}

const ReleaseSequence* StrongAccesses::Acquire(const OpenAccess& open, int lane, Location& location,
                                               uint32_t depth) {
  const Record& record = open.now.record;
  const ReleaseSequence* sequence = Observe(open, lane, location, depth);
  if (!Acquires(record.order.sem)) return nullptr;
  // An acquire that observes nothing itself still ends the patterns of earlier reads.
  if (!sequence && warp_->has_open_patterns())
    observations_.push_back({record.inst, Bit(lane), record.order, {}, nullptr, location.id});
  return sequence;
}

const ReleaseSequence* StrongAccesses::Observe(const OpenAccess& open, int lane, Location& location,
                                               uint32_t depth) {
  const Record& record = open.now.record;
  const StrongAccess* write = ObservedWrite(world_.records, location, depth, record);
  if (!write || open.now.op) return nullptr;
  const Grid& grid = *record.block->grid;
  const Inst& inst = *record.inst;
  const bool returns = record.kind != AccessKind::kReduce;  // A red acquires nothing (8.11.1).
  const bool may_acquire = (returns && grid.facts.AcquiresAfter(inst)) ||
                           grid.facts.has_late_sc_fence() || grid.overlapped;
  if (!may_acquire || !(location.orders_memory || depth)) {
    // Only execution order is left to follow, and that needs the thread to act on the value.
    if (!returns || !grid.facts.UsesResult(inst)) return nullptr;
    if (world_.records[write->record].issuer == record.issuer && record.writes()) return nullptr;
    if (places_ > kMaxFlagsPerAccess && record.writes()) {
      warp_->execution.executed.Raise(ExecutionOrder::kIncomplete);
      return nullptr;
    }
  }
  UpdateSequences(world_.records, location, open.now.space);
  const Counted<ReleaseSequence>& sequence =
      depth ? location.old_values.rbegin()[depth - 1].sequence : location.sequence;
  if (!sequence) return nullptr;
  if (returns) Log(open, lane, EdgeEnd::kWait, location, write->head, write->version);
  // Reads of different locations share one observation unless their sequence has a release.
  if (!observations_.empty() && observations_.back().sequence == sequence &&
      (observations_.back().location == location.id || !sequence->released)) {
    observations_.back().lanes |= Bit(lane);
  } else {
    observations_.push_back(
        {&inst, Bit(lane), record.order, sequence, place_, location.id, write->head, returns});
  }
  return &*sequence;
}

void StrongAccesses::AddRead(const OpenAccess& open, const AccessEvent& event, Location& location,
                             uint32_t depth) {
  const StrongAccess* write = ObservedWrite(world_.records, location, depth, open.now.record);
  const Version version = location.version - depth;
  const StrongAccess read{{open.record, Bit(event.agent.lane)},
                          write ? write->head : version + 1,
                          version,
                          location.version};
  Vector<StrongAccess>& reads = location.reads;
  if (!reads.empty() && reads.back().record == read.record && reads.back().version == version) {
    reads.back().lanes |= read.lanes;
  } else {
    reads.push_back(read);
  }
  if (depth || (!location.awaited.empty() && location.awaited.back().record == read.record)) return;
  if (open.awaits_one_value && FindsAwaitedValue(event.agent, event.ref.storage()))
    location.awaited.push_back(read);
}

void StrongAccesses::AddWrite(const OpenAccess& open, const AccessEvent& event, Location& location,
                              uint32_t depth, uint32_t at) {
  const Record& record = open.now.record;
  const int lane = event.agent.lane;
  const uint8_t* current = event.ref.storage() + at;
  const bool changes = !event.value || std::memcmp(event.value + at, current, location.size);
  CheckFlagWrite(world_, location, open.now, event.agent, event.ref + at, changes);
  if (depth) {
    WidenRelease(location, record);
    InsertStore(world_.records, location, depth, {open.record, Bit(lane)}, event.value + at,
                open.now.space);
    return Log(open, lane, EdgeEnd::kSignal, location, 0, location.version - depth);
  }
  if (!AppendWrite(open, lane, location) || !world_.weak_memory) return;
  Vector<OldValue>& old = location.old_values;
  if (old.size() >= kOldValues && !world_.machine.strategy->exhaustive()) old.erase(old.begin());
  std::copy_n(current, location.size, old.emplace_back().bytes.begin());
}

bool StrongAccesses::AppendWrite(const OpenAccess& open, int lane, Location& location) {
  const Record& record = open.now.record;
  const Entry entry{open.record, Bit(lane)};
  WidenRelease(location, record);
  const StrongAccess* previous =
      record.updates() ? ObservedWrite(world_.records, location, 0, record) : nullptr;
  // The lanes of one atomic make one version, unless a search runs them apart.
  const bool joins = previous && previous->record == entry.record &&
                     location.folded != location.version && !world_.machine.strategy->exhaustive();
  if (joins) {
    location.writes.back().lanes |= entry.lanes;
  } else {
    ++location.version;
    if (!previous) location.head = location.version;
    location.orders_memory = (previous && location.orders_memory) ||
                             record.release->orders_memory() ||
                             location.widest_release != Scope::kNone;
    location.writes.push_back({entry, location.head, location.version, location.version});
    if (const Stepper* search = world_.machine.stepper)
      location.writes.back().commuting = search->CommutingWrites();
  }
  Log(open, lane, EdgeEnd::kSignal, location, 0, location.version);
  return !joins;
}

void StrongAccesses::SummarizeAndCompact(const OpenAccess& open, int lane, Location& location) {
  location.all.Add(open.now.record);
  location.rest.Add(open.now.record);
  if (location.writes.size() + location.reads.size() >=
      std::max(location.compact_at, kCompactionThreshold)) {
    Compact(world_.records, location, open.now, lane);
  }
}

void StrongAccesses::Log(const OpenAccess& open, int lane, EdgeEnd::Kind kind,
                         const Location& location, Version first, Version last) {
  const Record& record = open.now.record;
  if (places_ > kMaxFlagsPerAccess && record.order.sem == Sem::kRelaxed && !location.orders_memory)
    return;
  EdgeEnd end{kind,        record.inst, record.block, record.warp, Bit(lane), record.epoch.time,
              location.id, first,       last};
  if (Acquires(record.order.sem)) end.acquires = record.order.scope;
  if (kind == EdgeEnd::kSignal) end.releases = ReleaseTimes(record.release->patterns);
  world_.edges.Add(std::move(end));
}

[[gnu::noinline]] void StrongAccesses::Overwrite(Page& page, uint32_t begin, uint32_t end,
                                                 const Record& write, bool changes) {
  page.ForEachLocation(begin, end, [&](Location& location) {
    // An asynchronous reduction continues the sequence, but its value is not kept.
    if (write.strong() && write.updates()) return location.old_values.clear();
    EndSequence(location);
    const bool whole = begin <= location.offset && location.offset + uint32_t{location.size} <= end;
    if (write.strong() || !whole || (!changes && !write.async())) return;
    // As in a cell, the accesses to the value before this one stay. So does the thread's own
    // release, in case its next strong write ends a pattern with it.
    Version oldest = std::exchange(location.overwritten, location.version);
    if (write.async()) oldest = location.version;
    std::erase_if(location.writes, [&](const StrongAccess& earlier) {
      const Record& record = world_.records[earlier.record];
      return earlier.newest < oldest &&
             (!Releases(record.order.sem) || record.issuer != write.issuer || write.async());
    });
    std::erase_if(location.reads, [&](const StrongAccess& read) { return read.newest < oldest; });
    location.ended_for = location.compact_at = 0;
    if (!location.writes.empty() || !location.reads.empty()) return;
    location.all = {};
    location.widest_release = Scope::kNone;
  });
}

void StrongAccesses::Finish() {
  if (observations_.size() == 1 && observations_[0].sequence) {
    warp_->AcquireLater(std::move(observations_[0]));
  } else if (!observations_.empty()) {
    warp_->FinishAcquire();
    for (const Observation& observation : observations_) warp_->Acquire(observation);
    warp_->Coalesce();
  }
  observations_.clear();
  place_ = nullptr;
  places_ = depth_ = 0;
}

}  // namespace sim::race
