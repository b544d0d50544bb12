#include "search/locations.h"

#include <algorithm>

#include "machine/machine.h"

namespace sim::search {
namespace {

constexpr uint64_t kBlock = sizeof(Value);
constexpr Name kFenceOrder = ~Name{0};

Value ValueAt(const uint8_t* bytes, uint64_t size) {
  Value value{};
  std::memcpy(value.data(), bytes, size);
  return value;
}

}  // namespace

Locations::Location& Locations::At(const Place& place) {
  std::deque<Location>& block = blocks_[{place.object, place.address / kBlock}];
  auto found = std::ranges::find_if(block, [&](const Location& location) {
    return location.address == place.address && location.size == place.size;
  });
  const Value value = ValueAt(place.storage, place.size);
  if (found == block.end()) {
    Location& fresh = block.emplace_back(Location{place.address, place.size, {{.value = value}}});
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
    location.writes = {{.value = value}};
    location.oldest.clear();
    location.addend.reset();
  }
  return location;
}

size_t Locations::Version(const Location& location) {
  size_t version = location.writes.size();
  for (const Location* other : location.overlapping) version += other->writes.size();
  return version;
}

bool Locations::Passes(const Use& use, const Value& value) const {
  return !use.test || use.test->Matters(*host_, value.data());
}

// A load that does not use its value gains only order from a later write that passes and extends.
// So reading the oldest of such a run stands for reading any.
size_t Locations::OldestAlike(const Location& location, size_t index) const {
  const std::vector<Write>& writes = location.writes;
  if (!use_.value_unused || !tree_.Assumes(kPartialOrder) || !Passes(use_, writes[index].value))
    return index;
  while (index && (writes[index].extends || !use_.may_acquire) &&
         Passes(use_, writes[index - 1].value)) {
    --index;
  }
  return index;
}

// The latest write, up to number `read`, before which the process could have run its access.
Step Locations::BlockingWrite(const Location& location, size_t read, const Process& process,
                              const Use& use) {
  for (size_t i = read; i > 0; --i) {
    const Write& write = location.writes[i];
    const bool known = write.step == trace_.now() || trace_.Knows(process.view, write.step);
    if (known && !write.unordered) break;
    if (known || !Passes(use, location.writes[i - 1].value)) continue;
    if (write.unordered) tree_.Withdraw(kAddsCommute);
    return write.step;
  }
  return 0;
}

bool Locations::MayPassOnStale(Warp& host, const Place& place, const Process& process,
                               const PollTest& test) {
  Location& location = At(place);
  // With no history to go by, the poll runs once for each write, and is offered what there is.
  if (location.irregular) return location.oldest[process.name] < Version(location);
  for (size_t i = location.oldest[process.name]; i + 1 < location.writes.size(); ++i) {
    const Write& next = location.writes[i + 1];
    if ((next.unordered || trace_.Knows(process.view, next.step) ||
         !tree_.Assumes(kPartialOrder)) &&
        test.Passes(host, location.writes[i].value.data())) {
      return true;
    }
  }
  return false;
}

void Locations::Unblock(Warp& host, const Place& place, const Process& process,
                        const PollTest& test) {
  host_ = &host;
  const Location& location = At(place);
  const Use use{std::shared_ptr<const PollTest>(std::shared_ptr<void>(), &test)};
  const Step write = BlockingWrite(location, location.writes.size() - 1, process, use);
  if (write) trace_.Reverse(write, process.view, process.name);
}

void Locations::Begin(Warp& host, Use use) {
  host_ = &host;
  use_ = std::move(use);
  accesses_.clear();
  seen_.clear();
  readings_.clear();
  stored_late_ = offered_late_ = false;
}

void Locations::OnAccess(const Place& place, const AccessEvent& event) {
  for (uint64_t done = 0, size; done < place.size; done += size) {
    size = std::min(place.size - done, kBlock - (place.address + done) % kBlock);
    const Place part{place.object, place.address + done, size, place.storage + done};
    Location& location = At(part);
    location.accessed_at = trace_.now();
    if (event.kind == AccessKind::kRead && !accesses_.empty() &&
        accesses_.back().location == &location) {
      continue;  // By another lane of a warp that loads as one.
    }
    std::optional<Value> stored;
    if (event.value) stored = ValueAt(event.value + done, size);
    accesses_.push_back({&location, part, &event.agent.inst, &event.agent.warp.cta.launch,
                         event.kind, event.order, ValueAt(part.storage, size), stored});
  }
}

// An atomic reads the newest write. The model also lets it precede a store that nothing orders it
// after, and if that store is earlier in every order of steps, no execution here shows that.
void Locations::CheckLateUpdate(const Location& location, size_t offered) {
  const std::vector<Write>& writes = location.writes;
  for (size_t age = 1; age < std::min(offered, writes.size()); ++age) {
    const Write& overtaken = writes.end()[-age];
    if (!location.irregular && !overtaken.stored) continue;
    if (!trace_.Precedes(overtaken.step) || !Passes(use_, writes.end()[-age - 1].value)) continue;
    tree_.doubts.insert(Str(use_.update->origin->opcode, " at ", Where(*use_.update),
                            " may precede a store that ran before it, which is not searched"));
  }
}

// An older write needs trying here only if the one that overwrote it precedes the reader. If not,
// the reversal of their race leads to the same read.
uint32_t Locations::ChooseWrite(const Place& place, std::span<const uint8_t* const> values) {
  Location& location = At(place);
  if (use_.update) {
    CheckLateUpdate(location, values.size());
    return 0;
  }
  if (!seen_.empty() && seen_.back().location == &location) {
    return std::min(seen_.back().age, values.size() - 1);
  }
  const std::vector<Write>& writes = location.writes;
  const size_t newest = writes.size() - 1, offered = values.size();
  location.irregular |= offered > writes.size();
  for (size_t age = 0; age < offered && !location.irregular; ++age) {
    location.irregular = ValueAt(values[age], place.size) != writes[newest - age].value;
  }
  std::vector<size_t> ages;
  for (size_t age = 0; age < (use_.newest_only ? 1 : offered); ++age) {
    if (age && !Passes(use_, ValueAt(values[age], place.size))) continue;
    const bool needed = !age || location.irregular || !tree_.Assumes(kPartialOrder) ||
                        trace_.Precedes(writes[newest - age + 1].step);
    if (!location.irregular && !use_.newest_only) {
      age = std::min(newest - OldestAlike(location, newest - age), offered - 1);
    }
    if (needed) ages.push_back(age);
  }
  const uint32_t option = tree_.Choose(ages.size());
  seen_.push_back({&location, ages[option], offered, option > 0});
  readings_.push_back({place, ValueAt(values[ages[option]], place.size)});
  return ages[option];
}

uint32_t Locations::ChooseStorePosition(uint32_t count) {
  offered_late_ = true;
  const uint32_t position = tree_.Choose(count);
  stored_late_ |= position > 0;
  return position;
}

// The order of fence.sc only limits stale reads and late stores. So it matters only if one of
// those, which the order of steps does not already give, is refused.
void Locations::OnSeqCstFence() {
  if (tree_.Assumes(kFencesCommute)) {
    unordered_fences_ |= !trace_.Precedes(last_fence_);
  } else {
    trace_.Touches({kFenceOrder, 0, 1, true});
    trace_.Conflicts(last_fence_);
  }
  last_fence_ = trace_.now();
}

void Locations::NoteRefusal() {
  if (unordered_fences_) tree_.Withdraw(kFencesCommute);
}

void Locations::ConflictWithAll(Location& location, bool writes) {
  auto conflict = [&](const Location& with) {
    for (size_t i = with.writes.back().group; i < with.writes.size(); ++i) {
      if (with.writes[i].unordered) tree_.Withdraw(kAddsCommute);
      trace_.Conflicts(with.writes[i].step);
    }
    for (const Reader& reader : with.readers) {
      if (writes) trace_.Conflicts(reader.step);
    }
  };
  conflict(location);
  for (const Location* other : location.overlapping) conflict(*other);
  if (writes) location.readers.clear();
  NoteRefusal();
}

void Locations::Load(const Access& access) {
  Location& location = *access.location;
  const std::vector<Write>& writes = location.writes;
  const auto chosen = std::ranges::find(seen_, &location, &Seen::location);
  const Seen seen = chosen == seen_.end() ? Seen{&location, 0, 1, false} : *chosen;
  if (chosen == seen_.end()) {
    readings_.push_back({access.place, ValueAt(access.place.storage, access.place.size)});
  }
  size_t& oldest = location.oldest[trace_.process().name];
  location.addend.reset();
  if (location.irregular) {
    ConflictWithAll(location, false);
    location.readers.push_back({trace_.now(), {}});
    oldest = seen.age ? oldest : Version(location);
    return;
  }
  const size_t read = writes.size() - 1 - seen.age;
  const bool is_load = access.inst->traits.update == UpdateOp::kOther;
  for (size_t i = oldest; is_load && i + 1 < writes.size(); ++i) {
    const bool refused = i + seen.offered < writes.size() && trace_.Precedes(writes[i + 1].step);
    const bool suspect = writes[i + 1].unordered || (refused && unordered_fences_);
    if (!suspect || !Passes(use_, writes[i].value)) continue;
    tree_.Withdraw(writes[i + 1].unordered ? kAddsCommute : kFencesCommute);
  }
  for (size_t i = writes[read].group; i <= read; ++i) trace_.Needs(writes[i].step);
  if (!seen.out_of_order) trace_.Races(BlockingWrite(location, read, trace_.process(), use_));
  const bool indifferent = !seen.out_of_order && Passes(use_, writes[read].value);
  location.readers.push_back({trace_.now(), indifferent ? use_ : Use{}});
  oldest = std::max(oldest, read);
}

void Locations::Store(const Access& access, const Value& value) {
  Location& location = *access.location;
  std::vector<Write>& writes = location.writes;
  const Write last = writes.back();
  const Name writer = trace_.process().name;
  Write write{trace_.now(),      value, true, false, writes.size(), writer, access.launch->id,
              access.order.scope};
  location.irregular |= stored_late_;
  if (location.irregular) {
    ConflictWithAll(location, true);
    write.extends = false;
    writes.push_back(write);
    return;
  }
  if (access.kind == AccessKind::kWrite && last.step) {
    const bool follows =
        last.writer == writer || std::ranges::count(access.launch->predecessors, last.launch);
    write.extends =
        follows && access.order.sem == Sem::kRelease && write.scope >= last.scope && last.stored;
    if (last.writer != writer && !offered_late_ && trace_.Precedes(last.step)) NoteRefusal();
    if (last.unordered && offered_late_) tree_.Withdraw(kAddsCommute);
  }
  write.stored = access.kind == AccessKind::kWrite;
  std::vector<Step> conflicts;
  std::erase_if(location.readers, [&](const Reader& reader) {
    const Use& use = reader.use;
    if (use.value_unused && (write.extends || !use.may_acquire) && Passes(use, value)) return false;
    conflicts.push_back(reader.step);
    return true;
  });
  std::optional<uint64_t> addend;
  if (access.inst->traits.update == UpdateOp::kIntegerAdd && tree_.Assumes(kAddsCommute) &&
      (access.kind == AccessKind::kReduce ||
       (use_.value_unused && !use_.may_acquire && !use_.test))) {
    addend = (sim::Load<uint64_t>(value.data()) - sim::Load<uint64_t>(last.value.data())) &
             LowBits(8 * location.size);
  }
  if (addend && addend == location.addend && conflicts.empty()) {
    write.group = last.group;
    write.unordered = last.unordered || !trace_.Precedes(last.step);
    for (size_t i = last.group; write.unordered && !last.unordered && i < writes.size(); ++i) {
      writes[i].unordered = true;
    }
    conflicts = location.before_adds;
  } else if (use_.test) {
    for (size_t i = last.group; i < writes.size(); ++i) trace_.Needs(writes[i].step);
    trace_.Races(BlockingWrite(location, writes.size() - 1, trace_.process(), use_));
  } else {
    for (size_t i = last.group; i < writes.size(); ++i) conflicts.push_back(writes[i].step);
  }
  for (Step step : conflicts) trace_.Conflicts(step);
  location.addend = addend;
  if (addend) location.before_adds = std::move(conflicts);
  // Another order of the adds would make this one older.
  location.oldest[writer] = addend ? std::max(location.oldest[writer], write.group) : writes.size();
  writes.push_back(write);
}

bool Locations::End() {
  bool changed = false;
  for (const Access& access : accesses_) {
    const Place& place = access.place;
    const bool writes = access.kind != AccessKind::kRead;
    trace_.Touches({place.object, place.address, place.address + place.size, writes});
    if (!writes) {
      Load(access);
      continue;
    }
    const Value value = access.stored.value_or(ValueAt(place.storage, place.size));
    if (access.kind == AccessKind::kAtomic && value == access.before) {
      readings_.push_back({place, value});
    } else {
      changed = true;
    }
    Store(access, value);
  }
  return changed;
}

}  // namespace sim::search
