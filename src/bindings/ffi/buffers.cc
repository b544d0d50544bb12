// Global memory: the host's arrays, the simulator's own buffers, and their names.
#include "bindings/ffi/system.h"
#include "machine/places.h"

namespace sim {

Region ToRegion(const List& fields) {
  const Integers shape = fields[4].cast<Integers>(), strides = fields[5].cast<Integers>();
  return {std::string(fields[0].cast<ffi::Bytes>()),
          fields[1].cast<uint64_t>(),
          fields[2].cast<uint64_t>(),
          fields[3].cast<uint32_t>(),
          {shape.begin(), shape.end()},
          {strides.begin(), strides.end()}};
}

namespace {

// The host's allocator aligns to 16 bytes, so the low bits tell of a view that is less aligned.
List MapBuffer(void* machine, std::string name, int device, int64_t host, int64_t size,
               bool read_only, bool poisoned) {
  static uint8_t empty;
  Allocation buffer;
  buffer.name = std::move(name);
  buffer.device = device;
  buffer.data = size ? reinterpret_cast<uint8_t*>(host) : &empty;
  buffer.size = size;
  buffer.read_only = read_only;
  buffer.poisoned = poisoned;
  return Attempt(
      [&] { return AsMachine(machine).memory.Add(std::move(buffer), host % 16).address; });
}

// Memory that kernels reach at the program's own `address`. `host` may be another mapping of it.
List MapUnified(void* machine, std::string name, int device, int64_t address, int64_t host,
                int64_t size) {
  Allocation buffer;
  buffer.name = std::move(name);
  buffer.device = device;
  buffer.data = reinterpret_cast<uint8_t*>(host);
  buffer.size = size;
  buffer.address = address;
  buffer.unified = true;
  return Attempt([&] { return AsMachine(machine).memory.Add(std::move(buffer)).address; });
}

// Makes the buffer at `part` a window onto the one at `whole`, whose host memory includes its own.
// The names that it had, there or in an earlier whole, move along.
void Embed(void* machine, int64_t part, int64_t whole) {
  GlobalMemory& memory = AsMachine(machine).memory;
  Allocation &window = *memory.Find(part), &to = *memory.Find(whole);
  Allocation& from = window.whole ? *window.whole : window;
  window.whole = &to;
  window.shift = to.address + (window.data - to.data) - window.address;
  if (!from.names) return;
  const RegionNames names = std::exchange(*from.names, {});
  auto move = [&](Region region, uint64_t launch) {
    region.start += to.address + (from.data - to.data) - from.address;
    AddName(memory, std::move(region), launch);
  };
  for (const Region& region : names.lasting) move(region, 0);
  for (const auto& [launch, region] : names.by_launch) move(region, launch);
}

void NameArrays(void* machine, ffi::Array<List> regions, int64_t launch) {
  for (const List& fields : regions) AddName(AsMachine(machine).memory, ToRegion(fields), launch);
}

List MapMulticast(void* machine, std::string name, int64_t size, Integers replicas) {
  Allocation buffer;
  buffer.name = std::move(name);
  buffer.size = size;
  for (int64_t address : replicas) buffer.replicas.push_back(address);
  return Attempt([&] { return AsMachine(machine).memory.Add(std::move(buffer)).address; });
}

List Allocate(void* machine, std::string name, int device, int64_t size) {
  return Attempt([&] {
    AsMachine(machine).CheckMemoryLimit(size, name);
    return AsMachine(machine).memory.Allocate(name, device, size).address;
  });
}

void Free(void* machine, int64_t address) { AsMachine(machine).memory.Free(address); }

// Takes away the host's memory. The buffer keeps its history until it is freed.
void Revoke(void* machine, int64_t address, ffi::Bytes freed_at) {
  Allocation& buffer = *AsMachine(machine).memory.Find(address);
  buffer.data = nullptr;
  buffer.freed_at = freed_at;
}

int GpuOf(void* machine, int64_t address) {
  return AsMachine(machine).memory.Find(address)->device;
}

// The address, size and GPU of the buffer, live or freed, that holds `address`; or none.
ffi::Any FindBuffer(void* machine, int64_t address) {
  const Allocation* buffer = AsMachine(machine).memory.Find(address);
  if (!buffer || address - buffer->address >= buffer->size) return nullptr;
  return List{buffer->address, buffer->size, buffer->device};
}

// Where the host finds `size` bytes of global memory that it is about to read or write.
List HostAddress(void* machine, int64_t address, int64_t size, bool write) {
  return Attempt([&] {
    Allocation* buffer = AsMachine(machine).memory.Find(address);
    const uint64_t offset = buffer ? address - buffer->address : 0;
    if (!buffer || !buffer->data || offset > buffer->size ||
        uint64_t(size) > buffer->size - offset) {
      Reject("out-of-bounds", Str("the host copies ", size, " bytes at ", Hex{uint64_t(address)},
                                  ", outside any buffer"));
    }
    buffer->poisoned &= !write;
    return reinterpret_cast<int64_t>(buffer->data + offset);
  });
}

}  // namespace
}  // namespace sim

TVM_FFI_DLL_EXPORT_TYPED_FUNC(map_buffer, sim::MapBuffer)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(map_unified, sim::MapUnified)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(find_buffer, sim::FindBuffer)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(embed, sim::Embed)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(name_arrays, sim::NameArrays)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(map_multicast, sim::MapMulticast)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(allocate, sim::Allocate)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(free, sim::Free)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(revoke, sim::Revoke)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gpu_of, sim::GpuOf)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(host_address, sim::HostAddress)
