// Loads and stores by the lanes of a warp, which are checked, announced and moved together.
#pragma once

#include "machine/memory.h"

namespace sim {

// A checked location for each of several lanes.
struct WarpRef {
  Ref ref;  // The first lane's.
  Spread spread;
};

// `Resolve` for `first.lane`, the lowest of `lanes`, and for as many of the next as can go with it:
// they lie in the same memory and have no fault, and those of a write share no byte. A strong
// access goes alone, since the memory model orders it among the other lanes'.
void ResolveLanes(const Agent& first, Mask lanes, Space space, const Operand& address,
                  uint32_t size, uint32_t align, AccessKind kind, WarpRef& found);

// `rows` has `size` bytes for each lane of the warp.
void Read(const Agent& first, const WarpRef& from, void* rows, uint32_t size, Order order = {});
void Write(const Agent& first, const WarpRef& to, const void* rows, uint32_t size,
           Order order = {});

// The whole access of `inst` for `lanes`, in its space and order. Each is aligned to `size`.
void ReadLanes(Warp& warp, const Inst& inst, Mask lanes, const Operand& address, void* rows,
               uint32_t size);
void WriteLanes(Warp& warp, const Inst& inst, Mask lanes, const Operand& address, const void* rows,
                uint32_t size);

}  // namespace sim
