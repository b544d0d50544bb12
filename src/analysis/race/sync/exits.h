// A CTA's shared memory ends with it, so every access to that memory must precede its exit.
#pragma once

#include "analysis/race/world.h"

namespace sim::race {

// The last thread of `cta` has exited.
void CheckExit(World& world, CtaState& cta);

}  // namespace sim::race
