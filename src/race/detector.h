// Finds races by the PTX memory model, and misuse of barriers that this schedule happened to
// survive.
#pragma once

#include <memory>

#include "race/timeline.h"

namespace sim::race {

// It adds what it finds to `machine.findings`, and never stops a run.
class Detector : public Observer {
 public:
  static std::unique_ptr<Detector> Make(Machine& machine);

  Timeline timeline;
};

}  // namespace sim::race
