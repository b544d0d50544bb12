// Finds races by the PTX memory model, and misuse of barriers that this schedule happened to
// survive.
#pragma once

#include <memory>

#include "machine/observer.h"

namespace sim::race {

// It adds what it finds to `machine.findings`, and never stops a run.
std::unique_ptr<Observer> MakeDetector(Machine& machine);

}  // namespace sim::race
