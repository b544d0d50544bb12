#include "analysis/race/shadow.h"

#include <algorithm>

namespace sim::race {

uint32_t History::Add(Record record) {
  ++added_;
  if (free_records_.empty()) {
    records_.push_back(std::move(record));
    return static_cast<uint32_t>(records_.size() - 1);
  }
  uint32_t index = free_records_.back();
  free_records_.pop_back();
  records_[index] = std::move(record);
  return index;
}

// A copy of `list` in a new block.
List History::Spill(List& list, uint32_t capacity_bits) {
  std::vector<uint32_t>& free = free_blocks_[capacity_bits];
  if (free.empty()) {
    free.push_back(static_cast<uint32_t>(blocks_.size()));
    blocks_.resize(blocks_.size() + (size_t{1} << capacity_bits));
  }
  uint32_t offset = free.back();
  free.pop_back();
  std::span<Entry> entries = Entries(list);
  std::copy(entries.begin(), entries.end(), &blocks_[offset]);
  uint32_t shape = capacity_bits << kCountBits | static_cast<uint32_t>(entries.size());
  return {.record = shape, .spilled = true, .lanes = offset};
}

List History::Copy(List& list) {
  return list.spilled ? Spill(list, list.record >> kCountBits) : list;
}

void History::Push(List& list, Entry entry) {
  if (!list.record) {
    list = entry;
    return;
  }
  if (!list.spilled || Full(list)) {
    List larger = Spill(list, list.spilled ? (list.record >> kCountBits) + 1 : 2);
    Clear(list);
    list = larger;
  }
  blocks_[list.lanes + (list.record & kCountMask)] = entry;
  ++list.record;
}

void History::Truncate(List& list, size_t count) {
  if (count == 0) return Clear(list);
  if (list.spilled) list.record = (list.record & ~kCountMask) | static_cast<uint32_t>(count);
}

void History::Collect(const std::vector<Shadow*>& shadows, Actors& actors) {
  std::vector<bool> held(records_.size()), named(actors.size());
  size_t work = 0;
  for (Shadow* shadow : shadows) {
    shadow->ForEach([&](Cell& cell, uint64_t, uint32_t) {
      ++work;
      for (List* list : {&cell.writes, &cell.reads}) {
        for (const Entry& entry : Entries(*list)) held[entry.record] = true;
      }
    });
  }
  free_records_.clear();
  for (uint32_t index = static_cast<uint32_t>(records_.size()); index-- > 1;) {
    Record& record = records_[index];
    if (held[index]) {
      named[record.stamp.actor] = named[record.issuer] = true;
    } else {
      record = {};
      free_records_.push_back(index);
    }
  }
  actors.Reclaim(named);
  added_ = 0;
  actors_collected_ = actors.size();
  allowance_ = kLeastAllowance + work / 8 + (records_.size() - free_records_.size());
}

void Shadow::Refine(History& history, Page& page, int bits) {
  auto cells = std::make_unique<Cell[]>(kPageSize >> bits);
  uint64_t parts = uint64_t{1} << (page.cell_bits - bits);
  for (uint64_t i = 0; i < kPageSize >> page.cell_bits; ++i) {
    Cell& old = page.cells[i];
    cells[i * parts] = old;
    for (uint64_t part = 1; part < parts; ++part) {
      cells[i * parts + part] = {history.Copy(old.writes), history.Copy(old.reads)};
    }
  }
  page = {std::move(cells), bits};
}

void Shadow::Clear(History& history) {
  ForEach([&](Cell& cell, uint64_t, uint32_t) {
    history.Clear(cell.writes);
    history.Clear(cell.reads);
  });
  pages_.clear();
}

void Shadow::Clear(History& history, uint64_t offset, uint64_t end) {
  while (offset < end && offset >> kPageBits < pages_.size()) {
    auto [cells, bits] = Cells(history, offset, end);
    for (Cell& cell : cells) {
      history.Clear(cell.writes);
      history.Clear(cell.reads);
    }
    offset += cells.size() << bits;
  }
}

}  // namespace sim::race
