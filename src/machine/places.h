// The user's names for memory, in which messages speak of it.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "machine/memory.h"

namespace sim {

// An array that lies in some memory.
struct Region {
  std::string name;
  uint64_t start = 0, size = 0;  // In bytes. `start` is a `Ref::address`.
  uint32_t item_bits = 0;
  // Both count elements. They are empty if its elements do not lie on a strided grid.
  std::vector<uint64_t> shape = {}, strides = {};

  // False in the gaps of a strided array too.
  bool Holds(uint64_t address) const;
  // "part[3, 16]", or without a shape "part + 0x40". `address` may lie outside.
  std::string Element(uint64_t address) const;
  // "4 x 32 elements", or "512 bytes".
  std::string Extent() const;
};

// The arrays in a global buffer.
struct RegionNames {
  std::vector<Region> lasting;
  std::multimap<uint32_t, Region> by_launch;  // What each launch calls them; see `Ref::launch`.
};

// Names the array at the device address `region.start`, for one launch or, with zero, for all.
void AddName(GlobalMemory& memory, Region region, uint64_t launch);

// What the source of a kernel says that its PTX does not. None of it changes what runs.
struct Annotations {
  struct Buffer {
    // What `region.start` counts from: the CTA's shared memory, the address in a parameter, or any
    // address in the table that a parameter points to.
    enum Base : uint8_t { kShared, kParameter, kTable };
    Region region;
    Base base = kShared;
    uint32_t parameter = 0;  // Its offset among the parameters.
    uint32_t table_size = 0;
    bool is_view = false;   // And so without bounds of its own, unlike an argument.
    bool may_move = false;  // The compiler may move an access to it out of a loop.
  };

  std::vector<Buffer> buffers;
  bool any_may_move = false;  // So may an access to a buffer that is not among them.
  // The indices of the buffers that an instruction's source line reads, or writes. They include
  // all that it names in their state space.
  struct Reach {
    std::vector<uint32_t> reads, writes;
    bool selects = false;  // It has branches, whose accesses one instruction may make.
  };
  std::unordered_map<const Inst*, Reach> reach;
  std::set<std::string> ignored;  // Rules.
};

// The `x` in the symbol of a kernel's own variable, which is `_ZZ<length><kernel>E<length>x`.
std::string_view LocalName(std::string_view symbol);
// "shared part[3, 16]", without the block.
std::string DescribeShared(const Cta& cta, uint64_t address);
// An address in the slot of `buffer`, perhaps out of its bounds, as the launch `launch` names it.
std::string DescribeAddress(const Allocation& buffer, uint64_t address, uint64_t launch);

}  // namespace sim
