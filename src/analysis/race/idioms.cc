#include "analysis/race/idioms.h"

#include <algorithm>

#include "machine/machine.h"
#include "program/kernel.h"

namespace sim::race {

bool FindsAwaitedValue(const Agent& agent, const Ref& ref, uint64_t size) {
  const auto& tests = agent.warp.cta.launch.kernel->exit_tests;
  const auto test = tests.find(&agent.inst);
  if (test == tests.end() || test->second.outcomes != kEqual) return false;
  uint64_t value = 0;
  std::memcpy(&value, ref.storage(), size);
  return value == agent.warp.Get(test->second.awaited, agent.lane);
}

bool UsesResultFirst(const Kernel& kernel, const Inst& load) {
  std::vector<bool> results(kernel.registers.size());
  auto add_results = [&](const Inst& inst) {
    for (const Operand& op : inst.ops) {
      if (op.written && op.bank == Operand::kRegisters) results[op.reg] = true;
    }
  };
  add_results(load);
  for (const Inst* inst = &load + 1; inst != kernel.code.data() + kernel.code.size(); ++inst) {
    if (inst->traits.arrives || inst->traits.waits) break;
    if (std::ranges::none_of(inst->ops, [&](const Operand& op) {
          return !op.written && op.bank == Operand::kRegisters && results[op.reg];
        })) {
      continue;
    }
    if (inst->traits.role != Role::kMove) return true;
    add_results(*inst);
  }
  return false;
}

}  // namespace sim::race
