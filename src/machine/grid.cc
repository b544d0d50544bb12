// A launch, and the clusters and CTAs that it starts.
#include <algorithm>
#include <utility>

#include "machine/machine.h"
#include "program/kernel.h"

namespace sim {

Launch::Launch(Machine& machine, std::shared_ptr<const Kernel> code, const LaunchConfig& config)
    : LaunchConfig(config), machine(machine), kernel(std::move(code)), id(++machine.next_id) {}

uint32_t Launch::shared_bytes() const { return kernel->dynamic_shared_start + dynamic_shared; }

uint32_t Launch::occupied_shared() const {
  return shared_bytes() - kSharedStart + gpu.reserved_shared;
}

uint64_t Launch::cluster_bytes() const {
  const uint64_t warp = sizeof(Warp) + kernel->register_bytes + kernel->local_bytes * kWarpSize;
  const uint64_t warps = AlignUp(block.Count(), kWarpSize) / kWarpSize;
  return cluster.Count() * (shared_bytes() + warps * warp);
}

uint32_t Launch::TakeUnstarted() {
  ++machine.changes;
  std::swap(unstarted[machine.Choose(Choice::kNextCluster, unstarted.size())], unstarted.back());
  const uint32_t index = unstarted.back();
  unstarted.pop_back();
  return index;
}

Cluster::Cluster(Launch& launch, uint64_t index, std::span<const uint32_t> sms)
    : launch(launch), index(index), id(launch.clusters().At(index)) {
  for (uint32_t rank = 0; rank < launch.cluster.Count(); ++rank) {
    ctas.push_back(std::make_unique<Cta>(*this, rank, sms[rank]));
  }
}

bool Cluster::exited() const { return std::ranges::all_of(ctas, &Cta::exited); }

Dim3 Launch::CtaId(Dim3 cluster_id, uint32_t rank) const {
  const Dim3 at = cluster.At(rank);
  return {cluster_id.x * cluster.x + at.x, cluster_id.y * cluster.y + at.y,
          cluster_id.z * cluster.z + at.z};
}

Cta::Cta(Cluster& cluster, uint32_t rank, uint32_t sm)
    : machine(cluster.launch.machine),
      launch(cluster.launch),
      cluster(cluster),
      rank(rank),
      id(launch.CtaId(cluster.id, rank)),
      sm(sm),
      shared(launch.shared_bytes(), kPoison) {
  ++launch.unreleased;
  for (; live_warps * kWarpSize < launch.block.Count(); ++live_warps) {
    warps.push_back(std::make_unique<Warp>(*this, live_warps));
  }
}

void Cta::Wake(const void* key) {
  for (auto& warp : warps) warp->Wake(key);
}

void Cta::ReleaseDependents() {
  if (std::exchange(released_dependents, true)) return;
  --launch.unreleased;
  ++machine.changes;
}

}  // namespace sim
