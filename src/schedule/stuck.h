// The reports of a run that cannot end: who waits on what.
#pragma once

#include <vector>

#include "machine/warp.h"

namespace sim {

// Some lanes of a warp, and what holds them at an instruction.
struct Waiter {
  const Warp* warp;
  Mask lanes;
  const Inst* inst;
  std::string what;  // Such as "waits for barrier 0".
};

// Every live lane of `warps` is blocked, or is among `spins`.
[[noreturn]] void FailDeadlocked(const std::vector<Warp*>& warps, std::vector<Waiter> spins);
[[noreturn]] void FailStepLimit(const Machine& machine, const std::vector<Warp*>& warps);

}  // namespace sim
