// Where the argument of a called function points.
#pragma once

#include "analysis/lanes/thread_constants.h"

namespace sim {

// Whether `inst` is a function's store through an argument that points to its caller's local
// memory.
bool StoresToCallersVariable(const Kernel& kernel, ThreadConstants& constants, const Inst& inst);

}  // namespace sim
