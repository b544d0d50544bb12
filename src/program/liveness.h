// Which registers can still affect what a thread does.
#pragma once

#include "program/kernel.h"

namespace sim {

// Whether `inst` only computes its results from its sources, in one thread.
bool OnlyComputes(const Kernel& kernel, const Inst& inst);

// A value that feeds only dead registers, or the length of a sleep, is not live.
class Liveness {
 public:
  explicit Liveness(const Kernel& kernel);
  // The registers that are live just before instruction `pc`.
  std::vector<uint32_t> Before(uint32_t pc) const;

 private:
  using Set = std::vector<uint64_t>;
  Set Walk(size_t block, uint32_t down_to) const;

  const Kernel& kernel_;
  std::vector<uint32_t> starts_;  // Of each basic block, and then the size of the code.
  std::vector<Set> live_out_;
};

}  // namespace sim
