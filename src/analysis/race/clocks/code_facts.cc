#include "analysis/race/clocks/code_facts.h"

#include <algorithm>
#include <set>

#include "analysis/race/clocks/causality.h"
#include "machine/machine.h"

namespace sim::race {
namespace {

constexpr uint32_t kMaxSelectDistance = 64;

bool IsRegister(const Operand& op) { return op.bank == Operand::kRegisters; }

bool Reads(const Inst& inst, uint32_t reg) {
  return std::ranges::any_of(
      inst.ops, [&](auto& op) { return IsRegister(op) && !op.written && op.reg == reg; });
}

// It computes registers from registers, in each lane by itself.
bool IsPure(const Inst& inst) {
  return !inst.guarded && !inst.wrapped && !inst.traits.collective &&
         inst.traits.role != Role::kReadClock && std::ranges::any_of(inst.ops, &Operand::written) &&
         std::ranges::none_of(inst.ops, &Operand::is_address);
}

}  // namespace

CodeFacts::CodeFacts(const Kernel& kernel)
    : kernel(kernel), reads_(kernel.registers.size()), positions_(Positions(kernel)) {
  uint32_t first_wait = UINT32_MAX, last_sc_fence = 0;
  for (const Inst& inst : kernel.code) {
    const Position& position = positions_[Pc(inst)];
    frees_pair_ |= inst.traits.role == Role::kTensorFree && inst.traits.cta_group == 2;
    if (inst.guarded && IsRegister(inst.guard)) ++reads_[inst.guard.reg];
    for (const Operand& op : inst.ops) {
      if (IsRegister(op) && !op.written) ++reads_[op.reg];
    }
    const Role role = inst.traits.role;
    const Order order = inst.order;
    has_select_ |= role == Role::kSelect;
    const bool accesses = order.scope != Scope::kNone && role != Role::kFence &&
                          role != Role::kMBarrier && role != Role::kBarrier;
    if (accesses) narrowest_access_ = std::min(narrowest_access_, order.scope);
    if (accesses || inst.traits.polls || inst.traits.waits)
      first_wait = std::min(first_wait, position.loop_first);
    if (order.sem == Sem::kSeqCst) last_sc_fence = position.loop_last + 1;
    if (!Acquires(order.sem) || !(accesses || role == Role::kFence)) continue;
    acquire_scopes_ |= 1 << static_cast<int>(order.scope);
    after_last_acquire_ = position.loop_last + 1;
    has_acquire_operation_ |= accesses;
  }
  has_late_sc_fence_ = first_wait < last_sc_fence;
}

bool CodeFacts::UsesResult(const Inst& inst) const {
  return std::ranges::any_of(inst.ops, [&](auto& op) { return op.written && reads_[op.reg]; });
}

bool CodeFacts::AwaitsOneValue(const Inst& load) const {
  const auto test = kernel.exit_tests.find(&load);
  return test != kernel.exit_tests.end() && test->second.outcomes == kEqual;
}

CodeFacts::Selection CodeFacts::FindSelection(const Inst& load) const {
  if (load.ops.size() != 2) return {};
  // Follow the value through instructions that each have it as their only use.
  const uint32_t first = Pc(load) + 1;
  const uint32_t end = std::min<size_t>(first + kMaxSelectDistance, kernel.code.size());
  std::set<const Inst*> carriers;
  uint32_t value = load.ops[0].reg, pc = first;
  for (;; ++pc) {
    if (pc == end || reads_[value] != 1 || positions_[pc].block != positions_[first - 1].block)
      return {};
    const Inst& inst = kernel.code[pc];
    if (inst.traits.role == Role::kBranch || inst.traits.role == Role::kExit) return {};
    if (!Reads(inst, value)) continue;
    if (!IsPure(inst) || std::ranges::count_if(inst.ops, &Operand::written) != 1) return {};
    if (inst.traits.role == Role::kSelect) break;
    carriers.insert(&inst);
    value = inst.ops[0].reg;
  }
  const Inst& select = kernel.code[pc];
  const Operand& predicate = select.ops[3];
  if (!IsRegister(predicate) || predicate.reg == value) return {};
  Selection selection{&select, IsRegister(select.ops[1]) && select.ops[1].reg == value};
  std::set<uint32_t> needed{predicate.reg};
  while (pc-- > first) {
    const Inst& inst = kernel.code[pc];
    if (std::ranges::none_of(inst.ops,
                             [&](auto& op) { return op.written && needed.contains(op.reg); }))
      continue;
    if (!IsPure(inst) || carriers.contains(&inst)) return {};
    selection.predicate.insert(selection.predicate.begin(), &inst);
    for (const Operand& op : inst.ops) {
      if (IsRegister(op) && !op.written) needed.insert(op.reg);
    }
  }
  return selection;
}

Mask CodeFacts::RunAhead(Warp& warp, const Inst& load) {
  selections_.resize(kernel.code.size());
  std::optional<Selection>& selection = selections_[Pc(load)];
  if (!selection) selection = FindSelection(load);
  if (!selection->select) return 0;
  std::vector<std::pair<uint8_t*, std::vector<uint8_t>>> saved;
  for (const Inst* inst : selection->predicate) {
    for (const Operand& op : inst->ops) {
      uint8_t* row = warp.Row<uint8_t>(op);
      if (op.written) saved.push_back({row, {row, row + RowBytes(op.bits)}});
    }
    inst->exec(warp, *inst, kAllLanes);
  }
  const Mask holds = warp.Pred(selection->select->ops[3]);
  for (; !saved.empty(); saved.pop_back())
    std::ranges::copy(saved.back().second, saved.back().first);
  return selection->keeps_if ? ~holds : holds;
}

bool CodeFacts::UsesResultFirst(const Inst& load) {
  auto [answer, fresh] = uses_result_first_.try_emplace(&load, false);
  if (!fresh) return answer->second;
  std::vector<bool> results(kernel.registers.size());
  auto add_results = [&](const Inst& inst) {
    for (const Operand& op : inst.ops) {
      if (op.written && IsRegister(op)) results[op.reg] = true;
    }
  };
  add_results(load);
  for (const Inst& inst : std::span(kernel.code).subspan(Pc(load) + 1)) {
    if (inst.traits.arrives || inst.traits.waits) break;
    if (std::ranges::none_of(
            inst.ops, [&](auto& op) { return !op.written && IsRegister(op) && results[op.reg]; }))
      continue;
    if (inst.traits.role != Role::kMove) return answer->second = true;
    add_results(inst);
  }
  return false;
}

bool FindsAwaitedValue(const Agent& agent, const uint8_t* value, uint64_t size) {
  const ExitTest& test = agent.warp.cta.launch.kernel->exit_tests.at(&agent.inst);
  uint64_t bits = 0;
  std::memcpy(&bits, value, std::min<uint64_t>(size, sizeof bits));
  return bits == agent.warp.Get(test.awaited, agent.lane);
}

}  // namespace sim::race
