// Which polls block, and until when.
#include <algorithm>
#include <utility>

#include "machine/tmem.h"
#include "search/threads.h"

namespace sim::search {
namespace {

// Fewer lanes than this load one location each by itself, which keeps small tests exact.
constexpr int kLanesToLoadAsOne = 8;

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
  Cta& cta = thread.actor.warp->warp.cta;
  return traits.role == Role::kTensorAlloc && traits.cta_group == 2 && cta.rank % 2 &&
         Tmem::Of(cta).unclaimed.empty();
}

uint64_t HashLanes(uint64_t hash, WarpState& state, Mask lanes, const Inst& inst) {
  const std::vector<uint32_t>& live = state.grid.facts.LiveBefore(inst);
  hash = Mix(Mix(hash, lanes), state.warp.PcOf(inst));
  for (int lane : Lanes(lanes)) hash = HashRegisters(hash, state.warp, lane, live);
  return hash;
}

}  // namespace

Place Threads::PolledPlace(const Thread& thread) {
  const Inst& inst = *thread.at;
  const Agent agent{thread.actor.warp->warp, thread.actor.lane, inst};
  const uint64_t address = agent.warp.Address(AddressOf(inst), agent.lane), size = SizeOf(inst);
  return PlaceOf(inst.traits.role == Role::kMBarrier
                     ? ResolveMBarrier(agent, inst.space, address)
                     : Resolve(agent, inst.space, address, size, size),
                 size);
}

void Threads::PreparePoll(WarpState& state, int lane, const Inst& inst) {
  Thread& thread = state.threads[lane];
  thread.test = PollTest::Next(thread.test.get(), state.warp, lane, inst);
  thread.failed_writes = 0;
  const bool blocks = inst.traits.role == Role::kMBarrier || tree_.Assumes(kPollsBlock);
  if (thread.test && (!blocks || !thread.test->blocks() || thread.test->AcquiresMidway()))
    thread.test.reset();
  if (!thread.test) thread.test = StartBroadcast(state, lane, inst);
  if (thread.test && !state.tickets.empty())
    tickets_.OnWait(state.tickets, lane, thread.test, PolledPlace(thread).name());
  if (!(state.polling & Bit(lane))) thread.repetition.Clear();
  if (!state.grid.facts.InLoop(inst) ||
      (thread.test && thread.test->exact() && !thread.repetition.active()))
    return;
  state.polling |= Bit(lane);
  thread.repetition.Visit(HashLanes(0, state, Bit(lane), inst));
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
          other.repetition.cycling() == leader.repetition.cycling() &&
          (leader.test && other.test ? *leader.test == *other.test : leader.test == other.test)) {
        alike |= Bit(lane);
      }
    }
    if (std::popcount(alike) < kLanesToLoadAsOne) continue;
    state.threads[first].with = alike;
    state.leaders &= ~alike | Bit(first);
    MergeViews(state, alike);
    static const std::string assumption =
        Str(kLanesToLoadAsOne,
            " or more converged lanes that load one address do so together, and see one value");
    tree_.assumptions.insert(assumption);
  }
}

bool Threads::PollEnabled(Thread& thread) {
  const Inst& inst = *thread.at;
  if (!inst.traits.polls) return !AwaitsEvenCta(thread);
  WarpState& state = *thread.actor.warp;
  if (thread.repetition.blocked() || state.cta.repetition.blocked() ||
      (state.repeating & Bit(thread.actor.lane) && state.repetition.blocked())) {
    return false;
  }
  if (!thread.test) return true;
  if (thread.blocked_on && thread.blocked_on->unchanged()) return false;
  Warp& warp = state.warp;
  const Place place = PolledPlace(thread);
  if (inst.traits.role == Role::kMBarrier) {
    const std::optional<uint64_t> phase = barriers_.Phase(place.owner, place.address);
    if (!phase) return true;
    const uint8_t passed = (*phase ^ warp.Get(inst.ops[2], thread.actor.lane)) % 2;
    if (thread.test->Passes(warp, &passed)) return true;
  } else if (thread.test->PassesOrWrites(warp, place.storage) ||
             (inst.traits.role == Role::kLoad &&
              locations_.MayPassOnStale(warp, place, thread.actor, *thread.test,
                                        thread.failed_writes))) {
    return true;
  }
  thread.blocked_on.emplace(place);
  return false;
}

void Threads::UnblockAll() {
  for (WarpState* state : order_) {
    for (int lane : Lanes(state->leaders)) {
      Thread& thread = state->threads[lane];
      if (!thread.test || PollEnabled(thread)) continue;
      // Its barrier has not checked it, so the other threads may leave the loop and end the wait.
      if (tree_.hung && FindBroadcast(state->grid.facts.kernel, *thread.at))
        tree_.Withdraw(kPollsBlock, state->warp.PcOf(*thread.at));
      const Place place = PolledPlace(thread);
      if (thread.at->traits.role != Role::kMBarrier) {
        locations_.Unblock(state->warp, place, thread.actor, thread.test);
        continue;
      }
      const uint32_t parity = state->warp.Get(thread.at->ops[2], lane) % 2;
      barriers_.Unblock(state->warp, place.owner, place.address, parity, thread.actor,
                        *thread.test);
    }
  }
}

