// Most global memory is only read, or written once, so a cell for each element would be wasted on
// it. A page therefore logs whole runs of lanes, for as long as each follows every logged access
// that it conflicts with. When one may not, the log is replayed into cells, which give the exact
// answer.
#include <algorithm>

#include "analysis/race/shadow/accesses.h"

namespace sim::race {
namespace {

constexpr uint32_t kMaxScanned = 32;  // A write joins only a log that is shorter.
constexpr uint32_t kLeastCompactedLog = 1024;
constexpr uint64_t kMostPendingBytes = 64 << 20;

bool Overlap(const Run& a, const Run& b) { return a.begin() < b.end() && b.begin() < a.end(); }

// Whether each byte that both access belongs to the same lane in both.
bool SameLanes(const Run& a, const Run& b) {
  const auto dense = [](const Run& run) { return run.count == 1 || run.stride == run.size; };
  return a.size == b.size && dense(a) && dense(b) &&
         a.offset - a.lane * a.size == b.offset - b.lane * b.size;
}

// Whether the bytes of each lane of `later` lie all inside or all outside each lane's of `earlier`.
bool KeepsLanesWhole(const Run& earlier, const Run& later) {
  return std::has_single_bit(later.size) &&
         !((earlier.size | earlier.stride | (earlier.offset - later.offset)) & (later.size - 1));
}

// An access that belongs to no one lane is logged as lane zero's.
Run AsLogged(const Run& run, const Record& record) {
  const bool by_lane = !record.collective && record.strand != Strand::kIndependent;
  return Run::Of(run.offset, run.size, by_lane ? run.lane : 0, run.count, run.stride);
}

void AddToLog(Page& page, Run run, uint32_t record, Mask changed) {
  // Room for as many runs of this length as fill the page spares the copies of growing.
  if (page.log.empty()) page.log.reserve(std::clamp(Page::kSize / (run.count * run.size), 1u, 4u));
  LoggedRun& logged = page.log.emplace_back();
  static_cast<Run&>(logged) = run;
  logged.record = record;
  logged.changed = changed;
}

}  // namespace

bool Accesses::FollowsLogged(const Open& open, const LoggedRun& earlier, const Run& run) {
  Record& record = world_.records[earlier.record];
  const LaneOrder safe = open.SafeLanes(record);
  if (safe.all == kAllLanes) return true;
  if (record.collective) return false;
  const bool by_lane = !record.async() && !open.now.op && SameLanes(earlier, run);
  return !(earlier.lanes() & ~(safe.all | (by_lane ? safe.same : 0)));
}

inline bool Accesses::FollowsPage(const Open& open, Page& page, const Run& run, bool writes) {
  if (!page.locations.empty()) return false;
  for (const LoggedRun& earlier :
       std::span(page.log).first(writes ? page.log.size() : page.logged_writes)) {
    if (Overlap(earlier, run) && (writes || world_.records[earlier.record].writes()) &&
        !FollowsLogged(open, earlier, run)) {
      return false;
    }
  }
  const int parts = run.stride ? run.count : 1;
  for (int part = 0; !page.cells.empty() && part < parts; ++part) {
    const uint32_t begin = run.offset + part * run.stride;
    const Mask own = parts == run.count ? Bit(run.lane + part) : 0;
    for (uint32_t i = begin >> page.cell_bits; i << page.cell_bits < begin + run.size; ++i) {
      const Cell& cell = page.cells[i];
      if (!Follows(open, cell.writes, own) || (writes && !Follows(open, cell.reads, own)))
        return false;
    }
  }
  return true;
}

bool Accesses::FollowsAll(const AccessEvent& event) {
  const Open& open = OpenFor(event);
  if (event.lanes() & ~open.lanes) return false;
  if (event.ref.allocation && open.now.record.writes())
    LogPendingReads(world_.ShadowOf(*event.ref.allocation));
  const Shadow& shadow = world_.ShadowOf(event.ref);
  for (int lane : Lanes(event.lanes() & ~open.dropped)) {
    const uint64_t start = ShadowOffset(event.ref) + event.OffsetOf(lane);
    const uint32_t offset = start % Page::kSize;
    if (offset + event.size > Page::kSize) return false;
    Page* page = shadow.FindPage(start);
    if (page &&
        !FollowsPage(open, *page, Run::Of(offset, event.size, lane, 1), open.now.record.writes()))
      return false;
  }
  return true;
}

// Whether a read surely races with nothing, and finds no poison.
[[gnu::flatten]] inline bool Accesses::IsRaceFreeRead(const Open& open, const AccessEvent& event,
                                                      const Piece& piece) {
  const int parts = piece.stride ? piece.count : 1;
  const uint8_t* bytes = event.ref.storage() + piece.distance;
  for (int part = 0; event.ref.allocation->poisoned && part < parts; ++part) {
    if (IsPoison(bytes + part * piece.stride, piece.size)) return false;
  }
  return FollowsPage(open, piece.page, piece, /*writes=*/false);
}

void Accesses::NoteUse(BufferShadow& buffer, const Counted<Grid>& grid, bool writes) {
  buffer.users.Add(grid);
  if (!writes) return;
  buffer.writers.Add(grid);
  if (!buffer.pending_reads.empty()) LogPendingReads(buffer);
}

bool Accesses::AddPendingRead(const Open& open, const AccessEvent& event, Mask lanes,
                              BufferShadow& buffer) {
  if (!buffer.writers.EndedBefore(*open.now.record.block->grid)) return false;
  const Spread& spread = *event.spread;
  for (int lane : Lanes(event.ref.allocation->poisoned ? lanes : 0)) {
    if (IsPoison(event.ref.storage() + spread.offsets[lane], event.size)) return false;
  }
  const int first = FirstLane(lanes);
  const bool scattered = (lanes & ~(spread.adjacent & lanes << 1)) != Bit(first);
  PendingRead& read = buffer.pending_reads.emplace_back();
  read.start = ShadowOffset(event.ref) + (scattered ? 0 : spread.offsets[first]);
  read.record = open.record;
  read.lanes = lanes;
  read.size = event.size;
  read.scattered = scattered;
  if (scattered) buffer.spreads.push_back(spread);
  pending_bytes_ += sizeof read + (scattered ? sizeof spread : 0);
  // The pages drop the reads that later ones repeat.
  if (pending_bytes_ > std::min(kMostPendingBytes, world_.machine.config.max_memory / 64)) {
    for (auto& [allocation, each] : world_.buffers) LogPendingReads(each);
  }
  return true;
}

[[gnu::noinline]] void Accesses::LogPendingReads(BufferShadow& buffer) {
  pending_bytes_ -=
      buffer.pending_reads.size() * sizeof(PendingRead) + buffer.spreads.size() * sizeof(Spread);
  auto next_spread = buffer.spreads.begin();
  for (const PendingRead& read : buffer.pending_reads) {
    Spread dense{read.lanes, read.lanes & read.lanes << 1, 0, {}};
    for (int lane = 0, first = FirstLane(read.lanes); lane < kWarpSize; ++lane)
      dense.offsets[lane] = (lane - first) * read.size;
    ForEachRun(read.start, read.size, read.lanes, read.scattered ? &*next_spread++ : &dense,
               [&](Run run, int64_t distance, uint64_t) {
                 AppendRead(buffer.PageAt(read.start + distance), run, read.record);
               });
  }
  buffer.pending_reads.clear();
  buffer.spreads.clear();
}

[[gnu::noinline]] void Accesses::LogRead(Open& open, const AccessEvent& event, const Piece& piece) {
  Page& page = piece.page;
  if (!page.log.empty() && page.log.back().record == open.record && piece == page.log.back())
    return;
  if (!IsRaceFreeRead(open, event, piece)) {
    if (page.logged_writes) ReplayLog(page);
    for (int index = 0; index < piece.count; ++index) {
      const Piece one = piece.OfLane(index);
      const Ref ref = event.ref + one.distance;
      Conflicts conflicts(world_, open, one.lane, page, one.offset, ref, nullptr);
      const bool written = conflicts.CheckCells(one.end());
      if (conflicts.CheckLocations(one.end()) || written) continue;
      event.OfLane(one.lane, [&](const AccessEvent& own) { CheckPoison(own, ref, one.size); });
    }
  }
  AppendRead(page, piece, open.record);
}

inline void Accesses::AppendRead(Page& page, Run run, uint32_t record) {
  const Record& read = world_.records[record];
  run = AsLogged(run, read);
  const bool continues = !page.log.empty() && page.log.back().record == record;
  if (continues && run == page.log.back()) return;
  if (continues && run.count == 1) {
    LoggedRun& last = page.log.back();
    if (last.lane + last.count == run.lane && last.size == run.size) {
      if (last.count == 1) last.stride = run.offset - last.offset;
      if (run.offset == last.offset + last.count * last.stride) {
        ++last.count;
        return;
      }
    }
  }
  // A read of the whole page replaces one by a launch that has ended, as when each reads the
  // weights.
  if (run.count * run.size == Page::kSize && page.log.size() > page.logged_writes &&
      run == page.log.back()) {
    const Record& last = world_.records[page.log.back().record];
    if (Alike(last, read) && Finished(last, read)) page.log.pop_back();
  }
  if (page.log.size() >= std::max(page.compact_at, kLeastCompactedLog)) CompactLog(page);
  AddToLog(page, run, record, 0);
}

bool Accesses::LogWrite(const Open& open, const AccessEvent& event, const Piece& piece) {
  Page& page = piece.page;
  const Record& record = open.now.record;
  if (!page.cells.empty() || !page.locations.empty() || page.log.size() >= kMaxScanned ||
      record.strong() || record.updates()) {
    return false;
  }
  bool overwrites = false;
  for (const LoggedRun& earlier : page.log) {
    if (!Overlap(earlier, piece)) continue;
    if (!piece.value || !KeepsLanesWhole(earlier, piece) || !FollowsLogged(open, earlier, piece))
      return false;
    overwrites = true;
  }
  const Run run = AsLogged(piece, record);
  Mask changed = 0;
  const uint8_t* present = event.ref.storage() + piece.distance;
  for (int index = 0; overwrites && index < piece.count; ++index) {
    const int step = index * piece.stride;
    if (Differ(piece.value + step, present + step, piece.size)) changed |= Bit(run.lane + index);
  }
  AddToLog(page, run, open.record, changed);
  page.logged_writes = page.log.size();
  return true;
}

// Drops each read after the last write that a later one repeats: in the same warp, or in a launch
// that follows.
void Accesses::CompactLog(Page& page) {
  const auto shape = [](const Run& run) { return std::bit_cast<uint64_t>(run); };
  const auto reads = page.log.begin() + page.logged_writes;
  std::ranges::stable_sort(reads, page.log.end(), {}, shape);
  Records& records = world_.records;
  Vector<LoggedRun> kept(page.log.begin(), reads);
  std::vector<Entry> entries;
  for (auto first = reads; first != page.log.end(); entries.clear()) {
    for (auto last = first; last != page.log.end() && shape(*last) == shape(*first); ++last)
      entries.push_back({last->record, kAllLanes});
    records.DropRepeats(entries, [](const Entry&) { return false; });
    const Record& newest = records[entries.back().record];
    for (const Entry& entry : entries) {
      const Record& record = records[entry.record];
      if (entry.lanes && !(Alike(record, newest) && Finished(record, newest)))
        kept.push_back(*first);
      ++first;
    }
  }
  page.log = std::move(kept);
  page.compact_at = 4 * page.log.size();
}

void Accesses::ReplayLog(Page& page) {
  for (const LoggedRun& run : page.log) {
    const Record& record = world_.records[run.record];
    // Lanes that read the same bytes are entered together.
    const int parts = run.stride ? run.count : 1;
    for (int part = 0; part < parts; ++part) {
      const Mask lanes = run.stride ? Bit(run.lane + part) : run.lanes();
      const Entry entry{run.record, record.collective ? kAllLanes : lanes};
      const uint32_t begin = run.offset + part * run.stride;
      page.UpdateCells(world_.lists, begin, begin + run.size, [&](Cell& cell, uint32_t, uint32_t) {
        record.writes() ? Overwrite(cell, entry, record, run.changed & lanes)
                        : Append(cell.reads, entry, nullptr, 0);
      });
    }
  }
  page.log.clear();
  page.compact_at = page.logged_writes = 0;
}

}  // namespace sim::race
