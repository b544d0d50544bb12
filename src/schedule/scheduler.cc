#include "schedule/scheduler.h"

#include <algorithm>

#include "schedule/spin_probe.h"
#include "schedule/stuck.h"

namespace sim {
namespace {

// A stall is short, or lasts this many rounds, which is usually until nothing else can run.
constexpr uint32_t kLongStall = 4096;
constexpr uint32_t kMaxSliceBits = 18;  // A cluster's turn lasts up to 2^18 instructions.
constexpr uint32_t kPollSteps = 16;     // Enough to go round a wait loop twice.
constexpr uint64_t kMaxTimeSkip = uint64_t{1} << 42;  // Over an hour.

// A number below 2^bits whose every magnitude is as likely as another.
uint32_t AnyMagnitude(Random& random, uint32_t bits) {
  return random.Below(2u << random.Below(bits));
}

uint32_t& StallOf(Warp* warp) { return warp->stall; }
uint32_t& StallOf(auto& item) { return item.stall; }

}  // namespace

// Seed 0 keeps warps in step, much as hardware does. Every other has its own temper, up to one that
// often stalls a party until the others can go no further.
Scheduler::Scheduler(Machine& machine, Random& random, void (*poll)())
    : machine_(machine),
      random_(random),
      poll_(poll),
      gpus_(machine.config.devices),
      in_step_(machine.config.seed == 0),
      gpu_stalls_{2u << random_.Below(5), 6},
      slot_stalls_{2u << random_.Below(6), 2},
      warp_stalls_{2u << random_.Below(8), 8},
      quantum_bits_(4 + random_.Below(7)),
      first_step_(machine.steps),
      quiet_since_(machine.steps) {
  for (size_t i = 0; i < gpus_.size(); ++i) gpus_[i].device = i;
}

uint32_t Scheduler::Draw(Stalls stalls) {
  if (in_step_ || random_.Below(stalls.odds)) return 0;
  return random_.Below(2) ? kLongStall : AnyMagnitude(random_, stalls.bits);
}

// Gives a turn to each item that is not stalled, starting anywhere and going either way.
template <class Item, class Turn>
Scheduler::Progress Scheduler::Round(std::vector<Item>& items, Stalls stalls, Turn turn) {
  const uint32_t count = items.size(), pick = in_step_ ? 0 : random_.Below(2 * count);
  const uint32_t stride = pick < count ? 1 : count - 1;
  Progress progress = kIdle;
  bool skipped = false;
  turns_ += count;
  for (uint32_t done = 0, i = pick; done < count; ++done, i += stride) {
    if (i >= count) i -= count;
    uint32_t& stall = StallOf(items[i]);
    if (stall) {
      --stall;
      skipped = true;
      continue;
    }
    const Progress result = turn(items[i]);
    progress = std::max(progress, result);
    if (result == kRan) stall += Draw(stalls);
  }
  if (progress == kRan || !skipped) return progress;
  // Ending half of the stalls, and not just one, keeps the number of idle rounds small.
  for (Item& item : items) {
    if (StallOf(item) && random_.Below(2)) StallOf(item) = 0;
  }
  return kHeldBack;
}

Scheduler::Progress Scheduler::RunWarp(Warp& warp) {
  const bool dozed = warp.dozing();
  if (dozed && warp.WatchedValueChanged()) warp.WakeDozing();
  if (!warp.ready()) return kIdle;
  const uint64_t before = machine_.steps;
  // Warps that leave a barrier together stay close at first. Longer turns are faster.
  const uint32_t extra = in_step_ ? std::min<uint64_t>(warp.steps_since_wait() / 2, 255)
                                  : random_.Below(1u << quantum_bits_);
  warp.Run((dozed ? kPollSteps : 1) + extra);
  warp.cta.cluster.async.Advance(machine_.steps - before);
  // A look at a value that has changed, but not enough, is nothing to keep the others stalled for.
  return dozed && warp.dozing() && !warp.ready() ? kPolled : kRan;
}

Scheduler::Progress Scheduler::RunSlot(Launch& launch, Slot& slot) {
  Progress progress = kIdle;
  if (!slot.cluster) {
    if (launch.unstarted.empty()) return kIdle;
    Start(launch, slot);
  }
  if (slot.idle && std::ranges::none_of(slot.dozing, &Warp::WatchedValueChanged)) return kIdle;
  AsyncQueue& async = slot.cluster->async;
  const uint64_t end = machine_.steps + 1 + AnyMagnitude(random_, kMaxSliceBits);
  while (machine_.steps < end) {
    CheckLimits();
    Progress round = Round(slot.warps, warp_stalls_, [&](Warp* warp) { return RunWarp(*warp); });
    slot.idle = round == kIdle && async.empty();
    if (slot.idle) break;
    if (round != kRan && round != kPolled && !random_.Below(16)) {
      return std::max(progress, kHeldBack);
    }
    if (round != kRan && !async.empty()) {
      async.CompleteNext();
      round = kRan;
    }
    progress = std::max(progress, round);
  }
  slot.dozing.clear();
  std::ranges::copy_if(slot.warps, std::back_inserter(slot.dozing), &Warp::dozing);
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
      Round(gpu.slots, slot_stalls_, [&](Slot& slot) { return RunSlot(launch, slot); });
  if (launch.unstarted.empty()) std::erase_if(gpu.slots, [](Slot& slot) { return !slot.cluster; });
  if (progress == kIdle && OpenSlots(gpu, gpu.slots.size())) return kRan;
  if (!gpu.slots.empty()) return progress;
  machine_.observers.Notify(&Observer::OnLaunchEnd, launch);
  gpu.launch = nullptr;
  stream.pop_front();
  return kRan;
}

void Scheduler::Run() {
  while (!std::ranges::all_of(machine_.streams, [](auto& stream) { return stream.empty(); })) {
    if (Round(gpus_, gpu_stalls_, [&](Gpu& gpu) { return RunGpu(gpu); }) == kIdle) Idle();
    // A loop that gives up after some number of polls must go on while others are busy.
    if (machine_.steps - last_wake_ > 1024 * resident_warps_) WakeDozing();
    LookForSpin();
  }
}

// A few clusters at a time keep the host's caches warm. More start once these wait for them.
void Scheduler::Begin(Gpu& gpu, Launch& launch) {
  gpu.launch = &launch;
  OpenSlots(gpu, 4 << random_.Below(3));
  machine_.observers.Notify(&Observer::OnLaunchBegin, launch);
}

bool Scheduler::OpenSlots(Gpu& gpu, uint32_t count) {
  if (!gpu.launch || gpu.launch->unstarted.empty()) return false;
  count = std::min<uint32_t>(count, gpu.launch->capacity - gpu.slots.size());
  for (uint32_t i = 0; i < count; ++i) gpu.slots.push_back({uint32_t(gpu.slots.size())});
  return count > 0;
}

void Scheduler::Start(Launch& launch, Slot& slot) {
  machine_.CheckMemoryLimit(resident_bytes_ += launch.cluster_bytes(), "the resident blocks");
  slot.cluster = std::make_unique<Cluster>(launch, launch.TakeUnstarted(), slot.index);
  for (auto& cta : slot.cluster->ctas) {
    machine_.observers.Notify(&Observer::OnCtaStart, *cta);
    // The CTAs of a cluster need not start together.
    const uint32_t delay = Draw({4, warp_stalls_.bits});
    for (auto& warp : cta->warps) {
      warp->stall = delay + Draw(warp_stalls_);
      slot.warps.push_back(warp.get());
    }
  }
  resident_warps_ += slot.warps.size();
}

void Scheduler::Retire(Slot& slot) {
  for (auto& cta : slot.cluster->ctas) machine_.observers.Notify(&Observer::OnCtaRetire, *cta);
  resident_bytes_ -= slot.cluster->launch.cluster_bytes();
  resident_warps_ -= slot.warps.size();
  slot.warps.clear();
  slot.cluster.reset();
  slot.idle = false;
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
    if (!gpu.launch->unstarted.empty() && gpu.slots.size() < gpu.launch->capacity) return false;
    return std::ranges::all_of(gpu.slots, [](const Slot& slot) {
      return slot.cluster && slot.cluster->async.empty() && !slot.cluster->exited();
    });
  });
}

