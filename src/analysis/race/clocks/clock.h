// Vector clocks that share their structure, so that a copy is free and a join costs what differs.
#pragma once

#include <array>
#include <vector>

#include "analysis/race/clocks/counted.h"
#include "base/base.h"

namespace sim::race {

// A sequence of events with 32 lanes: a warp, one of its queues of asynchronous work, a single
// asynchronous operation, or the end of a launch. An actor's events are numbered by a rising
// `Time`, from 1.
using Actor = uint32_t;
using Time = uint32_t;

// As in FastTrack: one event, as its actor and that actor's time.
struct Epoch {
  Actor actor = 0;
  Time time = 0;
};

// For each lane of each actor, the latest event known to have happened.
class Clock {
 public:
  // The lanes whose events are known up to `epoch`.
  Mask Lanes(Epoch epoch) const;
  bool Has(Epoch epoch) const { return Lanes(epoch) != 0; }
  void Raise(Epoch epoch, Mask lanes = kAllLanes);
  void Join(const Clock& other) {
    if (other.root_ && root_ != other.root_) JoinTrees(other);
  }
  explicit operator bool() const { return static_cast<bool>(root_); }
  // True only of clocks that share their whole tree.
  bool operator==(const Clock&) const = default;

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
    // A cache of comparisons, without which each arrival at a grid's barrier would compare the
    // whole grid. Both nodes keep the result, since either may meet many others. A node only ever
    // gains events, so `contains` stays true of it and of its copies.
    Versions contains, contained_in;
    uint8_t level = 0;
    // A cached result caches no join itself, so that an old node keeps few others alive.
    bool is_joined = false;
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
  void JoinTrees(const Clock& other);

  mutable Counted<Node> root_;  // A join may replace a node with an equal one.
};

// Actor 0 has no events of its own; see `ExecutionOrder`.
constexpr Actor kFirstActor = 1;

// Allocates actors, and reuses those that no record refers to, so that clocks do not grow with the
// grid. A number's next holder starts at a later time, so old entries do not cover its events.
class Actors {
 public:
  Actors() : slots_(kFirstActor) {}

  // Raises `time` past every event of the number's earlier holders.
  Actor Take(Time& time);
  // The actor's last event was at `time`.
  void Retire(Actor actor, Time time) { slots_[actor] = {time, State::kRetired}; }
  // Frees each retired actor that no record refers to, which `named` says.
  void Reclaim(const std::vector<bool>& named);
  size_t size() const { return slots_.size(); }

 private:
  enum class State : uint8_t { kActive, kRetired, kFree };
  struct Slot {
    Time last = 0;
    State state = State::kActive;
  };
  Vector<Slot> slots_;
  Vector<Actor> free_;
};

}  // namespace sim::race
