// The memory operation of atom and red.
#pragma once

#include "machine/memory.h"

namespace sim {

// Like `Update`, for up to 16 bytes, and the observers see the new value. If `modify` returns
// false, as a compare-and-swap that fails does, the access is only a read.
template <class Modify>
void Atomically(const Agent& agent, const Ref& ref, uint64_t size, AccessKind kind, Order order,
                Modify modify) {
  uint8_t value[16];
  std::memcpy(value, ref.storage(), size);
  if (modify(value)) {
    std::memcpy(detail::Access(agent, ref, size, kind, order, value), value, size);
  } else {
    detail::Access(agent, ref, size, AccessKind::kRead, order);
  }
}

}  // namespace sim
