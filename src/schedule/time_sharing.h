// The two ways to share time among warps. Each leaves its every decision to the machine's strategy.
#pragma once

#include <functional>

#include "schedule/distributor.h"

namespace sim {

// What some turns achieved. Where nothing ran, something may have been stalled on purpose.
enum Progress { kIdle, kPolled, kStalled, kRan };

class TimeSharing {
 public:
  TimeSharing(Machine& machine, WorkDistributor& distributor, std::function<void()> check_limits)
      : machine_(machine), distributor_(distributor), check_limits_(std::move(check_limits)) {}
  virtual ~TimeSharing() = default;

  // Does a bounded amount of work. `kIdle` means that only a parked poll could still run.
  virtual Progress Advance() = 0;
  // Stops holding back clusters that have room to start.
  virtual void StartAll() {}
  // How many turns it has offered, taken or not. The scheduler counts them as time spent.
  uint64_t turns() const { return turns_; }

 protected:
  Progress RunWarp(Warp& warp);

  Machine& machine_;
  WorkDistributor& distributor_;
  const std::function<void()> check_limits_;
  uint64_t turns_ = 0;
};

// Launches, their clusters and their warps take turns, and any may be stalled for some rounds.
std::unique_ptr<TimeSharing> MakeRoundRobin(Machine& machine, WorkDistributor& distributor,
                                            std::function<void()> check_limits);

// The ready warp of highest priority runs, and a suspended one drops to the lowest. This is
// probabilistic concurrency testing, PCT (Burckhardt et al., ASPLOS 2010).
std::unique_ptr<TimeSharing> MakePriorities(Machine& machine, WorkDistributor& distributor,
                                            std::function<void()> check_limits);

}  // namespace sim
