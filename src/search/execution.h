// One execution of the search: it runs a machine step by step, and answers its choices from a tree.
#pragma once

#include "schedule/scheduler.h"
#include "search/tree.h"

namespace sim::search {

// From now on `tree` decides all that `machine` does. Where the tree needs no more of an
// execution, or it hangs, the scheduler runs the rest under seed 0.
void Attach(std::shared_ptr<Tree> tree, Machine& machine, Scheduler& scheduler);

}  // namespace sim::search
