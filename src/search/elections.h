// Which lanes must be tried as the one that `elect` picks.
//
// This is a symmetry reduction. Lanes are interchangeable if they synchronize alike, and would give
// the elected code the same values. Two of each class are tried, since program order hides a race
// between the elected code and the leader's own lane.
#pragma once

#include <map>

#include "search/kernel_facts.h"
#include "search/tree.h"

namespace sim::search {

// What depends on an election in a kernel, through data or control.
class ElectedCode {
 public:
  explicit ElectedCode(KernelFacts& facts);

  // Whether threads can learn which lane was elected, and not only whether they were.
  bool reveals_leader() const { return reveals_leader_; }
  // The registers by which the lanes that reach `pc` may differ, or null if `pc` tells none apart.
  const std::vector<uint32_t>* Inputs(uint32_t pc) const {
    return inputs_[pc] ? &*inputs_[pc] : nullptr;
  }

 private:
  bool reveals_leader_ = false;
  std::vector<std::optional<std::vector<uint32_t>>> inputs_;
};

class Elections {
 public:
  // A hash of all by which each lane of a warp can differ, and the member masks that it elects
  // from.
  struct Profile {
    std::array<uint64_t, kWarpSize> hashes = {};
    std::set<Mask> members = {};
  };

  explicit Elections(Tree& tree) : tree_(tree) {}

  static void OnStep(Profile& profile, const ElectedCode& code, const Warp& warp, Mask active,
                     uint32_t pc);
  void OnRendezvous(Profile& profile, const Parties& parties);
  // The answer to `Choice::kElectedLane`, for the last rendezvous.
  uint32_t Choose(uint32_t count);
  // Has the lanes that a finished warp tells apart tried.
  void Finish(const Profile& profile, const ElectedCode& code);
  // For when program order may hide a race from more lanes than one.
  void TryAllLanes();

 private:
  struct Election {
    uint32_t node = UINT32_MAX;
    std::array<uint64_t, kWarpSize> classes = {};  // Equal for lanes that no warp has told apart.
  };

  Tree& tree_;
  std::map<Mask, Election> elections_;  // By the members, who elect the same lane each time.
  Mask last_members_ = 0;
};

}  // namespace sim::search
