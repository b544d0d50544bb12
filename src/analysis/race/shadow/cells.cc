// Checks a weak access against the cells of a page, and enters it there.
#include <algorithm>

#include "analysis/race/shadow/accesses.h"

namespace sim::race {
namespace {

// As in FastTrack, a read that repeats the last one in its epoch needs no check.
bool IsSameEpochRead(const List& reads, Entry read) {
  return reads.record == read.record && !(read.lanes & ~reads.lanes);
}

// Whether `later` can stand for `earlier`: in each lane, what races with the one races with the
// other.
bool IsSubsumed(const Record& earlier, const Record& later) {
  return later.epoch.actor == earlier.epoch.actor && later.epoch.time >= earlier.epoch.time &&
         Alike(earlier, later);
}

// A tile's rows are often read by each half or quarter of a warp alike. Returns the first lane of
// each such part.
Mask Copies(const int32_t* offsets) {
  Mask copies = 1;
  for (int half = kWarpSize / 2; half >= 4; half /= 2) {
    if (offsets[0] != offsets[half] || !std::equal(offsets, offsets + half, offsets + half)) break;
    copies |= copies << half;
  }
  return copies;
}

// Scattered lanes each miss the host's cache. This asks for all of their lines at once.
void PrefetchCells(const Shadow& shadow, uint64_t start, const int32_t* offsets, Mask lanes) {
  for (int lane : Lanes(lanes)) {
    const uint64_t at = start + offsets[lane];
    if (const Page* page = shadow.FindPage(at))
      __builtin_prefetch(page->cells.data() + (at % Page::kSize >> page->cell_bits));
    asm volatile("");  // Or GCC drops the loop, as one without effects.
  }
}

}  // namespace

// Whether the access surely races with nothing in `cell`, and finds it written if it reads.
template <bool kWrites>
[[gnu::always_inline]] inline bool Accesses::IsRaceFree(const Open& open, const Cell& cell,
                                                        Mask own) {
  if (cell.writes.empty() && open.now.record.kind != AccessKind::kWrite) return false;
  return Follows(open, cell.writes, own) && (!kWrites || Follows(open, cell.reads, own));
}

[[gnu::always_inline]] inline void Accesses::AddRead(const Open& open, List& reads, Entry entry,
                                                     int lane) {
  if (reads.empty() || (reads.record == last_append_.subsumed && !(reads.lanes & ~entry.lanes))) {
    reads = {entry};
  } else if (reads == last_append_.before && entry.lanes == last_append_.lanes) {
    world_.lists.Assign(reads, last_append_.after);
  } else {
    const List before = reads;
    Append(reads, entry, &open.now, lane);
    last_append_ = {before, reads, entry.lanes, reads == List{entry} ? before.record : 0};
  }
}

[[gnu::always_inline]] inline Cell* Accesses::ReadRaceFreeCells(const Open& open, Cell* cell,
                                                                Cell* end, Entry entry, int lane,
                                                                Mask own) {
  while (cell != end) {
    if (IsSameEpochRead(cell->reads, entry)) {
      ++cell;
      continue;
    }
    if (!IsRaceFree<false>(open, *cell, own)) break;
    // The next cells get the same result if they have the same reads, and a write that precedes.
    Cell* next = cell + 1;
    const List before = cell->reads;
    for (uint32_t followed = 0; next != end && next->reads == before; ++next) {
      const List& writes = next->writes;
      if (writes.empty() || writes.is_long()) break;
      if (writes.record != followed && !FollowsWhole(open, writes.record)) break;
      followed = writes.record;
    }
    const int others = next - cell - 1;
    if (others) world_.lists.Share(cell->reads, -others);
    AddRead(open, cell->reads, entry, lane);
    const List reads = cell->reads;
    if (others) world_.lists.Share(reads, others);
    while (++cell != next) cell->reads = reads;
  }
  return cell;
}

template <bool kWrites>
[[gnu::noinline, gnu::flatten]] void Accesses::AccessCells(Open& open, const AccessEvent& event,
                                                           const Piece& piece) {
  Page& page = piece.page;
  Lists& lists = world_.lists;
  const Record& record = open.now.record;
  const Entry entry{open.record, EntryLanes(record, event, piece)};
  const Mask own = piece.count == 1 ? Bit(piece.lane) : 0;
  const uint32_t begin = piece.offset, end = begin + piece.size;
  const auto changes = [&](uint32_t first, uint32_t last) {
    const uint32_t skip = first - begin;
    return !piece.value ||
           Differ(piece.value + skip, event.ref.storage() + piece.distance + skip, last - first);
  };
  const bool written_strongly = !page.locations.empty() && CheckLocations(open, event, piece);
  uint32_t rest = begin;
  if (!kWrites) {
    const std::span<Cell> cells = page.Split(lists, begin, end);
    const Cell* stop =
        ReadRaceFreeCells(open, cells.data(), cells.data() + cells.size(), entry, piece.lane, own);
    rest += (stop - cells.data()) << page.cell_bits;
    if (rest == end) return;
  }
  page.UpdateCells(lists, rest, end, [&](Cell& cell, uint32_t first, uint32_t last) {
    const bool same_value = !IsRaceFree<kWrites>(open, cell, own) &&
                            CheckCell(open, event, piece, cell, first, last, written_strongly);
    if (!kWrites) return AddRead(open, cell.reads, entry, piece.lane);
    if (same_value || record.strong()) return Append(cell.writes, entry, nullptr, piece.lane);
    // The store under an mbarrier stays its old write, through each init and inval.
    const bool sets_up = record.Is(Role::kMBarrier);
    const bool again = sets_up && LastWrite(cell) && LastWrite(cell)->Is(Role::kMBarrier);
    Overwrite(cell, entry, record, !again && changes(first, last));
    if (piece.value) return;
    lists.Clear(cell.old_reads);
    if (!sets_up) lists.Clear(cell.old_writes);
  });
  if (!kWrites || page.locations.empty()) return;
  if (record.async() && !record.strong() && piece.value) KeepStrongAccesses(page, begin, end);
  strong_.Overwrite(page, begin, end, record, changes(begin, end));
}

// Only the latest is kept, so that a tile which is always refilled with one value does not grow.
[[gnu::noinline]] void Accesses::KeepRepeatedCopy(Cell& cell) {
  if (cell.old_writes.empty() && cell.old_reads.empty()) return;
  Lists& lists = world_.lists;
  const Entry copy = lists.Entries(cell.writes).back();
  List& old = cell.old_reads;
  if (old.empty() || !world_.records[lists.Entries(old).back().record].is_copy_write())
    return Append(old, copy, nullptr, 0);
  (old.is_long() ? lists.Own(old) : old) = copy;
}

[[gnu::noinline]] void Accesses::KeepStrongAccesses(Page& page, uint32_t begin, uint32_t end) {
  page.ForEachLocation(begin, end, [&](const Location& location) {
    // Whatever follows an access that has observed a write follows that write too.
    const auto is_observed = [&](const StrongAccess& write) {
      const auto observes = [&](const StrongAccess& other) {
        return &other != &write && other.head <= write.version && write.version <= other.version;
      };
      return std::ranges::any_of(location.reads, observes) ||
             std::ranges::any_of(location.writes, observes);
    };
    const auto keep = [&](Cell& cell, uint32_t, uint32_t) {
      for (const StrongAccess& read : location.reads) Append(cell.old_reads, read, nullptr, 0);
      for (const StrongAccess& write : location.writes) {
        if (!is_observed(write)) Append(cell.old_writes, write, nullptr, 0);
      }
    };
    page.UpdateCells(world_.lists, std::max<uint32_t>(begin, location.offset),
                     std::min<uint32_t>(end, location.offset + location.size), keep);
  });
}

// The commonest access: lanes in shared memory, each aligned to its size. Those that find whole
// cells and no race are entered here, and the others go to `AccessCells`.
template <bool kWrites>
[[gnu::flatten]] void Accesses::AccessShared(Open& open, const AccessEvent& event, Mask lanes) {
  Shadow& shadow = world_.ShadowOf(event.ref);
  const int32_t* const offsets = event.spread->offsets;
  const uint32_t start = event.ref.address, size = event.size, record = open.record;
  const int bits = std::countr_zero(size);
  const Mask repeated = kWrites ? 0 : event.spread->repeated & lanes;
  const Mask collective = open.now.record.collective ? kAllLanes : 0;
  const uint8_t *const memory = event.ref.storage(), *const values = event.value;
  const int first = event.agent.lane;
  List followed;  // Reads that every lane follows. Neighbouring cells mostly share theirs.
  if (kWrites && event.spread->adjacent != (lanes & lanes << 1))
    PrefetchCells(shadow, start, offsets, lanes);
  const Mask copies = kWrites || lanes != kAllLanes ? 1 : Copies(offsets);
  if (copies != 1) lanes = LowBits(FirstLane(copies - 1));
  while (lanes) {
    const int lane = FirstLane(lanes), count = 1 + std::countr_one((repeated & lanes) >> lane >> 1);
    const Mask together = (((Mask{2} << (count - 1)) - 1) << lane) * copies;
    const Mask own = together == Bit(lane) ? together : 0;
    lanes &= ~together;
    const int32_t distance = offsets[lane];
    const uint32_t offset = (start + distance) % Page::kSize;
    const uint8_t* value = kWrites ? values + ((lane - first) << bits) : nullptr;
    const Entry entry{record, together | collective};
    Page& page = shadow.PageAt(start + distance);
    if ((kWrites ? page.cell_bits == bits : page.cell_bits <= bits) && page.locations.empty())
        [[likely]] {
      Cell* cell = &page.cells[offset >> page.cell_bits];
      if (kWrites && cell->reads.is_long() && cell->reads != followed &&
          Follows(open, cell->reads, 0))
        followed = cell->reads;
      if (kWrites && Follows(open, cell->writes, own) &&
          (cell->reads == followed || Follows(open, cell->reads, own))) {
        Overwrite(*cell, entry, open.now.record, Differ(value, memory + distance, size));
        continue;
      }
      Cell* const end = cell + (size >> page.cell_bits);
      if (!kWrites && ReadRaceFreeCells(open, cell, end, entry, lane, own) == end) continue;
    }
    for (int shift : Lanes(copies)) {
      const Run run = Run::Of(offset, size, lane + shift, count);
      AccessCells<kWrites>(open, event, {run, page, distance, value});
    }
    followed = {};  // Its number may now be another list's.
  }
}

[[gnu::noinline]] bool Accesses::CheckCell(Open& open, const AccessEvent& event, const Piece& piece,
                                           const Cell& cell, uint32_t begin, uint32_t end,
                                           bool written_strongly) {
  const Ref ref = event.ref + piece.distance;
  if (cell.writes.empty() && !written_strongly && event.kind != AccessKind::kWrite) {
    event.OfLane(piece.lane, [&](const AccessEvent& one) {
      CheckPoison(one, ref + (begin - piece.offset), end - begin);
    });
  }
  bool same_value = false;
  for (int lane : Lanes(piece.lanes())) {
    same_value |= Conflicts(world_, open, lane, piece.page, piece.offset, ref, piece.value)
                      .CheckCell(cell, begin, end);
  }
  return same_value;
}

[[gnu::noinline]] bool Accesses::CheckLocations(Open& open, const AccessEvent& event,
                                                const Piece& piece) {
  const Ref ref = event.ref + piece.distance;
  bool written = false;
  for (int lane : Lanes(piece.lanes())) {
    written = Conflicts(world_, open, lane, piece.page, piece.offset, ref, piece.value)
                  .CheckLocations(piece.end());
  }
  return written;
}

[[gnu::noinline]] void Accesses::Append(List& list, Entry entry, const Current* now, int lane) {
  Records& records = world_.records;
  const auto merge = [&](Entry& last) {
    if (last.record == entry.record) {
      last.lanes |= entry.lanes;
      return true;
    }
    // The keys show most pairs of warps to differ, and spare a look at the records.
    if (last.lanes & ~entry.lanes ||
        records.KeyOf(last.record).actor() != records.KeyOf(entry.record).actor() ||
        !IsSubsumed(records[last.record], records[entry.record]))
      return false;
    last = entry;
    return true;
  };
  if (list.empty()) {
    list = {entry};
    return;
  }
  if (!list.is_long() && merge(list)) return;
  if (merge(world_.lists.Own(list))) return;
  world_.lists.Push(list, entry, [&](Vector<Entry>& entries) {
    records.DropRepeats(entries, [](const Entry&) { return false; });
    // Drop the reads that happen before this one, as FastTrack does. An asynchronous read drops
    // none, since a wait for it does not order what came before its issue.
    if (!now || now->record.async() || now->space == Space::kTensor) return;
    for (Entry& old : std::span(entries).first(entries.size() - 1)) {
      const Record& earlier = records[old.record];
      if (old.lanes && Alike(earlier, now->record))
        old.lanes &= ~Ordered(earlier, *now).Before(lane);
    }
  });
}

template void Accesses::AccessCells<false>(Open&, const AccessEvent&, const Piece&);
template void Accesses::AccessCells<true>(Open&, const AccessEvent&, const Piece&);
template void Accesses::AccessShared<false>(Open&, const AccessEvent&, Mask);
template void Accesses::AccessShared<true>(Open&, const AccessEvent&, Mask);

}  // namespace sim::race
