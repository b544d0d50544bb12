// Runs the queued launches under a way of sharing time, and tells a run that cannot end from a slow
// one.
#pragma once

#include <chrono>
#include <functional>

#include "schedule/distributor.h"

namespace sim {

class TimeSharing;

// Runs threads ahead of the scheduler, which takes over whatever it leaves.
class Driver {
 public:
  virtual ~Driver() = default;
  virtual void Run(WorkDistributor& distributor, std::span<const uint64_t> until,
                   const std::function<void()>& check_limits) = 0;
};

class Scheduler {
 public:
  explicit Scheduler(Machine& machine) : machine_(machine), distributor_(machine) {}

  // Runs until the launches with these ids have ended. Others may be left anywhere. Calls `poll`,
  // which may throw, a few times a second. After anything throws, only `Abort` may follow.
  void Run(std::span<const uint64_t> until, const std::function<void()>& poll);
  // Drops every launch that has not ended.
  void Abort() { distributor_.Clear(); }
  std::vector<Warp*> LiveWarps() const;

  bool Ended(uint64_t launch) {
    distributor_.Refresh();
    return distributor_.Ended(launch);
  }

  std::unique_ptr<Driver> driver;
  // While the host may yet launch more, a warp that waits for a time-out counts as stuck.
  bool skips_time = true;

 private:
  // Counts since a cluster last retired.
  struct SinceRetirement {
    uint64_t retired = 0, first_work = 0;
    uint64_t idle_rounds = 0;
    uint32_t probes = 0;
    uint64_t time_skip = 0;  // The last jump of the clock.
  };

  std::unique_ptr<TimeSharing> ChooseTimeSharing(const std::function<void()>& check_limits);
  void UnparkAll();
  void Idle();
  void LookForSpin(TimeSharing& sharing, const std::function<void()>& check_limits);
  void CheckLimits(const std::function<void()>& poll);

  Machine& machine_;
  WorkDistributor distributor_;
  SinceRetirement waiting_;
  uint64_t first_step_ = 0, last_unpark_ = 0, checks_ = 0;
  std::chrono::steady_clock::time_point next_poll_;
};

}  // namespace sim
