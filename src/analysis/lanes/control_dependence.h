// Which instructions each branch decides whether to run, as in Ferrante, Ottenstein and Warren.
#pragma once

#include <vector>

#include "program/kernel.h"

namespace sim {

// Each member has an element for each instruction.
struct ControlDependence {
  explicit ControlDependence(const Kernel& kernel);

  // Those that one of its ways is sure to run and another may skip, less what depends on them.
  std::vector<std::vector<uint32_t>> dependents;
  std::vector<bool> endless;  // No path leads from it to an exit.
  // It lies in a loop, and that loop's backward branch depends on it, by data or by control.
  std::vector<bool> decides_loop;
};

}  // namespace sim
