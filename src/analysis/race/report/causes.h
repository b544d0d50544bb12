// Finds the cause of a broken pipeline, of which races, missed phases and hangs are the effects.
//
// Each CTA keeps the latest steps of its mbarriers. After a launch's first error, the run goes on
// for a while, and then the steps of that cluster are searched for a wrong count, a wrong number of
// bytes, a wait that passed on an old phase, or a signal that came too early. The result is a
// finding of kind "cause/...", under which Python folds the errors.
#pragma once

#include <deque>
#include <optional>
#include <set>

#include "analysis/race/shadow/records.h"
#include "machine/machine.h"
#include "machine/observer.h"

namespace sim::race {

class World;

// What one instruction of a warp, or one of its asynchronous operations, did to an mbarrier.
struct BarrierStep {
  enum Kind : uint8_t { kArrive, kExpect, kBytes, kPassed, kFailed };
  Kind kind;
  bool by_work;  // An asynchronous operation made it.
  uint8_t warp;
  const Block* block;
  const Inst* inst;
  Mask lanes;
  Time time;
  uint64_t barrier;  // Its `SplitBarrier::id`.
  uint32_t address;
  uint32_t count;          // Of arrivals that a phase expects.
  uint32_t value;          // The arrivals, the bytes or the parity.
  uint32_t phase;          // How many had completed.
  uint32_t ordered_phase;  // How many of those precede it in every schedule.

  bool waits() const { return kind >= kPassed; }
};

struct BarrierHistory {
  std::deque<BarrierStep, CountingAllocator<BarrierStep>> steps;
  bool truncated = false;
};

// A warp that has a part in an error.
struct WarpRef {
  const Block* block;
  int warp;
  Time time = 0;  // Of its access, in a race.
  bool reads = false;
  bool wgmma = false;  // Any warp of its warpgroup may then signal for it.
};

// The first errors of a launch, all in one cluster.
struct FirstErrors {
  const Cluster* cluster = nullptr;
  std::optional<std::array<WarpRef, 2>> race = {};
  std::optional<WarpRef> phase_error = {};
  bool deadlock = false;
  bool stopped = false;  // By an arrival that its phase had no room for.
};

class Causes {
 public:
  explicit Causes(World& world) : world_(world) {}

  void Add(BarrierHistory& history, const BarrierStep& step);
  // A race in shared or tensor memory.
  void OnRace(const Record& earlier, const Record& later);
  // An mbarrier's phases have gone wrong for this warp.
  void OnPhaseError(const Block& block, int warp);
  // Any other error that a broken pipeline can lead to. It points to no warp.
  void OnError(const Block& block) { Collects(block); }
  // With `may_resume`, a deadlock is not reported yet, and its cause must wait for that.
  void OnFault(const Finding& fault, bool may_resume);
  // Must precede the retirement of the cluster's CTAs.
  void OnRetire(const Cluster& cluster) {
    if (errors_.cluster == &cluster) Diagnose();
  }

 private:
  // Whether errors of `block` are among the first of its launch. The first starts the collection.
  bool Collects(const Block& block);
  void Diagnose();

  World& world_;
  FirstErrors errors_;
  uint32_t steps_left_ = 0;       // Until the diagnosis.
  std::set<uint64_t> diagnosed_;  // Each `Grid::number` that has had an error.
};

}  // namespace sim::race
