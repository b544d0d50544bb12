#include "analysis/race/sync/triggers.h"

#include <algorithm>

#include "analysis/lanes/thread_constants.h"
#include "machine/machine.h"

namespace sim::race {
namespace {

// Whether what follows `inst` may never run, or run only after some event of another warp.
bool MayStop(const Inst& inst) {
  const Traits& traits = inst.traits;
  return traits.polls || traits.waits || traits.role == Role::kBarrier ||
         traits.role == Role::kGridWait || traits.role == Role::kExit || WaitsForResource(traits) ||
         traits.async == AsyncKind::kWgmma;
}

// The lanes of `path` that may stop before they trigger.
Mask MayStopFirst(const Kernel& kernel, ThreadConstants& constants, const Path& path) {
  std::vector<Mask> seen(kernel.code.size() + 1);
  Mask stopped = 0;
  for (std::vector<std::pair<uint32_t, Mask>> work{{path.pc, path.lanes}}; !work.empty();) {
    const auto [pc, arriving] = work.back();
    work.pop_back();
    const Mask lanes = arriving & ~seen[pc];
    seen[pc] |= lanes;
    if (!lanes || pc == kernel.code.size()) continue;
    const Inst& inst = kernel.code[pc];
    const Mask runs = inst.guarded ? lanes & constants.MayBe(inst.guard, true) : lanes;
    const Mask skips = inst.guarded ? lanes & constants.MayBe(inst.guard, false) : 0;
    const bool ends_line = inst.traits.role == Role::kBranch ||
                           inst.traits.role == Role::kGridTrigger || MayStop(inst);
    if (MayStop(inst)) stopped |= runs;
    work.emplace_back(pc + 1, ends_line ? skips : lanes);
    if (!Jumps(kernel, inst)) continue;
    for (uint32_t target : kernel.targets[inst.mode]) work.emplace_back(target, runs);
  }
  return stopped | seen.back();
}

}  // namespace

bool WillTriggerWithoutWaiting(Warp& warp) {
  const Kernel& kernel = *warp.cta.launch.kernel;
  if (!warp.live) return false;
  ThreadConstants constants(warp);
  return std::ranges::any_of(warp.paths(), [&](const Path& path) {
    return !path.wait.key && path.lanes & ~MayStopFirst(kernel, constants, path);
  });
}

}  // namespace sim::race
