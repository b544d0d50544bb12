// A CUDA device for TVM's runtime. It needs TVM's C++ ABI, and leaves all decisions to Python.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/function.h>
#include <tvm/runtime/device_api.h>

#include <cstring>
#include <mutex>
#include <utility>

namespace sim {
namespace {

namespace ffi = tvm::ffi;
using tvm::Device;

class SimulatedDevice final : public tvm::runtime::DeviceAPI {
 public:
  // It takes the name of a method of the Python device, then that method's arguments.
  explicit SimulatedDevice(ffi::Function call) : call_(std::move(call)) {}

  void SetDevice(Device) override {}

  TVMStreamHandle CreateStream(Device) override { return Pointer(call_("create_stream")); }

  void StreamSync(Device, TVMStreamHandle stream) override { call_("synchronize", Handle(stream)); }

  void SyncStreamFromTo(Device, TVMStreamHandle from, TVMStreamHandle to) override {
    call_("order", Handle(from), Handle(to));
  }

  void GetAttr(Device device, tvm::runtime::DeviceAttrKind kind, ffi::Any* result) override {
    *result = call_("attribute", device.device_id, static_cast<int>(kind));
  }

  void* AllocDataSpace(Device device, size_t size, size_t, DLDataType) override {
    return Pointer(call_("allocate", device.device_id, size, TakeFreed()));
  }

  // A tensor may outlive the interpreter, so Python hears of this at the next allocation.
  void FreeDataSpace(Device, void* data) override {
    const std::lock_guard lock(mutex_);
    freed_.push_back(reinterpret_cast<int64_t>(data));
  }

  void* AllocWorkspace(Device, size_t size, DLDataType) override {
    return Pointer(call_("allocate_workspace", size));
  }

  void FreeWorkspace(Device, void* data) override {
    call_("free_workspace", reinterpret_cast<int64_t>(data));
  }

 protected:
  void CopyDataFromTo(const void* from, size_t from_offset, void* to, size_t to_offset, size_t size,
                      Device from_device, Device to_device, DLDataType,
                      TVMStreamHandle stream) override {
    auto on_host = [&](const void* data, size_t offset, Device device, bool write) {
      const int64_t address = reinterpret_cast<int64_t>(data) + offset;
      return Pointer(device.device_type == kDLCUDA ? call_("host_address", address, size, write)
                                                   : ffi::Any(address));
    };
    if (size == 0) return;
    StreamSync(to_device, stream);
    std::memmove(on_host(to, to_offset, to_device, true),
                 on_host(from, from_offset, from_device, false), size);
  }

 private:
  static void* Pointer(const ffi::Any& address) {
    return reinterpret_cast<void*>(address.cast<int64_t>());
  }

  static int64_t Handle(TVMStreamHandle stream) { return reinterpret_cast<int64_t>(stream); }

  ffi::Array<int64_t> TakeFreed() {
    const std::lock_guard lock(mutex_);
    return std::exchange(freed_, {});
  }

  const ffi::Function call_;
  std::mutex mutex_;
  ffi::Array<int64_t> freed_;
};

// TVM keeps the pointer for as long as the process lives.
void* MakeDeviceApi(ffi::Function call) {
  return static_cast<tvm::runtime::DeviceAPI*>(new SimulatedDevice(std::move(call)));
}

}  // namespace
}  // namespace sim

TVM_FFI_DLL_EXPORT_TYPED_FUNC(make_device_api, sim::MakeDeviceApi)
