// Shadow memory: for each byte, the accesses that a later one could race with.
#pragma once

#include <deque>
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
  // The accesses to the previous value. A store that repeats the present value is harmless only if
  // it follows these, or the copy of that value which `Accesses::Overwrite` adds to `old_reads`.
  List old_writes, old_reads;

  std::array<List*, 4> lists() { return {&writes, &reads, &old_writes, &old_reads}; }
  bool operator==(const Cell& other) const { return !std::memcmp(this, &other, sizeof other); }
};

// The longer lists. Cells share one until they differ.
class Lists {
 public:
  std::span<const Entry> Entries(const List& list) const {
    if (list.is_long()) return lists_[list.lanes].entries();
    return {static_cast<const Entry*>(&list), list.record ? 1u : 0u};
  }
  // Makes `list`, which is not empty, a long one that no other cell shares. Returns its last entry.
  Entry& Own(List& list);
  // Adds to a list that `Own` has prepared. Each time that it has doubled, this calls
  // `prune(entries)`, which clears the lanes that need not be kept.
  template <class Prune>
  void Push(const List& list, Entry entry, Prune prune) {
    Long& own = lists_[list.lanes];
    if (!own.many && own.size < own.few.size()) {
      own.few[own.size++] = entry;
      return;
    }
    if (!own.many) own.many = Counted<Many>({{own.few.begin(), own.few.end()}, kLeastLimit});
    auto& [entries, limit] = own.many.Mutable();
    entries.push_back(entry);
    if (entries.size() < limit) return;
    prune(entries);
    std::erase_if(entries, [](const Entry& old) { return !old.lanes; });
    limit = std::max<uint32_t>(2 * entries.size(), kLeastLimit);
  }

  // Makes `list` a copy of `other`.
  void Assign(List& list, List other) {
    if (other.is_long()) ++lists_[other.lanes].owners;
    Clear(list);
    list = other;
  }
  // `count` more cells hold `list`, or the lists of `cell`.
  void Share(const List& list, int count) {
    if (list.is_long()) lists_[list.lanes].owners += count;
  }
  void Share(Cell& cell, int count) {
    for (const List* list : cell.lists()) Share(*list, count);
  }
  void Clear(List& list) {
    Disown(list);
    list = {};
  }
  void Clear(Cell& cell) {
    for (const List* list : cell.lists()) Disown(*list);
    cell = {};
  }
  // Enters a plain store. If it `changes` the value, the accesses until now become the old ones.
  void Overwrite(Cell& cell, Entry store, bool changes) {
    Disown(changes ? cell.old_writes : cell.writes);
    Disown(changes ? cell.old_reads : cell.reads);
    if (changes) cell.old_writes = cell.writes, cell.old_reads = cell.reads;
    cell.reads = {};
    cell.writes = {store};
  }
  // Marks the records that the lists hold. Returns how much work that took.
  size_t Mark(LiveRecords& live) const;

 private:
  static constexpr uint32_t kLeastLimit = 16;
  struct Many {
    Vector<Entry> entries;
    uint32_t limit;
  };
  // Most lists have an entry for each of a few warps, and then fit one cache line.
  struct Long {
    uint32_t owners = 0, size = 0;
    Counted<Many> many;  // If set, it has the entries, and not `few`.
    std::array<Entry, 6> few;

    std::span<const Entry> entries() const {
      return many ? std::span<const Entry>(many->entries) : std::span(few).first(size);
    }
  };
  void Disown(const List& list) {
    if (list.is_long() && --lists_[list.lanes].owners == 0) Free(list.lanes);
  }
  [[gnu::noinline]] void Free(uint32_t index) {
    lists_[index].many = {};
    free_.push_back(index);
  }

  Vector<Long> lists_;
  Vector<uint32_t> free_;
};

// The bytes of a page that `count` consecutive lanes access: `size` each, `stride` apart.
struct Run {
  uint16_t offset, size;
  uint8_t lane, count;
  int16_t stride;

  // Packs the fields in a register. A copy of fields that were stored one by one would stall.
  static Run Of(uint16_t offset, uint16_t size, uint8_t lane, uint8_t count, int16_t stride = 0) {
    return std::bit_cast<Run>(offset | uint64_t{size} << 16 | uint64_t{lane} << 32 |
                              uint64_t{count} << 40 | uint64_t{uint16_t(stride)} << 48);
  }
  Mask lanes() const { return LowBits(count) << lane; }
  uint32_t begin() const { return offset + std::min((count - 1) * stride, 0); }
  uint32_t end() const { return offset + std::max((count - 1) * stride, 0) + size; }
  bool operator==(const Run&) const = default;
};

struct LoggedRun : Run {
  uint32_t record;
  Mask changed;  // Of a write: the lanes that stored another value than was there.
};

// A page's cells are as large as the accesses to it allow, so a tile moved by TMA costs a few cells
// and a byte flag gets its own.
struct Page {
  static constexpr int kBits = 9;
  static constexpr uint32_t kSize = 1 << kBits;
  static constexpr uint32_t kWord = 4, kMaxElement = 16;

