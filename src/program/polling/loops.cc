#include "program/polling/loops.h"

#include <algorithm>
#include <set>

#include "program/polling/attempts.h"

namespace sim {
namespace {

// For `SinkFirstAttempts`: how far a load may move, and how many of a kernel's loads are tried.
constexpr uint32_t kMaxDistance = 8, kMaxTrials = 16;

// Whether `store` puts the result of `poll` in shared memory, under the same guard, and every
// thread runs `load` of that size. Neither address may be that result.
bool SharesResult(const Inst& poll, const Inst& store, const Inst& load) {
  const Operand& result = poll.ops[0];
  auto points_at_result = [&](const Operand& op) {
    return op.is_address && op.bank == Operand::kRegisters && op.reg == result.reg;
  };
  auto moves = [&](const Inst& inst, Role role) {
    return inst.traits.role == role && inst.space == Space::kShared &&
           inst.order.sem == Sem::kWeak && inst.ops.size() == 2 && Bits(inst.type) == result.bits &&
           std::ranges::none_of(inst.ops, points_at_result);
  };
  return (poll.traits.role == Role::kLoad || poll.traits.role == Role::kAtomic) &&
         poll.ops[1].is_address && Bits(poll.type) == result.bits && result.bits <= 64 &&
         moves(store, Role::kStore) && moves(load, Role::kLoad) &&
         load.ops[0].bits == result.bits && store.ops[1].bank == Operand::kRegisters &&
         store.ops[1].reg == result.reg && poll.guarded && store.guarded && !load.guarded &&
         poll.guard.bank == store.guard.bank && poll.guard.reg == store.guard.reg &&
         poll.guard.negated == store.guard.negated;
}

class AwaitFinder {
 public:
  AwaitFinder(const Kernel& kernel, Polling& polling, const std::vector<Position>& positions)
      : kernel_(kernel), polling_(polling), positions_(positions), walker_(kernel, polling.terms) {}

  // A loop whose failed attempts change nothing.
  std::optional<Await> FindBlocking(uint32_t pc) {
    const Attempt attempt = walker_.Walk(pc, walker_.StateBefore(pc, LiveBefore(pc)));
    std::set<End> tried;
    for (const Attempt::Path& path : attempt.paths) {
      if (!PollsInLoop(path.end)) continue;
      // `path` is a failure if trying again, from where it leads, is the same as starting over.
      const End failure = EndOf(path);
      if (Polls(failure.second) || !tried.insert(failure).second) continue;
      const Attempt next = walker_.Walk(path.end, path.state);
      const Successes successes = SuccessesOf(attempt, failure);
      if (next.signature != attempt.signature || SuccessesOf(next, failure) != successes) continue;
      if (!successes.empty()) return Describe(attempt, successes);
    }
    return {};
  }

  // A loop that may also count or store, and that one test of one load ends.
  std::optional<Await> FindAny(uint32_t pc) {
    if (std::optional<Await> await = FindBlocking(pc)) return await;
    if (kernel_.code[pc].traits.role != Role::kLoad) return {};
    const Attempt attempt = walker_.Walk(pc, walker_.StateBefore(pc, LiveBefore(pc)), true);
    for (const Attempt::Path& path : attempt.paths) {
      if (attempt.polls.size() != 1 || path.tests.size() != 1 || !PollsInLoop(path.end)) continue;
      const auto [term, fails_if] = *path.tests.begin();
      if (polling_.terms[term].polls != 1) continue;
      if (walker_.Walk(path.end, path.state, true).signature != attempt.signature) continue;
      Await await{.polls = {{attempt.polls[0], {{term, !fails_if}}, false}}, .entries = {}};
      std::set<uint32_t> seen;
      CollectEntries(term, seen, await.entries);
      await.one_value = AwaitsOneValue(await);
      await.has_effects =
          std::ranges::none_of(walker_.Walk(pc, walker_.StateBefore(pc, LiveBefore(pc))).paths,
                               [&](const Attempt::Path& pure) {
                                 return pure.end == path.end && pure.tests == path.tests;
                               });
      return await;
    }
    return {};
  }

