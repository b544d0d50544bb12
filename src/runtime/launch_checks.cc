#include "runtime/launch_checks.h"

#include <algorithm>
#include <numeric>

#include "program/kernel.h"

namespace sim {
namespace {

constexpr uint64_t kMaxCtas = 1 << 22;
constexpr uint32_t kMaxClusterSize = 16;

template <class... Parts>
void Require(const Launch& launch, bool condition, const Parts&... parts) {
  if (!condition) Reject("invalid-launch", Str(launch.kernel->name(), ": ", parts...));
}

bool Within(Dim3 dim, Dim3 limit) {
  return dim.x - 1 < limit.x && dim.y - 1 < limit.y && dim.z - 1 < limit.z;
}

void CheckShape(const Launch& l) {
  const ptx::Attributes& needs = l.kernel->attributes();
  Require(l, Within(l.block, {1024, 1024, 64}) && l.block.Count() <= 1024,
          "a block must have 1 to 1024 threads, at most 64 along z, got ", l.block);
  Require(l, Within(l.grid, {kMaxCtas, 65535, 65535}) && l.grid.Count() <= kMaxCtas,
          "a grid must have 1 to ", kMaxCtas, " blocks, at most 65535 along y and z, got ", l.grid);
  const uint32_t cluster_limit = l.kernel->module->sm < 90 ? 1
                                 : needs.max_cluster_size  ? needs.max_cluster_size
                                                           : kMaxClusterSize;
  Require(l,
          Within(l.cluster, {kMaxClusterSize, kMaxClusterSize, kMaxClusterSize}) &&
              l.cluster.Count() <= std::min(cluster_limit, kMaxClusterSize),
          "a cluster must have 1 to ", cluster_limit, " blocks, got ", l.cluster);
  Require(l, l.clusters().Count() * l.cluster.Count() == l.grid.Count(), "the grid ", l.grid,
          " is not a multiple of the cluster ", l.cluster);
  Require(l, l.block == needs.required_block.value_or(l.block), "the kernel requires the block ",
          needs.required_block.value_or(l.block), ", got ", l.block);
  Require(l, !needs.max_threads || l.block.Count() <= needs.max_threads, "the kernel allows ",
          needs.max_threads, " threads in a block, got ", l.block);
  Require(l, l.cluster == needs.required_cluster.value_or(l.cluster),
          "the kernel requires the cluster ", needs.required_cluster.value_or(l.cluster), ", got ",
          l.cluster);
  Require(l, l.explicit_cluster || !needs.explicit_cluster, "the kernel needs a cluster size");
  const uint64_t shared =
      uint64_t{l.kernel->dynamic_shared_start} + l.dynamic_shared - kSharedStart;
  Require(l, shared <= l.gpu.shared_per_cta, "a block may have ", l.gpu.shared_per_cta,
          " bytes of shared memory on sm_", l.kernel->module->sm, ", got ", shared);
}

uint32_t ResidentCtas(const Launch& launch) {
  if (launch.machine.config.resident_ctas) return launch.machine.config.resident_ctas;
  return launch.gpu.sm_count * CtasPerSm(launch.gpu, launch.block.Count(),
                                         launch.kernel->attributes().max_registers,
                                         launch.occupied_shared());
}

}  // namespace

uint32_t CtasPerSm(const GpuModel& gpu, uint32_t threads, uint32_t registers, uint32_t shared) {
  threads = AlignUp(threads, kWarpSize);
  return std::min({gpu.ctas_per_sm, gpu.threads_per_sm / threads,
                   gpu.shared_per_sm / std::max(shared, 1u),
                   std::max(gpu.registers_per_sm / (std::max(registers, 1u) * threads), 1u)});
}

std::unique_ptr<Launch> MakeLaunch(Machine& machine, std::shared_ptr<const Kernel> kernel,
                                   const LaunchConfig& config) {
  auto launch = std::make_unique<Launch>(machine, kernel, config);
  Launch& l = *launch;
  if (machine.config.sm_count) l.gpu.sm_count = machine.config.sm_count;
  if (!l.explicit_cluster && kernel->attributes().required_cluster) {
    l.cluster = *kernel->attributes().required_cluster;
    l.explicit_cluster = true;
  }
  CheckShape(l);
  const uint32_t resident = ResidentCtas(l);
  l.capacity = std::min(resident / l.cluster.Count(), l.clusters().Count());
  Require(l, l.capacity > 0, "a cluster of ", l.cluster.Count(), " blocks does not fit where only ",
          resident, " can be resident");
  Require(l, !l.cooperative || l.capacity == l.clusters().Count(), "a cooperative launch of ",
          l.grid.Count(), " blocks is too large: only ", resident, " can be resident");
  machine.CheckMemoryLimit(l.cluster_bytes(), "one cluster");
  l.unstarted.resize(l.clusters().Count());
  std::iota(l.unstarted.begin(), l.unstarted.end(), 0);
  return launch;
}

}  // namespace sim