  Vector<Cell> cells;
  Vector<Counted<Location>> locations;  // By word, if there are any.
  int cell_bits = kBits + 1;            // No cells yet.
  // Accesses to global memory that are newer than the cells, in order; see page_log.cc. Only a page
  // with no cells and no locations has writes here, and they are among the first `logged_writes`.
  uint32_t logged_writes = 0;
  Vector<LoggedRun> log;
  uint32_t compact_at = 0;
  uint32_t widest_location = 1;

  // The cells of exactly the bytes from `begin` to `end`.
  std::span<Cell> Split(Lists& lists, uint32_t begin, uint32_t end) {
    const int bits = std::countr_zero(begin | end);
    if (bits < cell_bits) Refine(lists, bits);
    return {&cells[begin >> cell_bits], (end - begin) >> cell_bits};
  }
  void Refine(Lists& lists, int bits);

  // Calls `update(cell, begin, end)` once for each stretch of equal cells in those bytes, and gives
  // the whole stretch the result.
  template <class Update>
  void UpdateCells(Lists& lists, uint32_t begin, uint32_t end, Update update) {
    const std::span<Cell> range = Split(lists, begin, end);
    const int bits = cell_bits;
    for (size_t first = 0, last; first < range.size(); first = last) {
      Cell& cell = range[first];
      for (last = first + 1; last < range.size() && range[last] == cell;) ++last;
      const int others = last - first - 1;
      if (others) lists.Share(cell, -others);
      update(cell, begin + (first << bits), begin + (last << bits));
      if (!others) continue;
      lists.Share(cell, others);
      std::fill_n(&cell + 1, others, cell);
    }
  }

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
};

// Divides an access of `size` bytes by each of `lanes` into runs of adjacent or of equal bytes, and
// the runs among the pages. Calls `visit(run, distance, done)`, where the run begins `distance`
// bytes from `start`, and `done` bytes into its first lane's.
template <class Visit>
void ForEachRun(uint64_t start, uint64_t size, Mask lanes, const Spread* spread, Visit visit) {
  const Mask adjacent = spread ? spread->adjacent & lanes : 0;
  const Mask repeated = spread ? spread->repeated & lanes : 0;
  for (uint64_t done = 0; lanes;) {
    const int lane = FirstLane(lanes);
    const int64_t distance = (spread ? spread->offsets[lane] : 0) + done;
    const uint32_t offset = (start + distance) % Page::kSize, room = Page::kSize - offset;
    const uint32_t part = std::min<uint64_t>(size - done, room);
    uint32_t count = 1, stride = 0;
    if (part == size && repeated >> lane & 2) {
      count += std::countr_one(repeated >> lane >> 1);
    } else if (part == size && adjacent >> lane & 2) {
      count += std::countr_one(adjacent >> lane >> 1);
      if (count * part > room) count = room / part;
      stride = count > 1 ? part : 0;
    }
    const Run run = Run::Of(offset, part, lane, count, stride);
    visit(run, distance, done);
    done = done + part == size ? 0 : done + part;
    if (!done) lanes &= ~run.lanes();
  }
}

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
    Page* page = FindPage(offset);
    return page ? *page : AddPage(offset >> Page::kBits);
  }

  // Null if nothing has touched it.
  Page* FindPage(uint64_t offset) const {
    const uint64_t index = offset >> Page::kBits;
    return index < pages_.size() && pages_[index] ? &*pages_[index] : nullptr;
  }

  // Marks the records that it holds outside of `Lists`. Returns how much work that took.
  size_t Mark(LiveRecords& live) const;
  // Sets the bytes that it has seen written.
  void MarkWritten(Records& records, std::vector<bool>& bytes) const;
  void Clear(Lists& lists);
  void Clear(Lists& lists, uint64_t offset, uint64_t size);

 private:
  Page& AddPage(uint64_t index);

  Vector<Counted<Page>> pages_;
};

// A warp's read of a buffer that no running launch had written. Only a later write can race with
// it, so it stays out of the pages until there is one.
struct PendingRead {
  uint64_t start;
  uint32_t record;
  Mask lanes;
  uint16_t size;
  bool scattered;  // It has the next of `BufferShadow::spreads`. Otherwise its lanes are adjacent.
};

// The shadow of a buffer in global memory.
struct BufferShadow : Shadow {
  Deque<PendingRead> pending_reads;
  Deque<Spread> spreads;
  LaunchSet users, writers;  // Of the accesses that have been entered.
  Counted<Grid> deferred;    // The last launch whose atomics on it have been put off.
  uint8_t deferred_element = 0;

  size_t Mark(LiveRecords& live) const {
    for (const PendingRead& read : pending_reads) live[read.record] = true;
    return pending_reads.size() + Shadow::Mark(live);
  }
};

}  // namespace sim::race