  // The loop must be straight code, in which a failed attempt restores every live register.
  std::optional<Broadcast> FindBroadcast(uint32_t pc) {
    const std::vector<Inst>& code = kernel_.code;
    const auto next = std::ranges::upper_bound(kernel_.branches, pc);
    if (next == kernel_.branches.end()) return {};
    const uint32_t last = *next;
    const Inst& branch = code[last];
    if (branch.traits.role != Role::kBranch || !branch.guarded) return {};
    const uint32_t first = kernel_.targets[branch.mode][0];
    if (first > pc || positions_[first].block != positions_[last].block) return {};

    uint32_t at = pc + 1;
    while (SetsScratchRegister(code[at], pc)) ++at;
    if (at + 3 > last) return {};
    const Inst &poll = code[pc], &store = code[at], &barrier = code[at + 1], &load = code[at + 2];
    if (!SharesResult(poll, store, load) || !AwaitsWholeCta(barrier)) return {};
    // A barrier before the poll orders each store to the word. Without it, the attempt that passes
    // could acquire an order that one that fails lacks.
    if (std::none_of(&code[first], &poll, [&](const Inst& inst) { return AwaitsWholeCta(inst); }))
      return {};

    SymbolicState state = walker_.StateBefore(pc, LiveBefore(pc));
    const End start = EndOf({{}, pc, state});
    auto run = [&](uint32_t from, uint32_t to) {
      for (const Inst& inst : std::span(code).subspan(from, to - from)) {
        if (AwaitsWholeCta(inst)) continue;
        if (inst.guarded || !OnlyComputes(kernel_, inst)) return false;
        walker_.Compute(state, inst);
      }
      return true;
    };
    run(pc + 1, at);
    state[poll.ops[0].reg] = polling_.terms.Unknown(poll);  // It differs between threads.
    state[load.ops[0].reg] = polling_.terms.Loaded(0, 0);
    if (!run(at + 3, last)) return {};
    const uint32_t fails = walker_.ValueOf(state, branch.guard);
    const bool value_unused = !Polls(EndOf({{}, last + 1, state}).second);
    if (!run(first, pc) || EndOf({{}, pc, state}) != start) return {};
    if (polling_.terms[fails].polls != 1) return {};

    Await await{.polls = {{&poll, {{fails, false}}, value_unused}},
                .entries = {},
                .exact = true,
                .blocks = true};
    std::set<uint32_t> seen;
    CollectEntries(fails, seen, await.entries);
    return Broadcast{std::move(await), &store, &barrier, &load};
  }

 private:
  // Where a path ends, and the values that are live there.
  using End = std::pair<uint32_t, std::vector<uint32_t>>;
  using Successes = std::map<std::map<uint32_t, bool>, End>;

  bool PollsInLoop(uint32_t pc) const {
    return pc < kernel_.code.size() && kernel_.code[pc].traits.polls &&
           positions_[pc].loop_first != positions_[pc].loop_last;
  }

  // Whether it sets a register that is dead at the poll at `pc`, and leaves the poll's result
  // alone.
  bool SetsScratchRegister(const Inst& inst, uint32_t pc) {
    auto is_result = [&](const Operand& op) {
      return op.bank == Operand::kRegisters && op.reg == kernel_.code[pc].ops[0].reg;
    };
    return inst.traits.role == Role::kMove && !inst.guarded && inst.ops.size() == 2 &&
           OnlyComputes(kernel_, inst) && std::ranges::none_of(inst.ops, is_result) &&
           !std::ranges::binary_search(LiveBefore(pc), inst.ops[0].reg);
  }

  // A `bar.sync` with no thread count.
  bool AwaitsWholeCta(const Inst& inst) {
    return inst.traits.role == Role::kBarrier && inst.traits.waits && !inst.guarded &&
           inst.ops.size() == 2 && inst.ops[0].bank == Operand::kConstants &&
           walker_.ValueOf({}, inst.ops[1]) == polling_.terms.Constant(0);
  }

