#include "race/clock.h"

#include <algorithm>

namespace sim::race {
namespace {

// Makes `part` safe to change in place.
template <class T>
T& Own(Counted<T>& part) {
  if (!part) {
    part = Counted<T>(T{});
  } else if (!part.unique()) {
    part = Counted<T>(*part);
  }
  return *part;
}

}  // namespace

Mask Clock::Lanes(Stamp stamp) const {
  if (!root_ || !Spans(stamp.actor)) return 0;
  const Node* node = &*root_;
  for (int level = top_; level > 0; --level) {
    const Counted<Node>& child = node->child[Slot(stamp.actor, level)];
    if (!child) return 0;
    node = &*child;
  }
  int slot = Slot(stamp.actor, 0);
  if (node->floor[slot] >= stamp.time) return kAllLanes;
  const Counted<Detail>& detail = node->detail[slot];
  if (!detail || detail->latest < stamp.time) return 0;
  Mask lanes = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    lanes |= Mask{detail->lane[lane] >= stamp.time} << lane;
  }
  return lanes;
}

void Clock::Raise(Stamp stamp, Mask lanes) {
  while (!Spans(stamp.actor)) Grow();
  Node* node = &Own(root_);
  for (int level = top_; level > 0; --level) node = &Own(node->child[Slot(stamp.actor, level)]);
  int slot = Slot(stamp.actor, 0);
  if (node->floor[slot] >= stamp.time) return;
  if (lanes == kAllLanes) {
    node->floor[slot] = stamp.time;
    if (node->detail[slot] && node->detail[slot]->latest <= stamp.time) node->detail[slot] = {};
    return;
  }
  Detail& detail = Own(node->detail[slot]);
  for (int lane : sim::Lanes(lanes)) detail.lane[lane] = std::max(detail.lane[lane], stamp.time);
  detail.latest = std::max(detail.latest, stamp.time);
}

void Clock::Grow() {
  ++top_;
  if (!root_) return;
  Node parent;
  parent.child[0] = std::move(root_);
  root_ = Counted<Node>(std::move(parent));
}

void Clock::JoinTrees(Clock other) {
  while (top_ < other.top_) Grow();
  while (other.top_ < top_) other.Grow();
  root_ = Merge(root_, other.root_, top_);
}

// Both merges return an operand where they can. Of two equal ones they take `b`, so that clocks
// which meet come to share their trees, and later joins stop at the first pointer.
Counted<Clock::Detail> Clock::Merge(const Counted<Detail>& a, const Counted<Detail>& b) {
  if (!a || a == b) return b;
  if (!b) return a;
  Detail merged{.latest = std::max(a->latest, b->latest)};
  for (int i = 0; i < kWarpSize; ++i) merged.lane[i] = std::max(a->lane[i], b->lane[i]);
  if (merged.lane == b->lane) return b;
  return merged.lane == a->lane ? a : Counted<Detail>(merged);
}

Counted<Clock::Node> Clock::Merge(const Counted<Node>& a, const Counted<Node>& b, int level) {
  if (!a || a == b) return b;
  if (!b) return a;
  Node merged;
  for (int i = 0; i < kFan; ++i) {
    if (level > 0) {
      merged.child[i] = Merge(a->child[i], b->child[i], level - 1);
      continue;
    }
    merged.floor[i] = std::max(a->floor[i], b->floor[i]);
    Counted<Detail> detail = Merge(a->detail[i], b->detail[i]);
    if (detail && detail->latest > merged.floor[i]) merged.detail[i] = std::move(detail);
  }
  if (merged == *b) return b;
  return merged == *a ? a : Counted<Node>(std::move(merged));
}

Actor Actors::Take(Time& time) {
  if (free_.empty()) {
    slots_.emplace_back();
    return static_cast<Actor>(slots_.size() - 1);
  }
  Actor actor = free_.back();
  free_.pop_back();
  slots_[actor].state = State::kActive;
  time = std::max(time, slots_[actor].last + 1);
  return actor;
}

void Actors::Reclaim(const std::vector<bool>& named) {
  for (Actor actor = static_cast<Actor>(slots_.size()); actor-- > 0;) {
    if (slots_[actor].state != State::kRetired || named[actor]) continue;
    slots_[actor].state = State::kFree;
    free_.push_back(actor);
  }
}

}  // namespace sim::race
