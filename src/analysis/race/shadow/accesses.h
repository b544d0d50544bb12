// Checks each memory access, and enters it in shadow memory.
#pragma once

#include <optional>

#include "analysis/race/sync/strong_accesses.h"

namespace sim::race {

// For each buffer that began as poison, by its address: the bytes that earlier launches wrote.
using WrittenBytes = std::map<uint64_t, std::vector<bool>>;

inline bool IsPoison(const uint8_t* bytes, uint32_t size) {
  return *bytes == kPoison &&
         std::all_of(bytes, bytes + size, [](uint8_t byte) { return byte == kPoison; });
}

inline uint64_t ShadowOffset(const Ref& ref) {
  return ref.address - (ref.allocation ? ref.allocation->address : 0);
}

// Most stores differ in their first word, which this tests without a call.
inline bool Differ(const uint8_t* a, const uint8_t* b, uint32_t size) {
  if (size < 4) return a[0] != b[0] || a[size / 2] != b[size / 2] || a[size - 1] != b[size - 1];
  return Load<uint32_t>(a) != Load<uint32_t>(b) || (size > 4 && std::memcmp(a, b, size));
}

class Accesses {
 public:
  Accesses(World& world, WrittenBytes& written, StaleReads& stale)
      : world_(world), written_(written), strong_(world, stale) {}

  // Returns the event's lanes, less those of a load whose value is dropped.
  Mask OnAccess(const AccessEvent& event);
  // Whether a thread's weak access surely follows each one that it conflicts with. Enters nothing.
  bool FollowsAll(const AccessEvent& event);
  // Ends the open accesses. The detector calls it before any other kind of event.
  void Close() {
    verdicts_.past = nullptr;
    if (open_[0] || open_[1]) CloseOpen();
  }
  uint8_t* TakeStaleBytes() { return strong_.TakeStaleBytes(); }
  // Notes what was written, before the shadows are dropped.
  void KeepWritten();

  // Comes before each access to a buffer is entered.
  void NoteUse(BufferShadow& buffer, const Counted<Grid>& grid, bool writes);
  // For atomics that are entered late. A page's log goes into its cells before any strong write.
  void ReplayLog(Page& page);
  StrongAccesses& strong() { return strong_; }

 private:
  struct Open : OpenAccess {
    Open() {}  // `Begin` sets every field, so they need no zeroing.

    const Warp* warp;
    const AsyncOp* op;
    uint64_t step;
    Mask lanes;    // Those that share the record.
    Mask dropped;  // Those whose loaded value is never used.
    const Cta* owner;
  };
  // A warp's loops run the same few instructions in one epoch, which can share their records.
  struct RecentRecord {
    const Inst* inst = nullptr;
    Epoch epoch;
    uint64_t sweeps = 0;
    uint32_t record = 0;
  };

  // The part of an access that lies in one page.
  struct Piece : Run {
    Page& page;
    int64_t distance;      // From the event's `ref` to the first byte.
    const uint8_t* value;  // What the first lane stores, if that is known.

    // The `index`-th lane's part alone.
    Piece OfLane(int index) const {
      const int step = index * stride;
      return {Run::Of(offset + step, size, lane + index, 1), page, distance + step,
              value ? value + step : nullptr};
    }
  };
  // A list of reads before and after the open read was added. Neighbouring cells mostly hold the
  // same list, and then share the result.
  struct LastAppend {
    List before, after;
    Mask lanes = 0;
    uint32_t subsumed = 0;  // The record of `before`, if the read took its place.
  };

