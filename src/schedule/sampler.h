// The strategy that draws each choice at random, from a seed.
#pragma once

#include <bit>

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

 private:
  uint64_t state_;
};

class Sampler : public Strategy {
 public:
  explicit Sampler(uint64_t seed) : random(seed), seed_(seed) {}

  uint32_t Choose(Choice choice, uint32_t count) override {
    if (choice == Choice::kNextCluster) return random.Below(count);
    // Every magnitude of delay is as likely as another.
    if (choice == Choice::kAsyncDelay)
      return random.Below(2u << random.Below(std::countr_zero(count)));
    return seed_ ? random.Below(count) : 0;
  }

  Random random;

 private:
  uint64_t seed_;
};

}  // namespace sim
