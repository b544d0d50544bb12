// The tensor core's arithmetic, run on the host's other cores while the simulation goes on.
//
// An MMA reads its operands, and tells the observers, at the step at which it completes. What is
// left is a task that changes nothing but accumulators, and that may run at any time before they
// are next used. So no bit and no finding depends on the number of cores.
#pragma once

#include <exception>
#include <list>
#include <memory>

#include "machine/warp.h"

namespace sim {

class Workers;

// The tasks of some accumulators, which run one at a time and in order. A warp has one for its
// registers, and a cluster one for its tensor memory. Only the simulating thread calls it.
class Backlog : public Extension {
 public:
  struct Task {
    virtual ~Task() = default;
    virtual void Run() const = 0;
  };

  // Drops the tasks that have not begun.
  ~Backlog() override;

  // Runs `task` at once, unless the machine's run is large and the host has cores to spare.
  void Add(Machine& machine, std::unique_ptr<const Task> task, uint64_t multiply_adds);
  // Must precede any other use of the accumulators. It runs the tasks that no worker has begun.
  void Finish() {
    if (workers_) FinishQueued();
  }

 private:
  friend class Workers;
  using Tasks = std::list<std::unique_ptr<const Task>>;

  void FinishQueued();

  Workers* workers_ = nullptr;  // Set from a task's queueing until `Finish`.
  // The workers' mutex guards the rest.
  Tasks tasks_;
  uint64_t cost_ = 0;     // Of `tasks_`.
  bool running_ = false;  // Whether a worker has earlier tasks.
  std::exception_ptr error_;
};

// Must precede a look at a register that the running instruction does not name.
void AwaitRegister(const Warp& warp, const Operand& op);

// Ends the machine's worker threads before the host's own code runs, which may fork. The backlogs
// stay, and new workers start when they grow.
void StopWorkers(Machine& machine);

// Spans one run of a machine. No worker outlives it.
class WorkerScope {
 public:
  explicit WorkerScope(Machine& machine);
  ~WorkerScope();

 private:
  Workers& workers_;
};

}  // namespace sim
