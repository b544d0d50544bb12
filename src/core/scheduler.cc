#include "core/scheduler.h"

#include <algorithm>

#include "core/spin_probe.h"
#include "core/stuck.h"

namespace sim {
namespace {

constexpr uint32_t kMaxStallBits = 12;  // A stall lasts up to 2^12 rounds.
constexpr uint32_t kMaxSliceBits = 18;  // A cluster's turn lasts up to 2^18 instructions.
constexpr uint64_t kMaxTimeSkip = uint64_t{1} << 42;  // Over an hour.

// A number below 2^bits whose every magnitude is as likely as another.
uint32_t AnyMagnitude(Random& random, uint32_t bits) {
  return random.Below(2u << random.Below(bits));
}

uint32_t& StallOf(Warp* warp) { return warp->stall; }
uint32_t& StallOf(auto& item) { return item.stall; }

}  // namespace

// Each seed has its own temper, from one that keeps all in step to one that often stalls a party
// until the others can go no further.
Scheduler::Scheduler(Machine& machine, void (*poll)())
    : machine_(machine),
      random_(machine.random),
      poll_(poll),
      gpus_(machine.config.devices),
      gpu_stall_odds_(2u << random_.Below(5)),
      slot_stall_odds_(2u << random_.Below(6)),
      warp_stall_odds_(2u << random_.Below(8)),
      quantum_bits_(4 + random_.Below(7)),
      first_step_(machine.steps),
      quiet_since_(machine.steps) {
  for (size_t i = 0; i < gpus_.size(); ++i) gpus_[i].device = i;
}

// Gives a turn to each item that is not stalled, starting anywhere and going either way.
template <class Item, class Turn>
Scheduler::Progress Scheduler::Round(std::vector<Item>& items, uint32_t stall_odds, Turn turn) {
  const uint32_t count = items.size(), pick = random_.Below(2 * count);
  const uint32_t stride = pick < count ? 1 : count - 1;
  Progress progress = kIdle;
  uint32_t shortest_stall = UINT32_MAX;
  turns_ += count;
  for (uint32_t done = 0, i = pick; done < count; ++done, i += stride) {
    if (i >= count) i -= count;
    uint32_t& stall = StallOf(items[i]);
    if (stall) {
      shortest_stall = std::min(shortest_stall, --stall);
      continue;
    }
    const Progress result = turn(items[i]);
    progress = std::max(progress, result);
    if (result == kRan && !random_.Below(stall_odds)) stall += AnyMagnitude(random_, kMaxStallBits);
  }
  if (progress != kIdle || shortest_stall == UINT32_MAX) return progress;
  for (Item& item : items) StallOf(item) -= std::min(StallOf(item), shortest_stall);
  return kHeldBack;
}

Scheduler::Progress Scheduler::RunWarp(Warp& warp) {
  // An occasional wake serves the loop that gives up after some number of polls.
  if (warp.dozing() && (warp.WatchedValueChanged() || !random_.Below(256))) warp.WakeDozing();
  if (!warp.ready()) return kIdle;
  const uint64_t before = machine_.steps;
  warp.Run(1 + random_.Below(1u << quantum_bits_));
  warp.cta.cluster.async.Advance(machine_.steps - before);
  return kRan;
}

Scheduler::Progress Scheduler::RunSlot(Launch& launch, Slot& slot) {
  Progress progress = kIdle;
  if (!slot.cluster) {
    if (launch.unstarted.empty()) return kIdle;
    Start(launch, slot);
  }
  AsyncQueue& async = slot.cluster->async;
  const uint64_t end = machine_.steps + 1 + AnyMagnitude(random_, kMaxSliceBits);
  while (machine_.steps < end) {
    CheckLimits();
    Progress round =
        Round(slot.warps, warp_stall_odds_, [&](Warp* warp) { return RunWarp(*warp); });
    if (round == kIdle && async.empty()) break;
    if (round != kRan && !random_.Below(8)) return std::max(progress, kHeldBack);
    if (round != kRan && !async.empty()) {
      async.CompleteNext();
      round = kRan;
    }
    progress = std::max(progress, round);
  }
  if (async.empty() && slot.cluster->exited()) Retire(slot);
  return slot.cluster ? progress : kRan;
}

Scheduler::Progress Scheduler::RunGpu(Gpu& gpu) {
  auto& stream = machine_.streams[gpu.device];
  if (stream.empty()) return kIdle;
  Launch& launch = *stream.front();
  if (!gpu.launch) {
    Begin(gpu, launch);
    return kRan;
  }
  const Progress progress =
      Round(gpu.slots, slot_stall_odds_, [&](Slot& slot) { return RunSlot(launch, slot); });
  if (launch.unstarted.empty()) std::erase_if(gpu.slots, [](Slot& slot) { return !slot.cluster; });
  if (!gpu.slots.empty()) return progress;
  if (machine_.observer) machine_.observer->OnLaunchEnd(launch);
  gpu.launch = nullptr;
  stream.pop_front();
  return kRan;
}

void Scheduler::Run() {
  while (!std::ranges::all_of(machine_.streams, [](auto& stream) { return stream.empty(); })) {
    if (Round(gpus_, gpu_stall_odds_, [&](Gpu& gpu) { return RunGpu(gpu); }) == kIdle) WakeDozing();
    LookForSpin();
  }
}

void Scheduler::Begin(Gpu& gpu, Launch& launch) {
  gpu.launch = &launch;
  gpu.slots.resize(launch.capacity);
  for (uint32_t i = 0; i < launch.capacity; ++i) gpu.slots[i].index = i;
  if (machine_.observer) machine_.observer->OnLaunchBegin(launch);
}

void Scheduler::Start(Launch& launch, Slot& slot) {
  machine_.CheckMemoryLimit(resident_bytes_ += launch.cluster_bytes(), "the resident blocks");
  slot.cluster = std::make_unique<Cluster>(launch, launch.TakeUnstarted(), slot.index);
  for (auto& cta : slot.cluster->ctas) {
    if (machine_.observer) machine_.observer->OnCtaStart(*cta);
    // The CTAs of a cluster need not start together.
    const uint32_t delay = random_.Below(4) ? 0 : AnyMagnitude(random_, kMaxStallBits);
    for (auto& warp : cta->warps) {
      warp->stall = delay + (random_.Below(warp_stall_odds_) ? 0 : AnyMagnitude(random_, 8));
      slot.warps.push_back(warp.get());
    }
  }
  resident_warps_ += slot.warps.size();
}

void Scheduler::Retire(Slot& slot) {
  if (machine_.observer) {
    for (auto& cta : slot.cluster->ctas) machine_.observer->OnCtaRetire(*cta);
  }
  resident_bytes_ -= slot.cluster->launch.cluster_bytes();
  resident_warps_ -= slot.warps.size();
  slot.warps.clear();
  slot.cluster.reset();
  quiet_since_ = machine_.steps + turns_;
  idle_rounds_ = probes_ = time_skip_ = 0;
}

std::vector<Warp*> Scheduler::LiveWarps() const {
  std::vector<Warp*> warps;
  for (const Gpu& gpu : gpus_) {
    for (const Slot& slot : gpu.slots) {
      std::ranges::copy_if(slot.warps, std::back_inserter(warps), &Warp::live);
    }
  }
  return warps;
}

bool Scheduler::OnlyWarpsCanProgress() const {
  return std::ranges::all_of(gpus_, [&](const Gpu& gpu) {
    if (!gpu.launch) return machine_.streams[gpu.device].empty();
    return std::ranges::all_of(gpu.slots, [](const Slot& slot) {
      return slot.cluster && slot.cluster->async.empty() && !slot.cluster->exited();
    });
  });
}

void Scheduler::WakeDozing() {
  const std::vector<Warp*> warps = LiveWarps();
  if (std::ranges::none_of(warps, &Warp::dozing)) FailDeadlocked(warps, {});
  for (Warp* warp : warps) warp->WakeDozing();
  // Time passes ever faster while everything waits, so that a time-out is reached.
  machine_.idle_ns += std::min<uint64_t>(++idle_rounds_, 1 << 14);
}

// Probes come at doubling intervals while no cluster ends, so they take a fixed share of the time.
void Scheduler::LookForSpin() {
  const uint64_t window = uint64_t{64} << std::min(probes_, 24u);
  if (machine_.steps + turns_ - quiet_since_ < 32 * window * (resident_warps_ + 4)) return;
  if (!OnlyWarpsCanProgress()) return;
  const std::vector<Warp*> warps = LiveWarps();
  SpinProbe probe(machine_, warps, window, [this] { CheckLimits(); });
  const SpinProbe::Verdict verdict = probe.Run();
  if (verdict == SpinProbe::kMayProgress) {
    ++probes_;
  } else if (verdict == SpinProbe::kWaitsForClock && time_skip_ < kMaxTimeSkip) {
    time_skip_ = std::max<uint64_t>(2 * time_skip_, 1 << 20);
    machine_.idle_ns += time_skip_;
  } else {
    FailDeadlocked(warps, probe.Spins());
  }
}

void Scheduler::CheckLimits() {
  if (machine_.steps - first_step_ > machine_.config.max_steps)
    FailStepLimit(machine_, LiveWarps());
  if (++checks_ % 16 || std::chrono::steady_clock::now() < next_poll_) return;
  poll_();
  next_poll_ = std::chrono::steady_clock::now() + std::chrono::milliseconds(50);
}

}  // namespace sim
