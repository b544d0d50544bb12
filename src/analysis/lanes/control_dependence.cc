#include "analysis/lanes/control_dependence.h"

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include "analysis/lanes/thread_constants.h"

namespace sim {
namespace {

using Graph = std::vector<std::vector<uint32_t>>;
constexpr uint32_t kNone = UINT32_MAX;

// The node after the last instruction is the exit.
Graph Successors(const Kernel& kernel) {
  const uint32_t exit = kernel.code.size();
  Graph successors(exit);
  for (size_t i = 0; i < kernel.branches.size(); ++i)
    successors[kernel.branches[i]] = kernel.targets[i];
  for (uint32_t pc = 0; pc < exit; ++pc) {
    const Inst& inst = kernel.code[pc];
    if (inst.traits.role == Role::kExit) successors[pc].push_back(exit);
    if (inst.guarded || (inst.traits.role != Role::kExit && inst.traits.role != Role::kBranch))
      successors[pc].push_back(pc + 1);
  }
  return successors;
}

// The nodes that can reach the exit, which is first. Each of the others follows some successor.
std::vector<uint32_t> BackwardOrder(const Graph& successors) {
  const uint32_t exit = successors.size();
  Graph predecessors(exit + 1);
  for (uint32_t node = 0; node < exit; ++node) {
    for (uint32_t next : successors[node]) predecessors[next].push_back(node);
  }
  std::vector<uint32_t> order{exit};
  std::vector<bool> seen(exit);
  for (size_t i = 0; i < order.size(); ++i) {
    for (uint32_t node : predecessors[order[i]]) {
      if (!seen[node]) order.push_back(node);
      seen[node] = true;
    }
  }
  return order;
}

// Cooper, Harvey and Kennedy's iteration. A node that cannot reach the exit has none.
std::vector<uint32_t> PostDominators(const Graph& successors) {
  const std::vector<uint32_t> order = BackwardOrder(successors);
  std::vector<uint32_t> rank(successors.size() + 1), parent(rank.size(), kNone);
  for (uint32_t i = 0; i < order.size(); ++i) rank[order[i]] = i;
  parent[order[0]] = order[0];
  for (bool changed = true; std::exchange(changed, false);) {
    for (uint32_t node : std::span(order).subspan(1)) {
      uint32_t common = kNone;
      for (uint32_t next : successors[node]) {
        if (parent[next] == kNone) continue;
        if (common == kNone) common = next;
        while (next != common) {
          uint32_t& farther = rank[next] > rank[common] ? next : common;
          farther = parent[farther];
        }
      }
      changed |= std::exchange(parent[node], common) != common;
    }
  }
  return parent;
}

// Marks the backward slice of the backward branches in `loop`, as far as it lies in that loop. All
// memory but global counts as one register, since a thread may pass on what it has polled.
void SliceLoop(const Kernel& kernel, const Position& loop, const Graph& dependents,
               std::vector<bool>& slice) {
  std::set<uint32_t> registers;
  bool memory = false;
  const auto is_needed = [&](uint32_t pc) {
    const Inst& inst = kernel.code[pc];
    const auto is_backward = [&](uint32_t target) { return target <= pc; };
    const auto defines = [&](const Operand& op) {
      return op.written && IsRegister(op) && registers.contains(op.reg);
    };
    const auto in_slice = [&](uint32_t other) {
      return loop.loop_first <= other && other <= loop.loop_last && slice[other];
    };
    return (Jumps(kernel, inst) && std::ranges::any_of(kernel.targets[inst.mode], is_backward)) ||
           (memory && inst.traits.role == Role::kStore && inst.space != Space::kGlobal) ||
           std::ranges::any_of(inst.ops, defines) || std::ranges::any_of(dependents[pc], in_slice);
  };
  for (bool changed = true; std::exchange(changed, false);) {
    for (uint32_t pc = loop.loop_last + 1; pc-- > loop.loop_first;) {
      if (slice[pc] || !is_needed(pc)) continue;
      slice[pc] = changed = true;
      const Inst& inst = kernel.code[pc];
      if (inst.guarded && IsRegister(inst.guard)) registers.insert(inst.guard.reg);
      for (const Operand& op : inst.ops) {
        if (!op.written && IsRegister(op)) registers.insert(op.reg);
      }
      memory |= inst.traits.role == Role::kLoad && inst.space != Space::kGlobal &&
                inst.space != Space::kParam;
    }
  }
}

}  // namespace

ControlDependence::ControlDependence(const Kernel& kernel)
    : dependents(kernel.code.size()), decides_loop(kernel.code.size()) {
  const Graph successors = Successors(kernel);
  const std::vector<uint32_t> parent = PostDominators(successors);
  for (uint32_t pc = 0; pc < successors.size(); ++pc) {
    endless.push_back(parent[pc] == kNone);
    for (uint32_t next : successors[pc]) {
      for (; next != parent[pc] && next != kNone; next = parent[next])
        dependents[pc].push_back(next);
    }
  }
  const std::vector<Position> positions = Positions(kernel);
  for (uint32_t pc = 0; pc < kernel.code.size(); pc = positions[pc].loop_last + 1) {
    if (positions[pc].loop_last != pc) SliceLoop(kernel, positions[pc], dependents, decides_loop);
  }
}

}  // namespace sim
