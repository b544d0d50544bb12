// Whether a CTA can let a dependent launch begin before any of its warps has waited for the launch
// before its own.
#pragma once

#include "machine/warp.h"

namespace sim::race {

// Whether some lane of `warp` will run griddepcontrol.launch_dependents before it waits for
// anything, whichever way its branches go. It could then have run it before any other warp's wait.
bool WillTriggerWithoutWaiting(Warp& warp);

}  // namespace sim::race
