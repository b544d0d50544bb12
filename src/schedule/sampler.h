// The strategy that draws each choice at random, from a seed.
#pragma once

#include "machine/choices.h"

namespace sim {

// SplitMix64.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}
  uint64_t Next() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
  }
  uint32_t Below(uint32_t bound) { return static_cast<uint32_t>((Next() >> 32) * bound >> 32); }
  bool OneIn(uint32_t odds) { return Below(odds) == 0; }
  // A number below 2^bits whose every magnitude is as likely as another.
  uint32_t LogUniform(uint32_t bits) { return Below(2u << Below(bits)); }

 private:
  uint64_t state_;
};

// Seed 0 keeps warps in step, much as hardware does. Each other seed draws its own rates of stalls
// and preemptions, and the odd ones schedule by priority.
class Sampler : public Strategy {
 public:
  explicit Sampler(uint64_t seed);
  uint32_t Choose(Choice choice, uint32_t count) override;
  bool weak_memory() const override { return seed_ != 0; }

 private:
  struct StallRate {
    uint32_t one_in;
    uint32_t short_bits;  // A short stall lasts up to 2^this rounds.
  };

  uint32_t Stall(StallRate rate, uint32_t count);
  Preemption Preempt(bool may_diverge);

  Random random_;
  uint64_t seed_;
  StallRate launch_stalls_, cluster_stalls_, warp_stalls_;
  uint32_t turn_bits_;
  uint32_t suspend_one_in_, diverge_one_in_;
  bool by_priority_ = false;
};

}  // namespace sim