  const std::vector<uint32_t>& LiveBefore(uint32_t pc) {
    const auto [live, fresh] = live_.try_emplace(pc);
    if (fresh) live->second = polling_.liveness.Before(pc);
    return live->second;
  }

  bool AwaitsOneValue(const Await& await) const {
    const Await::Poll& poll = await.polls[0];
    if (await.polls.size() != 1 || poll.conditions.size() != 1 || !poll.conditions[0].holds)
      return false;
    if (poll.inst->traits.role != Role::kLoad || poll.inst->ops.size() != 2) return false;
    const Term& test = polling_.terms[poll.conditions[0].term];
    if (test.kind != Term::kCompare || test.value != kEqual) return false;
    const Term &a = polling_.terms[test.args[0]], &b = polling_.terms[test.args[1]];
    return (a.kind == Term::kLoaded && !b.polls) || (b.kind == Term::kLoaded && !a.polls);
  }

  End EndOf(const Attempt::Path& path) {
    End end{path.end, {}};
    for (uint32_t reg : LiveBefore(path.end)) {
      end.second.push_back(walker_.ValueOf(path.state, kernel_.registers[reg].operand));
    }
    return end;
  }

  uint64_t Polls(const std::vector<uint32_t>& terms) const {
    uint64_t polls = 0;
    for (uint32_t term : terms) polls |= polling_.terms[term].polls;
    return polls;
  }

  Successes SuccessesOf(const Attempt& attempt, const End& failure) {
    Successes successes;
    for (const Attempt::Path& path : attempt.paths) {
      if (End end = EndOf(path); end != failure) successes.emplace(path.tests, std::move(end));
    }
    return successes;
  }

  Await Describe(const Attempt& attempt, const Successes& successes) const {
    Await await;
    for (const Inst* inst : attempt.polls) await.polls.push_back({inst, {}, true});
    std::set<uint32_t> conditions, seen;
    for (const auto& [term, holds] : successes.begin()->first) {
      const uint64_t polls = polling_.terms[term].polls;
      const bool always =
          std::ranges::all_of(successes, [term = term, holds = holds](const auto& success) {
            return success.first.contains(term) && success.first.at(term) == holds;
          });
      if (!always || !std::has_single_bit(polls)) continue;
      await.polls[std::countr_zero(polls)].conditions.push_back({term, holds});
      conditions.insert(term);
      CollectEntries(term, seen, await.entries);
    }
    await.exact = successes.begin()->first.size() == conditions.size();
    uint64_t used = 0;
    for (const auto& [tests, end] : successes) {
      used |= Polls(end.second);
      for (const auto& [term, holds] : tests) {
        if (!conditions.contains(term)) used |= polling_.terms[term].polls;
      }
    }
    for (size_t i = 0; i < await.polls.size(); ++i) await.polls[i].value_unused = !(used >> i & 1);
    await.blocks = true;
    await.one_value = AwaitsOneValue(await);
    return await;
  }

  void CollectEntries(uint32_t term, std::set<uint32_t>& seen, std::vector<uint32_t>& to) const {
    if (!seen.insert(term).second) return;
    if (polling_.terms[term].kind == Term::kEntry) to.push_back(term);
    for (uint32_t arg : polling_.terms[term].args) CollectEntries(arg, seen, to);
  }

