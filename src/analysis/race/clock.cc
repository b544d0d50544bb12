#include "analysis/race/clock.h"

#include <algorithm>
#include <atomic>

namespace sim::race {
namespace {

// Makes `part` safe to change in place.
template <class T>
T& Unshare(Counted<T>& part) {
  if (!part) {
    part = Counted<T>(T{});
  } else if (!part.unique()) {
    part = Counted<T>(*part);
  }
  return *part;
}

}  // namespace

Clock::Node& Clock::Own(Counted<Node>& node) {
  bool copies = node && !node.unique();
  Unshare(node);
  if (copies) node->name = 0;
  node->held_by = {};
  return *node;
}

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
  Detail& detail = Unshare(node->detail[slot]);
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

void Clock::JoinTrees(const Clock& other) {
  if (!root_) {
    *this = other;
    return;
  }
  while (top_ < other.top_) Grow();
  Counted<Node>* node = &root_;
  for (int level = top_; level > other.top_; --level) node = &Own(*node).child[0];
  Absorb(*node, other.root_, other.top_);
}

bool Clock::Exceeds(const Node& a, const Node& b, int slot) {
  if (a.floor[slot] > b.floor[slot]) return true;
  const Counted<Detail>&mine = a.detail[slot], &theirs = b.detail[slot];
  if (!mine || mine == theirs || mine->latest <= b.floor[slot]) return false;
  if (!theirs || mine->latest > theirs->latest) return true;
  int later = 0;
  for (int i = 0; i < kWarpSize; ++i) later |= mine->lane[i] > theirs->lane[i];
  return later;
}

bool Clock::Exceeds(const Counted<Node>& a, const Counted<Node>& b, int level) {
  if (!a || a == b) return false;
  if (!b) return true;
  if (b->name && (a->held_by[0] == b->name || a->held_by[1] == b->name)) return false;
  for (int i = 0; i < kFan; ++i) {
    if (level > 0 ? a->child[i] != b->child[i] && Exceeds(a->child[i], b->child[i], level - 1)
                  : Exceeds(*a, *b, i)) {
      return true;
    }
  }
  static std::atomic<uint64_t> names;
  if (!b->name) b->name = ++names;
  a->held_by = {b->name, a->held_by[0]};
  return false;
}

// It takes `from` itself where it can, even if the two are equal, so that clocks which meet come to
// share their trees, and later joins stop at the first pointer.
void Clock::Absorb(Counted<Node>& into, const Counted<Node>& from, int level) {
  if (!from || into == from) return;
  if (!Exceeds(into, from, level)) {
    into = from;
    return;
  }
  if (!Exceeds(from, into, level)) return;
  Node& node = Own(into);
  for (int i = 0; i < kFan; ++i) {
    if (level > 0) {
      Absorb(node.child[i], from->child[i], level - 1);
    } else if (!Exceeds(node, *from, i)) {
      node.floor[i] = from->floor[i];
      node.detail[i] = from->detail[i];
    } else if (Exceeds(*from, node, i)) {
      node.floor[i] = std::max(node.floor[i], from->floor[i]);
      if (!from->detail[i]) continue;
      const Detail& theirs = *from->detail[i];
      Detail& mine = Unshare(node.detail[i]);
      for (int j = 0; j < kWarpSize; ++j) mine.lane[j] = std::max(mine.lane[j], theirs.lane[j]);
      mine.latest = std::max(mine.latest, theirs.latest);
    }
  }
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
