// Constant propagation for one warp: the registers that its threads' indices alone decide.
#pragma once

#include <array>
#include <optional>
#include <unordered_map>

#include "machine/warp.h"
#include "program/kernel.h"

namespace sim {

inline bool IsRegister(const Operand& op) { return op.bank == Operand::kRegisters; }

// The values hold in every warp that has this one's index, block shape and rank in its cluster.
class ThreadConstants {
 public:
  using Row = std::array<uint64_t, kWarpSize>;
  // For each lane, the lane that it reads.
  using Permutation = std::array<int, kWarpSize>;

  explicit ThreadConstants(Warp& warp);

  // Each lane's value, if `op` is a literal or a thread constant.
  std::optional<Row> ValueOf(const Operand& op, int depth = 0);
  // The lanes in which `predicate` may be `value`. It need not be constant: `p and false` is false.
  Mask MayBe(const Operand& predicate, bool value, int depth = 0);
  std::optional<Permutation> SourcesOf(const Inst& shuffle, int depth = 0);
  // The one instruction that writes `op`, if no other does and it has no guard.
  const Inst* DefinitionOf(const Operand& op) const {
    const auto all = DefinitionsOf(op);
    return all.size() == 1 && !all[0]->guarded ? all[0] : nullptr;
  }
  std::span<const Inst* const> DefinitionsOf(const Operand& op) const {
    return IsRegister(op) ? definitions_[op.reg] : std::span<const Inst* const>();
  }

 private:
  std::optional<Row> Evaluate(const Operand& op, int depth);
  std::optional<Row> ResultOf(const Inst& inst, const Operand& op, int depth);

  Warp& warp_;
  const Kernel& kernel_;
  std::vector<std::vector<const Inst*>> definitions_;  // By register.
  std::unordered_map<uint32_t, std::optional<Row>> values_;
  std::unordered_map<uint32_t, std::array<Mask, 2>> outcomes_;  // Of predicates: false, then true.
};

}  // namespace sim
