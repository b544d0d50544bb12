// What the search needs to know of a kernel's code.
#pragma once

#include "program/polling/loops.h"

namespace sim::search {

class KernelFacts {
 public:
  explicit KernelFacts(const Kernel& kernel);

  // The registers that are live before `inst`.
  const std::vector<uint32_t>& LiveBefore(const Inst& inst);
  // Whether nothing depends on what `poll` reads.
  bool ResultUnused(const Inst& poll);
  bool InLoop(const Inst& inst) const;
  // Whether running `inst` again would change nothing but its own results.
  bool Repeatable(const Inst& inst) const;

  bool has_acquire_fence = false;
  bool reads_sm_id = false;
  bool clock_only_delays = true;  // Its clocks decide only how long some empty loops run.
  bool allocates_tmem = false;
  bool cancels_clusters = false;

 private:
  bool ClockOnlyDelays() const;

  const Kernel& kernel_;
  std::vector<Position> positions_;
  std::unordered_map<const Inst*, std::vector<uint32_t>> live_;
};

}  // namespace sim::search
