// The host's side of the machine: it loads modules, queues launches and waits for them.
#pragma once

#include "machine/machine.h"
#include "ptx/syntax.h"
#include "runtime/host_work.h"
#include "runtime/streams.h"
#include "schedule/sampler.h"
#include "schedule/scheduler.h"

namespace sim {

class Runtime {
 public:
  explicit Runtime(const MachineConfig& config) : sampler(config.seed), machine(config, sampler) {}

  Sampler sampler;
  Machine machine;
  Scheduler scheduler{machine};
  Streams streams;
  HostOrigins origins;

  // Checks a launch, queues it, and returns its id. Each argument holds one parameter's bytes.
  uint64_t Enqueue(std::shared_ptr<const Kernel> kernel, const LaunchConfig& config,
                   const std::vector<std::string>& args, int stream, bool dependent);
  // Queues the host's work in a stream, and returns the node's id.
  uint64_t Submit(HostWork work, int device, int stream);
  // The same for a leaf: a node that follows `stream` and `after`, and that nothing follows.
  uint64_t SubmitLeaf(HostWork work, int device, int stream, const Event& after);
  // An event that follows everything that is queued.
  Event RecordAll();
  // Runs until `event` has happened. Calls `poll`, which may throw, a few times a second. If
  // anything but a deadlock is thrown, `Abort` must follow.
  void Run(const Event& event, const std::function<void()>& poll);
  // Orders all later launches after `event`, which has happened. Returns whether the host has now
  // waited for every launch.
  bool WaitOnHost(const Event& event);
  // Drops every launch that has not ended.
  void Abort();

  // The address of each of a module's variables on a GPU, or zero. The first call allocates them.
  const std::vector<uint64_t>& Variables(const std::shared_ptr<const ptx::Module>& loaded,
                                         int device);

  // Whether the kernel in which `finding` lies asks to ignore its rule.
  bool Ignores(const Finding& finding) const;

 private:
  void BecomeIdle();

  // Kept alive, since findings and observers point into them.
  std::map<std::shared_ptr<const Kernel>, std::shared_ptr<const Annotations>> kernels_;
  std::map<std::pair<std::shared_ptr<const void>, int>, std::vector<uint64_t>> variables_;
  std::vector<uint64_t> grid_barriers_;
  Event leaves_;
};

}  // namespace sim
