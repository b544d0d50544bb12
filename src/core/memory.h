// The address spaces, and the one door through which instructions reach them.
#pragma once

#include <memory>
#include <vector>

#include "core/warp.h"

namespace sim {

// Generic addresses. Shared, local and parameter space each have a window; the rest is global.
constexpr uint64_t kWindowSize = uint64_t{1} << 32;
constexpr uint64_t kSharedWindow = uint64_t{1} << 40;
constexpr uint64_t kLocalWindow = uint64_t{2} << 40;
constexpr uint64_t kParamWindow = uint64_t{3} << 40;

// As on hardware, a shared address is `cluster rank << 24 | offset`, and the first KiB is reserved.
constexpr int kRankShift = 24;
constexpr uint32_t kSharedStart = 1024;

// A buffer in global memory.
struct Allocation {
  std::string name;
  uint64_t address = 0;
  uint64_t size = 0;
  uint8_t* data = nullptr;  // Null for a multicast address and after a free.
  int device = 0;
  bool poisoned = false;  // Whether it began as poison, and not as the host's data.
  bool read_only = false;
  std::vector<uint64_t> replicas;  // The addresses behind a multicast address, one per GPU.
  std::unique_ptr<uint8_t[]> storage;
};

// Global memory, shared by all GPUs. Buffers lie 64 GiB apart, so an address names its buffer, and
// no overrun reaches another.
class GlobalMemory {
 public:
  static constexpr int kSlotShift = 36;
  static constexpr uint64_t kBase = uint64_t{1} << 44;

  // Gives `allocation` an address, `skew` bytes past a boundary of any alignment.
  Allocation& Add(Allocation allocation, uint64_t skew = 0);
  // A new buffer of poison.
  Allocation& Allocate(std::string name, int device, uint64_t size);
  void Free(uint64_t address);
  // The buffer whose slot holds `address`, which may still be out of its bounds; or null.
  Allocation* Find(uint64_t address) const {
    uint64_t slot = (address - kBase + (uint64_t{1} << (kSlotShift - 1))) >> kSlotShift;
    return slot < slots_.size() ? slots_[slot].get() : nullptr;
  }
  uint64_t owned_bytes() const { return owned_bytes_; }

 private:
  std::vector<std::unique_ptr<Allocation>> slots_;
  uint64_t owned_bytes_ = 0;
};

// A checked location.
struct Ref {
  uint8_t* data;
  Space space;  // kGlobal, kShared, kLocal, kParam or kTensor.
  // Global: the address. Shared: the offset in `cta`. Tensor: `4 * (lane * 512 + column)`.
  uint64_t address;
  Cta* cta = nullptr;                      // The owner of shared or tensor memory.
  const Allocation* allocation = nullptr;  // Of global memory.
};

// "A + 0x40" or "shared bar + 0x8 of block (1, 0, 0)".
std::string Describe(const Ref& ref);

enum class AccessKind : uint8_t {
  kRead,
  kWrite,
  kAtomic,  // Read, modify and write, returning the old value.
  kReduce,  // The same without a result, which therefore acquires nothing.
};

// Finds `size` bytes at `address` in `space`, as `agent`'s CTA sees them. Faults if they are out of
// bounds, or if `address` is not a multiple of `align`, a power of two. Tells the observer nothing.
Ref Resolve(const Agent& agent, Space space, uint64_t address, uint64_t size, uint32_t align);

// Declares an access to a location already resolved. Call it before moving the bytes.
void Touch(const Agent& agent, const Ref& ref, uint64_t size, AccessKind kind, Order order);

// `Resolve`, then `Touch`. Returns the bytes.
uint8_t* Access(const Agent& agent, Space space, uint64_t address, uint64_t size, uint32_t align,
                AccessKind kind, Order order);

// Flags `agent` if `ref` lies in another CTA that has exited.
void CheckOwnerIsAlive(const Agent& agent, const Ref& ref);

// The shared::cluster address of `address`'s offset in the CTA of rank `rank`.
constexpr uint32_t MapShared(uint64_t address, uint32_t rank) {
  return rank << kRankShift | static_cast<uint32_t>(address & LowBits(kRankShift));
}

}  // namespace sim
