#include "analysis/race/sync/weak_memory.h"

#include "analysis/race/report/explain.h"
#include "analysis/race/sync/sequences.h"
#include "program/polling/loops.h"

namespace sim::race {
namespace {

constexpr size_t kMostDescribed = 32;

}  // namespace

uint32_t UnknownWrites(Records& records, const Location& location, const Current& now, int lane,
                       Mask& alike, size_t reads_left, History::HiddenBy rule) {
  auto visible = [&](const StrongAccess& access) {
    const LaneOrder order = Visible(records[access.record], now, rule == History::kAnything);
    const Mask only_to_itself = access.lanes & order.all ? 0 : access.lanes & order.same;
    alike &= only_to_itself & Bit(lane) ? only_to_itself : ~only_to_itself;
    return access.lanes & order.Before(lane);
  };
  uint32_t depth = rule == History::kReadsAlone ? location.old_values.size() : 0;
  for (; depth < location.old_values.size(); ++depth) {
    const StrongAccess& write = location.writes[location.writes.size() - 1 - depth];
    if (visible(write) || !ScopesMeet(records[write.record], now.record)) break;
  }
  for (auto it = location.reads.rbegin(); it != location.reads.rend(); ++it) {
    const StrongAccess& read = *it;
    if (!depth || read.newest <= location.version - depth) break;
    if (reads_left-- == 0) return location.version - read.newest;
    if (read.version > location.version - depth && visible(read))
      depth = location.version - read.version;
  }
  return depth;
}

uint32_t LaneHistory::Unknown(Mask& alike, size_t reads_left, HiddenBy rule) const {
  uint32_t most = UINT32_MAX;
  for (const Location* location : elements_) {
    most = std::min(most, UnknownWrites(records_, *location, now_, lane_, alike, reads_left, rule));
    for (uint32_t i = 0; location != elements_[0] && i < most; ++i) {
      if (location->writes.rbegin()[i].record != elements_[0]->writes.rbegin()[i].record) most = i;
    }
  }
  return most;
}

uint32_t LaneHistory::Readable(HiddenBy rule) const {
  Mask alike = 0;
  return 1 + Unknown(alike, SIZE_MAX, rule);
}

const uint8_t* LaneHistory::Value(uint32_t age) const {
  if (!age) return newest_;
  uint8_t* to = bytes_.data();
  for (const Location* location : elements_) {
    to = std::copy_n(location->old_values.rbegin()[age - 1].bytes.begin(), location->size, to);
  }
  return bytes_.data();
}

bool LaneHistory::Precedes(uint32_t age) const {
  const Location& location = *elements_[0];
  if (age >= location.old_values.size()) return true;
  const StrongAccess& write = location.writes[location.writes.size() - 1 - age];
  const Record& record = records_[write.record];
  return write.lanes & Visible(record, now_, false).Before(lane_) ||
         !ScopesMeet(record, now_.record);
}

void InsertStore(Records& records, Location& location, uint32_t depth, Entry entry,
                 const uint8_t* bytes, Space space) {
  UpdateSequences(records, location, space);
  const Version version = location.version - depth + 1;
  for (Vector<StrongAccess>* accesses : {&location.writes, &location.reads}) {
    for (auto it = accesses->rbegin(); it != accesses->rend(); ++it) {
      StrongAccess& access = *it;
      if (access.newest < version) break;
      for (Version* number : {&access.head, &access.version, &access.newest})
        *number += *number >= version;
    }
  }
  for (Version* number :
       {&location.version, &location.head, &location.folded, &location.folded_head})
    ++*number;
  const StrongAccess store{entry, version, version, version};
  location.writes.insert(location.writes.end() - depth, store);
  OldValue value{{}, StartSequence(records, location, store, space)};
  std::copy_n(bytes, location.size, value.bytes.begin());
  location.old_values.insert(location.old_values.end() - (depth - 1), std::move(value));
}

void StaleReads::Add(World& world, const Current& now, int lane, const Ref& ref,
                     const StrongAccess& missed) {
  const Record &later = now.record, &write = world.records[missed.record];
  if (known_.size() == kMostDescribed || !known_.emplace(later.inst, write.inst).second) return;
  // A poll that misses a write tries again. An access that signals have led to is the likeliest.
  const bool signalled = now.execution().executed.Has(write.epoch);
  const int rank = signalled ? 0 : FindAwait(later.block->grid->facts.kernel, *later.inst) ? 2 : 1;
  Finding read{"data-race/no-fence"};
  if (signalled) {
    auto [rule, fields] = ExplainChain(world, write, missed.lanes, now, lane);
    read = {rule->kind, std::move(fields)};
  }
  read.kernel = later.block->grid->facts.kernel.name();
  read.fields.insert(read.fields.end(), {{"access", world.Cite(EventOf(later, Bit(lane)))},
                                         {"writes", later.writes()},
                                         {"place", Describe(ref)},
                                         {"other", world.Cite(EventOf(write, missed.lanes))}});
  ranked_.emplace(rank, std::move(read));
}

std::vector<Finding> StaleReads::Take() {
  std::vector<Finding> reads;
  for (auto& [rank, read] : ranked_) reads.push_back(std::move(read));
  *this = {};
  return reads;
}

}  // namespace sim::race
