#include "schedule/distributor.h"

#include <algorithm>

#include "program/kernel.h"

namespace sim {

void WorkDistributor::Resources::Add(const Resources& other, int times) {
  ctas += other.ctas * times;
  threads += other.threads * times;
  shared += other.shared * times;
  registers += other.registers * times;
}

// Registers count only if the kernel names their number.
WorkDistributor::Resources WorkDistributor::NeedsOf(const Launch& launch) {
  const uint32_t threads = AlignUp(launch.block.Count(), kWarpSize);
  const uint32_t registers = std::max(launch.kernel->attributes().max_registers, 1u) * threads;
  return {1, threads, std::max(launch.occupied_shared(), 1u),
          std::min(registers, launch.gpu.registers_per_sm)};
}

uint32_t WorkDistributor::Room(const GpuModel& model, const Resources& used,
                               const Resources& needs) {
  auto times = [](uint32_t all, uint32_t taken, uint32_t each) {
    return (all - std::min(all, taken)) / each;
  };
  return std::min({times(model.ctas_per_sm, used.ctas, needs.ctas),
                   times(model.threads_per_sm, used.threads, needs.threads),
                   times(model.shared_per_sm, used.shared, needs.shared),
                   times(model.registers_per_sm, used.registers, needs.registers)});
}

bool WorkDistributor::HasRoom(const Launch& launch, uint64_t ctas) const {
  if (launch.work) return true;
  const Gpu& gpu = gpus_[launch.device];
  if (const uint32_t limit = machine_.config.resident_ctas) return gpu.ctas + ctas <= limit;
  const Resources needs = NeedsOf(launch);
  uint64_t room = 0;
  for (uint32_t i = 0; i < launch.gpu.sm_count && room < ctas; ++i) {
    room += Room(launch.gpu, gpu.sms[(gpu.next_sm + i) % launch.gpu.sm_count], needs);
  }
  return room >= ctas;
}

uint64_t WorkDistributor::Capacity(const Launch& launch) const {
  if (launch.work) return UINT64_MAX;
  if (const uint32_t limit = machine_.config.resident_ctas) return limit;
  return uint64_t{launch.gpu.sm_count} * Room(launch.gpu, {}, NeedsOf(launch));
}

// Like hardware, it spreads CTAs: each goes to the SM with the fewest, among those with room.
uint32_t WorkDistributor::Place(const Launch& launch) {
  Gpu& gpu = gpus_[launch.device];
  const Resources needs = NeedsOf(launch);
  uint32_t best = 0, fewest = UINT32_MAX;
  for (uint32_t i = 0; i < launch.gpu.sm_count && fewest; ++i) {
    const uint32_t sm = (gpu.next_sm + i) % launch.gpu.sm_count;
    if (gpu.sms[sm].ctas >= fewest) continue;
    if (!machine_.config.resident_ctas && !Room(launch.gpu, gpu.sms[sm], needs)) continue;
    best = sm;
    fewest = gpu.sms[sm].ctas;
  }
  gpu.sms[best].Add(needs, 1);
  ++gpu.ctas;
  gpu.next_sm = best + 1;
  return best;
}

void WorkDistributor::Vacate(const Launch& launch, uint32_t sm) {
  gpus_[launch.device].sms[sm].Add(NeedsOf(launch), -1);
  --gpus_[launch.device].ctas;
}

void WorkDistributor::Refresh() {
  auto it = machine_.launches.end();
  while (it != machine_.launches.begin() && Ended((*std::prev(it))->id)) --it;
  for (; it != machine_.launches.end(); ++it) {
    Launch& launch = **it;
    Queued queued{it};
    for (uint64_t id : launch.predecessors) {
      if (Ended(id)) continue;
      queued_.at(id).successors.push_back(&launch);
      ++queued.unended;
    }
    if (!queued.unended) unblocked_.push_back(&launch);
    queued_.emplace(launch.id, std::move(queued));
    std::vector<Resources>& sms = gpus_[launch.device].sms;
    sms.resize(std::max<size_t>(sms.size(), launch.gpu.sm_count));
  }
}

bool WorkDistributor::MayBegin(const Launch& launch) const {
  if (Ended(launch.primary)) return true;
  const Launch& primary = **queued_.at(launch.primary).position;
  return primary.unstarted.empty() && !primary.unreleased;
}

std::vector<Launch*> WorkDistributor::BeginReady() {
  std::vector<Launch*> begun;
  std::erase_if(unblocked_, [&](Launch* launch) {
    if (MayBegin(*launch)) begun.push_back(launch);
    return !begun.empty() && begun.back() == launch;
  });
  for (Launch* launch : begun) {
    launch->begun = true;
    launch->primary_running = !Ended(launch->primary);
    running_.push_back(launch);
    machine_.observers.Notify(&Observer::OnLaunchBegin, *launch);
  }
  return begun;
}

// A cooperative launch takes the room for all of its CTAs when the first starts.
bool WorkDistributor::MayStart(const Launch& launch) {
  if (launch.unstarted.empty()) return false;
  if (!launch.cooperative) return HasRoom(launch, launch.cluster.Count());
  return !queued_.at(launch.id).reserved.empty() || HasRoom(launch, launch.grid.Count());
}

Cluster& WorkDistributor::Start(Launch& launch, uint32_t index) {
  machine_.CheckMemoryLimit(resident_bytes_ += launch.cluster_bytes(), "the resident blocks");
  std::vector<uint32_t>& sms = queued_.at(launch.id).reserved;
  if (sms.empty()) {
    sms.resize((launch.cooperative ? launch.grid : launch.cluster).Count());
    for (uint32_t& sm : sms) sm = Place(launch);
  }
  const size_t count = launch.cluster.Count();
  Cluster& cluster = machine_.clusters.emplace_back(launch, index, std::span(sms).last(count));
  sms.resize(sms.size() - count);
  positions_[&cluster] = std::prev(machine_.clusters.end());
  ++launch.resident;
  for (auto& cta : cluster.ctas) {
    resident_warps_ += cta->warps.size();
    machine_.observers.Notify(&Observer::OnCtaStart, *cta);
  }
  return cluster;
}

void WorkDistributor::Retire(Cluster& cluster) {
  Launch& launch = cluster.launch;
  for (auto& cta : cluster.ctas) {
    machine_.observers.Notify(&Observer::OnCtaRetire, *cta);
    resident_warps_ -= cta->warps.size();
    Vacate(launch, cta->sm);
  }
  resident_bytes_ -= launch.cluster_bytes();
  --launch.resident;
  ++retired_;
  machine_.clusters.erase(positions_.extract(&cluster).mapped());
}

void WorkDistributor::End(Launch& launch) {
  machine_.observers.Notify(&Observer::OnLaunchEnd, launch);
  const Queued queued = std::move(queued_.extract(launch.id).mapped());
  for (uint32_t sm : queued.reserved) Vacate(launch, sm);  // Those of cancelled clusters.
  for (Launch* successor : queued.successors) {
    if (--queued_.at(successor->id).unended == 0) unblocked_.push_back(successor);
  }
  std::erase(running_, &launch);
  for (Launch* dependent : running_) {
    if (dependent->primary != launch.id) continue;
    dependent->primary_running = false;
    for (Cluster& cluster : machine_.clusters) {
      if (&cluster.launch != dependent) continue;
      for (auto& cta : cluster.ctas) cta->Wake(&dependent->primary_running);
    }
  }
  machine_.launches.erase(queued.position);
}

void WorkDistributor::Clear() {
  machine_.clusters.clear();
  machine_.launches.clear();
  gpus_.assign(gpus_.size(), {});
  queued_.clear();
  unblocked_.clear();
  running_.clear();
  positions_.clear();
  resident_bytes_ = resident_warps_ = 0;
}

bool WorkDistributor::Settled() {
  return std::ranges::none_of(unblocked_, [&](Launch* launch) { return MayBegin(*launch); }) &&
         std::ranges::none_of(running_, [&](Launch* l) { return MayStart(*l) || MayEnd(*l); }) &&
         std::ranges::all_of(machine_.clusters, [](const Cluster& cluster) {
           return cluster.async.empty() && !cluster.exited();
         });
}

}  // namespace sim
