// The host's side of the machine: it loads modules, queues launches and waits for them.
#pragma once

#include "machine/machine.h"
#include "schedule/sampler.h"
#include "schedule/scheduler.h"

namespace sim {

class Runtime {
 public:
  explicit Runtime(const MachineConfig& config) : sampler(config.seed), machine(config, sampler) {}

  Sampler sampler;
  Machine machine;
  Scheduler scheduler{machine};

  // Checks a launch and queues it. Each argument holds the bytes of one parameter.
  void Enqueue(std::shared_ptr<const Kernel> kernel, const LaunchConfig& config,
               const std::vector<std::string>& args);
  // Runs every queued launch to its end. Calls `poll`, which may throw, a few times a second.
  // If anything throws, the remaining work is dropped.
  void Synchronize(void (*poll)());

 private:
  const std::vector<uint64_t>& Variables(const Kernel& kernel, int device);

  std::set<std::shared_ptr<const Kernel>> kernels_;  // Kept alive, since events point into them.
  std::map<std::pair<std::shared_ptr<const void>, int>, std::vector<uint64_t>> variables_;
};

}  // namespace sim
