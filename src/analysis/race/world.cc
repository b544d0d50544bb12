#include "analysis/race/world.h"

#include <algorithm>

#include "analysis/race/sync/triggers.h"

namespace sim::race {
namespace {

// One missing barrier can show at hundreds of places.
constexpr size_t kMostFindingsPerRule = 8;
constexpr size_t kCtasInCache = 32;

}  // namespace

Event EventOf(const Record& record, Mask lanes) {
  const bool by_lane = !record.collective && record.strand <= Strand::kCopy;
  return {record.epoch, record.block, record.inst, record.warp,
          by_lane ? FirstLane(lanes) : record.lane};
}

void CtaState::Retire() {
  for (auto& warp : warps) warp->Retire();
  block->retired = true;
}

// With hundreds of CTAs resident, each one's state has left the host's caches by its next turn.
// Asking for all of it at once lets the misses overlap.
[[gnu::noinline]] void World::SwitchTo(const Cta& cta) {
  last_cta_ = ctas.at(&cta).get();
  last_cta_key_ = &cta;
  if (ctas.size() < kCtasInCache) return;
  for (const auto& warp : last_cta_->warps) Prefetch(&*warp, sizeof *warp);
  for (const auto& [id, barrier] : last_cta_->barriers) Prefetch(&barrier, sizeof barrier);
  for (const auto& warp : last_cta_->warps) Prefetch(warp->groups.data(), sizeof(LaneGroup));
}

WarpState& World::Of(const Warp& warp) {
  WarpState& state = *Of(warp.cta).warps[warp.index];
  if (state.deferred) replay_deferred();
  state.FinishAcquire();
  return state;
}

Source World::Of(const Agent& agent) {
  const auto op = agent.op ? ops.find(agent.op) : ops.end();
  if (op == ops.end()) return {agent, Of(agent.warp), nullptr};
  if (op->second.warp->deferred) replay_deferred();
  return {agent, *op->second.warp, &op->second};
}

Shadow& World::ShadowOf(const Ref& ref) {
  if (ref.space == Space::kShared) return Of(*ref.cta).shared;
  if (ref.space == Space::kTensor) return Of(*ref.cta).tensor;
  return ShadowOf(*ref.allocation);
}

// ISA 8.9.4, API synchronization.
void World::Begin(const Launch& launch) {
  Past start;
  for (uint64_t predecessor : launch.predecessors) {
    if (const Past* end = EndOf(predecessor)) start.Join(*end);
  }
  const auto primary = launches_.find(launch.primary);
  if (primary != launches_.end()) {
    start.Join(primary->second.start);
    // It begins once every CTA of its primary has triggered it, so one that had waited is enough.
    if (TriggersOnlyAfterWait(launch.primary)) start.Join(*EndOf(primary->second.primary));
  }
  Epoch end{0, 1};
  end.actor = actors.Take(end.time);
  CodeFacts& facts = facts_.try_emplace(launch.kernel.get(), *launch.kernel).first->second;
  const Counted<Grid> grid(Grid{facts, launch.device, launch.block, launches_.size() + 1, end,
                                start.clocks[kCausality], launch.primary != 0,
                                launch.cluster.Count() > 1});
  launches_[launch.id] = {grid, start, start, launch.primary};
  if (launch.work) return;  // It neither releases nor acquires, so an overlap with it adds no edge.
  std::erase_if(latest_launches_,
                [&](uint64_t other) { return grid->start.Has(launches_[other].grid->end); });
  for (uint64_t other : latest_launches_)
    grid->overlapped = launches_[other].grid->overlapped = true;
  latest_launches_.insert(launch.id);
}

void World::End(const Launch& launch) {
  LaunchState& state = launches_.at(launch.id);
  if (const Past* primary = EndOf(launch.primary)) state.end.Join(*primary);
  Clocks& clocks = state.end.clocks;
  clocks[kCausality].Raise(state.grid->end);
  // Whole launches are found in `kCausality` alone. The others matter only for single events.
  if (!state.grid->overlapped) return;
  for (int relation = kCausality + 1; relation < kProxyRelations; ++relation)
    clocks[relation] = clocks[kCausality];
}

const Past* World::EndOf(uint64_t launch) const {
  const auto state = launches_.find(launch);
  return state == launches_.end() ? nullptr : &state->second.end;
}

void World::Start(Cta& cta) {
  const LaunchState& launch = launches_.at(cta.launch.id);
  auto state = std::unique_ptr<CtaState>(
      new CtaState{cta, Counted<Block>({launch.grid, cta.id, cta.cluster.index})});
  for (size_t i = 0; i < cta.warps.size(); ++i) {
    const WarpState& warp = *state->warps.emplace_back(
        std::make_unique<WarpState>(*state, i, state->block, actors, launch.start));
    state->starts.push_back({warp.actor(), warp.time});
  }
  ctas[&cta] = std::move(state);
}

bool World::HasWaited(const WarpState& warp, const LaunchState& launch) const {
  return warp.execution.executed.Has(launches_.at(launch.primary).grid->end);
}

bool World::TriggersOnlyAfterWait(uint64_t id) {
  LaunchState& launch = launches_.at(id);
  if (!launch.triggers_after_wait) return false;
  for (auto& [cta, state] : ctas) {
    if (cta->launch.id != id || !state->triggered_after_wait) continue;
    const auto is_early = [&](const auto& warp) {
      return !HasWaited(Of(*warp), launch) && WillTriggerWithoutWaiting(*warp);
    };
    if (std::ranges::none_of(cta->warps, is_early)) return true;
    state->triggered_after_wait = false;
    --launch.triggers_after_wait;
  }
  return launch.triggers_after_wait;
}

void World::OnTrigger(CtaState& cta, const WarpState* warp) {
  LaunchState& launch = launches_.at(cta.cta.launch.id);
  if (!launches_.contains(launch.primary) || (cta.triggered && !warp)) return;
  const auto has_waited = [&](const auto& each) { return HasWaited(*each, launch); };
  const bool after_wait = (warp ? has_waited(warp) : std::ranges::any_of(cta.warps, has_waited)) &&
                          (!cta.triggered || cta.triggered_after_wait);
  const int change = after_wait - std::exchange(cta.triggered_after_wait, after_wait);
  launch.triggers_after_wait += change;
  // The next launch has begun on the strength of a wait that this trigger could have come before.
  if (change < 0 && !launch.triggers_after_wait && !cta.cta.launch.unreleased &&
      std::ranges::any_of(
          machine.launches,
          [&](const auto& next) { return next->primary == cta.cta.launch.id && next->begun; })) {
    machine.AddNote({"note/early-trigger", {{"name", cta.cta.launch.kernel->name()}}});
  }
  cta.triggered = true;
}

std::unique_ptr<CtaState> World::Retire(Cta& cta) {
  std::unique_ptr<CtaState> state = std::move(ctas.extract(&cta).mapped());
  last_cta_key_ = nullptr;
  LaunchState& launch = launches_.at(cta.launch.id);
  // A launch's end follows all of its own events, so only what it acquired from others is new.
  // Deferred atomics acquire from its own threads alone.
  if (launch.grid->overlapped) {
    for (auto& warp : state->warps) {
      warp->FinishAcquire();
      for (const LaneGroup& group : warp->groups) launch.end.Join(group.past.common);
    }
  }
  state->shared.Clear(lists);
  state->tensor.Clear(lists);
  if (state->deferred) {
    state->block->retired = true;
    return state;
  }
  state->Retire();
  return nullptr;
}

void World::SweepIfDue() {
  if (!records.Due(actors)) return;
  LiveRecords live(records.size());
  size_t work = lists.Mark(live);
  for (auto& [allocation, shadow] : buffers) work += shadow.Mark(live);
  for (auto& [cta, state] : ctas) work += state->shared.Mark(live) + state->tensor.Mark(live);
  records.Sweep(live, work, actors);
  ++sweeps;
}

bool World::MayFollow(const ExecutionOrder& order, Epoch epoch) {
  if (order.executed.Has(epoch)) return true;
  if (!order.executed.Has(ExecutionOrder::kIncomplete)) return false;
  machine.AddNote({"note/execution-order-unknown"});
  return true;
}

bool World::Follows(const Source& source, const Event& event) {
  const Actor actor = event.epoch.actor;
  if (actor == source.warp.actor()) return !source.op || event.epoch.time <= source.op->epoch.time;
  return (source.op && actor == source.op->epoch.actor) ||
         MayFollow(source.execution(), event.epoch);
}

bool World::AnyWarpMayFollow(const CtaState& cta, Epoch epoch) {
  if (cta.deferred) replay_deferred();
  const auto follows = [&](auto& warp) { return warp->execution.executed.Has(epoch); };
  const auto may_follow = [&](auto& warp) { return MayFollow(warp->execution, epoch); };
  return std::ranges::any_of(cta.warps, follows) || std::ranges::any_of(cta.warps, may_follow);
}

void World::PruneRemoteAccesses(CtaState& cta) {
  std::erase_if(cta.remote_accesses,
                [&](const Event& access) { return AnyWarpMayFollow(cta, access.epoch); });
}

void World::AddRemoteAccess(const Source& source, Epoch epoch, CtaState& owner) {
  if (&owner == &source.warp.cta) return;
  Event access = source.Now();
  access.epoch = epoch;
  std::vector<Event>& accesses = owner.remote_accesses;
  if (!accesses.empty() && accesses.back().epoch.actor == epoch.actor) {
    if (accesses.back().epoch.time < epoch.time) accesses.back() = access;
    return;
  }
  if (accesses.size() >= owner.prune_remote_at) {
    PruneRemoteAccesses(owner);
    owner.prune_remote_at = 2 * accesses.size() + kWarpSize;
  }
  accesses.push_back(access);
}

// A wait for one part of a multicast shows the lane of that part's rank in the operation's epoch.
void World::PruneMulticastParts(CtaState& cta) {
  std::erase_if(cta.multicast_parts, [&](const Event& part) {
    return std::ranges::any_of(cta.warps, [&](auto& warp) {
      const Clock& executed = warp->execution.executed;
      return executed.Lanes(part.epoch) & Bit(cta.cta.rank) ||
             executed.Has(ExecutionOrder::kIncomplete);
    });
  });
}

void World::AddMulticastPart(const Source& source, uint32_t rank) {
  CtaState& receiver = Of(*source.agent.warp.cta.cluster.ctas[rank]);
  PruneMulticastParts(receiver);
  receiver.multicast_parts.push_back(source.Now());
}

bool World::Fresh(const Rule& rule, const Inst& inst) {
  if (!asked_.emplace(&inst, &rule).second) return false;
  const Origin& origin = *inst.origin;
  const std::pair<const void*, int> place{
      origin.file.empty() ? static_cast<const void*>(&inst) : origin.file.data(), origin.line};
  auto& places = reported_[&rule];
  if (rule.idiom || places.size() < kMostFindingsPerRule) return places.insert(place).second;
  if (!places.contains(place)) {
    machine.AddNote(
        {"note/more-lines", {{"rule", RuleOf(rule.kind)}, {"listed", kMostFindingsPerRule}}});
  }
  return false;
}

void World::Report(const Rule& rule, const Event& at, Fields fields) {
  // The machine may have reported the same, where the schedule showed it.
  if (!rule.idiom && !machine.FirstReport(rule.kind, *at.inst, rule.in_lowering)) return;
  fields.emplace_back("access", Name(at));
  fields.emplace_back("opcode", at.inst->origin->opcode);
  Finding finding = MakeFinding(*at.inst, rule.kind, std::move(fields));
  finding.kernel = at.block->grid->facts.kernel.name();
  finding.idiom = rule.idiom;
  finding.site = {at.block->grid->device, at.block->id, at.warp, machine.steps};
  machine.findings.push_back(std::move(finding));
}

Span World::Widen(const Inst& inst, Span span) {
  Span& widest = widest_[&inst];
  if (span <= widest) return widest;
  widest = span;
  for (Finding& finding : machine.findings) {
    const bool same_line =
        finding.line ? finding.line == inst.origin->line && finding.file == inst.origin->file
                     : finding.inst == &inst;
    if (!same_line || finding.idiom) continue;
    for (Field& field : finding.fields) {
      if (field.name != "span") continue;
      const auto known = std::ranges::find(kSpanNames, std::get<std::string>(field.value));
      field = {"span", *std::max(known, kSpanNames.begin() + int(span))};
    }
  }
  return span;
}

std::string World::NameThread(const Block& block, int warp, int lane) const {
  return Str("thread ", block.grid->block.At(warp * kWarpSize + lane), " of block ", block.id,
             machine.config.devices > 1 ? Str(" on GPU ", block.grid->device) : "");
}

std::string World::Name(const Event& event) const {
  if (event.inst->traits.role == Role::kHost) return event.inst->origin->opcode;
  return Str(event.inst->origin->opcode, " by ", NameThread(*event.block, event.warp, event.lane));
}

}  // namespace sim::race
