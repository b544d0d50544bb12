// What the detector learns from a kernel's code alone.
#pragma once

#include <unordered_map>

#include "machine/memory.h"
#include "program/kernel.h"

namespace sim::race {

class CodeFacts {
 public:
  explicit CodeFacts(const Kernel& kernel);

  const Kernel& kernel;

  // These let the detector skip edges that no instruction can complete.
  bool AcquiresAt(Scope scope) const { return acquire_scopes_ >> static_cast<int>(scope) & 1; }
  bool AcquiresAfter(const Inst& inst) const { return Pc(inst) < after_last_acquire_; }
  bool has_acquire_operation() const { return has_acquire_operation_; }
  // A fence.sc that a strong read or a wait can precede.
  bool has_late_sc_fence() const { return has_late_sc_fence_; }
  Scope narrowest_access() const { return narrowest_access_; }
  bool frees_pair() const { return frees_pair_; }
  bool UsesResult(const Inst& inst) const;
  // Whether it is the test of a loop that only one value ends.
  bool AwaitsOneValue(const Inst& load) const;

  // The lanes in which a selp is about to drop what `load` reads. Compilers load for every lane
  // and select afterwards, and a value that is dropped races with nothing.
  Mask LanesThatDrop(Warp& warp, const Inst& load) {
    return has_select_ && load.traits.role == Role::kLoad ? RunAhead(warp, load) : 0;
  }
  // Whether a result of the tcgen05.ld `load` is used before the next barrier or arrival.
  bool UsesResultFirst(const Inst& load);

 private:
  // The selp that alone receives a loaded value, and what has yet to compute its predicate.
  struct Selection {
    const Inst* select = nullptr;
    bool keeps_if = false;
    std::vector<const Inst*> predicate = {};
  };

  uint32_t Pc(const Inst& inst) const { return &inst - kernel.code.data(); }
  Selection FindSelection(const Inst& load) const;
  Mask RunAhead(Warp& warp, const Inst& load);

  std::vector<uint32_t> reads_;  // How many operands read each register.
  std::vector<Position> positions_;
  uint32_t acquire_scopes_ = 0, after_last_acquire_ = 0;
  bool has_acquire_operation_ = false, has_late_sc_fence_ = false, has_select_ = false;
  bool frees_pair_ = false;
  Scope narrowest_access_ = Scope::kSys;
  std::vector<std::optional<Selection>> selections_;
  std::unordered_map<const Inst*, bool> uses_result_first_;
};

// For a load that awaits one value: whether `value` is that one.
bool FindsAwaitedValue(const Agent& agent, const uint8_t* value, uint64_t size);

}  // namespace sim::race
