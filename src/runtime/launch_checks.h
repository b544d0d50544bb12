// What a driver checks before it queues a launch.
#pragma once

#include "machine/machine.h"

namespace sim {

// How many CTAs an SM holds. `registers` is per thread, and zero unless the kernel names a limit.
// `shared` includes the bytes that the driver reserves.
uint32_t CtasPerSm(const GpuModel& gpu, uint32_t threads, uint32_t registers, uint32_t shared);

// Throws a `Fault` if the GPU would refuse it.
std::unique_ptr<Launch> MakeLaunch(Machine& machine, std::shared_ptr<const Kernel> kernel,
                                   const LaunchConfig& config);

}  // namespace sim