  void CloseOpen();
  Open& OpenFor(const AccessEvent& event);
  void Begin(std::optional<Open>& open, const AccessEvent& event, WarpState& warp, OpState* op);
  // The index of `record` in `Records`, which a recent equal one may already have.
  uint32_t Intern(const Record& record);
  // The number under which the verdicts on `now` are cached.
  uint64_t NumberFor(const Current& now);
  template <bool kWrites>
  void AccessRuns(Open& open, const AccessEvent& event, Mask lanes);
  template <bool kWrites>
  void AccessShared(Open& open, const AccessEvent& event, Mask lanes);
  void AccessStrongly(Open& open, const AccessEvent& event);
  // In this function and the next two, all lanes of `piece` access the same bytes.
  template <bool kWrites>
  void AccessCells(Open& open, const AccessEvent& event, const Piece& piece);
  const Record* LastWrite(const Cell& cell) {
    return cell.writes.empty() ? nullptr
                               : &world_.records[world_.lists.Entries(cell.writes).back().record];
  }
  // Enters a plain store. A wait for a copy does not order the accesses before it, so a copy under
  // a store of another kind becomes the old write even if the value stays. A copy under one of its
  // own kind is no new value to a third, and is kept beside the old accesses.
  void Overwrite(Cell& cell, Entry entry, const Record& store, bool changes) {
    if (const Record* last = changes ? nullptr : LastWrite(cell); last && last->async()) {
      changes = last->strand != store.strand;
      if (!changes) KeepRepeatedCopy(cell);
    }
    world_.lists.Overwrite(cell, entry, changes);
  }
  void KeepRepeatedCopy(Cell& cell);
  // A copy ends the history of the locations in those bytes. This adds it to the cells' old
  // accesses, which a store that repeats the copy's value must still follow.
  void KeepStrongAccesses(Page& page, uint32_t begin, uint32_t end);
  // Reports what races in `cell`. Returns whether the access repeats an unordered store's value.
  bool CheckCell(Open& open, const AccessEvent& event, const Piece& piece, const Cell& cell,
                 uint32_t begin, uint32_t end, bool written_strongly);
  // Reports what races with strong accesses. Returns whether any has written the bytes.
  bool CheckLocations(Open& open, const AccessEvent& event, const Piece& piece);
  // Whether every lane of the access follows every lane of `record`.
  bool FollowsWhole(const Open& open, uint32_t record);
  // Whether no entry of `list` races with the access. `own` is its lane, if it has just one.
  bool Follows(const Open& open, const List& list, Mask own);
  template <bool kWrites>
  [[gnu::always_inline]] inline bool IsRaceFree(const Open& open, const Cell& cell, Mask own);
  void AddRead(const Open& open, List& reads, Entry entry, int lane);
  // Enters a read in the cells from `cell` on in which it surely races with nothing. Returns the
  // first other cell, or `end`.
  Cell* ReadRaceFreeCells(const Open& open, Cell* cell, Cell* end, Entry entry, int lane, Mask own);
  // The lanes of the entry that `piece` makes.
  static Mask EntryLanes(const Record& record, const AccessEvent& event, const Run& piece);
  // Adds `entry` to `list`. `now` is its access, or null if that is not the current one.
  void Append(List& list, Entry entry, const Current* now, int lane);

  // The log of a page of global memory; see page_log.cc.
  void LogRead(Open& open, const AccessEvent& event, const Piece& piece);
  void AppendRead(Page& page, Run run, uint32_t record);
  // Returns false, and changes nothing, if the read may race or find poison.
  bool AddPendingRead(const Open& open, const AccessEvent& event, Mask lanes, BufferShadow& buffer);
  void LogPendingReads(BufferShadow& buffer);
  // Returns false, and changes nothing, if the write needs the cells.
  bool LogWrite(const Open& open, const AccessEvent& event, const Piece& piece);
  bool FollowsLogged(const Open& open, const LoggedRun& earlier, const Run& run);
  // Whether the access surely follows the conflicting entries of the log and of the cells.
  bool FollowsPage(const Open& open, Page& page, const Run& run, bool writes);
  bool IsRaceFreeRead(const Open& open, const AccessEvent& event, const Piece& piece);
  void CompactLog(Page& page);

  void CheckPoison(const AccessEvent& event, const Ref& ref, uint32_t size);

  World& world_;
  WrittenBytes& written_;
  StrongAccesses strong_;
  std::array<std::optional<Open>, 2> open_;  // A read and a write, which copies alternate.
  LastAppend last_append_;      // By the open read. Anything else that changes a list clears it.
  uint64_t pending_bytes_ = 0;  // Of every buffer's pending reads.
  std::array<RecentRecord, 1024> recent_;
  Verdicts verdicts_;
};

inline Mask Accesses::EntryLanes(const Record& record, const AccessEvent& event, const Run& piece) {
  if (record.collective) return kAllLanes;
  if (record.strand != Strand::kIndependent) return piece.lanes();
  return Bit(event.ref.cta ? event.ref.cta->rank : 0);
}

inline bool Accesses::FollowsWhole(const Open& open, uint32_t record) {
  return open.FollowsClass(world_.records.KeyOf(record)) ||
         open.SafeLanes(world_.records[record]).all == kAllLanes;
}

[[gnu::always_inline]] inline bool Accesses::Follows(const Open& open, const List& list, Mask own) {
  const auto follows = [&](const Entry& entry) __attribute__((always_inline)) {
    if (open.FollowsClass(world_.records.KeyOf(entry.record))) return true;
    const LaneOrder safe = open.SafeLanes(world_.records[entry.record]);
    return !(entry.lanes & ~(safe.all | (safe.same & own)));
  };
  if (!list.is_long()) return list.empty() || follows(list);
  for (const Entry& entry : world_.lists.Entries(list)) {
    if (!follows(entry)) return false;
  }
  return true;
}

}  // namespace sim::race
