#include "base/pool.h"

#include <iterator>
#include <new>
#include <utility>

namespace sim {
namespace {

constexpr size_t kStep = 16, kLargest = 4096;
#if defined(__SANITIZE_ADDRESS__)
constexpr size_t kMostKept = 0;  // So that each use after a free is seen.
#else
constexpr size_t kMostKept = 8 << 20;
#endif

struct Block {
  Block* next;
};

// It has no destructor, since blocks may come back after its thread's destructors have run.
struct Pool {
  Block* free[kLargest / kStep + 1];
  size_t room;       // For more bytes. Zero before `Keeper` begins and after it ends.
  size_t shrinking;  // The list that `MakeRoom` takes from.
};
thread_local constinit Pool pool{};

struct Keeper {
  Keeper() { pool.room = kMostKept; }
  ~Keeper() {
    pool.room = 0;
    for (Block*& list : pool.free) {
      while (list) ::operator delete(std::exchange(list, list->next));
    }
  }
};

size_t StepsOf(size_t size) { return (size + kStep - 1) / kStep; }

// Frees one block, going through the sizes in turn. Without this, a pool that is full of sizes
// which are no longer asked for would have no room for those that are.
void MakeRoom(Pool& own) {
  Block*& list = own.free[own.shrinking];
  if (list) {
    ::operator delete(std::exchange(list, list->next));
    own.room += own.shrinking * kStep;
  } else {
    own.shrinking = (own.shrinking + 1) % std::size(own.free);
  }
}

}  // namespace

void* TakeBlock(size_t size) {
  if (size > kLargest) return ::operator new(size);
  const size_t steps = StepsOf(size);
  Pool& own = pool;
  if (Block* block = own.free[steps]) {
    own.free[steps] = block->next;
    own.room += steps * kStep;
    return block;
  }
  static thread_local const Keeper keeper;
  if (own.room + 1 <= kMostKept / 8) MakeRoom(own);
  return ::operator new(steps * kStep);
}

void GiveBlock(void* block, size_t size) noexcept {
  const size_t steps = StepsOf(size);
  Pool& own = pool;
  if (!size || size > kLargest || own.room < steps * kStep) return ::operator delete(block);
  own.room -= steps * kStep;
  own.free[steps] = new (block) Block{own.free[steps]};
}

}  // namespace sim
