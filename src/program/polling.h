// Polling loops: loops that read a flag or test an mbarrier, and so may wait for another thread.
#pragma once

#include <optional>

#include "program/kernel.h"

namespace sim {

// Sets `Inst::repeats_poll` on the backward branch of each, and fills `Kernel::exit_tests`.
void FindPollingLoops(Kernel& kernel);

}  // namespace sim
