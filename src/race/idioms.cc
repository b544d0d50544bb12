#include "race/idioms.h"

#include <algorithm>

#include "core/kernel.h"
#include "core/machine.h"

namespace sim::race {
namespace {

// How far the comparison and the branch may lie from the load, and a loop from its peeled test.
constexpr uint32_t kReach = 8;

bool Is(const Inst& inst, std::string_view opcode) {
  return inst.origin->opcode.starts_with(opcode);
}

bool SameRegister(const Operand& a, const Operand& b) {
  return a.bank == Operand::kRegisters && b.bank == Operand::kRegisters && a.reg == b.reg;
}

// The first branch within reach after `pc`, or zero.
uint32_t NextBranch(const Kernel& kernel, uint32_t pc) {
  for (uint32_t at = pc + 1; at <= pc + kReach && at < kernel.code.size(); ++at) {
    if (Is(kernel.code[at], "bra")) return at;
  }
  return 0;
}

uint32_t Target(const Kernel& kernel, uint32_t branch) {
  return kernel.targets[kernel.code[branch].mode][0];
}

// Whether the code at `pc` soon repeats `load`, in a loop.
bool PollsAgain(const Kernel& kernel, uint32_t pc, const Inst& load) {
  for (uint32_t at = pc; at <= pc + kReach && at < kernel.code.size(); ++at) {
    const Inst& inst = kernel.code[at];
    if (Is(inst, "bra") || Is(inst, "ret")) return false;
    if (inst.origin->opcode != load.origin->opcode) continue;
    uint32_t branch = NextBranch(kernel, at);
    return &inst == &load ||
           (branch && Target(kernel, branch) <= at && Target(kernel, branch) >= pc &&
            SameRegister(inst.ops[1], load.ops[1]) &&
            inst.ops[1].displacement == load.ops[1].displacement);
  }
  return false;
}

}  // namespace

bool FindsAwaitedValue(const Agent& agent, const Ref& ref, uint64_t size) {
  const Inst& load = agent.inst;
  if (size > 8 || load.ops.size() != 2) return false;
  const Kernel& kernel = *agent.warp.cta.launch.kernel;
  uint32_t pc = agent.warp.PcOf(load), branch = NextBranch(kernel, pc);
  if (!branch || !kernel.code[branch].guarded) return false;
  // Anything between the load and the comparison could change the value compared.
  const Inst& compare = kernel.code[pc + 1];
  const Operand& guard = kernel.code[branch].guard;
  bool equal = Is(compare, "setp.eq");
  if (!(equal || Is(compare, "setp.ne")) || !SameRegister(compare.ops[0], guard)) return false;
  bool first = SameRegister(compare.ops[2], load.ops[0]);
  if (!first && !SameRegister(compare.ops[3], load.ops[0])) return false;

  uint64_t value = 0;
  std::memcpy(&value, ref.data, size);
  if (value != agent.warp.Get(compare.ops[first ? 3 : 2], agent.lane)) return false;
  uint32_t if_different = equal == guard.negated ? Target(kernel, branch) : branch + 1;
  return PollsAgain(kernel, if_different, load);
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
    if (Is(*inst, "mbarrier.arrive") || (Is(*inst, "bar") && !Is(*inst, "bar.warp"))) break;
    if (std::ranges::none_of(inst->ops, [&](const Operand& op) {
          return !op.written && op.bank == Operand::kRegisters && results[op.reg];
        })) {
      continue;
    }
    if (!Is(*inst, "mov")) return true;
    add_results(*inst);
  }
  return false;
}

}  // namespace sim::race
