#include "analysis/race/clocks/clock_tree.h"

#include <algorithm>
#include <atomic>

namespace sim::race {
namespace {

constexpr int kCostlyJoin = 4;  // In nodes merged.

}  // namespace

uint64_t FreshVersion() {
  constexpr uint64_t kBatch = 1 << 20;  // Each host thread draws this many at a time.
  static std::atomic<uint64_t> batches;
  static thread_local uint64_t last = 0;
  if (last % kBatch == 0) last = ++batches * kBatch;
  return last++;
}

inline bool ClockTree::Versions::Find(uint64_t version) {
  for (size_t i = 0; version && i < latest_.size(); ++i) {
    if (latest_[i] != version) continue;
    for (; i > 0; --i) std::swap(latest_[i], latest_[i - 1]);
    return true;
  }
  return false;
}

inline void ClockTree::Versions::Add(uint64_t version) {
  latest_ = {version, latest_[0], latest_[1]};
}

inline uint64_t ClockTree::VersionOf(Node& node) {
  if (!node.version) node.version = FreshVersion();
  return node.version;
}

ClockTree::Node& ClockTree::Mutable(Counted<Node>& node, int level) {
  const bool continues = node && std::exchange(node->ends_lineage, false);
  Node& own = node.Mutable();
  if (!continues || !++own.generation) own.lineage = FreshVersion();
  own.ends_lineage = true;
  own.contained_in = {};
  own.version = 0;
  own.joined = {};
  own.is_joined = false;
  own.level = level;
  return own;
}

Mask ClockTree::Lanes(Epoch epoch) const {
  if (!root_ || !Covers(epoch.actor)) return 0;
  const Node* node = &*root_;
  for (int level = node->level; level > 0; --level) {
    const Counted<Node>& child = node->child[Slot(epoch.actor, level)];
    if (!child) return 0;
    node = &*child;
  }
  int slot = Slot(epoch.actor, 0);
  if (node->all_lanes[slot] >= epoch.time) return kAllLanes;
  const Counted<LaneTimes>& per_lane = node->per_lane[slot];
  if (!per_lane || per_lane->latest < epoch.time) return 0;
  Mask lanes = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    lanes |= Mask{per_lane->lane[lane] >= epoch.time} << lane;
  }
  return lanes;
}

void ClockTree::Raise(Epoch epoch, Mask lanes) {
  if (!(lanes & ~Lanes(epoch))) return;
  if (!root_) Mutable(root_, std::max<int>(std::bit_width(epoch.actor) - 1, 0) / kFanBits);
  while (!Covers(epoch.actor)) Grow();
  Node* node = &Mutable(root_, root_->level);
  for (int level = node->level; level > 0; --level) {
    node = &Mutable(node->child[Slot(epoch.actor, level)], level - 1);
  }
  int slot = Slot(epoch.actor, 0);
  if (lanes == kAllLanes) {
    node->all_lanes[slot] = epoch.time;
    if (node->per_lane[slot] && node->per_lane[slot]->latest <= epoch.time)
      node->per_lane[slot] = {};
    return;
  }
  LaneTimes& per_lane = node->per_lane[slot].Mutable();
  for (int lane : sim::Lanes(lanes))
    per_lane.lane[lane] = std::max(per_lane.lane[lane], epoch.time);
  per_lane.latest = std::max(per_lane.latest, epoch.time);
}

void ClockTree::Grow() {
  Counted<Node> child = std::move(root_);
  const int level = child->level + 1;
  Mutable(root_, level).child[0] = std::move(child);
}

bool ClockTree::ContainsTree(const ClockTree& other) const {
  const int top = other.root_->level;
  if (!root_ || root_->level < top) return false;
  Counted<Node>* node = &root_;
  while (*node && (*node)->level > top) node = &(*node)->child[0];
  return !HasNewer(other.root_, *node, top);
}

void ClockTree::JoinTrees(const ClockTree& other) {
  if (!root_) {
    *this = other;
    return;
  }
  const int top = other.root_->level;
  if (root_->level > top && ContainsTree(other)) return;
  while (root_->level < top) Grow();
  Counted<Node>* node = &root_;
  for (int level = root_->level; level > top; --level) node = &Mutable(*node, level).child[0];
  JoinNodes(*node, other.root_, top);
}

inline bool ClockTree::HasNewer(const Node& a, const Node& b, int slot) {
  if (a.all_lanes[slot] > b.all_lanes[slot]) return true;
  const Counted<LaneTimes>&mine = a.per_lane[slot], &theirs = b.per_lane[slot];
  if (!mine || mine == theirs || mine->latest <= b.all_lanes[slot]) return false;
  if (!theirs || mine->latest > theirs->latest) return true;
  int later = 0;
  for (int i = 0; i < kWarpSize; ++i) later |= mine->lane[i] > theirs->lane[i];
  return later;
}

bool ClockTree::HasNewer(Counted<Node>& a, Counted<Node>& b, int level) {
  if (!a || a == b) return false;
  if (!b) return true;
  if (a->lineage == b->lineage) return a->generation > b->generation;
  if (b->contains.Find(a->version) || a->contained_in.Find(b->version)) return false;
  for (int i = 0; i < kFan; ++i) {
    if (level > 0 ? a->child[i] != b->child[i] && HasNewer(a->child[i], b->child[i], level - 1)
                  : HasNewer(*a, *b, i)) {
      return true;
    }
  }
  if (a->child == b->child && a->all_lanes == b->all_lanes && a->per_lane == b->per_lane) {
    a.owners() < b.owners() ? a = b : b = a;
    return false;
  }
  b->contains.Add(VersionOf(*a));
  a->contained_in.Add(VersionOf(*b));
  return false;
}

// Where `from` contains `into`, the result is `from`'s own node. Clocks that are joined thus come
// to share their trees, and later joins end at the first equal pointer.
int ClockTree::JoinNodes(Counted<Node>& into, Counted<Node>& from, int level) {
  if (!from || into == from) return 0;
  if (into && from->joined && from->joined_with == into->version) {
    into = from->joined;
    return 1;
  }
  if (!HasNewer(into, from, level)) {
    into = from;
    return 0;
  }
  if (!HasNewer(from, into, level)) return 0;
  // Only a node that stays as it is, because others share it, can come to the same join again.
  const bool may_recur = level > 0 && !into.unique() && !from->is_joined;
  const uint64_t version = may_recur ? VersionOf(*into) : 0;
  Node& node = Mutable(into, level);
  int merged = 1;
  for (int i = 0; i < kFan; ++i) {
    if (level > 0) {
      merged += JoinNodes(node.child[i], from->child[i], level - 1);
    } else if (!HasNewer(node, *from, i)) {
      node.all_lanes[i] = from->all_lanes[i];
      node.per_lane[i] = from->per_lane[i];
    } else if (HasNewer(*from, node, i)) {
      node.all_lanes[i] = std::max(node.all_lanes[i], from->all_lanes[i]);
      if (!from->per_lane[i]) continue;
      const LaneTimes& theirs = *from->per_lane[i];
      LaneTimes& mine = node.per_lane[i].Mutable();
      for (int j = 0; j < kWarpSize; ++j) mine.lane[j] = std::max(mine.lane[j], theirs.lane[j]);
      mine.latest = std::max(mine.latest, theirs.latest);
    }
  }
  if (may_recur && merged >= kCostlyJoin) {
    node.is_joined = true;
    from->joined = into;
    from->joined_with = version;
  }
  return merged;
}

}  // namespace sim::race
