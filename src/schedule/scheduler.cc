#include "schedule/scheduler.h"

#include <algorithm>
#include <numeric>

#include "machine/backlog.h"
#include "schedule/spin_probe.h"
#include "schedule/stuck.h"
#include "schedule/time_sharing.h"

namespace sim {
namespace {

// Priorities start every cluster at once, and scan all warps at each synchronizing instruction.
constexpr uint64_t kMaxWarpsByPriority = 128;
constexpr uint64_t kMaxTimeSkip = uint64_t{1} << 42;  // Over an hour.

}  // namespace

void Scheduler::Run(std::span<const uint64_t> until, const std::function<void()>& poll) {
  const WorkerScope workers(machine_);
  distributor_.Refresh();
  first_step_ = last_unpark_ = machine_.steps;
  const std::function<void()> check_limits = [&] { CheckLimits(poll); };
  auto done = [&] {
    while (!until.empty() && distributor_.Ended(until.back()))
      until = until.first(until.size() - 1);
    return until.empty();
  };
  if (driver && !done()) driver->Run(distributor_, until, check_limits);
  if (done()) return;
  const std::unique_ptr<TimeSharing> sharing = ChooseTimeSharing(check_limits);
  waiting_ = {distributor_.retired(), machine_.steps};
  for (Progress progress = sharing->Advance(); !done(); progress = sharing->Advance()) {
    if (waiting_.retired != distributor_.retired()) {
      waiting_ = {distributor_.retired(), machine_.steps + sharing->turns()};
    }
    if (progress == kIdle) Idle();
    // A loop that gives up after some number of polls must go on while others are busy.
    if (machine_.steps - last_unpark_ > 1024 * distributor_.resident_warps()) UnparkAll();
    LookForSpin(*sharing, check_limits);
  }
}

std::unique_ptr<TimeSharing> Scheduler::ChooseTimeSharing(
    const std::function<void()>& check_limits) {
  std::vector<uint64_t> largest(machine_.config.devices);
  for (const auto& launch : machine_.launches) {
    const uint64_t warps = launch->grid.Count() * AlignUp(launch->block.Count(), 32) / kWarpSize;
    largest[launch->device] = std::max(largest[launch->device], warps);
  }
  const bool small = std::reduce(largest.begin(), largest.end()) <= kMaxWarpsByPriority;
  const auto make =
      machine_.Choose(Choice::kTimeSharing, 1 + small) ? MakePriorities : MakeRoundRobin;
  return make(machine_, distributor_, check_limits);
}

std::vector<Warp*> Scheduler::LiveWarps() const {
  std::vector<Warp*> warps;
  for (const Cluster& cluster : machine_.clusters) {
    for (const auto& cta : cluster.ctas) {
      for (const auto& warp : cta->warps) {
        if (warp->live) warps.push_back(warp.get());
      }
    }
  }
  return warps;
}

void Scheduler::UnparkAll() {
  for (Warp* warp : LiveWarps()) warp->Unpark();
  last_unpark_ = machine_.steps;
}

void Scheduler::Idle() {
  const std::vector<Warp*> warps = LiveWarps();
  if (std::ranges::none_of(warps, &Warp::parked)) FailDeadlocked(warps, {});
  UnparkAll();
  // Time passes ever faster while everything waits, so that a time-out is reached.
  machine_.idle_ns += std::min<uint64_t>(++waiting_.idle_rounds, 1 << 14);
}

// Probes come at doubling intervals while no cluster ends, so they take a fixed share of the time.
void Scheduler::LookForSpin(TimeSharing& sharing, const std::function<void()>& check_limits) {
  const uint64_t window = uint64_t{64} << std::min(waiting_.probes, 24u);
  const uint64_t work = machine_.steps + sharing.turns() - waiting_.first_work;
  if (work < 128 * window * (distributor_.resident_warps() + 4) &&
      waiting_.idle_rounds < window / 8) {
    return;
  }
  sharing.StartAll();
  if (!distributor_.Settled()) return;
  const std::vector<Warp*> warps = LiveWarps();
  UnparkAll();
  SpinProbe probe(machine_, warps, window, check_limits);
  const SpinProbe::Verdict verdict = probe.Run();
  if (verdict == SpinProbe::kMayProgress) {
    ++waiting_.probes;
  } else if (verdict == SpinProbe::kWaitsForClock && skips_time &&
             waiting_.time_skip < kMaxTimeSkip) {
    waiting_.time_skip = std::max<uint64_t>(2 * waiting_.time_skip, 1 << 20);
    machine_.idle_ns += waiting_.time_skip;
  } else {
    FailDeadlocked(warps, probe.Spins());
  }
}

void Scheduler::CheckLimits(const std::function<void()>& poll) {
  if (machine_.steps - first_step_ > machine_.config.max_steps) {
    FailStepLimit(machine_, LiveWarps());
  }
  if (++checks_ % 64 || std::chrono::steady_clock::now() < next_poll_) return;
  StopWorkers(machine_);
  poll();
  next_poll_ = std::chrono::steady_clock::now() + std::chrono::milliseconds(50);
}

}  // namespace sim
