#include "analysis/race/shadow/conflicts.h"

#include "analysis/race/report/explain.h"
#include "machine/stepper.h"

namespace sim::race {
namespace {

bool IsPlainStore(const Record& record) {
  return record.kind == AccessKind::kWrite && !record.strong();
}

bool StoresOneValue(Hazard hazard) {
  return hazard == Hazard::kSameValue || hazard == Hazard::kSameReduction;
}

// Whether `hazard` is forgiven with the write `earlier`, but not with what that overwrote. An
// mbarrier's setup may go without a proxy fence, and the store under it may not.
bool NeedsOldAccesses(Hazard hazard, const Record& earlier) {
  return StoresOneValue(hazard) || (hazard == Hazard::kProxyFence && earlier.Is(Role::kMBarrier));
}

// Counts the accesses of launches that ended before the launch of `now` began, which need no check.
void SkipEnded(Records& records, Location& location, const Record& now) {
  if (std::exchange(location.ended_for, now.block->grid->number) == now.block->grid->number) return;
  location.rest = {};
  auto skip = [&](const Vector<StrongAccess>& accesses) {
    auto first = std::ranges::find_if_not(
        accesses, [&](auto& access) { return Finished(records[access.record], now); });
    for (auto access = first; access != accesses.end(); ++access)
      location.rest.Add(records[access->record]);
    return static_cast<uint32_t>(first - accesses.begin());
  };
  location.ended_writes = skip(location.writes);
  location.ended_reads = skip(location.reads);
}

}  // namespace

[[gnu::noinline]] void OpenAccess::Judge(Record& earlier) const {
  const VerdictKey key = VerdictKey::Of(earlier);
  ClassVerdict& known = verdicts->Of(key);
  const bool serves = FollowsClass(key) || (known.judged_for == number && known.key == key);
  const LaneOrder safe = serves ? known.safe : Safe(earlier, now);
  if (!serves && key.has_class()) known = {number, key, safe};
  earlier.judged_for = number;
  earlier.before_all = safe.all;
  earlier.before_same = safe.same;
}

bool Conflicts::StoresSameValue(const Record& earlier, uint32_t begin, uint32_t end) const {
  const Record& later = open_.now.record;
  if (!IsPlainStore(earlier) || !IsPlainStore(later)) return false;
  // The machine reports an init that changes a live mbarrier.
  if (earlier.Is(Role::kMBarrier) || later.Is(Role::kMBarrier))
    return earlier.inst->exec == later.inst->exec;
  // Two asynchronous copies count as one value only if different lanes of one instruction issued
  // them.
  const bool lanes_repeat =
      earlier.inst == later.inst && earlier.issuer == later.issuer && earlier.lane != later.lane;
  if (earlier.strand != later.strand || (later.strand > Strand::kCopy && !lanes_repeat))
    return false;
  return value_ && begin != end &&
         !std::memcmp(value_ + (begin - begin_), ref_.storage() + (begin - begin_), end - begin);
}

bool Conflicts::StoresSameReduction(const Record& earlier, uint32_t begin, uint32_t end) const {
  const Record& later = open_.now.record;
  if (earlier.inst != later.inst || earlier.block != later.block || !IsPlainStore(later) ||
      later.async() || !value_ || begin == end)
    return false;
  return later.block->grid->facts.reductions.IsAnotherRounding(
      *open_.now.warp->cta.cta.warps[later.warp], *later.inst,
      {value_ + (begin - begin_), end - begin}, ref_.storage() + (begin - begin_));
}

// Whether this acquire synchronizes with a multimem.red that has observed `write`. No clock shows
// that, since such a release holds only on the GPU whose part is read.
bool Conflicts::AcquiresMultimemObserver(const Location& location,
                                         const StrongAccess& write) const {
  if (writes_so_far.data() != location.writes.data() || writes_so_far.back().head > write.version)
    return false;
  for (auto update = writes_so_far.rbegin(); update != writes_so_far.rend(); ++update) {
    if (update->version <= write.version) break;
    const Record& record = world_.records[update->record];
    if (record.order.proxy == Proxy::kAlias && Releases(record.order.sem) &&
        ScopesMeet(record, open_.now.record))
      return true;
  }
  return false;
}

// `hazard`, or the lesser one that the observers of `write` leave.
Hazard Conflicts::ApplyObservers(Hazard hazard, const Location& location, const StrongAccess& write,
                                 Mask lanes, const Current& now, uint32_t at) {
  const bool has_acquired = &now != &open_.now;  // A search also asks for the verdict without it.
  auto classify = [&](bool any_order) {
    if (!any_order && has_acquired && AcquiresMultimemObserver(location, write))
      return Hazard::kNone;
    return std::min(
        hazard, ClassifyObservers(world_.records, location, write, lanes, now, lane_, any_order));
  };
  const Hazard left = classify(false);
  if (Stepper* search = world_.machine.stepper; search && left < hazard && left < classify(true))
    search->OnOrderedByCommutingWrite(ref_ + (at - begin_));
  return left;
}

// A plain store is morally strong with its own thread's atomic (ISA 8.7), and so whoever observes
// that atomic observes the store.
Hazard Conflicts::ClassifyThroughAtomic(const Record& store, Mask lanes, const Current& now,
                                        uint32_t at) {
  Hazard hazard = Hazard::kUnordered;
  if (!IsPlainStore(store) || store.async() || !IsOneLane(lanes)) return hazard;
  page_.ForEachLocation(at, at + 1, [&](const Location& location) {
    const auto first =
        std::ranges::upper_bound(location.writes, location.overwritten, {}, &StrongAccess::version);
    if (first == location.writes.end() || location.size != Bytes(store.inst->type)) return;
    const Record& atomic = world_.records[first->record];
    if (!atomic.updates() || atomic.issuer != store.issuer ||
        Bit(FirstLane(first->lanes)) != lanes || atomic.epoch.time < store.epoch.time)
      return;
    hazard = ApplyObservers(Hazard::kUnordered, location, *first, lanes, now, at);
  });
  return hazard;
}

Hazard Conflicts::Resolve(const Entry& entry, Mask unsafe, uint32_t begin, uint32_t end,
                          const Location* location) {
  Record& earlier = world_.records[entry.record];
  const Current* now = &open_.now;
  std::optional<LaneGroup> group;
  std::optional<Current> acquiring;
  if (acquired) {
    group = now->groups[0];
    for (const auto& instance : acquired->released) {
      if (instance.scope <= now->record.order.scope && instance.Contains(*now->record.block))
        group->past.common.Join(instance.value);
    }
    acquiring = *now;
    acquiring->groups = {&*group, 1};
    now = &*acquiring;
  }
  // Narrows `lanes` to those that share the verdict.
  auto judge = [&](Mask& lanes, const Current& later) {
    const Hazard hazard = Classify(earlier, lanes, later, lane_);
    if (hazard != Hazard::kNone && location) {
      const auto& write = static_cast<const StrongAccess&>(entry);
      return ApplyObservers(hazard, *location, write, lanes, later, begin);
    }
    return hazard == Hazard::kUnordered ? ClassifyThroughAtomic(earlier, lanes, later, begin)
                                        : hazard;
  };
  Hazard worst = Hazard::kNone;
  while (unsafe) {
    Mask lanes = unsafe;
    Hazard hazard = judge(lanes, *now);
    unsafe &= ~lanes;
    if (Stepper* search = acquired ? world_.machine.stepper : nullptr) {
      Mask same = lanes;
      if (judge(same, open_.now) != hazard) search->OnAcquireOrdersItself();
    }
    if (hazard == Hazard::kUnordered && StoresSameValue(earlier, begin, end)) {
      hazard = Hazard::kSameValue;
      if (Stepper* search = world_.machine.stepper) search->OnEqualStores();
    }
    // The rows of one stmatrix are ordered only as a converged warp, and may be replicas too.
    if ((hazard == Hazard::kUnordered || hazard == Hazard::kConvergedWarp) &&
        StoresSameReduction(earlier, begin, end))
      hazard = Hazard::kSameReduction;
    if (hazard == Hazard::kNone) continue;
    worst = std::max(worst, hazard);
    const bool repeats_init = hazard == Hazard::kSameValue && earlier.Is(Role::kMBarrier);
    if (!repeats_init)
      Report(world_, {hazard, earlier, lanes, lane_, ref_ + (begin - begin_)}, *now);
    // Skip these lanes for the rest of the access, unless another byte or lane could get another
    // verdict.
    const bool own_lane =
        earlier.issuer == now->record.issuer && !now->record.collective && !now->op;
    if (hazard == Hazard::kUnordered ||
        (!NeedsOldAccesses(hazard, earlier) && !location && !acquired && !own_lane)) {
      earlier.before_all |= lanes;
      open_.verdicts->past = nullptr;
    }
  }
  return worst;
}

bool Conflicts::CheckCell(const Cell& cell, uint32_t begin, uint32_t end) {
  const Record& later = open_.now.record;
  const std::span<const Entry> writes = world_.lists.Entries(cell.writes);
  // Equal stores excuse a read that follows one of them, whether the others run before it or after.
  auto excuse = [&](std::span<const Entry> others) {
    Stepper* search = world_.machine.stepper;
    if (search && std::ranges::any_of(others, [&](const Entry& other) { return Unsafe(other); }))
      search->OnFollowsOneOfEqualStores();
  };
  for (auto it = writes.rbegin(); it != writes.rend(); ++it) {
    const Entry& entry = *it;
    const Mask unsafe = Unsafe(entry);
    // Plain stores share a list only if they store one value, so a read needs to follow just one.
    if (!later.writes() && (cell.writes.is_long() || unsafe) &&
        IsPlainStore(world_.records[entry.record]) &&
        std::any_of(writes.rbegin(), writes.rend(), [&](const Entry& other) {
          return IsPlainStore(world_.records[other.record]) && Unsafe(other) != other.lanes;
        })) {
      excuse(writes);
      break;
    }
    const Hazard hazard = unsafe ? Resolve(entry, unsafe, begin, end) : Hazard::kNone;
    if (!NeedsOldAccesses(hazard, world_.records[entry.record])) continue;
    CheckOldAccesses(cell, begin);
    if (!StoresOneValue(hazard)) continue;
    excuse(world_.lists.Entries(cell.reads));
    const auto precedes = [&](const Entry& other) { return Unsafe(other) != other.lanes; };
    if (Stepper* search = world_.machine.stepper; search && std::ranges::any_of(writes, precedes))
      search->OnEqualStoresPartlyInOrder();
    return true;
  }
  if (later.writes() && !cell.reads.empty()) CheckList(cell.reads, begin);
  return false;
}

// Whatever follows a copy of the present value follows what that copy overwrote (ISA 8.9.6).
void Conflicts::CheckOldAccesses(const Cell& cell, uint32_t at) {
  const auto is_copy = [&](const Entry& entry) {
    return world_.records[entry.record].is_copy_write();
  };
  for (const List* list : {&cell.writes, &cell.old_reads}) {
    for (const Entry& entry : world_.lists.Entries(*list)) {
      if (is_copy(entry) && Unsafe(entry) != entry.lanes) return;
    }
  }
  CheckList(cell.old_writes, at);
  for (const Entry& entry : world_.lists.Entries(cell.old_reads)) {
    if (const Mask unsafe = is_copy(entry) ? 0 : Unsafe(entry)) Resolve(entry, unsafe, at, at);
  }
}

void Conflicts::CheckList(const List& list, uint32_t at) {
  for (const Entry& entry : world_.lists.Entries(list)) {
    if (const Mask unsafe = Unsafe(entry)) Resolve(entry, unsafe, at, at);
  }
}

bool Conflicts::CheckCells(uint32_t end) {
  if (page_.cells.empty()) return false;
  const int bits = page_.cell_bits;
  bool written = true;
  const Cell* previous = nullptr;
  for (uint32_t index = begin_ >> bits; index << bits < end; ++index) {
    const Cell& cell = page_.cells[index];
    if (previous && cell == *previous) continue;
    previous = &cell;
    written &= !cell.writes.empty();
    CheckCell(cell, std::max(index << bits, begin_), std::min((index + 1) << bits, end));
  }
  return written;
}

void Conflicts::CheckLocation(Location& location) {
  const Record& later = open_.now.record;
  const bool same_size = later.strong() && later.element == location.size;
  if (same_size && location.all.Covers(later)) return;
  SkipEnded(world_.records, location, later);
  if (same_size && location.rest.Covers(later)) return;
  const uint32_t at = std::max<uint32_t>(location.offset, begin_);
  auto races = [&](const Vector<StrongAccess>& accesses, uint32_t ended, const Location* of_write) {
    return std::any_of(accesses.rbegin(), accesses.rend() - ended, [&](const StrongAccess& access) {
      const Mask unsafe =
          later.writes() || world_.records[access.record].writes() ? Unsafe(access) : 0;
      // A race within a warp may be an idiom, so the search goes on to other warps.
      return unsafe && Resolve(access, unsafe, at, at, of_write) == Hazard::kUnordered &&
             world_.records[access.record].issuer != later.issuer;
    });
  };
  if (races(location.writes, location.ended_writes, &location)) return;
  // A search lists among the reads those atomics that it runs as loads.
  if (later.writes() || world_.machine.stepper)
    races(location.reads, location.ended_reads, nullptr);
}

bool Conflicts::CheckLocations(uint32_t end) {
  bool written = false;
  page_.ForEachLocation(begin_, end, [&](Location& location) {
    written |= !location.writes.empty();
    CheckLocation(location);
  });
  return written;
}

}  // namespace sim::race
