// What the search needs to know of a kernel's code.
#pragma once

#include <set>

#include "machine/warp.h"
#include "program/polling/loops.h"

namespace sim::search {

// How far an instruction's effects reach, beyond the results that it leaves in registers.
enum class Reach : uint8_t {
  kThread,  // It has none, or only those of its access to memory.
  kWarp,    // It meets other lanes.
  kCta,     // It waits at a CTA barrier.
  kMachine,
};

class KernelFacts {
 public:
  explicit KernelFacts(const Kernel& kernel);

  const Kernel& kernel;

  // The registers that are live before `inst`.
  const std::vector<uint32_t>& LiveBefore(const Inst& inst);
  // Whether nothing depends on what `poll` reads.
  bool ResultUnused(const Inst& poll);
  // Whether its thread needs the result, on every path, before it next synchronizes.
  bool AwaitsResult(const Inst& atomic);
  bool InLoop(const Inst& inst) const;
  Reach ReachOf(const Inst& inst) const;
  // Whether all that `inst` decides is how long an empty loop or a sleep lasts.
  bool OnlyDelays(const Inst& inst) const;

  // It has a fence or an access to memory that acquires, and so may any relaxed read before that.
  bool acquires = false;
  bool has_seq_cst_fence = false;
  std::vector<uint32_t> unwritten;  // The registers that some path reads before it writes them.
  bool clock_only_delays = true;    // Its clocks decide only how long some empty loops run.
  bool allocates_tmem = false;
  bool cancels_clusters = false;
  bool elects = false;
  const char* placement_register = nullptr;  // One that it reads, whose value the GPU picks.

 private:
  bool FindDelays();
  bool AwaitsFrom(uint32_t pc, std::set<uint32_t> results, const Inst* same_guard,
                  int& budget) const;

  std::vector<Position> positions_;
  std::vector<bool> delays_;          // By instruction.
  std::optional<Liveness> liveness_;  // If `Kernel::polling` has none.
  std::unordered_map<const Inst*, std::vector<uint32_t>> live_;
  std::unordered_map<const Inst*, bool> awaits_result_;
};

uint64_t Mix(uint64_t hash, uint64_t value);
uint64_t HashRegisters(uint64_t hash, const Warp& warp, int lane,
                       const std::vector<uint32_t>& registers);

}  // namespace sim::search
