#include "analysis/race/accesses.h"

#include <algorithm>

#include "analysis/race/idioms.h"

namespace sim::race {
namespace {

constexpr Rule kPoisonRead{"poison-read", Severity::kWarning,
                           "Write the memory first, or wait for the work that writes it."};

// How many unordered accesses a location remembers. Each is a warp's, with all of its lanes.
constexpr size_t kGlobalReads = 8, kOtherReads = 32, kUpdates = 8, kTwins = 64;

// An atomic instruction that updates this many places at once is taken to scatter data.
constexpr int kScatter = 24;

Mask LanesOf(const Record& record, int lane) { return record.collective ? kAllLanes : Bit(lane); }

// Whether whatever conflicts with `a` conflicts with `b` in the same way.
bool Alike(const Record& a, const Record& b) {
  return a.strand == b.strand && a.order.scope == b.order.scope && a.order.proxy == b.order.proxy &&
         a.order.non_coherent == b.order.non_coherent && a.element == b.element &&
         (!a.awaited || b.awaited);
}

void Thin(History& history, List& list) {
  size_t left = history.Entries(list).size();
  history.EraseIf(list, [&](const Entry&) { return --left % 2 == 1; });
}

}  // namespace

void Accesses::OnAccess(const AccessEvent& event) {
  const Ref& ref = event.ref;
  if (ref.space == Space::kLocal || ref.space == Space::kParam) return;
  if (doubt_) Resolve();
  Open& open = OpenFor(event);
  if (ref.cta && ref.cta != &event.agent.warp.cta && ref.cta != open.visited && ref.storage()) {
    open.visited = ref.cta;
    world_.Visit(world_.Of(event.agent), open.now.record.stamp, world_.Of(*ref.cta));
  }
  if (open.now.record.updates() && std::exchange(open.updated, ref.storage()) != ref.storage() &&
      ++open.places == kScatter) {
    scattering_.insert(&event.agent.inst);
  }
  Shadow& shadow = world_.ShadowOf(ref);
  uint64_t start = ref.address - (ref.allocation ? ref.allocation->address : 0);
  // Neighbours with one history get one future. It is worked out once, unless a list is long.
  Cell before{.writes = {.spilled = true}, .reads = {}}, after;
  for (uint64_t at = start, end = start + event.size; at < end;) {
    auto [cells, bits] = shadow.Cells(world_.history, at, end);
    for (Cell& cell : cells) {
      if (cell == before) {
        cell = after;
      } else {
        Cell old = cell;
        Apply(open, event, cell, at - start, 1u << bits);
        if (!(old.writes.spilled | old.reads.spilled | cell.writes.spilled | cell.reads.spilled)) {
          before = old;
          after = cell;
        }
      }
      at += uint64_t{1} << bits;
    }
  }
}

Accesses::Open& Accesses::OpenFor(const AccessEvent& event) {
  const Agent& agent = event.agent;
  auto same_issue = [&](const std::optional<Open>& open) {
    return open && open->now.record.inst == &agent.inst && open->warp == &agent.warp &&
           open->op == agent.op && open->lanes & Bit(agent.lane);
  };
  bool writes = event.kind != AccessKind::kRead;
  std::optional<Open>&open = open_[writes], &other = open_[!writes];
  if (same_issue(open) && open->now.space == event.ref.space &&
      open->now.record.order.proxy == event.order.proxy) {
    return *open;
  }
  if (!agent.op || !same_issue(other)) {
    Close();
    if (world_.history.Due(world_.actors)) world_.Collect();
  }
  open.emplace(Begin(event));
  // Verdicts in tensor memory do not depend on the kind of the later access.
  if (other && other->now.space == Space::kTensor && open->now.space == Space::kTensor) {
    open->number = other->number;
  }
  return *open;
}

Accesses::Open Accesses::Begin(const AccessEvent& event) {
  const Agent& agent = event.agent;
  bool polls = event.kind == AccessKind::kRead && event.order.sem != Sem::kWeak;
  auto [_, warp, op] = world_.Of(agent, polls ? event.ref.storage() : nullptr);
  Record record;
  record.inst = &agent.inst;
  record.block = warp.cta.block;
  record.issuer = warp.actor();
  record.order = event.order;
  record.kind = event.kind;
  record.warp = static_cast<uint8_t>(agent.warp.index);
  if (record.strong()) {
    record.size = static_cast<uint8_t>(event.size);
    record.element = static_cast<uint8_t>(Bytes(agent.inst.type));
  }
  Space space = event.ref.space;
  Mask lanes = kAllLanes;
  const Knowledge* knowledge;
  if (op) {
    bool reads_source = op->strand == Strand::kBulkWrite && !record.writes();
    record.strand = reads_source ? Strand::kBulkRead : op->strand;
    record.stamp = {reads_source ? warp.ActorOf(Strand::kBulkRead) : op->stamp.actor,
                    op->stamp.time};
    knowledge = &op->knowledge;
  } else {
    record.collective = agent.inst.traits.collective;
    if (record.collective) warp.Pool();
    if (space == Space::kTensor && !record.Is(Role::kTensorFree)) {
      record.strand = record.writes() ? Strand::kTensorStore : Strand::kTensorLoad;
    }
    Actor actor = warp.ActorOf(record.strand);
    record.stamp = {actor, warp.time};
    const View& view = warp.ViewOf(agent.lane);
    lanes = view.lanes;
    knowledge = &view.knowledge;
    if (record.strong() && record.writes()) {
      record.signal = Counted<Signal>({view.Release(event.order, warp.Tick().time), warp.flow});
    } else if (record.strong()) {
      record.awaited = FindsAwaitedValue(agent, event.ref, event.size);
    }
  }
  bool pooled = record.signal && record.signal->offers && record.order.sem == Sem::kRelaxed &&
                scattering_.contains(record.inst);
  if (pooled) acquirer_.Pool(record, lanes);
  uint32_t id = world_.history.Add(record);
  return {{std::move(record), space, &warp, *knowledge, op ? &op->flow : &warp.flow,
           op ? &op->after_fence : &warp.after_fence, op != nullptr},
          &agent.warp,
          agent.op,
          lanes,
          id,
          ++opened_,
          pooled};
}

void Accesses::Close() {
  if (doubt_) Resolve();
  acquirer_.Finish();
  open_[0].reset();
  open_[1].reset();
}

void Accesses::Apply(Open& open, const AccessEvent& event, Cell& cell, uint64_t offset,
                     uint32_t size) {
  const Record& record = open.now.record;
  int lane = event.agent.lane;
  bool twin = false;
  if (cell.writes.record) {
    twin = Check(open, event, cell.writes, offset, size);
    if (record.strong() && !open.op && (!record.writes() || record.kind == AccessKind::kAtomic)) {
      acquirer_.Read(open.now, event.agent, event.ref, cell.writes, size == event.size);
    }
  } else if (record.kind != AccessKind::kWrite) {
    CheckPoison(event, offset, size);
  }
  if (!record.writes()) return AddRead(open, cell.reads, lane);
  if (cell.reads.record && !twin) Check(open, event, cell.reads, offset, size);
  AddWrite(open, cell, lane, twin);
}

Mask Accesses::Unsafe(const Open& open, const Entry& entry, int lane) {
  Record& earlier = world_.history[entry.record];
  if (earlier.judged_for != open.number) {
    Reach safe = Judge(earlier, open.now).safe;
    earlier.judged_for = open.number;
    earlier.clean = safe.all;
    earlier.own = safe.own;
  }
  return entry.lanes & ~Reach{earlier.clean, earlier.own}.For(lane);
}

bool Accesses::Check(Open& open, const AccessEvent& event, List& list, uint64_t offset,
                     uint32_t size) {
  History& history = world_.history;
  const Record& later = open.now.record;
  int lane = event.agent.lane;
  std::span<Entry> entries = history.Entries(list);
  for (const Entry& entry : entries) {
    Mask unsafe = Unsafe(open, entry, lane);
    if (!unsafe) continue;
    Record& earlier = history[entry.record];
    bool plain = earlier.kind == AccessKind::kWrite && !earlier.strong();
    // Plain writes stay in one list only if they store one value, so a read needs just one.
    if (plain && !later.writes() && std::ranges::any_of(entries, [&](const Entry& twin) {
          return Unsafe(open, twin, lane) != twin.lanes;
        })) {
      return false;
    }
    Verdict verdict = Judge(earlier, open.now);
    Mask unordered = unsafe & ~verdict.ordered.For(lane);
    Hazard hazard = unordered ? Hazard::kUnordered : verdict.hazard;
    // A strong write that was seen precedes whatever follows the read that saw it.
    if (unordered && entry.observed && !later.strong() && open.now.flow->MayFollow(earlier.stamp)) {
      continue;
    }
    int earlier_lane = FirstLane(unordered ? unordered : unsafe);
    bool twin = unordered && plain && later.kind == AccessKind::kWrite && !later.strong() &&
                open.now.space != Space::kTensor && event.size <= sizeof(Doubt::before);
    bool needs_change = hazard == Hazard::kOvertaken ||
                        (hazard == Hazard::kLostSignal && !earlier.updates() && !later.updates());
    if (twin || needs_change) {
      if (!doubt_) {
        doubt_ = {&open, hazard, entry.record, earlier_lane, lane, event.ref + offset, size, {}};
        std::copy_n(doubt_->ref.storage(), size, doubt_->before.data());
      } else if (doubt_->ref.storage() + doubt_->size == event.ref.storage() + offset) {
        std::copy_n(event.ref.storage() + offset, size, doubt_->before.data() + doubt_->size);
        doubt_->size += size;
      }
      if (twin) return true;
      continue;
    }
    Report(world_, {hazard, earlier, earlier_lane, lane, event.ref + offset}, open.now);
    earlier.clean = kAllLanes;
  }
  return false;
}

void Accesses::Resolve() {
  const Doubt& doubt = *doubt_;
  const Record& earlier = world_.history[doubt.earlier];
  bool same =
      std::equal(doubt.ref.storage(), doubt.ref.storage() + doubt.size, doubt.before.data());
  // Threads that run one instruction to store one value are a common idiom, and harmless.
  bool suspect =
      doubt.hazard == Hazard::kUnordered && earlier.inst->exec != doubt.open->now.record.inst->exec;
  if (!same || suspect) {
    Report(world_, {doubt.hazard, earlier, doubt.earlier_lane, doubt.lane, doubt.ref, same},
           doubt.open->now);
  }
  doubt_.reset();
}

void Accesses::CheckPoison(const AccessEvent& event, uint64_t offset, uint32_t size) {
  const Allocation* buffer = event.ref.allocation;
  if (buffer && !buffer->poisoned) return;
  Ref ref = event.ref + offset;
  if (!std::all_of(ref.storage(), ref.storage() + size,
                   [](uint8_t byte) { return byte == kPoison; }))
    return;
  if (buffer) {
    auto bytes = written_.find(buffer->address);
    if (bytes != written_.end() && bytes->second[ref.address - buffer->address]) return;
  }
  if (!world_.Fresh(kPoisonRead, event.agent.inst)) return;
  world_.Report(kPoisonRead, event.agent.inst,
                Str(world_.Name(world_.Of(event.agent).Now()), " reads ", Describe(ref),
                    ", which nothing has written"));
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
    shadow.ForEach([&](Cell& cell, uint64_t offset, uint32_t size) {
      if (cell.writes.record) std::fill_n(bytes.begin() + offset, size, true);
    });
  }
}

