// Which launches compete for room on a GPU, so that the order in which their clusters start
// matters.
//
// Where all fit, they start at once: a late start is only a slow first step. Where they do not,
// clusters start in one order as room comes free, for as long as no step of one depends on a step
// of another. If one does, each start and each retirement becomes a step.
#pragma once

#include <deque>
#include <unordered_map>

#include "schedule/distributor.h"
#include "search/elections.h"
#include "search/trace.h"

namespace sim::search {

// What the search knows of a launch. It is kept after the launch has ended.
struct Grid {
  static constexpr int kNameShift = 40;

  Name name;
  KernelFacts& facts;
  const ElectedCode* elected_code;
  uint64_t id;
  int device;
  uint64_t ctas, capacity;  // How many it has, and how many would fit on an empty GPU.
  uint32_t sm_count;
  bool cooperative, shares_sms;
  std::vector<bool> follows = {};  // The grids that have ended when it begins, by number.
  size_t chain = 0;                // The grids of one chain follow one another.

  bool begun = false;
  bool oversubscribed = false;  // It, or one that it overlaps with, may have to wait for room.
  bool interacts = false;  // A step of it depends on one of a concurrent cluster, or the reverse.
  bool starts_are_steps = false;  // Its starts and retirements are steps.
  std::set<Name> awaited = {};    // The grids whose blocks it has waited for.
  View begin = {};
  Trace::Union end = {};       // Of its clusters that have retired.
  Trace::Union released = {};  // Of its CTAs that exited without releasing its dependents.
  Trace::Union triggers = {};  // Of its threads that have released them.

  // The name of a CTA. Its low bits are left for a thread's number.
  Name NameOf(const Launch& launch, uint64_t cluster, uint32_t rank = 0) const {
    return name | (cluster * launch.cluster.Count() + rank) << 12;
  }
};

class Grids {
 public:
  Grids(Tree& tree, Trace& trace) : tree_(tree), trace_(trace) {}

  // Takes in the launches that were queued since the last call.
  void AddNewLaunches(const Machine& machine, const WorkDistributor& distributor);
  // The host has waited for every launch so far.
  void OnIdle();
  // Withdraws `kStartsCommute` from the oversubscribed grids whose steps have shown that it is
  // unsound.
  void CheckInteractions();

  Grid* Find(uint64_t id);
  Grid& Of(const Launch& launch) { return *Find(launch.id); }
  // The grid of a cluster, a CTA or a thread.
  Grid& Named(Name name) { return grids_[(name >> Grid::kNameShift) - 1]; }
  // What every launch queued from now on follows.
  const View& before_all() const { return before_all_; }
  // Whether any kernel has a fence.sc, between the host's last wait for all launches and its next.
  // The answer covers those that are not yet queued: if one proves it wrong, the search starts
  // over.
  bool may_have_seq_cst_fence() const {
    return has_seq_cst_fence_ || !tree_.Assumes(kNoLaterFence);
  }

 private:
  struct Code {
    KernelFacts facts;
    std::optional<ElectedCode> elected = {};
  };

  void Add(const Launch& launch, const WorkDistributor& distributor);
  bool Overlap(size_t a, size_t b) const;
  void CheckCapacity(size_t number);

  Tree& tree_;
  Trace& trace_;
  std::map<const Kernel*, Code> code_;
  std::deque<Grid> grids_;                        // In the order of queueing.
  std::unordered_map<uint64_t, size_t> numbers_;  // By `Launch::id`.
  size_t first_ = 0;                              // The first since the host last waited for all.
  std::vector<size_t> chain_ends_;
  View before_all_;
  bool has_seq_cst_fence_ = false;
};

}  // namespace sim::search
