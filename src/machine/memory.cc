#include "machine/memory.h"

#include <algorithm>

#include "machine/machine.h"
#include "machine/places.h"

// Keeps the building of messages out of the hot paths.
#define SIM_RARE [[gnu::noinline, gnu::cold]]

namespace sim {
namespace {

SIM_RARE [[noreturn]] void OutOfBounds(const Agent& agent, uint64_t size,
                                       const std::string& where) {
  Fail(agent, "out-of-bounds", Str("the ", size, " bytes at ", where));
}

bool Fits(uint64_t offset, uint64_t size, uint64_t limit) {
  return offset <= limit && size <= limit - offset;
}

SIM_RARE [[noreturn]] void BadGlobal(const Agent& agent, uint64_t address, uint64_t size) {
  const Allocation* buffer = agent.warp.machine.memory.Find(address);
  if (!buffer) {
    const char* hint = address < 1 << 20 ? " (a null pointer, or an address in another space)" : "";
    OutOfBounds(agent, size, Str(Hex{address}, " are in no global buffer", hint));
  }
  const std::string where = DescribeAddress(*buffer, address, agent.warp.cta.launch.id);
  if (!buffer->replicas.empty()) {
    Fail(agent, "multimem-address/multicast", Str(where, " is a multicast address"));
  }
  if (!buffer->data) {
    const std::string& line = buffer->freed_at;
    Fail(agent, "out-of-bounds/freed",
         Str("the ", size, " bytes at ", where, " have been freed", line.empty() ? "" : " at ",
             line));
  }
  OutOfBounds(agent, size,
              Str(where, " are outside the buffer, which has ", buffer->size, " bytes"));
}

Ref ResolveGlobal(const Agent& agent, uint64_t address, uint64_t size) {
  const Allocation* buffer = agent.warp.machine.memory.Find(address);
  if (!buffer || !buffer->data || !Fits(address - buffer->address, size, buffer->size)) {
    BadGlobal(agent, address, size);
  }
  Ref ref{buffer->data + (address - buffer->address), Space::kGlobal, address + buffer->shift,
          nullptr, buffer->whole ? buffer->whole : buffer};
  ref.read_only = buffer->read_only;
  ref.launch = agent.warp.cta.launch.id;
  return ref;
}

SIM_RARE Cta& OtherCta(const Agent& agent, Space space, uint32_t address) {
  Cta& own = agent.warp.cta;
  const uint32_t rank = address >> kRankShift;
  if (rank >= own.cluster.ctas.size()) {
    Fail(agent, "out-of-bounds",
         Str("the shared address ", Hex{address}, " names rank ", rank, " in a cluster of ",
             own.cluster.ctas.size()));
  }
  if (space == Space::kSharedCluster) return *own.cluster.ctas[rank];
  const bool is_mbarrier = agent.inst.traits.role == Role::kMBarrier;
  const bool is_arrive = agent.inst.traits.arrives;
  Flag(agent,
       is_arrive     ? "mbarrier-remote-arrive"
       : is_mbarrier ? "mbarrier-remote-wait"
                     : "remote-address",
       Str("the address ", Hex{address}, " belongs to rank ", rank,
           ", but this form reaches only the CTA's own shared memory, at rank ", own.rank));
  return own;
}

struct ReservedShared : Extension {
  static constexpr uint32_t kStart = 256, kSize = 288;
  bool open = false;
};

SIM_RARE void RequireReserved(const Agent& agent, Cta& cta, uint32_t offset, uint64_t size) {
  const auto& reserved = cta.state.Get<ReservedShared>();
  if (reserved.open && Fits(offset - reserved.kStart, size, reserved.kSize)) return;
  OutOfBounds(agent, size,
              Str(DescribeShared(cta, offset), " are outside the block's ",
                  cta.shared.size() - kSharedStart, " bytes of shared memory, of which ",
                  cta.launch.dynamic_shared, " are dynamic"));
}

Ref ResolveShared(const Agent& agent, Space space, uint32_t address, uint64_t size) {
  Cta* cta = &agent.warp.cta;
  if (address >> kRankShift != cta->rank) cta = &OtherCta(agent, space, address);
  const uint32_t offset = address & LowBits(kRankShift);
  if (offset < kSharedStart || !Fits(offset, size, cta->shared.size())) {
    RequireReserved(agent, *cta, offset, size);
  }
  return {&cta->shared[offset], Space::kShared, offset, cta};
}

SIM_RARE [[noreturn]] void BadPrivate(const Agent& agent, const Ref& ref, uint64_t size,
                                      uint64_t limit) {
  OutOfBounds(agent, size, Str(Describe(ref), " are outside that space's ", limit, " bytes"));
}

Ref ResolvePrivate(const Agent& agent, Space space, uint64_t address, uint64_t size) {
  const bool local = space == Space::kLocal;
  std::vector<uint8_t>& params = agent.warp.cta.launch.params;
  const uint64_t limit = local ? agent.warp.local_bytes() : params.size();
  const Ref ref{local ? agent.warp.Local(agent.lane) : params.data(), space, address};
  if (!Fits(address, size, limit)) {
    BadPrivate(agent, ref, size, limit);
  }
  return {ref.storage() + address, space, address};
}

SIM_RARE [[noreturn]] void Misaligned(const Agent& agent, const Ref& ref, uint32_t align) {
  Fail(agent, "misaligned-access", Str(Describe(ref), " is not aligned to ", align, " bytes"));
}

SIM_RARE [[noreturn]] void ReadOnly(const Agent& agent, const Ref& ref) {
  Fail(agent, "read-only", Str(Describe(ref), " is read-only"));
}

SIM_RARE void OwnerExited(const Agent& agent, const Ref& ref) {
  Flag(agent, "exited-cta", Str(Describe(ref), " is gone: that block has exited"));
}

// Checks and announces an access to chunks. Returns where offset zero of `cta` would be.
uint8_t* AccessChunks(const Agent& agent, const Cta& cta, std::span<const uint32_t> offsets,
                      AccessKind kind, Order order) {
  int32_t low = INT32_MAX, high = 0;
  for (const int32_t offset : offsets) low = std::min(low, offset), high = std::max(high, offset);
  const uint32_t size = high + kChunk - low;
  const Ref all = Resolve(agent, Space::kSharedCluster, MapShared(low, cta.rank), size, kChunk);
  if (cta.machine.observers.empty()) return detail::Access(agent, all, size, kind, order) - low;
  // Observers are told the exact bytes, in the longest runs that they form.
  std::string used(size / kChunk + 1, false);
  char* const flags = used.data();
  for (uint32_t offset : offsets) flags[(offset - low) / kChunk] = true;
  for (size_t run = 0; run != used.npos;) {
    const size_t end = used.find(char{false}, run);
    detail::Access(agent, all + run * kChunk, (end - run) * kChunk, kind, order);
    run = used.find(char{true}, end);
  }
  return all.storage() - low;
}

}  // namespace

Allocation& GlobalMemory::Add(Allocation allocation, uint64_t skew) {
  if (allocation.size >= uint64_t{1} << (kSlotShift - 1)) {
    Reject("memory-limit", Str(allocation.name, " has ", allocation.size,
                               " bytes; a buffer must be smaller than 32 GiB"));
  }
  if (!allocation.unified) allocation.address = kBase + (slots_.size() << kSlotShift) + skew;
  Allocation& added = *slots_.emplace_back(std::make_unique<Allocation>(std::move(allocation)));
  if (added.unified) unified_[added.address] = &added;
  return added;
}

// A short overrun still names its buffer.
Allocation* GlobalMemory::FindUnified(uint64_t address) const {
  constexpr uint64_t kOverrun = 4096;
  const auto next = unified_.upper_bound(address);
  if (next == unified_.begin()) return nullptr;
  Allocation* buffer = std::prev(next)->second;
  return address - buffer->address < buffer->size + kOverrun ? buffer : nullptr;
}

Allocation& GlobalMemory::Allocate(std::string name, int device, uint64_t size, bool unified) {
  Allocation allocation;
  allocation.unified = unified;
  allocation.name = std::move(name);
  allocation.device = device;
  allocation.size = size;
  allocation.poisoned = true;
  allocation.storage = AllocatePoison(size);
  allocation.data = allocation.storage.get();
  if (unified) allocation.address = reinterpret_cast<uint64_t>(allocation.data);
  owned_bytes_ += size;
  return Add(std::move(allocation));
}

void GlobalMemory::Free(uint64_t address) {
  Allocation* allocation = Find(address);
  if (!allocation) return;
  if (allocation->unified) unified_.erase(allocation->address);
  if (allocation->storage) owned_bytes_ -= allocation->size;
  allocation->storage.reset();
  allocation->data = nullptr;
  allocation->replicas.clear();
  if (allocation->names) allocation->names->lasting.clear();
}

std::pair<int32_t, int32_t> Spread::Hull(uint32_t size) const {
  int32_t low = 0, high = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int32_t offset = offsets[lane] & -int32_t((lanes & kLaneBits[lane]) != 0);
    low = std::min(low, offset);
    high = std::max(high, offset);
  }
  return {low, high + size};
}

