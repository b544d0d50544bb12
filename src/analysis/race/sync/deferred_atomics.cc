#include "analysis/race/sync/deferred_atomics.h"

#include <algorithm>

namespace sim::race {
namespace {

// The steps are replayed once they take this much, or a quarter of `max_memory`.
constexpr uint64_t kMostDeferredBytes = 512 << 20;
constexpr uint64_t kKeptWarpBytes = 1536;  // With its share of the CTA's state.

// Whether the atomic neither finds nor leaves bytes that could be taken for unwritten.
bool AvoidsPoison(const AccessEvent& event) {
  return !event.ref.allocation->poisoned ||
         !(IsPoison(event.ref.storage(), event.size) || IsPoison(event.value, event.size));
}

void RestoreCheckpoint(CtaState& cta) {
  const std::unique_ptr<Checkpoint> saved = std::move(cta.checkpoint);
  if (!saved) return;
  cta.barriers = std::move(saved->barriers);
  for (auto& [warp, groups, execution] : saved->warps) {
    warp->groups = std::move(groups);
    warp->execution = std::move(execution);
  }
}

}  // namespace

DeferredAtomics::DeferredAtomics(World& world, Accesses& accesses,
                                 std::function<void()> check_memory)
    : world_(world), accesses_(accesses), check_memory_(std::move(check_memory)) {
  world.replay_deferred = [this] { Replay(); };
  world.log_deferred_signal = [this](const Record& access, int lane) { LogSignal(access, lane); };
}

bool DeferredAtomics::DeferAccess(const AccessEvent& event) {
  if (ExtendLastAtomic(event)) return true;
  const Agent& agent = event.agent;
  WarpState& warp = *world_.Of(agent.warp.cta).warps[agent.warp.index];
  if (!event.ref.allocation) {
    if (warp.deferred && !NeedsNoEdges(event, warp)) Replay();
    return false;
  }
  BufferShadow& buffer = world_.ShadowOf(*event.ref.allocation);
  const Counted<Grid>& grid = warp.block->grid;
  if (MayDefer(event, warp, buffer)) {
    if (IsFull()) {
      Replay();
    } else {
      AddStep(warp, Atomic{&agent.inst, event.kind});
      warp.Tick();
      AddPlaces(event, buffer);
      buffer.deferred = grid;
      buffer.deferred_element = ElementBytes(agent.inst);
      open_step_ = world_.machine.steps;
      open_buffer_ = event.ref.allocation;
      open_warp_ = &agent.warp;
      return true;
    }
  }

  const bool weak = event.order.sem == Sem::kWeak, reads = event.kind == AccessKind::kRead;
  const bool needs_atomics = buffer.deferred && !(weak && grid->start.Has(buffer.deferred->end));
  if (needs_atomics || (buffer.deferred && IsFull()) ||
      (warp.deferred && !NeedsNoEdges(event, warp)))
    Replay();
  if (buffer.deferred && !reads) {
    steps_.push_back({nullptr, 0, Overwrite{}});
    AddPlaces(event, buffer);
    open_warp_ = nullptr;
  }
  return false;
}

bool DeferredAtomics::ExtendLastAtomic(const AccessEvent& event) {
  const Agent& agent = event.agent;
  if (open_warp_ != &agent.warp || open_step_ != world_.machine.steps ||
      open_buffer_ != event.ref.allocation) {
    return false;
  }
  const auto& atomic = std::get<Atomic>(steps_.back().what);
  Places& places = places_.back();
  const int64_t offset = ShadowOffset(event.ref) - places.start;
  if (atomic.inst != &agent.inst || atomic.kind != event.kind || offset != int32_t(offset) ||
      !AvoidsPoison(event)) {
    return false;
  }
  places.lanes |= Bit(agent.lane);
  places.offsets[agent.lane] = offset;
  return true;
}

bool DeferredAtomics::MayDefer(const AccessEvent& event, const WarpState& warp,
                               const BufferShadow& buffer) const {
  const Inst& inst = event.agent.inst;
  if (inst.traits.role != Role::kAtomic || event.kind == AccessKind::kRead) return false;
  const Grid& grid = *warp.block->grid;
  // Weak memory and a search choose among a location's writes, and the CTAs of a cluster or of a
  // dependent launch look at each other's clocks.
  if (world_.weak_memory || world_.machine.stepper || grid.has_clusters || grid.dependent)
    return false;
  const bool morally_strong =
      event.order.scope >= Scope::kGpu && event.order.proxy == Proxy::kGeneric && !event.agent.op;
  const bool fits_deferred =
      !buffer.deferred ||
      (&*buffer.deferred == &grid ? buffer.deferred_element == ElementBytes(inst)
                                  : grid.start.Has(buffer.deferred->end));
  return morally_strong && fits_deferred && buffer.users.EndedBefore(grid) && event.value &&
         !grid.facts.Polls(inst) && AvoidsPoison(event);
}

bool DeferredAtomics::NeedsNoEdges(const AccessEvent& event, const WarpState& warp) {
  if (event.order.sem != Sem::kWeak || event.agent.op) return false;
  const Allocation* buffer = event.ref.allocation;
  if (!buffer && (event.ref.space != Space::kShared || !warp.cta.mbarriers.empty())) return false;
  return (buffer && event.kind == AccessKind::kRead &&
          world_.ShadowOf(*buffer).writers.EndedBefore(*warp.block->grid)) ||
         accesses_.FollowsAll(event);
}

bool DeferredAtomics::Defer(const BarrierEvent& event) {
  CtaState& cta = world_.Of(event.warp.cta);
  if (!cta.deferred) return false;
  // Where whole warps arrive and wait, a barrier has no misuse to report.
  const auto is_whole = [&](const auto& warp) {
    return !warp->exited || !cta.cta.warps[warp->index]->live;
  };
  const bool completes = event.step == BarrierEvent::kComplete;
  if (event.kind != BarrierEvent::kCta || cta.block->grid->facts.has_arrival_without_wait() ||
      (!completes && event.lanes != event.warp.live) || !std::ranges::all_of(cta.warps, is_whole) ||
      IsFull()) {
    Replay();
    return false;
  }
  if (!cta.checkpoint) cta.checkpoint = std::make_unique<Checkpoint>(Checkpoint{cta.barriers, {}});
  const CtaBarrierStep step(event);
  if (completes) {
    steps_.push_back({nullptr, 0, step, &cta});
    open_warp_ = nullptr;
    CompleteCtaBarrier(cta, step);
    return true;
  }
  WarpState& warp = *cta.warps[event.warp.index];
  AddStep(warp, step);
  auto& saved = cta.checkpoint->warps;
  if (std::ranges::find(saved, &warp, &Checkpoint::OfWarp::warp) == saved.end())
    saved.push_back({&warp, warp.groups, warp.execution});
  PassCtaBarrier(world_, warp, step);
  return true;
}

bool DeferredAtomics::DeferExit(const Warp& warp, Mask lanes) {
  WarpState& state = *world_.Of(warp.cta).warps[warp.index];
  if (!state.deferred || warp.live) return false;
  AddStep(state, Exit{lanes});
  state.exited |= lanes;
  return true;
}

void DeferredAtomics::Keep(std::unique_ptr<CtaState> cta) {
  kept_warps_ += cta->warps.size();
  RestoreCheckpoint(*cta);
  steps_.push_back({nullptr, 0, Retirement{std::move(cta)}});
  open_warp_ = nullptr;
}

void DeferredAtomics::AddStep(WarpState& warp, decltype(Step::what) what) {
  accesses_.Close();
  warp.FinishAcquire();
  warp.deferred = warp.cta.deferred = true;
  steps_.push_back({&warp, warp.time, std::move(what), &warp.cta});
  open_warp_ = nullptr;
}

void DeferredAtomics::AddPlaces(const AccessEvent& event, BufferShadow& buffer) {
  Places& places = places_.emplace_back();
  places.buffer = &buffer;
  places.start = ShadowOffset(event.ref);
  places.size = event.size;
  places.storage = event.ref.storage();
  places.lanes = event.lanes();
  for (int lane : Lanes(places.lanes)) places.offsets[lane] = event.OffsetOf(lane);
}

bool DeferredAtomics::IsFull() const {
  const uint64_t bytes =
      steps_.size() * sizeof(Step) + places_.size() * sizeof(Places) + kept_warps_ * kKeptWarpBytes;
  return bytes > std::min(kMostDeferredBytes, world_.machine.config.max_memory / 4);
}

// A race is explained in the middle of an access, where there can be no replay. Its later warp
// lacks no edge, so all that the explanation misses is that the earlier thread has signalled.
void DeferredAtomics::LogSignal(const Record& access, int lane) {
  auto next_places = places_.rbegin();
  for (auto it = steps_.rbegin(); it != steps_.rend(); ++it) {
    const Step& step = *it;
    const auto* atomic = std::get_if<Atomic>(&step.what);
    if (!atomic && !std::holds_alternative<Overwrite>(step.what)) continue;
    const Mask lanes = next_places++->lanes & (access.collective ? kAllLanes : Bit(lane));
    if (!atomic || !lanes || step.warp->actor() != access.issuer) continue;
    const WarpState& warp = *step.warp;
    const Release release = warp.MakeRelease(warp.GroupOf(FirstLane(lanes)), atomic->inst->order,
                                             {warp.actor(), step.time});
    EdgeEnd end{EdgeEnd::kSignal, atomic->inst, warp.block, warp.index, lanes, step.time};
    end.releases = ReleaseTimes(release.patterns);
    if (end.releases[Scope::kCta] >= access.epoch.time) return world_.edges.Add(std::move(end));
  }
}

[[gnu::noinline]] void DeferredAtomics::Replay() {
  accesses_.Close();
  for (const Step& step : steps_) RollBack(step);
  for (; !steps_.empty(); steps_.pop_front()) {
    ReplayStep(steps_.front());
    world_.SweepIfDue();
    check_memory_();
  }
  kept_warps_ = 0;
  open_warp_ = nullptr;
}

void DeferredAtomics::RollBack(const Step& step) {
  if (step.warp) step.warp->deferred = step.cta->deferred = false;
  if (step.cta) RestoreCheckpoint(*step.cta);
  if (const auto* exit = std::get_if<Exit>(&step.what)) step.warp->exited &= ~exit->lanes;
  // A CTA's scope instances must last until its own steps have run.
  if (const auto* retirement = std::get_if<Retirement>(&step.what))
    retirement->cta->block->retired = false;
}

void DeferredAtomics::ReplayStep(Step& step) {
  WarpState* const warp = step.warp;
  const Time present = warp ? std::exchange(warp->time, step.time) : 0;
  if (warp) warp->FinishAcquire();
  if (const auto* atomic = std::get_if<Atomic>(&step.what)) {
    ReplayAtomic(*warp, *atomic, places_.front());
    places_.pop_front();
  } else if (std::holds_alternative<Overwrite>(step.what)) {
    ReplayOverwrite(places_.front());
    places_.pop_front();
  } else if (const auto* barrier = std::get_if<CtaBarrierStep>(&step.what)) {
    warp ? PassCtaBarrier(world_, *warp, *barrier) : CompleteCtaBarrier(*step.cta, *barrier);
  } else if (const auto* exit = std::get_if<Exit>(&step.what)) {
    warp->exited |= exit->lanes;
  } else {
    std::get<Retirement>(step.what).cta->Retire();
  }
  if (warp) warp->time = present;
}

void DeferredAtomics::ReplayAtomic(WarpState& warp, const Atomic& atomic, const Places& places) {
  BufferShadow& buffer = *places.buffer;
  buffer.deferred = {};
  accesses_.NoteUse(buffer, warp.block->grid, /*writes=*/true);
  OpenAccess open;
  Record& record = open.now.record;
  record.inst = atomic.inst;
  record.block = warp.block;
  record.issuer = warp.actor();
  record.epoch = {warp.actor(), warp.time};
  record.order = atomic.inst->order;
  record.kind = atomic.kind;
  record.warp = warp.index;
  record.size = places.size;
  record.element = ElementBytes(*atomic.inst);
  open.now.warp = &warp;
  for (int lane : Lanes(places.lanes)) {
    const LaneGroup& group = warp.GroupOf(lane);
    if (open.now.groups.data() != &group) {
      open.now.groups = {&group, 1};
      record.lane = lane;
      record.release = Counted<Release>(warp.MakeRelease(group, record.order, record.epoch));
      open.record = world_.records.Add(record);
    }
    const uint64_t offset = places.start + places.offsets[lane];
    Page& page = buffer.PageAt(offset);
    if (!page.log.empty()) accesses_.ReplayLog(page);
    accesses_.strong().EnterUpdate(open, lane, places.storage + places.offsets[lane], page,
                                   offset % Page::kSize);
  }
  accesses_.strong().Finish();
}

void DeferredAtomics::ReplayOverwrite(const Places& places) {
  Record write;
  write.kind = AccessKind::kWrite;
  const auto overwrite = [&](Page& page, uint32_t begin, uint32_t end, uint64_t) {
    accesses_.strong().Overwrite(page, begin, end, write, /*changes=*/true);
  };
  for (int lane : Lanes(places.lanes))
    places.buffer->ForRange(places.start + places.offsets[lane], places.size, overwrite);
}

}  // namespace sim::race
