#include "program/polling.h"

#include <algorithm>

namespace sim {
namespace {

// How far the branch may lie from the poll, and a loop from the test that was peeled off it.
constexpr uint32_t kMaxDistance = 8;
constexpr uint8_t kAnyOutcome = kLess | kEqual | kGreater;

bool SameRegister(const Operand& a, const Operand& b) {
  return a.bank == Operand::kRegisters && b.bank == Operand::kRegisters && a.reg == b.reg;
}

// The first branch near and after `pc`, or zero.
uint32_t NextBranch(const Kernel& kernel, uint32_t pc) {
  for (uint32_t at = pc + 1; at <= pc + kMaxDistance && at < kernel.code.size(); ++at) {
    if (kernel.code[at].traits.role == Role::kBranch) return at;
  }
  return 0;
}

uint32_t Target(const Kernel& kernel, uint32_t branch) {
  return kernel.targets[kernel.code[branch].mode][0];
}

// Whether the code at `pc` soon repeats `poll`, in a loop.
bool PollsAgain(const Kernel& kernel, uint32_t pc, const Inst& poll) {
  for (uint32_t at = pc; at <= pc + kMaxDistance && at < kernel.code.size(); ++at) {
    const Inst& inst = kernel.code[at];
    if (inst.traits.role == Role::kBranch || inst.traits.role == Role::kExit) return false;
    if (!inst.traits.polls || inst.exec != poll.exec || inst.ops.size() != poll.ops.size())
      continue;
    const uint32_t branch = NextBranch(kernel, at);
    return &inst == &poll ||
           (branch && Target(kernel, branch) <= at && Target(kernel, branch) >= pc &&
            SameRegister(inst.ops[1], poll.ops[1]) &&
            inst.ops[1].displacement == poll.ops[1].displacement);
  }
  return false;
}

std::optional<ExitTest> FindExitTest(const Kernel& kernel, uint32_t pc) {
  const Inst& poll = kernel.code[pc];
  const uint32_t branch = NextBranch(kernel, pc);
  if (poll.traits.role != Role::kLoad || poll.ops.size() != 2 || Bits(poll.type) > 64 || !branch ||
      !kernel.code[branch].guarded) {
    return {};
  }
  // Anything between the poll and the comparison could change the value compared.
  const Inst& compare = kernel.code[pc + 1];
  const Operand& guard = kernel.code[branch].guard;
  uint8_t outcomes = compare.traits.outcomes;
  if (!outcomes || !SameRegister(compare.ops[0], guard)) return {};
  const bool first = SameRegister(compare.ops[2], poll.ops[0]);
  if (!first && !SameRegister(compare.ops[3], poll.ops[0])) return {};
  if (!first) outcomes = (outcomes & kEqual) | (outcomes & kLess) << 2 | (outcomes & kGreater) >> 2;
  const uint8_t taken = guard.negated ? kAnyOutcome & ~outcomes : outcomes;
  const Operand& awaited = compare.ops[first ? 3 : 2];
  if (PollsAgain(kernel, Target(kernel, branch), poll)) {
    return ExitTest{awaited, compare.type, uint8_t(kAnyOutcome & ~taken)};
  }
  if (PollsAgain(kernel, branch + 1, poll)) return ExitTest{awaited, compare.type, taken};
  return {};
}

}  // namespace

void FindPollingLoops(Kernel& kernel) {
  std::vector<uint32_t> polls;
  for (uint32_t pc = 0; pc < kernel.code.size(); ++pc) {
    if (!kernel.code[pc].traits.polls) continue;
    polls.push_back(pc);
    if (auto test = FindExitTest(kernel, pc)) kernel.exit_tests.emplace(&kernel.code[pc], *test);
  }
  const std::vector<Position> positions = Positions(kernel);
  // A compiler may lay a loop out in pieces, so backward branches that overlap count as one loop.
  for (uint32_t branch : kernel.branches) {
    const Position& loop = positions[branch];
    const auto poll = std::ranges::lower_bound(polls, loop.loop_first);
    kernel.code[branch].repeats_poll = poll != polls.end() && *poll <= loop.loop_last;
  }
}

}  // namespace sim
