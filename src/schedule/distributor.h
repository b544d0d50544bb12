// The GPU's work distributor: it begins and ends launches, and places their clusters on SMs. It
// says what may happen, not when.
#pragma once

#include <unordered_map>

#include "machine/machine.h"

namespace sim {

class WorkDistributor {
 public:
  explicit WorkDistributor(Machine& machine) : machine_(machine), gpus_(machine.config.devices) {}

  // Takes in the launches that were queued since the last call.
  void Refresh();
  bool Ended(uint64_t id) const { return !queued_.contains(id); }
  // Begins every launch that waits for no other, and returns them.
  std::vector<Launch*> BeginReady();
  // Whether a cluster of `launch`, which has begun, could start now.
  bool MayStart(const Launch& launch);
  // Starts the cluster `index`, which the caller has taken from `Launch::unstarted`.
  Cluster& Start(Launch& launch, uint32_t index);
  static bool MayRetire(const Cluster& cluster) {
    return cluster.async.empty() && cluster.exited();
  }
  void Retire(Cluster& cluster);
  static bool MayEnd(const Launch& launch) {
    return launch.unstarted.empty() && !launch.resident && !launch.primary_running;
  }
  void End(Launch& launch);
  // Drops every launch and every cluster.
  void Clear();

  // Those that have begun and not ended.
  const std::vector<Launch*>& running() const { return running_; }
  uint64_t resident_warps() const { return resident_warps_; }
  uint64_t retired() const { return retired_; }
  // Whether only an instruction can bring about any of the above.
  bool Settled();
  // How many CTAs of `launch` would fit on its GPU, if that were empty.
  uint64_t Capacity(const Launch& launch) const;

 private:
  struct Resources {
    uint32_t ctas = 0, threads = 0, shared = 0, registers = 0;
    void Add(const Resources& other, int times);
  };

  struct Gpu {
    std::vector<Resources> sms;  // What is in use on each.
    uint32_t ctas = 0;
    uint32_t next_sm = 0;
  };

  struct Queued {
    std::list<std::unique_ptr<Launch>>::iterator position;
    uint32_t unended = 0;  // Predecessors.
    std::vector<Launch*> successors = {};
    std::vector<uint32_t> reserved = {};  // An SM for each CTA of a cooperative launch.
  };

  static Resources NeedsOf(const Launch& launch);
  static uint32_t Room(const GpuModel& model, const Resources& used, const Resources& needs);
  bool HasRoom(const Launch& launch, uint64_t ctas) const;
  uint32_t Place(const Launch& launch);
  void Vacate(const Launch& launch, uint32_t sm);
  bool MayBegin(const Launch& launch) const;

  Machine& machine_;
  std::vector<Gpu> gpus_;
  std::unordered_map<uint64_t, Queued> queued_;  // By `Launch::id`.
  std::vector<Launch*> unblocked_;               // Not begun, and with no predecessor left.
  std::vector<Launch*> running_;
  std::unordered_map<const Cluster*, std::list<Cluster>::iterator> positions_;
  uint64_t resident_bytes_ = 0, resident_warps_ = 0, retired_ = 0;
};

}  // namespace sim
