#include "program/liveness.h"

#include <algorithm>
#include <map>
#include <utility>

namespace sim {

bool OnlyComputes(const Kernel& kernel, const Inst& inst) {
  const Traits& traits = inst.traits;
  if (traits.collective || traits.async != AsyncKind::kNone) return false;
  if (std::ranges::any_of(inst.ops, [](const Operand& op) { return op.bits > 64; })) return false;
  if (traits.role == Role::kMove || traits.role == Role::kSelect || traits.role == Role::kCompare) {
    return true;
  }
  return traits.role == Role::kOther &&
         std::ranges::count(inst.ops, true, &Operand::written) == 1 &&
         std::ranges::none_of(inst.ops, &Operand::is_address) && !Jumps(kernel, inst);
}

Liveness::Liveness(const Kernel& kernel) : kernel_(kernel) {
  const uint32_t size = kernel.code.size();
  std::map<uint32_t, std::vector<uint32_t>> jumps;
  starts_ = {0, size};
  for (size_t i = 0; i < kernel.branches.size(); ++i) {
    jumps[kernel.branches[i]] = kernel.targets[i];
    starts_.push_back(kernel.branches[i] + 1);
    starts_.insert(starts_.end(), kernel.targets[i].begin(), kernel.targets[i].end());
  }
  std::ranges::sort(starts_);
  starts_.erase(std::unique(starts_.begin(), starts_.end()), starts_.end());
  const size_t blocks = starts_.size() - 1;
  std::vector<std::vector<size_t>> sources(blocks + 1);
  for (size_t block = 0; block < blocks; ++block) {
    const uint32_t last = starts_[block + 1] - 1;
    const Inst& inst = kernel.code[last];
    if (inst.guarded || inst.traits.role != Role::kBranch) sources[block + 1].push_back(block);
    for (uint32_t target : jumps[last]) {
      sources[std::ranges::lower_bound(starts_, target) - starts_.begin()].push_back(block);
    }
  }
  live_out_.assign(blocks, Set(kernel.registers.size() / 64 + 1));
  for (bool changed = true; std::exchange(changed, false);) {
    for (size_t block = blocks; block-- > 0;) {
      const Set live_in = Walk(block, starts_[block]);
      for (size_t source : sources[block]) {
        for (size_t i = 0; i < live_in.size(); ++i) {
          changed |= source >= block && live_in[i] & ~live_out_[source][i];
          live_out_[source][i] |= live_in[i];
        }
      }
    }
  }
}

Liveness::Set Liveness::Walk(size_t block, uint32_t down_to) const {
  Set live = live_out_[block];
  auto is_live = [&](const Operand& op) { return live[op.reg / 64] >> op.reg % 64 & 1; };
  auto use = [&](const Operand& op) {
    if (op.bank == Operand::kRegisters) live[op.reg / 64] |= uint64_t{1} << op.reg % 64;
  };
  for (uint32_t pc = starts_[block + 1]; pc-- > down_to;) {
    const Inst& inst = kernel_.code[pc];
    const Role role = inst.traits.role;
    if (role == Role::kExit && !inst.guarded) std::ranges::fill(live, 0);
    const bool computes = OnlyComputes(kernel_, inst) || role == Role::kReadClock;
    auto is_live_result = [&](const Operand& op) { return op.written && is_live(op); };
    if (role == Role::kSleep || (computes && std::ranges::none_of(inst.ops, is_live_result))) {
      continue;
    }
    // Asynchronous work may also read its results, as wgmma does.
    const bool replaces = inst.traits.async == AsyncKind::kNone;
    for (const Operand& op : inst.ops) {
      if (!op.written || !replaces || inst.guarded || op.bank != Operand::kRegisters) continue;
      live[op.reg / 64] &= ~(uint64_t{1} << op.reg % 64);
    }
    for (const Operand& op : inst.ops) {
      if (!op.written || !replaces) use(op);
    }
    if (inst.guarded) use(inst.guard);
  }
  return live;
}

std::vector<uint32_t> Liveness::Before(uint32_t pc) const {
  std::vector<uint32_t> registers;
  if (pc >= starts_.back()) return registers;
  const Set live = Walk(std::ranges::upper_bound(starts_, pc) - starts_.begin() - 1, pc);
  for (size_t i = 0; i < live.size(); ++i) {
    for (uint64_t bits = live[i]; bits; bits &= bits - 1) {
      registers.push_back(64 * i + std::countr_zero(bits));
    }
  }
  return registers;
}

}  // namespace sim
