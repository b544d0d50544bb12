// What the code around an access says of its purpose.
#pragma once

#include "machine/memory.h"

namespace sim {
struct Kernel;
}

namespace sim::race {

// Whether the load is the test of a loop that only one value ends, and finds that value.
bool FindsAwaitedValue(const Agent& agent, const Ref& ref, uint64_t size);

// Whether a result of the tcgen05.ld `load` is used before the next barrier or arrival.
bool UsesResultFirst(const Kernel& kernel, const Inst& load);

}  // namespace sim::race
