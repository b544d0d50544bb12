#include "analysis/race/shadow/accesses.h"

#include <algorithm>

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

void Accesses::CheckPoison(const AccessEvent& event, const Ref& ref, uint32_t size) {
  const Allocation* buffer = ref.allocation;
  if (buffer && !buffer->poisoned) return;
  if (!IsPoison(ref.storage(), size)) return;
  if (buffer) {
    auto bytes = written_.find(buffer->address);
    const uint64_t offset = ref.address - buffer->address;
    if (bytes != written_.end() && offset < bytes->second.size() && bytes->second[offset]) return;
  }
  const Current& now = open_[event.kind != AccessKind::kRead]->now;
  const CodeFacts& facts = now.record.block->grid->facts;
  if (facts.DropsBytes(event.agent.inst, ref.address - event.ref.address, size)) return;
  if (!world_.Fresh(kPoisonRead, event.agent.inst)) return;
  const Event read = Source{event.agent, *now.warp, now.op}.Now();
  world_.Report(kPoisonRead, read, {{"place", Describe(ref)}});
}

void Accesses::KeepWritten() {
  for (auto& [buffer, shadow] : world_.buffers) {
    if (buffer->poisoned) shadow.MarkWritten(world_.records, written_[buffer->address]);
  }
}

}  // namespace sim::race
