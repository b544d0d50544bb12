// Vector clocks that share their structure, so that a copy is free and a join costs what differs.
#pragma once

#include <array>

#include "analysis/race/clocks/actors.h"
#include "base/base.h"

namespace sim::race {

// A number that no other call returns, and that is not zero.
uint64_t FreshVersion();

// For each lane of each actor, the latest event known to have happened.
class ClockTree {
 public:
  // The lanes whose events are known up to `epoch`.
  Mask Lanes(Epoch epoch) const;
  void Raise(Epoch epoch, Mask lanes);
  void Join(const ClockTree& other) {
    if (other.root_ && root_ != other.root_) JoinTrees(other);
  }
  // It may be false though every event of `other` is here.
  bool Contains(const ClockTree& other) const {
    return !other.root_ || root_ == other.root_ || ContainsTree(other);
  }
  // True only of clocks that share their whole tree.
  bool operator==(const ClockTree&) const = default;

 private:
  static constexpr int kFanBits = 3;
  static constexpr int kFan = 1 << kFanBits;

  struct LaneTimes {
    std::array<Time, kWarpSize> lane{};
    Time latest = 0;
  };
  // The most recently used come first.
  class Versions {
   public:
    bool Find(uint64_t version);
    void Add(uint64_t version);

   private:
    std::array<uint64_t, 3> latest_{};
  };
  // A radix tree over actors. The lowest level uses `all_lanes` and `per_lane`; the others,
  // `child`.
  struct Node {
    // Names the node's present contents in the caches below. It is drawn when first needed.
    uint64_t version = 0;
    // Nodes of one lineage are each a copy of the one before, with more events. So their
    // generations order them, as with the states that a flag's release sequence passes through.
    uint64_t lineage = 0;
    uint32_t generation = 0;
    bool ends_lineage = false;
    uint8_t level = 0;
    // A cached result caches no join itself, so that an old node keeps few others alive.
    bool is_joined = false;
    // A cache of other comparisons, without which each arrival at a grid's barrier would compare
    // the whole grid. Both nodes keep the result, since either may meet many others. A node only
    // ever gains events, so `contains` stays true of it and of its copies.
    Versions contains, contained_in;
    // A cache of joins: `joined` is this node joined with the one whose `version` was
    // `joined_with`. Without this cache, a barrier after an acquire of many counters would merge
    // all of their past writers.
    uint64_t joined_with = 0;
    Counted<Node> joined;
    std::array<Counted<Node>, kFan> child;
    std::array<Time, kFan> all_lanes{};  // The time known of every lane.
    std::array<Counted<LaneTimes>, kFan> per_lane;
  };

  static int Slot(Actor actor, int level) { return actor >> (level * kFanBits) & (kFan - 1); }
  static uint64_t VersionOf(Node& node);
  // Whether `a` may hold an event that `b` lacks.
  static bool HasNewer(const Node& a, const Node& b, int slot);
  // The same for whole subtrees. Nodes that it finds equal are replaced by one shared node.
  static bool HasNewer(Counted<Node>& a, Counted<Node>& b, int level);
  static Node& Mutable(Counted<Node>& node, int level);
  // Joins `from` into `into`. Returns how many nodes it had to merge.
  static int JoinNodes(Counted<Node>& into, Counted<Node>& from, int level);
  bool Covers(Actor actor) const { return uint64_t{actor} >> ((root_->level + 1) * kFanBits) == 0; }
  void Grow();
  bool ContainsTree(const ClockTree& other) const;
  void JoinTrees(const ClockTree& other);

  mutable Counted<Node> root_;  // A join may replace a node with an equal one.
};

}  // namespace sim::race