// `thread` could not have gone on before `write`. If nothing shows that the writer had started, the
// wait ends only because the GPU has room for both.
void Threads::NoteWait(const Thread& thread, Step write) {
  const Name cluster = trace_.ClusterOf(write);
  if (!write || cluster == thread.actor.cluster || trace_.KnowsAnyOf(thread.actor.view, cluster))
    return;
  const Launch& launch = thread.actor.warp->warp.cta.launch;
  Grid &grid = thread.actor.warp->grid, &other = grids_.Named(cluster);
  if (other.device != grid.device || other.id == launch.primary ||
      (&other == &grid && grid.cooperative))
    return;
  if (!grid.awaited.insert(other.name).second) return;
  const std::string_view kernel = launch.kernel->name();
  tree_.assumptions.insert(
      Str(grid.oversubscribed ? Str(grid.capacity, " blocks of ", kernel, " can be")
                              : Str("the whole grid of ", kernel, " is"),
          " resident at once",
          &other == &grid ? "" : Str(", beside that of ", other.facts.kernel.name()), ", as ",
          thread.at->origin->opcode, " at ", Where(*thread.at),
          " waits for another block. Pass resident_ctas to try a GPU with less room"));
}

// After an iteration that changed nothing, the next happens after the writes that enabled it.
bool Threads::ResumePolling(WarpState& state, Thread& thread) {
  bool repeating = false;
  auto resume = [&](Repetition& repetition, Mask lanes) {
    for (const Reading& reading : repetition.Resume()) {
      if (reading.unchanged()) continue;
      const Step write = locations_.NewestWrite(reading.place);
      NoteWait(thread, write);
      for (int lane : Lanes(lanes)) trace_.Join(state.threads[lane].actor.view, write);
    }
    repeating |= repetition.repeating();
  };
  for (int lane : Lanes(thread.with & state.polling))
    resume(state.threads[lane].repetition, Bit(lane));
  if (state.repeating & Bit(thread.actor.lane)) resume(state.repetition, state.repeating);
  resume(state.cta.repetition, thread.with);
  return repeating;
}

void Threads::NoteReadings(WarpState& state, const Thread& thread,
                           std::span<const Reading> readings) {
  const bool may_repeat = !thread.test && state.grid.facts.InLoop(*thread.at);
  for (const Reading& reading : readings) {
    for (int lane : Lanes(thread.with)) {
      if (state.polling & Bit(lane)) state.threads[lane].repetition.Read(reading);
      if (!std::has_single_bit(thread.with))
        state.threads[lane].loaded_as_one = reading.place.storage;
    }
    for (Repetition* group : {&state.repetition, &state.cta.repetition}) {
      may_repeat ? group->Read(reading) : group->Clear();
    }
  }
}

void Threads::NoteEffect(WarpState& state, Mask lanes, Reach reach) {
  if (reach > Reach::kThread) state.polling &= ~lanes;
  if (reach > Reach::kWarp && state.repetition.active()) state.repetition.Clear();
  if (reach > Reach::kCta && state.cta.repetition.active()) state.cta.repetition.Clear();
}

void Threads::VisitWarp(WarpState& state, const Parties& parties) {
  const Inst& inst = *parties.begin()->inst;
  const Reach reach = state.grid.facts.ReachOf(inst);
  state.waits_at = reach == Reach::kCta && parties.count == 1 ? &inst : nullptr;
  if (reach != Reach::kWarp || !state.repetition.active()) return;
  if (state.repetition.cycling() && state.repeating != parties.lanes) return;
  state.repeating = parties.lanes;
  uint64_t hash = 0;
  for (const Party& party : parties) hash = HashLanes(hash, state, party.lanes, *party.inst);
  state.repetition.Visit(hash);
}

// A barrier of `cta` has completed. Only if every warp waits there is that a state of the whole
// CTA.
void Threads::VisitCta(const Cta& cta, size_t arrivals) {
  Repetition& repetition = ctas_.at(&cta).repetition;
  if (!repetition.active()) return;
  if (arrivals != cta.live_warps) return repetition.Clear();
  uint64_t hash = 0;
  for (auto& warp : cta.warps) {
    WarpState& state = StateOf(*warp);
    if (warp->live && !state.waits_at) return repetition.Clear();
    if (warp->live) hash = HashLanes(hash, state, warp->live, *state.waits_at);
  }
  repetition.Visit(hash);
}

}  // namespace sim::search
