#include "program/polling/attempts.h"

#include <algorithm>
#include <set>
#include <utility>

namespace sim {
namespace {

constexpr size_t kMaxPolls = 64, kMaxPaths = 160, kMaxLength = 640, kMaxLengthPastEffects = 24;

uint32_t Target(const Kernel& kernel, const Inst& branch) { return kernel.targets[branch.mode][0]; }

}  // namespace

AttemptWalker::AttemptWalker(const Kernel& kernel, Terms& terms)
    : kernel_(kernel),
      terms_(terms),
      is_target_(kernel.code.size() + 1),
      leads_to_poll_(kernel.code.size() + 1) {
  for (const std::vector<uint32_t>& targets : kernel.targets) {
    for (uint32_t target : targets) is_target_[target] = true;
  }
  std::vector<uint32_t> writes(kernel.registers.size());
  for (const Inst& inst : kernel.code) {
    for (const Operand& op : inst.ops) {
      if (op.written) ++writes[op.reg];
    }
  }
  auto is_invariant = [&](const Operand& op) {
    return op.written
               ? writes[op.reg] == 1
               : op.bank == Operand::kConstants || !writes[op.reg] || invariants_.contains(op.reg);
  };
  for (const Inst& inst : kernel.code) {
    const bool loads_parameter = inst.traits.role == Role::kLoad && inst.space == Space::kParam;
    if (!inst.guarded && (loads_parameter || OnlyComputes(kernel, inst)) &&
        std::ranges::all_of(inst.ops, is_invariant)) {
      Compute(invariants_, inst);
    }
  }
  for (const Inst& inst : kernel.code) {
    if (inst.traits.role != Role::kMove || inst.guarded || inst.ops.size() != 2) continue;
    const Operand &to = inst.ops[0], &from = inst.ops[1];
    if (from.bank == Operand::kConstants && writes[to.reg] == 1 && to.bits == from.bits &&
        to.bits <= 64) {
      constants_[to.reg] = ValueOf({}, from);
    }
  }
  for (bool changed = true; std::exchange(changed, false);) {
    for (uint32_t pc = kernel.code.size(); pc-- > 0;) {
      const Inst& inst = kernel.code[pc];
      const bool jumps = inst.traits.role == Role::kBranch;
      const bool goes_on =
          inst.guarded || inst.traits.role == Role::kSleep || OnlyComputes(kernel, inst);
      const bool leads = inst.traits.polls || (goes_on && leads_to_poll_[pc + 1]) ||
                         (jumps && leads_to_poll_[Target(kernel, inst)]);
      changed |= leads != leads_to_poll_[pc];
      leads_to_poll_[pc] = leads;
    }
  }
}

uint32_t AttemptWalker::ValueOf(const SymbolicState& state, const Operand& op) {
  if (op.bank == Operand::kConstants) {
    const uint8_t* row = &kernel_.constants[op.offset];
    const uint64_t bits = op.bits > 32 ? Load<uint64_t>(row) : Load<uint32_t>(row);
    return terms_.Constant((bits & LowBits(op.bits)) ^ op.negated);
  }
  const auto written = state.find(op.reg);
  const auto constant = constants_.find(op.reg);
  const uint32_t term = written != state.end() ? written->second
                        : constant != constants_.end()
                            ? constant->second
                            : terms_.Entry(kernel_.registers[op.reg].operand);
  return op.negated ? terms_.Not(term) : term;
}

SymbolicState AttemptWalker::StateBefore(uint32_t pc, const std::vector<uint32_t>& live) {
  uint32_t first = pc;
  std::set<uint32_t> changed;
  for (; !is_target_[first] && first && OnlyComputes(kernel_, kernel_.code[first - 1]); --first) {
    for (const Operand& op : kernel_.code[first - 1].ops) {
      if (op.written) changed.insert(op.reg);
    }
  }
  SymbolicState state;
  auto is_known = [&](const Operand& op) {
    return op.written || op.bank == Operand::kConstants || state.contains(op.reg) ||
           (!changed.contains(op.reg) && std::ranges::binary_search(live, op.reg));
  };
  for (const Inst& inst : std::span(kernel_.code).subspan(first, pc - first)) {
    if (!inst.guarded && std::ranges::all_of(inst.ops, is_known)) {
      Compute(state, inst);
      continue;
    }
    for (const Operand& op : inst.ops) {
      if (op.written) state.erase(op.reg);
    }
  }
  return state;
}

// The predicate's value on `path`. If it has none yet, `open` is a test that it depends on.
std::optional<bool> AttemptWalker::Decide(uint32_t predicate, const Attempt::Path& path,
                                          uint32_t& open) const {
  const Term& term = terms_[predicate];
  if (term.kind == Term::kConstant) return term.value != 0;
  if (term.kind != Term::kLogic) {
    if (const auto test = path.tests.find(predicate); test != path.tests.end()) return test->second;
    open = predicate;
    return {};
  }
  uint32_t open_second = 0;
  const std::optional<bool> first = Decide(term.args[0], path, open);
  const std::optional<bool> second =
      term.args[1] == term.args[0] ? first : Decide(term.args[1], path, open_second);
  if (first && !second) open = open_second;
  uint32_t possible = 0;  // A bit for each value.
  for (uint32_t row = 0; row < 4; ++row) {
    if (first.value_or(row / 2) == row / 2 && second.value_or(row % 2) == row % 2) {
      possible |= 1 << (term.value >> row & 1);
    }
  }
  return possible == 3 ? std::nullopt : std::optional(possible == 2);
}

// `term` with each invariant register replaced by its computation, which a compiler may repeat for
// the address of a first attempt. Such a term is only compared: its sources need not be live.
uint32_t AttemptWalker::Expand(uint32_t id) {
  Term term = terms_[id];
  if (term.kind == Term::kEntry) {
    const auto invariant = invariants_.find(term.op.reg);
    return invariant == invariants_.end() ? id : invariant->second;
  }
  if (term.kind != Term::kResult) return id;
  const auto known = expanded_.find(id);
  if (known != expanded_.end()) return known->second;
  for (uint32_t& arg : term.args) arg = Expand(arg);
  return expanded_[id] = terms_.Result(*term.inst, term.index, term.args);
}

// The polls of an attempt come before its first test. None reads at an address that another
// has read, and an atomic or an mbarrier test is an attempt by itself.
bool AttemptWalker::Poll(Attempt& attempt, Attempt::Path& path, const Inst& inst) {
  auto loads = [](const Inst* poll) { return poll->traits.role == Role::kLoad; };
  if (!attempt.polls.empty() &&
      (!path.tests.empty() || !loads(&inst) || !loads(attempt.polls[0]))) {
    return false;
  }
  if (attempt.polls.size() == kMaxPolls) return false;
  if (std::ranges::any_of(inst.ops, [](const Operand& op) { return op.bits > 64; })) return false;
  auto is_polled = [&](const Operand& op) {
    return !op.written && terms_[ValueOf(path.state, op)].polls;
  };
  if (!attempt.polls.empty() && std::ranges::any_of(inst.ops, is_polled)) return false;
  attempt.signature.push_back(inst.form);
  for (const Operand& op : inst.ops) {
    attempt.signature.push_back(op.written ? op.bits : Expand(ValueOf(path.state, op)));
    attempt.signature.push_back(op.displacement);
  }
  for (uint32_t i = 0; i < inst.ops.size(); ++i) {
    if (inst.ops[i].written) path.state[inst.ops[i].reg] = terms_.Loaded(attempt.polls.size(), i);
  }
  attempt.polls.push_back(&inst);
  return true;
}

void AttemptWalker::Compute(SymbolicState& state, const Inst& inst) {
  std::vector<uint32_t> args;
  for (const Operand& op : inst.ops) {
    args.push_back(op.written ? terms_.Constant(0) : ValueOf(state, op));
  }
  for (uint32_t i = 0; i < args.size(); ++i) {
    if (inst.ops[i].written) state[inst.ops[i].reg] = terms_.Result(inst, i, args);
  }
}

// Runs to the path's end, or to a test that could go either way, which it returns.
std::optional<uint32_t> AttemptWalker::Advance(Attempt& attempt, Walker& walker,
                                               bool past_effects) {
  const size_t longest = past_effects ? kMaxLengthPastEffects : kMaxLength;
  Attempt::Path& path = walker.path;
  for (uint32_t& pc = path.end; pc < kernel_.code.size();) {
    if (walker.visited.size() == longest || std::ranges::count(walker.visited, pc)) break;
    const Inst& inst = kernel_.code[pc];
    const Role role = inst.traits.role;
    bool executes = true;
    if (inst.guarded && !walker.visited.empty()) {
      uint32_t open = 0;
      const std::optional<bool> holds = Decide(ValueOf(path.state, inst.guard), path, open);
      if (!holds && !leads_to_poll_[pc] && !past_effects) break;
      if (!holds) return open;
      executes = *holds;
    }
    if (executes && inst.traits.polls) {
      if (!Poll(attempt, path, inst)) break;
    } else if (executes && OnlyComputes(kernel_, inst)) {
      Compute(path.state, inst);
    } else if (executes && role != Role::kBranch && role != Role::kSleep) {
      if (!past_effects || role == Role::kExit) break;
      for (const Operand& op : inst.ops) {
        if (op.written) path.state[op.reg] = terms_.Unknown(inst);
      }
    }
    walker.visited.push_back(pc);
    pc = executes && role == Role::kBranch ? Target(kernel_, inst) : pc + 1;
  }
  return {};
}

Attempt AttemptWalker::Walk(uint32_t pc, SymbolicState state, bool past_effects) {
  Attempt attempt;
  for (std::vector<Walker> open{{{{}, pc, std::move(state)}, {}}}; !open.empty();) {
    if (attempt.paths.size() + open.size() > kMaxPaths) return {};
    Walker walker = std::move(open.back());
    open.pop_back();
    const std::optional<uint32_t> test = Advance(attempt, walker, past_effects);
    if (!test) {
      attempt.paths.push_back(std::move(walker.path));
      continue;
    }
    for (bool holds : {false, true}) open.emplace_back(walker).path.tests[*test] = holds;
  }
  return attempt;
}

}  // namespace sim
