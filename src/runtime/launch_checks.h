// What a driver checks before it queues a launch.
#pragma once

#include "machine/machine.h"

namespace sim {

// Throws a `Fault` if the GPU would refuse it.
std::unique_ptr<Launch> MakeLaunch(Machine& machine, std::shared_ptr<const Kernel> kernel,
                                   const LaunchConfig& config);

}  // namespace sim
