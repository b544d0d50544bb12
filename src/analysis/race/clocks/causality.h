// What precedes an event in base causality order (ISA 8.9.5), as vector clocks.
#pragma once

#include "analysis/race/clocks/scope.h"

namespace sim::race {

// Several relations travel along the same edges, each in a clock of its own.
enum Relation : uint8_t {
  kCausality,
  // The events of `kCausality` that come before a proxy fence of that kind (8.6).
  kAsyncShared,
  kAsyncGlobal,
  kAlias,
  kTensorMap,
  // What only a .sync_restrict fence orders: accesses to a CTA's own, or to any, shared memory.
  kOwnShared,
  kAnyShared,
  // Events that are ordered only through an idiom's edge, which the ISA lacks. See base/policy.h.
  kViaExit,
  kViaRelayedFence,
  kViaUnscopedArrival,
  // The events of those three that come before a proxy fence, on either side of the idiom's edge.
  kViaAnyAsyncShared,
  kViaAnyOtherProxy,
  // What this run's Fence-SC order (8.9.3) adds. It limits stale reads but hides no race, since
  // another run could order the fences the other way.
  kFenceOrder,
  kRelations,
};
constexpr int kProxyRelations = kTensorMap + 1;  // With `kCausality`.

struct Clocks : std::array<Clock, kRelations> {
  // In a cluster, what a fence.proxy.async.shared::cta has followed, by the CTA that it covers.
  ByInstance<Clock> async_in_cta;

  void Join(const Clocks& other) {
    for (int i = 0; i < kRelations; ++i) (*this)[i].Join(other[i]);
    async_in_cta.Join(other.async_in_cta);
  }
  // These clocks as seen across an edge that orders only the relation `weaker`.
  Clocks Through(Relation weaker) const;
  bool operator==(const Clocks&) const = default;
};

// If one fence.sc precedes a write, and a read of that write precedes another, the Causality axiom
// (8.10.6) leaves only one Fence-SC order, so the two synchronize in whichever threads they are.
struct Past {
  Clocks clocks;
  ByInstance<Clocks> before_sc;  // What precedes a fence.sc that precedes this event.
  ByInstance<Clocks> for_sc;     // The `before_sc` of observed writes, which a fence.sc acquires.

  void Join(const Past& other) {
    clocks.Join(other.clocks);
    before_sc.Join(other.before_sc);
    for_sc.Join(other.for_sc);
  }
  bool operator==(const Past&) const = default;
};

// A strand is one of a warp's queues of accesses, which complete in order. Each is an actor, and
// all share the warp's time.
enum class Strand : uint8_t {
  kThread,
  kCopy,
  kBulkRead,
  kBulkWrite,
  kWgmma,
  kTensor,
  kTensorLoad,
  kTensorStore,
  // An operation that signals an mbarrier, in no order with others. It has its own actor.
  kIndependent,
};
constexpr int kLaneStrands = 4;  // Each lane waits for its own part of the first four.

struct ThreadPast;
// For each scope, the past of the latest fence or release that is at least as wide.
using Snapshots = ByScope<Counted<ThreadPast>>;

struct ScFences {
  Counted<Block> block;
  Snapshots snapshots;
};

// The past of each of several lanes: `common`, and that lane's own events up to the times in `own`.
// Keeping those apart lets a warp share one value, although no lane follows its neighbours.
struct ThreadPast {
  static constexpr Time kNow = ~Time{0};

  Past common;
  std::array<Actor, kLaneStrands> actors{};
  std::array<std::array<Time, kLaneStrands>, kProxyRelations> own{};
  Counted<ScFences> sc_fences;  // The fence.sc that these lanes have executed themselves.

  // A copy in which the lanes' events after `time` are not included.
  ThreadPast Until(Time time) const {
    ThreadPast copy = *this;
    copy.own[kCausality][0] = time;
    return copy;
  }
  // Adds the past of `lanes` to `into`. A running thread's reaches to `now`.
  void Publish(Mask lanes, Clocks& into, Time now = kNow) const;
  void Publish(Mask lanes, Past& into, Time now = kNow) const;
  bool operator==(const ThreadPast&) const = default;
};

// Calls `visit(scope, past)` for the scopes from `narrowest` to `widest` that an acquire could
// need.
template <class Visit>
void ForEachScope(const Snapshots& snapshots, const Block& block, Scope narrowest, Scope widest,
                  Visit visit) {
  for (Scope scope : kScopes) {
    if (scope < narrowest || scope > widest || !snapshots[scope]) continue;
    // Only its own launch can acquire at .cta or .cluster scope, and most kernels never do.
    if (scope == widest || scope >= Scope::kGpu || block.grid->facts.AcquiresAt(scope) ||
        snapshots[scope] != snapshots[Scope(int(scope) + 1)]) {
      visit(scope, *snapshots[scope]);
    }
  }
}

void PublishScFences(const ScFences& fences, Mask lanes, ByInstance<Clocks>& into);

// Execution order, kept by warp. It travels through relaxed signals too. It makes no ordinary write
// visible, but it orders tensor memory and the phases of barriers.
struct ExecutionOrder {
  // In `executed`, says that it lacks the edges of atomics whose lanes went to many places.
  static constexpr Epoch kIncomplete{0, 1};

  Clock executed;
  Clock fenced;  // What a tcgen05.fence::before_thread_sync has followed.
  Clock used;    // The tcgen05.ld whose results have been used.

  void Join(const ExecutionOrder& other) {
    used.Join(other.used);
    executed.Join(other.executed);
    fenced.Join(other.fenced);
  }
};

constexpr bool Releases(Sem sem) { return sem >= Sem::kRelease; }
constexpr bool Acquires(Sem sem) { return sem == Sem::kAcquire || sem >= Sem::kAcqRel; }

}  // namespace sim::race
