// The past of each running thread, and what fences, waits and acquires add to it.
#pragma once

#include <optional>
#include <unordered_map>

#include "analysis/race/clocks/release.h"
#include "machine/observer.h"

namespace sim::race {

// Lanes of one warp whose state is the same.
struct LaneGroup {
  Mask lanes;
  ThreadPast past;
  Counted<ReleaseFences> fences;
  Counted<ByScope<Past>> unacquired;  // What strong reads have observed, for an acquire fence.
};

// A strong read or a wait by some lanes, and the writes that it has observed.
struct Observation {
  const Inst* inst = nullptr;
  Mask lanes = 0;
  Order order;
  Counted<ReleaseSequence> sequence;
  // The rest is for a location in memory.
  const uint8_t* storage = nullptr;
  uint64_t location = 0;
  uint32_t head = 0;    // Where the sequence starts, among the location's writes.
  bool returns = true;  // A red observes, but forms no acquire pattern (ISA 8.11.1).
};

// A lane's last strong read.
struct LastPoll {
  uint32_t record = 0, version = 0;
  uint64_t location = 0, sweeps = 0;
};

struct CtaState;

class WarpState {
 public:
  WarpState(CtaState& cta, int index, const Counted<Block>& block, Actors& actors,
            const Past& start);

  CtaState& cta;
  const Counted<Block> block;
  const uint8_t index;    // In its CTA.
  bool deferred = false;  // Its clocks lack steps that are put off; see sync/deferred_atomics.h.
  Time time = 1;
  Vector<LaneGroup> groups;
  ExecutionOrder execution;
  ExecutionOrder after_fence;  // `execution` at the last tcgen05.fence::after_thread_sync.
  Mask exited = 0;
  std::unordered_map<const Inst*, Time> tensor_loads;  // When each that has no wait last ran.
  Counted<std::array<LastPoll, kWarpSize>> last_polls;

  Actor actor() const { return strands_[0]; }
  Actor ActorOf(Strand strand);
  // Returns the current epoch, and starts the next.
  Epoch Tick() { return {actor(), time++}; }
  const LaneGroup& GroupOf(int lane) const;

  // Applies `change` to the state of `lanes`.
  template <class Change>
  void Update(Mask lanes, Change change) {
    Split(lanes);
    for (LaneGroup& group : groups) {
      if (group.lanes & lanes) change(group);
    }
  }
  // Merges the groups that updates have made equal.
  void Coalesce();
  // Adds `past` to that of `lanes`.
  void Learn(Mask lanes, const Past& past);
  // Adds the past of `lanes`, up to `epoch`, to `into`.
  void Publish(Mask lanes, Epoch epoch, Past& into) const;
  void Publish(Epoch epoch, ExecutionOrder& into) const;
  // `lanes` leave a barrier at which they arrived themselves, and so `past` contains their own.
  void LeaveBarrier(Mask lanes, const Past& past);

  // The patterns that a strong write by `group` at `epoch` ends.
  Release MakeRelease(const LaneGroup& group, Order order, Epoch epoch) const;
  // Forms the acquire patterns that `observation` ends, and keeps the rest for later ones.
  void Acquire(const Observation& observation);
  // Each poll of a counter observes all that the last one did. Acquiring only for the poll that
  // ends the loop keeps the cost of a grid's barrier linear in the grid.
  void AcquireLater(Observation observation);
  // Makes the acquire that `AcquireLater` put off. Every event but a repeat of the poll needs it
  // first.
  void FinishAcquire();
  // Whether this read is the same poll as the one whose acquire is pending.
  bool Repeats(const Inst& inst, const uint8_t* storage) const {
    return pending_acquire_.inst == &inst && pending_acquire_.storage == storage;
  }
  bool has_open_patterns() const { return acquire_pending() || !awaiting_acquire_.empty(); }
  bool acquire_pending() const { return pending_acquire_.inst != nullptr; }

  // `sc_order` is what the fence.sc before this one have ordered, if loads can be stale.
  void MemoryFence(const FenceEvent& event, ByInstance<Clock>* sc_order);
  void ProxyFence(const FenceEvent& event);
  void Commit(const GroupEvent& event);
  // Calls `completed(epoch, lanes)` for each part of a strand that the wait is for. The time
  // is zero if it completes nothing there.
  template <class Completed>
  void Wait(const GroupEvent& event, WarpState& issuer, Completed completed) {
    for (Mask rest = event.lanes; rest;) {
      const auto [lanes, until] = issuer.FindGroup(event, rest);
      rest &= ~lanes;
      for (Strand strand : StrandsOf(event)) {
        const Epoch epoch{issuer.strands_[static_cast<int>(strand)], until};
        if (!epoch.actor) continue;
        if (until) Complete(strand, epoch, lanes);
        completed(epoch, lanes);
      }
    }
    Coalesce();
  }
  void Retire();

 private:
  struct Committed {
    Mask lanes;
    Time time;
  };

  static std::span<const Strand> StrandsOf(const GroupEvent& event);
  Vector<Committed>& CommitsOf(AsyncKind kind);
  // Some of `lanes`, and the time of the newest group that the wait completes for them, or zero.
  Committed FindGroup(const GroupEvent& event, Mask lanes);
  void Complete(Strand strand, Epoch epoch, Mask lanes);
  void Split(Mask lanes);
  // Joins the releases that `order` acquires. Returns whether others are left for a later acquire.
  bool JoinReleases(const Observation& observation, Mask lanes, Order order);
  void AcquireFence(const FenceEvent& event);
  void OrderScFence(const FenceEvent& event, Epoch epoch, ByInstance<Clock>& sc_order);

  Actors& actors_;
  std::array<Actor, static_cast<int>(Strand::kIndependent)> strands_{};
  std::array<Vector<Committed>, 3> commits_;
  Observation pending_acquire_;
  // By location. A strong read and a later acquire of one location are a pattern too.
  std::unordered_map<uint64_t, Vector<Observation>> awaiting_acquire_;
};

// An asynchronous operation follows what its thread followed when it issued it (ISA 8.9.1.1).
struct OpState {
  WarpState* warp;
  Strand strand;
  Epoch epoch;
  Vector<LaneGroup> groups;
  ExecutionOrder execution, after_fence;
  // An operation of `Strand::kIndependent` has a lane for each CTA that it writes: that of its
  // rank. These have been written and not yet signalled.
  Mask unsignalled = 0;

  const LaneGroup& GroupOf(int lane) const;
};

}  // namespace sim::race
