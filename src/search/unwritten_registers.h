// Follows the values of registers that nothing has written, lane by lane, as Memcheck does. What a
// shuffle takes from an absent lane is such a value too.
//
// Compilers copy, shuffle and compute with such values, and then discard them. It is a use only if
// one steers a thread or leaves its registers.
#pragma once

#include "search/kernel_facts.h"

namespace sim::search {

// Those of one warp.
class UnwrittenRegisters {
 public:
  UnwrittenRegisters() = default;
  explicit UnwrittenRegisters(const KernelFacts& facts);

  // `lanes` are about to run `inst`, if its guard holds. Returns whether that is a use.
  bool Step(const KernelFacts& facts, const Warp& warp, Mask lanes, const Inst& inst) {
    return !lanes_.empty() && Follow(facts, warp, lanes, inst);
  }
  void Shuffle(const Warp& warp, const Parties& parties);

 private:
  bool Follow(const KernelFacts& facts, const Warp& warp, Mask lanes, const Inst& inst);
  Mask Of(const Operand& op) const { return op.bank == Operand::kRegisters ? lanes_[op.reg] : 0; }
  Mask OfSources(std::span<const Operand> ops) const;
  Mask OfResult(const Warp& warp, const Inst& inst) const;
  void Set(const Operand& op, Mask lanes, Mask unwritten);

  std::vector<Mask> lanes_;  // By register. Empty while there can be no such value.
};

}  // namespace sim::search
