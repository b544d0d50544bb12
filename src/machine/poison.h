// Memory that reads as poison, and takes host memory only where it is written.
#pragma once

#include <cstdint>
#include <memory>

namespace sim {

// Fills `size` bytes. The whole pages of a large range become copy-on-write views of one file.
void FillWithPoison(uint8_t* data, uint64_t size);
// Makes such a range ordinary memory of any content again, before it returns to its allocator.
void UnmapPoison(uint8_t* data, uint64_t size);

struct PoisonDeleter {
  uint64_t size;
  void operator()(uint8_t* data) const;
};
using PoisonedBytes = std::unique_ptr<uint8_t[], PoisonDeleter>;

PoisonedBytes AllocatePoison(uint64_t size);

}  // namespace sim
