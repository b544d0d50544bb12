// Stopping threads, telling which are enabled, and taking their steps.
#include "search/threads.h"

#include <algorithm>
#include <utility>

#include "machine/tmem.h"
#include "schedule/sampler.h"

namespace sim::search {
namespace {

// Fewer lanes than this load one location each by itself, which keeps small tests exact.
constexpr int kLanesToLoadAsOne = 8;
constexpr size_t kMaxVisits = 256;

const Operand& AddressOf(const Inst& inst) {
  return *std::ranges::find_if(inst.ops, &Operand::is_address);
}

uint64_t SizeOf(const Inst& poll) {
  if (poll.traits.role == Role::kMBarrier) return 8;
  return Bytes(poll.type) * std::ranges::count(poll.ops, true, &Operand::written);
}

// The odd CTA of a pair gets the columns that the even one has allocated.
bool AwaitsEvenCta(const Thread& thread) {
  const Traits& traits = thread.at->traits;
  Cta& cta = thread.actor->warp->warp.cta;
  return traits.role == Role::kTensorAlloc && traits.cta_group == 2 && cta.rank % 2 &&
         Tmem::Of(cta).unclaimed.empty();
}

bool Unchanged(const Locations::Reading& reading) {
  return std::memcmp(reading.place.storage, reading.value.data(), reading.place.size) == 0;
}

uint64_t HashRegisters(const Warp& warp, int lane, const std::vector<uint32_t>& registers) {
  uint64_t hash = 0;
  auto mix = [&](uint64_t value) { hash = Random(hash ^ value).Next(); };
  for (uint32_t reg : registers) {
    const Operand& op = warp.cta.launch.kernel->registers[reg].operand;
    if (op.bits > 64) mix(warp.U64(op)[kWarpSize + lane]);
    mix(op.bits == 1 ? warp.Pred(op) >> lane & 1 : warp.Get(op, lane));
  }
  return hash;
}

}  // namespace

Threads::Grid& Threads::GridOf(const Launch& launch) {
  if (Grid* grid = FindGrid(launch.id)) return *grid;
  KernelFacts& facts = facts_.try_emplace(launch.kernel.get(), *launch.kernel).first->second;
  if (facts.reads_sm_id) {
    tree_.doubts.insert(
        Str(launch.kernel->name(), " reads %smid, and placements are not searched"));
  }
  const Name name = (grids_.size() + 1) << 40;
  return grids_.emplace(launch.id, Grid{name, &facts}).first->second;
}

Threads::Grid* Threads::FindGrid(uint64_t id) {
  const auto found = grids_.find(id);
  return found == grids_.end() ? nullptr : &found->second;
}

// The low bits are left for a thread's number.
Name Threads::NameOf(const Grid& grid, const Launch& launch, uint64_t cluster, uint32_t rank) {
  return grid.name | (cluster * launch.cluster.Count() + rank) << 12;
}

Actor& Threads::NewActor(Name name, Actor::Kind kind, const View& view) {
  Actor& actor = actors_.emplace_back();
  actor.name = name;
  actor.view = view;
  actor.index = actors_.size() - 1;
  actor.kind = kind;
  return *(by_name_[name] = &actor);
}

Actor* Threads::Find(Name name) {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

void Threads::AddCluster(Cluster& cluster, const View& view) {
  const Grid& grid = GridOf(cluster.launch);
  clusters_[&cluster];
  for (auto& cta : cluster.ctas) {
    const Name name = NameOf(grid, cluster.launch, cluster.index, cta->rank);
    ctas_.emplace(cta.get(), CtaState{name});
    for (auto& warp : cta->warps) {
      WarpState& state = warps_.emplace(warp.get(), WarpState{*warp, *grid.facts}).first->second;
      order_.push_back(&state);
      for (int lane : Lanes(warp->live)) {
        Actor& actor = NewActor(name | (warp->index * kWarpSize + lane), Actor::kThread, view);
        actor.warp = &state;
        actor.lane = lane;
        state.threads[lane].actor = &actor;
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
  std::erase_if(order_, [&](WarpState* state) { return &state->warp.cta.cluster == &cluster; });
  for (auto& cta : cluster.ctas) {
    for (auto& warp : cta->warps) warps_.erase(warp.get());
    ctas_.erase(cta.get());
  }
  clusters_.erase(&cluster);
  last_warp_ = nullptr;
}

WarpState& Threads::StateOf(const Warp& warp) {
  if (!last_warp_ || &last_warp_->warp != &warp) last_warp_ = &warps_.at(&warp);
  return *last_warp_;
}

Locations::Place Threads::PlaceOf(const Ref& ref, uint64_t size) {
  return {ref.cta ? ctas_.at(ref.cta).name : 0, ref.address, size, ref.storage()};
}

Locations::Place Threads::PolledPlace(const Thread& thread) {
  const Inst& inst = *thread.at;
  const Agent agent{thread.actor->warp->warp, thread.actor->lane, inst};
  const uint64_t address = agent.warp.Address(AddressOf(inst), agent.lane), size = SizeOf(inst);
  return PlaceOf(inst.traits.role == Role::kMBarrier
                     ? ResolveMBarrier(agent, inst.space, address)
                     : Resolve(agent, inst.space, address, size, size),
                 size);
}

void Threads::Meet(WarpState& state, Mask lanes) {
  const View* first = nullptr;
  bool alike = true;
  for (int lane : Lanes(lanes)) {
    const Actor* actor = state.threads[lane].actor;
    if (!actor) continue;
    if (!first) first = &actor->view;
    alike &= actor->view.clock == first->clock && actor->view.step == first->step;
  }
  if (alike) return;
  Trace::Union all;
  for (int lane : Lanes(lanes)) {
    if (const Actor* actor = state.threads[lane].actor) all.Add(trace_, actor->view);
  }
  const View view = all.Get();
  for (int lane : Lanes(lanes & state.warp.live)) state.threads[lane].actor->view = view;
}

void Threads::PreparePoll(WarpState& state, int lane, const Inst& inst) {
  Thread& thread = state.threads[lane];
  thread.test = PollTest::Next(thread.test.get(), state.warp, lane, inst);
  const bool blocks = inst.traits.role == Role::kMBarrier || tree_.Assumes(kPollsBlock);
  if (thread.test && (!blocks || thread.test->AcquiresMidway())) thread.test.reset();
  if (!(state.polling & Bit(lane)) || thread.visits.size() == kMaxVisits) {
    thread.visits.clear();
    thread.readings.clear();
    thread.repeating = false;
  }
  if (!state.facts.InLoop(inst) || (thread.test && thread.test->exact() && thread.visits.empty()))
    return;
  state.polling |= Bit(lane);
  const uint64_t registers = HashRegisters(state.warp, lane, state.facts.LiveBefore(inst));
  for (const Thread::Visit& visit : thread.visits) {
    if (visit.inst == &inst && visit.registers == registers) thread.repeats_from = visit.readings;
  }
  thread.visits.push_back({&inst, registers, thread.readings.size()});
}

void Threads::MergeLoads(WarpState& state, const Inst& inst, Mask lanes) {
  const Operand& address = AddressOf(inst);
  for (Mask rest = lanes, alike; std::popcount(rest) >= kLanesToLoadAsOne; rest &= ~alike) {
    const int first = FirstLane(rest);
    const Thread& leader = state.threads[first];
    alike = Bit(first);
    for (int lane : Lanes(rest)) {
      const Thread& other = state.threads[lane];
      if (state.warp.Address(address, lane) == state.warp.Address(address, first) &&
          other.repeats_from.has_value() == leader.repeats_from.has_value() &&
          (leader.test && other.test ? *leader.test == *other.test : leader.test == other.test)) {
        alike |= Bit(lane);
      }
    }
    if (std::popcount(alike) < kLanesToLoadAsOne) continue;
    state.threads[first].with = alike;
    state.leaders &= ~alike | Bit(first);
    Meet(state, alike);
    tree_.assumptions.insert(Str(kLanesToLoadAsOne,
                                 " or more converged lanes that load one address "
                                 "do so together, and see one value"));
  }
}

Mask Threads::Stops(Warp& warp, const Inst& inst, Mask lanes) {
  const Traits& traits = inst.traits;
  // A cluster barrier takes every thread, so each round is the same in any order.
  if (traits.role == Role::kBarrier && inst.order.scope == Scope::kCluster) return 0;
  if (traits.collective && (lanes | warp.gathered()) != warp.live) return 0;
  WarpState& state = StateOf(warp);
  for (int lane : Lanes(lanes)) {
    Thread& thread = state.threads[lane];
    thread.at = &inst;
    thread.with = traits.collective ? lanes : Bit(lane);
    thread.blocked_on.reset();
    thread.repeats_from.reset();
    traits.polls ? PreparePoll(state, lane, inst) : thread.test.reset();
  }
  state.leaders |= traits.collective ? Bit(FirstLane(lanes)) : lanes;
  if (traits.collective) Meet(state, kAllLanes);
  if (traits.role == Role::kLoad && tree_.Assumes(kWarpsLoadAsOne)) MergeLoads(state, inst, lanes);
  return lanes;
}

bool Threads::PollEnabled(Thread& thread) {
  if (thread.repeats_from && std::all_of(thread.readings.begin() + *thread.repeats_from,
                                         thread.readings.end(), Unchanged)) {
    return false;
  }
  if (!thread.test) return !AwaitsEvenCta(thread);
  if (thread.blocked_on && Unchanged(*thread.blocked_on)) return false;
  Warp& warp = thread.actor->warp->warp;
  const Inst& inst = *thread.at;
  const Locations::Place place = PolledPlace(thread);
  if (inst.traits.role == Role::kMBarrier) {
    const std::optional<uint64_t> phase = barriers_.Phase(place.object, place.address);
    if (!phase) return true;
    const uint8_t passed = (*phase ^ warp.Get(inst.ops[2], thread.actor->lane)) % 2;
    if (thread.test->Passes(warp, &passed)) return true;
  } else if (thread.test->Matters(warp, place.storage) ||
             (inst.traits.role == Role::kLoad &&
              locations_.MayPassOnStale(warp, place, *thread.actor, *thread.test))) {
    return true;
  }
  thread.blocked_on = {place, {}};
  std::memcpy(thread.blocked_on->value.data(), place.storage, place.size);
  return false;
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

void Threads::UnblockAll() {
  for (WarpState* state : order_) {
    for (int lane : Lanes(state->leaders)) {
      Thread& thread = state->threads[lane];
      if (!thread.test || PollEnabled(thread)) continue;
      const Locations::Place place = PolledPlace(thread);
      if (thread.at->traits.role != Role::kMBarrier) {
        locations_.Unblock(state->warp, place, *thread.actor, *thread.test);
        continue;
      }
      const uint32_t parity = state->warp.Get(thread.at->ops[2], lane) % 2;
      barriers_.Unblock(state->warp, place.object, place.address, parity, *thread.actor,
                        *thread.test);
    }
  }
}

void Threads::RunThread(Actor& actor, bool settled) {
  WarpState& state = *actor.warp;
  Thread& thread = state.threads[actor.lane];
  const Inst& inst = *thread.at;
  const Role role = inst.traits.role;
  const Mask lanes = thread.with;
  state.leaders &= ~lanes;
  // It has gone round its loop for nothing, and is going round again only because of these writes.
  for (size_t i = thread.repeats_from.value_or(SIZE_MAX); i < thread.readings.size(); ++i) {
    const Locations::Reading& reading = thread.readings[i];
    if (!Unchanged(reading)) trace_.Join(actor.view, locations_.NewestWrite(reading.place));
  }
  const Sem sem = inst.order.sem;
  const bool unused = thread.test ? thread.test->value_unused()
                                  : inst.traits.polls && state.facts.ResultUnused(inst);
  thread.repeating |= thread.repeats_from.has_value();
  trace_.Begin(actor, settled);
  locations_.Begin(
      state.warp,
      {thread.test, unused,
       sem == Sem::kAcquire || sem == Sem::kAcqRel || state.facts.has_acquire_fence,
       thread.repeating && state.polling & Bit(actor.lane),
       role == Role::kLoad || (inst.traits.polls && role != Role::kAtomic) ? nullptr : &inst});
  if (role == Role::kTensorAlloc || role == Role::kTensorFree) UseTmem(state.warp, inst);
  if (role == Role::kTensorAlloc || role == Role::kTensorRelinquish) UsePermit(state.warp, inst);
  wakes_in_order_ = inst.traits.cta_group == 1 || !tree_.Assumes(kPairsBlock);
  if (role == Role::kMBarrier && inst.traits.polls && state.polling & lanes) {
    Locations::Reading& reading = thread.readings.emplace_back(PolledPlace(thread), Value{});
    std::memcpy(reading.value.data(), reading.place.storage, 8);
  }
  state.warp.Step(inst, lanes);
  wakes_in_order_ = true;
  if (role == Role::kTensorAlloc) {
    ctas_.at(&state.warp.cta).tmem.back().completed =
        state.warp.paths().back().pc != state.warp.PcOf(inst);
  }
  if (locations_.End()) state.polling &= ~lanes;
  for (int lane : Lanes(lanes)) {
    Thread& member = state.threads[lane];
    for (const Locations::Reading& reading : locations_.readings()) {
      if (state.polling & Bit(lane)) member.readings.push_back(reading);
      if (lanes != Bit(lane)) member.loaded_as_one = reading.place.storage;
    }
  }
  followers_.push_back({&state, lanes & ~Bit(actor.lane), {}});
}

void Threads::TakeStep(Actor& actor, bool settled, const std::function<void()>& before) {
  stepping_ = &actor;
  if (actor.kind == Actor::kThread) {
    RunThread(actor, settled);
  } else {
    Warp& warp = actor.op->warp;
    if (actor.after) trace_.Join(actor.view, actor.after->view);
    trace_.Begin(actor, settled);
    locations_.Begin(warp, {});
    before();
    warp.cta.cluster.async.Complete(*actor.op);
    locations_.End();
    std::erase(pending_, &actor);
    actor.done = true;
    trace_.End();
    clusters_.at(&warp.cta.cluster).operations.Add(trace_, actor.view);
  }
  if (trace_.stepping()) trace_.End();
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

uint32_t Threads::ChooseWrite(const Ref& ref, uint64_t size,
                              std::span<const uint8_t* const> values) {
  if (!stepping_ || size > sizeof(Value)) return tree_.Choose(values.size());
  return locations_.ChooseWrite(PlaceOf(ref, size), values);
}

}  // namespace sim::search