// Adds the lanes of `entry` to the last one, if that is of the same record.
bool Accesses::Extend(List& list, const Entry& entry) {
  if (!list.record) return false;
  Entry& last = world_.history.Entries(list).back();
  if (last.record != entry.record) return false;
  last.lanes |= entry.lanes;
  return true;
}

void Accesses::AddRead(const Open& open, List& reads, int lane) {
  History& history = world_.history;
  const Record& read = open.now.record;
  Entry entry{.record = open.id, .lanes = LanesOf(read, lane)};
  if (!reads.record) {
    reads = entry;
    return;
  }
  if (Extend(reads, entry)) return;
  // A read stands for the earlier ones of its own sequence.
  auto replaces = [](const Record& later, const Record& earlier) {
    return later.stamp.actor == earlier.stamp.actor && later.stamp.time >= earlier.stamp.time &&
           Alike(earlier, later);
  };
  Entry& last = history.Entries(reads).back();
  if (!(last.lanes & ~entry.lanes) && replaces(read, history[last.record])) {
    last = entry;
    return;
  }
  if (history.Full(reads)) {
    std::span<Entry> entries = history.Entries(reads);
    size_t full = entries.size();
    for (size_t i = 0; i + 1 < full; ++i) {
      if (replaces(history[entries[i + 1].record], history[entries[i].record])) {
        entries[i].lanes &= ~entries[i + 1].lanes;
      }
    }
    history.EraseIf(reads, [&](const Entry& old) {
      const Record& earlier = history[old.record];
      return !old.lanes || Finished(earlier, open.now) ||
             (open.now.space != Space::kTensor && Alike(earlier, read) &&
              !(old.lanes & ~Ordered(earlier, open.now).For(lane)));
    });
    size_t most = open.now.space == Space::kGlobal && !read.strong() ? kGlobalReads : kOtherReads;
    if (full >= most && 4 * history.Entries(reads).size() > 3 * full) Thin(history, reads);
  }
  history.Push(reads, entry);
}