  const Kernel& kernel_;
  Polling& polling_;
  const std::vector<Position>& positions_;
  AttemptWalker walker_;
  std::map<uint32_t, std::vector<uint32_t>> live_;
};

bool SharesRow(const Inst& a, const Inst& b) {
  auto rows = [](const Inst& inst) {
    std::vector<Operand> all = inst.ops;
    if (inst.guarded) all.push_back(inst.guard);
    return all;
  };
  for (const Operand& x : rows(a)) {
    for (const Operand& y : rows(b)) {
      const bool registers = x.bank == Operand::kRegisters && y.bank == Operand::kRegisters;
      if (registers && x.offset == y.offset && (x.written || y.written)) return true;
    }
  }
  return false;
}

// Moves the first attempt of a polling loop below a shuffle or a vote that supplies what it waits
// for, as in `GridBarrier`. Where the load stands, its test is not yet known, so it could not
// block, and the search would try it with every count. The move is within the memory model, which
// does not order a relaxed load against a shuffle.
void SinkFirstAttempts(Kernel& kernel, const std::vector<Position>& positions) {
  std::vector<Inst>& code = kernel.code;
  for (uint32_t pc = 0, trials = 0; pc < code.size() && trials < kMaxTrials; ++pc) {
    const Inst& load = code[pc];
    if (load.traits.role != Role::kLoad || load.order.sem != Sem::kRelaxed) continue;
    uint32_t last = pc;
    for (uint32_t at = pc + 1; at < code.size() && at <= pc + kMaxDistance; ++at) {
      const Inst& inst = code[at];
      const bool exchanges = inst.traits.collective && inst.traits.role != Role::kBarrier &&
                             inst.traits.async == AsyncKind::kNone && inst.ops.size() > 1 &&
                             inst.ops[0].written &&
                             std::ranges::none_of(inst.ops, &Operand::is_address);
      if (positions[at].block != positions[pc].block || SharesRow(load, inst)) break;
      if (!exchanges && !OnlyComputes(kernel, inst)) break;
      if (exchanges) last = at;
    }
    if (last == pc) continue;
    ++trials;
    std::rotate(&code[pc], &code[pc + 1], &code[last] + 1);
    Polling trial(kernel);
    if (!AwaitFinder(kernel, trial, positions).FindBlocking(last)) {
      std::rotate(&code[pc], &code[last], &code[last] + 1);
    }
  }
}

bool Synchronizes(const Inst& inst) {
  const Role role = inst.traits.role;
  if (role == Role::kBarrier || role == Role::kMBarrier || role == Role::kTensorAlloc ||
      role == Role::kTensorFree || role == Role::kTensorRelinquish || role == Role::kSetRegisters) {
    return true;
  }
  if (inst.order.sem == Sem::kWeak || inst.traits.async != AsyncKind::kNone) return false;
  return inst.order.sem == Sem::kSeqCst || std::ranges::any_of(inst.ops, &Operand::is_address);
}

}  // namespace

void FindPollingLoops(Kernel& kernel) {
  const std::vector<Position> positions = Positions(kernel);
  SinkFirstAttempts(kernel, positions);
  std::vector<uint32_t> polls;
  for (uint32_t pc = 0; pc < kernel.code.size(); ++pc) {
    kernel.code[pc].synchronizes = Synchronizes(kernel.code[pc]);
    if (kernel.code[pc].traits.polls) polls.push_back(pc);
  }
  if (polls.empty()) return;
  // A compiler may lay a loop out in pieces, so backward branches that overlap count as one loop.
  for (uint32_t branch : kernel.branches) {
    const Position& loop = positions[branch];
    const auto poll = std::ranges::lower_bound(polls, loop.loop_first);
    kernel.code[branch].repeats_poll = poll != polls.end() && *poll <= loop.loop_last;
  }
  const auto polling = std::make_shared<Polling>(kernel);
  kernel.polling = polling;
  if (std::ranges::none_of(kernel.code, &Inst::repeats_poll)) return;
  AwaitFinder finder(kernel, *polling, positions);
  for (uint32_t pc : polls) {
    if (auto await = finder.FindAny(pc))
      polling->awaits.emplace(&kernel.code[pc], std::move(*await));
    if (auto broadcast = finder.FindBroadcast(pc))
      polling->broadcasts.emplace(&kernel.code[pc], std::move(*broadcast));
  }
}

const Await* FindAwait(const Kernel& kernel, const Inst& poll) {
  if (!kernel.polling) return nullptr;
  const auto found = kernel.polling->awaits.find(&poll);
  return found == kernel.polling->awaits.end() ? nullptr : &found->second;
}

const Broadcast* FindBroadcast(const Kernel& kernel, const Inst& poll) {
  if (!kernel.polling) return nullptr;
  const auto found = kernel.polling->broadcasts.find(&poll);
  return found == kernel.polling->broadcasts.end() ? nullptr : &found->second;
}

}  // namespace sim
