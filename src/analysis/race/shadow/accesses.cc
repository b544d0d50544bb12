#include "analysis/race/shadow/accesses.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace sim::race {
namespace {

constexpr Rule kPoisonRead{"poison-read"};

constexpr uint32_t kLeastReadLog = 1024;

// Strong accesses take part in synchronization, except for asynchronous relaxed ones.
bool HasLocation(const Current& now) {
  return now.record.strong() && (!now.op || Releases(now.record.order.sem));
}

Mask LanesOf(const Record& record, const AccessEvent& event) {
  if (record.collective) return kAllLanes;
  if (record.strand != Strand::kIndependent) return Bit(event.agent.lane);
  return Bit(event.ref.cta ? event.ref.cta->rank : 0);
}

// Whether whatever does not follow `earlier` does not follow `later` either, in each lane.
bool Repeats(const Record& earlier, const Record& later) {
  return later.epoch.actor == earlier.epoch.actor && later.epoch.time >= earlier.epoch.time &&
         Alike(earlier, later);
}

}  // namespace

bool Accesses::OnAccess(const AccessEvent& event) {
  const Ref& ref = event.ref;
  Open& open = OpenFor(event);
  if (open.dropped & Bit(event.agent.lane)) return false;
  const Record& record = open.now.record;

  if (record.strand == Strand::kIndependent && open.now.op && record.writes())
    open.now.op->unsignalled |= LanesOf(record, event);
  const uint64_t offset = ref.address - (ref.allocation ? ref.allocation->address : 0);
  world_.ShadowOf(ref).ForRange(offset, event.size,
                                [&](Page& page, uint32_t begin, uint32_t end, uint64_t done) {
                                  Access(open, event, page, begin, end, done);
                                });
  return true;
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
    Close();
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
    record.element = static_cast<uint8_t>(Bytes(Info(agent.inst.type).element));
  }
  const Space space = event.ref.space;
  if (op) {
    record.strand =
        op->strand == Strand::kBulkWrite && !record.writes() ? Strand::kBulkRead : op->strand;
    record.epoch = {record.strand == op->strand ? op->epoch.actor : warp.ActorOf(record.strand),
                    op->epoch.time};
    record.collective |= op->strand == Strand::kIndependent && !record.writes();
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
  }
  // A free of a pair's tensor memory has no bytes, and needs no peer.
  if (record.remote && event.ref.storage())
    world_.AddRemoteAccess({agent, warp, op}, record.epoch, world_.Of(*event.ref.cta));
  open.record = Enter(record);
  open.number = ++opened_;
  open.awaits_one_value =
      record.strong() && !record.writes() && warp.block->grid->facts.AwaitsOneValue(agent.inst);
  open.warp = &agent.warp;
  open.op = agent.op;
  open.step = world_.machine.steps;
  open.lanes = record.collective ? kAllLanes : group.lanes;
  open.dropped =
      record.strong() ? 0 : warp.block->grid->facts.LanesThatDrop(agent.warp, agent.inst);
}

uint32_t Accesses::Enter(const Record& record) {
  if (record.release || record.strand != Strand::kThread) return world_.records.Add(record);
  const size_t hash = reinterpret_cast<uintptr_t>(record.inst) / sizeof(Inst) + 67 * record.issuer;
  Recent& recent = recent_[hash % recent_.size()];
  if (recent.inst == record.inst && recent.epoch.actor == record.epoch.actor &&
      recent.epoch.time == record.epoch.time && recent.sweeps == world_.sweeps) {
    const Record& known = world_.records[recent.record];
    if (known.kind == record.kind && known.remote == record.remote) return recent.record;
  }
  recent = {record.inst, record.epoch, world_.sweeps, world_.records.Add(record)};
  return recent.record;
}

void Accesses::CloseOpen() {
  open_[0].reset();
  open_[1].reset();
  strong_.Finish();
}

