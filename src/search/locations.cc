#include "search/locations.h"

#include <algorithm>
#include <utility>

#include "machine/machine.h"

namespace sim::search {
namespace {

constexpr uint64_t kBlock = sizeof(Value);

uint64_t WordOf(const Value& value) { return sim::Load<uint64_t>(value.data()); }

Value ValueOf(uint64_t word) {
  Value value{};
  sim::Store(value.data(), word);
  return value;
}

// Whether its scope leaves out some thread that can reach the memory.
bool IsNarrow(const AccessEvent& event) {
  const Cta* owner = event.ref.cta;
  if (owner) return owner->cluster.ctas.size() > 1 && event.order.scope < Scope::kCluster;
  const bool has_peers = event.agent.warp.machine.config.devices > 1;
  return event.order.scope < (has_peers ? Scope::kSys : Scope::kGpu);
}

}  // namespace

Locations::Location& Locations::At(const Place& place) {
  std::deque<Location>& block = blocks_[{place.owner, place.address / kBlock}];
  auto found = std::ranges::find_if(block, [&](const Location& location) {
    return location.address == place.address && location.size == place.size;
  });
  const Value value = Reading(place).value;
  if (found == block.end()) {
    Location& fresh =
        block.emplace_back(Location{place.name(), place.address, place.size, {{.value = value}}});
    for (Location& other : block) {
      if (&other == &fresh || other.address >= fresh.address + fresh.size ||
          fresh.address >= other.address + other.size) {
        continue;
      }
      other.overlapping.push_back(&fresh);
      fresh.overlapping.push_back(&other);
      other.irregular = fresh.irregular = true;
    }
    return fresh;
  }
  // A weak write, or the host, has been here. Any race with that is the detector's to report.
  Location& location = *found;
  if (!location.irregular && location.accessed_at != trace_.now() &&
      location.writes.back().value != value) {
    location.base += location.writes.size();
    location.writes = {{.value = value}};
    location.oldest.clear();
    location.open = nullptr;
    if (tickets_.Follows(location.name)) tickets_.NoteValue(location.name, WordOf(value));
  }
  return location;
}

size_t Locations::Version(const Location& location) {
  size_t version = location.writes.size();
  for (const Location* other : location.overlapping) version += other->writes.size();
  return version;
}

bool Locations::Passes(const Use& use, const Value& value) const {
  return !use.test || use.test->PassesOrWrites(*any_warp_, value.data());
}

// Whether a read may go on with a value that only some of the batch's members have made.
bool Locations::PassesBetween(const Use& use, const Batch& batch) {
  if (!use.test) return true;
  auto& last = last_between_;
  if (last.batch == &batch && last.size == batch.members.size() && *last.test == *use.test)
    return last.passes;
  const std::optional<std::vector<uint64_t>> values = batch.ValuesBetween();
  const bool passes = !values || std::ranges::any_of(*values, [&](uint64_t word) {
    return Passes(use, ValueOf(word));
  });
  last = {&batch, batch.members.size(), use.test, passes};
  return passes;
}

// The latest write, up to number `read`, before which the process could have run its access.
Step Locations::BlockingWrite(const Location& location, size_t read, const Process& process,
                              const Use& use) {
  auto known = [&](Step step) { return step == trace_.now() || trace_.Knows(process.view, step); };
  for (size_t i = read; i > 0; --i) {
    const Write& write = location.writes[i];
    if (write.unordered()) {
      if (std::ranges::all_of(write.batch->members, known, &Batch::Member::step)) break;
      i = location.First(i);
      if (!Passes(use, location.writes[i - 1].value) && !PassesBetween(use, *write.batch)) continue;
      tree_.Withdraw(kUpdatesCommute, location.name);
    } else if (known(write.step)) {
      break;
    } else if (!Passes(use, location.writes[i - 1].value)) {
      continue;
    }
    return write.step;
  }
  return 0;
}

bool Locations::MayPassOnStale(Warp& any_warp, const Place& place, const Process& process,
                               const PollTest& test, uint64_t& failed) {
  Location& location = At(place);
  // Here the values are not known, so the poll runs once for each write.
  if (location.irregular) return location.oldest[process.name] < Version(location);
  failed = std::max(failed, location.base + location.oldest[process.name]);
  for (size_t i = failed - location.base; i < location.newest(); ++i) {
    if (!test.Passes(any_warp, location.writes[i].value.data())) {
      failed += failed == location.base + i;
      continue;
    }
    const Write& next = location.writes[i + 1];
    if (next.unordered() || trace_.MayPrecede(next.step, process) || !tree_.Assumes(kPartialOrder))
      return true;
  }
  return false;
}

void Locations::Unblock(Warp& any_warp, const Place& place, const Process& process,
                        std::shared_ptr<const PollTest> test) {
  any_warp_ = &any_warp;
  const Location& location = At(place);
  const Step write = BlockingWrite(location, location.newest(), process, {std::move(test)});
  if (write) trace_.Reverse(write, process.view, process.name);
}

void Locations::WithdrawBatches(const Place& byte) {
  for (const Location& location : blocks_[{byte.owner, byte.address / kBlock}]) {
    if (byte.address - location.address < location.size)
      tree_.Withdraw(kUpdatesCommute, location.name);
  }
}

void Locations::Begin(Warp& any_warp, Use use) {
  any_warp_ = &any_warp;
  use_ = std::move(use);
  accesses_.clear();
  seen_.clear();
  readings_.clear();
  awaited_.clear();
  drawn_ = nullptr;
  commuting_writes_ = 0;
  tree_.lacks_edges |= use_.as_load;
  stored_late_ = offered_late_ = false;
  follows_newest_ = true;
}

void Locations::OnAccess(const Place& place, const AccessEvent& event) {
  for (uint64_t done = 0, size; done < place.size; done += size) {
    size = std::min(place.size - done, kBlock - (place.address + done) % kBlock);
    const Place part{place.owner, place.address + done, size, place.storage + done};
    Location& location = At(part);
    location.accessed_at = trace_.now();
    // The write of an atomic would cut a release sequence short for an access of narrow scope.
    location.loaded_by_atomic |= use_.as_load;
    location.has_narrow_access |= IsNarrow(event);
    if (location.loaded_by_atomic && location.has_narrow_access)
      tree_.Withdraw(kAcquiringUpdatesCommute);
    if (event.kind == AccessKind::kRead && !accesses_.empty() &&
        accesses_.back().location == &location) {
      continue;  // By another lane of a warp that loads as one.
    }
    std::optional<Value> stored;
    if (event.value) stored = Reading(part, event.value + done).value;
    accesses_.push_back({&location, part, &event.agent.warp.cta.launch,
                         use_.as_load ? AccessKind::kRead : event.kind, event.order,
                         Reading(part).value, stored});
  }
}

void Locations::ConflictWithAll(Location& location, bool writes) {
  auto conflict = [&](const Location& with) {
    if (with.writes.back().unordered()) tree_.Withdraw(kUpdatesCommute, with.name);
    for (size_t i = with.First(with.newest()); i <= with.newest(); ++i)
      trace_.Conflicts(with.writes[i].step);
    for (const Reader& reader : with.readers) {
      if (writes) trace_.Conflicts(reader.step);
    }
  };
  conflict(location);
  for (const Location* other : location.overlapping) conflict(*other);
  if (writes) location.readers.clear();
  if (has_fences_) tree_.Withdraw(kFencesCommute);
}

// The step reads the write at `read`. With `races`, it is also tried before that write.
void Locations::AwaitWrite(const Location& location, size_t read, bool races) {
  const Step blocking = races ? BlockingWrite(location, read, trace_.process(), use_) : 0;
  trace_.Races(blocking);
  for (size_t i = location.First(read); i <= read; ++i) {
    const Step write = location.writes[i].step;
    trace_.Needs(write);
    if (use_.test && races && !blocking && !trace_.Precedes(write)) awaited_.push_back(write);
  }
}

void Locations::Load(const Access& access) {
  Location& location = *access.location;
  const auto chosen = std::ranges::find(seen_, &location, &Seen::location);
  const Seen seen = chosen == seen_.end() ? Seen{&location, 0, location.newest(), false} : *chosen;
  if (chosen == seen_.end()) readings_.emplace_back(access.place);
  size_t& oldest = location.oldest[trace_.process().name];
  if (location.irregular) {
    ConflictWithAll(location, false);
    location.open = nullptr;
    location.readers.push_back({trace_.now(), {}});
    oldest = seen.age ? oldest : Version(location);
    return;
  }
  const size_t read = location.newest() - seen.age;
  // A compare-and-swap that has failed could write, had it read another value.
  const bool only_tests = use_.value_unused && (!use_.write || use_.as_load) &&
                          !seen.out_of_order && Passes(use_, location.writes[read].value);
  // A load that only tests its value would gain nothing but order from a later batch.
  for (size_t i = only_tests ? read : location.newest(); i > seen.floor;
       i = location.First(i) - 1) {
    const Write& write = location.writes[i];
    if (write.unordered() && PassesBetween(use_, *write.batch))
      tree_.Withdraw(kUpdatesCommute, location.name);
  }
  AwaitWrite(location, read, !seen.out_of_order);
  if (!only_tests || read >= location.First(location.newest())) location.open = nullptr;
  location.readers.push_back({trace_.now(), only_tests ? use_ : Use{}});
  oldest = std::max(oldest, read);
}

// Whether the step's update commutes with the newest batch, if no read conflicts with it.
bool Locations::MayJoin(const Location& location) const {
  const Batch* open = location.open;
  if (!open || open->sealed || location.irregular || !use_.update ||
      open->update.kind() != use_.update->kind())
    return false;
  return (use_.value_unused && !open->has_results) ||
         tree_.MaySwap(location.name, open->last() + 1);
}

// Whether the step may join the open batch as its last member, although its value would fail the
// waits of `readers`. Each of them must precede some member, and pass on every value in between.
// The last arrival at a barrier, which flips the phase back, is such a step.
bool Locations::EndsBatchAfterReaders(const Location& location, std::span<const Reader> readers) {
  Batch whole = *location.open;
  whole.members.push_back(
      {trace_.now(), WordOf(location.writes.back().value), use_.update->operand});
  const std::optional<std::vector<uint64_t>> values = whole.ValuesBetween();
  const Reader* checked = nullptr;
  return values && std::ranges::all_of(readers, [&](const Reader& reader) {
           auto follows = [&](const Batch::Member& member) {
             return trace_.Knows(trace_.ViewOf(member.step), reader.step);
           };
           auto passes = [&](uint64_t word) { return Passes(reader.use, ValueOf(word)); };
           if (!reader.use.value_unused || !reader.use.test) return false;
           if (!trace_.Precedes(reader.step) &&
               std::ranges::none_of(location.open->members, follows))
             return false;
           const Reader* last = std::exchange(checked, &reader);
           return (last && *last->use.test == *reader.use.test) ||
                  std::ranges::all_of(*values, passes);
         });
}

// `readers` are those that conflict with `write`.
void Locations::AddToBatch(Location& location, Write& write, std::vector<Reader> readers) {
  const Write& last = location.writes.back();
  const uint64_t number = location.base + location.writes.size();
  Batch* batch = location.open;
  const bool alike = batch && batch->update.kind() == use_.update->kind();
  if (MayJoin(location) && (readers.empty() || EndsBatchAfterReaders(location, readers))) {
    batch->sealed = !readers.empty();
    batch->unordered |= !follows_newest_ || !trace_.Precedes(last.step);
  } else {
    const bool races = !trace_.Precedes(last.step);
    if (alike && races && tree_.MaySwap(location.name, number))
      tree_.Withdraw(kTicketsCommute, location.name);
    batch = &batches_.emplace_back(
        Batch{location.name, number, *use_.update, alike ? batch : nullptr, races});
    // If this update ran before any one member of the previous batch, it would commute with the
    // rest.
    const bool swaps =
        alike && readers.empty() && last.unordered() && tree_.MaySwap(location.name, number - 1);
    for (size_t i = location.First(location.newest()); i <= location.newest(); ++i) {
      (swaps ? batch->swaps : batch->conflicts).push_back(location.writes[i].step);
    }
    for (const Reader& reader : readers) batch->conflicts.push_back(reader.step);
  }
  for (Step step : batch->conflicts) trace_.Conflicts(step);
  for (Step step : batch->swaps) trace_.Races(step);
  if (!batch->swaps.empty()) trace_.Needs(trace_.UnionOf(batch->swaps));
  batch->members.push_back({trace_.now(), WordOf(last.value), use_.update->operand});
  location.open = write.batch = batch;
  if (use_.value_unused) return;
  batch->has_results = true;
  if (!tickets_.enabled()) return;
  drawn_ = batch;
  for (size_t i = 0, known = tickets_.Follows(location.name); !known && i <= location.newest();
       ++i) {
    tickets_.NoteValue(location.name, WordOf(location.writes[i].value));
  }
}

void Locations::Store(const Access& access, const Value& value, AccessedRange& range) {
  Location& location = *access.location;
  const Write last = location.writes.back();
  const Name writer = trace_.process().name;
  Write write{trace_.now(), value, nullptr, writer, access.launch->id, access.order.scope};
  write.stored = access.kind == AccessKind::kWrite;
  write.result_awaited = use_.result_awaited;
  location.irregular |= stored_late_;
  if (location.irregular) {
    ConflictWithAll(location, true);
    write.extends = false;
    location.writes.push_back(write);
    return;
  }
  if (write.stored && last.step) {
    const bool follows =
        last.writer == writer || std::ranges::count(access.launch->predecessors, last.launch);
    write.extends =
        follows && access.order.sem == Sem::kRelease && write.scope >= last.scope && last.stored;
    if (last.unordered() && offered_late_) tree_.Withdraw(kUpdatesCommute, location.name);
  }
  std::vector<Reader> readers;
  std::erase_if(location.readers, [&](const Reader& reader) {
    const Use& use = reader.use;
    if (use.value_unused && (write.extends || !use.may_acquire) && Passes(use, value)) return false;
    readers.push_back(reader);
    return true;
  });
  if (use_.update && tree_.Assumes(kUpdatesCommute, location.name)) {
    AddToBatch(location, write, std::move(readers));
    range.update_kind = use_.update->kind();
    range.commutes_with_next = tree_.MaySwap(location.name, write.batch->last() + 1);
  } else {
    location.open = nullptr;
    for (const Reader& reader : readers) trace_.Conflicts(reader.step);
    if (use_.test) AwaitWrite(location, location.newest(), true);
    for (size_t i = location.First(location.newest()); !use_.test && i <= location.newest(); ++i) {
      trace_.Conflicts(location.writes[i].step);
    }
  }
  if (tickets_.Follows(location.name)) tickets_.NoteValue(location.name, WordOf(value));
  location.writes.push_back(write);
  // In another order of the batch, the writer could still read the other members.
  size_t& oldest = location.oldest[writer];
  oldest = std::max(oldest, location.First(location.newest()));
}

bool Locations::End() {
  bool changed = false;
  commuting_writes_ = 0;
  for (const Access& access : accesses_) {
    const Place& place = access.place;
    AccessedRange range{place.owner, place.address, place.address + place.size,
                        access.kind != AccessKind::kRead};
    if (range.writes) {
      const Value value = access.stored.value_or(Reading(place).value);
      if (access.kind == AccessKind::kAtomic && value == access.before) {
        readings_.emplace_back(place);
      } else {
        changed = true;
      }
      Store(access, value, range);
    } else {
      Load(access);
    }
    trace_.AddToFootprint(range);
  }
  use_.as_load = false;
  return changed;
}

}  // namespace sim::search
