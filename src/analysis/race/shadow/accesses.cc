#include "analysis/race/shadow/accesses.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace sim::race {
namespace {

constexpr Rule kPoisonRead{"poison-read"};

// Strong accesses take part in synchronization, except for asynchronous relaxed ones.
bool HasLocation(const Current& now) {
  return now.record.strong() && (!now.op || Releases(now.record.order.sem));
}

// See `Record::verdict_class`. It packs all that the model asks of a plain access, but its epoch.
uint8_t VerdictClass(const Record& record) {
  if (record.strong() || record.strand > Strand::kCopy || record.order.proxy != Proxy::kGeneric ||
      record.Is(Role::kTensorAlloc) || record.Is(Role::kTensorFree)) {
    return 0;
  }
  return 1 | record.writes() << 1 | record.collective << 2 | record.remote << 3 |
         record.order.non_coherent << 4;
}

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

// Tensor memory is accessed row after row, and each row has pages of its own.
[[gnu::always_inline]] inline void PrefetchNextRows(const Shadow& shadow, uint64_t start) {
  constexpr uint64_t kRowBytes = 4 * 512;
  __builtin_prefetch(shadow.FindPage(start + 4 * kRowBytes));
  if (const Page* page = shadow.FindPage(start + 2 * kRowBytes)) {
    const Cell* cells = page->cells.data() + (start % Page::kSize >> page->cell_bits);
    __builtin_prefetch(cells);
  }
}

}  // namespace

Mask Accesses::OnAccess(const AccessEvent& event) {
  Mask kept = 0;
  for (Mask rest = event.lanes(); rest;) {
    Open& open =
        rest == event.lanes()
            ? OpenFor(event)
            : *event.OfLane(FirstLane(rest), [&](const AccessEvent& one) { return &OpenFor(one); });
    const Mask lanes = rest & open.lanes & ~open.dropped;
    rest &= ~open.lanes;
    kept |= lanes;
    if (!lanes) continue;
    const Record& record = open.now.record;
    if (record.strand == Strand::kIndependent && open.now.op && record.writes())
      open.now.op->unsignalled |= EntryLanes(record, event, {});
    if (record.writes() || event.ref.allocation) last_append_ = {};
    if (event.ref.allocation) {
      BufferShadow& buffer = world_.ShadowOf(*event.ref.allocation);
      NoteUse(buffer, record.block->grid, record.writes());
      if (event.spread && !record.writes() && AddPendingRead(open, event, lanes, buffer)) continue;
    }
    if (HasLocation(open.now)) {
      AccessStrongly(open, event);
    } else if (event.spread && open.now.space == Space::kShared) {
      record.writes() ? AccessShared<true>(open, event, lanes)
                      : AccessShared<false>(open, event, lanes);
    } else {
      record.writes() ? AccessRuns<true>(open, event, lanes)
                      : AccessRuns<false>(open, event, lanes);
    }
  }
  return kept;
}

Accesses::Open& Accesses::OpenFor(const AccessEvent& event) {
  const Agent& agent = event.agent;
  const auto same_issue = [&](const std::optional<Open>& open) {
    return open && open->now.record.inst == &agent.inst && open->warp == &agent.warp &&
           open->op == agent.op && open->step == world_.machine.steps;
  };
  const bool writes = event.kind != AccessKind::kRead;
  std::optional<Open>&open = open_[writes], &other = open_[!writes];
  const bool continues = same_issue(open);
  if (continues && open->lanes & Bit(agent.lane) && open->now.space == event.ref.space &&
      open->now.record.order.proxy == event.order.proxy && open->owner == event.ref.cta &&
      !open->now.warp->acquire_pending()) {
    return *open;
  }
  if (!continues && !same_issue(other)) {
    if (open || other) CloseOpen();
    world_.SweepIfDue();
  }
  const auto op = agent.op ? world_.ops.find(agent.op) : world_.ops.end();
  WarpState& warp = *world_.Of(agent.warp.cta).warps[agent.warp.index];
  if (warp.acquire_pending()) {
    if (agent.op || writes || !warp.Repeats(agent.inst, event.ref.storage())) {
      Close();
      warp.FinishAcquire();
    } else if (open && open->lanes & Bit(agent.lane) && continues) {
      return *open;
    }
  }
  Begin(open, event, warp, op == world_.ops.end() ? nullptr : &op->second);
  // Verdicts in tensor memory do not depend on the kind of the later access.
  if (other && other->now.space == Space::kTensor && open->now.space == Space::kTensor)
    open->number = other->number;
  return *open;
}