template <class Update>
void Accesses::UpdateCells(Page& page, uint32_t begin, uint32_t end, Update update) {
  const std::span<Cell> cells = page.Split(world_.lists, begin, end);
  const int bits = page.cell_bits;
  for (size_t first = 0, last; first < cells.size(); first = last) {
    // Adjacent cells with equal state get the same update, so compute it once.
    Cell& cell = cells[first];
    for (last = first + 1; last < cells.size() && cells[last] == cell;) ++last;
    const int others = last - first - 1;
    if (others) world_.lists.Share(cell, -others);
    update(cell, begin + (first << bits), begin + (last << bits));
    if (!others) continue;
    world_.lists.Share(cell, others);
    std::fill_n(&cell + 1, others, cell);
  }
}

void Accesses::Access(Open& open, const AccessEvent& event, Page& page, uint32_t begin,
                      uint32_t end, uint64_t done) {
  const Record& record = open.now.record;
  const int lane = event.agent.lane;
  const Ref ref = event.ref + done;
  const uint8_t* value =
      event.value && open.now.space != Space::kTensor ? event.value + done : nullptr;
  const auto changes = [&](uint32_t first, uint32_t last) {
    return !value ||
           std::memcmp(value + (first - begin), ref.storage() + (first - begin), last - first);
  };
  Conflicts conflicts(world_, open, lane, page, begin, ref, value);
  const Entry entry{open.record, LanesOf(record, event)};
  if (record.writes() && !page.reads.empty()) EnterLoggedReads(page);
  bool written = true;
  if (HasLocation(open.now)) {
    written = strong_.Access(open, event, conflicts, page, begin);
  } else if (!record.writes() && ref.allocation) {
    written = conflicts.CheckCells(end) | conflicts.CheckLocations(end);
    LogRead(page, open, entry.lanes, begin, end);
  } else {
    const bool written_strongly = !page.locations.empty() && conflicts.CheckLocations(end);
    UpdateCells(page, begin, end, [&](Cell& cell, uint32_t first, uint32_t last) {
      if (cell.writes.empty() && !written_strongly && record.kind != AccessKind::kWrite) {
        CheckPoison(event, ref + (first - begin), last - first);
      }
      const bool same_value = conflicts.CheckCell(cell, first, last);
      if (!record.writes()) return Append(cell.reads, entry, &open.now, lane);
      if (same_value || record.strong()) return Append(cell.writes, entry, nullptr, lane);
      if (changes(first, last)) {
        std::swap(cell.old_writes, cell.writes);
        std::swap(cell.old_reads, cell.reads);
      }
      world_.lists.Clear(cell.reads);
      world_.lists.Clear(cell.writes);
      if (!value) {
        world_.lists.Clear(cell.old_reads);
        world_.lists.Clear(cell.old_writes);
      }
      cell.writes = {entry};
    });
    if (record.writes() && !page.locations.empty())
      strong_.Overwrite(page, begin, end, record, changes(begin, end));
  }
  if (!written && record.kind != AccessKind::kWrite) CheckPoison(event, ref, end - begin);
}

void Accesses::Append(List& list, Entry entry, const Current* now, int lane) {
  Records& records = world_.records;
  const auto merge = [&](Entry& last) {
    if (last.record == entry.record) {
      last.lanes |= entry.lanes;
      return true;
    }
    if (last.lanes & ~entry.lanes || !Repeats(records[last.record], records[entry.record]))
      return false;
    last = entry;
    return true;
  };
  if (list.empty()) {
    list = {entry};
    return;
  }
  if (!list.is_long() && merge(list)) return;
  Vector<Entry>& entries = world_.lists.Mutable(list);
  if (merge(entries.back())) return;
  entries.push_back(entry);
  if (!world_.lists.Grown(list)) return;
  records.DropRepeats(entries, [](const Entry&) { return false; });
  // A read also stands for those that precede it. An asynchronous one does not, since its
  // completion does not hand on its past.
  if (now && !now->record.async() && now->space != Space::kTensor) {
    for (Entry& old : std::span(entries).first(entries.size() - 1)) {
      const Record& earlier = records[old.record];
      if (old.lanes && Alike(earlier, now->record))
        old.lanes &= ~Ordered(earlier, *now).Before(lane);
    }
  }
  std::erase_if(entries, [](const Entry& old) { return !old.lanes; });
  world_.lists.SetLimit(list);
}

