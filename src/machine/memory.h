// The address spaces, and the operations by which instructions reach them.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "machine/poison.h"
#include "machine/warp.h"

namespace sim {

struct RegionNames;

// A buffer in global memory.
struct Allocation {
  std::string name;
  uint64_t address = 0;
  uint64_t size = 0;
  uint8_t* data = nullptr;  // Null for a multicast address and after a free.
  int device = 0;
  bool poisoned = false;  // Whether it began as poison, and not as the host's data.
  bool read_only = false;
  bool unified = false;  // It keeps the host's `address`, as managed and pinned memory do.
  std::vector<uint64_t> replicas;  // The addresses behind a multicast address, one per GPU.
  PoisonedBytes storage;
  std::string freed_at;  // The user's line, if it is known.
  // The host's arrays may overlap. Each has its own addresses and bounds, and is a window onto a
  // `whole`, to which its `Ref`s point. So one byte has one `Ref::address`.
  Allocation* whole = nullptr;
  uint64_t shift = 0;                  // From an address here to the same byte's in `whole`.
  std::shared_ptr<RegionNames> names;  // See machine/places.h.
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
  Allocation& Allocate(std::string name, int device, uint64_t size, bool unified = false);
  void Free(uint64_t address);
  // The buffer whose slot holds `address`, which may still be out of its bounds; or null.
  Allocation* Find(uint64_t address) const {
    if (!unified_.empty()) [[unlikely]] {
      if (Allocation* buffer = FindUnified(address)) return buffer;
    }
    uint64_t slot = (address - kBase + (uint64_t{1} << (kSlotShift - 1))) >> kSlotShift;
    return slot < slots_.size() ? slots_[slot].get() : nullptr;
  }
  uint64_t owned_bytes() const { return owned_bytes_; }

  std::vector<Allocation*> named_by_launches;  // Those with names to drop when the host is idle.

 private:
  Allocation* FindUnified(uint64_t address) const;

  std::vector<std::unique_ptr<Allocation>> slots_;
  std::map<uint64_t, Allocation*> unified_;  // By address, until they are freed.
  uint64_t owned_bytes_ = 0;
};

// A checked location.
class Ref {
 public:
  Ref() = default;
  Ref(uint8_t* storage, Space space, uint64_t address, Cta* cta = nullptr,
      const Allocation* allocation = nullptr)
      : space(space), address(address), cta(cta), allocation(allocation), storage_(storage) {}

  Ref operator+(int64_t bytes) const {
    Ref next = *this;
    next.storage_ += bytes;
    next.address += bytes;
    return next;
  }
  // The newest bytes, for the machine and its observers. Instructions use `Read`, `Write` and
  // `Update`, so that every access is seen and a load can be given an older value.
  uint8_t* storage() const { return storage_; }

  Space space = Space::kGlobal;  // kGlobal, kShared, kLocal, kParam or kTensor.
  bool read_only = false;
  uint32_t launch = 0;  // The low bits of the id of the launch whose names describe it, or zero.
  // Global: the address. Shared: the offset in `cta`. Tensor: `4 * (lane * 512 + column)`.
  uint64_t address = 0;
  Cta* cta = nullptr;                      // The owner of shared or tensor memory.
  const Allocation* allocation = nullptr;  // Of global memory.

 private:
  uint8_t* storage_ = nullptr;
};

// Where the lanes of one instruction go, in one memory.
struct Spread {
  Mask lanes;
  Mask adjacent;  // Those whose bytes begin where the lane before's end.
  Mask repeated;  // Those with the same bytes as the lane before.
  // By lane, from the first one's bytes.
  int32_t offsets[kWarpSize];

  // The offset of the lowest byte of any lane, and of the byte past the highest.
  std::pair<int32_t, int32_t> Hull(uint32_t size) const;
};

// "A[3, 16]", or "shared bar[1] of block (1, 0, 0)".
std::string Describe(const Ref& ref);

enum class AccessKind : uint8_t {
  kRead,
  kWrite,
  kAtomic,  // Read, modify and write, returning the old value.
  kReduce,  // The same without a result, which therefore acquires nothing.
};

// Finds `size` bytes at `address` in `space`, as `agent`'s CTA sees them. Faults if they are out of
// bounds, or if `address` is not a multiple of `align`, a power of two. Tells the observers
// nothing.
Ref Resolve(const Agent& agent, Space space, uint64_t address, uint64_t size, uint32_t align);

namespace detail {
// Tells the observers of an access, and returns the bytes to read or to change.
uint8_t* Access(const Agent& agent, const Ref& ref, uint64_t size, AccessKind kind, Order order,
                const void* value = nullptr, const Spread* spread = nullptr);
}  // namespace detail

// The memory operations. Each moves a whole range.
inline void Read(const Agent& agent, const Ref& from, void* to, uint64_t size, Order order = {}) {
  std::memcpy(to, detail::Access(agent, from, size, AccessKind::kRead, order), size);
}
inline void Write(const Agent& agent, const Ref& to, const void* from, uint64_t size,
                  Order order = {}) {
  std::memcpy(detail::Access(agent, to, size, AccessKind::kWrite, order, from), from, size);
}
inline void Fill(const Agent& agent, const Ref& to, uint8_t byte, uint64_t size) {
  std::memset(detail::Access(agent, to, size, AccessKind::kWrite, {}), byte, size);
}
// Calls `modify(bytes)` on the newest value, as one indivisible step.
template <class Modify>
void Update(const Agent& agent, const Ref& ref, uint64_t size, AccessKind kind, Order order,
            Modify modify) {
  modify(detail::Access(agent, ref, size, kind, order));
}

// `Resolve` and `Read` or `Write` in one call, for a value that is aligned to its size.
template <class T>
T Read(const Agent& agent, Space space, uint64_t address, Order order = {}) {
  T value;
  Read(agent, Resolve(agent, space, address, sizeof(T), sizeof(T)), &value, sizeof(T), order);
  return value;
}
template <class T>
void Write(const Agent& agent, Space space, uint64_t address, const T& value, Order order = {}) {
  Write(agent, Resolve(agent, space, address, sizeof(T), sizeof(T)), &value, sizeof(T), order);
}

// Moves the 16-byte chunks at `offsets` in the shared memory of `cta`, in that order.
constexpr uint32_t kChunk = 16;
void ReadChunks(const Agent& agent, const Cta& cta, std::span<const uint32_t> offsets, uint8_t* to,
                Order order);
void WriteChunks(const Agent& agent, const Cta& cta, std::span<const uint32_t> offsets,
                 const uint8_t* from, Order order);

// The newest bytes, with no access: for a tensor map, which is decoded at issue and read later.
inline void Peek(const Ref& from, void* to, uint64_t size) {
  std::memcpy(to, from.storage(), size);
}

// The part of the reserved shared memory in which cooperative groups keep their barriers. It is
// zero at first, and out of bounds for a kernel that never asks for this address.
uint32_t OpenReservedShared(Cta& cta);

// Flags `agent` if `ref` lies in a CTA that has exited: another, or any that it multicasts to.
void CheckOwnerIsAlive(const Agent& agent, const Ref& ref);

// The shared::cluster address of `address`'s offset in the CTA of rank `rank`.
constexpr uint32_t MapShared(uint64_t address, uint32_t rank) {
  return rank << kRankShift | static_cast<uint32_t>(address & LowBits(kRankShift));
}

}  // namespace sim
