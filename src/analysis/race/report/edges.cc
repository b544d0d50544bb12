#include "analysis/race/report/edges.h"

#include <map>

namespace sim::race {
namespace {

// The best route found from the access to a lane or a signal.
struct Route : Chain {
  Time since = 0;  // From when on the lane's events follow it.
  bool BetterThan(const Route& other) const {
    return arrives && (!other.arrives || (other.defect != kNone && defect == kNone));
  }
};
using WarpRoutes = std::array<Route, kWarpSize>;

// Follows the log forward from an access, through edges both sound and defective.
class Tracer {
 public:
  Tracer(const Record& earlier, int lane) : earlier_(earlier), lane_(lane) {
    if (earlier.async()) return;
    for (int each : Lanes(earlier.collective ? kAllLanes : Bit(lane))) {
      Route& path = Of(*earlier.block, earlier.warp)[each];
      path.arrives = true;
      path.since = earlier.epoch.time;
    }
  }

  WarpRoutes& Of(const Block& block, int warp) { return warps_[{&block, warp}]; }

  // Returns whether `end` follows the access in causality order.
  bool Visit(const EdgeEnd& end) {
    if (end.kind == EdgeEnd::kSignal) return Signal(end);
    const Route path = end.kind == EdgeEnd::kWait ? Wait(end) : Completion(end);
    if (!path.arrives && (end.kind != EdgeEnd::kFence || !warps_.contains({&*end.block, end.warp})))
      return false;
    bool follows = false;
    for (int lane : Lanes(end.lanes)) {
      Route& own = Of(*end.block, end.warp)[lane];
      const Route next = end.kind == EdgeEnd::kFence ? Fence(end, own) : path;
      if (!next.BetterThan(own)) continue;
      own = next;
      follows |= own.defect == Chain::kNone;
    }
    return follows;
  }

 private:
  struct Signalled {
    const EdgeEnd* end;
    Route path;
    bool own_work;
  };

  bool Covers(const EdgeEnd& end) const {
    return earlier_.async() && end.work.actor == earlier_.epoch.actor &&
           end.work.time >= earlier_.epoch.time;
  }

  bool Signal(const EdgeEnd& end) {
    Route best;
    best.arrives = Covers(end);
    const auto paths = warps_.find({&*end.block, end.warp});
    for (int lane : Lanes(paths == warps_.end() ? 0 : end.lanes)) {
      const Route& path = paths->second[lane];
      if (path.since <= end.time && path.BetterThan(best)) best = path;
    }
    if (best.arrives) signals_[end.object].push_back({&end, best, Covers(end)});
    return best.arrives && best.defect == Chain::kNone &&
           (Covers(end) || end.releases[Scope::kCta] >= best.since);
  }

  Route Wait(const EdgeEnd& wait) const {
    Route best;
    const auto signals = signals_.find(wait.object);
    if (signals == signals_.end()) return best;
    for (auto at = signals->second.rbegin(); at != signals->second.rend(); ++at) {
      if (at->end->last < wait.first) break;
      if (at->end->last > wait.last) continue;
      const Route path = FollowEdge(*at, wait);
      if (path.BetterThan(best)) best = path;
      if (best.defect == Chain::kNone) break;
    }
    return best;
  }

  static Route FollowEdge(const Signalled& signalled, const EdgeEnd& wait) {
    const EdgeEnd& signal = *signalled.end;
    Route path = signalled.path;
    const Time since = std::exchange(path.since, wait.time);
    if (path.defect != Chain::kNone) return path;
    path.needed = signalled.own_work ? Scope::kCta : Distance(*signal.block, *wait.block);
    if (!signalled.own_work && signal.releases[path.needed] < since) {
      path.broken = &signal;
      path.defect = signal.releases[Scope::kCta] >= since ? Chain::kNarrowRelease
                    : signal.releases[path.needed]        ? Chain::kEarlyFence
                                                          : Chain::kNoRelease;
    } else if (wait.acquires < path.needed) {
      path.broken = &wait;
      path.defect = wait.acquires == Scope::kNone ? Chain::kNoAcquire : Chain::kNarrowAcquire;
    } else {
      path.last = &wait;
    }
    return path;
  }

  Route Completion(const EdgeEnd& end) const {
    Route path;
    path.arrives = end.kind == EdgeEnd::kCompletion && Covers(end) &&
                   (earlier_.collective || end.lanes & Bit(lane_));
    path.last = &end;
    path.since = end.time;
    return path;
  }

  // An acquire fence supplies the acquire that an earlier wait of its thread lacked.
  static Route Fence(const EdgeEnd& fence, Route path) {
    if (path.defect < Chain::kNoAcquire || fence.acquires < path.needed ||
        path.broken->block != fence.block || path.broken->warp != fence.warp ||
        !(path.broken->lanes & fence.lanes)) {
      return {};
    }
    path.defect = Chain::kNone;
    path.last = &fence;
    path.since = fence.time;
    return path;
  }

  const Record& earlier_;
  const int lane_;
  std::map<std::pair<const Block*, int>, WarpRoutes> warps_;
  std::map<uint64_t, std::vector<Signalled>> signals_;
};

}  // namespace

ByScope<Time> ReleaseTimes(const ReleaseFences& patterns) {
  ByScope<Time> times;
  for (Scope scope : kScopes) {
    if (patterns.snapshots[scope]) times[scope] = patterns.snapshots[scope]->own[kCausality][0];
  }
  return times;
}

void EdgeLog::Add(EdgeEnd end) {
  if (count_) {
    EdgeEnd& last = ends_[(count_ - 1) % kKept];
    if (last.inst == end.inst && last.kind == end.kind && last.block == end.block &&
        last.warp == end.warp && last.object == end.object && last.time == end.time &&
        last.last == end.last && last.work.actor == end.work.actor) {
      last.lanes |= end.lanes;
      return;
    }
  }
  if (count_ < kKept) {
    ends_.push_back(std::move(end));
  } else {
    ends_[count_ % kKept] = std::move(end);
  }
  ++count_;
}

Chain EdgeLog::Trace(const Record& earlier, int earlier_lane, const Record& later, int lane) const {
  Tracer tracer(earlier, earlier_lane);
  Chain chain;
  chain.known = count_ <= kKept;
  // The end that comes nearest to the later thread: in its warp, in its CTA, or anywhere.
  int nearest = 0;
  const Record& work = earlier.async() ? earlier : later;
  for (size_t index = count_ - ends_.size(); index < count_; ++index) {
    const EdgeEnd& end = ends_[index % kKept];
    chain.known |=
        end.block == earlier.block && end.warp == earlier.warp && end.time < earlier.epoch.time;
    const int nearness = end.block != later.block ? 0 : end.warp != later.warp ? 1 : 2;
    if (end.kind == EdgeEnd::kCompletion && end.block == work.block &&
        end.work.actor == work.epoch.actor && end.work.time < work.epoch.time &&
        end.warp == work.warp && end.time > work.epoch.time)
      chain.short_wait = &end;
    // What a warp does after it has issued asynchronous work orders nothing for that work.
    if (nearness == 2 && later.async() && end.time > later.epoch.time) continue;
    if (nearness == 2 && end.kind == EdgeEnd::kWait && end.lanes & Bit(lane))
      chain.latest_wait = &end;
    if (!tracer.Visit(end) || nearness < nearest) continue;
    nearest = nearness;
    chain.last = &end;
  }
  Route path = tracer.Of(*later.block, later.warp)[lane];
  if (!path.arrives || path.defect == Chain::kNone) return chain;
  path.known = true;
  return path;
}

}  // namespace sim::race
