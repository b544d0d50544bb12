#include <algorithm>

#include "schedule/time_sharing.h"

namespace sim {
namespace {

// A warp that runs for this many instructions drops to the lowest priority, as it may be spinning.
constexpr uint64_t kLongestLead = 4096;

class Priorities : public TimeSharing {
 public:
  using TimeSharing::TimeSharing;

  void Admit(Cluster& cluster) {
    for (auto& cta : cluster.ctas) {
      for (auto& warp : cta->warps) {
        const uint32_t rank = machine_.Choose(Choice::kPriority, ranking_.size() + 1);
        ranking_.insert(ranking_.begin() + rank, {warp.get()});
      }
    }
  }

  Progress Advance() override {
    check_limits_();
    Dispatch();
    for (auto entry = ranking_.begin(); entry != ranking_.end(); ++entry) {
      Warp& warp = *entry->warp;
      if (!warp.ready() && !warp.parked()) continue;
      const uint64_t before = machine_.steps;
      const Progress progress = RunWarp(warp);
      if (progress == kIdle) continue;
      entry->lead += machine_.steps - before;
      const bool may_spin = entry->lead > kLongestLead;
      // A warp that sleeps has asked for a stall.
      if (warp.suspended || warp.stall || may_spin) {
        warp.suspended = false;
        warp.stall = entry->lead = 0;
        std::rotate(entry, entry + 1, ranking_.end());
      }
      RetireIfDone(warp.cta.cluster);
      if (may_spin) CompleteAsyncWork();  // It may be spinning on what that work leads to.
      return progress;
    }
    return CompleteAsyncWork() || !distributor_.Settled() ? kRan : kIdle;
  }

 private:
  struct Entry {
    Warp* warp;
    uint64_t lead = 0;  // Instructions since it last dropped.
  };

  // Where launches compete for room, any may get it: for one cluster, or for all that fit.
  void Dispatch() {
    const std::vector<Launch*>& running = distributor_.running();
    auto ended = [](const Launch* launch) { return WorkDistributor::MayEnd(*launch); };
    for (auto it = running.begin(); (it = std::ranges::find_if(running, ended)) != running.end();) {
      distributor_.End(**it);
    }
    distributor_.BeginReady();
    for (std::vector<Launch*> ready;; ready.clear()) {
      std::ranges::copy_if(running, std::back_inserter(ready),
                           [&](Launch* launch) { return distributor_.MayStart(*launch); });
      if (ready.empty()) return;
      const uint32_t turn = machine_.Choose(Choice::kFirstTurn, 2 * ready.size());
      Launch& launch = *ready[turn / 2];
      do {
        Admit(distributor_.Start(launch, launch.TakeUnstarted()));
      } while (turn % 2 && distributor_.MayStart(launch));
    }
  }

  bool CompleteAsyncWork() {
    std::vector<Cluster*> busy;
    for (Cluster& cluster : machine_.clusters) {
      if (!cluster.async.empty() || cluster.exited()) busy.push_back(&cluster);
    }
    if (busy.empty()) return false;
    Cluster& cluster = *busy[machine_.Choose(Choice::kFirstTurn, busy.size())];
    if (!cluster.async.empty()) cluster.async.CompleteNext();
    RetireIfDone(cluster);
    return true;
  }

  void RetireIfDone(Cluster& cluster) {
    if (!WorkDistributor::MayRetire(cluster)) return;
    std::erase_if(ranking_, [&](Entry entry) { return &entry.warp->cta.cluster == &cluster; });
    distributor_.Retire(cluster);
  }

  std::vector<Entry> ranking_;  // The highest priority first.
};

}  // namespace

std::unique_ptr<TimeSharing> MakePriorities(Machine& machine, WorkDistributor& distributor,
                                            std::function<void()> check_limits) {
  auto sharing = std::make_unique<Priorities>(machine, distributor, std::move(check_limits));
  for (Cluster& cluster : machine.clusters) sharing->Admit(cluster);
  return sharing;
}

}  // namespace sim
