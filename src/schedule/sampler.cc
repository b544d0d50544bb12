#include "schedule/sampler.h"

#include <algorithm>
#include <bit>

namespace sim {
namespace {

// Round-robin also stalls warps between turns, and takes launches of any size.
constexpr uint32_t kRarerInRounds = 16;
constexpr uint32_t kLateStoreOneIn = 3;

// A power of two up to 2^bits, most often a small one: a kernel with few synchronizing
// instructions needs a high rate, and one with many still gets a low one.
uint32_t Odds(Random& random, uint32_t bits) {
  const uint32_t first = random.Below(bits);
  return 2u << std::min(first, random.Below(bits));
}

}  // namespace

Sampler::Sampler(uint64_t seed)
    : random_(seed),
      seed_(seed),
      launch_stalls_{.one_in = 2u << random_.Below(5), .short_bits = 6},
      cluster_stalls_{.one_in = 2u << random_.Below(6), .short_bits = 2},
      warp_stalls_{.one_in = 2u << random_.Below(8), .short_bits = 8},
      turn_bits_(4 + random_.Below(7)),
      suspend_one_in_(Odds(random_, 9)),
      diverge_one_in_(Odds(random_, 12)) {}

// Half of the stalls are the longest allowed, which is usually until nothing else can run.
uint32_t Sampler::Stall(StallRate rate, uint32_t count) {
  if (!random_.OneIn(rate.one_in)) return 0;
  return random_.OneIn(2) ? count - 1 : random_.LogUniform(rate.short_bits);
}

// Under priorities a suspension is a change point of PCT. PCT draws those among the run's steps,
// whose number is not known here, so each seed has a rate instead.
Preemption Sampler::Preempt(bool may_diverge) {
  const uint32_t scale = by_priority_ ? 1 : kRarerInRounds;
  if (may_diverge && random_.OneIn(diverge_one_in_ * scale)) return kDiverge;
  if (random_.OneIn(suspend_one_in_ * scale)) return kSuspend;
  return by_priority_ ? kYield : kRunOn;
}

uint32_t Sampler::Choose(Choice choice, uint32_t count) {
  using enum Choice;
  switch (choice) {
    case kNextCluster:
    case kWindow:
    case kStallEnds:
    case kClusterYields:
      return random_.Below(count);
    case kClusterTurn:
    case kAsyncDelay:
      return random_.LogUniform(std::countr_zero(count));
    default:
      if (seed_ == 0) return 0;
  }
  switch (choice) {
    case kTimeSharing:
      return by_priority_ = count > 1 && seed_ % 2;
    case kLaunchStall:
      return Stall(launch_stalls_, count);
    case kClusterStall:
      return Stall(cluster_stalls_, count);
    case kWarpStall:
      return Stall(warp_stalls_, count);
    case kStartStall:
      return Stall({.one_in = 4, .short_bits = warp_stalls_.short_bits}, count);
    case kWarpTurn:
      return 1 + random_.Below(std::min(1u << turn_bits_, count - 1));
    case kStorePosition:
      return random_.OneIn(kLateStoreOneIn) ? random_.Below(count) : 0;
    case kPreemption:
      return Preempt(count > kDiverge);
    default:
      return random_.Below(count);
  }
}

}  // namespace sim