Ref Resolve(const Agent& agent, Space space, uint64_t address, uint64_t size, uint32_t align) {
  // On hardware the parameters lie in global memory, and kernels copy tensor maps from there.
  const uint64_t window = address & -kWindowSize;
  if (space == Space::kGeneric || (space == Space::kGlobal && window == kParamWindow)) {
    space = window == kSharedWindow  ? Space::kSharedCluster
            : window == kLocalWindow ? Space::kLocal
            : window == kParamWindow ? Space::kParam
                                     : Space::kGlobal;
    if (space != Space::kGlobal) address -= window;
  }
  const bool shared = space == Space::kShared || space == Space::kSharedCluster;
  const Ref ref = space == Space::kGlobal ? ResolveGlobal(agent, address, size)
                  : shared                ? ResolveShared(agent, space, address, size)
                                          : ResolvePrivate(agent, space, address, size);
  if (address & (align - 1)) Misaligned(agent, ref, align);
  return ref;
}

uint32_t OpenReservedShared(Cta& cta) {
  auto& reserved = cta.state.Get<ReservedShared>();
  if (!reserved.open) std::fill_n(&cta.shared[reserved.kStart], reserved.kSize, 0);
  reserved.open = true;
  return reserved.kStart;
}

void CheckOwnerIsAlive(const Agent& agent, const Ref& ref) {
  if (!ref.cta->exited()) return;
  const bool multicast_copy =
      agent.op && agent.op->multicasts && agent.op->kind == AsyncKind::kMBarrier;
  if (ref.cta != &agent.warp.cta || multicast_copy) OwnerExited(agent, ref);
}

