// Stopping threads, and taking their steps.
#include "search/threads.h"

#include <algorithm>
#include <utility>

namespace sim::search {

void Threads::AssignIndex(Actor& actor) {
  if (actor.index != UINT32_MAX) return;
  actor.index = by_index_.size();
  by_index_.push_back(by_name_[actor.name] = &actor);
}

Actor& Threads::NewActor(Name name, Name cluster, Actor::Kind kind, const View& view) {
  Actor& actor = actors_.emplace_back(Actor{{name, view, cluster}, kind});
  AssignIndex(actor);
  return actor;
}

Actor* Threads::Find(Name name) {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

void Threads::AddCluster(Cluster& cluster, const View& view) {
  Grid& grid = grids_.Of(cluster.launch);
  const Name first = grid.NameOf(cluster.launch, cluster.index);
  clusters_[&cluster];
  cluster.woken = true;
  for (auto& cta : cluster.ctas) {
    const Name name = grid.NameOf(cluster.launch, cluster.index, cta->rank);
    CtaState& block = ctas_.emplace(cta.get(), CtaState{name}).first->second;
    for (auto& warp : cta->warps) {
      WarpState* state = new WarpState{*warp, grid, block, warp->live};
      state->unwritten = UnwrittenRegisters(grid.facts);
      warps_[warp.get()].reset(order_.emplace_back(state));
      for (int lane : Lanes(warp->live)) {
        state->threads[lane].actor = {{name | (warp->index * kWarpSize + lane), view, first},
                                      Actor::kThread,
                                      false,
                                      lane,
                                      state};
      }
    }
  }
}

View Threads::Finished(const Cluster& cluster) {
  Trace::Union all = clusters_.at(&cluster).operations;
  for (auto& cta : cluster.ctas) all.Add(trace_, ctas_.at(cta.get()).exited.Get());
  return all.Get();
}

void Threads::RemoveCluster(const Cluster& cluster) {
  if (cluster.launch.resident == 1 && cluster.launch.unstarted.empty()) {
    tickets_.LearnOrCheck(*cluster.ctas[0]->warps[0], locations_.batches());
  }
  for (auto& cta : cluster.ctas) {
    const auto first = std::ranges::find(order_, &StateOf(*cta->warps[0]));
    order_.erase(first, first + cta->warps.size());
    for (auto& warp : cta->warps) {
      const std::unique_ptr<WarpState> state = std::move(warps_.extract(warp.get()).mapped());
      if (state->grid.elected_code) elections_.Finish(state->profile, *state->grid.elected_code);
      for (const Thread& thread : state->threads) {
        if (thread.actor.index == UINT32_MAX) continue;
        by_name_.erase(thread.actor.name);
        by_index_[thread.actor.index] = nullptr;
      }
    }
    if (const Inst* request = pools_.Finish(ctas_.at(cta.get()).name)) {
      AddGap(*request, "competes for registers, in orders that are not searched");
    }
    tickets_.Forget(*cta);
    ctas_.erase(cta.get());
    last_warp_ = nullptr;
  }
  clusters_.erase(&cluster);
}

WarpState& Threads::StateOf(const Warp& warp) {
  if (!last_warp_ || &last_warp_->warp != &warp) last_warp_ = warps_.at(&warp).get();
  return *last_warp_;
}

Place Threads::PlaceOf(const Ref& ref, uint64_t size) {
  return {ref.cta ? ctas_.at(ref.cta).name : 0, ref.address, size, ref.storage()};
}

void Threads::MergeViews(WarpState& state, Mask lanes) {
  lanes &= state.lanes;
  const View& first = state.threads[FirstLane(lanes)].actor.view;
  bool alike = true;
  for (int lane : Lanes(lanes)) {
    const View& view = state.threads[lane].actor.view;
    alike &= view.clock == first.clock && view.step == first.step;
  }
  if (alike) return;
  Trace::Union all;
  for (int lane : Lanes(lanes)) all.Add(trace_, state.threads[lane].actor.view);
  const View view = all.Get();
  for (int lane : Lanes(lanes & state.warp.live)) state.threads[lane].actor.view = view;
}

Mask Threads::Stops(Warp& warp, const Inst& inst, Mask lanes) {
  const Traits& traits = inst.traits;
  // A cluster barrier takes every thread, so each round is the same in any order.
  if (traits.role == Role::kBarrier && inst.order.scope == Scope::kCluster) return 0;
  if (traits.role == Role::kFence && inst.order.sem == Sem::kSeqCst &&
      tree_.Assumes(kFencesCommute))
    return 0;
  if (traits.collective && (lanes | warp.gathered()) != warp.live) return 0;
  WarpState& state = StateOf(warp);
  for (int lane : Lanes(lanes)) {
    Thread& thread = state.threads[lane];
    thread.at = &inst;
    thread.with = traits.collective ? lanes : Bit(lane);
    thread.blocked_on.reset();
    traits.polls ? PreparePoll(state, lane, inst) : thread.test.reset();
  }
  state.leaders |= traits.collective ? Bit(FirstLane(lanes)) : lanes;
  if (traits.collective) MergeViews(state, kAllLanes);
  if (traits.role == Role::kLoad && tree_.Assumes(kWarpsLoadAsOne)) MergeLoads(state, inst, lanes);
  for (int lane : Lanes(lanes & state.leaders)) AssignIndex(state.threads[lane].actor);
  return lanes;
}

bool Threads::Enabled(const Actor& actor) {
  if (actor.done) return false;
  if (actor.kind == Actor::kAsync) {
    return std::ranges::none_of(pending_, [&](const Actor* other) {
      return other->op->id < actor.op->id && CompletesBefore(*other->op, *actor.op);
    });
  }
  return actor.warp->leaders & Bit(actor.lane) && PollEnabled(actor.warp->threads[actor.lane]);
}

Use Threads::UseOf(WarpState& state, const Thread& thread) {
  const Inst& inst = *thread.at;
  const Traits& traits = inst.traits;
  KernelFacts& facts = state.grid.facts;
  Use use{thread.test};
  use.value_unused =
      thread.test ? thread.test->value_unused() : !traits.polls || facts.ResultUnused(inst);
  use.value_unused &= traits.role != Role::kLoad || tree_.Assumes(kUnusedLoadsReadOldest);
  use.may_order_fences = grids_.may_have_seq_cst_fence();
  use.may_acquire = facts.acquires || use.may_order_fences;
  use.replicated = inst.order.proxy == Proxy::kAlias;
  if (traits.polls && traits.role != Role::kAtomic) return use;
  use.write = &inst;
  // An atomic of narrower scope may also cut a release sequence short.
  use.as_load = traits.polls && (thread.test || !use.value_unused) &&
                ChangesNothing(state.warp, thread.actor.lane, inst) &&
                inst.order.scope >= (machine_.config.devices > 1 ? Scope::kSys : Scope::kGpu) &&
                tree_.Assumes(kAcquiringUpdatesCommute) && tree_.Assumes(kLeastAcquired);
  use.result_awaited = traits.polls && (thread.test || facts.AwaitsResult(inst));
  if (!thread.test && !use.as_load &&
      (!use.acquires() || tree_.Assumes(kAcquiringUpdatesCommute))) {
    use.update = Update::Of(state.warp, thread.actor.lane, inst);
  }
  return use;
}

void Threads::RunThread(Actor& actor, bool settled) {
  WarpState& state = *actor.warp;
  Warp& warp = state.warp;
  Thread& thread = state.threads[actor.lane];
  const Inst& inst = *thread.at;
  const Role role = inst.traits.role;
  const Mask lanes = thread.with;
  state.leaders &= ~lanes;
  Use use = UseOf(state, thread);
  if (thread.test && FindBroadcast(state.grid.facts.kernel, inst))
    state.cta.broadcasting = thread.test;
  use.newest_only = inst.traits.polls && ResumePolling(state, thread);
  trace_.Begin(actor, &inst, settled);
  locations_.Begin(warp, std::move(use));
  if (role == Role::kTensorAlloc || role == Role::kTensorFree) UseTmem(warp, inst);
  if (role == Role::kTensorAlloc || role == Role::kTensorRelinquish) UsePermit(warp, inst);
  // Any of several returns of registers could have woken a request.
  wakes_in_order_ =
      role != Role::kSetRegisters && (inst.traits.cta_group == 1 || !tree_.Assumes(kPairsBlock));
  std::optional<Reading> phase;
  if (role == Role::kMBarrier && inst.traits.polls) phase.emplace(PolledPlace(thread));
  warp.Step(inst, lanes);
  wakes_in_order_ = true;
  if (role == Role::kTensorAlloc)
    state.cta.tmem.back().completed = warp.paths().back().pc != warp.PcOf(inst);
  if (locations_.End()) {
    NoteEffect(state, lanes, Reach::kMachine);
  } else if (inst.traits.polls) {
    NoteReadings(state, thread,
                 phase ? std::span<const Reading>(&*phase, 1) : locations_.readings());
  }
  for (Step write : locations_.awaited()) NoteWait(thread, write);
  if (Batch* batch = locations_.drawn()) {
    Batch::Member& member = batch->members.back();
    member.ticket =
        tickets_.Draw(state.tickets, warp, actor.lane, inst.ops[0], batch->location, member.read);
  }
  if (lanes != Bit(actor.lane)) followers_.push_back({&state, lanes & ~Bit(actor.lane), {}});
}

void Threads::TakeStep(Actor& actor, bool settled, const std::function<void()>& before) {
  stepping_ = &actor;
  if (actor.kind == Actor::kThread) {
    RunThread(actor, settled);
    trace_.End();
  } else {
    Warp& warp = actor.op->warp;
    for (const Actor* earlier : actor.after) trace_.Join(actor.view, earlier->view);
    trace_.Begin(actor, tree_.running = &actor.op->inst, settled);
    locations_.Begin(warp, {});
    before();
    std::erase(pending_, &actor);
    warp.cta.cluster.async.Complete(*actor.op, Bit(actor.lane));
    locations_.End();
    actor.done = true;
    trace_.End();
    clusters_.at(&warp.cta.cluster).operations.Add(trace_, actor.view);
  }
  stepping_ = nullptr;
  for (const Follower& follower : std::exchange(followers_, {})) {
    Trace::Union both;
    if (follower.view.clock) {
      both.Add(trace_, follower.view);
      both.Add(trace_, actor.view);
    }
    Follow(follower.warp->warp, follower.lanes, follower.view.clock ? both.Get() : actor.view);
  }
}

uint32_t Threads::ChooseWrite(const Ref& ref, uint64_t size, const History& history) {
  return stepping_ ? locations_.ChooseWrite(PlaceOf(ref, size), history) : 0;
}

}  // namespace sim::search
