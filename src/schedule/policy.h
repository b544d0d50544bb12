// The two ways to share time among warps. Each leaves its every decision to the machine's strategy.
#pragma once

#include <functional>

#include "schedule/dispatcher.h"

namespace sim {

// What some turns achieved. Where nothing ran, something may have been stalled on purpose.
enum Progress { kIdle, kPolled, kStalled, kRan };

class Policy {
 public:
  Policy(Machine& machine, Dispatcher& dispatcher, std::function<void()> check_limits)
      : machine_(machine), dispatcher_(dispatcher), check_limits_(std::move(check_limits)) {}
  virtual ~Policy() = default;

  // Does a bounded amount of work. `kIdle` means that only a parked poll could still run.
  virtual Progress Advance() = 0;
  // Stops holding back clusters that have room to start.
  virtual void StartAll() {}
  // The work of looking at those who did not run, for the scheduler to weigh.
  uint64_t turns() const { return turns_; }

 protected:
  Progress RunWarp(Warp& warp);

  Machine& machine_;
  Dispatcher& dispatcher_;
  const std::function<void()> check_limits_;
  uint64_t turns_ = 0;
};

// Launches, their clusters and their warps take turns, and any may be stalled for some rounds.
std::unique_ptr<Policy> MakeRoundRobin(Machine& machine, Dispatcher& dispatcher,
                                       std::function<void()> check_limits);

// The ready warp of highest priority runs, and a suspended one drops to the lowest. This is
// probabilistic concurrency testing, PCT (Burckhardt et al., ASPLOS 2010).
std::unique_ptr<Policy> MakePriorities(Machine& machine, Dispatcher& dispatcher,
                                       std::function<void()> check_limits);

}  // namespace sim
