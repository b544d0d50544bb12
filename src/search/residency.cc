#include "search/residency.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace sim::search {

Grid* Grids::Find(uint64_t id) {
  const auto found = numbers_.find(id);
  return found == numbers_.end() ? nullptr : &grids_[found->second];
}

void Grids::Add(const Launch& launch, const WorkDistributor& distributor) {
  auto known = code_.find(launch.kernel.get());
  if (known == code_.end())
    known = code_.emplace(launch.kernel.get(), Code{KernelFacts(*launch.kernel)}).first;
  auto& [facts, elected] = known->second;
  if (facts.elects && !elected) elected.emplace(facts);
  has_seq_cst_fence_ |= facts.has_seq_cst_fence;
  if (facts.placement_register) {
    tree_.gaps.insert(Str(launch.kernel->name(), " reads ", facts.placement_register,
                          ", and the values that a GPU may give it are not searched"));
  }
  const size_t number = numbers_[launch.id] = grids_.size();
  const bool shares_sms = launch.machine.config.resident_ctas ||
                          2 * launch.occupied_shared() <= launch.gpu.shared_per_sm;
  Grid& grid = grids_.emplace_back(
      Grid{(number + 1) << Grid::kNameShift, facts, elected ? &*elected : nullptr, launch.id,
           launch.device, launch.work ? 0 : launch.grid.Count(), distributor.Capacity(launch),
           launch.gpu.sm_count, launch.cooperative, shares_sms});
  grid.follows.resize(number - first_);
  auto inherit = [&](uint64_t id, bool has_ended) {
    const auto earlier = numbers_.find(id);
    if (earlier == numbers_.end() || earlier->second < first_) return;
    const std::vector<bool>& theirs = grids_[earlier->second].follows;
    for (size_t i = 0; i < theirs.size(); ++i) grid.follows[i] = grid.follows[i] || theirs[i];
    if (has_ended) grid.follows[earlier->second - first_] = true;
  };
  for (uint64_t id : launch.predecessors) inherit(id, true);
  inherit(launch.primary, false);
  const auto end = std::ranges::find_if(chain_ends_, [&](size_t last) {
    return grids_[last].device == grid.device && grid.follows[last - first_];
  });
  grid.chain = end - chain_ends_.begin();
  end == chain_ends_.end() ? chain_ends_.push_back(number) : void(*end = number);
}

// Whether the two can be on one GPU at once. A grid overlaps itself.
bool Grids::Overlap(size_t a, size_t b) const {
  if (a > b) std::swap(a, b);
  return a == b || (grids_[a].device == grids_[b].device && !grids_[b].follows[a - first_]);
}

// At most one grid of each chain is resident at a time. CTAs of any mix fit if they number no more
// than would fit of the largest.
void Grids::CheckCapacity(size_t number) {
  Grid& grid = grids_[number];
  std::vector<uint64_t> largest(chain_ends_.size());
  uint64_t capacity = UINT64_MAX, allocating = 0;
  bool shares_tmem = false;
  for (size_t i = first_; i < grids_.size(); ++i) {
    if (!Overlap(i, number)) continue;
    const Grid& other = grids_[i];
    largest[other.chain] = std::max(largest[other.chain], other.ctas);
    capacity = std::min(capacity, other.capacity);
    allocating += other.facts.allocates_tmem * other.ctas;
    shares_tmem |= other.facts.allocates_tmem && other.shares_sms;
  }
  const uint64_t ctas = std::reduce(largest.begin(), largest.end());
  grid.oversubscribed |= ctas > capacity;
  if (shares_tmem && std::min(ctas, allocating) > 1 && ctas > grid.sm_count) {
    tree_.gaps.insert(
        "CTAs that use tensor memory may share an SM, and placements are not searched");
  }
}

void Grids::AddNewLaunches(const Machine& machine, const WorkDistributor& distributor) {
  const size_t known = grids_.size();
  const bool assumed_no_fence = known > first_ && !has_seq_cst_fence_;
  for (const auto& launch : machine.launches) {
    if (!Find(launch->id)) Add(*launch, distributor);
  }
  if (known == grids_.size()) return;
  if (assumed_no_fence && has_seq_cst_fence_) tree_.Withdraw(kNoLaterFence);
  for (size_t i = first_; i < grids_.size(); ++i) CheckCapacity(i);
  // Grids that overlap, directly or through others, take room from one another.
  std::vector<bool> grouped(grids_.size());
  for (size_t i = first_; i < grids_.size(); ++i) {
    if (grouped[i]) continue;
    grouped[i] = true;
    std::vector<size_t> group{i};
    bool oversubscribed = false, starts_are_steps = false;
    for (size_t at = 0; at < group.size(); ++at) {
      const Grid& grid = grids_[group[at]];
      oversubscribed |= grid.oversubscribed;
      starts_are_steps |= grid.facts.cancels_clusters ||
                          tree_.IsWithdrawn(kStartsCommute, grid.name) ||
                          (grid.oversubscribed && !tree_.Assumes(kStartsCommute));
      for (size_t other = i + 1; other < grids_.size(); ++other) {
        if (grouped[other] || !Overlap(other, group[at])) continue;
        grouped[other] = true;
        group.push_back(other);
      }
    }
    for (size_t member : group) {
      Grid& grid = grids_[member];
      grid.oversubscribed = oversubscribed;
      if (!grid.begun) grid.starts_are_steps = starts_are_steps;
      // Since this grid began, the host has queued another that competes with it.
      if (starts_are_steps && !grid.starts_are_steps) tree_.Withdraw(kStartsCommute, grid.name);
    }
  }
  for (size_t i = first_; i < grids_.size(); ++i) {
    if (grids_[i].interacts) trace_.interacting.insert(grids_[i].name);
  }
}

void Grids::CheckInteractions() {
  for (Name cluster : std::exchange(trace_.interacting, {})) {
    Grid& grid = Named(cluster);
    grid.interacts = true;
    if (grid.oversubscribed && !grid.starts_are_steps) tree_.Withdraw(kStartsCommute, grid.name);
  }
}

void Grids::OnIdle() {
  Trace::Union all;
  all.Add(trace_, before_all_);
  for (; first_ < grids_.size(); ++first_) all.Add(trace_, grids_[first_].end.Get());
  before_all_ = all.Get();
  chain_ends_.clear();
  has_seq_cst_fence_ = false;
}

}  // namespace sim::search
