#include "search/kernel_facts.h"

#include <algorithm>
#include <utility>

#include "program/special_registers.h"

namespace sim::search {
namespace {

// If the branch at `pc` closes a loop of arithmetic and clock reads alone, where that loop begins.
std::optional<uint32_t> DelayLoop(const Kernel& kernel, uint32_t pc) {
  auto target = [&](uint32_t branch) { return kernel.targets[kernel.code[branch].mode][0]; };
  if (kernel.code[pc].traits.role != Role::kBranch) return {};
  uint32_t first = target(pc);
  if (first > pc) {  // It leaves the loop, and the next instruction repeats it.
    const Inst& next = kernel.code[pc + 1];
    if (next.traits.role != Role::kBranch || next.guarded) return {};
    first = target(pc + 1);
  }
  for (uint32_t at = first; at < pc; ++at) {
    const Role role = kernel.code[at].traits.role;
    if (role != Role::kReadClock && role != Role::kSleep &&
        !OnlyComputes(kernel, kernel.code[at])) {
      return {};
    }
  }
  return first <= pc ? std::optional(first) : std::nullopt;
}

}  // namespace

KernelFacts::KernelFacts(const Kernel& kernel) : kernel_(kernel), positions_(Positions(kernel)) {
  bool reads_clock = false;
  for (const Inst& inst : kernel.code) {
    const Role role = inst.traits.role;
    has_acquire_fence |=
        role == Role::kFence && inst.order.sem != Sem::kWeak && inst.order.sem != Sem::kRelease;
    reads_clock |= role == Role::kReadClock;
    allocates_tmem |= role == Role::kTensorAlloc;
    cancels_clusters |= role == Role::kCancel;
  }
  clock_only_delays = !reads_clock || ClockOnlyDelays();
  const auto sm_id = FindSpecialRegister("%smid")->value;
  reads_sm_id = std::ranges::any_of(kernel.presets, [&](const Preset& preset) {
    return preset.kind == Preset::kSpecial && preset.special == sm_id;
  });
}

// Follows what depends on a clock. All that a loop computes does, once a clock decides its end.
bool KernelFacts::ClockOnlyDelays() const {
  std::vector<bool> timed(kernel_.registers.size());
  auto is_timed = [&](const Operand& op) {
    return op.bank == Operand::kRegisters && timed[op.reg];
  };
  for (bool changed = true; std::exchange(changed, false);) {
    auto mark_results = [&](const Inst& inst) {
      for (const Operand& op : inst.ops) {
        if (op.written && !is_timed(op)) changed = timed[op.reg] = true;
      }
    };
    for (uint32_t pc = 0; pc < kernel_.code.size(); ++pc) {
      const Inst& inst = kernel_.code[pc];
      const Role role = inst.traits.role;
      const bool depends =
          (inst.guarded && is_timed(inst.guard)) ||
          std::ranges::any_of(inst.ops, [&](auto& op) { return !op.written && is_timed(op); });
      if (role == Role::kReadClock || (depends && OnlyComputes(kernel_, inst))) {
        mark_results(inst);
      } else if (depends && role != Role::kSleep) {
        const std::optional<uint32_t> first = DelayLoop(kernel_, pc);
        if (!first) return false;
        for (uint32_t at = *first; at < pc; ++at) mark_results(kernel_.code[at]);
      }
    }
  }
  return true;
}

const std::vector<uint32_t>& KernelFacts::LiveBefore(const Inst& inst) {
  const auto [live, fresh] = live_.try_emplace(&inst);
  if (fresh) live->second = kernel_.polling->liveness.Before(&inst - kernel_.code.data());
  return live->second;
}

bool KernelFacts::ResultUnused(const Inst& poll) {
  const std::vector<uint32_t>& live = LiveBefore(*(&poll + 1));
  return std::ranges::none_of(poll.ops, [&](const Operand& op) {
    return op.written && std::ranges::binary_search(live, op.reg);
  });
}

bool KernelFacts::InLoop(const Inst& inst) const {
  const Position& position = positions_[&inst - kernel_.code.data()];
  return position.loop_first != position.loop_last;
}

bool KernelFacts::Repeatable(const Inst& inst) const {
  const Role role = inst.traits.role;
  return inst.traits.polls || role == Role::kLoad || role == Role::kBranch ||
         role == Role::kSleep || role == Role::kFence || OnlyComputes(kernel_, inst);
}

}  // namespace sim::search
