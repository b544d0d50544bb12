#include "schedule/time_sharing.h"

#include <algorithm>

namespace sim {
namespace {

constexpr uint32_t kPollSteps = 16;  // Enough to go round a polling loop twice.
constexpr uint32_t kLongestTurn = 1024;

}  // namespace

Progress TimeSharing::RunWarp(Warp& warp) {
  const bool was_parked = warp.parked();
  if (was_parked && warp.polls.MayEnd(warp)) warp.Unpark();
  if (!warp.ready()) return kIdle;
  const uint64_t before = machine_.steps;
  uint32_t turn = machine_.Choose(Choice::kWarpTurn, kLongestTurn + 1);
  // By default, warps that leave a barrier together stay close at first. Longer turns are faster.
  if (!turn) turn = 1 + std::min<uint64_t>(warp.steps_since_wait() / 2, 255);
  warp.Run(turn + (was_parked ? kPollSteps : 0));
  warp.cta.cluster.async.Advance(machine_.steps - before);
  // A poll that failed again is no progress, so it does not keep other warps stalled.
  return was_parked && warp.parked() && !warp.ready() ? kPolled : kRan;
}

}  // namespace sim
