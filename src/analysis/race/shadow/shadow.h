// Shadow memory: for each byte, the accesses that a later one could race with.
#pragma once

#include <span>

#include "analysis/race/shadow/location.h"

namespace sim::race {

// A list of entries: none, one, or the number of a longer one in `Lists`.
struct List : Entry {
  static constexpr uint32_t kLong = ~uint32_t{0};
  bool is_long() const { return record == kLong; }
  bool empty() const { return !record; }
  bool operator==(const List&) const = default;
};

// As in FastTrack, the last write and the reads since. There are several writes only if they store
// one value, or are asynchronous reductions.
struct Cell {
  List writes, reads;
  // Those of the value before. A second store of this one is harmless only if it follows them.
  List old_writes, old_reads;

  std::array<List*, 4> lists() { return {&writes, &reads, &old_writes, &old_reads}; }
  bool operator==(const Cell&) const = default;
};

// The longer lists. Cells share one until they differ.
class Lists {
 public:
  std::span<const Entry> Entries(const List& list) const {
    if (list.is_long()) return lists_[list.lanes].entries;
    return {static_cast<const Entry*>(&list), list.record ? 1u : 0u};
  }
  // Makes `list` a long one that no other cell shares.
  Vector<Entry>& Mutable(List& list);
  // Whether it has doubled since this last held. It must be mutable.
  bool Grown(const List& list) const {
    return lists_[list.lanes].entries.size() >= lists_[list.lanes].limit;
  }
  void SetLimit(const List& list);

  // `count` more cells hold it.
  void Share(Cell& cell, int count) {
    for (const List* list : cell.lists()) {
      if (list->is_long()) lists_[list->lanes].owners += count;
    }
  }
  void Clear(List& list) {
    if (list.is_long() && --lists_[list.lanes].owners == 0) free_.push_back(list.lanes);
    list = {};
  }
  size_t Mark(std::vector<bool>& live) const;

 private:
  static constexpr uint32_t kLeastLimit = 16;
  struct Long {
    Vector<Entry> entries;
    uint32_t owners = 0, limit = 0;
  };
  Vector<Long> lists_;
  Vector<uint32_t> free_;
};

// Reads by `count` consecutive lanes, `stride` bytes apart.
struct ReadRun {
  uint32_t record;
  uint16_t offset, size;
  uint8_t lane, count;
  int16_t stride;
};

// A page's cells are as large as the accesses to it allow, so a tile moved by TMA costs a few cells
// and a byte flag gets its own.
struct Page {
  static constexpr int kBits = 9;
  static constexpr uint32_t kSize = 1 << kBits;
  static constexpr uint32_t kWord = 4, kMaxElement = 16;

  Vector<Cell> cells;
  int cell_bits = kBits + 1;  // No cells yet.
  // Most global memory is only read, so its reads wait here until a write comes to the page.
  Vector<ReadRun> reads;
  uint32_t compact_at = 0;
  Vector<Counted<Location>> locations;  // By word, if there are any.

  // The cells of exactly the bytes from `begin` to `end`.
  std::span<Cell> Split(Lists& lists, uint32_t begin, uint32_t end) {
    const int bits = std::countr_zero(begin | end);
    if (bits < cell_bits) Refine(lists, bits);
    return {&cells[begin >> cell_bits], (end - begin) >> cell_bits};
  }
  void Refine(Lists& lists, int bits);

  // Calls `visit(location)` for each that overlaps those bytes.
  template <class Visit>
  void ForEachLocation(uint32_t begin, uint32_t end, Visit visit) {
    if (locations.empty()) return;
    for (uint32_t word = (begin & -widest_location) / kWord; word * kWord < end; ++word) {
      for (Counted<Location>* at = &locations[word]; *at; at = &(*at)->next) {
        if ((*at)->offset < end && begin < (*at)->offset + uint32_t{(*at)->size}) visit(**at);
      }
    }
  }
  Location& LocationAt(uint32_t offset, uint32_t size, uint64_t& last_id);
  uint32_t widest_location = 1;
};

// The pages of one buffer, or of one CTA's shared or tensor memory.
class Shadow {
 public:
  // Calls `visit(page, begin, end, done)` for each page's part of `size` bytes at `offset`.
  template <class Visit>
  void ForRange(uint64_t offset, uint64_t size, Visit visit) {
    for (uint64_t done = 0; done < size;) {
      const uint32_t begin = (offset + done) % Page::kSize;
      const uint32_t end = std::min<uint64_t>(begin + size - done, Page::kSize);
      visit(PageAt(offset + done), begin, end, done);
      done += end - begin;
    }
  }
  Page& PageAt(uint64_t offset) {
    const uint64_t index = offset >> Page::kBits;
    if (index >= pages_.size()) pages_.resize(index + 1);
    return pages_[index].Mutable();
  }

  // Marks the records that it holds outside of `Lists`. Returns how much work that took.
  size_t Mark(std::vector<bool>& live) const;
  // Sets the bytes that it has seen written.
  void MarkWritten(std::vector<bool>& bytes) const;
  void Clear(Lists& lists);
  void Clear(Lists& lists, uint64_t offset, uint64_t size);

 private:
  Vector<Counted<Page>> pages_;
};

}  // namespace sim::race
