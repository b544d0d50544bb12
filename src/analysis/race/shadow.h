// Shadow memory: for each location, the accesses that a later one could race with.
#pragma once

#include <span>

#include "analysis/race/threads.h"

namespace sim::race {

// What a strong write signals to those who read it.
struct Signal {
  Offers offers;
  Flow flow;
};

// One execution of an instruction by a warp, or one kind of access by an asynchronous operation.
struct Record {
  // The verdict on this record for the access numbered `judged_for`. Its `clean` lanes are in order
  // with every lane of that access; its `own` lanes, only with the same lane.
  uint64_t judged_for = 0;
  Mask clean = 0, own = 0;

  const Inst* inst = nullptr;  // Null for a summary, which keeps only the signals of old writes.
  Counted<Block> block;
  Counted<Signal> signal;
  Stamp stamp;       // Of its completion.
  Actor issuer = 0;  // Its warp.
  Order order;
  Strand strand = Strand::kThread;
  AccessKind kind = AccessKind::kRead;
  uint8_t warp = 0;
  uint8_t size = 0, element = 0;  // In bytes, of a strong access.
  bool collective = false;        // Performed by the warp as a whole.
  bool awaited = false;           // A poll that found the one value which ends its loop.

  bool Is(Role role) const { return inst->traits.role == role; }
  bool strong() const { return order.sem != Sem::kWeak; }
  bool async() const { return strand != Strand::kThread; }
  bool writes() const { return kind != AccessKind::kRead; }
  bool updates() const { return kind == AccessKind::kAtomic || kind == AccessKind::kReduce; }
};

struct Entry {
  uint32_t record : 28 = 0;
  uint32_t pooled : 1 = 0;    // It, or a forgotten update before it, released into the pool.
  uint32_t observed : 1 = 0;  // A strong write that a strong read has seen.
  uint32_t lossy : 1 = 0;     // Relaxed updates before this one were forgotten.
  uint32_t spilled : 1 = 0;   // Private to `History`.
  Mask lanes = 0;
  bool operator==(const Entry& other) const {
    return std::bit_cast<uint64_t>(*this) == std::bit_cast<uint64_t>(other);
  }
};

// A list of entries, oldest first. It holds one itself, and more in a block of its `History`.
using List = Entry;

struct Cell {
  List writes, reads;
  bool operator==(const Cell&) const = default;
};

class Shadow;

// The records, and the blocks of the longer lists.
class History {
 public:
  History() : records_(1) {}

  Record& operator[](uint32_t record) { return records_[record]; }
  // Invalidates references to records.
  uint32_t Add(Record record);

  // Valid until a list grows.
  std::span<Entry> Entries(List& list) {
    if (!list.spilled) return {&list, list.record ? 1u : 0u};
    return {&blocks_[list.lanes], list.record & kCountMask};
  }
  // Whether the next `Push` takes a larger block.
  bool Full(const List& list) const {
    return list.spilled && (list.record & kCountMask) == 1u << (list.record >> kCountBits);
  }
  void Push(List& list, Entry entry);
  void Truncate(List& list, size_t count);
  void Clear(List& list) {
    if (list.spilled) free_blocks_[list.record >> kCountBits].push_back(list.lanes);
    list = {};
  }
  List Copy(List& list);
  template <class Predicate>
  void EraseIf(List& list, Predicate erase) {
    size_t kept = 0;
    std::span<Entry> entries = Entries(list);
    for (const Entry& entry : entries) {
      if (!erase(entry)) entries[kept++] = entry;
    }
    Truncate(list, kept);
  }

  // Whether enough records and actors were made since the last `Collect` to pay for another.
  bool Due(const Actors& actors) const {
    return added_ + 16 * (actors.size() - actors_collected_) > allowance_;
  }
  // Frees the records that no shadow holds, and the actors that only those named.
  void Collect(const std::vector<Shadow*>& shadows, Actors& actors);

 private:
  // A spilled list keeps its block's offset in `lanes`, and log2(capacity) and count in `record`.
  static constexpr int kCountBits = 16;
  static constexpr uint32_t kCountMask = LowBits(kCountBits);
  static constexpr size_t kLeastAllowance = 1 << 14;

  List Spill(List& list, uint32_t capacity_bits);

  std::vector<Record> records_;
  std::vector<uint32_t> free_records_;
  std::vector<Entry> blocks_;
  std::array<std::vector<uint32_t>, kCountBits> free_blocks_;
  size_t added_ = 0, actors_collected_ = 0, allowance_ = kLeastAllowance;
};

// The cells of one buffer, or of one CTA's shared or tensor memory. A page's cells are as large as
// the accesses to it allow, so a tile moved by TMA costs a few cells and a byte flag gets its own.
class Shadow {
 public:
  static constexpr int kPageBits = 9;
  static constexpr uint64_t kPageSize = 1 << kPageBits;

  struct Run {
    std::span<Cell> cells;
    int cell_bits;
  };
  // The cells of the bytes from `offset` to `end` or to the end of the page, whichever is first.
  Run Cells(History& history, uint64_t offset, uint64_t end) {
    uint64_t index = offset >> kPageBits, first = offset & (kPageSize - 1);
    uint64_t last = std::min(end - (index << kPageBits), kPageSize);
    if (index >= pages_.size()) pages_.resize(index + 1);
    Page& page = pages_[index];
    int bits = std::countr_zero(first | last);
    if (bits < page.cell_bits) Refine(history, page, bits);
    return {{&page.cells[first >> page.cell_bits], (last - first) >> page.cell_bits},
            page.cell_bits};
  }

  // Calls `visit(cell, offset, size)` for every cell that exists.
  template <class Visit>
  void ForEach(Visit visit) {
    for (uint64_t index = 0; index < pages_.size(); ++index) {
      Page& page = pages_[index];
      for (uint64_t i = 0; i < kPageSize >> page.cell_bits; ++i) {
        visit(page.cells[i], (index << kPageBits) + (i << page.cell_bits), 1u << page.cell_bits);
      }
    }
  }
  void Clear(History& history);
  void Clear(History& history, uint64_t offset, uint64_t end);

 private:
  struct Page {
    std::unique_ptr<Cell[]> cells;
    int cell_bits = kPageBits + 1;  // No cells yet.
  };
  static void Refine(History& history, Page& page, int bits);

  std::vector<Page> pages_;
};

}  // namespace sim::race
