// A vector clock: a tree that many clocks share, and a short list of the events that it lacks.
//
// Most edges stay within a CTA and change only the list, so their cost does not depend on how many
// other warps the tree knows of.
#pragma once

#include <span>

#include "analysis/race/clocks/clock_tree.h"

namespace sim::race {

// For each lane of each actor, the latest event known to have happened.
class Clock {
 public:
  // The lanes whose events are known up to `epoch`.
  Mask Lanes(Epoch epoch) const;
  bool Has(Epoch epoch) const { return Lanes(epoch) != 0; }
  void Raise(Epoch epoch, Mask lanes = kAllLanes);
  // Where `other` is seen to contain this clock, the two become equal.
  void Join(const Clock& other) {
    if (other.state_ && state_ != other.state_) JoinStates(other.state_);
  }
  explicit operator bool() const { return static_cast<bool>(state_); }
  // True only of clocks that share their whole state.
  bool operator==(const Clock&) const = default;

 private:
  struct Recent {
    Epoch epoch;
    Mask lanes;
  };
  struct State {
    ClockTree tree;
    // A cache: `version` names the present events, and `contains` those of some other state.
    uint64_t version = 0, contains = 0;
    uint32_t count = 0;
    std::array<Recent, 16> list{};

    std::span<const Recent> recent() const { return {list.data(), count}; }
    Mask Lanes(Epoch epoch) const;
    // `hint` is its index in its own list. Lists that were copied from one keep their order.
    bool Has(const Recent& event, uint32_t hint) const;
    bool HasRecentOf(const State& other) const;
    uint64_t Version();
    // Returns false if the list has no room.
    bool AddToList(const Recent& event);
    // Moves the list into the tree. That changes no event, so a shared state may do it too.
    void Flush();
  };

  State& Mutable();
  void JoinStates(const Counted<State>& other);
  // Becomes `other`, if that is seen to contain this clock.
  bool Adopt(const Counted<State>& other);
  void JoinTree(const ClockTree& tree);
  // Adds the list of `other`, whose tree this one's contains. It stops and returns false if the
  // list fills up while the two share a tree: flushing `other` then keeps it shared.
  bool JoinList(const State& other);

  Counted<State> state_;
};

}  // namespace sim::race