void Accesses::Begin(std::optional<Open>& slot, const AccessEvent& event, WarpState& warp,
                     OpState* op) {
  const Agent& agent = event.agent;
  Open& open = slot.emplace();
  last_append_ = {};
  Record& record = open.now.record;
  record.inst = &agent.inst;
  record.block = warp.block;
  record.issuer = warp.actor();
  record.order = event.order;
  record.kind = event.kind;
  record.warp = static_cast<uint8_t>(agent.warp.index);
  record.lane = static_cast<uint8_t>(agent.lane);
  record.collective = agent.inst.traits.collective;
  record.remote = event.ref.cta && event.ref.cta != &agent.warp.cta;
  if (record.strong() && event.order.proxy != Proxy::kAsync) {
    record.size = static_cast<uint8_t>(event.size);
    record.element = ElementBytes(agent.inst);
  }
  const Space space = event.ref.space;
  if (op) {
    record.strand =
        op->strand == Strand::kBulkWrite && !record.writes() ? Strand::kBulkRead : op->strand;
    record.epoch = {record.strand == op->strand ? op->epoch.actor : warp.ActorOf(record.strand),
                    op->epoch.time};
    record.collective |= op->strand == Strand::kIndependent && !record.writes();
    record.swizzle = agent.op->swizzle;
    const uint64_t pipeline = agent.op->pipeline * 0x9E3779B97F4A7C15;
    record.detail =
        event.order.proxy == Proxy::kTensorMap ? warp.ActorOf(Strand::kBulkRead) : pipeline >> 32;
  } else if (record.remote && record.Is(Role::kTensorAlloc)) {
    // The store of a pair's address to the other CTA completes with that CTA's own alloc.
    record.strand = Strand::kIndependent;
    record.epoch.actor = world_.actors.Take(warp.time);
    record.epoch.time = warp.time;
    world_.Of(*event.ref.cta).peer_stores.push_back(record.epoch);
  } else {
    if (space == Space::kTensor && !record.Is(Role::kTensorFree))
      record.strand = record.writes() ? Strand::kTensorStore : Strand::kTensorLoad;
    record.epoch.actor = warp.ActorOf(record.strand);
    record.epoch.time = warp.time;
  }
  const LaneGroup& group = op ? op->GroupOf(agent.lane) : warp.GroupOf(agent.lane);
  open.now.space = space;
  open.now.owner = event.ref.cta ? &*world_.Of(*event.ref.cta).block : nullptr;
  open.owner = event.ref.cta;
  open.now.warp = &warp;
  open.now.op = op;
  open.now.groups = record.collective ? std::span<const LaneGroup>(op ? op->groups : warp.groups)
                                      : std::span(&group, 1);
  if (record.writes() && HasLocation(open.now)) {
    record.release = Counted<Release>(warp.MakeRelease(
        group, event.order, op ? Epoch{warp.actor(), op->epoch.time} : warp.Tick()));
    // A multimem write does not release its own parts: it may reach one GPU long before another.
    if (event.order.proxy == Proxy::kAlias) record.epoch = record.release->epoch = warp.Tick();
  }
  // A free of a pair's tensor memory has no bytes, and needs no peer.
  if (record.remote && event.ref.storage())
    world_.AddRemoteAccess({agent, warp, op}, record.epoch, world_.Of(*event.ref.cta));
  const ResultUse use = warp.block->grid->facts.UseOfLoad(agent.warp, agent.inst);
  record.unused = use.unused & Bit(agent.lane);
  record.verdict_class = VerdictClass(record);
  open.verdicts = &verdicts_;
  open.record = Intern(record);
  open.number = NumberFor(open.now);
  open.awaits_one_value =
      record.strong() && !record.writes() && warp.block->grid->facts.AwaitsOneValue(agent.inst);
  open.warp = &agent.warp;
  open.op = agent.op;
  open.step = world_.machine.steps;
  open.lanes = record.collective ? kAllLanes : group.lanes;
  open.lanes &= record.unused ? use.unused : ~use.unused;
  open.dropped = use.dead;
}

uint64_t Accesses::NumberFor(const Current& now) {
  Verdicts& last = verdicts_;
  const uint8_t verdict_class = now.record.verdict_class;
  const LaneGroup* past =
      verdict_class && !now.op && !now.record.async() ? now.groups.data() : nullptr;
  if (past && past == last.past && verdict_class == last.verdict_class && now.space == last.space &&
      now.owner == last.owner) {
    return last.number;
  }
  last.past = past;
  last.verdict_class = verdict_class;
  last.space = now.space;
  last.owner = now.owner;
  return ++last.number;
}

