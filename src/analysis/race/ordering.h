// The memory model's verdict on two accesses to one location.
#pragma once

#include "analysis/race/world.h"

namespace sim::race {

// The access being checked: `record`, by lanes that all know the same.
struct Current {
  Record record;
  Space space;
  WarpState* warp;
  Knowledge knowledge;
  const Flow* flow;
  const Flow* after_fence;
  bool by_op;
};

// Lanes of an earlier access: `all` precede every lane of the current one; `own`, the same lane.
struct Reach {
  Mask all = 0, own = 0;
  Mask For(int lane) const { return all | (own & Bit(lane)); }
};
constexpr Reach kEveryLane{kAllLanes, 0};

// Whether `earlier` belongs to a launch that ended before the current access's began.
bool Finished(const Record& earlier, const Current& now);
bool ScopesMeet(const Record& a, const Record& b);
bool SizesAgree(const Record& a, const Record& b);
inline bool MorallyStrong(const Record& a, const Record& b) {
  return a.strong() && b.strong() && ScopesMeet(a, b) && SizesAgree(a, b);
}

// The lanes of `earlier` that precede `now` in base causality order.
Reach Ordered(const Record& earlier, const Current& now);

enum class Hazard {
  kUnordered,
  kProxyFence,
  kAliasFence,
  kTensorFenceBefore,
  kTensorFenceAfter,
  kNonCoherent,
  kLostSignal,
  kOvertaken,
};

// `safe` are the lanes of `earlier` that raise nothing. The others raise `hazard` if they are
// `ordered`, and race if not.
struct Verdict {
  Reach safe, ordered;
  Hazard hazard = Hazard::kUnordered;
};
Verdict Judge(const Record& earlier, const Current& now);

// One lane of each access, and where they meet.
struct Conflict {
  Hazard hazard;
  const Record& earlier;
  int earlier_lane;
  int lane;
  Ref ref;
  bool same_value = false;  // Two writes that leave the same bytes.
};
void Report(World& world, const Conflict& conflict, const Current& now);

}  // namespace sim::race