void Accesses::LogRead(Page& page, const Open& open, Mask lanes, uint32_t begin, uint32_t end) {
  const int lane = FirstLane(lanes);
  if (!page.reads.empty()) {
    ReadRun& run = page.reads.back();
    if (run.record == open.record && run.lane + run.count == lane && run.size == end - begin) {
      if (run.count == 1) run.stride = begin - run.offset;
      if (int(begin) == run.offset + run.count * run.stride) {
        ++run.count;
        return;
      }
    }
  }
  if (page.reads.size() >= std::max(page.compact_at, kLeastReadLog)) CompactReads(page);
  page.reads.push_back({open.record, uint16_t(begin), uint16_t(end - begin), uint8_t(lane), 1, 0});
}

// Drops each run that a later one repeats: in the same warp, or in a launch that follows.
void Accesses::CompactReads(Page& page) {
  const auto shape = [](const ReadRun& run) { return Load<uint64_t>(&run.offset); };
  std::ranges::stable_sort(page.reads, {}, shape);
  Records& records = world_.records;
  Vector<ReadRun> kept;
  std::vector<Entry> entries;
  for (auto first = page.reads.begin(); first != page.reads.end(); entries.clear()) {
    auto last = first;
    for (; last != page.reads.end() && shape(*last) == shape(*first); ++last)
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
  page.reads = std::move(kept);
  page.compact_at = 4 * page.reads.size();
}

void Accesses::EnterLoggedReads(Page& page) {
  for (const ReadRun& run : page.reads) {
    const bool collective = world_.records[run.record].collective;
    // Lanes that read the same bytes are entered together.
    const int count = run.stride ? run.count : 1, together = run.count / count;
    for (int i = 0; i < count; ++i) {
      const Entry entry{run.record,
                        collective ? kAllLanes : Mask(LowBits(together) << (run.lane + i))};
      const uint32_t begin = run.offset + i * run.stride;
      UpdateCells(page, begin, begin + run.size,
                  [&](Cell& cell, uint32_t, uint32_t) { Append(cell.reads, entry, nullptr, 0); });
    }
  }
  page.reads.clear();
  page.compact_at = 0;
}

void Accesses::CheckPoison(const AccessEvent& event, const Ref& ref, uint32_t size) {
  const Allocation* buffer = ref.allocation;
  if (buffer && !buffer->poisoned) return;
  if (!std::all_of(ref.storage(), ref.storage() + size,
                   [](uint8_t byte) { return byte == kPoison; }))
    return;
  if (buffer) {
    auto bytes = written_.find(buffer->address);
    if (bytes != written_.end() && bytes->second[ref.address - buffer->address]) return;
  }
  if (!world_.Fresh(kPoisonRead, event.agent.inst)) return;
  const Current& now = open_[event.kind != AccessKind::kRead]->now;
  const Event read = Source{event.agent, *now.warp, now.op}.Now();
  world_.Report(kPoisonRead, read, {{"place", Describe(ref)}});
}

void Accesses::KeepWritten() {
  std::erase_if(written_, [&](const auto& item) {
    const Allocation* buffer = world_.machine.memory.Find(item.first);
    return !buffer || !buffer->data;
  });
  for (auto& [buffer, shadow] : world_.buffers) {
    if (!buffer->poisoned) continue;
    std::vector<bool>& bytes = written_[buffer->address];
    bytes.resize(buffer->size);
    shadow.MarkWritten(bytes);
  }
}

}  // namespace sim::race
