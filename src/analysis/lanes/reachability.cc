#include "analysis/lanes/reachability.h"

#include "analysis/lanes/lane_liveness.h"
#include "analysis/lanes/thread_constants.h"
#include "machine/machine.h"
#include "program/liveness.h"

namespace sim {

bool Reaches(Warp& warp, Mask lanes, uint32_t start, const InstTest& is_goal,
             const InstTest& blocks) {
  const Kernel& kernel = *warp.cta.launch.kernel;
  const std::vector<Mask> reach = ReachingLanes(warp);
  ThreadConstants constants(warp);
  std::vector<bool> seen(kernel.code.size());
  for (std::vector<uint32_t> work{start}; !work.empty();) {
    const uint32_t pc = work.back();
    work.pop_back();
    if (pc >= seen.size() || seen[pc] || !(reach[pc] & lanes)) continue;
    seen[pc] = true;
    const Inst& inst = kernel.code[pc];
    const bool may_run = !inst.guarded || constants.MayBe(inst.guard, true) & reach[pc] & lanes;
    if (may_run && is_goal(inst)) return true;
    if (may_run && blocks(inst)) continue;
    const Role role = inst.traits.role;
    if (inst.guarded || (role != Role::kBranch && role != Role::kExit)) work.push_back(pc + 1);
    if (Jumps(kernel, inst))
      work.insert(work.end(), kernel.targets[inst.mode].begin(), kernel.targets[inst.mode].end());
  }
  return false;
}

}  // namespace sim