uint8_t* detail::Access(const Agent& agent, const Ref& ref, uint64_t size, AccessKind kind,
                        Order order, const void* value, const Spread* spread) {
  Machine& machine = agent.warp.machine;
  if (kind != AccessKind::kRead && (ref.space == Space::kParam || ref.read_only)) {
    ReadOnly(agent, ref);
  }
  if (ref.space == Space::kShared) CheckOwnerIsAlive(agent, ref);
  const AccessEvent event{agent, ref, size, kind, order, static_cast<const uint8_t*>(value),
                          spread};
  if (kind == AccessKind::kWrite || kind == AccessKind::kReduce) {
    if (agent.warp.polls.has_polled() && ref.space != Space::kLocal && event.Changes())
      agent.warp.polls.NoteWrite();
  } else if (order.sem != Sem::kWeak && !agent.op) {
    agent.warp.polls.NoteRead(agent, ref.storage(), size);
  }
  machine.observers.Notify(&Observer::OnAccess, event);
  uint8_t* stale_bytes = order.sem == Sem::kWeak ? nullptr : machine.observers.TakeStaleBytes();
  return stale_bytes ? stale_bytes : ref.storage();
}

void ReadChunks(const Agent& agent, const Cta& cta, std::span<const uint32_t> offsets, uint8_t* to,
                Order order) {
  const uint8_t* shared = AccessChunks(agent, cta, offsets, AccessKind::kRead, order);
  for (uint32_t offset : offsets) {
    std::memcpy(to, shared + offset, kChunk);
    to += kChunk;
  }
}

void WriteChunks(const Agent& agent, const Cta& cta, std::span<const uint32_t> offsets,
                 const uint8_t* from, Order order) {
  uint8_t* shared = AccessChunks(agent, cta, offsets, AccessKind::kWrite, order);
  for (uint32_t offset : offsets) {
    std::memcpy(shared + offset, from, kChunk);
    from += kChunk;
  }
}

}  // namespace sim
