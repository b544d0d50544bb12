// Launches and CTAs as the detector remembers them, and the scopes that contain them (ISA 8.5).
#pragma once

#include <algorithm>

#include "analysis/race/clocks/clock.h"
#include "analysis/race/clocks/code_facts.h"

namespace sim::race {

// These two outlive the real launch and CTA, for as long as an access of theirs is remembered.
struct Grid {
  CodeFacts& facts;
  int device;
  Dim3 block;
  uint64_t number;  // Counts launches in the order of their starts.
  Epoch end;
  Clock start;  // What precedes every thread.
  bool dependent = false;
  bool has_clusters = false;
  bool overlapped = false;  // Some other launch is in no order with it.
};
struct Block {
  Counted<Grid> grid;
  Dim3 id;
  uint64_t cluster;
  bool retired = false;
};

// Some launches, of which it can tell whether all ended before another began.
class LaunchSet {
 public:
  void Add(const Counted<Grid>& grid) {
    if (grid == last_) return;
    in_order_ = EndedBefore(*grid);
    last_ = grid;
  }
  // It may be false though they did, if they were in no order among themselves.
  bool EndedBefore(const Grid& grid) const {
    return in_order_ && (!last_ || grid.start.Has(last_->end));
  }

 private:
  Counted<Grid> last_;
  bool in_order_ = true;
};

// The narrowest scope that contains both.
inline Scope Distance(const Block& a, const Block& b) {
  if (&a == &b) return Scope::kCta;
  if (a.grid == b.grid && a.cluster == b.cluster) return Scope::kCluster;
  return a.grid->device == b.grid->device ? Scope::kGpu : Scope::kSys;
}

constexpr Scope kScopes[] = {Scope::kCta, Scope::kCluster, Scope::kGpu, Scope::kSys};

constexpr std::string_view ScopeName(Scope scope) {
  constexpr std::string_view kNames[] = {"weak", ".cta", ".cluster", ".gpu", ".sys"};
  return kNames[static_cast<int>(scope)];
}

template <class T>
struct ByScope {
  std::array<T, 4> items{};
  T& operator[](Scope scope) { return items[static_cast<int>(scope) - 1]; }
  const T& operator[](Scope scope) const { return items[static_cast<int>(scope) - 1]; }
};

// A value for each of several scope instances, such as "this cluster" or "GPU 1".
//
// A release adds to each instance around its thread, up to its scope, and an acquire takes from
// each around its own. They meet in one exactly if they are morally strong (ISA 8.7).
template <class T>
class ByInstance {
 public:
  struct Instance {
    Counted<Block> block;
    Scope scope;
    T value;
    bool Contains(const Block& other) const { return Distance(*block, other) <= scope; }
  };

  explicit operator bool() const { return static_cast<bool>(all_); }
  const Instance* begin() const { return all_ ? all_->data() : nullptr; }
  const Instance* end() const { return all_ ? all_->data() + all_->size() : nullptr; }
  bool operator==(const ByInstance&) const = default;

  T& At(const Counted<Block>& block, Scope scope) {
    Vector<Instance>& all = all_.Mutable();
    for (Instance& instance : all) {
      if (instance.scope == scope && instance.Contains(*block)) return instance.value;
    }
    std::erase_if(all, Retired);
    return all.emplace_back(Instance{block, scope, {}}).value;
  }

  void Join(const ByInstance& other) {
    if (!other.all_ || all_ == other.all_) return;
    if (!all_) {
      all_ = other.all_;
      return;
    }
    for (const Instance& instance : other) {
      if (!Retired(instance)) At(instance.block, instance.scope).Join(instance.value);
    }
  }

  template <class Predicate>
  void EraseIf(Predicate erase) {
    if (std::ranges::all_of(*this, erase)) {
      all_ = {};
    } else {
      std::erase_if(all_.Mutable(), erase);
    }
  }

 private:
  // Whether the instance has no thread left. The CTAs of a cluster retire together.
  static bool Retired(const Instance& instance) {
    return instance.scope <= Scope::kCluster && instance.block->retired;
  }

  Counted<Vector<Instance>> all_;
};

}  // namespace sim::race
