#include "analysis/race/clocks/code_facts.h"

#include <algorithm>

#include "analysis/lanes/control_dependence.h"
#include "analysis/lanes/thread_constants.h"
#include "analysis/race/clocks/causality.h"
#include "machine/machine.h"
#include "machine/poll_test.h"

namespace sim::race {

CodeFacts::CodeFacts(const Kernel& kernel) : kernel(kernel), reads_(kernel.registers.size()) {
  const std::vector<Position> positions = Positions(kernel);
  uint32_t first_wait = UINT32_MAX, last_sc_fence = 0, wait_scopes = 0;
  for (const Inst& inst : kernel.code) {
    const Position& position = positions[Pc(inst)];
    if (inst.guarded && IsRegister(inst.guard)) ++reads_[inst.guard.reg];
    for (const Operand& op : inst.ops) {
      if (IsRegister(op) && !op.written) ++reads_[op.reg];
    }
    const Role role = inst.traits.role;
    const Order order = inst.order;
    const bool accesses = order.scope != Scope::kNone && role != Role::kFence &&
                          role != Role::kMBarrier && role != Role::kBarrier;
    has_arrival_without_wait_ |= role == Role::kBarrier && !inst.traits.waits;
    if (accesses) narrowest_access_ = std::min(narrowest_access_, order.scope);
    if (accesses || inst.traits.polls || inst.traits.waits)
      first_wait = std::min(first_wait, position.loop_first);
    if (order.sem == Sem::kSeqCst) last_sc_fence = position.loop_last + 1;
    if (Acquires(order.sem) && (role == Role::kMBarrier || order.scope == Scope::kCluster))
      wait_scopes |= 1 << static_cast<int>(order.scope);
    if (!Acquires(order.sem) || !(accesses || role == Role::kFence)) continue;
    acquire_scopes_ |= 1 << static_cast<int>(order.scope);
    after_last_acquire_ = position.loop_last + 1;
    has_acquire_operation_ |= accesses;
  }
  has_late_sc_fence_ = first_wait < last_sc_fence;
  if (last_sc_fence) acquire_scopes_ |= wait_scopes;  // An arrival may relay a fence.sc.
}

bool CodeFacts::UsesResult(const Inst& inst) const {
  return std::ranges::any_of(inst.ops, [&](auto& op) { return op.written && reads_[op.reg]; });
}

bool CodeFacts::DropsBytes(const Inst& inst, uint32_t offset, uint32_t size) const {
  if (inst.traits.role != Role::kLoad || !UsesResult(inst)) return false;
  const uint32_t first = offset / Bytes(inst.type), last = (offset + size - 1) / Bytes(inst.type);
  return std::none_of(&inst.ops[first], &inst.ops[last] + 1,
                      [&](const Operand& op) { return IsRegister(op) && reads_[op.reg]; });
}

bool CodeFacts::AwaitsOneValue(const Inst& load) const {
  const Await* await = FindAwait(kernel, load);
  return await && await->one_value;
}

bool CodeFacts::Polls(const Inst& inst) const {
  if (!inst.traits.polls) return false;
  if (FindAwait(kernel, inst)) return true;
  if (decides_loop_.empty()) decides_loop_ = ControlDependence(kernel).decides_loop;
  return decides_loop_[Pc(inst)];
}

bool FindsAwaitedValue(const Agent& agent, const uint8_t* value) {
  return PollTest::Next(nullptr, agent.warp, agent.lane, agent.inst)->Passes(agent.warp, value);
}

}  // namespace sim::race
