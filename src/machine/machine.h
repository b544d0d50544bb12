// The simulated system: GPUs, the queue of launches, and the clusters and CTAs that are resident.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "machine/async.h"
#include "machine/choices.h"
#include "machine/memory.h"
#include "machine/observer.h"
#include "machine/report.h"

namespace sim {

class Stepper;
struct Annotations;
struct Cluster;
struct HostWork;
struct Kernel;
struct Launch;

struct Cta {
  Cta(Cluster& cluster, uint32_t rank, uint32_t sm);

  Machine& machine;
  Launch& launch;
  Cluster& cluster;
  const uint32_t rank;  // In the cluster.
  const Dim3 id;        // %ctaid.
  const uint32_t sm;    // On its GPU. CTAs of any launch may share it.
  // Indexed by shared address without the rank. Valid from `kSharedStart`.
  std::vector<uint8_t> shared;
  std::vector<std::unique_ptr<Warp>> warps;
  uint32_t live_warps = 0;
  bool released_dependents = false;
  Extensions state;

  bool exited() const { return live_warps == 0; }
  void Wake(const void* key);
  // For griddepcontrol.launch_dependents, and for its exit.
  void ReleaseDependents();
};

struct Cluster {
  Cluster(Launch& launch, uint64_t index, std::span<const uint32_t> sms);

  Launch& launch;
  const uint64_t index;  // In the grid of clusters.
  const Dim3 id;         // %clusterid.
  std::vector<std::unique_ptr<Cta>> ctas;
  AsyncQueue async;
  bool woken = false;  // Set when any of its lanes stops being blocked. For the scheduler.
  Extensions state;

  bool exited() const;
};

// The sizes of the GPU that a module's `.target` stands for: its row of the table in arch.py.
struct GpuModel {
  uint32_t sm_count, threads_per_sm, ctas_per_sm, registers_per_sm;
  uint32_t shared_per_sm, shared_per_cta;
  uint32_t reserved_shared;  // What each CTA takes of `shared_per_sm` beside its own.
};

struct LaunchConfig {
  int device = 0;
  Dim3 grid, block, cluster;  // `grid` counts CTAs.
  uint32_t dynamic_shared = 0;
  bool explicit_cluster = false;
  bool cooperative = false;
  std::shared_ptr<const Annotations> annotations = nullptr;
  GpuModel gpu = {};
};

struct Launch : LaunchConfig {
  Launch(Machine& machine, std::shared_ptr<const Kernel> kernel, const LaunchConfig& config);

  Machine& machine;
  const std::shared_ptr<const Kernel> kernel;
  uint64_t id = 0;  // Unique in the machine.
  // The launches that have ended when it starts: by its stream's order, an event, or the host's
  // wait. What preceded those need not be listed.
  std::vector<uint64_t> predecessors;
  uint64_t primary = 0;  // The launch that its griddepcontrol.wait waits for, if it is dependent.
  std::shared_ptr<const HostWork> work;  // Set if the node is the host's work, and not a kernel.
  std::vector<uint8_t> params;
  std::vector<uint64_t> variables;  // The address of each of the module's global variables.
  uint64_t grid_workspace = 0;      // The address of a cooperative launch's barrier.
  uint32_t capacity = 0;            // How many clusters fit on the GPU at once.
  std::vector<uint32_t> unstarted;  // Indices of clusters.

  bool begun = false;
  bool primary_running =
      false;                // Once it has begun. Its address is what a wait for that blocks on.
  uint32_t resident = 0;    // Clusters.
  uint32_t unreleased = 0;  // Resident CTAs that still hold back its dependents.

  Dim3 clusters() const { return {grid.x / cluster.x, grid.y / cluster.y, grid.z / cluster.z}; }
  Dim3 CtaId(Dim3 cluster_id, uint32_t rank) const;
  uint32_t shared_bytes() const;
  // What one CTA takes of its SM's shared memory.
  uint32_t occupied_shared() const;
  // The host memory that one resident cluster takes.
  uint64_t cluster_bytes() const;
  // Removes a cluster that has not started, which the strategy picks, and returns its index.
  uint32_t TakeUnstarted();
};

struct MachineConfig {
  uint64_t seed = 0;
  int devices = 1;
  uint32_t sm_count = 0;       // Zero for that of the kernel's target.
  uint32_t resident_ctas = 0;  // Per GPU. Zero for as many as would fit on hardware.
  uint64_t max_steps = 0;      // Warp instructions in one `Synchronize`.
  uint64_t max_memory = 0;     // Bytes that the simulator may allocate.
};

class Machine {
 public:
  Machine(const MachineConfig& config, Strategy& strategy);

  MachineConfig config;
  Strategy* strategy;
  GlobalMemory memory;
  Observers observers;
  Extensions state;
  std::vector<Finding> findings;  // With the notes.
  std::string output;             // Of printf.

  uint64_t steps = 0;    // Warp instructions executed.
  uint64_t changes = 0;  // Rises when an mbarrier, an allocation or a queue of work changes.
  uint64_t idle_ns = 0;  // Time skipped while every thread slept.
  uint64_t next_id = 0;
  StepObserver* probe = nullptr;  // Set while one watches.
  Stepper* stepper = nullptr;     // Set while a search runs the threads.
  uint64_t Now() const;
  uint32_t Choose(Choice choice, uint32_t count) { return strategy->Choose(choice, count); }

  // Those that have not ended, in the order of queueing. Only `Launch::predecessors` and
  // `Launch::primary` order them.
  std::list<std::unique_ptr<Launch>> launches;
  // Every cluster that has started and not retired, on any GPU.
  std::list<Cluster> clusters;

  // Refuses to go on if `bytes` more would pass `config.max_memory`.
  void CheckMemoryLimit(uint64_t bytes, std::string_view what) const;

  // Whether the rule of `kind` has not yet been reported at the source line of `inst`. Asking marks
  // it so.
  bool FirstReport(std::string_view kind, const Inst& inst, bool is_idiom = false);
  // Says what the verdict assumes or could not see, unless the same note is already there.
  void AddNote(Finding note);
  void ForgetReports() { reported_.clear(); }

 private:
  std::set<std::tuple<const void*, int, std::string, bool>> reported_;
};

}  // namespace sim
