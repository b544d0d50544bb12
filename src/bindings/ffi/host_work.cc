// Work that the host does in stream order, and the poison that it reads and overwrites.
#include "runtime/host_work.h"

#include "bindings/ffi/system.h"
#include "machine/poison.h"

namespace sim {
namespace {

// From its address, item, shape, strides, packed starts, and whether it writes.
HostAccess ToAccess(const List& fields) {
  HostAccess access{
      fields[0].cast<uint64_t>(), fields[1].cast<uint64_t>(), {}, {}, fields[5].cast<bool>()};
  const Integers shape = fields[2].cast<Integers>(), strides = fields[3].cast<Integers>();
  for (size_t i = 0; i < shape.size(); ++i) access.axes.emplace_back(strides[i], shape[i]);
  const ffi::Bytes starts = fields[4].cast<ffi::Bytes>();
  for (size_t at = 0; at < starts.size(); at += sizeof(uint64_t))
    access.starts.push_back(Load<uint64_t>(starts.data() + at));
  return access;
}

std::vector<HostAccess> ToAccesses(const ffi::Array<List>& lists) {
  std::vector<HostAccess> accesses;
  for (const List& fields : lists) accesses.push_back(ToAccess(fields));
  return accesses;
}

// `work` is the accesses, or a function that moves the bytes and returns them. With `after`, the
// node follows that event and the stream, and nothing follows the node.
int64_t Submit(void* machine, int device, int stream, int kind, ffi::Bytes name, ffi::Bytes file,
               int line, ffi::Any work, ffi::Optional<Integers> after) {
  System& system = AsSystem(machine);
  HostWork node{&system.origins.Get(HostWork::Kind(kind), name, file, line), {}};
  if (const auto compute = work.as<ffi::Function>()) {
    node.run = [compute] { return ToAccesses((*compute)().cast<ffi::Array<List>>()); };
  } else {
    node.run = [accesses = ToAccesses(work.cast<ffi::Array<List>>())] { return accesses; };
  }
  if (!after) return system.Submit(std::move(node), device, stream);
  const Integers ids = after.value();
  return system.SubmitLeaf(std::move(node), device, stream, {ids.begin(), ids.end()});
}

Allocation* PoisonedBuffer(System& system, const HostAccess& access) {
  Allocation* buffer = system.machine.memory.Find(access.address);
  return system.detector && buffer && buffer->data && buffer->poisoned ? buffer : nullptr;
}

// Returns whether the buffer may still hold poison.
bool MarkWritten(void* machine, List fields) {
  System& system = AsSystem(machine);
  const HostAccess access = ToAccess(fields);
  Allocation* buffer = PoisonedBuffer(system, access);
  if (!buffer) return false;
  access.ForEachRun([&](uint64_t address, uint64_t size) {
    if (size == buffer->size) buffer->poisoned = false;
    if (buffer->poisoned) system.detector->MarkWritten(*buffer, address - buffer->address, size);
  });
  return buffer->poisoned;
}

// The first item of a read that nothing has written, as findings name it.
ffi::Optional<ffi::Bytes> FindUnwritten(void* machine, List fields) {
  System& system = AsSystem(machine);
  const HostAccess access = ToAccess(fields);
  Allocation* buffer = PoisonedBuffer(system, access);
  if (!buffer) return std::nullopt;
  const std::vector<uint8_t> poison(access.item, kPoison);
  ffi::Optional<ffi::Bytes> found;
  access.ForEachRun([&](uint64_t address, uint64_t size) {
    const uint8_t* data = buffer->data;
    const uint64_t begin = address - buffer->address, end = begin + size;
    for (uint64_t at = begin; at < end && !found; at += access.item) {
      const void* next = std::memchr(data + at, kPoison, end - at);
      if (!next) break;
      at += (static_cast<const uint8_t*>(next) - data - at) / access.item * access.item;
      if (!std::memcmp(data + at, poison.data(), access.item) &&
          !system.detector->IsWritten(*buffer, at)) {
        found = ffi::Bytes(Describe(HostRef(*buffer, buffer->address + at)));
      }
    }
    if (!found && size == buffer->size) buffer->poisoned = false;
  });
  return found;
}

void Poison(int64_t host, int64_t size) { FillWithPoison(reinterpret_cast<uint8_t*>(host), size); }
void Unpoison(int64_t host, int64_t size) { UnmapPoison(reinterpret_cast<uint8_t*>(host), size); }

}  // namespace
}  // namespace sim

TVM_FFI_DLL_EXPORT_TYPED_FUNC(submit, sim::Submit)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(mark_written, sim::MarkWritten)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(find_unwritten, sim::FindUnwritten)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(fill_with_poison, sim::Poison)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(unmap_poison, sim::Unpoison)