void Scheduler::WakeDozing() {
  for (Gpu& gpu : gpus_) {
    for (Slot& slot : gpu.slots) {
      slot.idle = false;
      for (Warp* warp : slot.warps) warp->WakeDozing();
    }
  }
  last_wake_ = machine_.steps;
}

void Scheduler::Idle() {
  const std::vector<Warp*> warps = LiveWarps();
  if (std::ranges::none_of(warps, &Warp::dozing)) FailDeadlocked(warps, {});
  WakeDozing();
  // Time passes ever faster while everything waits, so that a time-out is reached.
  machine_.idle_ns += std::min<uint64_t>(++idle_rounds_, 1 << 14);
}

// Probes come at doubling intervals while no cluster ends, so they take a fixed share of the time.
void Scheduler::LookForSpin() {
  const uint64_t window = uint64_t{64} << std::min(probes_, 24u);
  const uint64_t effort = (machine_.steps + turns_ - quiet_since_) / (resident_warps_ + 4);
  if (effort < 128 * window && idle_rounds_ < window / 8) return;
  for (Gpu& gpu : gpus_) OpenSlots(gpu, UINT32_MAX);
  if (!OnlyWarpsCanProgress()) return;
  const std::vector<Warp*> warps = LiveWarps();
  WakeDozing();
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