void Accesses::AddWrite(const Open& open, Cell& cell, int lane, bool twin) {
  History& history = world_.history;
  const Record& write = open.now.record;
  Entry entry{.record = open.id, .pooled = open.pooled, .lanes = LanesOf(write, lane)};
  if (twin) {
    if (Extend(cell.writes, entry)) return;
    if (history.Entries(cell.writes).size() >= kTwins) Thin(history, cell.writes);
  } else if (!write.strong()) {
    history.Clear(cell.reads);
    history.Clear(cell.writes);
  } else {
    history.EraseIf(cell.reads, [&](const Entry& old) {
      return !history[old.record].strong() || history[old.record].awaited;
    });
    if (Extend(cell.writes, entry)) return;
    bool kept_own = false;
    history.EraseIf(cell.writes, [&](const Entry& old) {
      const Record& earlier = history[old.record];
      if (write.updates()) return !earlier.strong();
      // A release, then a strong store by the same thread, is a release pattern.
      return Releases(write.order.sem) || !Releases(earlier.order.sem) ||
             earlier.issuer != write.issuer || !(old.lanes & entry.lanes) ||
             std::exchange(kept_own, true);
    });
    if (history.Entries(cell.writes).size() >= kUpdates) Summarize(history, cell.writes);
  }
  history.Push(cell.writes, entry);
}

}  // namespace sim::race
