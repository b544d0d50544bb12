#include "analysis/race/clocks/release.h"

namespace sim::race {

void Release::AddTo(ReleaseSequence& sequence, Mask lanes, Scope nearest, Scope farthest) const {
  sequence.execution.Join(execution);
  sequence.execution.executed.Raise(epoch);
  ForEachScope(patterns.snapshots, *block, nearest, farthest,
               [&](Scope scope, const ThreadPast& past) {
                 past.Publish(lanes, sequence.released.At(block, scope));
               });
  if (patterns.restricted) {
    Clocks clocks;
    patterns.restricted->Publish(lanes, clocks);
    const Scope scope = std::min(farthest, Scope::kCluster);
    sequence.released.At(block, scope).clocks.Join(clocks.Through(kOwnShared));
  }
  if (sc_fences) PublishScFences(*sc_fences, lanes, sequence.before_sc);
  sequence.before_sc.Join(before_sc);
  // Pass on another thread's fence.sc as an idiom, where no release of this thread covers it.
  // The acquire's scope must include the fence's thread, and not only this one.
  for (const auto& [where, scope, clocks] : before_sc) {
    const Counted<ThreadPast>& pattern = patterns.snapshots[scope];
    if (pattern && pattern->common.before_sc == before_sc) continue;
    sequence.released.At(where, scope).clocks.Join(clocks.Through(kViaRelayedFence));
  }
}

}  // namespace sim::race
