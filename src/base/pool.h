// Recycles the small blocks that each simulated access or operation takes and soon gives back. They
// come and go by the hundred, which is more than malloc's own cache holds.
#pragma once

#include <cstddef>

namespace sim {

void* TakeBlock(size_t size);
// Any thread may give back a block, with the size that it was taken for.
void GiveBlock(void* block, size_t size) noexcept;

// A base for classes whose objects come from the pool.
struct Pooled {
  static void* operator new(size_t size) { return TakeBlock(size); }
  static void operator delete(void* block, size_t size) { GiveBlock(block, size); }
};

}  // namespace sim