uint32_t Accesses::Intern(const Record& record) {
  if (record.release || record.strand != Strand::kThread) return world_.records.Add(record);
  const size_t hash = reinterpret_cast<uintptr_t>(record.inst) / sizeof(Inst) + 67 * record.issuer;
  RecentRecord& recent = recent_[hash % recent_.size()];
  if (recent.inst == record.inst && recent.epoch.actor == record.epoch.actor &&
      recent.epoch.time == record.epoch.time && recent.sweeps == world_.sweeps) {
    const Record& known = world_.records[recent.record];
    if (known.kind == record.kind && known.remote == record.remote && known.unused == record.unused)
      return recent.record;
  }
  recent.inst = record.inst;
  recent.epoch.actor = record.epoch.actor;
  recent.epoch.time = record.epoch.time;
  recent.sweeps = world_.sweeps;
  return recent.record = world_.records.Add(record);
}

void Accesses::CloseOpen() {
  open_[0].reset();
  open_[1].reset();
  strong_.Finish();
}

void Accesses::AccessStrongly(Open& open, const AccessEvent& event) {
  const bool writes = open.now.record.writes();
  const auto access = [&](Page& page, uint32_t begin, uint32_t end, uint64_t done) {
    if (writes ? !page.log.empty() : page.logged_writes) ReplayLog(page);
    if (!strong_.Access(open, event, page, begin) && event.kind != AccessKind::kWrite)
      CheckPoison(event, event.ref + done, end - begin);
  };
  world_.ShadowOf(event.ref).ForRange(ShadowOffset(event.ref), event.size, access);
}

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
    lists.Overwrite(cell, entry, !again && (changes(first, last) || FollowsCopy(cell, record)));
    if (piece.value) return;
    lists.Clear(cell.old_reads);
    if (!sets_up) lists.Clear(cell.old_writes);
  });
  if (!kWrites || page.locations.empty()) return;
  if (record.async() && !record.strong() && piece.value) KeepStrongAccesses(page, begin, end);
  strong_.Overwrite(page, begin, end, record, changes(begin, end));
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
        world_.lists.Overwrite(
            *cell, entry,
            Differ(value, memory + distance, size) || FollowsCopy(*cell, open.now.record));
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

template <bool kWrites>
void Accesses::AccessRuns(Open& open, const AccessEvent& event, Mask lanes) {
  Shadow& shadow = world_.ShadowOf(event.ref);
  const uint64_t start = ShadowOffset(event.ref);
  const bool global = event.ref.allocation;
  const bool has_value = event.value && open.now.space != Space::kTensor;
  if (open.now.space == Space::kTensor) PrefetchNextRows(shadow, start);
  ForEachRun(start, event.size, lanes, event.spread, [&](Run run, int64_t distance, uint64_t done) {
    const Piece piece{run, shadow.PageAt(start + distance), distance,
                      has_value ? event.ValueOf(run.lane) + done : nullptr};
    if (global && !kWrites) return LogRead(open, event, piece);
    if (global && LogWrite(open, event, piece)) return;
    if (global && !piece.page.log.empty()) ReplayLog(piece.page);
    const int parts = piece.stride ? piece.count : 1;
    for (int part = 0; part < parts; ++part) {
      Piece one = piece.OfLane(part);
      if (!piece.stride) one.count = piece.count;
      AccessCells<kWrites>(open, event, one);
    }
  });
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

void Accesses::CheckPoison(const AccessEvent& event, const Ref& ref, uint32_t size) {
  const Allocation* buffer = ref.allocation;
  if (buffer && !buffer->poisoned) return;
  if (!IsPoison(ref.storage(), size)) return;
  if (buffer) {
    auto bytes = written_.find(buffer->address);
    const uint64_t offset = ref.address - buffer->address;
    if (bytes != written_.end() && offset < bytes->second.size() && bytes->second[offset]) return;
  }
  if (!world_.Fresh(kPoisonRead, event.agent.inst)) return;
  const Current& now = open_[event.kind != AccessKind::kRead]->now;
  const Event read = Source{event.agent, *now.warp, now.op}.Now();
  world_.Report(kPoisonRead, read, {{"place", Describe(ref)}});
}

void Accesses::KeepWritten() {
  for (auto& [buffer, shadow] : world_.buffers) {
    if (buffer->poisoned) shadow.MarkWritten(world_.records, written_[buffer->address]);
  }
}

}  // namespace sim::race
