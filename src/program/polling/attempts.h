// Symbolic execution of one attempt of a polling loop: some polls, and the tests of what they read.
#pragma once

#include "program/liveness.h"
#include "program/polling/terms.h"

namespace sim {

// The terms of the registers that have been written. Any other holds its entry value.
using SymbolicState = std::map<uint32_t, uint32_t>;

struct Attempt {
  // One way through the tests, up to an instruction with an effect or to a later poll.
  struct Path {
    std::map<uint32_t, bool> tests;  // The predicates that lead here.
    uint32_t end;
    SymbolicState state;
  };

  std::vector<const Inst*> polls;
  std::vector<uint64_t> signature;  // Equal if the polls are of the same kinds and operands.
  std::vector<Path> paths;          // None, if there are too many.
};

class AttemptWalker {
 public:
  AttemptWalker(const Kernel& kernel, Terms& terms);
  // What the straight code before `pc` computes from constants and from the registers in `live`.
  // A compiler may repeat such code in each attempt.
  SymbolicState StateBefore(uint32_t pc, const std::vector<uint32_t>& live);
  // The attempt that begins with the poll at `pc`, whose guard holds. With `past_effects`, a path
  // goes on for a few instructions of any kind.
  Attempt Walk(uint32_t pc, SymbolicState state, bool past_effects = false);
  uint32_t ValueOf(const SymbolicState& state, const Operand& op);
  void Compute(SymbolicState& state, const Inst& inst);

 private:
  struct Walker {
    Attempt::Path path;
    std::vector<uint32_t> visited;
  };

  std::optional<bool> Decide(uint32_t predicate, const Attempt::Path& path, uint32_t& open) const;
  uint32_t Expand(uint32_t term);
  bool Poll(Attempt& attempt, Attempt::Path& path, const Inst& inst);
  std::optional<uint32_t> Advance(Attempt& attempt, Walker& walker, bool past_effects);

  const Kernel& kernel_;
  Terms& terms_;
  std::vector<bool> is_target_;
  std::map<uint32_t, uint32_t> constants_;  // The registers that only ever hold one.
  // For each register that is computed once, from parameters, constants and special registers: how.
  std::map<uint32_t, uint32_t> invariants_;
  std::map<uint32_t, uint32_t> expanded_;  // By term.
  std::vector<bool> leads_to_poll_;        // With no effect on the way.
};

}  // namespace sim
