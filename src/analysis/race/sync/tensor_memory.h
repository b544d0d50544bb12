// The allocation of tensor memory, by one CTA or a pair.
#pragma once

#include "analysis/race/shadow/accesses.h"

namespace sim::race {

// Precedes the check of a tcgen05.alloc's store of its address.
void BeforeAddressStore(World& world, const AccessEvent& event);
void OnTensorAlloc(World& world, Accesses& accesses, const TensorAllocEvent& event);

}  // namespace sim::race
