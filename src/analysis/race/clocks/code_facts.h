// What the detector learns from a kernel's code alone.
#pragma once

#include "analysis/lanes/dead_loads.h"
#include "analysis/lanes/reductions.h"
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
  bool has_arrival_without_wait() const {
    return has_arrival_without_wait_;
  }  // Such as bar.arrive.
  Scope narrowest_access() const { return narrowest_access_; }
  bool UsesResult(const Inst& inst) const;
  // Whether it loads a vector, and no instruction takes the elements that hold those of its bytes.
  bool DropsBytes(const Inst& inst, uint32_t offset, uint32_t size) const;
  // Whether it is the test of a loop that only one value ends.
  bool AwaitsOneValue(const Inst& load) const;

  // Whether a loop waits for what it reads.
  bool Polls(const Inst& inst) const;

  // What becomes of the value that `inst` reads. A volatile load that has no other purpose than to
  // read, since no instruction takes its result, counts as used.
  ResultUse UseOfLoad(Warp& warp, const Inst& inst) {
    return inst.order.is_volatile && !UsesResult(inst) ? ResultUse{}
                                                       : dead_loads_.UseOf(warp, inst);
  }
  Reductions reductions;

 private:
  uint32_t Pc(const Inst& inst) const { return &inst - kernel.code.data(); }

  std::vector<uint32_t> reads_;             // How many operands read each register.
  mutable std::vector<bool> decides_loop_;  // By instruction, once `Polls` has needed it.
  uint32_t acquire_scopes_ = 0, after_last_acquire_ = 0;
  bool has_acquire_operation_ = false, has_late_sc_fence_ = false,
       has_arrival_without_wait_ = false;
  Scope narrowest_access_ = Scope::kSys;
  DeadLoads dead_loads_;
};

// For a load that awaits one value: whether `value` is that one.
bool FindsAwaitedValue(const Agent& agent, const uint8_t* value);

}  // namespace sim::race
