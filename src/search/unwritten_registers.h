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
    return !halves_.empty() && Follow(facts, warp, lanes, inst);
  }
  void Shuffle(const Warp& warp, const Parties& parties);

 private:
  // Two masks of lanes: for the low half of a register, and above it for the high half. Compilers
  // pad one 16-bit value to a pair with an unwritten one.
  using Halves = uint64_t;

  bool Follow(const KernelFacts& facts, const Warp& warp, Mask lanes, const Inst& inst);
  Halves Of(const Operand& op) const {
    return op.bank == Operand::kRegisters ? halves_[op.reg] : 0;
  }
  Halves OfSources(std::span<const Operand> ops) const;
  Halves OfResult(const Warp& warp, const Inst& inst, size_t index) const;
  void Set(const Operand& op, Mask lanes, Halves unwritten);

  std::vector<Halves> halves_;  // By register. Empty while there can be no such value.
};

}  // namespace sim::search
