// Searches the steps of a cluster's mbarriers for what explains its errors.
#pragma once

#include "analysis/race/report/causes.h"

namespace sim::race {

std::optional<Finding> FindCause(World& world, const FirstErrors& errors);

}  // namespace sim::race
